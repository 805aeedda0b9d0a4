"""An unknown or missing stored name is an error that names the file and the key."""

import json
import re
from pathlib import Path

import pytest
import torch
from format1_fixtures import (
    CPU_FP32,
    INTERRUPTED_RUNS,
    MODELS,
    continue_training,
    find_unmatched_tensors,
    train_model,
)
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import cutline
from cutline import CutlineError
from cutline.storage import model_directory

WEIGHTS = "model.safetensors"
parametrize_faults = pytest.mark.parametrize("fault", ["unknown", "missing"])


def inject_fault(mapping, key, fault):
    """Remove `key`, or add a copy under an unknown name. Return the pattern of the expected error."""
    if fault == "missing":
        del mapping[key]
    else:
        value, key = mapping[key], f"{key}_renamed"
        mapping[key] = value.clone() if isinstance(value, torch.Tensor) else value
    return f"{fault} .*'{re.escape(key)}'"


def convert_to_format_2(directory):
    weights = {name: tensor.clone() for name, tensor in model_directory.read_weights(directory).items()}
    model_directory.write_tensors(directory / WEIGHTS, weights)
    model_directory.write_json(directory / "vocabulary.json", model_directory.read_vocabulary(directory))
    model_directory.write_json(directory / "config.json", model_directory.read_config(directory))
    return directory


def run_operation(operation, name, directory):
    if operation == "load":
        cutline.load(directory, **CPU_FP32).caption(
            "images/1000.png", **MODELS[name]["captions"][-1]["options"]
        )
    elif operation == "from":
        continue_training(name, directory, directory.with_name("output"))
    else:
        train_model(directory, MODELS[name]["arguments"])


@parametrize_faults
@pytest.mark.parametrize(
    ("operation", "name", "tensor_name"),
    [
        *(
            (operation, name, tensor_name)
            for operation in ("load", "from")
            for name, tensor_name in [
                ("show-tell", "lm_head.bias"),
                ("actor-critic", "guidance_model.feature_norm.mean"),
                ("adapter", "lora_layers.0.lora_B"),
            ]
        ),
        ("load", "ngram", None),
        ("load", "voice", "lora_layers.0.lora_B"),
    ],
)
def test_tensor_name_fault_is_refused(operation, name, tensor_name, fault, copy_directory):
    file = convert_to_format_2(copy_directory(f"models/{name}")) / WEIGHTS
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    pattern = inject_fault(tensors, tensor_name or min(tensors), fault)
    model_directory.write_tensors(file, tensors)
    with pytest.raises(CutlineError, match=f"{re.escape(str(file))}: {pattern}"):
        run_operation(operation, name, file.parent)


@parametrize_faults
@pytest.mark.parametrize(
    ("operation", "file_name", "key_path"),
    [
        *(
            (operation, "config.json", key_path)
            for operation in ("load", "from", "resume")
            for key_path in (
                "finished",
                "model_config/dropout",
                "recipe/seed",
                "encoder/revision",
                "input_digests/encoder",
            )
        ),
        ("load", "vocabulary.json", "end_punctuation"),
        ("from", "vocabulary.json", "max_caption_words"),
    ],
)
def test_json_key_fault_is_refused(operation, file_name, key_path, fault, copy_directory):
    file = convert_to_format_2(copy_directory("models/show-tell")) / file_name
    content = json.loads(file.read_text())
    section, _, key = key_path.rpartition("/")
    pattern = inject_fault(content[section] if section else content, key, fault)
    file.write_text(json.dumps(content))
    with pytest.raises(CutlineError, match=f"{re.escape(str(file))}: {pattern}"):
        run_operation(operation, "show-tell", file.parent)


@parametrize_faults
@pytest.mark.parametrize("key", ["format", "finished"])
def test_format_1_config_fault_is_refused(key, fault, copy_directory):
    file = copy_directory("models/show-tell") / "config.json"
    content = json.loads(file.read_text())
    pattern = inject_fault(content, key, fault)
    file.write_text(json.dumps(content))
    with pytest.raises(CutlineError, match=f"{re.escape(str(file))}: {pattern}"):
        run_operation("load", "show-tell", file.parent)


def test_format_1_unknown_tensor_is_refused(copy_directory):
    file = copy_directory("models/show-tell") / WEIGHTS
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    pattern = inject_fault(tensors, "output.bias", "unknown").replace("output", "lm_head")
    save_file(tensors, file)
    with pytest.raises(CutlineError, match=pattern):
        run_operation("load", "show-tell", file.parent)


def test_resume_refuses_unknown_checkpoint_group(copy_directory):
    file = copy_directory("interrupted/transformer") / "checkpoint.safetensors"
    with safe_open(file, "pt") as checkpoint:
        metadata = checkpoint.metadata()
    tensors = {key.replace("optimiser 0", "other"): tensor.clone() for key, tensor in load_file(file).items()}
    save_file(tensors, file, metadata)
    with pytest.raises(CutlineError, match=r"checkpoint\.safetensors: unknown tensor 'other/"):
        train_model(file.parent, INTERRUPTED_RUNS["transformer"]["arguments"])


@pytest.mark.parametrize(
    ("name", "start"),
    [("scst", "actor-critic"), ("actor-critic", "show-tell"), ("actor-critic", "show-adapt-tell")],
    ids=["dropped", "added", "replaced"],
)
def test_train_from_model_allows_another_critic(name, start, tmp_path):
    continue_training(name, f"models/{start}", tmp_path)
    unmatched = find_unmatched_tensors(Path("models", start, WEIGHTS), tmp_path / WEIGHTS, 1e-4)
    assert [tensor_name for tensor_name in unmatched if not tensor_name.startswith("adviser.")] == []
