"""`cutline explain`"""

from pathlib import Path
from typing import Any

import click

from cutline.cli import options


@click.command(no_args_is_help=True)
@click.argument("image", type=Path)
@options.create_model_option()
@click.option(
    "-o", "--output", type=Path, metavar="FILE", help="A .png or .html file.  [default: NAME.explained.html]"
)
@click.option("--overwrite", is_flag=True, help="Replace the output file if it exists.")
@click.option("--caption", metavar="TEXT", help="Explain this caption instead of generating one.")
@click.option(
    "--occlusion", is_flag=True, help="Attribute by masking image patches, even if the model has attention."
)
@click.option("--regions", type=int, metavar="N", help="Draw up to N regions with their captions instead.")
@click.option("--box", metavar="X,Y,W,H", help="Draw this region of the image with its caption instead.")
@options.create_generation_option("beam")
@options.device_option
@options.precision_option
def explain(
    image: Path, models: tuple[str, ...], output: Path | None, overwrite: bool, **settings: Any
) -> None:
    """Draw a heatmap over IMAGE for each word of its caption, and list the model's detections."""
    from cutline.apps.explain import explain
    from cutline.apps.explain.rendering import select_renderer
    from cutline.data.writers.reports import escape_control_characters

    output = output or Path(f"{image.stem}.explained.html")
    select_renderer(output, overwrite)
    if output.exists() and image.exists() and output.samefile(image):
        raise click.UsageError(f"{output} is the input image. Choose another --output.")
    explanation = explain(image, models, **settings)
    explanation.save(output, overwrite)
    click.echo(escape_control_characters(explanation.caption))
    click.echo(escape_control_characters(f"Wrote {output}."), err=True)
