"""The files of a training run, with a user's own files beside them, a full disk or an unusable cache."""

import errno

import pytest
from tensorboardX.record_writer import RecordWriter

import cutline
from cutline import CutlineError
from cutline.jobs.output_directory import acquire_output_directory
from cutline.jobs.run_config import resolve_run_config


@pytest.fixture
def unfinished_run(train, few_scenes, tmp_path, monkeypatch):
    def interrupt_run(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("cutline.jobs.train.finalize_output_directory", interrupt_run)
        train(tmp_path / "model", data=few_scenes, steps=2)
    return tmp_path / "model"


def test_rerun_keeps_user_files_and_removes_temporary_files(unfinished_run, train, few_scenes):
    user_files = [unfinished_run / name for name in ("README.md", "notes.txt", "logs/notes.txt")]
    for path in user_files:
        path.write_text("Mine.")
    for directory in (unfinished_run, unfinished_run / "logs"):
        (directory / ".cutline-0123456789ab.part").touch()
    event_directory = unfinished_run / "logs/.cutline-ba9876543210.part"
    event_directory.mkdir()
    (event_directory / "events.out.tfevents.1234567890.host").touch()
    for _ in range(2):
        train(unfinished_run, data=few_scenes, steps=2)
        assert [path.read_text() for path in user_files] == ["Mine."] * 3
    assert "trained with Cutline" in (unfinished_run / "model-card.md").read_text()
    assert not list(unfinished_run.rglob(".cutline-*"))


def test_full_disk_error_names_the_event_file(train, few_scenes, tmp_path, monkeypatch):
    def raise_disk_full(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(RecordWriter, "write", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left on device: .*events\.out\.tfevents"):
        train(tmp_path, data=few_scenes, steps=2)
    assert not list((tmp_path / "logs").iterdir())


def test_train_and_evaluate_work_with_an_unwritable_cache(train, few_scenes, encoder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Permissions would not stop root, but nothing can be created below a file.
    with acquire_output_directory(tmp_path / "model", resolve_run_config(None, encoder, None, {})):
        monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "file/cache"))
        with pytest.raises(CutlineError, match="another run is training"):
            train(tmp_path / "model", data=few_scenes, steps=2)
    model = train(tmp_path / "model", data=few_scenes, steps=2)
    # Captions in another language need no METEOR tables, which take long to build.
    references = {str(path): "红 狗" for path in few_scenes.glob("*.png")}
    assert cutline.evaluate(model, references)["perplexity"] > 1
