import csv
import io
import json
import os
import re
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from tiny_model import create_random_image

FILES = ["photos/a.jpg", "photos/b.png", "photos/trip/c.jpg"]


def test_formats_have_same_captions(photos, caption):
    rows = caption(photos, "--format", "jsonl").rows
    expected = [(row["file"], row["caption"]) for row in rows]
    assert [file for file, _ in expected] == FILES
    assert all(row["logprob"] < 0 for row in rows)

    lines = caption(photos).stdout.splitlines()
    assert [tuple(line.removesuffix("...").split("\t")) for line in lines] == expected
    table = csv.DictReader(io.StringIO(caption(photos, "--format", "csv").stdout))
    assert [(row["file"], row["caption"]) for row in table] == expected
    results = json.loads(caption(photos, "--format", "coco").stdout)
    assert [(row["image_id"], row["caption"]) for row in results] == expected
    page = caption(photos, "--format", "html").stdout
    assert re.findall(r'<img src="data:image/jpeg;base64,[^"]+" alt="([^"]*)"', page) == [
        t for _, t in expected
    ]


def test_coco_results_load_in_pycocotools(photos, caption):
    create_random_image(0).save("COCO_val2014_000000000042.jpg")
    caption("COCO_val2014_000000000042.jpg", "-o", "results.json")
    Path("truth.json").write_text(json.dumps({"info": {}, "images": [{"id": 42}], "annotations": []}))
    assert COCO("truth.json").loadRes("results.json").getImgIds() == [42]


def test_bad_image_fails_alone(photos, caption):
    content = (photos / "a.jpg").read_bytes()
    (photos / "a_half.jpg").write_bytes(content[:-60])
    (photos / "a_nothing.jpg").touch()
    (photos / "film.mp4").touch()
    result = caption(photos, "gone.jpg", "--format", "jsonl")
    assert result.exit_code == 1
    assert ["caption" in row for row in result.rows] == [True, False, False, True, True, False]
    assert result.rows[2] == {"file": "photos/a_nothing.jpg", "error": "the file is empty"}
    assert "a_half.jpg: damaged image" in result.stderr
    assert "3 failed" in result.stderr
    assert "; 1 unsupported skipped (1 .mp4)" in result.stderr


@pytest.mark.parametrize("template", ["{}\n{}\n", "\ufeff{}\r\n\r\n{}"])
def test_paths_are_read_from_stdin(photos, caption, template):
    result = caption("-", "--format", "jsonl", stdin=template.format(FILES[2], FILES[0]).encode())
    assert [row["file"] for row in result.rows] == [FILES[2], FILES[0]]


def test_names_and_captions_are_escaped(photos, caption):
    names = ["=1+1.jpg", "<script>.jpg", "two\nlines\x1b[2J.jpg", "été 東京.jpg", os.fsdecode(b"caf\xe9.jpg")]
    for name in names:
        create_random_image(0).save(name)
    assert [row["file"] for row in caption(*names, "--format", "jsonl").rows] == names
    text = caption(*names).stdout
    assert (text.count("\n"), "\x1b" in text) == (len(names), False)
    assert "<script" not in caption(*names, "--format", "html", "--opening", '"><script>').stdout
    table = caption(names[0], "--format", "csv", "--opening", "=2+2").stdout
    assert table.splitlines()[1].startswith("./=1+1.jpg,'=2+2")


def test_n_best_appears_in_each_format(photos, caption):
    [row] = caption(FILES[0], "-n", 3, "--format", "jsonl").rows
    assert len({row["caption"], *(other["caption"] for other in row["alternatives"])}) == 3
    assert len(caption(FILES[0], "-n", 3).stdout.splitlines()) == 3
    [row] = csv.DictReader(io.StringIO(caption(FILES[0], "-n", 3, "--format", "csv").stdout))
    assert len(row["alternatives"].splitlines()) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere: no such file or directory"),
        ([""], "an empty path"),
        (["photos", "--write", "metadata", "-o", "photos/metadata.jsonl"], "--write needs this name"),
        (["photos", "--write", "txt", "-o", "photos/a.txt"], "--write needs this name"),
        (["photos", "--opening", "caf\udce9"], "must be UTF-8"),
        (["empty"], "no images in empty"),
        (["photos", "--beam", "0"], "beam must be"),
        (["photos", "--model", "./nowhere"], "no such model directory"),
        (["photos", "-o", "nowhere/out.csv"], "its directory does not exist"),
        (["photos", "-o", FILES[0], "--overwrite"], "cannot be an image"),
        (["photos", "--write", "txt", "--extension", "PNG", "--overwrite"], "cannot be the extension"),
        (["photos", "--prefix", "sks"], "--prefix goes with --write"),
    ],
)
def test_unusable_input_exits_with_2(photos, caption, arguments, message):
    Path("empty").mkdir()
    result = caption(*arguments)
    assert (result.exit_code, result.stdout, result.computed) == (2, "", 0)
    assert message in result.stderr


def test_utf_16_path_list_is_refused(photos, caption):
    result = caption("-", stdin="a".encode("utf-16"))
    assert (result.exit_code, "UTF-8" in result.stderr) == (2, True)


def test_cut_off_captions_are_counted(photos, caption):
    assert "3 cut off" in caption(photos, "--max-length", 1).stderr
