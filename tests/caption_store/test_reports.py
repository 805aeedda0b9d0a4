"""A report never loses rows, or a person's changes, without `--overwrite`."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cutline.utils.filesystem import compute_cache_key, lock_file

REPORT_NAMES = ["report.txt", "report.csv", "report.jsonl", "report.json", "report.html"]


def list_reported_stems(report, stems="0abcd"):
    return "".join(stem for stem in stems if f"Draft of {stem}." in Path(report).read_text())


@pytest.mark.parametrize("report", REPORT_NAMES)
def test_interrupted_rerun_keeps_rows(photos, create_images, run_cli, captioner, report):
    run_cli("caption", photos, "-o", report)
    create_images("photos/0.jpg", "photos/1.jpg")

    def raise_interrupt(image):
        if image.stem == "1":
            raise KeyboardInterrupt

    captioner.before_image = raise_interrupt
    assert run_cli("caption", photos, "-o", report).exit_code == 130
    assert list_reported_stems(report) == "0abc"


@pytest.mark.parametrize("report", REPORT_NAMES)
def test_other_and_missing_inputs_keep_rows(photos, create_images, run_cli, report):
    create_images("more/d.jpg")
    run_cli("caption", photos, "-o", report)
    assert "keeps 3 rows" in run_cli("caption", "more", "-o", report).stderr
    photos.rename("unmounted")
    assert run_cli("caption", photos, "photos/a.jpg", "more", "-o", report).exit_code == 1
    assert list_reported_stems(report) == "abcd"

    run_cli("caption", "more", "-o", report, "--overwrite")
    assert list_reported_stems(report) == "d"


def test_rows_are_matched_by_file_and_not_by_spelling(photos, create_images, run_cli, read_rows, monkeypatch):
    create_images("more/a.jpg")
    report = Path("report.jsonl").absolute()
    run_cli("caption", photos, "-o", report)
    for directory in (photos.absolute(), Path("more").absolute()):
        monkeypatch.chdir(directory)
        run_cli("caption", ".", "-o", report)
    assert [row["file"] for row in read_rows(report)] == ["a.jpg", "b.jpg", "c.jpg", "a.jpg"]


@pytest.mark.parametrize(("report", "moved_report"), [("photos/r.jsonl", "moved/r.jsonl"), ("r.jsonl",) * 2])
def test_moved_directory_is_not_captioned_again(photos, run_cli, read_rows, report, moved_report):
    run_cli("caption", photos, "-o", report)
    photos.rename("moved")
    assert run_cli("caption", "moved", "-o", moved_report).captioned_names == []
    assert [row["file"] for row in read_rows(moved_report)] == ["moved/a.jpg", "moved/b.jpg", "moved/c.jpg"]


def test_edited_report_never_leads_to_lost_text(photos, run_cli):
    arguments = ["caption", photos, "--write", "txt", "-o", "report.csv"]
    run_cli(*arguments)
    edited = Path("report.csv").read_bytes().replace(b"Draft of a.", b"Mine.")
    Path("report.csv").write_bytes(edited)
    refused = run_cli(*arguments)
    assert (refused.exit_code, "--overwrite" in refused.stderr) == (2, False)
    assert "is kept in report.csv.1.bak" in run_cli(*arguments, "--overwrite").stderr
    assert Path("report.csv.1.bak").read_bytes() == edited


def test_report_in_use_by_another_run_is_refused(photos, run_cli):
    with lock_file(Path("report.csv")):
        result = run_cli("caption", photos, "-o", "report.csv")
    assert (result.exit_code, "another run is writing" in result.stderr) == (2, True)


def test_locked_report_does_not_end_run(photos, run_cli, captioner, monkeypatch):
    """On Windows, a program that has the report open can block every write."""
    captioner.before_image = lambda image: monkeypatch.setattr(os, "access", lambda *_: image.stem == "c")
    Path("report.csv").touch()
    assert run_cli("caption", photos, "-o", "report.csv").exit_code == 0
    assert list_reported_stems("report.csv") == "abc"


def test_journal_with_absolute_paths_and_no_run_resumes(photos, run_cli, captioner, read_rows):
    """Version 0.1.0 wrote such journals, which have no entry for a caption that came from a sidecar."""
    model_row = {"file": "photos/a.jpg", "caption": "Earlier.", "logprob": -2.0, "score": -1.0}
    sidecar_row = {"file": "other/z.jpg", "caption": "Mine.", "logprob": None, "score": None}
    content = f"{json.dumps(model_row)}\n{json.dumps(sidecar_row)}\n"
    entry = {
        "image": "/before/the/move/photos/a.jpg",
        "sha256": hashlib.sha256((photos / "a.jpg").read_bytes()).hexdigest(),
        "settings": compute_cache_key((captioner.fingerprint, captioner.resolve_options())),
        "row": model_row,
    }
    output = {"output": hashlib.sha256(content.encode()).hexdigest(), "finished": True}
    Path("report.jsonl").write_text(content)
    Path(".report.jsonl.cutline").write_text(f"\n{json.dumps(entry)}\n{json.dumps(output)}")

    assert run_cli("caption", photos, "-o", "report.jsonl").captioned_names == ["b.jpg", "c.jpg"]
    assert [row["caption"] for row in read_rows("report.jsonl")] == ["Earlier.", "Draft of b.", "Draft of c."]
    assert Path("report.jsonl.1.bak").read_text() == content


def test_coco_ids_are_distinct(create_images, run_cli):
    timestamps = ["cam1/202401011200.jpg", "cam2/202401011200.jpg"]
    create_images(*timestamps, "val/000000000139.jpg", "zoom/000000000139.jpg")
    rows = json.loads(run_cli("caption", ".", "--format", "coco").stdout)
    assert [row["image_id"] for row in rows] == [*timestamps, 139, "zoom/000000000139.jpg"]


def test_standard_output_in_legacy_code_page_does_not_crash(photos):
    (photos / "a.txt").write_text("一只猫")
    command = [sys.executable, "-m", "cutline", "edit", photos, "--prepend", "sks,"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "+ sks, 一只猫" in output.decode()
