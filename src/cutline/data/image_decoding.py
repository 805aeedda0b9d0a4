"""Decode an image file with Pillow, without changing any of Pillow's global settings.

`Image.open` is not used: it applies the host program's decompression-bomb limit, and finds HEIF only
through a global registration.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import IO

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile
from pillow_heif import HeifImageFile, is_supported

from cutline.data.image_repair import (
    PNG_SIGNATURE,
    complete_jpeg,
    mark_tiff_black_is_zero,
    merge_avif_property_boxes,
    strip_png_metadata,
)

MAX_PIXELS = 250_000_000

# A file's content decides its format. Formats that Pillow passes to another program (EPS) are excluded.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_PREFIX_BYTES = 16


def decode_image(file: IO[bytes], size: int | None) -> Image.Image:
    """Return the first frame, loaded. With `size`, it may be reduced, but no side to less than `size`."""
    if not file.read(1):
        raise ValueError("the file is empty")
    try:
        return _load_pixels(file, size)
    except (OSError, SyntaxError, ValueError):
        with suppress(OSError, SyntaxError, ValueError):  # The original error is the one to report.
            if image := _load_repaired(file, size):
                return image
        raise


def _load_repaired(file: IO[bytes], size: int | None) -> Image.Image | None:
    """Load a file with a defect that viewers tolerate and Pillow does not, or return None."""
    file.seek(0)
    prefix = file.read(_PREFIX_BYTES)
    file.seek(0)
    if prefix.startswith(PNG_SIGNATURE):
        content, icc_profile = strip_png_metadata(file.read())
        image = _load_pixels(io.BytesIO(content), size)
        image.info["icc_profile"] = icc_profile
        return image
    if prefix.startswith(b"\xff\xd8"):
        content, padded_content = complete_jpeg(file.read())
        if _hash_pixels(content) == _hash_pixels(padded_content):
            return _load_pixels(io.BytesIO(content), size)
    if prefix[4:8] == b"ftyp":
        return _load_pixels(io.BytesIO(merge_avif_property_boxes(file.read())), size)
    if prefix.startswith(b"MM"):
        image = _load_pixels(io.BytesIO(mark_tiff_black_is_zero(file.read())), size)
        if isinstance(image, TiffImageFile) and image.mode == "I;16B":
            image.tag_v2[ExifTags.Base.PhotometricInterpretation] = 0
            return image
    return None


def _hash_pixels(content: bytes) -> bytes:
    return sha256(_load_pixels(io.BytesIO(content), None).tobytes()).digest()


def _load_pixels(file: IO[bytes], size: int | None) -> Image.Image:
    image = _open_image(file)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError(f"larger than the limit of {MAX_PIXELS // 1_000_000} megapixels")
    if size:
        image.draft(None, (size, size))
    if isinstance(image, TiffImageFile):  # Pillow applies the global limit if it allocates the buffer itself.
        stored_size = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        image.im = Image.new(image.mode, stored_size, color=None).im
    image.load()
    return image


def _open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    file.seek(0)
    prefix = file.read(_PREFIX_BYTES)
    for name in _find_formats(prefix):
        file.seek(0)
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # As `Image.open` does.
            if name == "HEIF":
                return HeifImageFile(file)  # type: ignore[no-untyped-call]
            return Image.OPEN[name][0](file, "")
    raise UnidentifiedImageError


def _find_formats(prefix: bytes) -> Iterator[str]:
    """Yield the formats whose signature matches `prefix`. Uncommon plugins are imported only if needed."""
    Image.preinit()
    for name in _FORMATS:
        if name not in Image.OPEN:
            Image.init()
        _, accept = Image.OPEN.get(name, (None, None))
        if accept and accept(prefix) is True:
            yield name
    if is_supported(prefix) and prefix[8:12] not in (b"avif", b"avis"):  # pillow-heif has no AV1 decoder.
        yield "HEIF"
