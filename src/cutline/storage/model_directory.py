"""Read and write a trained model's directory of JSON and safetensors. docs/training.md lists its files."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from cutline.errors import CutlineError, create_missing_files_error
from cutline.storage import migration
from cutline.text.vocabulary import Vocabulary
from cutline.utils.filesystem import replace_atomically, write_atomically

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 2
_FORMAT_METADATA_KEY = "cutline_format"  # In a safetensors file. Format 1 had no such key.

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
VOCABULARY_FILE = "vocabulary.json"
SPLITS_FILE = "splits.json"
CHECKPOINT_FILE = "checkpoint.safetensors"
MODEL_CARD_FILE = "README.md"
BUNDLED_ENCODER_DIRECTORY = "encoder"

_REQUIRED_INPUT_KEYS = ("dataset", "encoder", "initial_weights")
_OPTIONAL_INPUT_KEYS = ("reward", "matcher")
_MAX_REPORTED_NAMES = 5

T = TypeVar("T")


class ModelReference(msgspec.Struct, frozen=True):
    """A hub model at one revision, or a local directory."""

    name: str
    revision: str | None = None


class SavedModelConfig(msgspec.Struct, kw_only=True):
    model_type: str = "cutline"
    format: int = FORMAT_VERSION
    method: str
    """The method that last trained the model."""
    architecture: str
    """The method that defines the model class. It differs from `method` after `scst`, for example."""
    model_config: dict[str, Any]
    encoder: ModelReference
    """A local directory is relative to the model directory."""
    preprocessing: str
    """A description for people. Loading does not use it."""
    recipe: dict[str, Any]
    input_digests: dict[str, str]
    """Digests of the training inputs. A run resumes only if they match."""
    finished: bool = False


def is_cutline_model(model_directory: Path) -> bool:
    """Return whether `model_directory` holds a model that Cutline trained."""
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        return bool(json.loads((model_directory / CONFIG_FILE).read_bytes()).get("model_type") == "cutline")
    return False


def check_stored_names(
    file: Path, name_type: str, stored: Iterable[str], required: Iterable[str], optional: Iterable[str] = ()
) -> None:
    """Raise unless `stored` has every `required` name, and no other except `optional` ones.

    `name_type` is the noun for a name in the error message, such as "key" or "tensor".
    """
    stored = set(stored)
    required = set(required)
    problems = []
    for label, names in (("unknown", stored - required - set(optional)), ("missing", required - stored)):
        if names:
            listed = ", ".join(map(repr, sorted(names)[:_MAX_REPORTED_NAMES]))
            omitted_count = len(names) - _MAX_REPORTED_NAMES
            suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
            problems.append(f"{label} {name_type} {listed}{suffix}")
    if problems:
        raise CutlineError(f"{file}: {'; '.join(problems)}")


def read_config(model_directory: Path) -> SavedModelConfig:
    """Read config.json. `read_model_config` checks the keys that depend on the method."""
    file = model_directory / CONFIG_FILE
    stored = read_json(file, dict)
    version = stored.get("format", 1)
    if version == 1:
        stored = migration.migrate_config(stored)
    elif version != FORMAT_VERSION:
        raise CutlineError(
            f"{model_directory}: this model has format {version}, "
            f"and this release reads formats up to {FORMAT_VERSION}. Upgrade Cutline."
        )
    check_stored_names(file, "key", stored, SavedModelConfig.__struct_encode_fields__)
    if isinstance(stored["encoder"], dict):
        check_stored_names(file, "encoder key", stored["encoder"], ModelReference.__struct_encode_fields__)
    config = convert_json(file, stored, SavedModelConfig)
    check_stored_names(
        file, "input_digests key", config.input_digests, _REQUIRED_INPUT_KEYS, _OPTIONAL_INPUT_KEYS
    )
    return config


def read_vocabulary(model_directory: Path) -> Vocabulary:
    file = model_directory / VOCABULARY_FILE
    stored = migration.migrate_vocabulary(read_json(file, dict))
    check_stored_names(file, "key", stored, [field.name for field in fields(Vocabulary)])
    return convert_json(file, stored, Vocabulary)


def read_splits(model_directory: Path) -> dict[bytes, str]:
    """Return the split of each image that training saw, by content digest. The file is optional."""
    file = model_directory / SPLITS_FILE
    if not file.exists():
        return {}
    digests_by_split = read_json(file, dict[str, list[bytes]])
    return {digest: split for split, digests in digests_by_split.items() for digest in digests}


def write_splits(model_directory: Path, splits: Mapping[bytes, str]) -> None:
    digests_by_split: dict[str, list[bytes]] = {split: [] for split in sorted(set(splits.values()))}
    for digest, split in splits.items():
        digests_by_split[split].append(digest)
    write_json(model_directory / SPLITS_FILE, digests_by_split)


def read_weights(model_directory: Path) -> dict[str, "Tensor"]:
    """Return the model's state dict."""
    config = read_config(model_directory)
    if not (model_directory / WEIGHTS_FILE).exists():
        reason = f"{WEIGHTS_FILE} is missing" if config.finished else "training has saved no model yet"
        raise CutlineError(f"{model_directory}: {reason}")
    weights, metadata = read_tensors(model_directory / WEIGHTS_FILE)
    if is_format_1(metadata):
        return migration.migrate_weights(weights, config.architecture, config.method)
    return weights


