"""Read captions from CSV and TSV files, including spreadsheet exports and manually edited files."""

import ast
import csv
import io
import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from statistics import multimode

from cutline.data.readers.captions import (
    CAPTION_NUMBER_PATTERN,
    IMAGE_SUFFIX_PATTERN,
    CaptionedImage,
    ParseError,
)
from cutline.data.readers.columns import CaptionRole, ColumnIndices, find_columns

_SEPARATORS = "\t,;|"
_MAX_TITLE_LINES = 30
_FILE_NAME = rf"[^\t,;|\n]*(?:{IMAGE_SUFFIX_PATTERN.pattern}|{CAPTION_NUMBER_PATTERN})"
_HEADERLESS_ROW = re.compile(rf'\s*+"?(?:\d+|{_FILE_NAME})"? *([{_SEPARATORS}])')
_INTEGER_AS_FLOAT = re.compile(r"\d+\.0")  # how data frames write ids in a column with missing values
# How spreadsheets write ids of twelve digits or more.
_SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,]\d+)?E\+\d\d")
_STRING_LITERAL = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_LIST_OF_STRINGS = re.compile(
    rf"\[\s*(?:{_STRING_LITERAL}[\s,]*)*\]|\((?:{_STRING_LITERAL},\s*)+{_STRING_LITERAL}?\)"
)

NumberedRow = tuple[int, list[str]]  # its first line's number, and its cells


def read_table(text: str, role: CaptionRole) -> Iterator[CaptionedImage] | None:
    """Return the rows of a table with a header, or with two columns (image, caption), or else None."""
    for line_index, line in enumerate(islice(io.StringIO(text), _MAX_TITLE_LINES)):
        for separator in _SEPARATORS:
            header = _split_cells(line, separator)
            columns = find_columns(tuple(header), role)
            if columns.has_image_column and columns.captions:
                return _read_body(
                    _parse_rows(text, separator, skip_line_count=line_index + 1), header, columns
                )
    skip_line_count = 1 if text.startswith("sep=") else 0  # Excel's declaration of the separator.
    body = text.partition("\n")[2] if skip_line_count else text
    match = _HEADERLESS_ROW.match(body)
    if match:
        return read_two_columns(text, match[1], skip_line_count)
    return None


def read_unnamed_table(text: str) -> list[CaptionedImage]:
    """Return the texts of a table without image names: its caption column, or else each whole row."""
    lines = list(islice(io.StringIO(text), _MAX_TITLE_LINES))
    separators = [max(",;\t|", key=line.count) for line in lines]
    first_rows = list(map(_split_cells, lines, separators))
    index = _find_unnamed_header(first_rows)
    if index is not None:
        header = first_rows[index]
        separator = separators[index]
        rows = [_trim_cells(cells) for _, cells in _parse_rows(text, separator, skip_line_count=index + 1)]
        if len(header) == 1:  # A separator is then part of the text.
            rows = [[f"{separator} ".join(cells)] for cells in rows]
        return _read_unnamed_body(rows, header)
    rows = [_trim_cells(cells) for _, cells in _parse_rows(text, ",", skip_line_count=0)]
    return [CaptionedImage(captions=[", ".join(cells)]) for cells in rows if cells]


def read_cell_rows(rows: list[NumberedRow], role: CaptionRole) -> Iterator[CaptionedImage] | None:
    """As `read_table`, for non-empty rows that are already split into cells."""
    for index, (_, cells) in enumerate(rows[:_MAX_TITLE_LINES]):
        header = _trim_cells(cells)
        columns = find_columns(tuple(header), role)
        if columns.has_image_column and columns.captions:
            return _read_body(rows[index + 1 :], header, columns)
    first_cells = _trim_cells(rows[0][1])
    if len(first_cells) > 1 and _HEADERLESS_ROW.match(f"{first_cells[0]}\t"):
        return _read_rows(rows, ColumnIndices(0, None, (1,)), column_count=2)
    return None


def read_unnamed_cell_rows(rows: list[NumberedRow]) -> list[CaptionedImage]:
    """As `read_unnamed_table`, for non-empty rows that are already split into cells."""
    table = [_trim_cells(cells) for _, cells in rows]
    index = _find_unnamed_header(table[:_MAX_TITLE_LINES])
    if index is not None:
        return _read_unnamed_body(table[index + 1 :], table[index])
    return [CaptionedImage(captions=[", ".join(cells)]) for cells in table]


def _read_body(
    rows: list[NumberedRow], header: list[str], columns: ColumnIndices
) -> Iterator[CaptionedImage]:
    return _read_rows([row for row in rows if _trim_cells(row[1]) != header], columns, len(header))


def _find_unnamed_header(table: list[list[str]]) -> int | None:
    """Return the index of the first row that names a caption column, unless it is a title such as "Poems"."""
    indices = [index for index, cells in enumerate(table) if cells]
    for index, next_index in zip_longest(indices, indices[1:]):
        if _has_caption_column(table[index]):
            is_title = len(table[index]) == 1 and next_index and _has_caption_column(table[next_index])
            return next_index if is_title else index
    return None


