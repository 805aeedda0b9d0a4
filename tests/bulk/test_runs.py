"""Complete jobs without Ray: the units are processed serially, in this process."""

import contextlib
import os
import secrets
import sys
import zipfile
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pyarrow.parquet as pq
import pytest
from bulk.fake_model import FakeModelSpec, SerialPool, create_tar, read_output_captions, read_rows, save_files
from click.testing import CliRunner
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

from cutline.apps.batch_inference import reader
from cutline.apps.batch_inference.cluster import WorkerPool, connect_to_cluster
from cutline.cli import main
from cutline.data.file_listing import find_images
from cutline.decoding.options import Options
from cutline.errors import CutlineError

SHARD_FILES = {"0.jpg": b"a", "0.json": b"{}", "._0.jpg": b"junk", "1.PNG": b"b" * 600, "2.jpg": b"c"}


def test_overlapping_inputs_list_each_image_once(run_bulk):
    save_files(Path("in"), "ab")
    save_files(Path("in/trip [1]"), "cd")
    save_files(Path("elsewhere"), "e")
    for ignored_name in (".hidden", "@eaDir"):
        save_files(Path("in", ignored_name), "x")
    for name, target in {"loop": ".", "up": "..", "more": "../elsewhere", "z.jpg": "gone"}.items():
        Path("in", name).symlink_to(target)
    os.mkfifo("in/pipe.jpg")
    Path("in/film.mov").touch()
    job = run_bulk("in/trip [1]", "in/0*.jpg", "./in/", "in", "elsewhere/00.jpg")
    assert sorted(filter(None, read_output_captions())) == list("abcde")
    assert job.format_summary() == "5 captioned, 1 failed; 1 unsupported skipped (1 .mov)."
    assert job.error_messages == [f"{Path('in/z.jpg').absolute()}: no such file"]


@pytest.mark.parametrize("input_pattern", ["in", "in/*", "in/**/*.jpg"])
def test_system_files_fifos_and_broken_links_do_not_affect_other_images(run_bulk, input_pattern):
    save_files(Path("in"), "a")
    for ignored_name in (".hidden", "@eaDir"):
        save_files(Path("in", ignored_name), "x")
    Path("in/self.jpg").symlink_to("self.jpg")
    Path("in/z.jpg").symlink_to("gone")
    os.mkfifo("in/pipe.jpg")
    assert run_bulk(input_pattern).format_summary() == "1 captioned, 2 failed."
    assert [row.get("error") for row in read_rows(Path("out"))] == [None, "a link that loops", "no such file"]


