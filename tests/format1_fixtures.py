"""The manifest of tests/compatibility/format1.tar.xz, and assertions against its recorded results."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import cutline

FIXTURE_DIRECTORY = Path(__file__).with_name("compatibility")
MANIFEST = json.loads((FIXTURE_DIRECTORY / "format1.json").read_text())
MODELS, INTERRUPTED_RUNS = MANIFEST["models"], MANIFEST["interrupted"]
CPU_FP32 = {"device": "cpu", "precision": "fp32"}


def train_model(output_directory, arguments):
    return cutline.train(out=output_directory, **arguments, **CPU_FP32)


def continue_training(name, start, output_directory, **overrides):
    """Train from `start` with the arguments of fixture `name`, at rates too low to change a weight."""
    recipe = json.loads(Path("models", name, "config.json").read_text())["recipe"]
    rates = {key: 1e-12 for key in recipe if key.endswith("_rate")}
    arguments = {**MODELS[name]["arguments"], **rates, "encoder": None, "start": start}
    if "steps" in arguments:
        arguments |= {"steps": 1, "seed": 1}
    return train_model(output_directory, arguments | overrides)


def assert_captions_match(model_directory, expected_captions, tolerance=0.005):
    captioner = cutline.load(model_directory, **CPU_FP32)
    for expected in expected_captions:
        caption = captioner.caption(expected["image"], **expected["options"])
        assert caption.text == expected["text"]
        assert caption.logprob == pytest.approx(expected["logprob"], abs=tolerance)


def find_unmatched_tensors(expected_file, actual_file, tolerance):
    """Return the names in `expected_file` whose values `actual_file` does not have under any name."""
    candidates = list(load_file(actual_file).values())
    return [
        name
        for name, expected in load_file(expected_file).items()
        if not any(
            actual.shape == expected.shape
            and torch.allclose(actual.double(), expected.double(), rtol=tolerance, atol=tolerance)
            for actual in candidates
        )
    ]
