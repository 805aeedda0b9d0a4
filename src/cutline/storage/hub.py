"""Resolve a model's name to a directory, downloading a hub model the first time only."""

import logging
import os
from pathlib import Path

from cutline.errors import CutlineError
from cutline.storage import snapshots
from cutline.storage.model_directory import ModelReference, is_cutline_model, read_encoder_reference
from cutline.storage.model_files import check_model_directory, raise_gguf_error, read_json_config

__all__ = [
    "create_model_reference",
    "download_model",
    "read_json_config",
    "resolve_model_directory",
]

log = logging.getLogger(__name__)

_MODEL_FILE_SUFFIXES = {".bin", ".ckpt", ".json", ".onnx", ".pt", ".pth", ".safetensors"}


def resolve_model_directory(name: str | os.PathLike[str], revision: str | None = None) -> Path:
    """Return the directory of a local or hub model. Makes no connection if all its files are cached."""
    if Path(name).is_dir():
        directory = Path(name)
    else:
        directory = _resolve_snapshot(_parse_hub_name(name, revision), revision)
    check_model_directory(directory)
    return directory


def download_model(name: str, revision: str | None = None) -> list[Path]:
    """Download all that a model needs offline, and replace corrupt files in the hub cache.

    Returns the model's directory, followed by its encoder's if it is a trained model.
    """
    if Path(name).is_dir():
        directory = Path(name)
    else:
        name = _parse_hub_name(name, revision)
        for snapshot in snapshots.list_snapshots(name):
            snapshots.replace_corrupt_files(name, snapshot)
        cached = snapshots.find_cached_snapshot(name, revision)
        directory = cached or snapshots.download_snapshot(name, revision)
        snapshots.download_optional_file(name, directory)
    check_model_directory(directory)
    if not is_cutline_model(directory):
        return [directory]
    encoder = read_encoder_reference(directory)
    return [directory, *download_model(encoder.name, encoder.revision)]


def create_model_reference(name: str | os.PathLike[str]) -> ModelReference:
    """Return the absolute path of a local model, or the name and the commit of a hub model."""
    directory = resolve_model_directory(name)
    if Path(name).is_dir():
        return ModelReference(str(directory.resolve()))
    return ModelReference(os.fspath(name), directory.name)


def _parse_hub_name(name: str | os.PathLike[str], revision: str | None) -> str:
    """Return `name`, which is not a directory, as a hub name. Raises if it looks like a local path."""
    path = Path(name)
    if path.name.lower().endswith("gguf"):
        raise_gguf_error(name)
    if path.is_file():
        raise CutlineError(f"{name}: this is a file. Pass the model's directory.")
    if not isinstance(name, str) or not _is_repository_id(name) or path.suffix in _MODEL_FILE_SUFFIXES:
        raise CutlineError(f"{name}: no such model directory, and not a hub name of the form OWNER/MODEL")
    is_known = revision or name in snapshots.PINNED_REVISIONS or snapshots.list_snapshots(name)
    if not is_known and path.parent.is_dir():
        raise CutlineError(
            f"{name}: no such model directory. It is a local path, because the directory {path.parent} "
            f"exists. For a hub model of this name, run `cutline download {name}` in another directory."
        )
    return name


def _is_repository_id(name: str) -> bool:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return "/" in name and not name.startswith("models/")  # No hub account has that name.


def _resolve_snapshot(name: str, revision: str | None) -> Path:
    """Return a snapshot of a hub model. If a download fails, any complete snapshot replaces `main`."""
    snapshot = snapshots.find_cached_snapshot(name, revision)
    try:
        if snapshot is None:
            return snapshots.download_snapshot(name, revision)
        snapshots.download_optional_file(name, snapshot)
    except snapshots.DownloadError:
        if revision is None and (fallback := snapshots.find_complete_snapshot(name)):
            log.warning("%s could not be downloaded. Using the cached revision %s.", name, fallback.name)
            return fallback
        if snapshot is None:
            raise
    return snapshot  # Code that needs an absent optional file reports it.