def test_listing_order_is_stable(run_bulk, fake_spec):
    """Part names depend on this order, which differs from that of `find_images`."""
    for name in ("in/b.jpg", "in/c/d.jpg", "in/e.jpg", "other/f.jpg"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(Path(name).stem)
    Path("in/a").symlink_to("../other")
    run_bulk("in")
    assert fake_spec.pop_captioned_texts() == list("bdef")
    assert [image.stem for image in find_images(["in"]).images] == list("bedf")


def test_pattern_matches_literal_hidden_directory(run_bulk):
    save_files(Path("in/.cache"), "a")
    assert run_bulk("*/.cache/*.jpg").format_summary() == "1 captioned."


def test_commands_expose_all_generation_options():
    names = {field.name for field in fields(Options)} - {"per_image_options", "literal_prompt"} | {"detail"}
    for command in ("caption", "bulk"):
        assert {option.name for option in main.commands[command].params} >= names


def test_parquet_parts_with_and_without_errors_form_one_table(run_bulk):
    save_files(Path("in"), ["bad", "bad", "a"])
    Path(os.fsdecode(b"in/caf\xe9.jpg")).write_text("b")
    run_bulk("in", format_name="parquet")
    rows = {
        Path(row["file"]).name: row["caption"] or row["error"] for row in pq.read_table("out").to_pylist()
    }
    assert rows == {"00.jpg": "not an image", "01.jpg": "not an image", "02.jpg": "a", r"caf\udce9.jpg": "b"}
    assert run_bulk("in", format_name="parquet").format_summary() == "2 done by an earlier run, 2 failed."


def test_inputs_and_output_support_fsspec_filesystems(run_bulk, fake_spec):
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.writestr("photos/d.jpg", "d")
        archive.writestr("photos/0.tar.gz", create_tar(SHARD_FILES, "w:gz"))
    filesystem, output_path = fsspec.url_to_fs(f"memory://{secrets.token_hex()}")
    for summary in ("4 captioned.", "4 done by an earlier run."):
        assert run_bulk("zip://photos::in.zip", out=f"memory://{output_path}").format_summary() == summary
    assert sorted(fake_spec.pop_captioned_texts()) == ["a", "b" * 600, "c", "d"]
    filesystem.get(output_path, "out", recursive=True)
    assert [(row.get("shard"), row["file"]) for row in read_rows(Path("out"))][:2] == [
        (None, f"zip://photos/d.jpg::{Path.cwd()}/in.zip"),
        (f"zip://photos/0.tar.gz::{Path.cwd()}/in.zip", "0.jpg"),
    ]
    assert len(filesystem.ls(output_path)) == 2 + 1  # The parts and the record file.


@pytest.mark.parametrize(
    ("length", "captioned_count", "failed_names"),
    [(0, 0, []), (1024, 1, []), (1100, 1, []), (3700, 1, ["1.PNG"]), (5632, 3, [])],
)
def test_truncated_shard_keeps_complete_images_and_reports_error(
    run_bulk, length, captioned_count, failed_names
):
    Path("0.tar").write_bytes(create_tar(SHARD_FILES)[:length])
    job = run_bulk("0.tar")
    errors = {Path(row["file"]).name: row["error"] for row in read_rows(Path("out")) if "error" in row}
    assert list(errors) == ["0.tar", *failed_names] and "incomplete tar archive" in errors["0.tar"]
    assert (job.counts["captioned"], job.counts["failed"]) == (captioned_count, len(errors))


def test_oversized_file_is_not_read(run_bulk, fake_spec, monkeypatch):
    monkeypatch.setattr(reader, "MAX_IMAGE_BYTES", 3)
    save_files(Path("in"), ["long", "a"])
    assert "larger than the limit" in run_bulk("in").error_messages[
        0
    ] and fake_spec.pop_captioned_texts() == ["a"]


def test_storage_error_is_retried_by_next_run(run_bulk, monkeypatch):
    def read_or_raise(self, size=-1):
        if self.path.endswith(("02.jpg", ".tar")):
            raise ConnectionResetError("connection reset")
        return self.f.read(size)

    save_files(Path("in"), "def")
    Path("in/0.tar").write_bytes(create_tar(SHARD_FILES))
    with monkeypatch.context() as patch:
        patch.setattr(LocalFileOpener, "read", read_or_raise)
        patch.setattr(LocalFileSystem, "cat_file", fsspec.AbstractFileSystem.cat_file)
        job = run_bulk("in")
    assert read_output_captions() == ["d", "e"] and "2 of 3 parts are missing" in job.format_summary()
    assert [message.rpartition(": ")[2] for message in job.error_messages] == ["connection reset"] * 2
    assert run_bulk("in").format_summary() == "4 captioned, 2 done by an earlier run."


def test_worker_without_input_directory_writes_no_error_rows(run_bulk):
    class UnmountingPool(SerialPool):
        def map_unordered(self, function, items):
            Path("in").rename("unmounted")
            return map(function, items)

    save_files(Path("in"), "a")
    assert (
        len(run_bulk("in", pool_class=UnmountingPool).unfinished_units) == 1 and read_output_captions() == []
    )


def test_unit_fails_after_max_attempts(run_bulk, monkeypatch):
    class RetryingPool(SerialPool):
        def map_unordered(self, function, items):
            for item in items:
                for _ in range(20):
                    with contextlib.suppress(SystemExit):
                        yield function(item)
                        break

    caption_image = FakeModelSpec._caption_image

    def caption_or_exit(self, image):
        if image == b"poison":
            sys.exit()
        return caption_image(self, image)

    save_files(Path("in"), ["a", "poison", "c"])
    with monkeypatch.context() as patch:
        patch.setattr(FakeModelSpec, "_caption_image", caption_or_exit)
        assert "4 workers died while processing it" in run_bulk("in", pool_class=RetryingPool).error_messages[
            0
        ] and read_output_captions() == ["c"]
    assert not run_bulk("in").unfinished_units and read_output_captions() == ["a", "poison", "c"]


def test_worker_model_mismatch_stops_job(run_bulk, fake_spec):
    class ChangingModelSpec:
        def load_model(self, device):
            return replace(fake_spec, model=secrets.token_hex()).load_model(device)

    save_files(Path("in"), "a")
    with pytest.raises(CutlineError, match="differs from the driver's"):
        run_bulk("in", model_spec=ChangingModelSpec())
    assert read_output_captions() == []


@pytest.mark.parametrize(("change", "recaptioned"), [("edited", "z"), ("model", "abcd")])
def test_change_is_refused_and_overwrite_recaptions_only_affected_files(
    run_bulk, fake_spec, change, recaptioned
):
    save_files(Path("in"), "abcd")
    Path("out").mkdir()
    unrelated_files = [Path("out", name) for name in ("notes.txt", "part-00000.parquet", "_SUCCESS")]
    for file in unrelated_files:
        file.write_text("mine")
    run_bulk("in")
    assert fake_spec.pop_captioned_texts() == list("abcd")
    if change == "edited":
        Path("in/03.jpg").write_text("z")
        os.utime("in/03.jpg", (0, 0))
    model_spec = replace(fake_spec, model="other") if change == "model" else fake_spec
    with pytest.raises(CutlineError, match=f"differs in its {'model' if change == 'model' else 'inputs'}\\."):
        run_bulk("in", model_spec=model_spec)
    assert read_output_captions() == list("abcd")
    run_bulk("in", model_spec=model_spec, overwrite=True)
    assert fake_spec.pop_captioned_texts() == list(recaptioned)
    assert read_output_captions() == [file.read_text() for file in sorted(Path("in").iterdir())]
    assert [file.read_text() for file in unrelated_files] == ["mine"] * 3


@pytest.mark.parametrize("name", ["_cutline", f"part-{'0' * 16}-{'0' * 16}.jsonl"])
def test_unrelated_file_with_reserved_name_is_not_modified(run_bulk, name):
    save_files(Path("in"), "a")
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    with pytest.raises(CutlineError, match="not written by Cutline, so no file was changed"):
        run_bulk("in", overwrite=True)
    assert [file.read_text() for file in Path("out").iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, WorkerPool(3, 2, "auto")),
        ({"device": "cpu", "threads_per_worker": 3}, WorkerPool(3, 3, "cpu")),
        ({"device": "cpu"}, WorkerPool(6, 2, "cpu")),
        ({"worker_count": 50, "can_autoscale": True}, WorkerPool(50, 2, "auto")),
        ({"worker_count": 4}, "capacity for 3 workers with 2 CPU and 1 GPU each"),
        ({"device": "cpu", "threads_per_worker": 9}, "capacity for 0 workers"),
    ],
)
def test_worker_pool_fits_resources_of_each_node(monkeypatch, arguments, expected):
    machines = [({}, True), ({"CPU": 8, "GPU": 1}, True), ({"CPU": 5, "GPU": 4}, True), ({"CPU": 64}, False)]
    nodes = [{"Resources": resources, "Alive": alive} for resources, alive in machines]
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(nodes=lambda: nodes))
    if isinstance(expected, WorkerPool):
        assert WorkerPool.from_cluster_resources(**arguments) == expected
    else:
        with pytest.raises(CutlineError, match=expected):
            WorkerPool.from_cluster_resources(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing --out out", "nothing: no such file or directory"),
        (". --out out", "no images or tar shards"),
        ("'' --out out", "an empty path"),
        ("nostore://a --out out", "Protocol not known"),
        (". --out out --keywords xmp", "reads no sidecars"),
    ],
)
def test_invalid_usage_is_reported_before_cluster_starts(fake_spec, arguments, message):
    result = CliRunner().invoke(main, f"bulk {arguments}", catch_exceptions=False)
    assert result.exit_code == 2 and message in result.stderr


def test_missing_ray_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = CliRunner().invoke(main, "bulk in --out out", catch_exceptions=False)
    assert result.exit_code == 2 and "cutline[cluster]" in result.stderr


def test_ray_version_without_loopback_patch_is_not_started(monkeypatch):
    future_ray = SimpleNamespace(__version__="2.99", is_initialized=lambda: False, shutdown=lambda: None)
    monkeypatch.setitem(sys.modules, "ray", future_ray)
    monkeypatch.setitem(sys.modules, "ray._private", None)
    with pytest.raises(CutlineError, match=r"Ray 2\.99 cannot be restricted"), connect_to_cluster():
        pass
