"""Read captions from Excel and OpenDocument workbooks, by the same rules as from CSV."""

import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from cutline.data.readers.captions import CaptionedImage, ParseError, format_name_list, normalize_split_name
from cutline.data.readers.columns import CaptionRole, describe_header
from cutline.data.readers.csv_formats import NumberedRow, read_cell_rows, read_unnamed_cell_rows

log = logging.getLogger(__name__)

MAX_WORKBOOK_BYTES = 256 << 20  # Uncompressed, without embedded images.
MAX_CELL_COUNT = 10_000_000
_MAX_EXACT_INTEGER = 10**15  # Spreadsheets keep 15 significant digits.
_MEDIA_DIRECTORIES = ("xl/media/", "Pictures/")

Sheets = dict[str, list[NumberedRow]]


def read_sheets(path: Path) -> Sheets:
    """Return the non-empty rows of each visible worksheet that has any, as text."""
    sheets = {}
    try:
        if _get_uncompressed_size(path) > MAX_WORKBOOK_BYTES:
            raise ParseError(f"the workbook exceeds the limit of {MAX_WORKBOOK_BYTES >> 20} MiB uncompressed")
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            cell_count = 0
            for metadata in workbook.sheets_metadata:
                if metadata.typ != SheetTypeEnum.WorkSheet or metadata.visible != SheetVisibleEnum.Visible:
                    continue
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                cell_count += sheet.height * sheet.width
                if cell_count > MAX_CELL_COUNT:
                    raise ParseError(f"the workbook exceeds the limit of {MAX_CELL_COUNT:,} cells")
                if rows := list(_iterate_rows(sheet)):
                    sheets[sheet.name] = rows
    except OSError as error:
        raise ParseError(error.strerror or str(error)) from error
    except (CalamineError, zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
        raise ParseError(f"cannot be read as a workbook ({error})") from error
    return sheets


def _get_uncompressed_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    return sum(member.file_size for member in members if not member.filename.startswith(_MEDIA_DIRECTORIES))


def _iterate_rows(sheet: CalamineSheet) -> Iterator[NumberedRow]:
    first_row_index, _ = sheet.start or (0, 0)
    for number, values in enumerate(sheet.to_python(), start=first_row_index + 1):
        cells = list(map(_format_cell, values))
        if any(map(str.strip, cells)):
            yield number, cells


def _format_cell(value: object) -> str:
    if isinstance(value, float) and abs(value) >= _MAX_EXACT_INTEGER:
        return f"{value:.5E}"  # As in a CSV export, so that a rounded id is refused.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).replace("\r\n", "\n")


def find_caption_tables(sheets: Sheets, role: CaptionRole) -> dict[str, Iterator[CaptionedImage]]:
    """Return the rows of each sheet that has an image column and a caption column."""
    return {name: images for name, rows in sheets.items() if (images := read_cell_rows(rows, role))}


def read_workbook(path: Path, role: CaptionRole) -> Iterator[CaptionedImage]:
    """Read the one sheet that has captions, or one sheet for each split."""
    sheets = read_sheets(path)
    tables = find_caption_tables(sheets, role)
    if sheets and not tables:
        raise ParseError(
            f"no sheet has a {describe_header(role)}. The sheets are {format_name_list(list(sheets))}"
        )
    has_split_sheets = len(tables) > 1
    if has_split_sheets and not set(map(normalize_split_name, tables)) <= {"train", "restval", "val", "test"}:
        raise ParseError(
            f"the sheets {format_name_list(list(tables))} all have captions. "
            "Hide all but one, or name them train, val and test"
        )
    if ignored := [name for name in sheets if name not in tables]:
        log.warning(
            "%s: ignored sheets without image and caption columns: %s.", path, format_name_list(ignored)
        )
    for name, images in tables.items():
        try:
            for image in images:
                if has_split_sheets:
                    image.split = image.split or normalize_split_name(name)
                yield image
        except ParseError as error:
            raise ParseError(f"in sheet {name!r}, {error}") from error


def read_workbook_texts(path: Path) -> list[CaptionedImage] | None:
    """Return the texts of a workbook that names no images, or None if it does name them."""
    sheets = read_sheets(path)
    if find_caption_tables(sheets, "references"):
        return None
    if len(sheets) > 1:
        raise ParseError(
            f"any of the sheets {format_name_list(list(sheets))} could hold the texts. Hide all but one"
        )
    return read_unnamed_cell_rows(next(iter(sheets.values()), []))
