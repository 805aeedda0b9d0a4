"""Read captions from a file in any common format, or from dicts and lists."""

import os
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from cutline.data.file_listing import find_images
from cutline.data.readers.captions import (
    CaptionedImage,
    CaptionSet,
    ParseError,
    format_name_list,
    merge_image_rows,
)
from cutline.data.readers.columns import CaptionRole
from cutline.data.readers.formats import read_data, read_file
from cutline.data.readers.text_io import CaptionSource, add_error_context

__all__ = ["CaptionSet", "CaptionSource", "CaptionedImage", "read_captions"]


def read_captions(
    source: CaptionSource, role: CaptionRole = "references", *, name: str | None = None
) -> CaptionSet:
    """Read captions from a file, a directory of images, or in-memory data.

    Args:
        source: The path of a caption file or of an image directory, or the same data as dicts and lists. A
            file's format is detected from its content or suffix.
        role: Which column to read from a table that has several: "results", "references" or "splits".
        name: The name of in-memory data in messages. A file is named by its path.

    Returns:
        The images in order of first appearance, each with all its captions.
    """
    path = Path(source) if isinstance(source, str | PathLike) else None
    name = str(path or name or f"the {role}")
    with add_error_context(name):
        rows, is_positional = _read_path(path, role) if path else read_data(source, role)
        images = merge_image_rows(rows)
        _check_not_class_labels(images, role)
    return CaptionSet(name, images, is_positional)


def is_label(text: str) -> bool:
    return text.isascii() and len(text.split()) <= 2


def _check_not_class_labels(images: list[CaptionedImage], role: CaptionRole) -> None:
    """Raise `ParseError` if a column such as "target" has class labels or ids instead of captions."""
    skipped_captions = [image.skipped_caption for image in images if image.skipped_caption]
    labels = [caption for image in images for caption in image.captions] if skipped_captions else []
    if all(map(is_label, labels)) and not all(map(is_label, skipped_captions)):
        raise ParseError(
            f"the column named as the {role} has only labels, such as {format_name_list(labels[:2])}, "
            "while another has sentences. Rename or remove the column that should not be read"
        )


def _read_path(path: Path, role: CaptionRole) -> tuple[Iterable[CaptionedImage], bool]:
    if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, this never raises
        from cutline.data.readers.directory import DirectoryReader  # Avoids a circular import.

        return DirectoryReader(path, find_images([path]), role).read_rows(), False
    return read_file(path, role)
