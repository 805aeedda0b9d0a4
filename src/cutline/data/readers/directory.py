"""Read a directory whose captions are in metadata files and text sidecars."""

import logging
from dataclasses import replace
from pathlib import Path

from cutline.data.caption_store.provenance import Origin
from cutline.data.caption_store.store import CaptionStore, rank_captions
from cutline.data.caption_store.stored_caption import StoredCaption, get_absolute_path, get_path_key
from cutline.data.file_listing import ImageListing
from cutline.data.readers import CaptionedImage, read_captions
from cutline.data.readers.captions import format_name_list
from cutline.data.readers.columns import CaptionRole
from cutline.data.readers.text_io import METADATA_FILES
from cutline.errors import ImageError

log = logging.getLogger(__name__)


class DirectoryReader:
    def __init__(
        self, directory: Path, listing: ImageListing, role: CaptionRole, lenient: bool = False
    ) -> None:
        """With `lenient`, an unreadable sidecar becomes its image's `error` instead of raising."""
        self.store = CaptionStore(listing, role=role)
        self.table_caption_count = 0
        """How many images have a caption in a table that takes precedence over what is beside them."""
        self._directory = directory
        self._images = {get_path_key(image): image for image in listing.roots}
        self._role = role
        self._lenient = lenient
        self._unread_sidecars: dict[str, None] = {}

    def read_rows(self) -> list[CaptionedImage]:
        """Return the rows of the metadata files, then a row for each other image that has a sidecar."""
        rows = []
        listed: dict[str, set[tuple[str, ...]]] = {}
        for table in self._list_metadata_files():
            parent = table.parent.relative_to(self._directory)
            for row in read_captions(table, self._role).images:
                row.file = (parent / (row.file or row.name)).as_posix()
                key = get_path_key(self._directory / row.file.replace("\\", "/"))
                if key in self._images:
                    row = self._resolve_row(row, self._images[key], table) or row
                if tuple(row.captions) not in listed.setdefault(key, set()):
                    listed[key].add(tuple(row.captions))
                    rows.append(row)
        for key, image in self._images.items():
            if key not in listed:
                empty_row = CaptionedImage(file=image.relative_to(self._directory).as_posix())
                if sidecar_row := self._resolve_row(empty_row, image):
                    rows.append(sidecar_row)
        if self._unread_sidecars:
            log.warning(
                "Not read, because a metadata file has another caption for the image: %s",
                format_name_list(list(self._unread_sidecars)),
            )
        return rows

    def _list_metadata_files(self) -> list[Path]:
        parents = {image.parent for image in self._images.values()}
        relative_parents = {parent.relative_to(self._directory) for parent in parents}
        directories = {Path(), *relative_parents}
        directories.update(ancestor for parent in relative_parents for ancestor in parent.parents)
        tables = []
        for directory in sorted(directories):
            candidates = (self._directory / directory / name for name in METADATA_FILES)
            tables += [path for path in candidates if path.is_file() and path.stat().st_size][:1]
        return tables

    def _resolve_row(
        self, row: CaptionedImage, image: Path, table: Path | None = None
    ) -> CaptionedImage | None:
        """Return `row`, which comes from `table`, with the image's caption. None if nothing holds one."""
        locations = self.store.read_locations(image)
        try:
            captions = rank_captions(locations)
        except ImageError as error:
            if not self._lenient:
                raise
            return replace(row, captions=[], error=error.reason)
        if not captions:
            has_blank_sidecar = not table and any(map(_is_blank_sidecar, locations))
            return replace(row, captions=[""]) if has_blank_sidecar else None
        if table and any(_is_person_row(caption, table) for caption in captions) and any(row.captions):
            for caption in captions:
                is_person_sidecar = caption.format == "txt" and caption.origin is Origin.PERSON
                if is_person_sidecar and _split_words(caption) != _split_words(captions[0]):
                    self._unread_sidecars[str(caption.file)] = None
            return row
        self.table_caption_count += captions[0].format == "table"
        split = row.split or next((location.split for location in locations if location.split), None)
        return replace(row, captions=list(captions[0].texts), split=split, error=None)


def _is_person_row(caption: StoredCaption, table: Path) -> bool:
    return caption.origin is Origin.PERSON and caption.file == get_absolute_path(table)


def _split_words(caption: StoredCaption) -> list[str]:
    return " ".join(caption.texts).split()


def _is_blank_sidecar(location: StoredCaption) -> bool:
    return location.format == "txt" and location.raw_value is not None and not location.raw_value.strip()
