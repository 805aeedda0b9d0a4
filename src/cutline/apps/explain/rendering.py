"""Render a grid of titled images as a PNG image or an HTML page."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cutline.data.writers.html_gallery import render_page_header, to_data_uri
from cutline.errors import CutlineError
from cutline.utils.filesystem import check_output_path

_COLUMN_COUNT = 5
_TILE_INCHES = 2.4


class Tile(NamedTuple):
    image: Image.Image
    title: str
    annotation: str


Renderer = Callable[[str, Sequence[str], Sequence[Tile]], bytes]
"""Maps `(heading, notes, tiles)` to the content of a file."""


def select_renderer(file: Path, overwrite: bool) -> Renderer:
    """Return the renderer for the extension of `file`. Raises if `file` cannot be written."""
    renderers: dict[str, Renderer] = {".png": _render_png, ".html": _render_html, ".htm": _render_html}
    if file.suffix.lower() not in renderers:
        raise CutlineError(f"{file}: the file name must end in .png or .html")
    check_output_path(file, overwrite)
    return renderers[file.suffix.lower()]


def _render_html(heading: str, notes: Sequence[str], tiles: Sequence[Tile]) -> bytes:
    figures = (
        f'<figure><img src="{to_data_uri(tile.image)}" alt="{escape(tile.title or heading)}">'
        f"<figcaption><b>{escape(tile.title)}</b> "
        f"<small>{escape(tile.annotation)}</small></figcaption></figure>\n"
        for tile in tiles
    )
    page = f"{render_page_header(heading, notes)}{''.join(figures)}</main>\n</html>\n"
    return page.encode(errors="replace")


def _render_png(heading: str, notes: Sequence[str], tiles: Sequence[Tile]) -> bytes:
    from matplotlib.figure import Figure

    row_count = math.ceil(len(tiles) / _COLUMN_COUNT)
    width, height = tiles[0].image.size
    header = "\n".join(textwrap.fill(line, 120) for line in (heading, *notes))
    tile_inches = _TILE_INCHES if len(tiles) > 1 else 3 * _TILE_INCHES
    row_inches = tile_inches * min(height / width, 1.5) + 0.35  # The image and its title.
    header_inches = 0.25 * (2 + header.count("\n"))
    figure_size = (_COLUMN_COUNT * _TILE_INCHES, row_count * row_inches + header_inches)
    figure = Figure(figsize=figure_size, layout="constrained")
    figure.suptitle(header, parse_math=False)
    for index, tile in enumerate(tiles, start=1):
        axes = figure.add_subplot(row_count, min(_COLUMN_COUNT, len(tiles)), index)
        axes.imshow(tile.image)
        title = f"{tile.title} ({tile.annotation})" if tile.annotation else tile.title
        axes.set_title(title, fontsize=11, parse_math=False)
        axes.set_axis_off()
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph .* missing")
        try:
            figure.savefig(buffer, format="png")
        except UserWarning as error:
            raise CutlineError("the PNG's font lacks glyphs for this text. Write an .html page.") from error
    return buffer.getvalue()
