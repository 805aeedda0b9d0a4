"""`cutline rate`"""

import shlex
from pathlib import Path
from typing import Any

import click

from cutline.cli import options

_QUESTION_NAMES = ("describes", "as-good", "person")
_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.group()
def rate() -> None:
    """Run a blind human evaluation of captions: create a study, serve it, then report."""


@rate.command(no_args_is_help=True)
@click.argument("results", nargs=-1, required=True, type=Path)
@click.argument("references", type=Path)
@click.option(
    "--out", type=Path, default="study.db", show_default=True, metavar="FILE", help="The study to create."
)
@options.images_option
@click.option(
    "--ask",
    "questions",
    type=click.Choice(_QUESTION_NAMES),
    multiple=True,
    default=_QUESTION_NAMES,
    help="describes: a four-point scale. as-good: a comparison with a reference. "
    "person: whether a person wrote it. Repeatable.  [default: all]",
)
@click.option(
    "--sample",
    type=click.IntRange(1, 100_000),
    default=100,
    show_default=True,
    metavar="N",
    help="Number of images to sample.",
)
@click.option(
    "--raters",
    type=click.IntRange(1, 1000),
    default=3,
    show_default=True,
    metavar="N",
    help="Number of raters for each caption.",
)
@click.option("--seed", default=0, show_default=True, help="Seed for sampling images and references.")
def new(results: tuple[Path, ...], references: Path, out: Path, **settings: Any) -> None:
    """Create a study from the RESULTS of one or more systems and human-written REFERENCES."""
    from cutline.apps.human_eval.study_builder import build_study
    from cutline.data.readers.captions import format_name_list
    from cutline.data.writers.reports import escape_control_characters

    info = build_study(out, results, references, **settings)
    if info.skipped_images:
        click.echo(f"Skipped: {format_name_list(info.skipped_images)}.", err=True)
    if info.unreferenced_images:
        names = format_name_list(info.unreferenced_images)
        click.echo(f"No references in {references}, so not sampled: {names}.", err=True)
    serve_command = shlex.join(["cutline", "rate", "serve", str(out)])
    summary = (
        f"Wrote {out}: {info.item_count:,} items, on {info.image_count:,} of the "
        f"{info.available_image_count:,} images that have captions by all of: {', '.join(info.systems)}. "
        f"Start it with `{serve_command}`."
    )
    click.echo(escape_control_characters(summary), err=True)
    if info.skipped_images:
        raise SystemExit(1)


@rate.command()
@click.argument("study", type=_EXISTING_FILE, default="study.db")
@click.option("--port", type=click.IntRange(0, 65535), default=8001, show_default=True, metavar="N")
@options.host_option
@options.api_key_option
@options.allow_host_option
def serve(study: Path, port: int, **settings: Any) -> None:
    """Serve a new or partly rated STUDY to its raters. Each answer is saved immediately."""
    from cutline.apps import http
    from cutline.apps.human_eval.server import create_rating_app

    access = http.AccessPolicy(**settings)
    app = create_rating_app(study, access)
    listener = http.create_listener(access.host, port)
    click.echo(f"Serving the study {click.format_filename(study.absolute())}", err=True)
    http.run_server(app, listener)


@rate.command()
@click.argument("study", type=_EXISTING_FILE, default="study.db")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--plot", type=Path, metavar="FILE", help="Save the cumulative plot as .png, .svg or .pdf.")
@click.option("--overwrite", is_flag=True, help="Replace an existing --plot file.")
def report(study: Path, as_json: bool, plot: Path | None, overwrite: bool) -> None:
    """Print the means and inter-rater agreement of a STUDY, or of Flickr8k's ExpertAnnotations.txt."""
    from cutline.apps.human_eval.report import format_json_report, format_text_report
    from cutline.apps.human_eval.summary import read_ratings, summarize_ratings

    if overwrite and not plot:
        raise click.UsageError("--overwrite applies only with --plot.")
    if plot and plot.exists() and plot.samefile(study):
        raise click.UsageError(f"{plot} is the study itself. Choose another --plot.")
    ratings = read_ratings(study)
    summaries = summarize_ratings(ratings)
    format_report = format_json_report if as_json else format_text_report
    click.echo(format_report(ratings, summaries))
    if plot:
        from cutline.apps.human_eval.plot import save_plot

        save_plot(plot, summaries, overwrite)
