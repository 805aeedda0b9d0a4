import json
from pathlib import Path

import pytest

import cutline
from cutline import CutlineError
from cutline.data.caption import Caption
from cutline.data.readers import read_captions
from cutline.data.writers import reports

SIGN, CAFE, OWLS = 'A "stop" sign, bent.', "A café; closed.", "Two owls."
EXPECTED = {"a.jpg": [SIGN, CAFE], "b.jpg": [OWLS]}
ROWS = [("a.jpg", SIGN), ("a.jpg", CAFE), ("b.jpg", OWLS)]
QUOTED = '"A ""stop"" sign, bent."'
CSV_BODY = f"a.jpg,{QUOTED}\na.jpg,{CAFE}\nb.jpg,{OWLS}\n"
TSV_BODY = "".join(f"{file}\t{caption}\n" for file, caption in ROWS)
FILE_CONTENTS = {
    "coco.json": json.dumps(
        {
            "images": [{"id": index, "file_name": f"{name}.jpg"} for index, name in enumerate("abc")],
            "annotations": [
                {"id": 9, "image_id": int(file == "b.jpg"), "caption": caption} for file, caption in ROWS
            ],
        }
    ),
    "karpathy.json": json.dumps(
        {
            "images": [
                {"filename": file, "sentences": [{"raw": caption} for caption in captions]}
                for file, captions in EXPECTED.items()
            ]
        }
    ),
    "map.json": json.dumps(EXPECTED, indent=2),
    "rows.json": json.dumps([{"image": file, "captions": captions} for file, captions in EXPECTED.items()]),
    "metadata.jsonl": "\n\n".join(json.dumps({"file_name": file, "text": caption}) for file, caption in ROWS),
    "lines-in.json": "\n".join(json.dumps({"File": file, "Caption": caption}) for file, caption in ROWS),
    "tokens.txt": "".join(f"{file}#{index}\t{caption}\n" for index, (file, caption) in enumerate(ROWS)),
    "translated.txt": "".join(
        f"{file}#zhc#{index} {caption}\n" for index, (file, caption) in enumerate(ROWS)
    ),
    "tokens.csv": CSV_BODY.replace(".jpg", ".jpg#0"),
    "tokens-with-header.csv": "image,caption\n" + CSV_BODY.replace(".jpg", ".jpg#0"),
    "plain.csv": f"image,caption\n{CSV_BODY}",
    "no-header.csv": CSV_BODY,
    "title.CSV": f"Captions, May\n\n File Name ,CAPTION,,\n,,\n{CSV_BODY}\n\n",
    "joined.csv": f"file,caption\na.jpg,{QUOTED}\nfile,caption\na.jpg,{CAFE}\nb.jpg,{OWLS}",
    "row-ids.csv": f"id,caption,image\n1,{QUOTED},a.jpg\n2,{CAFE},a.jpg\n3,{OWLS},b.jpg\n",
    "semicolons.csv": f'sep=;\nfile;text\na.jpg;{QUOTED}\na.jpg;"{CAFE}"\nb.jpg;{OWLS}\n',
    "wide.csv": f"file,caption 1,caption 2\na.jpg, {QUOTED},{CAFE}\nb.jpg,{OWLS},\n",
    "lists.tsv": "file\tcaptions\n" + "".join(f"{file}\t{captions}\n" for file, captions in EXPECTED.items()),
    "pipes.csv": "image_name| comment_number| comment\n"
    + "".join(f"{file}| 0| {caption}\n" for file, caption in ROWS),
    "raw.tsv": f"file\tcaption\n{TSV_BODY}",
    "no-header.tsv": TSV_BODY,
}


@pytest.fixture
def save_file(tmp_path):
    def write_file(name, text, **write_options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, **{"encoding": "utf-8"} | write_options)
        return path

    return write_file


def read_captions_by_file(source, role="references"):
    return {image.file: image.captions for image in read_captions(source, role).images}


