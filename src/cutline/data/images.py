"""Load any supported image source as an upright sRGB image."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image, ImageChops, ImageCms, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from cutline.data.image_decoding import decode_image
from cutline.data.transparency import flatten_transparency
from cutline.errors import ImageError

ImageSource = str | os.PathLike[str] | bytes | Image.Image | npt.NDArray[np.generic]

# Increment when the same bytes decode to different pixels, so that cached features are not reused.
DECODER_VERSION = 2

_VALID_CHANNEL_SHAPES = ((), (2,), (3,), (4,))

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def get_image_path(source: ImageSource) -> Path | None:
    return Path(source) if isinstance(source, str | os.PathLike) else None


def get_image_name(source: ImageSource) -> str:
    return str(get_image_path(source) or f"<{type(source).__name__}>")


def load_image(source: ImageSource, size: int | None = None) -> Image.Image:
    """Return an RGB image with its EXIF orientation and ICC profile applied, or raise `ImageError`.

    With `size`, a large image may be downscaled, but no side to less than `size` pixels.
    """
    path = get_image_path(source)
    try:
        if path is not None:
            with path.open("rb") as file:
                return _convert_to_upright_srgb(decode_image(file, size), size)
        if isinstance(source, bytes | bytearray | memoryview):
            return _convert_to_upright_srgb(decode_image(io.BytesIO(source), size), size)
        if isinstance(source, Image.Image):
            return _convert_to_upright_srgb(source, size)
        return _convert_to_upright_srgb(_array_to_image(source), size)
    except Exception as error:  # Decoders raise many exception types for damaged files.
        raise ImageError(get_image_name(source), _describe_error(error)) from error


def load_square_image(source: ImageSource, size: int, resample: int) -> npt.NDArray[np.uint8]:
    """Return the image resized to shape (size, size, 3) with the Pillow filter `resample`."""
    return np.asarray(load_image(source, size).resize((size, size), resample))


def normalize_box(pixel_box: Sequence[float], image_size: tuple[int, int]) -> tuple[float, ...] | None:
    """Convert pixel (left, top, width, height) to (left, top, right, bottom), clipped to [0, 1].

    Returns None if the box has no area inside the image.
    """
    left, top, width, height = pixel_box
    edges = zip((left, top, left + width, top + height), 2 * image_size, strict=True)
    box = tuple(min(max(edge / extent, 0.0), 1.0) for edge, extent in edges)
    return box if box[0] < box[2] and box[1] < box[3] else None


def _describe_error(error: Exception) -> str:
    match error:
        case UnidentifiedImageError():
            return "not an image in a format that Cutline reads"
        case OSError(strerror=str(reason)):
            return reason.lower()
        case OSError() | SyntaxError():
            return f"damaged image ({error})"
    return str(error) or type(error).__name__


def _array_to_image(source: object) -> Image.Image:
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if (
        array.dtype.kind not in "buif"
        or not array.size
        or array.ndim < 2
        or array.shape[2:] not in _VALID_CHANNEL_SHAPES
    ):
        raise ValueError(
            "expected a path, bytes, a PIL image, or an array of height x width (x 3 or 4 channels), "
            f"not {array.dtype} of shape {array.shape}"
        )
    return Image.fromarray(_to_uint8(array))


def _to_uint8(array: npt.NDArray[np.generic]) -> npt.NDArray[np.uint8]:
    if array.dtype == np.uint8:
        return array.astype(np.uint8, copy=False)
    values = array.astype(np.float32)
    is_valid = np.abs(values) < 1e30  # Excludes NaN and no-data sentinel values.
    black, white = _infer_value_range(values[is_valid], is_integer=array.dtype.kind != "f")
    values[~is_valid] = black
    values -= black
    values *= 255 / (white - black)
    return np.rint(values.clip(0, 255, out=values), out=values).astype(np.uint8)


def _infer_value_range(values: npt.NDArray[np.float32], is_integer: bool) -> tuple[float, float]:
    """Return the (black, white) levels: a standard range that fits `values`, or else their own range."""
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    if is_integer and low >= 0:
        # Use the smallest bit depth that fits: 12-bit data would look black on a 16-bit scale.
        scales = [2**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if high < 2**bits]
    else:  # Allow for overshoot from resampling.
        scales = [white for white in (1, 255) if -0.2 * white <= low and white // 8 <= high <= 1.2 * white]
    if scales:
        return 0, scales[0]
    return (low, high) if low < high else (low - abs(low), high + abs(high))


def _convert_to_upright_srgb(image: Image.Image, size: int | None) -> Image.Image:
    image.load()
    transpose = _get_exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _convert_deep_grayscale(image)
    if image.has_transparency_data and image.mode != "RGBA":
        image = image.convert("RGBA")
    elif image.mode not in ("RGB", "RGBA", "CMYK", "L"):
        image = image.convert("RGB")
    if size and min(image.size) >= 4 * size:
        image = image.reduce(min(image.size) // (2 * size))
    if image.mode == "RGBA":
        image = flatten_transparency(image)
    if profile and image.mode != "L":
        with suppress(ImageCms.PyCMSError):  # Ignore a damaged profile.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image.convert("RGB")
    image.info = {}  # The orientation and the color profile have been applied.
    return image if transpose is None else image.transpose(transpose)


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # Ignore damaged EXIF data.
        return _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _convert_deep_grayscale(image: Image.Image) -> Image.Image:
    """Convert an image of more than 8 bits per sample to mode L, or LA if it has a transparent value."""
    values = np.asarray(image)
    if max_value := _get_max_sample_value(image):
        scaled = np.minimum(values * np.float32(255 / max_value), 255)
        result = Image.fromarray(np.rint(scaled).astype(np.uint8))
    else:
        result = Image.fromarray(_to_uint8(values))
    if _is_white_zero(image):
        result = ImageChops.invert(result)
    if "transparency" in image.info:
        result.putalpha(Image.fromarray(values != image.info["transparency"]))
    return result


def _get_max_sample_value(image: Image.Image) -> int | None:
    """Return the full-scale value that the file declares, or None if it must be inferred from the pixels."""
    if not isinstance(image, TiffImageFile):
        return 65535 if image.format in ("PNG", "PPM", "JPEG2000", "HEIF") and image.mode != "F" else None
    if not image.mode.startswith("I;16"):
        return None
    if max_values := image.tag_v2.get(ExifTags.Base.MaxSampleValue):
        return int(max_values[0])
    bit_count = int(image.tag_v2[ExifTags.Base.BitsPerSample][0])
    if bit_count < 16 or _is_white_zero(image) or image.info.get("icc_profile"):
        return (1 << bit_count) - 1
    return None  # Scientific cameras store 10 to 14 bits in a 16-bit TIFF without declaring it.


def _is_white_zero(image: Image.Image) -> bool:
    return isinstance(image, TiffImageFile) and image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == 0
