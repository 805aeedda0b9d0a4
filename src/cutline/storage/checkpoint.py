"""A training checkpoint: one atomically replaced file, from which a run resumes deterministically."""

import json
import re
from collections import defaultdict
from pathlib import Path

import msgspec
from torch import Tensor

from cutline.errors import CutlineError
from cutline.storage import migration
from cutline.storage.model_directory import (
    CHECKPOINT_FILE,
    convert_json,
    is_format_1,
    read_config,
    read_tensors,
    write_tensors,
)

TensorDict = dict[str, Tensor]

_GROUP_NAME_PATTERN = re.compile(r"weights|best|optimizer \d+")


class EvaluationRecord(msgspec.Struct, frozen=True):
    """The metrics at one validation."""

    stage: int
    step: int
    """Counted over all stages."""
    seconds: float
    metrics: dict[str, float]
    """The mean of each training metric since the previous record, and the validation scores."""


class ShortenedStage(msgspec.Struct, frozen=True):
    """A stage that the `minutes` budget gave fewer steps than its recipe asks for."""

    name: str
    step_count: int
    requested_step_count: int


class TrainerState(msgspec.Struct, forbid_unknown_fields=True):
    """Batches and random numbers are derived from the seed and these counters, so no RNG state is stored."""

    stage: int = 0
    step: int = 0
    """Completed steps of the current stage."""
    steps: int = 0
    """Total steps of the current stage. 0 until the stage is scheduled."""
    validations: int = 0
    """The number of validations scheduled for the current stage, evenly spaced over `steps`."""
    earlier_steps: int = 0
    """The sum of the steps of all completed stages."""
    seconds: float = 0.0
    """Training time up to this checkpoint, over all stages and resumed runs. It counts against `minutes`."""
    unreported: dict[str, tuple[float, int]] = {}
    """The sum and the count of each training metric since the last record of `history`."""
    history: list[EvaluationRecord] = []
    shortened_stages: dict[int, ShortenedStage] = {}
    """By stage index."""


def write_checkpoint(
    output_directory: Path, state: TrainerState, tensor_groups: dict[str, TensorDict]
) -> None:
    tensors = {
        f"{group}/{name}": tensor
        for group, group_tensors in tensor_groups.items()
        for name, tensor in group_tensors.items()
    }
    write_tensors(
        output_directory / CHECKPOINT_FILE, tensors, {"progress": msgspec.json.encode(state).decode()}
    )


def read_checkpoint(output_directory: Path) -> tuple[TrainerState, dict[str, TensorDict]]:
    """Return the trainer's state and the tensors by group, or an initial state if there is no checkpoint."""
    file = output_directory / CHECKPOINT_FILE
    groups: defaultdict[str, TensorDict] = defaultdict(dict)
    if not file.exists():
        return TrainerState(), groups
    tensors, metadata = read_tensors(file)
    try:
        state = json.loads(metadata.get("progress", ""))
    except ValueError as error:
        raise CutlineError(f"{file}: damaged ({error})") from error
    if is_format_1(metadata):
        config = read_config(output_directory)
        tensors = migration.migrate_checkpoint(tensors, config.architecture, config.method)
        state = migration.migrate_trainer_state(state)
    for path, tensor in tensors.items():
        group, _, name = path.partition("/")
        if not _GROUP_NAME_PATTERN.fullmatch(group):
            raise CutlineError(f"{file}: unknown tensor {path!r}")
        groups[group][name] = tensor
    return convert_json(file, state, TrainerState), groups
