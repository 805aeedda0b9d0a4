"""`cutline eval`"""

from pathlib import Path
from typing import Any

import click

from cutline.cli import options
from cutline.utils.filesystem import check_output_path, write_atomically


@click.command("eval", no_args_is_help=True)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.argument("data", type=Path)
@click.option("--split", metavar="NAME", help="train, val, test or all.  [default: test]")
@options.images_option
@options.splits_option
@click.option("--json", "as_json", is_flag=True, help="Print one flat object, on coco-caption's 0-1 scale.")
@click.option("--intervals", is_flag=True, help="Add 95% bootstrap confidence intervals.")
@click.option("-o", "--output", type=Path, metavar="FILE", help="Also write the captions, as JSON Lines.")
@click.option("--overwrite", is_flag=True, help="Replace the output file if it exists.")
@options.create_generation_option("beam")
@options.best_option
@options.create_generation_option("length_penalty")
@options.lookahead_option
@options.create_generation_option("style")
@options.rerank_option
@click.option(
    "--recall", is_flag=True, help="Score text-to-image and image-to-text retrieval instead of captions."
)
@options.likelihood_option
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Score a fixed sample of N images.")
@options.device_option
@options.precision_option
def evaluate(
    models: tuple[str, ...],
    data: Path,
    as_json: bool,
    intervals: bool,
    output: Path | None,
    overwrite: bool,
    **arguments: Any,
) -> None:
    """Caption a split of DATA and score it. Several models are decoded as an ensemble."""
    if output and arguments["recall"]:
        raise click.UsageError("--recall writes no captions: omit --output.")
    if overwrite and not output:
        raise click.UsageError("--overwrite needs --output.")
    if output:
        _check_not_input(output, [data, arguments["splits"]])
        check_output_path(output, overwrite)

    from cutline.data.writers.reports import format_json_line, to_bytes
    from cutline.jobs.evaluate import evaluate
    from cutline.metrics import report

    scores = evaluate(models, data, **arguments)
    format_scores = report.format_scores_json if as_json else report.format_scores_table
    click.echo(format_scores(scores, scores.intervals() if intervals else {}))
    if output:
        rows = zip(scores.images, scores.captions, strict=True)
        lines = (format_json_line({"file": file, "caption": caption}) for file, caption in rows)
        check_output_path(output, overwrite)  # The file may have been created during the evaluation.
        write_atomically(output, to_bytes("".join(lines)))
    if scores.failed:
        raise SystemExit(1)


def _check_not_input(output: Path, input_paths: list[Path | None]) -> None:
    """Refuse an existing `output` that is one of `input_paths` or inside one, even with --overwrite."""
    if not output.exists():
        return
    for path in input_paths:
        if path is None or not path.exists():
            continue
        if output.samefile(path):
            raise click.UsageError(f"{output} holds the references or splits. Choose another --output.")
        if output.resolve().is_relative_to(path.resolve()):
            raise click.UsageError(
                f"{output} is inside {path}, and may hold references or splits. Choose another --output."
            )
