"""Read a unit's images on the worker, directly from the file system.

An error in one image or shard becomes an error row. A storage error is raised, so that the next run
retries the entire unit.
"""

import errno
import gzip
import posixpath
from collections.abc import Iterator

from cutline.apps.batch_inference.filesystems import FileSystem, get_url
from cutline.apps.batch_inference.partitioning import InputFile
from cutline.data.image_storage import MAX_IMAGE_BYTES
from cutline.data.readers.captions import ParseError
from cutline.data.readers.webdataset import iterate_images

_READ_BATCH_SIZE = 32
_NOT_FOUND = "no such file"
_PERMISSION_DENIED = "permission denied"
_LINK_LOOP = "a link that loops"

RETRYABLE_ERRORS = (_NOT_FOUND, _PERMISSION_DENIED, _LINK_LOOP)
"""Errors that can clear while the file's version stays the same. A rerun matches them in stored rows."""

ImageRecord = tuple[dict[str, str], bytes | str]
"""The columns that identify an image, and either its bytes or an error message."""


def read_images(filesystem: FileSystem, files: list[InputFile]) -> Iterator[ImageRecord]:
    """Yield a record for each image in `files`, which is one shard or any number of image files."""
    if files[0].is_shard:
        yield from _read_shard(filesystem, files[0].path)
        return
    for start in range(0, len(files), _READ_BATCH_SIZE):
        yield from _read_image_files(filesystem, files[start : start + _READ_BATCH_SIZE])


def _read_image_files(filesystem: FileSystem, files: list[InputFile]) -> Iterator[ImageRecord]:
    paths = [file.path for file in files if file.size <= MAX_IMAGE_BYTES]
    no_offsets = [None] * len(paths)
    # Unlike `cat`, `cat_ranges` does not read brackets as a glob. Remote file systems fetch concurrently.
    results = filesystem.cat_ranges(paths, no_offsets, no_offsets, on_error="return")
    contents = dict(zip(paths, results, strict=True))
    for path, _, _ in files:
        content = contents.get(path, f"larger than the limit of {MAX_IMAGE_BYTES >> 30} GiB")
        if isinstance(content, FileNotFoundError | PermissionError):
            # This raises if the worker's machine lacks the mount or the credentials.
            filesystem.info(posixpath.dirname(path))
            content = _NOT_FOUND if isinstance(content, FileNotFoundError) else _PERMISSION_DENIED
        elif isinstance(content, OSError) and content.errno == errno.ELOOP:
            content = _LINK_LOOP
        elif isinstance(content, BaseException):
            raise content
        yield {"file": get_url(filesystem, path)}, content


def _read_shard(filesystem: FileSystem, path: str) -> Iterator[ImageRecord]:
    shard = get_url(filesystem, path)
    with filesystem.open(path, "rb") as file:
        try:
            for member in iterate_images(file):
                content: bytes | str
                try:
                    content = member.read_bytes()
                except ParseError as error:
                    content = _describe_parse_error(error)
                yield {"file": member.name, "shard": shard}, content
        except ParseError as error:
            yield {"file": shard, "shard": shard}, _describe_parse_error(error)


def _describe_parse_error(error: ParseError) -> str:
    """Return the message of `error`, or raise its cause if that is a storage error and not corrupt data."""
    if isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, gzip.BadGzipFile):
        raise error.__cause__
    return str(error)
