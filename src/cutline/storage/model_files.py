"""Read a model directory's files, and check that the required ones are present and intact."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from cutline.errors import CutlineError, create_missing_files_error
from cutline.storage.model_directory import (
    BUNDLED_ENCODER_DIRECTORY,
    CONFIG_FILE,
    VOCABULARY_FILE,
    WEIGHTS_FILE,
    is_cutline_model,
    read_config,
)

MODEL_FILE_PATTERNS = ["*.json", "*.safetensors", "*.model"]
"""Configs, weights and vocabularies. Pickles and code are never downloaded."""

PREPROCESSOR_CONFIG_FILE = "preprocessor_config.json"
TOKENIZER_FILE = "tokenizer.json"

_WEIGHT_INDEX_FILE = "model.safetensors.index.json"


class _JsonConfig(dict[str, Any]):
    """A JSON object that raises `CutlineError`, naming its file, for a missing key."""

    def __init__(self, values: Any = (), *, file: Path | None = None) -> None:
        super().__init__(values)  # Libraries copy a dict subclass by calling its type as they would `dict`.
        self._file = file

    def __missing__(self, key: str) -> NoReturn:
        raise CutlineError(f"{self._file}: not a valid config (the key {key!r} is missing)")


def read_json_config(file: Path) -> dict[str, Any]:
    try:
        config = json.loads(file.read_bytes(), object_hook=partial(_JsonConfig, file=file))
    except (ValueError, RecursionError) as error:
        raise CutlineError(f"{file}: not a valid config ({error})") from error
    if not isinstance(config, dict):
        raise CutlineError(f"{file}: not a valid config (expected a JSON object)")
    return config


def has_bundled_encoder(directory: Path) -> bool:
    """Whether `directory` is a trained model whose encoder is a subdirectory, and not a hub model."""
    return is_cutline_model(directory) and read_config(directory).encoder.revision is None


def find_missing_files(directory: Path) -> list[str]:
    """Return the relative paths of the required files that are absent. Raises if `config.json` is corrupt."""
    missing = [name for name in _list_required_files(directory) if not (directory / name).is_file()]
    if has_bundled_encoder(directory):
        missing += [
            f"{BUNDLED_ENCODER_DIRECTORY}/{name}"
            for name in find_missing_files(directory / BUNDLED_ENCODER_DIRECTORY)
        ]
    return missing


def check_model_directory(directory: Path) -> None:
    """Raise `CutlineError` if a required file is absent or corrupt. Reads only the weights' headers."""
    if is_cutline_model(directory):  # Its readers report each file, and recognize an unfinished training run.
        return
    if missing := find_missing_files(directory):
        if gguf_file := next(directory.glob("*.gguf"), None):
            raise_gguf_error(gguf_file)
        raise create_missing_files_error(directory, *missing)
    for name in _list_required_files(directory):
        check_model_file(directory / name)


def check_model_file(file: Path) -> None:
    """Raise `CutlineError` if a JSON or safetensors file cannot be parsed."""
    from safetensors import SafetensorError, safe_open

    if file.suffix == ".json":
        read_json_config(file)
    elif file.suffix == ".safetensors":
        try:
            # `open` comes first because safetensors reports every OSError as a missing file.
            with file.open("rb"), safe_open(os.fspath(file), "numpy"):
                pass
        except SafetensorError as error:
            raise CutlineError(f"{file}: the weights are corrupt ({error})") from error


def raise_gguf_error(name: str | os.PathLike[str]) -> NoReturn:
    raise CutlineError(
        f"{name}: GGUF is not supported. Use a model directory or a hub model with safetensors weights."
    )


def _list_required_files(directory: Path) -> list[str]:
    if not (directory / CONFIG_FILE).is_file():  # The other files depend on the model type.
        return [CONFIG_FILE]
    if read_json_config(directory / CONFIG_FILE).get("model_type") == "cutline":
        return [CONFIG_FILE, VOCABULARY_FILE, WEIGHTS_FILE]
    weight_files = {WEIGHTS_FILE}
    if (directory / _WEIGHT_INDEX_FILE).is_file():
        weight_files = set(read_json_config(directory / _WEIGHT_INDEX_FILE)["weight_map"].values())
    return [CONFIG_FILE, PREPROCESSOR_CONFIG_FILE, *sorted(weight_files)]
