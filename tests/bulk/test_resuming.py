"""Reruns after the inputs change, and on output in format 1."""

import json
import os
import random
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest
from bulk.fake_model import SerialPool, create_tar, read_output_captions, read_rows, save_files
from fsspec.implementations.local import LocalFileSystem

from cutline.apps.batch_inference import output_store
from cutline.data.caption import Caption
from cutline.errors import CutlineError

FORMAT_1_INPUTS = ("memory://format-1", "zip://::memory://format-1.zip")


def read_output():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


@pytest.mark.parametrize("format_name", ["jsonl", "parquet"])
def test_added_file_is_the_only_one_captioned(run_bulk, fake_spec, format_name):
    save_files(Path("in"), "abcde")
    Path(os.fsdecode(b"in/caf\xe9.jpg")).write_text("f")
    run_bulk("in", format_name=format_name)
    previous_parts = {name: content for name, content in read_output().items() if name != "_cutline"}
    fake_spec.pop_captioned_texts()
    Path("in/0.jpg").write_text("first")
    assert (
        run_bulk("in", format_name=format_name).format_summary() == "1 captioned, 6 done by an earlier run."
    )
    assert fake_spec.pop_captioned_texts() == ["first"]
    assert previous_parts.items() < read_output().items()


def test_removed_file_keeps_its_row_until_overwrite(run_bulk, fake_spec):
    save_files(Path("in"), "abcde")
    run_bulk("in")
    fake_spec.pop_captioned_texts()
    Path("in/00.jpg").rename("00.jpg")
    assert run_bulk("in").format_summary().startswith("4 done by an earlier run. Kept the rows of 1 files")
    assert read_output_captions() == list("abcde")
    Path("00.jpg").rename("in/00.jpg")
    assert run_bulk("in").format_summary() == "5 done by an earlier run."
    Path("in/00.jpg").unlink()
    assert run_bulk("in", overwrite=True).format_summary() == "4 done by an earlier run."
    assert read_output_captions() == list("bcde")
    assert fake_spec.pop_captioned_texts() == []


def test_unrelated_inputs_are_refused(run_bulk):
    run_bulk(str(save_files(Path("in"), "ab")))
    expected = read_output()
    Path("in").rename("moved")
    with pytest.raises(CutlineError, match="differs in its inputs"):
        run_bulk("moved")
    assert read_output() == expected


@pytest.mark.parametrize("error_type", [FileNotFoundError, PermissionError])
def test_rerun_retries_only_the_unreadable_file(run_bulk, fake_spec, monkeypatch, error_type):
    cat_file = LocalFileSystem.cat_file

    def read_or_raise(self, path, *arguments, **kwargs):
        if path.endswith("01.jpg"):
            raise error_type(path)
        return cat_file(self, path, *arguments, **kwargs)

    save_files(Path("in"), ["a", "b", "bad"])
    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "cat_file", read_or_raise)
        assert run_bulk("in").format_summary() == "1 captioned, 2 failed."
    fake_spec.pop_captioned_texts()
    assert run_bulk("in").format_summary() == "1 captioned, 1 done by an earlier run, 1 failed."
    assert fake_spec.pop_captioned_texts() == ["b"]
    assert read_output_captions() == ["a", "b", None]


def test_rewritten_parquet_part_keeps_all_columns(run_bulk, fake_spec, monkeypatch):
    caption = Caption(
        "a", -1.0, -0.5, alternatives=(Caption("b", -2.0, -1.0),), box=(1, 2, 3, 4), size=(5, 6)
    )
    monkeypatch.setattr(type(fake_spec), "_caption_image", lambda self, image: caption)
    save_files(Path("in"), "a")
    Path("in/01.jpg").symlink_to("../target")
    run_bulk("in", format_name="parquet")
    expected = pq.read_table("out").to_pylist()[0]
    Path("target").write_text("b")
    assert run_bulk("in", format_name="parquet").format_summary() == "1 captioned, 1 done by an earlier run."
    assert pq.read_table("out").to_pylist() == [expected, expected | {"file": f"{Path.cwd()}/in/01.jpg"}]


def test_rerun_retries_repaired_inputs(run_bulk, fake_spec):
    shard = create_tar({"0.jpg": b"c", "1.jpg": b"d"})
    save_files(Path("in"), ["a", "bad"])
    Path("in/0.tar").write_bytes(shard[:1024])
    assert run_bulk("in").format_summary() == "2 captioned, 2 failed."
    Path("in/01.jpg").write_text("b")
    Path("in/0.tar").write_bytes(shard)
    assert run_bulk("in").format_summary() == "3 captioned, 1 done by an earlier run."
    assert read_output_captions() == list("abcd")


