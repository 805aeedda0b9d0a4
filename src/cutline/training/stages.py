"""The three types of training stage. A method is a model class and a list of stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from cutline.training.config import Recipe
from cutline.training.dataloader import Batch, TrainingData

StepMetrics = dict[str, Tensor]
"""Scalar tensors by name. "loss" is minimized, and all are logged."""

Objective = Callable[[Batch], StepMetrics]


@dataclass(frozen=True)
class FitStage:
    """Call a function that sets weights without gradients. Its result must be equal in every process."""

    name: str
    function: Callable[[], None]


@dataclass(frozen=True)
class OptimizationStage:
    """Minimize `objective` over `parameters` on batches of `training_data`. Other parameters are frozen."""

    name: str
    objective: Objective
    parameters: Sequence[nn.Parameter]
    training_data: TrainingData[Recipe]
    auxiliary_modules: nn.Module = field(default_factory=nn.Module)
    """State of the objective outside the model, such as a reward baseline. It is saved in checkpoints."""
    is_pretraining: bool = False
    """If True, it trains a module for later stages: it is not validated, and its last weights are kept."""
    revert_if_not_improved: bool = False
    """If True, validate before step 0, and restore those weights unless the metric improves."""


class Phase(NamedTuple):
    """One part of the cycle of an `AlternatingStage`."""

    stage: OptimizationStage
    step_count: int
    """The number of consecutive steps in each cycle."""


@dataclass(frozen=True)
class AlternatingStage:
    """Cycle through several optimization phases, as in GAN training. Each phase has its own optimizer."""

    name: str
    phases: Sequence[Phase]

    @property
    def is_pretraining(self) -> bool:
        return all(phase.stage.is_pretraining for phase in self.phases)

    @property
    def revert_if_not_improved(self) -> bool:
        return any(phase.stage.revert_if_not_improved for phase in self.phases)

    @property
    def steps_per_cycle(self) -> int:
        return sum(phase.step_count for phase in self.phases)

    def locate_step(self, step: int) -> tuple[int, int]:
        """Return the index of the phase that runs `step`, and how many steps that phase has run before."""
        cycle_count, offset = divmod(step, self.steps_per_cycle)
        phase_index = 0
        while offset >= self.phases[phase_index].step_count:
            offset -= self.phases[phase_index].step_count
            phase_index += 1
        return phase_index, cycle_count * self.phases[phase_index].step_count + offset


Stage = FitStage | OptimizationStage | AlternatingStage


def to_alternating_stage(stage: OptimizationStage | AlternatingStage) -> AlternatingStage:
    return stage if isinstance(stage, AlternatingStage) else AlternatingStage(stage.name, [Phase(stage, 1)])
