import io
import struct
import subprocess
import sys
import zlib
from types import SimpleNamespace

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from cutline import ImageError
from cutline.data.images import load_image
from cutline.encoders.feature_cache import FeatureCache
from cutline.pipelines.croppable_image import CroppableImage

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8))
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"optimize": True}]


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def create_chunk(chunk_type, data, crc=None):
    crc = zlib.crc32(chunk_type + data) if crc is None else crc
    return struct.pack(">I4s", len(data), chunk_type) + data + struct.pack(">I", crc)


def load_gray_row(content):
    return np.asarray(load_image(content))[0, :, 0].tolist()


@pytest.mark.parametrize("offset", [33, -12], ids=["before_pixels", "after_pixels"])
@pytest.mark.parametrize(
    "chunk",
    [
        create_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(b"a" * 3_000_000)),
        create_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b"a" * 3_000_000)),
        create_chunk(b"pHYs", bytes(9), crc=1),
        create_chunk(b"pHYs", bytes(2)),
        create_chunk(b"iCCP", b"name\0\0not zlib", crc=1),
    ],
    ids=["large_text", "large_xmp", "bad_crc", "short_chunk", "bad_profile"],
)
def test_load_image_ignores_defective_png_metadata(chunk, offset):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encode_image(NOISE.quantize(4), "PNG", transparency=0, exif=exif)
    assert np.array_equal(load_image(content[:offset] + chunk + content[offset:]), load_image(content))


def test_load_image_applies_large_png_profile():
    profile = SRGB_PROFILE.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    content = encode_image(Image.new("RGB", (8, 8), "red"), "PNG", icc_profile=profile + bytes(2_000_000))
    assert load_image(content).getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=6)


def test_load_image_rejects_damaged_png_pixels_and_header():
    content = encode_image(NOISE, "PNG")
    for damaged in (content[: len(content) // 2], content[:29] + bytes(4) + content[33:]):
        with pytest.raises(ImageError):
            load_image(damaged)


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
@pytest.mark.parametrize("missing_byte_count", [1, 2])
def test_load_image_accepts_jpeg_without_end_marker(options, missing_byte_count):
    content = encode_image(NOISE, "JPEG", **options)
    assert np.array_equal(load_image(content[:-missing_byte_count], 8), load_image(content, 8))


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_load_image_rejects_truncated_jpeg(options):
    content = encode_image(NOISE, "JPEG", **options)
    for length in (len(content) // 2, len(content) - 20):
        with pytest.raises(ImageError, match="truncated"):
            load_image(content[:length], 8)


def test_load_image_rejects_jpeg_truncated_at_restart_marker():
    content = encode_image(NOISE, "JPEG", restart_marker_blocks=1)
    with pytest.raises(ImageError, match="truncated"):
        load_image(content[: content.index(b"\xff\xd3")])


def test_load_image_rejects_progressive_jpeg_with_zero_filled_tail():
    content = encode_image(NOISE, "JPEG", progressive=True)
    with pytest.raises(ImageError, match="truncated"):
        load_image(content[: len(content) // 2] + bytes(100_000))


def split_avif_property_box(content):
    """Rewrite Pillow's two-item `ipma` box as one box for each item, as cavif does."""
    start = content.index(b"ipma") - 4
    end = start + int.from_bytes(content[start : start + 4])
    entries = content[start + 16 : end]
    first_length = 3 + entries[2]
    boxes = b"".join(
        struct.pack(">I4sII", 16 + len(entry), b"ipma", 0, 1) + entry
        for entry in (entries[:first_length], entries[first_length:])
    )
    result = bytearray(content[:start] + boxes + content[end:])
    extents = content.index(b"iloc") + 18
    for offset in (content.index(b"meta") - 4, content.index(b"iprp") - 4, extents, extents + 14):
        result[offset : offset + 4] = (int.from_bytes(result[offset : offset + 4]) + 16).to_bytes(4)
    return bytes(result)


def test_load_image_accepts_avif_with_separate_alpha_properties():
    image = Image.new("RGBA", (32, 32))
    image.paste("red", (8, 8, 24, 24))
    content = encode_image(image, "AVIF")
    assert np.array_equal(load_image(split_avif_property_box(content)), load_image(content))


@pytest.mark.parametrize(
    ("image_format", "options"),
    [("PNG", {}), ("PPM", {}), ("JPEG2000", {}), ("TIFF", {"icc_profile": SRGB_PROFILE})],
    ids=["png", "pgm", "jpeg2000", "tiff_with_profile"],
)
def test_load_image_keeps_dark_16_bit_tones(image_format, options):
    image = Image.fromarray(np.array([[0, 2056, 4000]], np.uint16))
    assert load_gray_row(encode_image(image, image_format, **options)) == [0, 8, 16]


def test_load_image_uses_tiff_max_sample_value():
    image = Image.fromarray(np.array([[0, 257, 1000]], np.uint16))
    assert load_gray_row(encode_image(image, "TIFF", tiffinfo={281: 4095})) == [0, 16, 62]


@pytest.mark.parametrize(("dtype", "compression"), [("<u2", "raw"), (">u2", "raw"), ("<u2", "tiff_lzw")])
def test_load_image_inverts_white_is_zero_tiff(dtype, compression):
    image = Image.fromarray(np.array([[0, 4000, 65535]], dtype))
    content = encode_image(image, "TIFF", tiffinfo={262: 0}, compression=compression)
    assert load_gray_row(content) == [255, 239, 0]


def test_load_image_applies_16_bit_png_transparency():
    image = Image.fromarray(np.array([[0, 4000]], np.uint16))
    assert load_gray_row(encode_image(image, "PNG", transparency=0)) == [255, 16]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("image_format", "options"),
    [("JPEG", {}), ("PNG", {}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"})],
)
def test_load_image_is_independent_of_pillow_pixel_limit(monkeypatch, image_format, options):
    content = encode_image(NOISE, image_format, **options)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert load_image(content).size == NOISE.size


@pytest.mark.filterwarnings("error")
def test_crop_box_is_independent_of_pillow_pixel_limit(monkeypatch):
    expected = NOISE.crop((16, 24, 48, 48))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert CroppableImage.from_source(NOISE).crop_box((0.25, 0.5, 0.75, 1)) == expected


def test_load_image_leaves_pillow_settings_unchanged(tmp_path):
    pillow_heif.from_pillow(NOISE).save(tmp_path / "a.heic")
    script = """
import sys
from PIL import Image, ImageFile, PngImagePlugin

def get_settings():
    limits = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK
    return limits, dict(Image.OPEN), dict(Image.SAVE), dict(Image.EXTENSION)

Image.init()
expected = get_settings()
from cutline.data.images import load_image
assert load_image(sys.argv[1]).size == (64, 48)
assert get_settings() == expected
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.heic"], check=True)


def test_feature_cache_ignores_features_of_earlier_decoder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path))
    directory = tmp_path / "features/encoder"
    directory.mkdir(parents=True)
    digest = bytes(16)
    (directory / "keys").write_bytes(digest)
    (directory / "rows").write_bytes(bytes(8))
    cache = FeatureCache(SimpleNamespace(fingerprint="encoder", shape=(4,)))
    assert list(cache.find_missing({digest: None})) == [digest]
