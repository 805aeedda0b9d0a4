"""The Flickr token file, `name.jpg#0<tab>caption`, and the split lists in the same directory."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from cutline.data.readers.captions import CAPTION_NUMBER_PATTERN, CaptionedImage, normalize_split_name
from cutline.data.readers.csv_formats import read_two_columns
from cutline.data.readers.text_io import read_text, split_nonempty_lines

log = logging.getLogger(__name__)

_FIRST_CELL = re.compile(rf'\s*+"?[^\t\n,;|#]{{1,255}}(?<!\s){CAPTION_NUMBER_PATTERN}"?([\t,;| ])')
_TRAILING_CAPTION_NUMBER = re.compile(f"{CAPTION_NUMBER_PATTERN}$")
_FLICKR_SPLIT_FILE_NAME = re.compile(r"[^.].*\.(train|dev|test)Images\.txt", re.IGNORECASE)
_GENERIC_SPLIT_FILE_NAME = re.compile(r"(train|val|valid|validation|dev|test)\.txt", re.IGNORECASE)


def read_token_file(text: str, directory: Path) -> Iterator[CaptionedImage] | None:
    """Return the rows of a token file, even one saved by a spreadsheet, or None for any other text."""
    match = _FIRST_CELL.match(text)
    if not match:
        return None
    separator = match[1]
    if separator == " ":  # As in the Chinese translation.
        text = re.sub(rf"(?m)^(.*?{CAPTION_NUMBER_PATTERN})[ \t]+", "\\1\t", text)
        separator = "\t"
    splits = read_split_lists(directory)

    def strip_caption_number(row: CaptionedImage) -> CaptionedImage:
        file = _TRAILING_CAPTION_NUMBER.sub("", row.name)
        return CaptionedImage(None, file, row.captions, splits.get(file))

    return map(strip_caption_number, read_two_columns(text, separator))


def read_split_lists(location: Path, allow_generic_names: bool = False) -> dict[str, str | None]:
    """Return the split of each image name, from one split list or from those in a directory.

    With `allow_generic_names`, files such as `train.txt` also count as split lists.
    """
    split_files = []
    for path in location.iterdir() if location.is_dir() else [location]:
        match = _FLICKR_SPLIT_FILE_NAME.fullmatch(path.name)
        if not match and allow_generic_names:
            match = _GENERIC_SPLIT_FILE_NAME.fullmatch(path.name)
        if match:
            split_files.append((normalize_split_name(match[1]), path))
    # The training list is read first, so an image that is also in another list is held out.
    split_files.sort(key=lambda entry: (entry[0] != "train", entry[1]))
    splits: dict[str, str | None] = {}
    for split, path in split_files:
        names = split_nonempty_lines(read_text(path))
        if not names:
            log.warning("%s is empty, so it puts no image in the %s split.", path, split)
        splits |= dict.fromkeys(names, split)
    return splits
