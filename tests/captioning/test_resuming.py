import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tiny_model import create_random_image

from cutline.data.caption_store.text_sidecar import TextSidecar
from cutline.models.pretrained.smolvlm import SmolVLM

IMAGE_COUNT = 100


@pytest.fixture
def many_photos(photos):
    for seed in range(IMAGE_COUNT - 3):
        create_random_image(seed).save(photos / f"{seed:03}.png")
    return photos


def kill_when_file_exists(file, arguments):
    process = subprocess.Popen([sys.executable, "-m", "cutline", *arguments], stdout=subprocess.DEVNULL)
    while not file.exists() and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.wait()


@pytest.mark.parametrize("output", ["out.jsonl", "out.json"])
def test_killed_run_leaves_valid_report_and_resumes(many_photos, caption, tiny_arguments, output):
    caption(many_photos, "--batch-size", 1, "-o", complete_report := Path(f"whole-{output}"))
    kill_when_file_exists(Path(output), [*tiny_arguments, many_photos, "--batch-size", "1", "-o", output])
    content = Path(output).read_text()
    row_count = len(
        json.loads(content) if output.endswith("json") else list(map(json.loads, content.splitlines()))
    )
    with Path(f".{output}.cutline").open("a") as journal:
        journal.write('\n{"image": "half a li')

    result = caption(many_photos, "--batch-size", 1, "-o", output)
    assert 0 < result.computed <= IMAGE_COUNT - row_count < IMAGE_COUNT
    assert Path(output).read_bytes() == complete_report.read_bytes()


def test_killed_overwrite_resumes(many_photos, caption, tiny_arguments):
    arguments = [many_photos, "--batch-size", "1", "--write", "txt", "--write", "metadata", "--overwrite"]
    kill_when_file_exists(many_photos / "005.txt", [*tiny_arguments, *arguments])
    assert 0 < caption(*arguments).computed <= IMAGE_COUNT - 5
    assert (
        len(list(many_photos.rglob("*.txt")))
        == len((many_photos / "metadata.jsonl").read_text().splitlines())
        == IMAGE_COUNT
    )
    assert caption(*arguments).computed == IMAGE_COUNT


def test_rerun_captions_only_changed_images(photos, caption):
    assert caption(photos, "-o", "out.csv").computed == 3
    assert caption(photos, "-o", "out.csv").computed == 0

    stamp = (photos / "b.png").stat()
    create_random_image(9).save(photos / "b.png")
    os.utime(photos / "b.png", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    (photos / "a.jpg").unlink()
    assert caption(photos, "-o", "out.csv").computed == 1
    assert Path("out.csv").read_text().count("photos/") == 3  # A deleted image keeps its row.

    assert caption(photos, "-o", "out.csv", "--beam", 2).computed == 2
    Path("out.csv").unlink()
    assert caption(photos, "-o", "out.csv", "--beam", 2).computed == 2


def test_rerun_retries_failed_image(photos, caption):
    (photos / "late.jpg").touch()
    assert caption(photos, "-o", "out.jsonl").exit_code == 1
    create_random_image(5).save(photos / "late.jpg")
    result = caption(photos, "-o", "out.jsonl")
    assert (result.exit_code, result.computed) == (0, 1)


@pytest.mark.parametrize("is_generated_first", [False, True])
def test_edited_report_is_kept(photos, caption, is_generated_first):
    if is_generated_first:
        caption(photos, "-o", "out.csv")
    with Path("out.csv").open("a") as file:
        file.write("my own note\n")
    refused = caption(photos, "-o", "out.csv")
    assert (refused.exit_code, "--overwrite" in refused.stderr) == (2, True)
    assert "my own note" in Path("out.csv").read_text()
    assert caption(photos, "-o", "out.csv", "--overwrite").exit_code == 0
    assert "my own note" not in Path("out.csv").read_text()


def test_overwrite_restarts_finished_run(photos, caption):
    caption(photos, "-o", "out.csv")
    assert caption(photos, "-o", "out.csv", "--overwrite").computed == 3


def test_image_replaced_during_run_is_captioned_again(photos, caption, monkeypatch):
    generate = SmolVLM.generate

    def replace_image_and_generate(*arguments, **keywords):
        create_random_image(9).save(photos / "b.png")
        return generate(*arguments, **keywords)

    monkeypatch.setattr(SmolVLM, "generate", replace_image_and_generate)
    caption(photos, "-o", "out.csv")
    assert caption(photos, "-o", "out.csv").computed == 1


def test_interrupt_saves_finished_captions(photos, caption, monkeypatch):
    def raise_interrupt(self, texts, provenance):
        if self.image.name == "c.jpg":
            raise KeyboardInterrupt

    monkeypatch.setattr(TextSidecar, "write", raise_interrupt)
    assert caption(photos, "--write", "txt", "--write", "metadata").exit_code == 130
    assert len((photos / "metadata.jsonl").read_text().splitlines()) == 2
