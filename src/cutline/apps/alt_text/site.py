"""Resolve the image URLs in a page to files under the site's root."""

import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from cutline.apps.alt_text.page import Page, encode_page_text
from cutline.data.file_listing import is_visible_file
from cutline.data.readers.text_io import decode_text
from cutline.errors import CutlineError

# Hugo, Docusaurus, Astro and similar generators serve these directories at "/".
_STATIC_DIRECTORIES = ("", "static", "public")


class SkipImage(Exception):
    """Raised with the reason why an image needs manual alt text. It does not count as a failure."""


def resolve_image_file(source: str, page: Page, root: Path) -> Path:
    """Return the file that a browser would load for the URL `source` in `page`.

    Raises `SkipImage` unless it is a local raster image under `root`, and `CutlineError` if it is missing.
    """
    if not source:
        raise SkipImage("the image has no URL")
    if re.search("[\udc80-\udcff]", source):  # A browser decodes the URL before it requests the file.
        source = decode_text(encode_page_text(source))
    url = urlsplit(source.replace("\\", "/"))
    base = urlsplit(page.base_url.replace("\\", "/"))
    if url.path.lower().endswith((".svg", ".svgz")) or source.lower().startswith("data:image/svg"):
        raise SkipImage("an SVG image")
    if url.scheme or url.netloc or base.scheme or base.netloc:
        raise SkipImage("not a local file")
    if "{" in base.path or "<" in base.path:
        raise SkipImage("a template generates the page's <base>")
    path = unquote(posixpath.join(posixpath.dirname(base.path), url.path), errors="surrogateescape")
    is_absolute = path.startswith("/")
    directories = [root / name for name in _STATIC_DIRECTORIES] if is_absolute else [page.file.parent]
    for directory in directories:
        # In a URL, `..` is resolved before symbolic links are.
        normalized_path = Path(os.path.normpath(directory / path.lstrip("/")))
        file = resolve_real_path(normalized_path)
        if not file.is_relative_to(root):
            raise SkipImage("outside the site's root, which --root sets")
        if file.is_file():
            return file
    if is_absolute:
        raise CutlineError(f"no such file under {root}, which --root sets")
    raise CutlineError("no such file")


def resolve_real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike Path.resolve, this does not raise on a symbolic link loop.


def find_embedded_file(target: str, page: Page, root: Path, file_index: Mapping[str, list[Path]]) -> Path:
    """Resolve a wiki embed's `target` from the page, then from `root`, then as a unique path suffix."""
    if urlsplit(target).netloc:
        raise SkipImage("not a local file")
    relative_path = Path(target.lstrip("/"))
    candidates = [page.file.parent / relative_path, root / relative_path]
    matches = [path for path in candidates if path.is_file()][:1]
    if not matches:
        matches = [
            path
            for path in file_index.get(relative_path.name, [])
            if path.parts[-len(relative_path.parts) :] == relative_path.parts
        ]
    if not matches:
        raise CutlineError(f"no such file under {root}, which --root sets")
    if len(matches) > 1:
        raise SkipImage(f"{len(matches)} files have this name. Add the directory to the embed")
    return resolve_image_file("/" + quote(os.fsencode(os.path.relpath(matches[0], root))), page, root)


def index_files_by_name(root: Path) -> dict[str, list[Path]]:
    file_index: dict[str, list[Path]] = {}
    for parent, directory_names, file_names in os.walk(root):
        directory_names[:] = filter(is_visible_file, directory_names)
        for name in file_names:
            file_index.setdefault(name, []).append(Path(parent, name))
    return file_index
