"""Split the inputs into work units. The result is deterministic, since part names are derived from it."""

import glob
import json
import os
import posixpath
import zlib
from collections import Counter, namedtuple
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from cutline.apps.batch_inference.braces import expand_braces
from cutline.apps.batch_inference.credentials import check_password_encoding, redact_credentials
from cutline.apps.batch_inference.filesystems import (
    FileSystem,
    get_url,
    is_local,
    resolve_url,
    unwrap_cache,
    wrap_storage_errors,
)
from cutline.apps.batch_inference.manifest import SourceVersions, normalize_source
from cutline.data.file_listing import (
    IMAGE_SUFFIXES,
    SIDECAR_SUFFIXES,
    DirectoryEntry,
    is_visible_file,
    walk_directory,
)
from cutline.data.readers.shards import TAR_SUFFIXES
from cutline.errors import CutlineError
from cutline.utils.filesystem import compute_cache_key

# The metadata fields that change with a file's content in the various file systems, most reliable first.
_VERSION_FIELDS = ("ETag", "etag", "CRC", "blob_id", "mtime", "LastModified", "last_modified")

FileInfo = Mapping[str, Any]
"""The metadata that fsspec's `info` and `ls` return, with at least "name", "size" and "type"."""


# Its repr is hashed into the names of stored parts.
_HashedFile = namedtuple("File", "path size")  # type: ignore[name-match]


class InputFile(NamedTuple):
    path: str
    size: int
    version_tag: str
    """The ETag, checksum or modification time, if the file system reports one."""

    @classmethod
    def from_entry(cls, entry: FileInfo) -> "InputFile":
        tag = next((str(entry[name]) for name in _VERSION_FIELDS if name in entry), "")
        return cls(entry["name"], entry["size"] or 0, tag)

    @property
    def version(self) -> str:
        return compute_cache_key((self.size, self.version_tag))

    @property
    def is_shard(self) -> bool:
        return _is_shard(self.path)


@dataclass(frozen=True)
class WorkUnit:
    """One shard, or a group of image files."""

    filesystem: FileSystem
    key: str
    """Identifies its part. It is a digest of the files that the unit had when it was first planned."""
    packed_files: bytes
    """`files` as compressed JSON, since the driver may hold a hundred million file names."""

    @classmethod
    def from_files(cls, filesystem: FileSystem, files: list[InputFile], key: str | None = None) -> "WorkUnit":
        key = key or compute_unit_key(filesystem, files)
        return cls(filesystem, key, zlib.compress(json.dumps(files).encode()))

    @property
    def files(self) -> list[InputFile]:
        return [InputFile(*file) for file in json.loads(zlib.decompress(self.packed_files))]

    def get_sources(self) -> dict[str, InputFile]:
        return {normalize_source(get_url(self.filesystem, file.path)): file for file in self.files}

    def get_versions(self) -> SourceVersions:
        return {source: file.version for source, file in self.get_sources().items()}

    def __str__(self) -> str:
        first, *others = self.files
        return get_url(self.filesystem, first.path) + (f" and {len(others)} more" if others else "")


def compute_unit_key(filesystem: FileSystem, files: list[InputFile]) -> str:
    """Return a digest of `files`, redacted so that no password can be brute-forced from a part's name."""
    redacted_files = [file._replace(path=redact_credentials(file.path)) for file in files]
    return hash_files(get_url(filesystem, files[0].path), redacted_files)


def hash_files(first_url: str, files: list[InputFile]) -> str:
    return compute_cache_key(
        (
            first_url,
            [_HashedFile(file.path, file.size) for file in files],
            [file.version_tag for file in files],
        )
    )


def find_units(inputs: Iterable[str], part_size: int, unsupported_counts: Counter[str]) -> Iterator[WorkUnit]:
    """Yield units that cover each image and shard once, even if `inputs` overlap.

    Other files are counted by suffix in `unsupported_counts`.
    """
    entries_by_root: dict[str, tuple[FileSystem, list[FileInfo]]] = {}
    urls_by_redacted_url: dict[str, str] = {}
    for pattern in sorted(inputs):
        for url in _expand_input(pattern):
            filesystem, path = resolve_url(url)
            redacted_url = redact_credentials(url)
            if urls_by_redacted_url.setdefault(redacted_url, url) != url:
                raise CutlineError(
                    f"{redacted_url}: two inputs differ only in a value that is masked as a credential, so "
                    "the `file` column could not distinguish them. Use a separate --out for each."
                )
            with wrap_storage_errors(url):
                matches = _find_matching_entries(filesystem, path)
                if not matches:
                    raise CutlineError(f"{url}: no such file or directory")
                first_filesystem, entries = entries_by_root.setdefault(
                    get_url(filesystem, ""), (filesystem, [])
                )
                if unwrap_cache(first_filesystem) != unwrap_cache(filesystem):
                    raise CutlineError(
                        f"{url}: another input has the same protocol and other connection options, so the "
                        "`file` column could not distinguish their files. Use a separate --out for each."
                    )
                entries.extend(matches)
    for filesystem, entries in entries_by_root.values():
        with wrap_storage_errors(get_url(filesystem, entries[0]["name"])):
            files = _select_files(_iter_files(filesystem, entries), unsupported_counts)
            yield from partition_files(filesystem, files, part_size)