def is_format_1(tensor_metadata: Mapping[str, str]) -> bool:
    return _FORMAT_METADATA_KEY not in tensor_metadata


def read_encoder_reference(model_directory: Path) -> ModelReference:
    encoder = read_config(model_directory).encoder
    return encoder if encoder.revision else ModelReference(str(model_directory / encoder.name))


def copy_encoder(encoder_directory: Path, model_directory: Path) -> None:
    """Bundle a local encoder, so that the model directory is self-contained."""
    with replace_atomically(model_directory / BUNDLED_ENCODER_DIRECTORY) as temporary_directory:
        temporary_directory.mkdir()
        for file in (*encoder_directory.glob("*.json"), *encoder_directory.glob("*.safetensors")):
            shutil.copyfile(file, temporary_directory / file.name)
        shutil.rmtree(model_directory / BUNDLED_ENCODER_DIRECTORY, ignore_errors=True)


def read_json(file: Path, result_type: type[T]) -> T:
    try:
        return msgspec.json.decode(file.read_bytes(), type=result_type)
    except FileNotFoundError:
        raise create_missing_files_error(file.parent, file.name) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise CutlineError(f"{file}: damaged ({error})") from error


def convert_json(file: Path, content: object, result_type: type[T]) -> T:
    """Validate `content`, which was read from `file`, as `result_type`."""
    try:
        return msgspec.convert(content, result_type, str_keys=True)
    except msgspec.ValidationError as error:
        raise CutlineError(f"{file}: damaged ({error})") from error


def write_json(file: Path, content: object) -> None:
    write_atomically(file, msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def read_tensors(
    file: Path, selected_names: Set[str] | None = None
) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """Return the tensors, or only those in `selected_names`, and the file's metadata."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(os.fspath(file), "pt") as opened:
            names = opened.keys() if selected_names is None else selected_names & set(opened.keys())
            return {name: opened.get_tensor(name) for name in names}, opened.metadata() or {}
    except SafetensorError as error:
        raise CutlineError(f"{file}: damaged ({error})") from error


def write_tensors(file: Path, tensors: dict[str, "Tensor"], metadata: dict[str, str] | None = None) -> None:
    from safetensors.torch import save

    contiguous_tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    write_atomically(
        file, save(contiguous_tensors, {**(metadata or {}), _FORMAT_METADATA_KEY: str(FORMAT_VERSION)})
    )
