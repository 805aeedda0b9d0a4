"""Remove the metadata from an image file, except its orientation and color profile.

A location can be in EXIF, XMP, IPTC, a maker note, a PNG text chunk, a second image or an appended video.
All metadata is therefore removed, not a list of GPS tags.
"""

import io
import logging
import re
from dataclasses import dataclass
from typing import Any

import pillow_heif
from PIL import ExifTags, Image, ImageSequence, JpegImagePlugin, PngImagePlugin

from cutline.data.images import load_image

log = logging.getLogger(__name__)

_COMPARISON_SIZE = 256
_EXIF_PREFIX = b"Exif\0\0"
_EMPTY_XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"/>'
_XMP_PACKET = re.compile(rb"<x:xmpmeta[^<>]*(?<!/)>.*?(?:</x:xmpmeta>|\Z)", re.DOTALL)
_METADATA_SIGNATURE = re.compile(
    rb"II\*\0\x08\0\0\0|MM\0\*\0\0\0\x08"  # EXIF, GeoTIFF
    rb"|<rdf:RDF|<gml:"  # XMP, GML
    rb"|8BIM\x04\x04"  # IPTC
    rb"|jumb....jumd"  # C2PA
    rb"|moov....mvhd|SEFT\Z",  # The video of a motion photo, Samsung's trailer
    re.DOTALL,
)

_JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_METADATA_MARKER = re.compile(rb"\xff[\xe0-\xef\xfe]")
_JPEG_RENDERING_SEGMENTS = (b"JFIF\0", b"ICC_PROFILE\0", b"Adobe")

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_RENDERING_CHUNKS = b"IHDR PLTE IDAT tRNS gAMA cHRM sRGB iCCP cICP sBIT bKGD pHYs acTL fcTL fdAT".split()

_TIFF_RENDERING_TAGS = {
    ExifTags.Base[name]
    for name in re.findall(
        r"\w+",
        """NewSubfileType ImageWidth ImageLength BitsPerSample Compression PhotometricInterpretation FillOrder
        StripOffsets Orientation SamplesPerPixel RowsPerStrip StripByteCounts XResolution YResolution
        PlanarConfiguration ResolutionUnit PageNumber Predictor WhitePoint PrimaryChromaticities ColorMap
        TileWidth TileLength TileOffsets TileByteCounts ExtraSamples SampleFormat JPEGTables YCbCrSubSampling
        ReferenceBlackWhite InterColorProfile""",
    )
}


@dataclass(frozen=True)
class StrippedImage:
    content: bytes
    is_reencoded: bool
    """If True, `content` is a PNG of the decoded image. Otherwise it has the input's pixel data."""


def strip_metadata(content: bytes) -> StrippedImage:
    """Return the image without its metadata. Raise `ImageError` if `content` cannot be decoded."""
    expected_image = load_image(content, _COMPARISON_SIZE)
    try:
        stripped = _strip_without_reencoding(content)
        if stripped == content or load_image(stripped, _COMPARISON_SIZE) == expected_image:
            return StrippedImage(stripped, is_reencoded=False)
    except Exception as error:  # Pillow and libheif raise many exception types for unusual files.
        log.debug("Re-encoding an image as PNG to remove its metadata: %s", error)
    output = io.BytesIO()
    load_image(content).save(output, "PNG")
    return StrippedImage(output.getvalue(), is_reencoded=True)


def _strip_without_reencoding(content: bytes) -> bytes:
    """Raise `ValueError` if the result would still contain metadata."""
    if content.startswith(_JPEG_SIGNATURE):
        stripped = _strip_jpeg(content)
    elif content.startswith(_PNG_SIGNATURE):
        stripped = _strip_png(content)
    else:
        stripped = _overwrite_metadata_blocks(content)
    remainder = stripped
    for orientation in range(1, 9):
        remainder = remainder.replace(_create_exif(orientation), b"")
    if match := _METADATA_SIGNATURE.search(remainder, pos=1):  # A TIFF file has the EXIF signature at 0.
        raise ValueError(f"the metadata signature {match[0]!r} remains")
    return stripped