def _has_caption_column(header: list[str]) -> bool:
    return bool(find_columns(tuple(header), "references").captions)


def _read_unnamed_body(table: list[list[str]], header: list[str]) -> list[CaptionedImage]:
    columns = find_columns(tuple(header), "references")
    padding = [""] * len(header)
    return [
        columns.parse_unnamed_row([*cells, *padding]) for cells in table if any(cells) and cells != header
    ]


def read_two_columns(text: str, separator: str, skip_line_count: int = 0) -> Iterator[CaptionedImage]:
    return _read_rows(
        _parse_rows(text, separator, skip_line_count), ColumnIndices(0, None, (1,)), column_count=2
    )


def _split_cells(line: str, separator: str) -> list[str]:
    return _trim_cells(next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []))


def _trim_cells(cells: list[str]) -> list[str]:
    """Return the stripped cells, without the trailing empty cells that spreadsheets write."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _parse_rows(text: str, separator: str, skip_line_count: int) -> list[NumberedRow]:
    lines = io.StringIO(text).readlines()[skip_line_count:]
    try:
        return list(_parse_quoted_rows(lines, separator, skip_line_count))
    except ParseError:
        if separator != "\t":
            raise
        # Spreadsheets quote the cells of a TSV file, but scripts seldom do: their quotes are text.
        return [
            (line_number, line.split("\t"))
            for line_number, line in enumerate(lines, start=skip_line_count + 1)
        ]


def _parse_quoted_rows(lines: list[str], separator: str, skip_line_count: int) -> Iterator[NumberedRow]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line_number = skip_line_count + 1
    try:
        for cells in reader:
            if reader.line_num + skip_line_count > line_number and _has_embedded_row(cells, separator):
                raise csv.Error("an unclosed quote spans the following rows")
            yield line_number, cells
            line_number = skip_line_count + reader.line_num + 1
    except csv.Error as error:
        raise ParseError(
            f"line {line_number} is not valid CSV ({error}). "
            'Put the whole cell in quotes, and write each " in it as ""'
        ) from error


def _has_embedded_row(cells: list[str], separator: str) -> bool:
    """Return whether a multi-line cell contains what looks like the start or the end of a row."""
    similar_id = r"\d+".join(map(re.escape, re.split(r"\d+", cells[0][:255])))  # "img_7" after "img_6"
    image_name = "[^\t\n]+" if separator == "\t" else f"(?:{_FILE_NAME}|{similar_id})"
    row_boundary = rf"\n{image_name}{re.escape(separator)}|{re.escape(separator)}(?! ){_FILE_NAME}\n"
    return any(re.search(row_boundary, cell) for cell in cells)


def _read_rows(
    rows: list[NumberedRow], columns: ColumnIndices, column_count: int
) -> Iterator[CaptionedImage]:
    # Some programs end every row with a separator. A row that is longer than the others has shifted cells.
    typical_length = max(
        column_count, min(multimode(len(raw_cells) for _, raw_cells in rows if any(raw_cells)), default=0)
    )
    for line_number, raw_cells in rows:
        cells = _trim_cells(raw_cells)
        if not cells:
            continue
        try:
            is_shifted = len(raw_cells) > typical_length and len(cells) > columns.captions[0] + 1
            if is_shifted or len(cells) > column_count or len(raw_cells) <= columns.captions[0]:
                raise ParseError(
                    f"expected {column_count} cells and found {len(raw_cells if is_shifted else cells)}. "
                    "Name the columns in a header, and put a caption that contains the separator in quotes"
                )
            cells += [""] * (column_count - len(cells))
            if columns.id is not None and _INTEGER_AS_FLOAT.fullmatch(cells[columns.id]):
                cells[columns.id] = cells[columns.id].removesuffix(".0")
            image = columns.parse_row(
                [
                    _parse_list_cell(cell) if index in columns.captions else cell
                    for index, cell in enumerate(cells)
                ]
            )
            if _SCIENTIFIC_NOTATION.fullmatch(image.name):
                raise ParseError(
                    f"a spreadsheet has rounded the id to {image.name}. Format its column as text"
                )
            yield image
        except ParseError as error:
            raise ParseError(f"on line {line_number}, {error}") from error


def _parse_list_cell(cell: str) -> str | list[str]:
    """Parse a cell that is the `repr` of a list of strings, as data frames write it. Keep other cells."""
    if not _LIST_OF_STRINGS.fullmatch(cell):
        return cell
    try:
        return [ast.literal_eval(string) for string in re.findall(_STRING_LITERAL, cell)]
    except (SyntaxError, ValueError) as error:
        raise ParseError(f"the list of captions cannot be read ({error})") from error