@pytest.mark.parametrize(
    "write_options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"newline": "\r"}]
)
@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_read_captions_gives_same_result_for_every_format(save_file, name, write_options):
    assert read_captions_by_file(save_file(name, FILE_CONTENTS[name], **write_options)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "file,caption\na.jpg,A sign, bent.\n", "line 2, expected 2 cells and found 3"),
        ("a.csv", 'file,caption\na.jpg,"A sign\nb.jpg,It is 5"\n', "line 2 .*an unclosed quote"),
        ("a.csv", "file,caption\na.jpg,A sign\n,Another\n", "line 3, the image has no id"),
        ("a.csv", "file,caption\na.jpg,A sign\nTotal: 1\n", "line 3, expected 2 cells"),
        ("a.csv", "Bild,Beschreibung\na.jpg,Ein Schild\n", "no header .* begins 'Bild"),
        ("a.csv", "file,prediction\na.jpg,A sign\n", "no header"),
        ("a.csv", "file,ref,gt\na.jpg,A sign,A post\n", "any of 'ref', 'gt'"),
        ("a.csv", "file,caption,split\na.jpg,x,train\na.jpg,y,test\n", "two splits"),
        ("a.tsv", "a.jpg\t0.5\tA sign\n", "line 1, expected 2 cells"),
        ("a.txt", "17 a sign\n18 a post\n", "no header"),
        ("a.txt", "a.jpg#0\tA sign\nbent\n", "line 2, expected 2 cells"),
        ("a.txt", "a.jpg#0\tA sign\tchecked\n", "line 1, expected 2 cells and found 3"),
        ("a.json", '{"1": "a sign", "1": "a post"}', "repeats '1'"),
        ("a.json", '[{"image_id": 1, "caption": 5}]', "entry 1, a caption must be text"),
        ("a.json", '[{"image_id": 1.5, "caption": "a"}]', "cannot be an id"),
        ("a.json", '{"annotations": [{"image_id": 1, "bbox": []}]}', "found 'image_id', 'bbox'"),
        ("a.jsonl", '{"file": "a.jpg", "caption": "a"}\n{"file": "b.j', "line 2, .* not valid JSON"),
        ("a.json", "[" * 100_000, "nesting"),
        ("a.json", "[]", "no captions"),
        ("a.csv", "\n", "no captions"),
    ],
    ids=lambda value: value[:20],
)
def test_read_captions_rejects_ambiguous_or_invalid_file(save_file, name, text, message):
    with pytest.raises(CutlineError, match=f"{name}: .*{message}"):
        read_captions(save_file(name, text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_read_captions_decodes_excel_encodings(save_file, encoding):
    assert (
        read_captions_by_file(
            save_file("a.csv", FILE_CONTENTS["plain.csv"], encoding=encoding, newline="\r\n")
        )
        == EXPECTED
    )


def test_read_captions_refuses_utf16_without_byte_order_mark(save_file):
    with pytest.raises(CutlineError, match=r"a\.csv: this is not UTF-8"):
        read_captions(save_file("a.csv", FILE_CONTENTS["plain.csv"], encoding="utf-16-le"))


def test_read_captions_keeps_unbalanced_quotes_in_tsv(save_file):
    path = save_file("a.tsv", 'a.jpg\t"Stop\nb.jpg\tit is 5"\n')
    assert read_captions_by_file(path) == {"a.jpg": ['"Stop'], "b.jpg": ['it is 5"']}


def test_read_captions_keeps_line_breaks_in_captions(save_file):
    assert read_captions_by_file(save_file("a.csv", 'file,caption\na.jpg,"one\ntwo"\n')) == {
        "a.jpg": ["one\ntwo"]
    }
    for name, text in [
        ("a.jsonl", '{"file": "a.jpg", "caption": "x\u2028y"}'),
        ("a.txt", "a.jpg#0\tx\u2028y"),
    ]:
        assert read_captions_by_file(save_file(name, text)) == {"a.jpg": ["x\u2028y"]}


@pytest.mark.parametrize("header", ["prediction,caption", "caption,reference", "output,GT caption"])
def test_read_captions_selects_column_by_role(save_file, header):
    path = save_file("both.csv", f"file,{header}\na.jpg,predicted,expected\n")
    assert (read_captions_by_file(path, "results"), read_captions_by_file(path)) == (
        {"a.jpg": ["predicted"]},
        {"a.jpg": ["expected"]},
    )


def test_read_captions_converts_float_ids(save_file):
    assert read_captions(save_file("a.csv", "image_id,caption\n42.0,A sign\n")).images[0].id == "42"


def test_score_accepts_caption_iterator():
    stream = iter(
        [Caption(OWLS, file=Path("x/b.jpg")), Caption(file=Path("x/a.jpg"), error="the file is empty")]
    )
    scores = cutline.score(stream, EXPECTED)
    assert (scores["ROUGE_L"], scores.failed) == (1, ["x/a.jpg"])


def test_read_captions_applies_flickr_split_lists(save_file):
    save_file("Flickr_8k.devImages.txt", "b.jpg\n")
    save_file("Flickr_8k.trainImages.txt", "a.jpg\n")
    images = read_captions(save_file("tokens.txt", FILE_CONTENTS["tokens.txt"])).images
    assert [image.split for image in images] == ["train", "val"]


def test_read_captions_reads_directory_with_sidecars_and_metadata(save_file, tmp_path):
    for name in ("a.jpg", "more/b.jpg", "uncaptioned.jpg"):
        save_file(name, "")
    save_file("a.txt", f"{SIGN}\n\n{CAFE}\n")
    save_file("more/metadata.csv", f"file_name,text\nb.jpg,{OWLS}\n")
    assert read_captions_by_file(tmp_path) == {"a.jpg": [SIGN, CAFE], "more/b.jpg": [OWLS]}


def test_score_matches_unnamed_captions_by_position(save_file):
    results = save_file("results.txt", "a fox\n\nan owl\n")
    assert cutline.score(results, ["a fox", "a hen", "an owl"])["ROUGE_L"] == pytest.approx(2 / 3)
    with pytest.raises(CutlineError, match=r"3 entries .* and 2 in"):
        cutline.score(results, ["a fox", "an owl"])
    with pytest.raises(CutlineError, match="No image names"):
        cutline.score(results, {0: "a fox", 1: "a hen", 2: "an owl"})


@pytest.mark.parametrize("writer", [reports.JsonLinesWriter(), reports.CsvWriter(), reports.CocoWriter()])
def test_score_matches_caption_reports_to_coco_ids(save_file, writer):
    captions = [
        Caption(SIGN, -1.0, -0.1, file=Path("photos/000000000139.jpg")),
        Caption(OWLS, -1.0, -0.1, file=Path("photos/COCO_val2014_000000000007.jpg")),
        Caption(file=Path("photos/000000000008.jpg"), error="the file is empty"),
    ]
    text = (
        writer.header
        + writer.separator.join(filter(None, map(writer.format_entry, captions)))
        + writer.footer
    )
    scores = cutline.score(save_file("results", text), {7: [OWLS], 8: [CAFE], 139: [SIGN]})
    assert (scores["ROUGE_L"], len(scores.images)) == (1, 2)
    assert ("'8'" if isinstance(writer, reports.CocoWriter) else "000000000008.jpg") in scores.notes[0]


@pytest.mark.parametrize(
    ("result_names", "reference_names"),
    [
        (["/home/me/x/a.jpg", "C:\\photos\\b.jpg"], ["a.jpg", "b.jpg"]),
        (["set/cats/1.jpg", "set/dogs/1.jpg"], ["cats/1.jpg", "dogs/1.jpg"]),
        (["1.jpg", "dogs/1.jpg"], ["1.jpg", "dogs/1.jpg"]),
        (["a", "b"], ["a.jpg", "b.JPG"]),
        (["cafe\u0301.png", "b.png"], ["café.jpg", "b.jpg"]),
        ([139, 7], ["000000000139.jpg", "val2014/COCO_val2014_000000000007.jpg"]),
    ],
)
def test_score_matches_images_with_different_names(result_names, reference_names):
    results, references = (
        dict(zip(names, (SIGN, OWLS), strict=True)) for names in (result_names, reference_names)
    )
    assert cutline.score(results, references)["ROUGE_L"] == 1


def test_score_rejects_name_that_matches_two_images():
    with pytest.raises(CutlineError, match=r"No references .* '1\.jpg'"):
        cutline.score({"1.jpg": SIGN}, {"cats/1.jpg": SIGN, "dogs/1.jpg": OWLS})


def test_score_prefers_file_names_to_conflicting_ids():
    images = [
        {"imgid": index, "filename": f"{index + 1}.jpg", "sentences": [text]}
        for index, text in enumerate((SIGN, OWLS))
    ]
    assert (
        cutline.score([{"image_id": 1, "file_name": "x/1.jpg", "caption": SIGN}], {"images": images})[
            "ROUGE_L"
        ]
        == 1
    )
    assert cutline.score([{"image_id": 1, "caption": OWLS}], {"images": images})["ROUGE_L"] == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "file,caption,target\na.jpg,A bent sign,3\n", "only labels, such as '3'"),
        ("a.jsonl", '{"file": "a.jpg", "Reference": "INV 7", "description": "A bent sign"}', "only labels"),
        (
            "a.csv",
            "file,caption,notes\na.jpg,A sign, bent,\nb.jpg,A post,\n",
            "line 2, expected 3 .* found 4",
        ),
        ("a.csv", "image_id,caption\n1.23457E+11,A sign\n1.23457E+11,A post\n", "line 2, .*rounded the id"),
        ("a.csv", 'id,caption\nimg_1,"Stop\nimg_2,It is 5"\n', "an unclosed quote"),
        ("a.csv", 'caption,file\n"Stop,a.jpg\nIt is 5",b.jpg\n', "an unclosed quote"),
        ("a.txt", "beach,A sign\npark,A post\n", "no header"),
        ("a.json", '[["a.jpg", "A sign"], ["b.jpg", "A post"]]', "'a.jpg' is a file name, not a caption"),
    ],
    ids=lambda value: value[:20],
)
def test_read_captions_rejects_file_that_would_give_wrong_captions(save_file, name, text, message):
    with pytest.raises(CutlineError, match=f"{name}: .*{message}"):
        read_captions(save_file(name, text))


