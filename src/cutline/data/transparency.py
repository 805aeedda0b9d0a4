"""Composite a transparent image on a background against which its content is visible."""

import math

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageStat

_CELL_COUNT = 32  # Along the longer side.
_MAX_CELL_PIXELS = 16  # Along each side, after reduction.
_MIN_VISIBLE_ALPHA = 48
_MIN_SOLID_ALPHA = 128
_MIN_CONTRAST = 0.22  # As a fraction of the cell's highest alpha.
_MAX_HIDDEN_FRACTION = 0.05
_MAX_LUMINANCE_ON_WHITE = 200
_LIGHT_GRAY = "#aaaaaa"  # Contrasts with white, black and dark gray text.


def flatten_transparency(image: Image.Image) -> Image.Image:
    """Convert an RGBA image to RGB."""
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return image.convert("RGB")
    background = Image.new("RGB", image.size, _select_background(image))
    background.paste(image, mask=alpha)
    return background


def _select_background(image: Image.Image) -> str:
    """Return white, as viewers use, unless it hides content: then black, or gray if that hides content too.

    Text and lines drawn directly on transparency decide, however few pixels they have beside a solid
    area such as a figure's axes. The image is examined as a grid of cells.
    """
    cells = _split_into_cells(image)
    alpha = cells[3]
    max_alpha = alpha.max(axis=-1)
    min_contrast = _MIN_CONTRAST * max_alpha
    hidden_on_white = (alpha - cells[:3].min(axis=0)).max(axis=-1) < min_contrast
    hidden_on_black = cells[:3].max(axis=(0, -1)) < min_contrast

    solid = alpha.min(axis=-1) >= _MIN_SOLID_ALPHA
    outline = (max_alpha >= _MIN_VISIBLE_ALPHA) & ~solid
    near_solid = sliding_window_view(np.pad(solid, 1), (3, 3)).any(axis=(-2, -1))
    strokes = outline & ~near_solid
    if not strokes.any():
        return "black" if _is_pale(image) else "white"
    if hidden_on_white[strokes].mean() <= _MAX_HIDDEN_FRACTION:
        return "white"
    return _LIGHT_GRAY if hidden_on_black[outline].any() else "black"


def _split_into_cells(image: Image.Image) -> npt.NDArray[np.int16]:
    """Return premultiplied values of shape (channel, cell row, cell column, pixel)."""
    factor = math.ceil(max(image.size) / (_CELL_COUNT * _MAX_CELL_PIXELS))
    pixels = np.asarray(image.convert("RGBa").reduce(factor), np.int16)
    height, width = pixels.shape[:2]
    cell_size = math.ceil(max(height, width) / _CELL_COUNT)
    pixels = np.pad(pixels, ((0, -height % cell_size), (0, -width % cell_size), (0, 0)), mode="edge")
    row_count = len(pixels) // cell_size
    column_count = pixels.shape[1] // cell_size
    cells = pixels.reshape(row_count, cell_size, column_count, cell_size, 4).transpose(4, 0, 2, 1, 3)
    return cells.reshape(4, row_count, column_count, cell_size * cell_size)


def _is_pale(image: Image.Image) -> bool:
    alpha = image.getchannel("A")
    if not alpha.getbbox():
        return False
    return ImageStat.Stat(image.convert("L"), alpha).mean[0] > _MAX_LUMINANCE_ON_WHITE
