"""Actor-critic with an embedding reward (Ren, Wang, Zhang, Lv and Li, CVPR 2017). Three networks:

    reward    r = cos(W v, LSTM(y))                  trained with a ranking loss, and then frozen
    policy    Show and Tell, or the model given as `start`
    value     val(I, prefix) = MLP(W v, LSTM(prefix)), trained to predict r

    loss = sum_t [-(r - val_t) log p(y_t) + (r - val_t)^2 / 2]

Unlike the paper's, the embedding has a second, tf-idf component: see `layers/tfidf_regression.py`.

Curriculum round i applies that loss to the last 2i words of each caption, and XE to the rest. At inference,
beam search scores each next word by  lambda log p(w | prefix) + (1 - lambda) val(I, prefix + w).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from cutline.data.dataset import Example
from cutline.decoding.hypothesis import Hypothesis
from cutline.encoders.features import ImageFeatures
from cutline.errors import CutlineError
from cutline.methods.base import WordLevelDecoder
from cutline.methods.recurrent.show_tell import ShowTell
from cutline.methods.rl.value_network import EmbeddingCritic
from cutline.text.vocabulary import EOS_TOKEN_ID
from cutline.training.composite_reward import create_composite_reward, get_reward_names, parse_reward_terms
from cutline.training.config import NonNegativeFloat, PositiveFloat, Recipe, SmallPositiveInt
from cutline.training.cross_entropy import build_cross_entropy_stages
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec, ProvidedInputs
from cutline.training.policy_gradient import RewardFunction, compute_weighted_nll
from cutline.training.ranking_losses import compute_hinge_ranking_loss
from cutline.training.rollouts import RolloutPrefix, sample_rollouts
from cutline.training.stages import FitStage, OptimizationStage, Stage, StepMetrics
from cutline.training.validation import ReferenceFreeMetric, predict_examples

_RANKING_MARGIN = 0.2
_WORDS_PER_ROUND = 2


class ActorCriticRecipe(Recipe, frozen=True, kw_only=True):
    reward: Annotated[str, "embedding, siglip, a metric, FILE.py:FUNCTION, or a mix of them."] = "embedding"
    embedding_epochs: Annotated[NonNegativeFloat, "Training epochs of the embedding."] = 5.0
    value_epochs: Annotated[NonNegativeFloat, "Pretraining epochs of the value network."] = 3.0
    reward_epochs: Annotated[
        NonNegativeFloat, "Epochs of joint training of the policy and the value network. 0 skips it."
    ] = 2.0
    reward_learning_rate: Annotated[PositiveFloat, "Learning rate of joint training."] = 2e-4
    reward_weight: Annotated[PositiveFloat, "Weight of the policy gradient, relative to cross-entropy."] = (
        20.0
    )
    num_rounds: Annotated[SmallPositiveInt, "Number of curriculum rounds."] = 4

    def __post_init__(self) -> None:
        parse_reward_terms(self.reward, ["embedding"])

    @property
    def needs_no_captions(self) -> bool:
        """Whether every reward term is SigLIP or a user function."""
        reward_names = get_reward_names(parse_reward_terms(self.reward, ["embedding"]))
        return all(name == "siglip" or ":" in name for name in reward_names)


def validate_inputs(recipe: ActorCriticRecipe, provided_inputs: ProvidedInputs) -> None:
    if provided_inputs.has_captions:
        return
    if not (provided_inputs.has_initial_model and recipe.needs_no_captions):
        raise CutlineError(
            "without captions, actor-critic needs `start` with a trained model, and `reward='siglip'`."
        )


def get_critic(model: WordLevelDecoder[Any]) -> EmbeddingCritic:
    assert isinstance(model.guidance_model, EmbeddingCritic)
    return model.guidance_model


def create_reward(
    model: WordLevelDecoder[Any], training_data: TrainingData[ActorCriticRecipe]
) -> RewardFunction:
    return create_composite_reward(
        training_data.recipe.reward, training_data, {"embedding": get_critic(model).compute_reward}
    )


def add_pseudo_captions(
    model: WordLevelDecoder[Any], training_data: TrainingData[ActorCriticRecipe]
) -> list[Example]:
    """Return the examples, with the initial policy's caption added to each one that has none.

    The curriculum takes its forced prefixes from these captions.
    """
    uncaptioned_examples = [example for example in training_data.examples if not example.captions]
    options = model.get_default_options().apply_overrides(lookahead=0)
    predictions = predict_examples(model.eval(), uncaptioned_examples, training_data.read_features, options)
    return [
        example if example.captions else replace(example, captions=[next(predictions).caption])
        for example in training_data.examples
    ]


def _build_embedding_stages(
    critic: EmbeddingCritic, captioned_data: TrainingData[ActorCriticRecipe]
) -> list[Stage]:
    """Return the stages that fit the tf-idf component and the learned component of the embedding."""

    def fit_tfidf_regressor() -> None:
        captions = captioned_data.encode_all_captions()
        batches = (
            (critic.normalize_pooled_features(batch.features)[batch.image_indices], batch.caption_token_ids)
            for batch in captioned_data.iter_sequential_batches()
        )
        critic.tfidf_regressor.fit(captions, batches, len(captioned_data.examples))
        critic.mean_length.fill_(sum(map(len, captions)) / len(captions))

    def compute_ranking_loss(batch: Batch) -> StepMetrics:
        image_embeddings = critic.image_projection(critic.normalize_pooled_features(batch.features))
        text_embeddings = critic.text_encoder(batch.caption_token_ids)
        image_embeddings = nn.functional.normalize(image_embeddings.float())
        text_embeddings = nn.functional.normalize(text_embeddings.float())
        cosines = image_embeddings @ text_embeddings.T
        return {"loss": compute_hinge_ranking_loss(cosines, batch.image_indices, _RANKING_MARGIN)}

    parameters = [*critic.image_projection.parameters(), *critic.text_encoder.parameters()]
    embedding_data = captioned_data.replace_recipe_fields(epochs=captioned_data.recipe.embedding_epochs)
    return [
        FitStage("word match", fit_tfidf_regressor),
        OptimizationStage("embedding", compute_ranking_loss, parameters, embedding_data, is_pretraining=True),
    ]


def _build_reward_stages(
    model: WordLevelDecoder[Any],
    training_data: TrainingData[ActorCriticRecipe],
    reward_function: RewardFunction,
) -> list[Stage]:
    """Return the stages that pretrain the value network, and then train it jointly with the policy."""
    recipe = training_data.recipe
    critic = get_critic(model)

    def run_episodes(
        batch: Batch, prefixes: list[RolloutPrefix]
    ) -> tuple[list[Hypothesis], Tensor, Tensor, Tensor]:
        """Return the rollouts, their rewards, the advantage r - val at each position, and a mask.

        The mask excludes padding and positions inside the forced prefix.
        """
        rollouts = sample_rollouts(model.eval(), batch.features, prefixes)
        rewards = reward_function(rollouts, batch.image_indices, batch).to(model.device_config.device)
        pooled_features = critic.normalize_pooled_features(batch.features)[batch.image_indices]
        critic.value_network.train()
        values, token_mask = critic.compute_values(
            pooled_features, [rollout.token_ids for rollout in rollouts]
        )
        prefix_lengths = torch.tensor([[prefix.length] for prefix in prefixes])
        is_sampled = torch.arange(token_mask.shape[1]) >= prefix_lengths
        return rollouts, rewards, rewards[:, None] - values, token_mask & is_sampled.to(token_mask.device)

    def compute_value_loss(batch: Batch) -> StepMetrics:
        _, _, advantages, mask = run_episodes(batch, [RolloutPrefix(index) for index in batch.image_indices])
        return {"loss": advantages[mask].square().mean()}

    def compute_joint_loss(batch: Batch) -> StepMetrics:
        round_number = 1 + int(batch.progress * recipe.num_rounds)
        sampled_length = _WORDS_PER_ROUND * round_number + 1  # Including EOS.
        prefixes = [
            RolloutPrefix(image_index, tuple(token_ids), max(0, len(token_ids) - sampled_length))
            for image_index, token_ids in zip(batch.image_indices, batch.caption_token_ids, strict=True)
        ]
        rollouts, rewards, advantages, mask = run_episodes(batch, prefixes)
        # A weight of 1 gives the forced prefix the cross-entropy loss.
        token_weights = (recipe.reward_weight * advantages.detach()).where(mask, 1.0)
        prefix_lengths = [prefix.length for prefix in prefixes]
        policy_loss = compute_weighted_nll(
            model, batch.features, rollouts, batch.image_indices, token_weights, prefix_lengths
        )
        squared_errors = advantages[mask].square()
        loss = policy_loss + squared_errors.sum() / (2 * len(rollouts))
        return {"loss": loss, "reward": rewards.mean(), "value error": squared_errors.mean().sqrt()}

    value_parameters = list(critic.value_network.parameters())
    stages: list[Stage] = []
    if recipe.value_epochs:
        value_data = training_data.replace_recipe_fields(
            epochs=recipe.value_epochs, learning_rate=recipe.learning_rate / 2
        )
        stages.append(
            OptimizationStage("value", compute_value_loss, value_parameters, value_data, is_pretraining=True)
        )
    if recipe.reward_epochs:
        joint_data = training_data.create_reward_data(recipe.reward_epochs, recipe.reward_learning_rate)
        parameters = [*model.get_decoder_parameters(), *value_parameters]
        stages.append(
            OptimizationStage(
                "joint", compute_joint_loss, parameters, joint_data, revert_if_not_improved=True
            )
        )
    return stages


def build_stages(model: WordLevelDecoder[Any], training_data: TrainingData[ActorCriticRecipe]) -> list[Stage]:
    recipe = training_data.recipe
    critic = get_critic(model)
    is_warm_start = training_data.auxiliary_inputs.is_warm_start
    captioned_data = replace(
        training_data, examples=[example for example in training_data.examples if example.captions]
    )
    if is_warm_start and recipe.needs_no_captions:
        policy_data = replace(training_data, examples=add_pseudo_captions(model, training_data))
    else:
        policy_data = captioned_data
    reward_function = create_reward(model, policy_data)

    def fit_feature_norm() -> None:
        critic.feature_norm.fit(ImageFeatures.from_packed(policy_data.get_sample_batch().features))

    stages: list[Stage] = [FitStage("scale", fit_feature_norm)]
    if recipe.embedding_epochs and captioned_data.examples:
        stages += _build_embedding_stages(critic, captioned_data)
    if not is_warm_start:
        stages += build_cross_entropy_stages(model, policy_data)
    return stages + _build_reward_stages(model, policy_data, reward_function)


def create_validation_metric(
    model: WordLevelDecoder[Any], training_data: TrainingData[ActorCriticRecipe]
) -> ReferenceFreeMetric | None:
    """Return the mean reward as the metric if no validation image has a caption, and otherwise None."""
    if any(example.captions for example in training_data.validation_examples):
        return None

    def compute_mean_reward(examples: Sequence[Example], texts: Sequence[str]) -> float:
        indices = list(range(len(examples)))
        reward_function = create_reward(model, replace(training_data, examples=examples))
        captions = [Hypothesis(0, (*model.encode_caption(text), EOS_TOKEN_ID), text) for text in texts]
        batch = Batch(training_data.read_features(examples), indices, [], [])
        return float(reward_function(captions, indices, batch).mean())

    return ReferenceFreeMetric("held-out reward", compute_mean_reward)


METHOD = MethodSpec(
    ShowTell,
    ActorCriticRecipe(epochs=6),
    build_stages,
    caption_requirement="optional",
    guidance_model_class=EmbeddingCritic,
    validate_inputs=validate_inputs,
    create_validation_metric=create_validation_metric,
)
