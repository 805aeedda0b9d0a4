"""One interface to local directories and remote fsspec file systems."""

import posixpath
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from cutline.apps.batch_inference.credentials import check_password_encoding, redact_credentials
from cutline.errors import CutlineError
from cutline.utils.filesystem import TEMPORARY_FILE_PATTERN, write_atomically

FileSystem = Any
"""An fsspec file system. It can be sent to a worker, which connects with its own machine's credentials."""


def resolve_url(url: str) -> tuple[FileSystem, str]:
    """Return the file system of `url` and the path within it. A local path is made absolute."""
    if not url:  # An unset shell variable, which would be read as the working directory.
        raise CutlineError("an empty path is not a valid file or directory")
    check_password_encoding(url)
    match = re.match(r"(\w+):/(?!/)", url)
    if match and match[1] in fsspec.available_protocols():
        raise CutlineError(f"a URL starts with {match[1]}://, not {match[0]}")
    with wrap_storage_errors(url):
        filesystem, path = fsspec.url_to_fs(_resolve_chained_path(url))
    return filesystem, path


def resolve_output_url(url: str) -> tuple[FileSystem, str]:
    """Like `resolve_url`, but refuses a bucket that does not exist, which `makedirs` would create."""
    filesystem, path = resolve_url(url)
    filesystem = unwrap_cache(filesystem)  # The output files change, so a cached copy would be stale.
    if hasattr(filesystem, "split_path"):  # Paths start with a bucket, as in s3fs, gcsfs and adlfs.
        bucket = path.partition("/")[0]
        with wrap_storage_errors(url):
            if not (bucket and filesystem.exists(bucket)):
                raise CutlineError(f"{url}: the bucket {bucket!r} does not exist or is not accessible")
    return filesystem, path


def _resolve_chained_path(url: str) -> str:
    """Make the local path in `zip://::a.zip` absolute, because workers have another working directory."""
    outer_urls, separator, target = url.rpartition("::")
    if separator and fsspec.core.split_protocol(target)[0] in (None, "file", "local"):
        return f"{outer_urls}::{fsspec.core.strip_protocol(target)}"
    return url


def is_local(filesystem: FileSystem) -> bool:
    return isinstance(filesystem, LocalFileSystem)


def unwrap_cache(filesystem: FileSystem) -> FileSystem:
    return unwrap_cache(filesystem.fs) if isinstance(filesystem, CachingFileSystem) else filesystem


def get_url(filesystem: FileSystem, path: str) -> str:
    """Return the local path, or the URL with its host and enclosing archive and without credentials."""
    filesystem = unwrap_cache(filesystem)
    if is_local(filesystem):
        return path
    url = str(filesystem.unstrip_protocol(path))
    options = filesystem.storage_options
    if "fo" in options and "target_protocol" in options:
        return f"{url}::{_get_archive_url(filesystem)}"
    if "host" in options:
        user = f"{options['username']}@" if options.get("username") else ""
        port = f":{options['port']}" if options.get("port") else ""
        return f"{url.partition('://')[0]}://{user}{options['host']}{port}/{path.lstrip('/')}"
    return redact_credentials(url)


@lru_cache(maxsize=16)
def _get_archive_url(filesystem: FileSystem) -> str:
    options = filesystem.storage_options
    return get_url(fsspec.filesystem(options["target_protocol"], **options["target_options"]), options["fo"])


def write_file_atomically(filesystem: FileSystem, path: str, content: bytes) -> None:
    """Write `content` so that a reader never sees a partial file at `path`."""
    if is_local(filesystem):
        write_atomically(Path(path), content)
    elif filesystem.async_impl or type(filesystem).mv is fsspec.AbstractFileSystem.mv:
        # An upload to an object store is atomic. Its `mv` is a copy, which reads `[1]` in a path as a glob.
        filesystem.pipe_file(path, content)
    else:  # SFTP, HDFS and others that can rename.
        temporary_path = posixpath.join(
            posixpath.dirname(path), TEMPORARY_FILE_PATTERN.replace("*", secrets.token_hex(6))
        )
        filesystem.pipe_file(temporary_path, content)
        filesystem.mv(temporary_path, path)


@contextmanager
def wrap_storage_errors(url: str) -> Iterator[None]:
    """Raise any error as a `CutlineError` without credentials, in its message or in a chained exception."""
    try:
        yield
    except Exception as error:  # Each storage library has its own exception types.
        message = str(error) or type(error).__name__
        if not isinstance(error, CutlineError):
            message = f"{url}: {message}"
        raise CutlineError(redact_credentials(message, url)) from None
