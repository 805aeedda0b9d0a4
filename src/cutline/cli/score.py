"""`cutline score`"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from cutline.metrics import METRICS, TOKENIZERS

if TYPE_CHECKING:
    from cutline.metrics.scores import Scores

CommandT = TypeVar("CommandT", bound=Callable[..., Any])


def _parse_metric_names(
    context: click.Context, option: click.Parameter, names: str | None
) -> list[str] | None:
    return None if names is None else names.lower().replace(",", " ").split()


_SCORING_OPTIONS = [
    click.option(
        "--metrics",
        metavar="NAMES",
        callback=_parse_metric_names,
        help=f"Comma-separated metrics to compute: {', '.join(METRICS)}.",
    ),
    click.option(
        "--frequencies", metavar="FILE", help="Take CIDEr's document frequencies from these captions."
    ),
    click.option(
        "--train", metavar="FILE", help="Training captions, for the fraction of results that occur in them."
    ),
    click.option(
        "--boxes", metavar="FILE", help="A COCO instances file, as additional ground truth for CHAIR."
    ),
    click.option(
        "--language",
        metavar="CODE",
        help="Language code, such as en or de.  [default: detected from the references]",
    ),
    click.option(
        "--tokenizer",
        type=click.Choice(TOKENIZERS),
        help="ptb supports any language; coco matches pycocoevalcap; none only splits on whitespace.  "
        "[default: ptb, or coco for segmented Chinese, Japanese or Thai]",
    ),
    click.option(
        "--resamples",
        type=click.IntRange(1, 1_000_000),
        default=1000,
        show_default=True,
        help="Number of resamples for confidence intervals and significance tests.",
    ),
    click.option(
        "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Random seed for resampling."
    ),
    click.option("--subset", is_flag=True, help="Exit with status 0 even if some references have no result."),
]


def add_scoring_options(command: CommandT) -> CommandT:
    for option in reversed(_SCORING_OPTIONS):
        command = option(command)
    return command


def exit_if_partial(scores: "Scores", subset: bool) -> None:
    """Exit with status 1 if a result is an error, or if one is missing and `subset` is False."""
    if scores.missing and not subset:
        click.echo("The scores are partial. Add --subset if the results are meant to be a subset.", err=True)
        raise SystemExit(1)
    if scores.failed:
        raise SystemExit(1)


@click.command()
@click.argument("results")
@click.argument("references")
@click.option("--json", "as_json", is_flag=True, help="Print one flat object, on coco-caption's 0-1 scale.")
@click.option("--per-image", is_flag=True, help="Print each image's scores instead, as JSON Lines.")
@click.option("--intervals", is_flag=True, help="Add 95% bootstrap confidence intervals.")
@add_scoring_options
def score(
    results: str,
    references: str,
    as_json: bool,
    per_image: bool,
    intervals: bool,
    resamples: int,
    seed: int,
    subset: bool,
    **options: Any,
) -> None:
    """Score captions against references, as the papers do.

    RESULTS has one caption for each image, and REFERENCES any number. Either may be COCO or Karpathy JSON,
    JSON Lines, CSV, TSV, a workbook or a Flickr token file.
    """
    from cutline.data.writers.reports import format_json_line, to_bytes
    from cutline.metrics import report, scoring

    if per_image and intervals:
        raise click.UsageError(
            "--intervals applies to corpus scores, and cannot be combined with --per-image."
        )
    scores = scoring.score(results, references, **options)
    if per_image:
        rows = ({"image": image, **row} for image, row in scores.per_image.items())
        click.echo(to_bytes("".join(map(format_json_line, rows))), nl=False)
    else:
        format_scores = report.format_scores_json if as_json else report.format_scores_table
        click.echo(format_scores(scores, scores.intervals(resamples, seed) if intervals else {}))
    exit_if_partial(scores, subset)
