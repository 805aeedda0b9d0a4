"""The images of the page's download have no location data."""

import io
import json
import shutil
import subprocess

import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from cutline.apps.server.image_metadata import strip_metadata
from cutline.data.images import load_image
from cutline.errors import ImageError

LOCATION = b"Reykjavik"
XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description xmlns:exif="http://ns.adobe.com/exif/1.0/" exif:GPSLatitude="64,8.5N" '
    b'exif:GPSAreaInformation="Reykjavik"/></rdf:RDF></x:xmpmeta>'
)
VIDEO_TRAILER = b"\0\0\0\x30moov\0\0\0\x28mvhd" + LOCATION
FORMATS = ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF"]


def encode_image(image_format, **options):
    image = Image.radial_gradient("L").crop((0, 0, 192, 128)).convert("RGB")
    output = io.BytesIO()
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(output, **options)
    else:
        image.save(output, image_format, **options)
    return output.getvalue()


def encode_geotagged_image(image_format, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    gps_tags = {ExifTags.GPS.GPSLatitude: (64.0, 8.0, 30.0), ExifTags.GPS.GPSMapDatum: LOCATION.decode()}
    exif.get_ifd(ExifTags.IFD.GPSInfo).update(gps_tags)
    if image_format == "PNG":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", XMP, zip=True)
        options["pnginfo"].add_text("Location", LOCATION)
    if image_format == "TIFF":
        exif[ExifTags.Base.XMLPacket] = XMP
    return encode_image(image_format, exif=exif.tobytes(), xmp=XMP, **options)


def find_gps_groups(content):
    command = ["exiftool", "-json", "-a", "-G0", "-*GPS*", "-"]
    [tags] = json.loads(subprocess.run(command, input=content, capture_output=True, check=True).stdout)
    return {name.partition(":")[0] for name in tags} & {"EXIF", "XMP"}


@pytest.mark.parametrize("image_format", FORMATS)
def test_strip_metadata_keeps_pixels_and_orientation(image_format):
    content = encode_geotagged_image(image_format)
    stripped = strip_metadata(content)
    assert LOCATION in content
    assert LOCATION not in stripped.content
    assert stripped.is_reencoded == (image_format == "TIFF")
    assert load_image(stripped.content).size == (128, 192)
    assert load_image(stripped.content) == load_image(content)


@pytest.mark.skipif(not shutil.which("exiftool"), reason="exiftool is not on PATH")
@pytest.mark.parametrize("image_format", FORMATS)
def test_strip_metadata_leaves_no_gps_tag_for_exiftool(image_format):
    content = encode_geotagged_image(image_format)
    assert find_gps_groups(content) == {"EXIF", "XMP"}
    assert find_gps_groups(strip_metadata(content).content) == set()


@pytest.mark.parametrize("image_format", FORMATS)
def test_strip_metadata_removes_appended_video(image_format):
    content = encode_image(image_format) + VIDEO_TRAILER
    stripped = strip_metadata(content)
    assert LOCATION not in stripped.content
    assert load_image(stripped.content) == load_image(content)


def test_strip_metadata_removes_second_jpeg_image():
    content = encode_geotagged_image("MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    stripped = strip_metadata(content + encode_geotagged_image("JPEG"))
    assert LOCATION not in stripped.content
    assert not stripped.is_reencoded


def test_strip_metadata_removes_gif_comment():
    assert LOCATION not in strip_metadata(encode_image("GIF", comment=LOCATION)).content


@pytest.mark.parametrize("image_format", [*FORMATS, "GIF", "BMP", "PPM"])
def test_strip_metadata_does_not_change_image_without_metadata(image_format):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    content = encode_image(image_format, icc_profile=profile, progressive=True)
    assert strip_metadata(content).content == content


def test_strip_metadata_refuses_undecodable_file():
    with pytest.raises(ImageError, match="not an image"):
        strip_metadata(XMP)
