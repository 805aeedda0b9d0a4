"""`cutline match`"""

import sys
from pathlib import Path

import click

from cutline.cli import options


@click.command()
@click.argument("data", type=click.Path(path_type=Path))
@options.images_option
@click.option("--worst", type=click.IntRange(min=1), metavar="N", help="Print only the N lowest scores.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
@click.option("--model", default="siglip", metavar="NAME|DIR", help="A SigLIP model.  [default: siglip]")
@options.device_option
@options.precision_option
def match(
    data: Path,
    images: Path | None,
    worst: int | None,
    as_json: bool,
    model: str,
    device: str,
    precision: str,
) -> None:
    """Find wrong captions: list each caption's similarity to its image, lowest first.

    DATA is a directory with .txt sidecars or a metadata file, or any caption file that names its images.
    """
    from tqdm import tqdm

    from cutline.data.readers.path_resolution import read_captions_with_paths
    from cutline.data.writers.reports import escape_control_characters, format_json_line, to_bytes
    from cutline.errors import CutlineError, ImageError

    captioned_images = read_captions_with_paths(data, images)
    if images and not any(path.absolute().is_relative_to(images.absolute()) for path, _ in captioned_images):
        raise CutlineError(f"{data}: its image paths are absolute, so --images {images} does not apply.")
    # Imported late, so that an error in the input is reported without waiting for PyTorch.
    from cutline.retrieval.siglip_scorer import Matcher

    matcher = Matcher(model, device=device, precision=precision)
    results = tqdm(
        matcher.match_many(captioned_images),
        total=len(captioned_images),
        unit="image",
        disable=None,
        leave=False,
    )
    rows = []
    has_failures = False
    for (path, _), result in zip(captioned_images, results, strict=True):
        if isinstance(result, ImageError):
            has_failures = True
            tqdm.write(escape_control_characters(str(result)), file=sys.stderr)
        else:
            rows += [(path, caption_match) for caption_match in result]
    for path, caption_match in sorted(rows, key=lambda row: row[1].score)[:worst]:
        if as_json:
            line = format_json_line({"file": str(path), **vars(caption_match)})
        else:
            columns = [f"{caption_match.score:6.3f}", str(path), caption_match.caption]
            line = "\t".join(map(escape_control_characters, columns)) + "\n"
        click.echo(to_bytes(line), nl=False)
    if has_failures:
        raise SystemExit(1)
