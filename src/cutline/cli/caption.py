"""`cutline caption`"""

import os
import sys
from pathlib import Path
from typing import Any

import click

from cutline.cli import options as shared
from cutline.errors import CutlineError


@click.command(no_args_is_help=True)
@click.argument("paths", nargs=-1, required=True)
@shared.create_model_option()
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["text", "jsonl", "csv", "coco", "html"], case_sensitive=False),
    help="[default: as the output's suffix says, else text]",
)
@click.option("-o", "--output", type=Path, metavar="FILE", help="Write here. A killed run resumes.")
@click.option(
    "--write",
    multiple=True,
    type=click.Choice(["txt", "xmp", "metadata"], case_sensitive=False),
    help="Also keep captions beside the images. Repeatable.",
)
@click.option("--extension", default="txt", metavar="EXT", help="Text sidecar extension.  [default: txt]")
@click.option("--prefix", default="", help="A trigger word to put before what --write writes.")
@click.option(
    "--regenerate", is_flag=True, help="Redo Cutline's own captions, except those that were edited."
)
@click.option("--overwrite", is_flag=True, help="Replace every caption, and the output. It can be undone.")
@shared.add_generation_options
@shared.rerank_option
@shared.device_option
@shared.precision_option
@shared.batch_size_option
def caption(
    paths: tuple[str, ...],
    models: tuple[str, ...],
    format_name: str | None,
    output: Path | None,
    write: tuple[str, ...],
    extension: str,
    prefix: str,
    regenerate: bool,
    overwrite: bool,
    rerank: str | None,
    device: str,
    precision: str,
    batch_size: int | None,
    **generation_options: Any,
) -> None:
    """Caption image files and directories. A PATH of - reads paths from standard input.

    Exits with 0 if every image was captioned, 1 if some failed, and 2 for wrong usage or unusable input.
    """
    from tqdm import tqdm

    from cutline.apps.caption_job.job import CaptionJob
    from cutline.apps.caption_job.summary import list_notices
    from cutline.apps.summary import format_counts, format_skipped_files
    from cutline.data.caption_store.updates import ReplacePolicy
    from cutline.data.file_listing import find_images
    from cutline.data.writers.reports import escape_control_characters

    if not prefix.isprintable():
        raise click.UsageError("--prefix must be one line of text.")
    if prefix and not write:
        raise click.UsageError("--prefix goes with --write. To begin the caption itself, use --opening.")
    if extension != "txt" and "txt" not in write:
        raise click.UsageError("--extension goes with --write txt.")
    if regenerate and overwrite:
        raise click.UsageError("Pass either --regenerate or --overwrite, not both.")
    if regenerate and not (write or output):
        raise click.UsageError("--regenerate goes with --write or --output.")
    listing = find_images(name for path in paths for name in (_read_stdin_paths() if path == "-" else [path]))
    if not any(map(os.path.lexists, listing.images)):
        missing = f"{listing.images[0]}: no such file or directory" if listing.images else ""
        raise CutlineError(
            missing or f"no images in {', '.join(paths)}{format_skipped_files(listing.unsupported_counts)}"
        )
    policy = ReplacePolicy.KEEP
    if overwrite:
        policy = ReplacePolicy.OVERWRITE
    elif regenerate:
        policy = ReplacePolicy.REGENERATE

    with CaptionJob(listing, format_name, output, write, extension, prefix, policy) as job:
        from cutline.pipelines.captioner import load

        captioner = load(models, rerank=rerank, device=device, precision=precision)
        options = captioner.resolve_options(**shared.drop_unset_options(generation_options))
        captions = job.generate_captions(captioner, options, batch_size)
        image_count = len(listing.roots)
        try:
            for result in tqdm(
                captions, total=image_count, unit="image", smoothing=0, disable=None, leave=False
            ):
                if result.error:
                    tqdm.write(escape_control_characters(f"{result.file}: {result.error}"), file=sys.stderr)
            if image_count > 1 or listing.unsupported_counts or not job.counts["captioned"]:
                click.echo(
                    escape_control_characters(format_counts(job.counts, listing.unsupported_counts)), err=True
                )
        finally:
            for notice in list_notices(job, paths, prefix, extension, overwrite and bool(write)):
                click.echo(escape_control_characters(notice), err=True)
    sys.exit(1 if job.counts["failed"] else 0)


def _read_stdin_paths() -> list[str]:
    data = sys.stdin.buffer.read().removeprefix(b"\xef\xbb\xbf")
    if b"\0" in data:
        raise CutlineError("standard input: expected UTF-8 text with a path on each line")
    return [os.fsdecode(line) for line in data.splitlines() if line.strip()]
