"""A plot legend that stays readable for system names of any length and script."""

import logging
import textwrap
import unicodedata
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.lines import Line2D

from cutline.apps.human_eval.summary import SystemSummary
from cutline.data.writers.reports import escape_control_characters

log = logging.getLogger(__name__)

_MAX_LINE_LENGTH = 72  # characters
_MAX_TWO_COLUMN_LENGTH = 32  # characters
_MARGIN_INCHES = 0.2


def add_legend(figure: Figure, lines: Sequence[Line2D], systems: Sequence[SystemSummary]) -> None:
    """Add a legend above the axes, and enlarge `figure` by the space that the legend takes.

    A system whose name no installed font can render is labelled with its row number in the report.
    """
    labels = []
    font_families = list(FontProperties().get_family())
    for row_number, system in enumerate(systems, start=1):
        name = escape_control_characters(system.name)
        fallback_families = _find_fallback_families(name)
        if fallback_families is None:
            log.warning(
                "No installed font can render %r, so the plot calls it 'system %d'.", name, row_number
            )
            name = f"system {row_number}"
        else:
            font_families += fallback_families
        labels.append(f"{_wrap_name(name)} (mean {system.mean.value:.2f})")

    legend = figure.legend(
        lines,
        labels,
        loc="outside upper center",
        ncols=2 if max(map(len, labels)) <= _MAX_TWO_COLUMN_LENGTH else 1,
        frameon=False,
        handlelength=3,
        prop={"family": list(dict.fromkeys(font_families))},
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    legend_box = legend.get_window_extent().transformed(figure.dpi_scale_trans.inverted())  # inches
    width, height = figure.get_size_inches()
    figure.set_size_inches(max(width, legend_box.width + 2 * _MARGIN_INCHES), height + legend_box.height)


def _wrap_name(name: str) -> str:
    has_wide_characters = any(unicodedata.east_asian_width(character) in "WF" for character in name)
    return textwrap.fill(name, _MAX_LINE_LENGTH // 2 if has_wide_characters else _MAX_LINE_LENGTH)


def _find_fallback_families(text: str) -> list[str] | None:
    """Return the families that `text` needs besides the default font, or None if a character is in none."""
    missing = set(map(ord, text)).difference(get_font(findfont(FontProperties())).get_charmap())
    families = []
    # Matplotlib's Last Resort font maps every character to a placeholder box.
    installed = {font.name for font in fontManager.ttflist if font.weight == 400 and font.style == "normal"}
    for family in sorted(name for name in installed if not name.startswith(("Last Resort", "."))):
        if not missing:
            break
        covered = missing.intersection(get_font(findfont(FontProperties(family=[family]))).get_charmap())
        if covered:
            families.append(family)
            missing -= covered
    return None if missing else families
