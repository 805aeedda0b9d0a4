"""Iterate over the files of a tar shard, and detect the damage that `tarfile` reads as a normal end."""

import bz2
import gzip
import io
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from cutline.data.image_storage import MAX_IMAGE_BYTES
from cutline.data.readers.captions import ParseError

LINK_ERROR = "a link, not a regular file: create the archive with tar --dereference --hard-dereference"

_END_MARKER_SIZE = 2 * tarfile.BLOCKSIZE
_MAX_RECORD_SIZE = 1 << 20
# By magic number. Unlike the stream mode of tarfile, these read concatenated streams and verify checksums.
_DECOMPRESSORS: dict[bytes, Callable[[Any], io.BufferedIOBase]] = {
    b"\x1f\x8b\x08": lambda file: gzip.GzipFile(fileobj=file),
    # With the block size and the block's magic number, because a member's name may start with "BZh".
    **{b"BZh%d1AY&SY" % block_size: bz2.BZ2File for block_size in range(1, 10)},
    b"\xfd7zXZ": lzma.LZMAFile,
}


class TarMember(NamedTuple):
    name: str
    read_bytes: Callable[[], bytes]
    """Returns the member's content. Valid until the next member is requested."""
    archive_index: int
    """Which of the file's concatenated archives holds the member."""
    is_link: bool


def iterate_members(source: Path | IO[bytes]) -> Iterator[TarMember]:
    """Yield the files and links that are not hidden. An open file is read once, without seeking.

    Raises `ParseError` on reaching a truncated, zero-filled or otherwise damaged range.
    """
    with _translate_errors(), _open_archive(source) as archive:
        archive_index = 0
        archive_start = 0
        data_end = 0
        for member in archive:
            header_offset = member.header_offset  # type: ignore[attr-defined]
            if header_offset > data_end:
                _check_end_marker(archive_start, data_end, header_offset)
                archive_index += 1
                archive_start = header_offset
            data_end = archive.offset
            is_link = member.islnk() or member.issym()
            if (member.isfile() or is_link) and not posixpath.basename(member.name).startswith("."):
                yield TarMember(member.name, partial(_read_member, archive, member), archive_index, is_link)
        _check_end_marker(archive_start, data_end, archive.offset)


def _check_end_marker(archive_start: int, data_end: int, archive_end: int) -> None:
    """Check that the zeros from `data_end` to `archive_end` are an end marker, padded to a whole record."""
    zero_count = archive_end - data_end
    if zero_count == 0:
        raise tarfile.ReadError(f"no end-of-archive marker at offset {data_end}")
    record_size = tarfile.RECORDSIZE
    if data_end > archive_start:
        # The record size (tar --blocking-factor) is not stored. Allow any power of two that divides the size.
        archive_size = archive_end - archive_start
        record_size = max(record_size, min(archive_size & -archive_size, _MAX_RECORD_SIZE))
    if zero_count >= _END_MARKER_SIZE + record_size:
        raise tarfile.ReadError(f"{zero_count} zero bytes at offset {data_end}, where files may be missing")


def _read_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    if not member.isfile():
        raise ParseError(LINK_ERROR)
    if member.size > MAX_IMAGE_BYTES:
        raise ParseError(f"{member.name!r} exceeds the limit of {MAX_IMAGE_BYTES >> 30} GiB")
    with _translate_errors():
        file = archive.extractfile(member)
        return file.read() if file else b""


@contextmanager
def _open_archive(source: Path | IO[bytes]) -> Iterator[tarfile.TarFile]:
    with ExitStack() as stack:
        if isinstance(source, Path):
            file = stack.enter_context(source.open("rb"))
        else:
            file = io.BufferedReader(_RawStream(source.read))
        stream: Any = file
        for magic_number, decompress in _DECOMPRESSORS.items():
            if file.peek().startswith(magic_number):
                # read1 returns the data before a truncation, which read would discard with its error.
                stream = _RawStream(stack.enter_context(decompress(file)).read1)
                break
        mode: Any = "r:" if stream.seekable() else "r|"
        with tarfile.open(fileobj=stream, mode=mode, tarinfo=_StrictTarInfo, ignore_zeros=True) as archive:
            yield archive


class _RawStream(io.RawIOBase):
    """An unseekable stream over a read function."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


class _StrictTarInfo(tarfile.TarInfo):
    """Raises on a truncated or invalid header, which tarfile would skip or read as the end of the archive."""

    header_offset: int
    """Unlike `offset`, it includes a global pax header that precedes the member."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        header_offset = archive.offset
        try:
            member = super().fromtarfile(archive)
        except (tarfile.EOFHeaderError, tarfile.EmptyHeaderError):  # type: ignore[attr-defined]
            raise  # A block of zeros, or the end of the file: see _check_end_marker.
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(error) from error
        member.header_offset = header_offset
        return member


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise ParseError(f"incomplete tar archive ({reason})") from error
