"""Whatever training reads counts as an existing caption, and a person's text takes precedence."""

import json
from pathlib import Path

import pytest
from fake_captioner import read_training_captions

from cutline.data.dataset import read_dataset
from cutline.data.readers import read_captions

PERSON_FILES = {
    "a.txt": "Mine.\n",
    "a.jpg.txt": "Mine.\n",
    "a.TXT": "Mine.\n",
    "metadata.jsonl": '{"file_name": "a.jpg", "description": "Mine."}\n',
    "captions.csv": "image;caption\na.jpg;Mine.\n",
    "notes/captions.token": "a.jpg#0\tMine.\n",
    "annotations.json": json.dumps(
        {"images": [{"id": 7, "file_name": "a.jpg"}], "annotations": [{"image_id": 7, "caption": "Mine."}]}
    ),
}
EXPECTED = {"a.jpg": ["Mine."], "b.jpg": ["Draft of b."], "c.jpg": ["Draft of c."]}


def write_person_file(directory, name):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text(PERSON_FILES[name])


@pytest.mark.parametrize("target", ["txt", "metadata"])
@pytest.mark.parametrize("name", PERSON_FILES)
def test_person_caption_is_not_shadowed_by_drafts(photos, run_cli, name, target):
    write_person_file(photos, name)
    result = run_cli("caption", photos, "--write", target)
    assert result.captioned_names == ["b.jpg", "c.jpg"]
    assert "photos/a.jpg\tMine.\n" in result.stdout
    assert read_training_captions(photos) == EXPECTED


@pytest.mark.parametrize("name", ["a.jpg.txt", "metadata.jsonl", "captions.csv"])
def test_later_person_caption_outranks_and_replaces_draft(photos, run_cli, name):
    run_cli("caption", photos, "--write", "txt")
    write_person_file(photos, name)
    assert read_training_captions(photos) == EXPECTED
    assert run_cli("caption", photos, "--write", "txt").captioned_names == []
    assert (photos / "a.txt").read_text() == "Mine.\n"


def test_edited_sidecar_outranks_metadata_draft(photos, run_cli, read_rows):
    run_cli("caption", photos, "--write", "txt", "--write", "metadata")
    (photos / "a.txt").write_text("Mine.")
    assert read_training_captions(photos) == EXPECTED
    run_cli("caption", photos, "--write", "metadata")
    assert read_rows(photos / "metadata.jsonl")[0] == {"file_name": "a.jpg", "text": "Mine."}


@pytest.mark.parametrize("name", ["metadata.csv", "captions.csv"])
def test_edited_copy_outranks_its_source(photos, run_cli, name):
    (photos / name).write_text("file_name,text,split\na.jpg,A.,train\nb.jpg,B.,train\nc.jpg,C.,test\n")
    run_cli("caption", photos, "--write", "txt")
    (photos / "a.txt").write_text("Better.")
    examples = read_dataset(photos).examples
    assert [(example.captions, example.split) for example in examples] == [
        (["Better."], "train"),
        (["B."], "train"),
        (["C."], "test"),
    ]


@pytest.mark.parametrize("policy", [[], ["--overwrite"]])
def test_sidecar_written_during_run_is_used_everywhere(photos, run_cli, captioner, read_rows, policy):
    captioner.before_image = lambda image: image.stem == "a" and (photos / "a.txt").write_text("Mine.")
    targets = ["--write", "txt", "--write", "metadata", "--write", "xmp"]
    run_cli("caption", photos, *targets, "-o", "report.jsonl", *policy)
    assert (photos / "a.txt").read_text() == "Mine."
    assert read_rows(photos / "metadata.jsonl")[0]["text"] == "Mine."
    assert read_rows("report.jsonl")[0]["caption"] == "Mine."
    assert ">Mine.<" in (photos / "a.jpg.xmp").read_text()


def test_generated_report_is_not_existing_caption(photos, run_cli, captioner):
    run_cli("caption", photos, "-o", photos / "report.csv")
    captioner.fingerprint = "Second"
    run_cli("caption", photos, "--write", "txt")
    assert (photos / "a.txt").read_text() == "Second of a.\n"


def test_other_extension_is_independent_of_tag_files(photos, run_cli):
    (photos / "a.txt").write_text("1girl, solo")
    run_cli("caption", photos, "--write", "txt", "--extension", "caption")
    assert (photos / "a.caption").read_text() == "Draft of a.\n"


