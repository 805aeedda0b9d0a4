"""Convert the contents of a format 1 model directory to format 2, in memory.

The files are never rewritten on load, because resume keys depend on their bytes and modification times.
A resumed format 1 run holds files of both formats, so each file is identified by its own content.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_CONFIG_KEYS = {"design": "model_config", "network": "architecture", "inputs": "input_digests"}
_INPUT_DIGEST_KEYS = {
    "images, captions or splits": "dataset",
    "encoder weights": "encoder",
    "starting weights": "initial_weights",
}
_VOCABULARY_KEYS = {"pieces": "tokens", "stop": "end_punctuation", "longest": "max_caption_words"}


def migrate_config(config: Mapping[str, Any]) -> dict[str, Any]:
    migrated = _rename_keys(config, _CONFIG_KEYS)
    if "format" in migrated:
        migrated["format"] = 2
    if isinstance(migrated.get("input_digests"), dict):
        migrated["input_digests"] = _rename_keys(migrated["input_digests"], _INPUT_DIGEST_KEYS)
    return migrated


def migrate_vocabulary(vocabulary: Mapping[str, Any]) -> dict[str, Any]:
    """Return a format 2 vocabulary unchanged."""
    return _rename_keys(vocabulary, _VOCABULARY_KEYS) if "pieces" in vocabulary else dict(vocabulary)


def migrate_weights(weights: Mapping[str, T], architecture: str, method: str) -> dict[str, T]:
    """`architecture` selects the names of the model's own tensors, and `method` those of its critic."""
    return {_migrate_model_name(name, architecture, method): tensor for name, tensor in weights.items()}


def migrate_checkpoint(tensors: Mapping[str, T], architecture: str, method: str) -> dict[str, T]:
    """Rename tensors whose names are "GROUP/NAME"."""
    migrated = {}
    for path, tensor in tensors.items():
        group, _, name = path.partition("/")
        if group == "best":
            name = _migrate_model_name(name, architecture, method)
        elif group == "weights":  # Module 0 is the model, and the others are auxiliary.
            module_index, _, name = name.partition(".")
            if module_index == "0":
                name = f"0.{_migrate_model_name(name, architecture, method)}"
            else:
                name = f"{module_index}.{_rename_components(name, 'auxiliary_modules', method)}"
        migrated[f"{group.replace('optimiser', 'optimizer')}/{name}"] = tensor
    return migrated


def migrate_trainer_state(state: Mapping[str, Any]) -> dict[str, Any]:
    history = [_rename_keys(record, {"figures": "metrics"}) for record in state.get("history", [])]
    return {**state, "history": history}


def _migrate_model_name(name: str, architecture: str, method: str) -> str:
    if name.startswith("adviser."):
        return (
            f"guidance_model.{_rename_components(name.removeprefix('adviser.'), 'auxiliary_modules', method)}"
        )
    return _rename_components(name, "architectures", architecture)


def _rename_components(name: str, section: str, key: str) -> str:
    """Rename each component of a dotted name. An entry "PARENT.NAME" applies below that parent only."""
    new_names = _load_tensor_names()[section].get(key, {})
    components = []
    parent = ""
    for component in name.split("."):
        components.append(new_names.get(f"{parent}.{component}", new_names.get(component, component)))
        if not component.isdigit():
            parent = component
    return ".".join(components)


@cache
def _load_tensor_names() -> dict[str, dict[str, dict[str, str]]]:
    names: dict[str, dict[str, dict[str, str]]] = json.loads(
        Path(__file__).with_name("format_1_tensor_names.json").read_bytes()
    )
    return names


def _rename_keys(mapping: Mapping[str, T], new_names: Mapping[str, str]) -> dict[str, T]:
    return {new_names.get(key, key): value for key, value in mapping.items()}