def _strip_jpeg(content: bytes) -> bytes:
    file = io.BytesIO(content)
    image = JpegImagePlugin.JpegImageFile(file)
    header = content[: file.tell()]
    scans = content[file.tell() :].partition(_JPEG_END_MARKER)[0]
    if _JPEG_METADATA_MARKER.search(scans):
        raise ValueError("the JPEG has a metadata segment after its first scan")
    for name, payload in image.applist:
        if not payload.startswith(_JPEG_RENDERING_SEGMENTS):
            marker = 0xFE if name == "COM" else 0xE0 + int(name.removeprefix("APP"))
            header = header.replace(_create_jpeg_segment(marker, payload), b"", 1)
    orientation = _get_orientation(image.getexif())
    if orientation != 1:
        exif_segment = _create_jpeg_segment(0xE1, _EXIF_PREFIX + _create_exif(orientation))
        header = _JPEG_SIGNATURE + exif_segment + header.removeprefix(_JPEG_SIGNATURE)
    return header + scans + _JPEG_END_MARKER


def _create_jpeg_segment(marker: int, payload: bytes) -> bytes:
    return bytes([0xFF, marker]) + (len(payload) + 2).to_bytes(2) + payload


def _strip_png(content: bytes) -> bytes:
    orientation = _get_orientation(PngImagePlugin.PngImageFile(io.BytesIO(content)).getexif())
    file = io.BytesIO(content)
    output = io.BytesIO()
    output.write(file.read(len(_PNG_SIGNATURE)))
    chunks = PngImagePlugin.ChunkStream(file)
    while True:
        chunk_type, _, length = chunks.read()
        payload = file.read(length)
        chunks.crc_skip(chunk_type, payload)
        if chunk_type == b"IEND":
            PngImagePlugin.putchunk(output, chunk_type)
            return output.getvalue()
        if chunk_type in _PNG_RENDERING_CHUNKS:
            PngImagePlugin.putchunk(output, chunk_type, payload)
        if chunk_type == b"IHDR" and orientation != 1:
            PngImagePlugin.putchunk(output, b"eXIf", _create_exif(orientation))


def _overwrite_metadata_blocks(content: bytes) -> bytes:
    """Replace each block with one of equal length, so that the container's offsets stay valid."""
    replacements: dict[bytes, bytes] = {}
    for info in _read_frame_infos(content):
        if exif_block := info.get("exif"):
            exif = Image.Exif()
            exif.load(exif_block)
            replacements[exif_block.removeprefix(_EXIF_PREFIX)] = _create_exif(_get_orientation(exif))
        if xmp_block := info.get("xmp"):
            replacements[xmp_block] = _EMPTY_XMP.ljust(len(xmp_block))
        for item in info.get("metadata", []):
            replacements[item["data"]] = b""

    for block, replacement in replacements.items():
        if block not in content or len(replacement) > len(block):
            raise ValueError(f"a metadata block of {len(block)} bytes cannot be overwritten")
        content = content.replace(block, replacement.ljust(len(block), b"\0"))
    # HEIF's auxiliary images, GIF and JPEG 2000 have XMP packets that the libraries do not return.
    return _XMP_PACKET.sub(lambda packet: _EMPTY_XMP.ljust(len(packet[0])), content)


def _read_frame_infos(content: bytes) -> list[dict[Any, Any]]:
    """Return each frame's `info`. Raise `ValueError` if the file has metadata that is not in a block."""
    if content[4:8] == b"ftyp":  # Pillow's HEIF and AVIF plugins return modified EXIF, not the stored bytes.
        return [frame.info for frame in pillow_heif.open_heif(content)]
    image = Image.open(io.BytesIO(content), formats=("WEBP", "TIFF", "GIF", "BMP", "PPM", "JPEG2000"))
    if image.info.get("comment"):
        raise ValueError(f"the {image.format} has a comment")
    if image.format == "TIFF":
        for frame in ImageSequence.Iterator(image):
            if tags := set(frame.getexif()) - _TIFF_RENDERING_TAGS:
                raise ValueError(f"the TIFF has the metadata tags {sorted(tags)}")
    return [image.info]


def _get_orientation(exif: Image.Exif) -> int:
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _create_exif(orientation: int) -> bytes:
    """Return an EXIF block, without its prefix, whose only tag is `orientation`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes().removeprefix(_EXIF_PREFIX)
