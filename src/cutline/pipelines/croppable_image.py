"""A decoded image that is kept in memory, so that a pipeline can crop regions from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from cutline.data.images import ImageSource, get_image_path, load_image

_MAX_IMAGE_SIZE = 1536
_MIN_CROP_SIZE = 512


@dataclass(frozen=True)
class CroppableImage:
    """Its methods take a normalized box: left, top, right and bottom, from 0 to 1."""

    pil_image: Image.Image
    original_size: tuple[int, int]
    """Width and height in pixels, after EXIF rotation and before downscaling."""
    file: Path | None

    @classmethod
    def from_source(cls, image: ImageSource, box: Sequence[float] = ()) -> "CroppableImage":
        """Load `image` and downscale it, but keep `_MIN_CROP_SIZE` pixels for the shorter side of `box`.

        Here `box` is as in `Options`: left, top, width and height in pixels.
        """
        pil_image = load_image(image)
        original_size = pil_image.size
        max_side: float = _MAX_IMAGE_SIZE
        if box:
            box_side = max(1, min(box[2:]))
            max_side = max(max_side, _MIN_CROP_SIZE * max(original_size) / box_side)
        pil_image.thumbnail((max_side, max_side), reducing_gap=1)
        return cls(pil_image, original_size, get_image_path(image))

    def crop_box(self, box: Sequence[float], margin: float = 0.0) -> Image.Image:
        """Return the crop of `box`, extended on each side by `margin` times its width or height."""
        width, height = self.pil_image.size
        left, top, right, bottom = _scale_box(box, width, height)
        margin_x = margin * (right - left)
        margin_y = margin * (bottom - top)
        crop_left = max(0, int(left - margin_x))
        crop_top = max(0, int(top - margin_y))
        crop_width = max(1, min(width, round(right + margin_x)) - crop_left)
        crop_height = max(1, min(height, round(bottom + margin_y)) - crop_top)
        # Unlike `Image.crop`, this does not apply the host program's decompression-bomb limit.
        crop = Image.new(self.pil_image.mode, (crop_width, crop_height))
        crop.paste(self.pil_image, (-crop_left, -crop_top))
        return crop

    def to_pixel_box(self, box: Sequence[float]) -> tuple[int, ...]:
        """Return `box` as left, top, width and height, in pixels of the original image."""
        left, top, right, bottom = map(round, _scale_box(box, *self.original_size))
        return left, top, right - left, bottom - top


def _scale_box(box: Sequence[float], width: int, height: int) -> tuple[float, float, float, float]:
    left, top, right, bottom = box
    return left * width, top * height, right * width, bottom * height
