"""The training loop of every method: mixed precision, scheduling, validation and checkpoints."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from cutline.errors import CutlineError
from cutline.storage.checkpoint import (
    EvaluationRecord,
    ShortenedStage,
    TensorDict,
    read_checkpoint,
    write_checkpoint,
)
from cutline.storage.model_directory import WEIGHTS_FILE, write_tensors
from cutline.training import schedule
from cutline.training.config import Recipe
from cutline.training.distributed import DistributedContext
from cutline.training.malloc_tuning import reuse_freed_memory
from cutline.training.monitor import TrainingMonitor
from cutline.training.optimizer import MasterWeights, MuonAdamW, get_hidden_matrices
from cutline.training.stages import AlternatingStage, FitStage, Stage, to_alternating_stage
from cutline.training.trainable_model import TrainableModel
from cutline.training.validation import MIN_ROWS_PER_IMAGE, Validator

log = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 30.0

_CALIBRATION_TIME_FRACTION = 0.03
_MAX_CALIBRATION_SECONDS = 6.0
_CALIBRATION_IMAGE_COUNT = 64
_MAX_WEIGHT_MAGNITUDE = 1e6  # Larger weights give NaN within a step or two.


class Trainer:
    """Runs a method's stages, resuming from the checkpoint in `output_directory` if there is one.

    The weights file in `output_directory` holds the weights that `Validator.select_best_record` selects, and
    `model` ends with them. They are the best so far with early stopping, which by default needs 30 validation
    images, and otherwise normally the latest. With `can_revert_to_initial_weights`, `model` is validated
    before step 0, so that its initial weights can be selected too.
    """

    def __init__(
        self,
        model: TrainableModel,
        stages: Sequence[Stage],
        validator: Validator,
        recipe: Recipe,
        output_directory: Path,
        distributed: DistributedContext,
        can_revert_to_initial_weights: bool = False,
    ) -> None:
        self._model = model
        self._validator = validator
        self._recipe = recipe
        self._output_directory = output_directory
        self._distributed = distributed
        self._can_revert_to_initial_weights = can_revert_to_initial_weights
        # An `OptimizationStage` becomes an `AlternatingStage` with one phase, so that one loop runs both.
        self._stages = [
            stage if isinstance(stage, FitStage) else to_alternating_stage(stage) for stage in stages
        ]
        # Deduplicated: two stages may share a critic, and a checkpoint can hold each tensor only once.
        auxiliary_modules = dict.fromkeys(
            phase.stage.auxiliary_modules
            for stage in self._stages
            if isinstance(stage, AlternatingStage)
            for phase in stage.phases
        )
        self._all_modules = nn.ModuleList([model, *auxiliary_modules]).to(model.device_config.device)
        self._state, self._checkpoint_tensors = read_checkpoint(output_directory)
        self._monitor = TrainingMonitor(output_directory, validator, silent=not distributed.is_main_process)
        self._best_weights: TensorDict = self._checkpoint_tensors.pop("best", {})
        self._initial_weights: TensorDict = {}
        if can_revert_to_initial_weights:
            self._initial_weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        self._start_time = time.monotonic() - self._state.seconds
        self._last_checkpoint_time = time.monotonic()

    def run_stages(self) -> tuple[EvaluationRecord, float]:
        """Run the remaining stages. Return the record of the saved model, and the total training seconds."""
        reuse_freed_memory()
        state = self._state
        if "weights" in self._checkpoint_tensors:
            self._all_modules.load_state_dict(self._checkpoint_tensors.pop("weights"))
            log.info("Resuming from step %d.", state.earlier_steps + state.step)
        for stage in self._stages[state.stage :]:
            if isinstance(stage, FitStage):
                self._set_seed()
                self._all_modules.eval()
                with torch.no_grad():
                    stage.function()
            else:
                self._run_optimization_stage(stage)
            state.stage += 1
            state.earlier_steps += state.step
            state.step = state.steps = 0

        last_stage = self._stages[-1]
        if isinstance(last_stage, FitStage) or last_stage.is_pretraining:  # Neither validates by itself.
            weights = MasterWeights(self._all_modules, self._model.device_config.dtype)
            with self._monitor.track_stage("validation", state):
                self._run_validation(weights)
            weights.restore_full_precision()
        self._write_weights(self._model.state_dict())
        best_record = self._validator.select_best_record(self._get_stage_records(state.history[-1].stage))
        return best_record, self._get_elapsed_seconds()

    def get_budget_warning(self) -> str:
        """Return the warning for all stages that `minutes` has shortened so far, or ""."""
        return schedule.format_budget_warning(self._recipe.max_minutes, self._state.shortened_stages.values())

    def _run_optimization_stage(self, stage: AlternatingStage) -> None:
        state = self._state
        weights = MasterWeights(self._all_modules, self._model.device_config.dtype)
        if not state.steps:  # A resumed stage has its schedule from the checkpoint.
            state.steps, state.validations = self._compute_schedule(stage, weights)
        requested_step_count = schedule.compute_requested_step_count(stage)
        if state.steps < requested_step_count:
            shortened_stage = ShortenedStage(stage.name, state.steps, requested_step_count)
            state.shortened_stages[state.stage] = shortened_stage
            log.warning(schedule.format_budget_warning(self._recipe.max_minutes, [shortened_stage]))
        optimizers = self._create_optimizers(stage, weights)
        for index, optimizer in enumerate(optimizers):
            optimizer.load_state_dict(self._checkpoint_tensors.pop(f"optimizer {index}", {}))

        with self._monitor.track_stage(stage.name, state):
            if (self._can_revert_to_initial_weights and not state.history) or (
                stage.revert_if_not_improved and not state.step
            ):
                self._run_validation(weights)
            while state.step < state.steps and (stage.is_pretraining or not self._should_stop_early()):
                lr_scale = schedule.compute_lr_scale(state.step, state.steps)
                metrics = self._run_step(stage, optimizers, state.step, state.step / state.steps, lr_scale)
                state.step += 1
                self._accumulate_metrics(metrics)
                self._monitor.report_step(metrics)
                is_validation_step = schedule.should_validate(state.step, state.steps, state.validations)
                if is_validation_step and stage.is_pretraining:
                    self._record_metrics({})
                    self._report_validation([], is_best=False)
                elif is_validation_step:
                    self._run_validation(weights)
                if is_validation_step or self._is_checkpoint_due():
                    self._write_checkpoint(weights, optimizers)

        if state.step < state.steps:
            log.info(
                "Stopped early: no improvement in %d validations.", self._validator.early_stopping_patience
            )
        if stage.revert_if_not_improved:
            record_count = len(self._get_stage_records(state.stage))
            if self._count_validations_since_best() == record_count - 1:
                log.warning("Stage %r did not improve the validation scores, so it is undone.", stage.name)
        if not stage.is_pretraining:
            weights.load_state_dict(self._best_weights, self._model)
        weights.restore_full_precision()

    def _create_optimizers(self, stage: AlternatingStage, weights: MasterWeights) -> list[MuonAdamW]:
        hidden_matrices = get_hidden_matrices(self._all_modules)
        return [
            MuonAdamW(
                phase.stage.parameters,
                hidden_matrices,
                weights,
                phase.stage.training_data.recipe,
                self._distributed,
            )
            for phase in stage.phases
        ]

    def _run_step(
        self,
        stage: AlternatingStage,
        optimizers: list[MuonAdamW],
        step: int,
        stage_progress: float,
        lr_scale: float,
    ) -> dict[str, float]:
        """Run one optimizer step at `lr_scale` times the peak learning rate, and return its metrics."""
        phase_index, batch_index = stage.locate_step(step)
        phase_stage = stage.phases[phase_index].stage
        self._set_seed(step)
        self._all_modules.train()
        batch = phase_stage.training_data.get_batch(batch_index, self._distributed, stage_progress)
        metrics = phase_stage.objective(batch)
        learning_rate = lr_scale * phase_stage.training_data.recipe.learning_rate
        is_finite = optimizers[phase_index].backward_and_step(metrics["loss"], learning_rate)
        if not is_finite:
            raise self._create_divergence_error(step + 1, "the loss or its gradient is not finite")
        for buffer in phase_stage.auxiliary_modules.buffers():
            self._distributed.all_reduce_mean(buffer)
        prefix = f"{phase_stage.name} " if len(stage.phases) > 1 else ""
        return {prefix + name: value.item() for name, value in metrics.items()}

    def _compute_schedule(self, stage: AlternatingStage, weights: MasterWeights) -> tuple[int, int]:
        """Return the stage's step count and validation count, reduced to fit `max_minutes` if that is set."""
        requested_step_count = schedule.compute_requested_step_count(stage)
        if self._recipe.max_minutes is None:
            return requested_step_count, schedule.VALIDATIONS_PER_STAGE
        remaining_stage_count = sum(
            isinstance(other, AlternatingStage) for other in self._stages[self._state.stage :]
        )
        start_seconds = self._get_elapsed_seconds()
        stage_seconds = (60 * self._recipe.max_minutes - start_seconds) / remaining_stage_count
        calibration_seconds = min(_MAX_CALIBRATION_SECONDS, _CALIBRATION_TIME_FRACTION * stage_seconds)

        saved_weights = weights.clone_state_dict()
        step_seconds = self._measure_step_seconds(stage, weights, calibration_seconds)
        validation_seconds = 0.0 if stage.is_pretraining else self._measure_validation_seconds()
        weights.load_state_dict(saved_weights)

        budget_seconds = start_seconds + stage_seconds - self._get_elapsed_seconds()
        if self._can_revert_to_initial_weights:
            budget_seconds -= validation_seconds  # For the validation before step 0.
        return self._distributed.broadcast_object(
            schedule.fit_schedule_to_budget(
                budget_seconds, requested_step_count, step_seconds, validation_seconds
            )
        )

    def _measure_step_seconds(
        self, stage: AlternatingStage, weights: MasterWeights, duration: float
    ) -> float:
        """Train for `duration` seconds and at least two cycles, and return the time per step."""
        optimizers = self._create_optimizers(stage, weights)
        timestamps = [self._get_elapsed_seconds()]
        while self._distributed.broadcast_object(
            len(timestamps) < 3 or timestamps[-1] - timestamps[0] < duration
        ):
            first_step = (len(timestamps) - 1) * stage.steps_per_cycle
            for step in range(first_step, first_step + stage.steps_per_cycle):
                self._run_step(stage, optimizers, step, stage_progress=0.5, lr_scale=0.5)
            timestamps.append(self._get_elapsed_seconds())
        timestamps = timestamps[len(timestamps) // 2 :]  # The first steps are slow, while kernels are chosen.
        return (timestamps[-1] - timestamps[0]) / (len(timestamps) - 1) / stage.steps_per_cycle

    def _measure_validation_seconds(self) -> float:
        """Return the time of a full validation, extrapolated from a few images."""
        image_count = len(self._validator.examples)
        validation_batch_size = self._model.max_decoder_rows // MIN_ROWS_PER_IMAGE
        # At most half a batch, because the measurement counts against `minutes`.
        sample_count = min(image_count, _CALIBRATION_IMAGE_COUNT, validation_batch_size // 2)
        start_seconds = self._get_elapsed_seconds()
        self._all_modules.eval()
        self._validator.evaluate_model(sample_count)
        return (self._get_elapsed_seconds() - start_seconds) * image_count / max(sample_count, 1)

    def _run_validation(self, weights: MasterWeights) -> None:
        """Validate the current weights, update the best weights, and write those to the weights file."""
        state = self._state
        self._all_modules.eval()
        scores, captions = self._validator.evaluate_model()
        self._record_metrics(scores)
        self._check_divergence(weights, scores)
        best_record = self._validator.select_best_record(self._get_stage_records(state.stage))
        is_best = best_record is state.history[-1]
        if is_best:
            self._best_weights = weights.clone_state_dict(self._model)
        elif self._can_revert_to_initial_weights and not best_record.step:
            self._best_weights = self._initial_weights
        if self._validator.has_collapsed(state.history[-1]):
            log.warning(
                "The model has collapsed to a few captions. Earlier weights without collapse are preferred."
            )
        self._write_weights(self._best_weights)
        self._report_validation(captions, is_best)

    def _accumulate_metrics(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            total, count = self._state.unreported.get(name, (0.0, 0))
            self._state.unreported[name] = total + value, count + 1

    def _record_metrics(self, scores: dict[str, float]) -> None:
        """Append a record of `scores` and of the mean training metrics since the previous record."""
        state = self._state
        means = {name: total / count for name, (total, count) in state.unreported.items()}
        state.unreported = {}
        global_step = state.earlier_steps + state.step
        state.history.append(
            EvaluationRecord(state.stage, global_step, self._get_elapsed_seconds(), means | scores)
        )

    def _report_validation(self, captions: Sequence[str], is_best: bool) -> None:
        with self._distributed.synchronize_errors():
            self._monitor.report_validation(self._state.history, captions, is_best)

    def _get_stage_records(self, stage_index: int) -> list[EvaluationRecord]:
        """Return the records of a stage, including that of the initial model in a warm start."""
        return [
            record
            for record in self._state.history
            if record.stage == stage_index or (self._can_revert_to_initial_weights and not record.step)
        ]

    def _count_validations_since_best(self) -> int:
        records = self._get_stage_records(self._state.stage)
        if not records:
            return 0
        return len(records) - 1 - records.index(self._validator.select_best_record(records))

    def _check_divergence(self, weights: MasterWeights, scores: dict[str, float]) -> None:
        if not all(tensor.abs().max() < _MAX_WEIGHT_MAGNITUDE for tensor in weights.master_tensors.values()):
            cause = f"a weight is NaN or has a magnitude of {_MAX_WEIGHT_MAGNITUDE:g} or more"
            raise self._create_divergence_error(self._state.step, cause)
        for name, score in scores.items():
            if math.isnan(score):
                raise self._create_divergence_error(self._state.step, f"the validation {name} is NaN")

    def _create_divergence_error(self, stage_step: int, cause: str) -> CutlineError:
        global_step = self._state.earlier_steps + stage_step
        if (self._output_directory / WEIGHTS_FILE).exists():
            advice = "The last saved model is kept. Train into another `out` with a lower `learning_rate`."
        else:
            advice = "Train again with a lower `learning_rate`."
        return CutlineError(
            f"{self._output_directory}: training diverged at step {global_step}: {cause}. {advice}"
        )

    def _should_stop_early(self) -> bool:
        # At the high learning rates of the first half, scores are a poor predictor of the final score.
        return (
            0 < self._validator.early_stopping_patience <= self._count_validations_since_best()
            and 2 * self._state.step >= self._state.steps
        )

    def _is_checkpoint_due(self) -> bool:
        """Decide by the clock of rank 0, so that all processes agree."""
        elapsed_seconds = time.monotonic() - self._last_checkpoint_time
        return self._distributed.broadcast_object(elapsed_seconds > CHECKPOINT_INTERVAL_SECONDS)

    def _write_weights(self, weights: TensorDict) -> None:
        with self._distributed.synchronize_errors():
            if self._distributed.is_main_process:
                write_tensors(self._output_directory / WEIGHTS_FILE, weights)

    def _write_checkpoint(self, weights: MasterWeights, optimizers: list[MuonAdamW]) -> None:
        self._state.seconds = self._get_elapsed_seconds()
        tensor_groups = {"weights": weights.get_state_dict(), "best": self._best_weights}
        for index, optimizer in enumerate(optimizers):
            tensor_groups[f"optimizer {index}"] = optimizer.get_state_dict()
        with self._distributed.synchronize_errors():
            if self._distributed.is_main_process:
                write_checkpoint(self._output_directory, self._state, tensor_groups)
        self._last_checkpoint_time = time.monotonic()

    def _set_seed(self, step: int | None = None) -> None:
        """Seed torch from the stage, step and rank, so that resuming needs no saved RNG state.

        Without `step`, every process gets the same seed.
        """
        step_and_rank = [] if step is None else [step, self._distributed.rank]
        # `SeedSequence` pads with zeros. Without the final 1, step 0 of rank 0 would equal `step=None`.
        seed_sequence = np.random.SeedSequence([self._recipe.seed, self._state.stage, *step_and_rank, 1])
        seed = int(seed_sequence.generate_state(1)[0])
        if self._model.device_config.device.type == "cpu":
            # `torch.manual_seed` formats a stack trace for each uninitialized accelerator, on every call.
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time
