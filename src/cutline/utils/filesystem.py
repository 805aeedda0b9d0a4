"""The cache directory, and the one way in which Cutline locks and replaces a file."""

import atexit
import errno
import hashlib
import os
import platform
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import platformdirs

from cutline.errors import CutlineError

TEMPORARY_FILE_PATTERN = ".cutline-*.part"

_TEMPORARY_NAME = re.compile(r"\.cutline-(?:(?P<host>[0-9a-f]{16})-(?P<pid>\d{1,9})-)?[0-9a-f]{12}\.part")
# The process ids of another host cannot be checked, so its temporary files expire instead.
_MAX_TEMPORARY_AGE_SECONDS = 24 * 60 * 60


class FileChangedError(CutlineError):
    """Another process wrote the file after it was read."""


def get_cache_directory(name: str) -> Path:
    """Return a directory under `$CUTLINE_CACHE` or the user's cache. It may be read-only, or absent."""
    directory = Path(os.environ.get("CUTLINE_CACHE") or platformdirs.user_cache_dir("cutline")) / name
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def get_writable_cache_directory(name: str) -> Path:
    """Return the cache directory `name` if it is writable, else a temporary one for this process."""
    directory = get_cache_directory(name)
    if not os.access(directory, os.W_OK):
        directory = _create_process_directory() / name
        directory.mkdir(parents=True, exist_ok=True)
    return directory


@cache
def _create_process_directory() -> Path:
    directory = tempfile.mkdtemp(prefix="cutline-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def compute_cache_key(value: object) -> str:
    """Return a short digest of `repr(value)`. For a stored key, `value` must hold only built-in types."""
    return compute_text_key(repr(value))


def compute_text_key(text: str) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 digest of `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def check_output_path(file: Path, overwrite: bool) -> None:
    """Raise if `file` could not be written, so that a command fails before it does any work."""
    if file.exists() and not overwrite:
        raise CutlineError(f"{file}: the file already exists. Pass `overwrite=True` to replace it.")
    if not file.parent.is_dir():
        raise CutlineError(f"{file.parent}: no such directory")


def read_optional_bytes(path: Path) -> bytes:
    """Return the file's content, or no bytes if it does not exist."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


@contextmanager
def lock_file(path: Path, timeout: float = -1) -> Iterator[None]:
    """Exclude other Cutline processes from `path`, or raise after `timeout` seconds (-1 waits forever)."""
    from filelock import FileLock, Timeout  # Slow to import.

    path = Path(os.path.realpath(path))
    lock_path = path.with_name(f".cutline-{compute_cache_key(path.name)}.lock")
    try:
        lock = FileLock(lock_path, mode=0o666).acquire(timeout=timeout)
    except Timeout:
        raise CutlineError(f"{path}: another run is writing this file") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # filelock does not grant a lock on a file that has been unlinked.
                lock_path.unlink()


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Name `path` in an `OSError` that names no file or a temporary one, as when the disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or _TEMPORARY_NAME.search(str(error.filename))):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path. The file or directory written there replaces `path` unless the block raises.

    An existing file keeps its owner, mode, extended attributes, and symbolic and hard links.
    """
    path = Path(os.path.realpath(path))
    remove_stale_temporary_files(path.parent)
    unique_name = f"{_get_host_id()}-{os.getpid()}-{secrets.token_hex(6)}"
    temporary_path = path.with_name(TEMPORARY_FILE_PATTERN.replace("*", unique_name))
    try:
        with add_path_to_errors(path):
            if path.is_file():
                if not os.access(path, os.W_OK):
                    raise PermissionError(errno.EACCES, "The file is read-only", str(path))
                temporary_path.touch(mode=0o600)  # The content may be private.
            yield temporary_path
            if not path.is_file():
                temporary_path.replace(path)
            elif not _rename_with_attributes(temporary_path, path):
                _copy_in_place(temporary_path, path)
    finally:
        _remove_path(temporary_path)


def write_atomically(path: Path, content: str | bytes, expected_content: bytes | None = None) -> None:
    """Replace `path` with `content`. If the file no longer holds `expected_content`, raise instead."""
    with replace_atomically(path) as temporary_path:
        with temporary_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if expected_content is not None and read_optional_bytes(path) != expected_content:
            raise FileChangedError(f"{path}: another program changed this file, so it was not replaced")


def _rename_with_attributes(source: Path, destination: Path) -> bool:
    """Return False, with `destination` unchanged, if a rename would lose its links or owner, or fails."""
    status = destination.stat()
    if status.st_nlink > 1:
        return False
    try:
        source_status = source.stat()
        if (source_status.st_uid, source_status.st_gid) != (status.st_uid, status.st_gid):
            os.chown(source, status.st_uid, status.st_gid)
        shutil.copystat(destination, source)
        os.utime(source)
        source.replace(destination)
    except OSError:  # Another user's file, a bind mount, or a file that a reader has open on Windows.
        return False
    return True


def _copy_in_place(source: Path, destination: Path) -> None:
    """Rewrite the inode of `destination`. This is not atomic, so an interruption leaves a complete copy."""
    with destination.open("r+b") as destination_file:
        complete_copy = source.replace(destination.with_name(f"{destination.name}.cutline-recovered"))
        with complete_copy.open("rb") as source_file:
            shutil.copyfileobj(source_file, destination_file, length=64 << 20)
        destination_file.truncate()
        os.fsync(destination_file.fileno())
    complete_copy.unlink()


@cache
def remove_stale_temporary_files(directory: Path) -> None:
    """Remove what killed processes left in `directory`. Each process scans a directory once."""
    with suppress(OSError):
        for name in os.listdir(directory):  # noqa: PTH208 - a directory may hold a million images
            if match := _TEMPORARY_NAME.fullmatch(name):
                with suppress(OSError):
                    if _is_stale(directory / name, match["host"], match["pid"]):
                        _remove_path(directory / name)


def _is_stale(path: Path, host_id: str | None, pid: str) -> bool:
    import psutil  # Slow to import.

    if host_id is None or (host_id == _get_host_id() and not psutil.pid_exists(int(pid))):
        return True
    return time.time() - path.lstat().st_mtime > _MAX_TEMPORARY_AGE_SECONDS


@cache
def _get_host_id() -> str:
    return compute_cache_key(platform.node())


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
