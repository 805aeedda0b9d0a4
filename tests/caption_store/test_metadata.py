"""`--write metadata`, as Hugging Face's `datasets` reads it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from fake_captioner import read_training_captions


@pytest.fixture
def load_splits(tmp_path, monkeypatch):
    """Returns a function that gives the caption column of each split, through the real library."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def load(directory, column):
        loaded = datasets.load_dataset("imagefolder", data_dir=directory, cache_dir=tmp_path / "datasets")
        assert all(split.column_names == ["image", column] for split in loaded.values())
        return {name: split[column][:] for name, split in loaded.items()}

    return load


@pytest.mark.parametrize("test_directory", ["test", "my_test-2/nested"])
def test_splits_load_with_captions(create_images, run_cli, load_splits, test_directory):
    create_images("data/train/a.jpg", "data/train/dogs/b.jpg", f"data/{test_directory}/a.jpg")
    assert "Hugging Face" not in run_cli("caption", "data", "--write", "metadata").stderr
    assert load_splits("data", "text") == {"train": ["Draft of a.", "Draft of b."], "test": ["Draft of a."]}


def test_root_file_is_extended_and_copied_into_splits(create_images, run_cli, load_splits, read_rows):
    create_images("data/train/a.jpg", "data/test/b.jpg")
    Path("data/metadata.jsonl").write_text('{"file_name": "train/a.jpg", "caption": "Mine."}\n')
    run_cli("caption", "data", "--write", "metadata")
    assert load_splits("data", "caption") == {"train": ["Mine."], "test": ["Draft of b."]}
    assert read_rows("data/metadata.jsonl")[1] == {"file_name": "test/b.jpg", "caption": "Draft of b."}
    assert read_training_captions("data") == {"a.jpg": ["Mine."], "b.jpg": ["Draft of b."]}


def test_list_column_stays_one_column_of_lists(create_images, run_cli, load_splits):
    create_images("data/train/a.jpg", "data/train/b.jpg", "data/test/c.jpg")
    Path("data/train/metadata.jsonl").write_text('{"file_name": "a.jpg", "caption": ["One.", "Two."]}\n')
    run_cli("caption", "data", "--write", "metadata", "--write", "txt")
    expected = {"train": [["One.", "Two."], ["Draft of b."]], "test": [["Draft of c."]]}
    assert load_splits("data", "caption") == expected
    assert Path("data/train/a.txt").read_text() == "One.\nTwo.\n"


@pytest.mark.parametrize("name", ["a train.jpg", "train/a.jpg"])
def test_name_that_datasets_takes_for_split_is_reported(create_images, run_cli, name):
    create_images(f"data/{name}", "data/restraint.jpg")
    stderr = run_cli("caption", "data", "--write", "metadata").stderr
    assert "Hugging Face datasets takes" in stderr
    assert ("'data/a train.jpg'" if " " in name else "'data/restraint.jpg'") in stderr


def test_row_edited_before_save_is_kept(photos, run_cli, captioner, read_rows, monkeypatch):
    monkeypatch.setattr("cutline.apps.caption_job.job._MAX_SAVING_FRACTION", 1e-9)
    mine = {"file_name": "b.jpg", "text": "Mine."}

    def add_row(image):
        if image.stem == "c":
            with (photos / "metadata.jsonl").open("a") as file:
                file.write(json.dumps(mine))

    captioner.before_image = add_row
    run_cli("caption", photos, "--write", "metadata")
    assert [row["text"] for row in read_rows(photos / "metadata.jsonl")] == [
        "Draft of a.",
        "Mine.",
        "Draft of c.",
    ]


def test_concurrent_runs_keep_every_row(create_images, read_rows):
    create_images(*(f"data/{directory}/{index}.jpg" for directory in "ab" for index in range(15)))
    old_rows = [{"file_name": f"{'ab'[index % 2]}/old{index}.jpg", "text": "Mine."} for index in range(2000)]
    Path("data/metadata.jsonl").write_text("\n".join(map(json.dumps, old_rows)))
    script = """
import sys
from fake_captioner import FakeCaptioner
from cutline.apps.caption_job import job
from cutline.data.file_listing import find_images

job._MAX_SAVING_FRACTION = 1
captioner = FakeCaptioner()
with job.CaptionJob(find_images(sys.argv[1:]), "text", target_formats=["metadata"]) as caption_job:
    print(flush=True)
    sys.stdin.read()
    list(caption_job.generate_captions(captioner, captioner.resolve_options()))
"""
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script, Path("data", directory).absolute()],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for directory in "ab"
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    for process in processes:
        with process:
            assert process.wait() == 0
    rows = read_rows("data/metadata.jsonl")
    assert (rows[:2000], len(rows)) == (old_rows, 2030)


@pytest.mark.parametrize("policy", [[], ["--overwrite"]])
@pytest.mark.parametrize("labels", [[0, 0, 0], [None, 1, 2], ["cat", "dog", "sea lion"]])
def test_label_column_is_not_a_caption_column(photos, run_cli, read_rows, labels, policy):
    rows = [{"file_name": f"{stem}.jpg", "target": label} for stem, label in zip("abc", labels, strict=True)]
    (photos / "metadata.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert run_cli("caption", photos, "--write", "metadata", *policy).exit_code == 0
    expected = [row | {"text": f"Draft of {row['file_name'][0]}."} for row in rows]
    assert read_rows(photos / "metadata.jsonl") == expected
