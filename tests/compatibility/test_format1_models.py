"""Models and training runs that version 0.1.0 stored in format 1 keep working."""

import logging
from pathlib import Path

import pytest
from format1_fixtures import (
    INTERRUPTED_RUNS,
    MODELS,
    assert_captions_match,
    continue_training,
    find_unmatched_tensors,
    train_model,
)

from cutline import CutlineError

WEIGHTS = "model.safetensors"
NON_CONTINUABLE = ("ngram", "phrase", "retrieval", "template", "visual-concepts", "voice")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_manifest_covers_all_format1_methods():
    assert len({model["arguments"]["method"] for model in MODELS.values()}) == 31


@pytest.mark.parametrize("name", MODELS)
def test_load_reproduces_captions(name):
    assert_captions_match(Path("models", name), MODELS[name]["captions"])


@pytest.mark.parametrize("name", MODELS)
def test_train_recognizes_finished_run(name, copy_directory):
    model_directory = copy_directory(f"models/{name}")
    expected = read_files(model_directory)
    train_model(model_directory, MODELS[name]["arguments"])
    assert read_files(model_directory) == expected


@pytest.mark.parametrize("name", [name for name in MODELS if name not in NON_CONTINUABLE])
def test_train_from_model_loads_every_tensor(name, tmp_path):
    continue_training(name, f"models/{name}", tmp_path)
    assert find_unmatched_tensors(Path("models", name, WEIGHTS), tmp_path / WEIGHTS, 1e-4) == []
    assert_captions_match(tmp_path, MODELS[name]["captions"])


@pytest.mark.parametrize("name", NON_CONTINUABLE)
def test_train_from_non_continuable_model_is_refused(name, tmp_path):
    with pytest.raises(CutlineError, match=f"is a {name} model"):
        continue_training(name, f"models/{name}", tmp_path)


@pytest.mark.parametrize("name", INTERRUPTED_RUNS)
def test_resume_reproduces_result(name, copy_directory, caplog):
    run, model_directory = INTERRUPTED_RUNS[name], copy_directory(f"interrupted/{name}")
    with caplog.at_level(logging.INFO, "cutline"):
        train_model(model_directory, run["arguments"])
    assert f"Resuming from step {run['step']}." in caplog.text  # A restart would reach the same result.
    expected_file = Path("resumed", f"{name}.safetensors")
    assert find_unmatched_tensors(expected_file, model_directory / WEIGHTS, 1e-3) == []
    assert_captions_match(model_directory, run["captions"])
