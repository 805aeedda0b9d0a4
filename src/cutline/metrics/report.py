"""Format scores and comparisons as a terminal table, Markdown or JSON."""

import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from cutline.data.writers.reports import escape_control_characters
from cutline.metrics.comparison import Comparison, ScoreDifference
from cutline.metrics.scores import Scores
from cutline.metrics.significance import ConfidenceInterval

_LABELS = {
    **{f"Bleu_{n}": f"BLEU-{n}" for n in range(1, 5)},
    "ROUGE_L": "ROUGE-L",
    "unique": "Unique captions",
    "vocabulary": "Vocabulary",
    "seen": "Seen in training",
    "bad_endings": "Bad endings",
    "invented_people": "Invented people",
    **{
        f"{target}_R@{n}": f"Finding {target}: recall at {n}"
        for target in ("images", "captions")
        for n in (1, 5, 10)
    },
    **{f"{target}_median_rank": f"Finding {target}: median rank" for target in ("images", "captions")},
}
_SCALE_NOTE = "Scores and fractions are multiplied by 100, as in papers."
_SIGNIFICANCE_LEVEL = 0.05


def format_scores_json(scores: Scores, intervals: Mapping[str, ConfidenceInterval]) -> str:
    record: dict[str, Any] = dict(scores)
    for name, interval in intervals.items():
        record |= {f"{name}_low": interval.low, f"{name}_high": interval.high}
    record["signature"] = scores.signature
    if scores.notes:
        record["notes"] = " ".join(scores.notes)
    return json.dumps(record, indent=2)


def format_scores_table(scores: Scores, intervals: Mapping[str, ConfidenceInterval]) -> str:
    rows = [
        [_LABELS.get(name, name), _format_number(value)]
        for name, value in scores.items()
        if name != "perplexity"
    ]
    if "perplexity" in scores:
        rows.append(["Perplexity (not times 100)", f"{scores['perplexity']:.2f}"])
    if intervals:
        for row, name in zip(rows, scores, strict=True):
            row.append(_format_interval(intervals[name]) if name in intervals else "")
        rows.insert(0, ["", "score", "95% interval"])
    return f"{format_aligned_table(rows)}\n\n{_SCALE_NOTE}\n{scores.signature}"


def format_comparison_json(comparison: Comparison) -> str:
    systems = []
    for system, scores in comparison.scores.items():
        record: dict[str, Any] = {"name": system, **scores}
        for name, difference in comparison.differences.get(system, {}).items():
            values = (difference.value, *difference.interval, difference.p_value)
            keys = ("difference", "difference_low", "difference_high", "p")
            record |= {f"{name}_{key}": value for key, value in zip(keys, values, strict=True)}
        systems.append(record)
    report = {"systems": systems, "signature": comparison.signature, "notes": comparison.baseline.notes}
    return json.dumps(report, indent=2)


def format_comparison_table(comparison: Comparison, *, markdown: bool = False) -> str:
    """Return one row per metric. Each system after the first also has columns for its difference."""
    names = list(dict.fromkeys(name for scores in comparison.scores.values() for name in scores))
    columns = [["", *(_LABELS.get(name, name) for name in names)]]
    for system, scores in comparison.scores.items():
        heading = _escape_markdown(system) if markdown else escape_control_characters(system)
        columns.append([heading, *(_format_number(scores[name]) if name in scores else "" for name in names)])
        if differences := comparison.differences.get(system):
            cells = [
                _format_difference(differences[name]) if name in differences else ("", "") for name in names
            ]
            columns += map(list, zip(("difference [95%]", "p"), *cells, strict=True))
    rows = [list(row) for row in zip(*columns, strict=True)]
    legend = (
        f"{_SCALE_NOTE} A star marks p < {_SIGNIFICANCE_LEVEL} "
        "in a paired randomization test against the first system."
    )
    if not markdown:
        return f"{format_aligned_table(rows)}\n\n{legend}\n{comparison.signature}"
    rows.insert(1, [":--", *["--:"] * (len(columns) - 1)])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{table}\n\n{legend}\n\n`{comparison.signature}`"


def _format_number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{100 * value:.2f}"


def _format_interval(interval: ConfidenceInterval) -> str:
    return f"[{_format_number(interval.low)}, {_format_number(interval.high)}]"


def _format_difference(difference: ScoreDifference) -> tuple[str, str]:
    star = "*" if difference.p_value < _SIGNIFICANCE_LEVEL else " "
    p_value = f"{difference.p_value:.3f}" if difference.p_value >= 0.0005 else "<0.001"
    return f"{100 * difference.value:+.2f} {_format_interval(difference.interval)}", p_value + star


def format_aligned_table(rows: list[list[str]]) -> str:
    """Left-align the first column and right-align the others, by their width in a terminal."""
    widths = [max(map(_get_display_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        paddings = [" " * (width - _get_display_width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [padding + cell for padding, cell in zip(paddings[1:], row[1:], strict=True)]
        lines.append("  ".join([row[0] + paddings[0], *cells]).rstrip())
    return "\n".join(lines)


def _get_display_width(text: str) -> int:
    """Return the number of terminal columns: two for a wide character, and none for a combining mark."""
    visible = (character for character in text if unicodedata.category(character) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in visible)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", escape_control_characters(text))
