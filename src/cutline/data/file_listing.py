"""Walk directories, and find the image files under a list of input paths."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from cutline.errors import CutlineError

IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .hif .jfif .jp2 .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905
)

# Files and directories that operating systems and network drives create next to images.
_SYSTEM_FILE_NAMES = frozenset(
    {"thumbs.db", "desktop.ini", "@eadir", "@recycle", "#recycle", "#snapshot", "$recycle.bin", "__macosx"}
    | {"system volume information", "lost+found"}
)

# Caption and metadata files are expected next to images, so they are not counted as unsupported.
SIDECAR_SUFFIXES = frozenset({".txt", ".caption", ".xmp", ".jsonl", ".md"})


class DirectoryEntry(NamedTuple):
    path: str
    name: str
    is_directory: bool
    """Also True for a symbolic link to a directory."""
    metadata: Mapping[str, Any] = {}
    """Anything else that the listing gave, such as the size of a remote file."""


@dataclass
class ImageListing:
    roots: dict[Path, Path] = field(default_factory=dict)
    """Maps each image, in order, to its input directory, or to its parent if it is an input itself."""
    unsupported_counts: Counter[str] = field(default_factory=Counter)
    """The number of skipped files, by suffix."""
    directories: set[Path] = field(default_factory=set)
    """The input paths that are directories."""

    @property
    def images(self) -> list[Path]:
        return list(self.roots)


def find_images(paths: Iterable[str | os.PathLike[str]]) -> ImageListing:
    """Return the images under `paths`, each once. Directories are searched recursively.

    A file in `paths` is listed whatever its suffix, so that an error is reported if it is not an image.
    Only sidecars and system files are dropped, if `paths` has several items, as from a shell wildcard.
    """
    listing = ImageListing()
    visited_directories: set[str] = set()
    visited_files: set[Path] = set()
    names = list(paths)
    for name in names:
        if not os.fspath(name):  # An unset shell variable, which Path would read as the working directory.
            raise CutlineError("an empty path is not a valid image or directory")
        path = Path(name)
        if len(names) > 1 and _is_sidecar_or_system_file(path):
            continue
        files: Iterable[Path]
        if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, this never raises
            listing.directories.add(path)
            root = path
            files = _iter_images(path, visited_directories, listing.unsupported_counts)
        else:
            root = path.parent
            files = [path]
        for file in files:
            resolved_path = resolve_parent_path(file)
            if resolved_path not in visited_files:
                visited_files.add(resolved_path)
                listing.roots[file] = root
    return listing


def resolve_parent_path(path: Path) -> Path:
    """Return `path` with its parent resolved. A symbolic link to a file stays distinct from its target."""
    return Path(os.path.realpath(path.parent), path.name)


def list_local_directory(directory: str) -> list[DirectoryEntry]:
    """Return the files, then the subdirectories, then the links to directories, each sorted by name.

    Links come last, so that a file that is reachable both ways is listed under its real path.
    """
    files = []
    subdirectories = []
    with os.scandir(directory) as entries:
        for entry in entries:
            try:
                is_directory = entry.is_dir()
            except OSError:  # A link loop, or a link to an inaccessible target.
                is_directory = False
            if is_directory:
                subdirectories.append(DirectoryEntry(entry.path, entry.name, True))
            else:
                files.append(DirectoryEntry(entry.path, entry.name, False))
    files.sort(key=lambda entry: entry.name)
    subdirectories.sort(key=lambda entry: (os.path.islink(entry.path), entry.name))  # noqa: PTH114 - never raises
    return files + subdirectories


def walk_directory(
    root: str,
    visited: set[str],
    *,
    list_directory: Callable[[str], Iterable[DirectoryEntry]] = list_local_directory,
    resolve_path: Callable[[str], str] = os.path.realpath,
    select_directory: Callable[[str], bool] | None = None,
    on_error: Callable[[OSError], None] | None = None,
) -> Iterator[DirectoryEntry]:
    """Yield the files under `root`, depth first. Hidden and system files and directories are skipped.

    Symbolic links are followed, except to a visited directory or to an ancestor of `root`.

    Args:
        root: The directory to start from.
        visited: The resolved paths of the directories to skip. Each directory that is listed is added.
        list_directory: Returns a directory's entries, in the order in which they are to be visited.
        resolve_path: Returns the canonical path of a directory.
        select_directory: Returns whether to enter a subdirectory. It is called when the parent is listed.
        on_error: Receives the error of a directory that cannot be listed. If None, the error is raised.
    """
    ancestors = PurePath(resolve_path(root)).parents
    stack = [DirectoryEntry(root, "", is_directory=True)]
    while stack:
        entry = stack.pop()
        if not entry.is_directory:
            yield entry
            continue
        resolved_path = resolve_path(entry.path)
        if resolved_path in visited or PurePath(resolved_path) in ancestors:
            continue
        try:
            children = [child for child in list_directory(entry.path) if is_visible_file(child.name)]
        except OSError as error:
            if on_error is None:
                raise
            on_error(error)
            continue
        visited.add(resolved_path)
        if select_directory:
            children = [child for child in children if not child.is_directory or select_directory(child.path)]
        stack.extend(reversed(children))


def _iter_images(root: Path, visited: set[str], unsupported_counts: Counter[str]) -> Iterator[Path]:
    """Yield the images under `root`, then the unreadable directories, whose error shows on opening them."""
    errors: list[OSError] = []
    for entry in walk_directory(str(root), visited, on_error=errors.append):
        file = Path(entry.path)
        suffix = file.suffix.lower()
        if suffix in IMAGE_SUFFIXES and not file.is_fifo():
            yield file
        elif suffix not in SIDECAR_SUFFIXES:
            unsupported_counts[suffix or "no suffix"] += 1
    for error in errors:
        yield Path(error.filename)


def _is_sidecar_or_system_file(path: Path) -> bool:
    is_system_file = path.name.startswith(("._", ".DS_Store")) or not _SYSTEM_FILE_NAMES.isdisjoint(
        map(str.lower, path.parts[-3:])
    )
    return is_system_file or path.suffix.lower() in SIDECAR_SUFFIXES


def is_visible_file(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILE_NAMES
