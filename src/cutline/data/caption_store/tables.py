"""Caption files that training reads and Cutline never writes: CSV, COCO JSON, Flickr tokens and the like."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cutline.data.caption_store.stored_caption import CaptionFormat, StoredCaption, get_path_key
from cutline.data.readers import CaptionedImage, read_captions
from cutline.data.readers.caption_files import find_caption_files, locate_images
from cutline.data.readers.columns import CaptionRole
from cutline.data.readers.text_io import TABLE_SUFFIXES
from cutline.data.writers.reports import is_unedited_report
from cutline.errors import CutlineError

log = logging.getLogger(__name__)


class CaptionTable:
    def __init__(
        self, path: Path, file_format: CaptionFormat, rows: Sequence[CaptionedImage], images: Sequence[Path]
    ) -> None:
        self.path = path
        self._format = file_format
        self._rows: defaultdict[str, list[CaptionedImage]] = defaultdict(list)
        for row, image in zip(rows, images, strict=True):
            self._rows[get_path_key(image)].append(row)

    def read_caption(self, image: Path) -> StoredCaption:
        rows = self._rows.get(get_path_key(image), [])
        texts = [text for row in rows for text in row.captions]
        caption = StoredCaption(image, self.path, self._format, texts)
        caption.split = rows[0].split if rows else None
        return caption


def read_metadata_table(path: Path, role: CaptionRole) -> CaptionTable:
    rows = read_captions(path, role).images
    images = [path.parent / (row.file or row.name).replace("\\", "/") for row in rows]
    return CaptionTable(path, "metadata", rows, images)


def find_tables(directory: Path, images: Sequence[Path], search_subdirectories: bool) -> list[CaptionTable]:
    """Return the caption files in `directory` that name images, except Cutline's own unedited reports."""
    caption_sets, failures = find_caption_files(
        directory, images, search_subdirectories, skip=is_unedited_report
    )
    for path, error in failures.items():
        if path.suffix.lower() in TABLE_SUFFIXES or "caption" in path.name.lower():
            log.warning("Not read as captions: %s", error)
    tables = []
    for path, captions in caption_sets.items():
        with suppress(CutlineError):  # None of its images is here.
            tables.append(CaptionTable(path, "table", captions.images, locate_images(captions, directory)))
    return tables
