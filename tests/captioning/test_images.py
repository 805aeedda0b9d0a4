import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms

from cutline import ImageError
from cutline.data.file_listing import find_images
from cutline.data.images import load_image, load_square_image

ORANGE = (255, 102, 0)


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    if image_format == "HEIF":  # Registering the plugin would hide a loader that depends on the registration.
        pillow_heif.encode(image.mode, image.size, image.tobytes(), file, **options)
    else:
        image.save(file, image_format, **options)
    return file.getvalue()


def approximate_color(color):
    return pytest.approx(color, abs=6)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("RGB", image_format) for image_format in ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP")]
    + [("P", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGBA", "PNG")],
)
def test_load_image_preserves_colors_regardless_of_suffix(tmp_path, mode, image_format):
    file = tmp_path / "a.JPG"
    file.write_bytes(encode_image(Image.new("RGB", (64, 64), ORANGE).convert(mode), image_format))
    assert load_image(file).getpixel((30, 30)) == approximate_color(ORANGE)


def test_load_image_reads_grayscale_and_first_animation_frame():
    assert load_image(encode_image(Image.new("L", (8, 8), 90), "JPEG")).getpixel((0, 0)) == approximate_color(
        (90, 90, 90)
    )
    first, second = (Image.new("RGB", (8, 8), color) for color in (ORANGE, "blue"))
    assert (
        load_image(encode_image(first, "GIF", save_all=True, append_images=[second])).getpixel((0, 0))
        == ORANGE
    )


def test_load_image_applies_icc_profile_and_ignores_invalid_one():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    red = Image.new("RGB", (8, 8), "red")
    assert load_image(encode_image(red, "PNG", icc_profile=swapped)).getpixel((0, 0)) == approximate_color(
        (0, 0, 255)
    )
    assert load_image(encode_image(red, "PNG", icc_profile=b"junk")).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("gray_level", [0, 255])
def test_load_image_keeps_shape_on_transparency_visible(mode, gray_level):
    image = Image.new("RGBA", (16, 16), (gray_level, gray_level, gray_level, 0))
    image.paste((gray_level, gray_level, gray_level, 255), (4, 4, 12, 12))
    loaded = load_image(encode_image(image.convert(mode), "PNG"))
    assert (loaded.getpixel((8, 8))[0], loaded.getpixel((0, 0))[0]) == (gray_level, 255 - gray_level)


@pytest.mark.parametrize(("image_format", "max_value"), [("PNG", 65535), ("TIFF", 65535), ("TIFF", 4095)])
def test_load_image_rescales_16_bit_grayscale(image_format, max_value):
    image = Image.fromarray(np.array([[0, max_value // 2, max_value]], np.uint16))
    assert np.asarray(load_image(encode_image(image, image_format)))[0, :, 0].tolist() == pytest.approx(
        [0, 127, 255], abs=1
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_load_image_applies_exif_orientation_once(image_format):
    image = Image.new("RGB", (128, 64), "blue")
    image.paste("red", (0, 0, 64, 64))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = load_image(encode_image(image, image_format, exif=exif.tobytes()))
    assert upright.size == load_image(upright).size == (64, 128)
    assert upright.getpixel((32, 10)) == approximate_color((255, 0, 0))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0rubbish", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"])
def test_load_image_ignores_damaged_exif(exif):
    assert load_image(encode_image(Image.new("RGB", (8, 4)), "JPEG", exif=exif)).size == (8, 4)


@pytest.mark.parametrize("size", [(1, 1), (1000, 1), (1, 5000)])
def test_load_square_image_accepts_extreme_aspect_ratios(size):
    assert load_square_image(encode_image(Image.new("RGB", size), "PNG"), 512, Image.LANCZOS).shape == (
        512,
        512,
        3,
    )


def test_load_image_decodes_large_jpeg_at_reduced_size():
    content = encode_image(Image.new("L", (8192, 6144), 99), "JPEG")
    assert load_image(content, size=512).size == (1024, 768)


def create_png_with_declared_size(width, height):
    png = encode_image(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


NOISE = encode_image(
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)), "JPEG"
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (NOISE[: len(NOISE) // 2], "truncated"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not an image"),
        (create_png_with_declared_size(20_000, 20_000), "limit of 250 megapixels"),
        (create_png_with_declared_size(100_000, 100_000), "limit of 250 megapixels"),
    ],
    ids=["empty", "truncated", "html", "postscript", "400_megapixels", "10_gigapixels"],
)
def test_load_image_error_names_file_and_reason(tmp_path, content, message):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(ImageError, match=rf"bad\.jpg: .*{message}"):
        load_image(tmp_path / "bad.jpg")


def test_load_image_accepts_common_array_layouts():
    array = np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)
    for equivalent in (array / 255, array.astype(int), array.transpose(2, 0, 1), torch.from_numpy(array)):
        assert np.array_equal(load_image(equivalent), array)
    for invalid in (np.zeros((2, 8, 8, 3)), np.zeros((0, 0)), None, 7):
        with pytest.raises(ImageError, match="expected a path"):
            load_image(invalid)


@pytest.mark.parametrize(
    "values",
    [
        [-0.03, 0.5, 1.04],
        [0, 127.5, 260],
        [-2.1, 0.25, 2.6],
        [-1, 0, 1],
        [0, 4, 8],
        [-3.4e38, 1000, 2000, 3000],
    ],
)
def test_load_image_infers_range_of_float_array(values):
    gray_levels = np.asarray(load_image(np.array([[np.nan, *values]])))[0, -3:, 0]
    assert gray_levels.tolist() == pytest.approx([0, 127, 255], abs=1)


def test_load_image_does_not_modify_input():
    image = Image.new("RGB", (8, 8))
    image.info["note"] = "mine"
    assert load_image(image) is not image
    assert image.info == {"note": "mine"}


def test_find_images_skips_hidden_files_duplicates_and_symlink_cycles(tmp_path):
    expected_names = ["B.JPG", "été à Paris.jpeg", "sub/x.heic"]
    ignored_names = [
        "._a.jpg",
        "Thumbs.db",
        ".DS_Store",
        "@eaDir/t.jpg",
        ".hidden/h.jpg",
        "B.txt",
        "../outside.jpg",
    ]
    root = tmp_path / "top"
    for name in [*expected_names, *ignored_names, "a.CR2", "sub/b.cr2", "clip.mov"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "sub/loop").symlink_to(root)
    (root / "up").symlink_to(tmp_path)
    (root / "alias").symlink_to(root / "sub")
    os.mkfifo(root / "pipe.jpg")

    listing = find_images([root, root / "sub/../B.JPG"])
    assert listing.images == [root / name for name in expected_names]
    assert listing.unsupported_counts == {".cr2": 2, ".mov": 1, ".jpg": 1}


def test_find_images_follows_directory_symlink(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/a.jpg").touch()
    (tmp_path / "top").mkdir()
    (tmp_path / "top/link").symlink_to(tmp_path / "elsewhere")
    assert find_images([tmp_path / "top"]).images == [Path(tmp_path, "top/link/a.jpg")]
