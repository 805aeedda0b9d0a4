import csv
import zipfile

import pytest
from openpyxl import Workbook
from PIL import Image

from cutline import CutlineError
from cutline.data.dataset import read_dataset
from cutline.data.readers import read_captions, spreadsheets
from cutline.data.text_corpus import read_texts

ROWS = [["file", "caption"], ["a.jpg", "A café."], ["b.jpg", 'A "stop" sign,\nbent.']]
EXPECTED = {"a.jpg": ["A café."], "b.jpg": ['A "stop" sign,\nbent.']}


def save_workbook(path, hidden=(), **sheets):
    workbook = Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def read_mapping(path):
    return {image.name: image.captions for image in read_captions(path).images}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (ROWS, EXPECTED),
        (ROWS[1:], EXPECTED),
        ([["Captions, May"], [], ROWS[0], ROWS[1], [], ROWS[0], ROWS[2], []], EXPECTED),
        ([[], *([None, *row] for row in ROWS)], EXPECTED),
        (
            [["image_id", "text"], [123456789012, 1984], ["007", "B"]],
            {"123456789012": ["1984"], "007": ["B"]},
        ),
        ([["id", "caption 1", "caption 2"], [1, "A", "B"], [2, "C", None]], {"1": ["A", "B"], "2": ["C"]}),
    ],
    ids=["plain", "no_header", "title_and_empty_rows", "offset", "numbers", "wide"],
)
def test_read_captions_gives_same_result_for_xlsx_and_csv(tmp_path, rows, expected):
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    workbook = save_workbook(tmp_path / "a.XLSX", Sheet1=rows)
    assert read_mapping(workbook) == read_mapping(tmp_path / "a.csv") == expected


def test_read_captions_reads_ods(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in ROWS[:2])
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Sheet1">{rows}</table:table>')
    assert read_mapping(tmp_path / "a.ods") == {"a.jpg": ["A café."]}


def test_read_captions_selects_visible_sheet_with_captions(tmp_path, caplog):
    path = save_workbook(tmp_path / "a.xlsx", ["Old"], Notes=[["By Ann"]], Old=ROWS, Data=ROWS, Empty=[])
    assert read_mapping(path) == EXPECTED
    assert "'Notes'" in caplog.text


def test_read_captions_takes_splits_from_sheet_names(tmp_path):
    path = save_workbook(tmp_path / "a.xlsx", Train=ROWS[:2], Validation=ROWS[::2])
    assert [image.split for image in read_captions(path).images] == ["train", "val"]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"May": ROWS, "June": ROWS}, "'May', 'June' all have captions"),
        ({"Data": [[], ["id", "caption"], [123456789012345678, "A"]]}, "sheet 'Data', on line 3, .*rounded"),
        ({"Data": [["Bild", "Beschreibung"], ["a.jpg", "A"]]}, "no sheet has a header"),
        ({"Data": []}, "no captions"),
    ],
)
def test_read_captions_refuses_ambiguous_workbook(tmp_path, sheets, message):
    with pytest.raises(CutlineError, match=rf"a\.xlsx: .*{message}"):
        read_captions(save_workbook(tmp_path / "a.xlsx", **sheets))


def test_read_captions_refuses_damaged_or_missing_workbook(tmp_path):
    path = save_workbook(tmp_path / "a.xlsx", Data=ROWS)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(CutlineError, match=r"a\.xlsx: cannot be read as a workbook"):
        read_captions(path)
    with pytest.raises(CutlineError, match=r"b\.xlsx: No such file"):
        read_captions(tmp_path / "b.xlsx")


@pytest.mark.parametrize(("limit", "value"), [("MAX_CELL_COUNT", 5), ("MAX_WORKBOOK_BYTES", 10_000)])
def test_read_captions_enforces_workbook_limits(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(spreadsheets, limit, value)
    with pytest.raises(CutlineError, match="exceeds the limit"):
        read_captions(save_workbook(tmp_path / "a.xlsx", Data=ROWS))


@pytest.mark.parametrize(
    "rows",
    [
        [["One, two."], ["Three."]],
        [["Poems"], ["author", "text"], ["Ann", "One, two."], [], ["Bo", "Three."]],
    ],
)
def test_read_texts_reads_workbook(tmp_path, rows):
    texts = read_texts(save_workbook(tmp_path / "a.xlsx", Data=rows))
    assert [text.captions for text in texts.images] == [["One, two."], ["Three."]]


def test_read_dataset_finds_workbook_and_reads_splits_from_another(tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    for name, color in [("a.jpg", "red"), ("b.jpg", "blue")]:
        Image.new("RGB", (8, 8), color).save(directory / name)
    save_workbook(directory / "captions.xlsx", Data=ROWS)
    splits = save_workbook(
        tmp_path / "s.xlsx", Data=[["file", "split"], ["a.jpg", "train"], ["b.jpg", "test"]]
    )
    examples = read_dataset(directory, splits_path=splits).examples
    assert [example.captions for example in examples] == list(EXPECTED.values())
    assert [example.split for example in examples] == ["train", "test"]
