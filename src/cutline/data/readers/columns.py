"""Identify the columns of a table, or the keys of a JSON object, by name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from os import PathLike
from typing import Any, Literal

from cutline.data.readers.captions import (
    CAPTION_NUMBER_PATTERN,
    IMAGE_SUFFIX_PATTERN,
    CaptionedImage,
    ParseError,
    format_name_list,
    normalize_split_name,
)

CaptionRole = Literal["results", "references", "splits"]

# Names are compared in lower case, without spaces or punctuation. Earlier ones are preferred.
_ID_COLUMNS = ("imageid", "imgid", "cocoid", "photoid")
_FILE_COLUMNS = (
    "filename", "file", "imagefilename", "imagefile", "imagename", "imagepath", "imgname", "imgpath",
    "filepath", "path", "image", "img", "photo", "picture", "imageurl", "url",
)  # fmt: skip
# Combined with a file name that has no directory.
_DIRECTORY_COLUMNS = ("filepath", "imagepath", "imgpath", "path", "folder", "directory")
_FALLBACK_ID_COLUMNS = ("id", "key", "name")  # With a file column, these are often row numbers.
_PREDICTION_COLUMN_PATTERN = (
    "pred|prediction|predicted|generated|candidate|hypothesis|(?:model)?(?:output|response)"
)
_REFERENCE_COLUMN_PATTERN = "ref|reference|gt|groundtruth|gold|target"
_GENERIC_CAPTION_PATTERNS = (
    "caption",
    "sentence|raw",
    "text|txt",
    "alttext|alt",
    "description",
    "comment",
    "paragraph",
    "poem",
)
_COLUMN_PATTERNS_BY_ROLE = {
    "results": f"(?:caption)?(?:{_PREDICTION_COLUMN_PATTERN})(?:caption|text)?|modelcaption",
    "references": f"(?:caption)?(?:{_REFERENCE_COLUMN_PATTERN})(?:caption|text)?",
    "splits": "split|subset|partition",  # for a table that has no captions
}
_NUMBERED_FILE = re.compile(rf"({IMAGE_SUFFIX_PATTERN.pattern}){CAPTION_NUMBER_PATTERN}$")


@dataclass(frozen=True)
class ColumnIndices:
    """The index of each field in a row, or None if there is no such column."""

    id: int | None
    file: int | None
    captions: tuple[int, ...]
    split: int | None = None
    error: int | None = None
    directory: int | None = None  # the file's directory, or its full path
    skipped_caption: int | None = None  # a generic caption column, if a role-specific one is used

    @property
    def has_image_column(self) -> bool:
        return self.id is not None or self.file is not None

    def parse_row(self, row: Sequence[Any]) -> CaptionedImage:
        def get_cell(index: int | None) -> str:
            return "" if index is None or row[index] is None else parse_identifier(row[index])

        captions = [caption for index in self.captions for caption in extract_captions(row[index])]
        if len(self.captions) > 1:
            captions = [caption for caption in captions if caption.strip()]
        image = create_captioned_image(
            get_cell(self.id), _join_image_path(get_cell(self.file), get_cell(self.directory)), captions
        )
        if self.skipped_caption is not None and isinstance(row[self.skipped_caption], str):
            image.skipped_caption = row[self.skipped_caption]
        image.split = normalize_split_name(get_cell(self.split))
        if self.error is not None and row[self.error] and not any(captions):
            image.captions, image.error = [], str(row[self.error])
        return image

    def parse_unnamed_row(self, row: Sequence[Any]) -> CaptionedImage:
        captions = [text for index in self.captions for text in extract_captions(row[index]) if text.strip()]
        split = None if self.split is None else normalize_split_name(str(row[self.split] or ""))
        return CaptionedImage(captions=captions, split=split)


@lru_cache(maxsize=256)
def find_columns(names: tuple[str, ...], role: CaptionRole) -> ColumnIndices:
    """Return the column indices for the header `names`. Raises `ParseError` if they are ambiguous."""
    normalized_names = [re.sub(r"[\W_]", "", str(name).lower()) for name in names]

    def find_first_column(*candidates: str) -> int | None:
        for name in candidates:
            if name in normalized_names:
                index = normalized_names.index(name)
                if normalized_names.count(name) > 1:
                    raise ParseError(f"two columns are named {names[index]!r}")
                return index
        return None

    def match_columns(pattern: str) -> dict[int, str]:
        """Return the matching names by index, without a plural "s" or a trailing number."""
        matches = (re.fullmatch(rf"({pattern})s?\d*", name) for name in normalized_names)
        return {index: match[1] for index, match in enumerate(matches) if match}

    role_columns = match_columns(_COLUMN_PATTERNS_BY_ROLE[role])
    generic_columns = next(filter(None, map(match_columns, _GENERIC_CAPTION_PATTERNS)), {})
    caption_columns = role_columns or generic_columns
    if len(set(caption_columns.values())) > 1:
        ambiguous_names = [names[index] for index in caption_columns]
        raise ParseError(f"any of {format_name_list(ambiguous_names)} could hold the captions")

    file_index = find_first_column(*_FILE_COLUMNS)
    if file_index is None:
        id_names = [*_ID_COLUMNS, *_FALLBACK_ID_COLUMNS]
        directory_names = []
    else:
        id_names = list(_ID_COLUMNS)
        directory_names = [name for name in _DIRECTORY_COLUMNS if name != normalized_names[file_index]]
    return ColumnIndices(
        id=find_first_column(*id_names),
        file=file_index,
        captions=tuple(caption_columns),
        split=find_first_column("split", "subset", "partition"),
        error=find_first_column("error"),
        directory=find_first_column(*directory_names),
        skipped_caption=next(iter(generic_columns), None) if role_columns else None,
    )


def describe_header(role: CaptionRole) -> str:
    """Return the description of the expected header, for error messages."""
    column = "a 'split' column" if role == "splits" else "a caption column (such as 'caption' or 'text')"
    return f"header that names an image column (such as 'file' or 'image_id') and {column}"


def _join_image_path(file: str, directory: str) -> str:
    """Return `file` with its directory, so that `cats/1.jpg` and `dogs/1.jpg` are different images."""
    if not (file and directory) or re.search(r"[/\\]", file):
        return file
    if re.split(r"[/\\]", directory)[-1] == file:
        return directory
    return file if IMAGE_SUFFIX_PATTERN.search(directory) else f"{directory.rstrip('/')}/{file}"


def create_captioned_image(image_id: str, file: str, captions: list[str]) -> CaptionedImage:
    if not (image_id or file):
        raise ParseError("the image has no id or file name")
    if "#" in image_id + file:
        image_id = _NUMBERED_FILE.sub(r"\1", image_id)
        file = _NUMBERED_FILE.sub(r"\1", file)
    if not file and IMAGE_SUFFIX_PATTERN.search(image_id):
        file = image_id
    return CaptionedImage(image_id or None, file or None, captions)


def parse_identifier(value: object) -> str:
    if isinstance(value, str | PathLike):
        return str(value).strip()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, int | Integral) and not isinstance(value, bool):
        return str(value)
    raise ParseError(f"{value!r:.60} is neither text nor an integer, so it cannot be an id or a name")


def extract_captions(value: object) -> list[str]:
    """Return the captions in a string, a list of strings, or objects that each have a caption key."""
    if isinstance(value, str):
        return [value]
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [_extract_caption(item) for item in value]
    return [_extract_caption(value)]


def _extract_caption(item: object) -> str:
    if isinstance(item, Mapping):
        item = next((item[key] for key in ("caption", "raw", "text", "generated_text") if key in item), item)
    if not isinstance(item, str):
        raise ParseError(f"a caption must be text, not {item!r:.60}")
    return item
