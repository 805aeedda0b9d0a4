"""Maximum likelihood training on reference captions, with teacher forcing."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from cutline.models.teacher_forcing import TeacherForcingOutput, run_teacher_forcing
from cutline.training.config import Recipe
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.stages import OptimizationStage, Stage, StepMetrics
from cutline.training.trainable_model import TrainableAutoregressiveModel

PenaltyFunction = Callable[[TeacherForcingOutput, Batch], Tensor]
"""A term that a method adds to the loss, summed over the batch's captions."""


def compute_likelihood_loss(
    model: TrainableAutoregressiveModel[Any],
    training_data: TrainingData[Recipe],
    batch: Batch,
    penalty: PenaltyFunction | None = None,
) -> StepMetrics:
    """Return the cross-entropy plus `penalty`, divided by the number of target tokens.

        XE = -sum_t [(1 - e) log p(y_t | y_<t, I) + e mean_w log p(w | y_<t, I)]

    e is the recipe's `label_smoothing`, and w ranges over the vocabulary.
    """
    sampling_probability = training_data.recipe.scheduled_sampling * batch.progress
    outputs = run_teacher_forcing(
        model, batch.features, batch.caption_token_ids, batch.image_indices, sampling_probability
    )
    cross_entropy = compute_cross_entropy(outputs, training_data.recipe)
    penalty_per_token = penalty(outputs, batch) / len(outputs.targets) if penalty else 0
    return {"loss": cross_entropy + penalty_per_token, "cross-entropy": cross_entropy}


def compute_cross_entropy(outputs: TeacherForcingOutput, recipe: Recipe) -> Tensor:
    return nn.functional.cross_entropy(
        outputs.logits.float(), outputs.targets, label_smoothing=recipe.label_smoothing
    )


def build_cross_entropy_stages(
    model: TrainableAutoregressiveModel[Any],
    training_data: TrainingData[Recipe],
    penalty: PenaltyFunction | None = None,
    auxiliary_modules: nn.Module | None = None,
) -> list[Stage]:
    """Return the single stage of most methods, which maximizes the likelihood of the captions."""

    def compute_loss(batch: Batch) -> StepMetrics:
        return compute_likelihood_loss(model, training_data, batch, penalty)

    return [
        OptimizationStage(
            "likelihood",
            compute_loss,
            model.get_decoder_parameters(),
            training_data,
            auxiliary_modules or nn.Module(),
        )
    ]