@pytest.mark.parametrize("target", ["txt", "metadata", "xmp"])
def test_regenerate_redoes_only_unedited_drafts(photos, run_cli, captioner, target):
    (photos / "c.txt").write_text("Copied from mine.")
    run_cli("caption", photos, "--write", target)
    if target != "txt":
        (photos / "c.txt").unlink()
    file = photos / {"txt": "a.txt", "metadata": "metadata.jsonl", "xmp": "a.jpg.xmp"}[target]
    file.write_text(file.read_text().replace("Draft of a.", "Edited.", 1))
    moved = photos.rename("moved")

    captioner.fingerprint = "Second"
    result = run_cli("caption", moved, "--write", target, "--regenerate")
    assert result.captioned_names == ["b.jpg"]
    assert "--undo" not in result.stderr
    stored = run_cli("caption", moved, "--write", target).stdout
    assert stored == "moved/a.jpg\tEdited.\nmoved/b.jpg\tSecond of b.\nmoved/c.jpg\tCopied from mine.\n"


def test_regenerated_draft_outranks_older_draft(photos, run_cli, captioner):
    run_cli("caption", photos, "--write", "txt", "--write", "metadata")
    captioner.fingerprint = "Second"
    run_cli("caption", photos, "--write", "txt", "--regenerate")
    assert read_training_captions(photos)["a.jpg"] == ["Second of a."]


@pytest.mark.parametrize("target", ["photos", "photos/b.jpg"])
def test_yolo_label_directory_is_refused(photos, run_cli, target):
    (photos / "a.txt").write_text("0 0.5 0.5 0.25 0.25\n12 0.1 0.2 1e-05 0.4\n")
    (photos / "b.txt").touch()
    result = run_cli("caption", target, "--write", "txt", "--overwrite")
    assert result.exit_code == 2
    assert "a.txt: this is a YOLO label file" in result.stderr
    assert (photos / "b.txt").read_text() == ""

    run_cli("caption", photos, "--write", "metadata")
    assert read_training_captions(photos)["a.jpg"] == ["Draft of a."]


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_linked_sidecars_are_refused_when_they_would_be_written(photos, run_cli, create_link):
    shared = Path("shared.txt").absolute()
    shared.write_text("Mine.")
    create_link(photos / "a.txt", shared)
    create_link(photos / "b.txt", shared)
    assert run_cli("caption", photos, "--write", "txt").exit_code == 0
    result = run_cli("caption", photos, "--write", "txt", "--overwrite")
    assert (result.exit_code, shared.read_text()) == (2, "Mine.")
    assert "photos/a.jpg and photos/b.jpg would share" in result.stderr


def test_unwritable_cache_does_not_stop_sidecars(photos, run_cli, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(photos.absolute() / "a.jpg" / "cache"))
    assert run_cli("caption", photos, "--write", "txt").exit_code == 0
    assert (photos / "c.txt").exists()


@pytest.mark.parametrize(
    "options", [["--extension", "caption"], ["--regenerate"], ["--regenerate", "--overwrite", "-o", "a.csv"]]
)
def test_inapplicable_option_is_refused(photos, run_cli, options):
    result = run_cli("caption", photos, *options)
    assert (result.exit_code, options[0] in result.stderr) == (2, True)


@pytest.mark.parametrize("name", ["{}.json", "{}.jpg.json", "annotations/{}.json"])
def test_per_image_annotations_are_not_read_as_tables(photos, run_cli, name):
    """Each table costs a pass over every image, so a table for each image would take quadratic time."""
    (photos / "annotations").mkdir()
    for stem in "abc":
        (photos / name.format(stem)).write_text(
            json.dumps({"file_name": f"{stem}.jpg", "caption": "Crawled."})
        )
    write_person_file(photos, "notes/captions.token")
    run_cli("caption", photos, "--write", "txt")
    assert read_training_captions(photos) == EXPECTED


def test_results_directory_is_not_replaced_by_references_beside_it(photos, run_cli):
    run_cli("caption", photos, "--write", "txt")
    write_person_file(photos, "captions.csv")
    assert read_captions(photos, "results").images[0].captions == ["Draft of a."]


def test_redirected_report_does_not_outrank_prefixed_drafts(photos, run_cli):
    arguments = ["caption", photos, "--write", "txt", "--prefix", "sks,"]
    (photos / "log.txt").write_text(run_cli(*arguments).stdout)
    assert read_training_captions(photos)["a.jpg"] == ["sks, Draft of a."]
    assert len(run_cli(*arguments, "--regenerate").captioned_names) == 3


def test_sidecar_that_conflicts_with_metadata_row_is_reported(photos, run_cli, caplog):
    write_person_file(photos, "metadata.jsonl")
    (photos / "a.txt").write_text("Mine.")
    read_training_captions(photos)
    assert "a.txt" not in caplog.text
    (photos / "a.txt").write_text("Corrected.")
    assert read_training_captions(photos) == {"a.jpg": ["Mine."]}
    assert "a.txt" in caplog.text
    assert "a.jpg\tCorrected.\n" in run_cli("caption", photos, "--write", "txt").stdout
