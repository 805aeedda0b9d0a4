"""JPEG thumbnails, for image formats that browsers cannot display."""

import io

from cutline.data.images import ImageSource, load_image


def create_jpeg_thumbnail(image: ImageSource, max_side: int) -> bytes:
    """Return an upright sRGB JPEG of at most `max_side` pixels a side. It has no metadata, so no caption."""
    thumbnail = load_image(image, max_side)
    thumbnail.thumbnail((max_side, max_side))
    jpeg = io.BytesIO()
    thumbnail.save(jpeg, "JPEG", quality=88)
    return jpeg.getvalue()
