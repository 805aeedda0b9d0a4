"""`cutline search`"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from cutline.cli import options
from cutline.errors import CutlineError


@click.command(no_args_is_help=True)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("sentences", metavar="[SENTENCE]...", nargs=-1)
@click.option(
    "--image",
    type=Path,
    metavar="FILE",
    help="Rank each SENTENCE, or else the captions in DIRECTORY, for this image.",
)
@click.option("--model", default="siglip", metavar="NAME|DIR", help="The scoring model.  [default: siglip]")
@options.likelihood_option
@click.option(
    "--top", type=click.IntRange(min=1), default=10, metavar="N", help="Results per query.  [default: 10]"
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
@options.device_option
@options.precision_option
def search(
    directory: Path, sentences: tuple[str, ...], image: Path | None, top: int, as_json: bool, **settings: Any
) -> None:
    """Find the images in DIRECTORY that match each SENTENCE. Pass - to read sentences from standard input.

    The index is cached, and only new or changed images are encoded. With no SENTENCE, only build the index.
    """
    has_top = click.get_current_context().get_parameter_source("top") is not ParameterSource.DEFAULT
    if (has_top or as_json) and not (image or sentences):
        raise click.UsageError("--top and --json apply to results: pass a SENTENCE or --image.")

    from cutline.data.images import load_image
    from cutline.data.writers.reports import escape_control_characters

    if image:
        load_image(image, 1)  # Report an unreadable query image before the slow indexing step.

    from cutline.apps.image_search import Index

    index = Index(directory, **settings)
    for error in index.failed:
        click.echo(escape_control_characters(str(error)), err=True)
    if not (index.files or image):
        raise CutlineError(f"no images in {directory}")
    if not (image or sentences):
        click.echo(f"{len(index.files):,} images are indexed.", err=True)

    if image:
        candidates = list(_iter_sentences(sentences)) if sentences else None
        for result in index.sentences(image, candidates, top):
            _print_result(str(image), "sentence", str(result.sentence), result.score, as_json)
    else:
        show_query = len(sentences) > 1 or "-" in sentences
        for query in _iter_sentences(sentences):
            for result in index.images(query, top):
                _print_result(query, "file", str(result.file), result.score, as_json, show_query)
    sys.exit(1 if index.failed else 0)


def _print_result(
    query: str, key: str, value: str, score: float, as_json: bool, show_query: bool = False
) -> None:
    """Print a JSON line with `value` under `key`, or tab-separated columns: score, value[, query]."""
    from cutline.data.writers.reports import escape_control_characters, format_json_line, to_bytes

    if as_json:
        line = format_json_line({"query": query, key: value, "score": round(score, 4)})
    else:
        columns = [f"{score:.3f}", value]
        if show_query:
            columns.append(query)
        line = "\t".join(map(escape_control_characters, columns)) + "\n"
    click.echo(to_bytes(line), nl=False)


def _iter_sentences(sentences: tuple[str, ...]) -> Iterator[str]:
    for sentence in sentences:
        if sentence != "-":
            yield sentence
            continue
        try:
            yield from filter(None, map(str.strip, click.open_file("-", encoding="utf-8-sig")))
        except UnicodeDecodeError as error:
            raise CutlineError("standard input: expected UTF-8 text with a sentence on each line") from error