def partition_files(filesystem: FileSystem, files: Iterable[InputFile], part_size: int) -> Iterator[WorkUnit]:
    """Yield a unit for each shard, and for each `part_size` image files."""
    images: list[InputFile] = []
    for file in files:
        if file.is_shard:
            yield WorkUnit.from_files(filesystem, [file])
        else:
            images.append(file)
        if len(images) == part_size:
            yield WorkUnit.from_files(filesystem, images)
            images = []
    if images:
        yield WorkUnit.from_files(filesystem, images)


def _expand_input(pattern: str) -> list[str]:
    """Expand braces, unless a file or directory has that literal name."""
    if "{" not in pattern:
        return [pattern]
    check_password_encoding(pattern)
    # `zip://::{a,b}.zip` raises when it is opened as a literal name.
    with suppress(CutlineError), wrap_storage_errors(pattern):
        filesystem, path = resolve_url(pattern)
        if filesystem.exists(path):
            return [pattern]
    with wrap_storage_errors(pattern):
        return expand_braces(pattern)


def _find_matching_entries(filesystem: FileSystem, path: str) -> list[FileInfo]:
    """Return the entry of `path`, or else its glob matches. A wildcard matches no hidden or system file."""
    filesystem.invalidate_cache()
    if filesystem.exists(path):
        return [filesystem.info(path) | {"name": path}]
    if not glob.has_magic(path):
        return []
    literal_segments = path.split("/")
    return [
        entry | {"name": name}
        for name, entry in filesystem.glob(path, detail=True).items()
        if all(segment in literal_segments or is_visible_file(segment) for segment in name.split("/"))
    ]


def _select_files(entries: Iterable[FileInfo], unsupported_counts: Counter[str]) -> Iterator[InputFile]:
    for entry in entries:
        suffix = posixpath.splitext(entry["name"])[1].lower()
        if _is_shard(entry["name"]) or suffix in IMAGE_SUFFIXES:
            yield InputFile.from_entry(entry)
        elif suffix not in SIDECAR_SUFFIXES:
            # The query of an HTTP URL may hold a signature.
            unsupported_counts[suffix.partition("?")[0] or "no suffix"] += 1


def _iter_files(filesystem: FileSystem, input_entries: list[FileInfo]) -> Iterator[FileInfo]:
    """Yield the files under the input directories, then the input files that are in none of them.

    Duplicates are detected by directory, so memory does not grow with the number of files under them.
    """
    list_directory = partial(_list_directory, filesystem)
    resolve_path = partial(_resolve_real_path, filesystem)
    visited: set[str] = set()
    input_files: dict[tuple[str, str], FileInfo] = {}
    for entry in _resolve_links(filesystem, sorted(input_entries, key=itemgetter("name"))):
        directory, name = posixpath.split(entry["name"])
        if entry["type"] == "directory":
            files = walk_directory(
                entry["name"], visited, list_directory=list_directory, resolve_path=resolve_path
            )
            yield from (file.metadata for file in files)
        elif is_visible_file(name):
            input_files.setdefault((resolve_path(directory), name), entry)
    for (directory, _), entry in input_files.items():
        if directory not in visited:
            yield entry


def _list_directory(filesystem: FileSystem, directory: str) -> Iterator[DirectoryEntry]:
    """Yield files and subdirectories together by name, then symbolic links. Part names depend on this order.

    Links come last, so that a file that is reachable both ways is listed under its real path.
    """
    entries = filesystem.ls(directory, detail=True)
    filesystem.invalidate_cache(directory)  # Otherwise fsspec keeps every listing in memory.
    entries = sorted(entries, key=lambda entry: (bool(entry.get("islink")), entry["name"]))
    for entry in _resolve_links(filesystem, entries):
        path = entry["name"].rstrip("/")
        if path != directory.rstrip("/"):  # An object store may list the directory itself.
            yield DirectoryEntry(entry["name"], posixpath.basename(path), entry["type"] == "directory", entry)


def _resolve_links(filesystem: FileSystem, entries: Iterable[FileInfo]) -> Iterator[FileInfo]:
    """Yield `entries` with the type and size of each link's target, and without special files.

    A broken link is kept, so that it gets an error row. Reading a special file such as a FIFO would block.
    """
    for entry in entries:
        if entry.get("islink"):
            if not filesystem.exists(entry["name"]):
                yield entry
                continue
            entry = filesystem.info(entry["name"])
        if entry["type"] in ("file", "directory"):
            yield entry


def _resolve_real_path(filesystem: FileSystem, directory: str) -> str:
    return os.path.realpath(directory) if is_local(filesystem) else directory.rstrip("/")


def _is_shard(path: str) -> bool:
    return path.lower().endswith(TAR_SUFFIXES)
