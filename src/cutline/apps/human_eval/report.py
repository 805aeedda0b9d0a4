"""The summary of a study as text for a terminal, or as JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from cutline.apps.human_eval.questions import QUESTIONS
from cutline.apps.human_eval.store import Ratings
from cutline.apps.human_eval.summary import Agreement, Estimate, QuestionSummary, SystemSummary
from cutline.data.writers.reports import escape_control_characters
from cutline.metrics.report import format_aligned_table

_SCORE_THRESHOLDS = (1.5, 2, 2.5, 3, 3.5, 4)


def format_json_report(ratings: Ratings, summaries: Sequence[QuestionSummary]) -> str:
    complete_item_count, item_count = ratings.completion_counts or (None, None)
    report = {
        "questions": [asdict(summary) for summary in summaries],
        "raters": ratings.answer_counts_by_rater,
        "items": item_count,
        "complete_items": complete_item_count,
    }
    return json.dumps(report, indent=2)


def format_text_report(ratings: Ratings, summaries: Sequence[QuestionSummary]) -> str:
    sections = [section for summary in summaries for section in _format_question(summary)]
    sections.append(
        "Brackets hold 95% intervals, from resampling the images." if sections else "No ratings yet."
    )
    if ratings.answer_counts_by_rater and ratings.completion_counts:
        answer_counts = ", ".join(
            f"{escape_control_characters(rater)} {count:,}"
            for rater, count in ratings.answer_counts_by_rater.items()
        )
        sections[-1] += "\n{:,} of {:,} items have all their raters.".format(*ratings.completion_counts)
        sections[-1] += f" Answers given: {answer_counts}."
    return "\n\n".join(sections)


def _format_question(summary: QuestionSummary) -> Iterator[str]:
    """Yield the table of means, and for a scored question also the table of cumulative fractions."""
    question = QUESTIONS[summary.name]
    is_scored = question.min_positive_answer is None
    format_spec = ".2f" if is_scored else ".1%"
    has_differences = any(system.difference for system in summary.systems)
    header = ["", "mean" if is_scored else "share", "captions", "ratings"]
    if has_differences:
        header += ["against the first", "p"]
    rows = [header]
    for system in summary.systems:
        row = [
            escape_control_characters(system.name),
            _format_estimate(system.mean, format_spec),
            f"{system.captions:,}",
            f"{system.ratings:,}",
        ]
        if system.difference:
            row += [_format_estimate(system.difference, f"+{format_spec}"), f"{system.p:.3f}"]
        elif has_differences:
            row += ["", ""]
        rows.append(row)
    yield f"{question.title}\n{format_aligned_table(rows)}\n{_format_agreement(summary.agreement)}"
    if is_scored:
        cumulative_rows = [["", *map(str, _SCORE_THRESHOLDS)]]
        for system in summary.systems:
            cumulative_rows.append(
                [escape_control_characters(system.name), *_format_cumulative_fractions(system)]
            )
        yield f"Captions whose mean score is at least\n{format_aligned_table(cumulative_rows)}"


def _format_cumulative_fractions(system: SystemSummary) -> list[str]:
    cells = []
    for threshold in _SCORE_THRESHOLDS:
        fractions = (fraction for score, fraction in system.at_least or () if score >= threshold)
        cells.append(f"{next(fractions):.1%}")
    return cells


def _format_agreement(agreement: Agreement | None) -> str:
    if agreement is None:
        return "Agreement: no caption has two raters yet."
    alpha = _format_estimate(agreement.alpha, ".3f") if agreement.alpha else "undefined, as no answer differs"
    return (
        f"Agreement on {agreement.captions:,} captions: two raters answer alike {agreement.same:.1%} "
        f"of the time; Krippendorff's alpha is {alpha}."
    )


def _format_estimate(estimate: Estimate, format_spec: str) -> str:
    value = format(estimate.value, format_spec)
    if estimate.low is None:
        return value
    return f"{value} [{estimate.low:{format_spec}}, {estimate.high:{format_spec}}]"
