"""Adversarial training: discriminators (critics) as rewards, and the phases that train them."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import torch
from torch import Tensor, nn

from cutline.decoding.hypothesis import Hypothesis
from cutline.layers.discriminators import ImageTextDiscriminator
from cutline.layers.sentence_encoder import TokenSequences
from cutline.training.config import NonNegativeFloat, PositiveFloat, Recipe, SmallPositiveInt
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.policy_gradient import RewardFunction
from cutline.training.rollouts import RolloutPrefix, sample_rollouts
from cutline.training.stages import AlternatingStage, Objective, OptimizationStage, Phase, Stage, StepMetrics
from cutline.training.trainable_model import TrainableAutoregressiveModel

T = TypeVar("T")

ImageEmbeddingFunction = Callable[[Tensor], Tensor]
"""Maps packed image features to the image embeddings that a critic takes."""


class AdversarialRecipe(Recipe, frozen=True, kw_only=True):
    matching_model: Annotated[
        str, "The image-text scorer: siglip, or a trained model that supports retrieval."
    ] = "siglip"
    critic_epochs: Annotated[NonNegativeFloat, "Epochs of critic pretraining."] = 2.0
    critic_learning_rate: Annotated[PositiveFloat, "Learning rate of the critics."] = 2e-3
    critic_steps: Annotated[SmallPositiveInt, "Steps of each critic per generator step."] = 1
    reward_epochs: Annotated[
        NonNegativeFloat, "Epochs of training the generator on its reward. 0 skips this stage."
    ] = 2.0
    reward_learning_rate: Annotated[PositiveFloat, "Learning rate of the generator in that stage."] = 2e-4


def create_discriminator_reward(critic: nn.Module) -> RewardFunction:
    """Return a reward: the probability that the sentence classifier `critic` gives to class 0."""

    def compute_rewards(captions: Sequence[Hypothesis], image_indices: Sequence[int], batch: Batch) -> Tensor:
        logits: Tensor = critic.eval()([caption.token_ids for caption in captions])
        return logits.softmax(dim=1)[:, 0]

    return compute_rewards


def create_pair_discriminator_reward(
    critic: ImageTextDiscriminator, embed_images: ImageEmbeddingFunction
) -> RewardFunction:
    """Return a reward: the probability that `critic` classifies an image and its caption as a real pair."""

    def compute_rewards(captions: Sequence[Hypothesis], image_indices: Sequence[int], batch: Batch) -> Tensor:
        token_ids = [caption.token_ids for caption in captions]
        logits: Tensor = critic.eval()(embed_images(batch.features), token_ids)  # (images, captions, classes)
        return logits[list(image_indices), range(len(captions))].softmax(dim=1)[:, 0]

    return compute_rewards


def build_sentence_critic_phase(
    name: str,
    critic: nn.Module,
    class_samplers: Sequence[Callable[[int], TokenSequences]],
    generator: TrainableAutoregressiveModel[Any],
    training_data: TrainingData[AdversarialRecipe],
) -> OptimizationStage:
    """Return a phase that trains `critic` to classify sentences.

    `class_samplers[i](count)` returns `count` sentences of class i. The last class is `generator`'s samples.
    """

    def compute_loss(batch: Batch) -> StepMetrics:
        generated = _sample_captions(generator, batch)
        sentences_by_class = [*(sampler(len(generated)) for sampler in class_samplers), generated]
        logits = critic.train()([sentence for sentences in sentences_by_class for sentence in sentences])
        return _compute_classification_metrics(logits.split(list(map(len, sentences_by_class))))

    return _build_critic_phase(name, compute_loss, critic, training_data)


def build_pair_critic_phase(
    critic: ImageTextDiscriminator,
    embed_images: ImageEmbeddingFunction,
    generator: TrainableAutoregressiveModel[Any],
    paired_data: TrainingData[AdversarialRecipe],
) -> OptimizationStage:
    """Return a phase that trains `critic` to classify pairs as real, mismatched or generated.

    A reference caption forms a mismatched pair with every other image of the batch.
    """

    def compute_loss(batch: Batch) -> StepMetrics:
        generated = _sample_captions(generator, batch)
        logits = critic.train()(embed_images(batch.features), [*batch.caption_token_ids, *generated])
        reference_logits, generated_logits = logits.tensor_split([len(batch.caption_token_ids)], dim=1)
        is_paired = torch.arange(len(generated))[:, None] == torch.tensor(batch.image_indices)
        is_paired = is_paired.to(logits.device)  # (images, references)
        return _compute_classification_metrics(
            [reference_logits[is_paired], reference_logits[~is_paired], generated_logits.diagonal().T]
        )

    return _build_critic_phase("pair critic", compute_loss, critic, paired_data)


def create_random_sampler(items: Sequence[T]) -> Callable[[int], list[T]]:
    """Return a function that samples `count` of `items` with replacement, or none if `items` is empty."""

    def sample_items(count: int) -> list[T]:
        if not items:
            return []
        return [items[index] for index in torch.randint(len(items), (count,)).tolist()]

    return sample_items


def build_adversarial_stages(
    generator_objective: Objective,
    critic_phases: Sequence[OptimizationStage],
    generator: TrainableAutoregressiveModel[Any],
    training_data: TrainingData[AdversarialRecipe],
) -> list[Stage]:
    """Return a stage that pretrains the critics, and one that alternates between generator and critics."""
    recipe = training_data.recipe
    stages: list[Stage] = []
    if critic_phases and recipe.critic_epochs:
        stages.append(AlternatingStage("critics", [Phase(stage, 1) for stage in critic_phases]))
    if recipe.reward_epochs:
        generator_phase = OptimizationStage(
            "writer",  # Prefixes the metric names that checkpoints store.
            generator_objective,
            generator.get_decoder_parameters(),
            training_data.create_reward_data(recipe.reward_epochs, recipe.reward_learning_rate),
            revert_if_not_improved=True,
        )
        phases = [Phase(generator_phase, 1), *(Phase(stage, recipe.critic_steps) for stage in critic_phases)]
        stages.append(AlternatingStage("adversarial training", phases))
    return stages


def _build_critic_phase(
    name: str, objective: Objective, critic: nn.Module, training_data: TrainingData[AdversarialRecipe]
) -> OptimizationStage:
    critic_data = training_data.replace_recipe_fields(
        epochs=training_data.recipe.critic_epochs, learning_rate=training_data.recipe.critic_learning_rate
    )
    return OptimizationStage(name, objective, list(critic.parameters()), critic_data, is_pretraining=True)


def _sample_captions(generator: TrainableAutoregressiveModel[Any], batch: Batch) -> TokenSequences:
    prefixes = [RolloutPrefix(image_index) for image_index in range(len(batch.features))]
    return [sample.token_ids for sample in sample_rollouts(generator.eval(), batch.features, prefixes)]


def _compute_classification_metrics(logits_by_class: Sequence[Tensor]) -> StepMetrics:
    """Return the class-balanced loss and accuracy. `logits_by_class[i]` holds the examples with label i."""
    losses = []
    accuracies = []
    for label, logits in enumerate(logits_by_class):
        if len(logits):
            losses.append(-logits.log_softmax(dim=1)[:, label].mean())
            accuracies.append((logits.argmax(dim=1) == label).float().mean())
    return {"loss": torch.stack(losses).mean(), "accuracy": torch.stack(accuracies).mean()}