def test_read_captions_accepts_reference_column_with_one_short_caption(save_file):
    path = save_file(
        "a.csv", f"file,caption,reference\na.jpg,It is a sign,Sign\nb.jpg,It is an owl,{OWLS} Both sleep.\n"
    )
    assert read_captions_by_file(path)["a.jpg"] == ["Sign"]


def test_read_captions_ignores_trailing_separators(save_file):
    path = save_file("a.csv", "file,caption,split\na.jpg,A sign,train,\nb.jpg,A post,test,\n")
    assert read_captions_by_file(path) == {"a.jpg": ["A sign"], "b.jpg": ["A post"]}


def test_read_captions_keeps_rows_with_unbalanced_quotes_and_text_ids(save_file):
    images = read_captions(save_file("a.tsv", 'id\tcaption\nsign\t"Stop\nnail\tit is 5"\n')).images
    assert [image.id for image in images] == ["sign", "nail"]


def test_read_captions_accepts_continuation_line_starting_with_number(save_file):
    path = save_file("a.csv", 'file,caption\na.jpg,"A crowd.\n2019, Paris"\n')
    assert read_captions_by_file(path) == {"a.jpg": ["A crowd.\n2019, Paris"]}


@pytest.mark.parametrize("name", ["plain.csv", "tokens.txt"])
def test_read_captions_ignores_byte_order_marks_in_concatenated_files(save_file, name):
    assert read_captions_by_file(save_file(name, f"\ufeff{FILE_CONTENTS[name]}" * 2)) == {
        "a.jpg": [SIGN, CAFE, SIGN, CAFE],
        "b.jpg": [OWLS, OWLS],
    }


