"""Fingerprints that identify a model.

Their values are stored in cache keys, resume keys and model files, so they must not change between releases.

| Function                    | Reads                          | Equal for a copy of the model |
|-----------------------------|--------------------------------|-------------------------------|
| `compute_model_fingerprint` | Paths, sizes and mtimes        | No                            |
| `compute_file_digests`      | All JSON and safetensors files | Yes                           |
| `compute_weights_digest`    | All weights                    | Yes                           |
| `compute_base_model_digest` | One tensor of SmolVLM          | Yes                           |
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from cutline.storage.model_directory import CHECKPOINT_FILE, WEIGHTS_FILE, read_tensors
from cutline.storage.model_files import MODEL_FILE_PATTERNS
from cutline.utils.filesystem import compute_cache_key

# Nearly every fine-tuning changes this matrix, and a soft prompt tuned for one model would degrade another.
_BASE_MODEL_TENSOR_NAME = "model.text_model.layers.1.self_attn.v_proj.weight"


def compute_model_fingerprint(directory: Path) -> str:
    """Return a key for local caches and journals. It changes with the model's files, but reads none."""
    stamps = []
    for file in _list_files(directory, MODEL_FILE_PATTERNS):
        status = file.stat()
        stamps.append((str(file.resolve()), status.st_size, status.st_mtime_ns))
    return compute_cache_key(stamps)


def compute_file_digests(directory: Path) -> list[str]:
    """Return the SHA-256 digest of each JSON and safetensors file, for comparison between machines."""
    return [_compute_sha256(file).hex() for file in _list_files(directory, ["*.json", "*.safetensors"])]


def compute_weights_digest(directory: Path) -> str:
    """Return one digest of the contents of the safetensors files, excluding a training checkpoint."""
    files = _list_files(directory, ["*.safetensors"])
    return compute_cache_key([_compute_sha256(file) for file in files if file.name != CHECKPOINT_FILE])


def compute_base_model_digest(directory: Path) -> str:
    """Return the digest that ties a soft prompt to the weights that it was tuned for.

    Returns "" if the model is sharded, or does not have SmolVLM's architecture.
    """
    if not (directory / WEIGHTS_FILE).exists():
        return ""
    tensors, _ = read_tensors(directory / WEIGHTS_FILE, {_BASE_MODEL_TENSOR_NAME})
    if not tensors:
        return ""
    return hashlib.sha256(tensors[_BASE_MODEL_TENSOR_NAME].float().numpy().tobytes()).hexdigest()


def _list_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted(file for pattern in patterns for file in directory.glob(pattern))


def _compute_sha256(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
