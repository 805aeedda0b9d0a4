"""In-memory repairs of image files that viewers display and Pillow rejects."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from hashlib import shake_128

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
MAX_ICC_PROFILE_BYTES = 64 << 20

_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_FILLER = shake_128().digest(512).replace(b"\xff", b"")  # Arbitrary entropy-coded data, with no marker.
_TIFF_PHOTOMETRIC_ENTRY = b"\x01\x06\x00\x03\x00\x00\x00\x01"  # Big-endian: tag 262, type SHORT, count 1.


def strip_png_metadata(content: bytes) -> tuple[bytes, bytes | None]:
    """Return the PNG without ancillary chunks, and its ICC profile. Intact tRNS and eXIf chunks are kept."""
    chunks = [PNG_SIGNATURE]
    icc_profile = None
    offset = len(PNG_SIGNATURE)
    while offset < len(content):
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])
        chunk = content[offset:end]
        chunk_type = chunk[4:8]
        is_intact = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if chunk_type[:1].isupper() or (is_intact and chunk_type in (b"tRNS", b"eXIf")):
            chunks.append(chunk)
        elif is_intact and chunk_type == b"iCCP" and icc_profile is None:
            icc_profile = _decompress_icc_profile(chunk[8:-4])
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            break
        offset = end
    return b"".join(chunks), icc_profile


def _decompress_icc_profile(chunk_data: bytes) -> bytes:
    """Return an empty profile if it is damaged or exceeds `MAX_ICC_PROFILE_BYTES`."""
    compressed = chunk_data.partition(b"\0")[2][1:]  # After the name and the compression method.
    decompressor = zlib.decompressobj()
    with suppress(zlib.error):
        profile = decompressor.decompress(compressed, MAX_ICC_PROFILE_BYTES)
        if decompressor.eof:
            return profile
    return b""


def complete_jpeg(content: bytes) -> tuple[bytes, bytes]:
    """Return the JPEG with an end marker, and a copy that has filler data before that marker.

    libjpeg invents the pixels of a truncated scan without an error. The two results decode to the same
    pixels only if the decoder never needed the filler, which shows that the scan was complete.
    """
    if content.endswith(bytes(8)):  # An interrupted copy leaves zeros, which would decode as pixels.
        content = content.rstrip(b"\0")
    content = content.removesuffix(b"\xff")
    restart_intervals = b"".join(bytes([0xFF, 0xD0 + index]) + _JPEG_FILLER for index in range(8))
    return content + _JPEG_END_MARKER, content + _JPEG_FILLER + restart_intervals + _JPEG_END_MARKER


def mark_tiff_black_is_zero(content: bytes) -> bytes:
    """Relabel a big-endian WhiteIsZero TIFF, which Pillow cannot open at 16 bits."""
    return content.replace(_TIFF_PHOTOMETRIC_ENTRY + b"\0\0", _TIFF_PHOTOMETRIC_ENTRY + b"\0\1")


def merge_avif_property_boxes(content: bytes) -> bytes:
    """Merge the `ipma` boxes that some encoders write for color and alpha: libavif accepts only one.

    A `free` box fills the space saved, so that file offsets remain valid.
    """
    meta_start, meta_end = _find_box(content, b"meta", 0, len(content))
    start, end = _find_box(content, b"iprp", meta_start + 12, meta_end)
    boxes = [content[left:right] for left, right in _iterate_boxes(content, start + 8, end)]
    associations = [box for box in boxes if box[4:8] == b"ipma"]
    versions = {box[8:12] for box in associations}
    if len(associations) < 2 or len(versions) > 1:
        raise ValueError("expected several ipma boxes with the same version and flags")
    entry_count = sum(int.from_bytes(box[12:16]) for box in associations)
    entries = b"".join(box[16:] for box in associations)
    if entry_count > len(entries):
        raise ValueError(f"entry_count={entry_count} exceeds the size of the ipma boxes")
    merged = _create_box(b"ipma", versions.pop() + entry_count.to_bytes(4) + entries)
    properties = _create_box(b"iprp", b"".join(box for box in boxes if box[4:8] != b"ipma") + merged)
    padding = _create_box(b"free", bytes(end - start - len(properties) - 8))
    return content[:start] + properties + padding + content[end:]


def _iterate_boxes(content: bytes, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of each ISO base media box between `start` and `end`."""
    while 8 <= (size := int.from_bytes(content[start : start + 4])) <= end - start:
        yield start, start + size
        start += size


def _find_box(content: bytes, box_type: bytes, start: int, end: int) -> tuple[int, int]:
    for box_start, box_end in _iterate_boxes(content, start, end):
        if content[box_start + 4 : box_start + 8] == box_type:
            return box_start, box_end
    raise ValueError(f"no box of type {box_type!r}")


def _create_box(box_type: bytes, payload: bytes) -> bytes:
    return (8 + len(payload)).to_bytes(4) + box_type + payload
