"""Lock and validate the output directory of a training run, and write its config and model card."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from itertools import chain, count
from pathlib import Path

from cutline.data.readers import CaptionedImage
from cutline.data.splits import SplitAssignments
from cutline.errors import CutlineError
from cutline.jobs.inputs import TrainingInputs
from cutline.jobs.run_config import RunConfig
from cutline.pipelines.model_loading import read_model_config
from cutline.storage.fingerprint import compute_weights_digest
from cutline.storage.hub import resolve_model_directory
from cutline.storage.model_directory import (
    CHECKPOINT_FILE,
    CONFIG_FILE,
    MODEL_CARD_FILE,
    VOCABULARY_FILE,
    WEIGHTS_FILE,
    SavedModelConfig,
    copy_encoder,
    is_cutline_model,
    read_config,
    write_json,
    write_splits,
)
from cutline.text.vocabulary import Vocabulary
from cutline.training.monitor import LOG_DIRECTORY
from cutline.utils.filesystem import TEMPORARY_FILE_PATTERN, compute_cache_key, lock_file, write_atomically

log = logging.getLogger(__name__)

_SYSTEM_FILE_NAMES = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")
_LOCK_FILE_PATTERN = ".cutline-*.lock"
# How messages describe each key of `SavedModelConfig.input_digests`.
_INPUT_DESCRIPTIONS = {
    "dataset": "images, captions or splits",
    "encoder": "encoder weights",
    "initial_weights": "initial weights",
    "reward": "reward code or data",
    "matcher": "matcher weights",
}


@contextmanager
def acquire_output_directory(output_directory: Path, run_config: RunConfig) -> Iterator[None]:
    """Lock `output_directory` for the block, and remove the temporary files of a killed run.

    Raises unless the directory is new, empty, or belongs to a run with the same `run_config`.
    """
    existing_path = next(
        path for path in (output_directory, *output_directory.absolute().parents) if os.path.lexists(path)
    )
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK)):
        raise CutlineError(f"{existing_path}: not a writable directory. Choose another `out`.")
    with _lock_directory(output_directory):
        temporary_paths = {
            *output_directory.glob(TEMPORARY_FILE_PATTERN),
            *(output_directory / LOG_DIRECTORY).glob(TEMPORARY_FILE_PATTERN),
        }
        ignored_paths = {*temporary_paths, *output_directory.glob(_LOCK_FILE_PATTERN)}
        has_other_files = any(
            path not in ignored_paths and path.name not in _SYSTEM_FILE_NAMES
            for path in output_directory.glob("*")
        )
        if has_other_files and not is_cutline_model(output_directory):
            raise CutlineError(
                f"{output_directory}: this directory holds other files. Choose a new or empty `out`."
            )
        _check_same_settings(output_directory, run_config)
        for path in temporary_paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        yield


def _check_same_settings(output_directory: Path, run_config: RunConfig) -> None:
    """Raise if `output_directory` holds a run with another method, model config or recipe."""
    previous_config = read_previous_config(output_directory)
    if not previous_config:
        return
    read_model_config(output_directory)  # Raises on an unknown or missing setting.
    saved = {"method": previous_config.method, **previous_config.model_config, **previous_config.recipe}
    requested = {
        "method": run_config.method_name,
        **run_config.model_config.to_dict(),
        **run_config.recipe.to_dict(),
    }
    for name, value in requested.items():
        if name in saved and saved[name] != value:
            raise create_conflict_error(output_directory, f"{name} {saved[name]}, not {value}")


@contextmanager
def _lock_directory(output_directory: Path) -> Iterator[None]:
    """Create and lock `output_directory`. Directories that this creates are removed if they stay empty.

    The lock file is inside it, so that it also excludes runs with another cache, or a read-only one.
    """
    with ExitStack() as stack:
        for path in (*reversed(output_directory.parents), output_directory):
            if not path.exists():
                path.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, path)
        try:
            stack.enter_context(lock_file(output_directory / CONFIG_FILE, timeout=0))
        except CutlineError:
            raise CutlineError(f"{output_directory}: another run is training into this directory.") from None
        yield


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def read_previous_config(output_directory: Path) -> SavedModelConfig | None:
    """Return the config of the run in `output_directory`, or None if no run has saved a result there."""
    if not is_cutline_model(output_directory):
        return None
    config = read_config(output_directory)
    has_results = any(
        (output_directory / name).exists() for name in (WEIGHTS_FILE, CHECKPOINT_FILE, MODEL_CARD_FILE)
    )
    return config if has_results or config.finished else None


def create_conflict_error(output_directory: Path, difference: str) -> CutlineError:
    return CutlineError(
        f"{output_directory}: this directory holds another model, trained with {difference}. "
        "Choose another `out`. To fine-tune that model, also set `start` to this directory."
    )


def compute_input_digests(inputs: TrainingInputs, run_config: RunConfig) -> dict[str, str]:
    """Return the digests of the dataset, encoder and initial weights. They depend on content, not paths."""
    dataset_hash = sha256()
    for example in (*inputs.dataset.examples, *inputs.source_dataset.examples):
        dataset_hash.update(ascii((example.digest, example.captions, example.split, *example.boxes)).encode())
    corpora = list(inputs.styles.items())
    if inputs.unpaired_texts.images:
        corpora.append(("", inputs.unpaired_texts))
    for name, corpus in corpora:
        rows = ", ".join(map(_serialize_corpus_row, corpus.images))
        dataset_hash.update(f"({name!a}, [{rows}])".encode())
    initial_directory = run_config.initial_model_directory
    return {
        "dataset": dataset_hash.hexdigest()[:16],
        "encoder": run_config.encoder.revision or compute_weights_digest(Path(run_config.encoder.name)),
        "initial_weights": compute_weights_digest(initial_directory) if initial_directory else "",
    }


def _serialize_corpus_row(row: CaptionedImage) -> str:
    """Return the text that stored digests cover, which must not follow a renamed class or field."""
    return (
        f"CaptionedImage(id={row.id!a}, file={row.file!a}, captions={row.captions!a}, split={row.split!a}, "
        f"error={row.error!a}, passed_over={row.skipped_caption!a}, stored={row.stored_image!a}, "
        f"boxes={row.boxes!a})"
    )


def compute_reward_digests(fingerprints: Mapping[str, str], run_config: RunConfig) -> dict[str, str]:
    """Return the digests of the reward functions and of the matcher, for a run that has them."""
    digests = {}
    if fingerprints:
        digests["reward"] = compute_cache_key(sorted(fingerprints.items()))
    if run_config.custom_matcher is not None:
        digests["matcher"] = compute_weights_digest(resolve_model_directory(run_config.custom_matcher))
    return digests


def check_same_inputs(
    output_directory: Path, previous_config: SavedModelConfig, digests: Mapping[str, str]
) -> None:
    """Raise if one of `digests` differs from the one in `previous_config`, and warn if it has none."""
    for name, digest in digests.items():
        if name not in previous_config.input_digests:
            log.warning(
                "%s has no record of its %s, so a change cannot be detected. If there was one, "
                "train into a new `out`.",
                output_directory,
                _INPUT_DESCRIPTIONS[name],
            )
        elif previous_config.input_digests[name] != digest:
            raise create_conflict_error(output_directory, f"other {_INPUT_DESCRIPTIONS[name]}")


def initialize_output_directory(
    output_directory: Path,
    run_config: RunConfig,
    config: SavedModelConfig,
    vocabulary: Vocabulary,
    split_assignments: SplitAssignments,
) -> None:
    # The config comes first: without it, a rerun would take the other files for the user's.
    write_json(output_directory / CONFIG_FILE, config)
    write_json(output_directory / VOCABULARY_FILE, vocabulary)
    write_splits(output_directory, split_assignments)
    if not run_config.encoder.revision:
        copy_encoder(Path(run_config.encoder.name), output_directory)


def finalize_output_directory(output_directory: Path, config: SavedModelConfig, card: str) -> None:
    _write_card(output_directory, card)
    config.finished = True
    write_json(output_directory / CONFIG_FILE, config)
    (output_directory / CHECKPOINT_FILE).unlink(missing_ok=True)


def _write_card(output_directory: Path, card: str) -> None:
    """Write the model card under the first free name: a file that exists may hold a person's text."""
    names = chain([MODEL_CARD_FILE, "model-card.md"], (f"model-card-{number}.md" for number in count(2)))
    path = next(output_directory / name for name in names if not os.path.lexists(output_directory / name))
    write_atomically(path, card)
    if path.name != MODEL_CARD_FILE:
        log.warning("Kept the existing %s. The model card is in %s.", MODEL_CARD_FILE, path)
