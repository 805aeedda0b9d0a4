"""Find the captions in a data set's directory, laid out as it was downloaded."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from cutline.data.caption_store.store import CaptionStore
from cutline.data.caption_store.stored_caption import get_path_key
from cutline.data.file_listing import find_images
from cutline.data.readers import CaptionSet, read_captions
from cutline.data.readers.caption_files import (
    SPLIT_NAME_PATTERN,
    STRUCTURED_SUFFIXES,
    assign_splits,
    assign_splits_by_file_name,
    extract_split,
    find_caption_files,
    get_file_split,
    list_visible_files,
    locate_images,
)
from cutline.data.readers.captions import format_name_list, merge_image_rows
from cutline.data.readers.directory import DirectoryReader
from cutline.data.readers.shards import is_shard
from cutline.data.readers.text_io import WORKBOOK_SUFFIXES, add_error_context
from cutline.data.writers.reports import is_unedited_report
from cutline.errors import CutlineError, ImageError

log = logging.getLogger(__name__)

_SPLIT_DIRECTORY = re.compile(
    rf"(?<![^/]){SPLIT_NAME_PATTERN}[-_ ]?(?:\d*|images|imgs|set|data)/", re.IGNORECASE
)


class CaptionsNotFoundError(CutlineError):
    """The directory has nothing that looks like a file of captions."""


def find_captions(directory: Path, lenient: bool = False) -> list[CaptionSet]:
    """The captions beside most of the images; or else a caption file, or one for each split; or shards."""
    listing = find_images([directory])
    reader = DirectoryReader(directory, listing, "references", lenient)
    beside = _read_sidecar_captions(directory, reader)
    if beside and 2 * (len(beside[0].images) - reader.table_caption_count) > len(listing.roots):
        return beside
    failures: dict[Path, CutlineError] = {}
    caption_sets = {} if listing.roots else _read_shards(directory)
    if not caption_sets:
        caption_sets, failures = find_caption_files(directory, listing.images)
        preferred = {file: captions for file, captions in caption_sets.items() if not _is_fallback(file)}
        caption_sets = preferred or caption_sets
        _check_unambiguous(caption_sets, directory)
        if caption_sets and beside:
            caption_sets |= _merge_sidecar_captions(caption_sets, beside[0], directory, reader.store)
    caption_sets = caption_sets or _read_shards(directory)
    # Directories hold all sorts of text files, but a table that cannot be read may be a lost split.
    table_errors = [error for file, error in failures.items() if file.suffix.lower() in STRUCTURED_SUFFIXES]
    if not (caption_sets or beside):
        raise next(iter(table_errors), None) or CaptionsNotFoundError(
            next(iter(failures.values()), None)
            or f"{directory}: no captions here. Expected .txt files beside the images, a metadata.jsonl, "
            "a caption file (JSON, CSV or Flickr tokens), Parquet files or tar archives."
        )
    for error in table_errors:
        log.warning("Skipped %s", error)
    return list(caption_sets.values()) or beside


def _read_sidecar_captions(directory: Path, reader: DirectoryReader) -> list[CaptionSet]:
    with add_error_context(str(directory)):
        if not (rows := reader.read_rows()):
            return []
        captioned = merge_image_rows(rows)
    assign_splits([(row, extract_split(row.file or "", _SPLIT_DIRECTORY)) for row in captioned])
    return [CaptionSet(str(directory), captioned)]


def _read_shards(directory: Path) -> dict[Path, CaptionSet]:
    """img2dataset writes a table of addresses beside each archive."""
    shards = list_visible_files(directory, "**/*", is_shard)
    tables = {file.with_suffix(".parquet") for file in shards if file.suffix == ".tar"}
    caption_sets = {file: read_captions(file) for file in shards if file not in tables}
    assign_splits_by_file_name(caption_sets, directory)
    return caption_sets


def _is_fallback(file: Path) -> bool:
    """A workbook, which may be the source of a CSV, or Cutline's own report counts if no other file does."""
    return file.suffix.lower() in WORKBOOK_SUFFIXES or is_unedited_report(file)


def _check_unambiguous(caption_sets: dict[Path, CaptionSet], directory: Path) -> None:
    splits = {get_file_split(file, directory) for file in caption_sets} - {None}
    if len(caption_sets) > 1 and len(splits) < len(caption_sets):
        names = format_name_list(list(map(str, caption_sets)))
        raise CutlineError(f"Any of {names} could hold the captions. Name the one that is meant.")


def _merge_sidecar_captions(
    caption_sets: dict[Path, CaptionSet], sidecar_captions: CaptionSet, directory: Path, store: CaptionStore
) -> dict[Path, CaptionSet]:
    """Apply edited and overwritten captions to `caption_sets`, and return the images that those lack."""
    other_rows = {get_path_key(directory / (row.file or row.name)): row for row in sidecar_captions.images}
    for captions in caption_sets.values():
        try:
            images = locate_images(captions, directory)
        except CutlineError:  # The images are elsewhere.
            return {}
        for row, image in zip(captions.images, images, strict=True):
            if other_rows.pop(get_path_key(image), None) and not row.boxes:
                with suppress(ImageError):
                    caption = store.get_caption(image)
                    if caption and (caption.provenance.edited or caption.provenance.superseded):
                        row.captions = list(caption.texts)
    return {directory: CaptionSet(str(directory), list(other_rows.values()))} if other_rows else {}
