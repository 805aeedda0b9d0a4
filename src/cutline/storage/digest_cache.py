"""Cache the content digests of a directory's files, so that only changed files are hashed again."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from cutline.data.image_storage import ImageFile, compute_digest
from cutline.errors import ImageError
from cutline.utils.filesystem import compute_cache_key, get_cache_directory, write_atomically

log = logging.getLogger(__name__)

_DigestCache = dict[bytes, tuple[str, bytes]]
"""Maps a relative path to the file's stamp (see `read_stamp`) and the digest of its content."""


def compute_cached_digests(files: Iterable[Path], directory: Path) -> dict[Path, bytes | ImageError]:
    """Return the digest of each of `files`, which are under `directory`, or the error from reading it."""
    cache_file = get_cache_directory("folders") / compute_cache_key(directory.resolve())
    old_entries: _DigestCache = {}
    with suppress(OSError, msgspec.DecodeError):
        old_entries = msgspec.msgpack.decode(cache_file.read_bytes(), type=_DigestCache)
    new_entries: _DigestCache = {}
    results: dict[Path, bytes | ImageError] = {}
    prefix_length = len(os.fsencode(directory / "_")) - 1  # Includes the separator, and is 0 for ".".
    for file in files:
        relative_path = os.fsencode(file)[prefix_length:]
        stamp = read_stamp(file)
        cached_stamp, digest = old_entries.get(relative_path, (None, b""))
        if stamp != cached_stamp:
            try:
                digest = compute_digest(ImageFile(file).read_bytes())
            except ImageError as error:
                results[file] = error
                continue
        results[file] = digest
        new_entries[relative_path] = stamp, digest
    if new_entries != old_entries:
        try:
            write_atomically(cache_file, msgspec.msgpack.encode(new_entries))
        except OSError as error:
            log.warning("%s: %s. The next run will hash the images again.", cache_file, error.strerror)
    return results


def read_stamp(file: Path) -> str:
    """Return the size, mtime and ctime, or "" if `stat` fails. A program can reset mtime, but not ctime."""
    with suppress(OSError):
        status = file.stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ""
