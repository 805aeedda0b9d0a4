"""Select the parser for a caption file by its content and suffix."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from cutline.data.caption import Caption
from cutline.data.readers.captions import (
    IMAGE_SUFFIX_PATTERN,
    CaptionedImage,
    ParseError,
)
from cutline.data.readers.columns import CaptionRole, describe_header, find_columns
from cutline.data.readers.csv_formats import read_table
from cutline.data.readers.flickr import read_token_file
from cutline.data.readers.json_formats import is_positional_list, parse_json, read_json_data
from cutline.data.readers.shards import is_shard, read_shard
from cutline.data.readers.spreadsheets import read_workbook
from cutline.data.readers.text_io import (
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    read_text,
)

_JSON_START = re.compile(r'\s*(?:\{\s*["}]|\[\s*(?:[\[\]{"]))')


def read_data(data: object, role: CaptionRole) -> tuple[Iterable[CaptionedImage], bool]:
    if isinstance(data, Sequence | Iterator):
        data = [_caption_to_row(item) if isinstance(item, Caption) else item for item in data]
    return read_json_data(data, role), is_positional_list(data)


def _caption_to_row(caption: Caption) -> object:
    return caption.to_row() if caption.file else caption.text


def read_file(path: Path, role: CaptionRole) -> tuple[Iterable[CaptionedImage], bool]:
    """Return the file's rows, and whether they identify images by position only."""
    if is_shard(path) and os.path.isfile(path):  # noqa: PTH113
        return read_shard(path, role), False
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        return read_workbook(path, role), False
    text = read_text(path)
    if not text.strip():
        return [], False
    if suffix in JSON_SUFFIXES or _JSON_START.match(text):
        return read_data(parse_json(text), role)
    rows = read_token_file(text, path.parent) or read_table(text, role)
    if rows:
        return rows, False
    lines = text.rstrip().split("\n")
    if suffix not in TABLE_SUFFIXES and _are_unnamed_captions(lines):
        has_header = find_columns((lines[0],), role).captions
        return read_data(lines[1:] if has_header else lines, role)
    raise ParseError(
        f"found no {describe_header(role)}. The file begins {next(filter(str.strip, lines))!r:.80}"
    )


def _are_unnamed_captions(lines: list[str]) -> bool:
    """Return whether `lines` seem to have no column of image names, which must not be scored as words."""
    if any("\t" in line or IMAGE_SUFFIX_PATTERN.search(line) for line in lines):
        return False
    named_line_count = sum(bool(re.match(r"\s*(?:\S*\d|[!-~]+[,;|]\S)", line)) for line in lines)
    return 2 * named_line_count < len(lines)
