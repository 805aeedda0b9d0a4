"""The cumulative plot of descriptiveness scores, after Show and Tell (Vinyals et al., 2015)."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cutline.apps.human_eval.legend import add_legend
from cutline.apps.human_eval.questions import DESCRIPTIVENESS_QUESTION
from cutline.apps.human_eval.summary import QuestionSummary
from cutline.errors import CutlineError
from cutline.utils.filesystem import check_output_path, replace_atomically


def save_plot(path: Path, summaries: Sequence[QuestionSummary], overwrite: bool = False) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".png", ".svg", ".pdf"):
        raise CutlineError(f"{path}: the file name must end in .png, .svg or .pdf")
    check_output_path(path, overwrite)
    with replace_atomically(path) as temporary_path:
        create_cumulative_plot(summaries).savefig(temporary_path, format=suffix[1:], dpi=150)


def create_cumulative_plot(summaries: Sequence[QuestionSummary]) -> Figure:
    systems = [system for summary in summaries for system in summary.systems if system.at_least]
    if not systems:
        raise CutlineError(
            f"Cannot plot: the question {DESCRIPTIVENESS_QUESTION.name!r} has no answers in this study."
        )
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.add_subplot()
    lines = []
    for system, line_style in zip(systems, cycle(["-", "--", "-.", ":"])):
        thresholds, fractions = zip(*system.at_least or (), strict=True)
        lines += axes.step(thresholds, fractions, where="pre", linestyle=line_style, linewidth=2)
    axes.set(xlim=(1, 4), ylim=(-0.01, 1.01), xticks=list(DESCRIPTIVENESS_QUESTION.choices))
    axes.set(xlabel="Mean score (1: unrelated, 4: no errors)", ylabel="Captions with at least this score")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    add_legend(figure, lines, systems)
    return figure
