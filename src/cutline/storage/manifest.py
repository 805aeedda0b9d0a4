"""Detect corrupt files in a cache directory, without reading the files whose metadata is unchanged."""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from cutline.errors import CutlineError
from cutline.storage.digest_cache import read_stamp
from cutline.utils.filesystem import write_atomically

_MANIFEST_FILE = "manifest.json"


class CacheMissError(CutlineError):
    """A cached file is absent, unreadable, or differs from what was written."""


class _FileRecord(msgspec.Struct):
    checksum: str
    stamp: str
    """The file's size, mtime and ctime when `checksum` was last verified."""


def compute_checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def write_manifest(directory: Path) -> None:
    """Record the checksum and the stamp of each file in `directory`."""
    records = {}
    for file in directory.iterdir():
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())  # A power failure could otherwise lose the data but keep the stamp.
        records[file.name] = _FileRecord(compute_checksum(file), read_stamp(file))
    write_atomically(directory / _MANIFEST_FILE, msgspec.json.encode(records))


def verify_files(directory: Path, stems: Collection[str]) -> list[Path]:
    """Return the recorded files whose stem is in `stems`, or raise `CacheMissError`.

    A file is hashed only if its stamp has changed, as it does after a write or a copy.
    """
    manifest = directory / _MANIFEST_FILE
    try:
        records = msgspec.json.decode(manifest.read_bytes(), type=dict[str, _FileRecord])
        files = [directory / name for name in records if Path(name).stem in stems]
        stamps = {file: read_stamp(file) for file in files}
        changed = {file: stamp for file, stamp in stamps.items() if stamp != records[file.name].stamp}
        for file, stamp in changed.items():
            if compute_checksum(file) != records[file.name].checksum:
                raise CacheMissError(f"{file}: the checksum does not match")
            records[file.name].stamp = stamp
    except OSError as error:
        raise CacheMissError(f"{error.filename or directory}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CacheMissError(f"{manifest}: {error}") from error
    if missing := set(stems) - {file.stem for file in files}:
        raise CacheMissError(f"{manifest}: no record of {', '.join(sorted(missing))}")
    if changed:
        with suppress(OSError):  # In a read-only cache, the next run hashes these files again.
            write_atomically(manifest, msgspec.json.encode(records))
    return files
