"""Find a hub model's snapshots in the Hugging Face cache, and download their files."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from cutline.errors import CutlineError
from cutline.storage.model_directory import (
    BUNDLED_ENCODER_DIRECTORY,
    CONFIG_FILE,
    SPLITS_FILE,
    is_cutline_model,
)
from cutline.storage.model_files import (
    MODEL_FILE_PATTERNS,
    TOKENIZER_FILE,
    check_model_file,
    find_missing_files,
    has_bundled_encoder,
    read_json_config,
)

log = logging.getLogger(__name__)

PINNED_REVISIONS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
}

# The hub client sends telemetry unless it is disabled. The variable disables it in child processes.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
constants.HF_HUB_DISABLE_TELEMETRY = True


class DownloadError(CutlineError):
    """A request to the hub, or a write to its cache, failed."""


def find_cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Return the cached snapshot of `revision`, if it has all the required files.

    With `revision=None`, the pinned revision is tried first, and then `main`.
    """
    revisions = [revision] if revision else [PINNED_REVISIONS.get(name, "main"), "main"]
    for candidate in revisions:
        config = huggingface_hub.try_to_load_from_cache(name, CONFIG_FILE, revision=candidate)
        if isinstance(config, str) and not find_missing_files(Path(config).parent):
            return Path(config).parent
    return None


def list_snapshots(name: str) -> list[Path]:
    """Return all cached snapshots of a model, complete or not, most recently modified first."""
    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    return sorted(repository.glob("snapshots/*/"), key=lambda path: path.stat().st_mtime_ns, reverse=True)


def find_complete_snapshot(name: str) -> Path | None:
    """Return the newest cached snapshot, of any revision, that has its required and optional files."""
    for snapshot in list_snapshots(name):
        with suppress(CutlineError):  # Skip a snapshot with a corrupt config.
            if not find_missing_files(snapshot) and not _find_unrequested_file(name, snapshot):
                return snapshot
    return None


def download_snapshot(name: str, revision: str | None) -> Path:
    """Download the files that are not cached yet. `revision=None` selects the pinned revision, or `main`."""
    with _convert_hub_errors(name, revision):
        hub_revision = _select_revision(name, revision)
        log.info("Downloading %s. This happens once.", name)
        snapshot = Path(
            huggingface_hub.snapshot_download(
                name, revision=hub_revision, allow_patterns=MODEL_FILE_PATTERNS, ignore_patterns=["*/*"]
            )
        )
        if has_bundled_encoder(snapshot):
            patterns = [f"{BUNDLED_ENCODER_DIRECTORY}/{pattern}" for pattern in MODEL_FILE_PATTERNS]
            huggingface_hub.snapshot_download(name, revision=snapshot.name, allow_patterns=patterns)
    if missing := find_missing_files(snapshot):
        raise DownloadError(f"{name}: not a supported model: the hub repository has no {', '.join(missing)}")
    return snapshot


def download_optional_file(name: str, snapshot: Path) -> None:
    """Download the optional file that an interrupted download, or another program's, left out."""
    if file_name := _find_unrequested_file(name, snapshot):
        with _convert_hub_errors(name, snapshot.name), _suppress_not_found_error():
            huggingface_hub.hf_hub_download(name, file_name, revision=snapshot.name)


def replace_corrupt_files(name: str, snapshot: Path) -> None:
    """Download again each file of `snapshot` that cannot be parsed."""
    for file in [*snapshot.glob("*"), *snapshot.glob(f"{BUNDLED_ENCODER_DIRECTORY}/*")]:
        try:
            if file.is_file():
                check_model_file(file)
        except CutlineError as error:
            log.warning("%s. Downloading it again.", error)
            file_name = file.relative_to(snapshot).as_posix()
            with _convert_hub_errors(name, snapshot.name):
                huggingface_hub.hf_hub_download(name, file_name, revision=snapshot.name, force_download=True)


def _find_unrequested_file(name: str, snapshot: Path) -> str | None:
    """Return the optional file of this model type, unless it is cached or known to be absent from the hub."""
    if is_cutline_model(snapshot):
        file_name = SPLITS_FILE
    elif "text_config" in read_json_config(snapshot / CONFIG_FILE):
        file_name = TOKENIZER_FILE
    else:
        return None
    cache_entry = huggingface_hub.try_to_load_from_cache(name, file_name, revision=snapshot.name)
    return file_name if cache_entry is None else None


def _select_revision(name: str, revision: str | None) -> str | None:
    """Return a revision that the hub serves. A mirror may serve only `main`.

    The request also surfaces connection errors, which `snapshot_download` hides if it has a partial snapshot.
    """
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    if revision is None and name in PINNED_REVISIONS:
        with _suppress_not_found_error():
            huggingface_hub.model_info(name, revision=PINNED_REVISIONS[name], timeout=timeout)
            return PINNED_REVISIONS[name]
        log.warning("The hub does not serve revision %s of %s. Using main.", PINNED_REVISIONS[name], name)
    huggingface_hub.model_info(name, revision=revision, timeout=timeout)
    return revision


@contextmanager
def _suppress_not_found_error() -> Iterator[None]:
    """Suppress an HTTP 404 error."""
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except OSError as error:
        request_error = _get_request_error(error)
        if not isinstance(request_error, HfHubHTTPError) or request_error.response.status_code != 404:
            raise


@contextmanager
def _convert_hub_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except CutlineError:
        raise
    except Exception as error:  # The client raises its own, its HTTP library's and the system's errors.
        raise DownloadError(_describe_failure(name, revision, _get_request_error(error))) from error


def _get_request_error(error: BaseException) -> BaseException:
    """The client reports most failed requests as a cache miss, with the request's error as the cause."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error


def _describe_failure(name: str, revision: str | None, error: BaseException) -> str:
    from huggingface_hub import errors

    reason = str(error).strip().partition("\n")[0]
    if isinstance(error, errors.HfHubHTTPError) and error.server_message:
        reason = f"HTTP {error.response.status_code}: {' '.join(error.server_message.split())}"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name}: this hub model is gated ({reason}). Request access on its hub page, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name}: no directory {Path(name).absolute()}, and no such model on the hub ({reason}). "
            "Check the name. For a private model, run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        reason = "HF_HUB_OFFLINE is set"
    command = f"`cutline download {name}@{revision}`" if revision else f"`cutline download {name}`"
    if revision is None and name in PINNED_REVISIONS:
        command += ", or `cutline download --extras` for all built-in models,"
    return (
        f"{name}: no directory {Path(name).absolute()}. As a hub model, it has no copy on this machine, "
        f"and the download failed ({reason}). "
        f"Check the name, or run {command} with network access. It writes to {constants.HF_HUB_CACHE}, "
        "which can be copied to an offline machine."
    )
