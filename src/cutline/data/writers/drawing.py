"""Draw labeled boxes on an image."""

from collections.abc import Iterable, Sequence
from itertools import cycle

from PIL import Image, ImageDraw

_COLORS = ("yellow", "cyan", "lime", "magenta", "orange", "white")


def draw_boxes(image: Image.Image, boxes: Iterable[tuple[str, Sequence[float]]]) -> None:
    """Draw each (label, normalized [left, top, right, bottom]) on `image`, in place."""
    draw = ImageDraw.Draw(image)
    font_size = max(12, max(image.size) // 32)
    for (label, box), color in zip(boxes, cycle(_COLORS)):
        left, top, right, bottom = to_pixel_box(box, image)
        draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=color, width=2)
        draw.text((left + 4, top + 2), label, color, font_size=font_size, stroke_width=2, stroke_fill="black")


def to_pixel_box(box: Sequence[float], image: Image.Image) -> list[int]:
    return [round(edge * extent) for edge, extent in zip(box, 2 * image.size, strict=True)]
