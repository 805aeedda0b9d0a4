"""The step count, validation steps and learning rate schedule of a stage."""

import math
from collections.abc import Iterable

from cutline.storage.checkpoint import ShortenedStage
from cutline.training.stages import AlternatingStage

VALIDATIONS_PER_STAGE = 10

_WARMUP_FRACTION = 0.08
_VALIDATION_TIME_FRACTION = 0.12
_BUDGET_SAFETY_FACTOR = 0.93  # Allows for saving, and for error in the measured step time.


def compute_requested_step_count(stage: AlternatingStage) -> int:
    """Return the stage's total steps without a time budget. Epochs refer to the data of its first phase."""
    first_phase = stage.phases[0]
    data = first_phase.stage.training_data
    if data.recipe.steps:
        return data.recipe.steps
    epoch_steps = math.ceil(data.recipe.epochs * len(data.examples) / data.batch_size)
    cycle_count = math.ceil(max(data.recipe.min_steps, epoch_steps) / first_phase.step_count)
    return cycle_count * stage.steps_per_cycle


def fit_schedule_to_budget(
    budget_seconds: float, max_steps: int, step_seconds: float, validation_seconds: float
) -> tuple[int, int]:
    """Return the step count and validation count that fit in `budget_seconds`. Each is at least 1."""
    max_validations = int(_VALIDATION_TIME_FRACTION * budget_seconds / max(validation_seconds, 1e-3))
    validation_count = max(1, min(VALIDATIONS_PER_STAGE, max_validations))
    training_seconds = _BUDGET_SAFETY_FACTOR * budget_seconds - validation_count * validation_seconds
    step_count = max(1, min(max_steps, int(training_seconds / step_seconds)))
    return step_count, validation_count


def format_budget_warning(minutes: float | None, stages: Iterable[ShortenedStage]) -> str:
    """Return the warning for the stages that `minutes` shortened, or "" if there are none."""
    counts = [
        f"{stage.step_count:,} of {stage.requested_step_count:,} steps ({stage.name})" for stage in stages
    ]
    if not counts:
        return ""
    return (
        f"`minutes={minutes:g}` shortens training to {', '.join(counts)}. "
        "The model may be undertrained, and generate repetitive or meaningless captions. "
        "For the full schedule, train into a new `out` with a larger `minutes`, or without it."
    )


def should_validate(step: int, step_count: int, validation_count: int) -> bool:
    """Return whether to validate after `step` steps. Validations are evenly spaced, and include the end."""
    return step * validation_count // step_count > (step - 1) * validation_count // step_count


def compute_lr_scale(step: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate: linear warmup to 1, then linear decay to 0."""
    warmup_steps = math.ceil(_WARMUP_FRACTION * step_count)
    return min((step + 1) / warmup_steps, (step_count - step) / max(step_count - warmup_steps, 1))
