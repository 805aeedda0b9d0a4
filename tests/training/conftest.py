import os
from dataclasses import replace
from functools import cache

import pytest
from click.testing import CliRunner
from filelock import FileLock
from in_process_export import patch_exporter
from isolation import isolated_environment  # noqa: F401
from synthetic_data import (
    STYLE_ADAPTER_SUFFIXES,
    STYLE_SUFFIXES,
    create_scene,
    save_regions,
    save_scenes,
    save_style_corpus,
    save_tiny_encoder,
    save_unpaired_text,
)
from tiny_model import save_tiny_model

import cutline
from cutline.cli import main
from cutline.runtime import device

CPU_FP32 = {"device": "cpu", "precision": "fp32"}
SMALL_SETTINGS = {"width": 32, "dropout": 0.1, "batch_size": 16, "learning_rate": 0.02}
ATTENTION_SETTINGS = {**SMALL_SETTINGS, "attention_width": 16, "steps": 120}
CONCEPT_DETECTOR_SETTINGS = {**SMALL_SETTINGS, "steps": 90}
METHOD_SETTINGS = {
    "transformer": {**SMALL_SETTINGS, "layers": 1, "heads": 2, "steps": 100},
    "scst": {"batch_size": 8, "steps": 10},
    "adapter": {"steps": 250, "batch_size": 8, "learning_rate": 0.01, "closeness": 0},
    "show-tell": {**SMALL_SETTINGS, "learning_rate": 0.01, "steps": 250},
    "soft-attention": {**ATTENTION_SETTINGS, "steps": 140, "coverage": 0.01},
    "hard-attention": {**ATTENTION_SETTINGS, "steps": 150},
    "up-down": {**ATTENTION_SETTINGS, "steps": 130},
    "adaptive-attention": ATTENTION_SETTINGS,
    "sca-cnn": ATTENTION_SETTINGS,
    "semantic-attention": {**CONCEPT_DETECTOR_SETTINGS, "attributes": 3},
    "scn": {**CONCEPT_DETECTOR_SETTINGS, "factors": 16},
    "glstm": {**SMALL_SETTINGS, "components": 4, "steps": 90},
    "attributes": {**CONCEPT_DETECTOR_SETTINGS, "steps": 120},
    "alignment": {**SMALL_SETTINGS, "joint_width": 16, "learning_rate": 0.01, "steps": 200},
    "m-rnn": {**SMALL_SETTINGS, "steps": 90},
    "minds-eye": {**SMALL_SETTINGS, "ngrams": 100, "rebuilding": 1, "word_dropout": 0, "steps": 100},
    "visual-concepts": {"width": 32, "ngrams": 100, "candidates": 8, "batch_size": 16, "steps": 100},
    "retrieval": {"neighbours": 5},
    "phrase": {"width": 16, "phrases": 20, "batch_size": 16, "learning_rate": 0.02, "steps": 100},
    "template": {"batch_size": 16, "steps": 100},
    "cdb-lstm": {**CONCEPT_DETECTOR_SETTINGS, "steps": 140, "validation_images": 4},
    "stylenet": {**SMALL_SETTINGS, "factors": 16, "steps": 360, "word_dropout": 0, "validation_images": 4},
    "semstyle": {**SMALL_SETTINGS, "width": 24, "steps": 90, "validation_images": 4},
    "style-factual": {**SMALL_SETTINGS, "steps": 120, "validation_images": 4},
    "voice": {"steps": 100, "rank": 16, "batch_size": 8, "learning_rate": 0.01},
    "dense": {
        **SMALL_SETTINGS,
        "learning_rate": 0.01,
        "steps": 150,
        "batch_size": 8,
        "feature_dropout": 0,
        "validation_images": 4,
    },
    "paragraph": {**SMALL_SETTINGS, "steps": 120, "validation_images": 4},
    "actor-critic": {**SMALL_SETTINGS, "steps": 120, "validation_images": 4},
    "show-adapt-tell": {"steps": 120, "batch_size": 8, "learning_rate": 0.01, "rollouts": 1},
    "poem": {**SMALL_SETTINGS, "steps": 70, "batch_size": 8, "samples": 2, "validation_images": 4},
    "ngram": {},
}


@pytest.fixture(scope="package")
def encoder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="package")
def pretrained(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("pretrained"))


@pytest.fixture(scope="package")
def scenes(tmp_path_factory):
    return save_scenes(tmp_path_factory.mktemp("scenes"), range(200))


@pytest.fixture(scope="package")
def few_scenes(tmp_path_factory):
    return save_scenes(tmp_path_factory.mktemp("few"), range(20))


@pytest.fixture(scope="package")
def held_out_examples():
    return [create_scene(seed) for seed in range(1000, 1040)]


@pytest.fixture(scope="package")
def train(scenes, encoder, pretrained, tmp_path_factory):
    """Return a function that trains a small model. `train.once(method)` returns one that all tests share."""

    def train_model(out, method="show-tell", data=scenes, **overrides):
        inputs = {"encoder": encoder}
        if overrides.get("start"):
            inputs = {}  # The initial model has its own encoder.
        elif method == "scst":
            inputs = {"start": train_once("show-tell")}
        elif method in ("adapter", "voice"):
            inputs = {"start": pretrained}

        if method in ("stylenet", "semstyle", "style-factual", "voice") and "style" not in overrides:
            directory = tmp_path_factory.mktemp("styles")
            suffixes = STYLE_ADAPTER_SUFFIXES if method == "voice" else STYLE_SUFFIXES
            inputs["style"] = {
                name: save_style_corpus(directory, name, suffix, data, paired=method == "style-factual")
                for name, suffix in suffixes.items()
            }
        if method == "show-adapt-tell":
            inputs = {
                "start": train_once("show-tell"),
                "matcher": train_once("visual-concepts"),
                "text": save_unpaired_text(data),
            }
        if method == "dense":
            inputs["images"] = data
            data = save_regions(data)
        if method == "voice":
            data = None
        return cutline.train(
            data, out, method=method, **{**CPU_FP32, **inputs, **METHOD_SETTINGS[method], **overrides}
        )

    @cache
    def train_once(method):
        base_directory = tmp_path_factory.getbasetemp()
        if "PYTEST_XDIST_WORKER" in os.environ:  # The parent directory is common to all workers.
            base_directory = base_directory.parent
        model_directory = base_directory / f"{method}-model"
        with FileLock(f"{model_directory}.lock"):
            if not (model_directory / "README.md").exists():
                train_model(model_directory, method)
        return model_directory

    train_model.once = train_once
    return train_model


@pytest.fixture(scope="package")
def load():
    return lambda *model_directories: cutline.load(model_directories, **CPU_FP32)


@pytest.fixture(scope="package")
def extract_features():
    """Return a function that extracts the features of scenes with a model's encoder."""
    return lambda model, scenes: model.encoder.encode(
        [model.encoder.preprocess_image(scene.image) for scene in scenes]
    )


@pytest.fixture
def compiling(shared_cache_directory, monkeypatch):
    """Return a `DeviceConfig` that uses OpenVINO, with a compilation cache that all workers share."""
    monkeypatch.setenv("CUTLINE_CACHE", str(shared_cache_directory))
    patch_exporter(monkeypatch)
    return replace(device.select_device_config(**CPU_FP32), use_openvino=True)


@pytest.fixture
def command():
    """Return a function that runs `cutline` with the given arguments in this process."""
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
