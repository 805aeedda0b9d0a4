"""`cutline edit`, and getting back what `--overwrite` replaced."""

import shlex

import pytest
from fake_captioner import read_training_captions


def run_suggested_command(run_cli, result):
    command = result.stderr.rpartition(": cutline ")[2].splitlines()[0]
    return run_cli(*shlex.split(command))


def test_summary_names_command_that_restores_exact_bytes(photos, run_cli):
    originals = {
        photos / "a.txt": "Café noir\r\nSecond line".encode("cp1252"),
        photos / "metadata.jsonl": b'{"file_name":"b.jpg",  "caption":"Mine.", "stars":5}\n',
    }
    for path, content in originals.items():
        path.write_bytes(content)
    result = run_cli("caption", photos / "a.jpg", "--write", "txt", "--overwrite")
    assert (photos / "a.txt").read_text() == "Draft of a.\n"
    run_cli("caption", photos / "b.jpg", "--write", "metadata", "--overwrite")

    assert run_suggested_command(run_cli, result).exit_code == 0
    assert run_cli("edit", photos, "--undo", "--write").exit_code == 0
    assert {path: path.read_bytes() for path in originals} == originals
    assert "No caption was changed" in run_cli("edit", photos, "--undo", "--write").stderr


def test_undo_reveals_caption_that_was_superseded(photos, run_cli):
    (photos / "a.txt").write_text("Mine.")
    result = run_cli("caption", photos, "--write", "metadata", "--overwrite")
    run_cli("caption", photos, "--write", "metadata")
    assert read_training_captions(photos)["a.jpg"] == ["Draft of a."]
    run_suggested_command(run_cli, result)
    assert read_training_captions(photos)["a.jpg"] == ["Mine."]


def test_one_undo_covers_interrupted_and_resumed_overwrite(photos, run_cli, captioner):
    for name in "abc":
        (photos / f"{name}.txt").write_text(f"My {name}.")

    def raise_interrupt(image):
        if image.stem == "b":
            raise KeyboardInterrupt

    captioner.before_image = raise_interrupt
    assert "--undo" in run_cli("caption", photos, "--write", "txt", "--overwrite").stderr
    captioner.before_image = lambda image: None
    result = run_cli("caption", photos, "--write", "txt", "--overwrite")
    assert result.captioned_names == ["b.jpg", "c.jpg"]
    run_suggested_command(run_cli, result)
    assert [(photos / f"{name}.txt").read_text() for name in "abc"] == ["My a.", "My b.", "My c."]


def test_undo_keeps_later_edit_and_shows_replaced_text(photos, run_cli):
    (photos / "a.txt").write_text("First.")
    run_cli("caption", photos, "--write", "txt", "--overwrite")
    (photos / "a.txt").write_text("Second.")
    result = run_cli("edit", photos, "--undo", "--write")
    assert (result.exit_code, (photos / "a.txt").read_text()) == (1, "Second.")
    assert "'First.'" in result.stderr


def test_history_is_as_private_as_replaced_text(photos, run_cli):
    (photos / "a.txt").write_text("Private.")
    (photos / "a.txt").chmod(0o600)
    run_cli("caption", photos, "--write", "txt", "--overwrite")
    assert (photos / ".cutline-history.jsonl").stat().st_mode & 0o044 == 0


@pytest.mark.parametrize("extension", ["txt", "caption"])
def test_prefix_notice_names_command_that_adds_it(photos, run_cli, extension):
    (photos / f"a.{extension}").write_text("Mine.")
    arguments = ["caption", photos, "--write", "txt", "--extension", extension, "--prefix", "sks,"]
    result = run_cli(*arguments)
    assert "The prefix is missing from 1 existing" in result.stderr
    run_suggested_command(run_cli, result)
    assert [(photos / f"{name}.{extension}").read_text() for name in "ab"] == [
        "sks, Mine.\n",
        "sks, Draft of b.\n",
    ]
    assert "prefix" not in run_cli(*arguments).stderr


def test_edit_changes_every_file_only_with_write(photos, run_cli):
    (photos / "a.txt").write_text("A man and a woman")
    run_cli("caption", photos / "a.jpg", "--write", "metadata", "--write", "xmp")
    files = [photos / name for name in ("a.txt", "metadata.jsonl", "a.jpg.xmp")]
    before = [file.read_bytes() for file in files]
    arguments = ["edit", photos, "--replace", "man", "person", "--append", ", outdoors"]

    assert "- A man and a woman\n+ A person and a woman, outdoors\n" in run_cli(*arguments).stdout
    assert [file.read_bytes() for file in files] == before
    run_cli(*arguments, "--write")
    assert all("A person and a woman, outdoors" in file.read_text() for file in files)
    run_cli("edit", photos, "--undo", "--write")
    assert [file.read_bytes() for file in files] == before


def test_edited_draft_is_not_regenerated(photos, run_cli):
    run_cli("caption", photos, "--write", "txt")
    run_cli("edit", photos, "--replace", "b", "a bee", "--write")
    assert run_cli("caption", photos, "--write", "txt", "--regenerate").captioned_names == ["a.jpg", "c.jpg"]


def test_edit_reports_caption_that_it_cannot_change(photos, run_cli):
    (photos / "captions.csv").write_text("file,caption\na.jpg,Mine.\n")
    (photos / "b.txt").write_text("Mine")
    result = run_cli("edit", photos, "--replace", "Mine", "", "--write")
    assert (result.exit_code, (photos / "b.txt").read_text()) == (1, "Mine")
    assert "captions.csv, which Cutline does not write" in result.stderr
    assert "would leave its caption empty" in result.stderr


def test_edit_keeps_lines_and_columns(photos, create_images, run_cli):
    create_images("photos/d.jpg")
    content = (
        '{"file_name": "a.jpg", "caption1": "A man.", "caption2": "A guy."}\n'
        '{"file_name": "b.jpg", "sentences": [{"raw": "A man.", "id": 4}]}\n'
    )
    (photos / "metadata.jsonl").write_text(content)
    (photos / "c.txt").write_text("a  cat\n")
    (photos / "d.txt").write_text("a  cat\n\na man\n")
    assert "3 captions changed" in run_cli("edit", photos, "--replace", "man", "person", "--write").stderr
    assert (photos / "metadata.jsonl").read_text() == content.replace("man", "person")
    assert (photos / "c.txt").read_text() == "a  cat\n"
    assert (photos / "d.txt").read_text() == "a  cat\n\na person\n"
    run_cli("edit", photos, "--undo", "--write")
    assert (photos / "metadata.jsonl").read_text() == content