@pytest.mark.parametrize(
    ("column", "path_template"), [("filepath", "{}/1.jpg"), ("filepath", "{}"), ("folder", "{}/")]
)
def test_read_captions_joins_directory_column_to_file_name(save_file, column, path_template):
    rows = "".join(f"1.jpg,{path_template.format(animals)},{animals}\n" for animals in ("cats", "dogs"))
    path = save_file("a.csv", f"filename,{column},caption\n{rows}")
    assert read_captions_by_file(path) == {"cats/1.jpg": ["cats"], "dogs/1.jpg": ["dogs"]}


def test_read_captions_parses_tuple_and_empty_list_cells(save_file):
    path = save_file("a.tsv", f"file\tcaptions\na.jpg\t{(SIGN, CAFE)}\nb.jpg\t{(OWLS,)}\nc.jpg\t[]\n")
    assert read_captions_by_file(path) == EXPECTED | {"c.jpg": []}


@pytest.mark.parametrize("key", ["prediction", "caption_pred", "response", "model_caption"])
def test_read_captions_prefers_prediction_key_for_results(key):
    row = {"caption": "expected", key: "predicted"}
    for data in ({"a.jpg": row}, [{"file": "a.jpg"} | row]):
        assert (read_captions_by_file(data, "results"), read_captions_by_file(data)) == (
            {"a.jpg": ["predicted"]},
            {"a.jpg": ["expected"]},
        )


def test_read_captions_skips_header_of_plain_text(save_file):
    assert [image.captions for image in read_captions(save_file("a.txt", f"Caption\n{OWLS}\n")).images] == [
        [OWLS]
    ]


def test_read_captions_reports_caption_passed_as_path():
    with pytest.raises(CutlineError, match="a dog"):
        read_captions("a dog " * 100)


def test_score_does_not_match_same_name_in_other_directory():
    with pytest.raises(CutlineError, match=r"No references .* for: 'dogs/2\.jpg'\."):
        cutline.score({"cats/1.jpg": SIGN, "dogs/2.jpg": CAFE}, {"cats/1.jpg": SIGN, "cats/2.jpg": OWLS})
    assert (
        cutline.score({"mine/1.jpg": SIGN, "mine/2.jpg": OWLS}, {"x/1.jpg": SIGN, "y/2.jpg": OWLS})["ROUGE_L"]
        == 1
    )


def test_score_ignores_ids_that_contradict_file_names():
    results, references = (
        [{"image_id": number, "file": file, "caption": SIGN} for number, file in enumerate(files)]
        for files in (["b.jpg", "z.jpg"], ["a.jpg", "b.jpg"])
    )
    with pytest.raises(CutlineError, match=r"No references .* '1 \(z\.jpg\)'"):
        cutline.score(results, references)


def test_read_captions_ignores_alternatives_in_csv_report(save_file):
    best = Caption(
        OWLS, -1.0, -0.1, file=Path("b.jpg"), alternatives=(Caption(SIGN, -2.0), Caption(CAFE, -3.0))
    )
    writer = reports.CsvWriter()
    assert read_captions_by_file(
        save_file("a.csv", writer.header + writer.format_entry(best), newline=""), "results"
    ) == {"b.jpg": [OWLS]}