def test_part_size_applies_to_files_without_a_part(run_bulk, fake_spec):
    class StoppingPool(SerialPool):
        def map_unordered(self, function, items):
            return map(function, items[:1])

    run_bulk(str(save_files(Path("in"), "abcdef")), pool_class=StoppingPool)
    run_bulk("in", part_size=4)
    assert fake_spec.pop_captioned_texts() == list("abcdef")
    assert sorted(len(path.read_text().splitlines()) for path in Path("out").glob("part-*")) == [2, 4]


def test_part_of_an_orphaned_worker_is_never_counted_twice(run_bulk):
    run_bulk(str(save_files(Path("in"), "abc")))
    run_bulk("in", out="orphan", part_size=3)
    shutil.copy(next(Path("orphan").glob("part-*")), "out")
    with pytest.raises(CutlineError, match="repeat images"):
        run_bulk("in")
    assert run_bulk("in", overwrite=True).format_summary() == "3 done by an earlier run."
    assert read_output_captions() == list("abc")


@pytest.mark.parametrize("seed", range(5))
def test_random_changes_and_kills_leave_one_current_row_per_file(run_bulk, fake_spec, monkeypatch, seed):
    rng = random.Random(seed)
    write_file_atomically = output_store.write_file_atomically

    def write_or_interrupt(*arguments):
        if rng.random() < 0.3:
            raise KeyboardInterrupt
        write_file_atomically(*arguments)

    save_files(Path("in"), ["constant"])
    for step in range(1, 30):
        for path in (Path(f"in/{index:02}.jpg") for index in rng.sample(range(1, 12), 2)):
            if rng.random() < 0.3:
                path.unlink(missing_ok=True)
            else:
                path.write_text(f"{path.stem} at step {step}")
                os.utime(path, (step, step))
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt, CutlineError):
            patch.setattr(output_store, "write_file_atomically", write_or_interrupt)
            run_bulk("in", part_size=rng.randint(1, 4), overwrite=rng.random() < 0.5)
        if step % 4 == 0:
            stored_captions = set(read_output_captions())
            fake_spec.pop_captioned_texts()
            run_bulk("in", overwrite=True)
            expected = [path.read_text() for path in sorted(Path("in").iterdir())]
            assert read_output_captions() == expected
            assert sorted(fake_spec.pop_captioned_texts()) == sorted(set(expected) - stored_captions)


@pytest.fixture
def format_1_filesystem(fake_spec):
    """Recreate the inputs of the stored output format-1/ (part size 2), and copy that output to out/."""
    filesystem = fsspec.filesystem("memory")
    for index, text in enumerate("abcde"):
        filesystem.pipe_file(f"/format-1/{index:02}.jpg", text.encode())
    filesystem.pipe_file("/format-1/0.tar", create_tar({"0.jpg": b"f"}))
    with filesystem.open("/format-1.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("0001.jpg", "g")
    shutil.copytree(Path(__file__).with_name("format-1"), "out", copy_function=shutil.copyfile)
    for path in Path("out").iterdir():  # File timestamps can lag behind the clock that the filesystem uses.
        os.utime(path, (path.stat().st_mtime + 1,) * 2)
    yield filesystem
    filesystem.rm(["/format-1", "/format-1.zip"], recursive=True)


@pytest.mark.parametrize("change", ["none", "unfinished", "added", "removed", "part size", "subset first"])
def test_format_1_output_resumes(run_bulk, fake_spec, format_1_filesystem, change):
    expected_captioned = []
    if change == "unfinished":
        next(path for path in Path("out").glob("part-*") if "02.jpg" in path.read_text()).unlink()
        expected_captioned = ["c", "d"]
    elif change == "added":
        format_1_filesystem.pipe_file("/format-1/0.jpg", b"h")
        expected_captioned = ["h"]
    elif change == "removed":
        format_1_filesystem.rm_file("/format-1/00.jpg")
    elif change == "subset first":
        run_bulk("memory://format-1/0.tar")
    for _ in range(2):
        run_bulk(*FORMAT_1_INPUTS, part_size=3 if change == "part size" else 2)
    assert fake_spec.pop_captioned_texts() == expected_captioned
    assert sorted(read_output_captions()) == sorted({*"abcdefg", *expected_captioned})
    assert "zip://0001.jpg::memory:///format-1.zip" in [row["file"] for row in read_rows(Path("out"))]
    assert json.loads(Path("out/_cutline").read_text())["written by"] == "cutline bulk 2"


def test_format_1_output_with_an_edited_input_is_refused(run_bulk, format_1_filesystem):
    format_1_filesystem.pipe_file("/format-1/01.jpg", b"edited")
    expected = read_output()
    with pytest.raises(CutlineError, match="edited files"):
        run_bulk(*FORMAT_1_INPUTS)
    assert read_output() == expected
    run_bulk(*FORMAT_1_INPUTS, overwrite=True)
    assert sorted(read_output_captions()) == sorted([*"acdefg", "edited"])
