"""Hugging Face's `metadata.jsonl`: a row with a `file_name` and a caption column for each image."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from cutline.data.caption_store.metadata_cells import find_label_columns, has_text, transform_cell
from cutline.data.caption_store.provenance import Provenance
from cutline.data.caption_store.stored_caption import (
    StoredCaption,
    TextTransform,
    clean_texts,
    get_file_stamp,
    get_path_key,
)
from cutline.data.readers.columns import CaptionRole, extract_captions, find_columns
from cutline.data.readers.text_io import add_error_context, decode_text
from cutline.data.writers.reports import format_json_line, to_bytes
from cutline.errors import CutlineError
from cutline.utils.filesystem import FileChangedError, lock_file, read_optional_bytes, write_atomically

METADATA_FILE_NAME = "metadata.jsonl"


class Column(NamedTuple):
    name: str
    is_list: bool


DEFAULT_COLUMN = Column("text", is_list=False)


class _Row(NamedTuple):
    image_key: str
    line: str
    cells: dict[str, Any]
    caption_columns: list[str]
    """Those that have text."""
    texts: list[str]


_RowUpdate = Callable[[list[_Row]], list[str]]
"""Returns the new lines for the current rows of one image."""


class MetadataFile:
    """Changes are held back until `save_changes`, which merges them into the file as it is by then."""

    def __init__(self, path: Path, role: CaptionRole) -> None:
        self.path = path
        self.default_column = DEFAULT_COLUMN
        """For a file that has no caption column yet."""
        self._role = role
        self._stamp: tuple[int, ...] | None = None
        self._content = b""
        self._rows: list[_Row] = []
        self._rows_by_image: dict[str, list[_Row]] = {}
        self._column: Column | None = None
        self._label_columns: set[str] = set()
        self._pending: dict[str, tuple[tuple[str, ...], _RowUpdate]] = {}
        self._reload_rows()

    def read_caption(self, image: Path) -> "MetadataCaption":
        error = None
        try:
            if get_file_stamp(self.path) != self._stamp:
                self._reload_rows()
        except (CutlineError, OSError) as reload_error:
            error = str(reload_error)
        caption = MetadataCaption(image, self, self._rows_by_image.get(get_path_key(image), []))
        caption.error = error
        return caption

    def get_column(self) -> Column | None:
        return self._column

    def list_image_keys(self) -> Iterable[str]:
        return self._rows_by_image.keys()

    def set_texts(self, caption: StoredCaption, texts: Sequence[str]) -> None:
        update = partial(self._fill_rows, caption.image, texts)
        self._pending[get_path_key(caption.image)] = caption.texts, update

    def edit_texts(self, caption: StoredCaption, transform: TextTransform) -> None:
        self._pending[get_path_key(caption.image)] = caption.texts, partial(_transform_rows, transform)

    def restore_lines(self, caption: StoredCaption, old_lines: Sequence[str]) -> None:
        self._pending[get_path_key(caption.image)] = caption.texts, partial(self._restore_rows, old_lines)

    def save_changes(self) -> None:
        if not self._pending:
            return
        with lock_file(self.path):
            while self._pending:
                self._reload_rows()
                with suppress(FileChangedError):  # An editor takes no lock.
                    write_atomically(self.path, to_bytes("".join(self._merge_pending())), self._content)
                    self._pending.clear()
        self._reload_rows()

    def _merge_pending(self) -> list[str]:
        new_lines = {}
        for image_key, (expected_texts, update) in self._pending.items():
            rows = self._rows_by_image.get(image_key, [])
            if _get_texts(rows) == expected_texts:  # Otherwise someone wrote this caption meanwhile.
                new_lines[image_key] = update(rows)
        updated_keys = set(new_lines)
        lines = []
        for row in self._rows:
            lines += new_lines.pop(row.image_key, []) if row.image_key in updated_keys else [row.line]
        return lines + [line for image_lines in new_lines.values() for line in image_lines]

    def _fill_rows(self, image: Path, texts: Sequence[str], rows: list[_Row]) -> list[str]:
        """A column of lists takes every text in one cell, and a column of strings takes a row for each."""
        column = self._column or self.default_column
        values: list[Any] = [list(texts)] if column.is_list else list(texts)
        new_cells = {"file_name": Path(os.path.relpath(image, self.path.parent)).as_posix()}
        lines = []
        for row, value in zip_longest(rows, values):
            template = row or next(iter(rows), None)
            cells = template.cells if template else new_cells
            names = template.caption_columns if template and template.caption_columns else [column.name]
            lines.append(format_json_line(cells | dict.fromkeys(names) | {names[0]: value or values[-1]}))
        return lines

    def _restore_rows(self, old_lines: Sequence[str], rows: list[_Row]) -> list[str]:
        """Put back the captions of `old_lines`, and keep later changes to other columns."""
        lines = []
        for old_line, row in zip_longest(old_lines, rows):
            if row is None:
                lines.append(old_line)
                continue
            cells = {name: value for name, value in row.cells.items() if name not in row.caption_columns}
            if old_line:
                old_row = self._parse_row(old_line)
                names = [*old_row.caption_columns, *row.caption_columns]
                cells |= {name: old_row.cells[name] for name in names if name in old_row.cells}
                lines.append(old_line if cells == old_row.cells else format_json_line(cells))
            elif len(cells) > 1 and not old_lines:
                lines.append(format_json_line(cells))
        return lines

    def _reload_rows(self) -> None:
        stamp = get_file_stamp(self.path)
        content = read_optional_bytes(self.path)
        if content != self._content:
            self._parse_content(content)
        self._stamp = stamp

    def _parse_content(self, content: bytes) -> None:
        with add_error_context(str(self.path)):
            lines = decode_text(content).split("\n")
        known_rows = {row.line: row for row in self._rows}
        rows = []
        for line_number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                rows.append(known_rows.get(f"{line}\n") or self._parse_row(f"{line}\n"))
            except CutlineError as error:
                raise CutlineError(f"{self.path}, line {line_number}: {error}") from error
        label_columns = find_label_columns([row.cells for row in rows], self._role)
        if label_columns != self._label_columns:
            self._label_columns = label_columns
            rows = [self._parse_row(row.line) for row in rows]
        rows_by_image = defaultdict(list)
        for row in rows:
            rows_by_image[row.image_key].append(row)
        self._content = content
        self._rows = rows
        self._rows_by_image = rows_by_image
        self._column = self._find_column()

    def _parse_row(self, line: str) -> _Row:
        try:
            cells = json.loads(line)
            file_name = cells["file_name"].replace("\\", "/")
            image_key = get_path_key(os.path.join(self.path.parent, file_name))  # noqa: PTH118 - faster
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CutlineError("not a JSON object with a file_name") from error
        filled_names = [name for name, value in cells.items() if has_text(value)]
        columns = self._find_caption_columns(filled_names)
        texts = [text for name in columns for text in extract_captions(cells[name])]
        return _Row(image_key, line, cells, columns, texts)

    def _find_caption_columns(self, names: Sequence[str]) -> list[str]:
        names = [name for name in names if name not in self._label_columns]
        return [names[index] for index in find_columns(tuple(names), self._role).captions]

    def _find_column(self) -> Column | None:
        """Return the column that holds most captions, or else an empty one that is named for captions."""
        counts = Counter(
            Column(name, isinstance(row.cells[name], list))
            for row in self._rows
            for name in row.caption_columns[:1]
        )
        if counts:
            return counts.most_common(1)[0][0]
        for row in self._rows:
            for name in self._find_caption_columns(list(row.cells)):
                return Column(name, isinstance(row.cells[name], list))
        return None


class MetadataCaption(StoredCaption):
    is_writable = True

    def __init__(self, image: Path, metadata_file: MetadataFile, rows: list[_Row]) -> None:
        super().__init__(image, metadata_file.path, "metadata", _get_texts(rows))
        self.raw_value = [row.line for row in rows] or None
        self._metadata_file = metadata_file

    def write(self, texts: Sequence[str], provenance: Provenance) -> None:
        self._metadata_file.set_texts(self, texts)

    def edit_texts(self, transform: TextTransform, provenance: Provenance) -> None:
        self._metadata_file.edit_texts(self, partial(self.transform_text, transform))

    def restore_value(self, raw_value: list[str] | None) -> None:
        self._metadata_file.restore_lines(self, raw_value or [])


def _transform_rows(transform: TextTransform, rows: list[_Row]) -> list[str]:
    lines = []
    for row in rows:
        cells = row.cells | {name: transform_cell(transform, row.cells[name]) for name in row.caption_columns}
        lines.append(row.line if cells == row.cells else format_json_line(cells))
    return lines


def _get_texts(rows: list[_Row]) -> tuple[str, ...]:
    return clean_texts(text for row in rows for text in row.texts)
