"""Show, Adapt and Tell (Chen, Liao, Chuang, Hsu, Fu and Sun, ICCV 2017): unpaired domain adaptation.

    domain critic   C_d(y)       target, source or generated
    pair critic     C_m(I, y)    paired, unpaired or generated; the paper trains it on source pairs
    R(I, y) = C_d(target) C_m(paired)        Q_t = the mean R of 3 rollouts from y_1..y_t
    loss = -sum_t (Q_t - Q_{t-1}) log p(y_t | y_<t, I)        y is sampled for a target image

The critics and the captioner are updated alternately. At inference, Q decides between the two most likely
tokens when their probabilities are close.

The captioner is first trained with cross-entropy on the target sentences, or it would never sample their
words. By default, SigLIP pairs them with images (pseudo-labels). With `seeding=False`, the pairs are random.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from cutline.data.dataset import Example
from cutline.decoding.decoder import LogitsProcessor
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.encoders.features import ImageFeatures
from cutline.errors import CutlineError
from cutline.layers.discriminators import CNNDiscriminator, ImageTextDiscriminator
from cutline.layers.feature_normalization import FeatureStandardizer
from cutline.methods.base import WordLevelDecoder
from cutline.metrics.cider import compute_cider
from cutline.metrics.pairs import CandidateReferencePairs
from cutline.models.caption_model import AutoregressiveModel
from cutline.text.ptb import tokenize_lines
from cutline.text.vocabulary import Vocabulary
from cutline.training import adversarial
from cutline.training.composite_reward import create_composite_reward, get_reward_names, parse_reward_terms
from cutline.training.config import NonNegativeFloat, SmallPositiveInt
from cutline.training.cross_entropy import compute_likelihood_loss
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.guidance_model import GuidanceModel
from cutline.training.method import MethodSpec, ProvidedInputs
from cutline.training.policy_gradient import RewardFunction, compute_monte_carlo_loss
from cutline.training.pseudo_labeling import assign_pseudo_captions
from cutline.training.rewards import tokenize_references
from cutline.training.rollouts import RolloutPrefix, sample_rollouts
from cutline.training.stages import FitStage, OptimizationStage, Stage, StepMetrics
from cutline.training.validation import ReferenceFreeMetric

_CRITIC_NAMES = ("domain", "pair")
_CAPTIONS_PER_IMAGE = 5
_SINKHORN_BALANCE = 0.95
_NEIGHBOR_COUNT = 20


class AdaptationCritics(GuidanceModel):
    default_option_overrides: ClassVar = {"lookahead": 0.15}

    def __init__(self, vocabulary: Vocabulary, encoder: PretrainedImageEncoder, hidden_size: int) -> None:
        super().__init__(vocabulary, encoder, hidden_size)
        self.domain_critic = CNNDiscriminator(len(vocabulary), max(2, hidden_size // 4), class_count=3)
        self.pair_critic = ImageTextDiscriminator(self.feature_dim, len(vocabulary), hidden_size)
        # In the order of `_CRITIC_NAMES`. Only trained critics are used at inference.
        self.trained_mask = torch.nn.Buffer(torch.zeros(len(_CRITIC_NAMES), dtype=torch.bool))

    def create_rewards(self) -> dict[str, RewardFunction]:
        return {
            "domain": adversarial.create_discriminator_reward(self.domain_critic),
            "pair": adversarial.create_pair_discriminator_reward(
                self.pair_critic, self.normalize_pooled_features
            ),
        }

    def create_logits_processor(
        self, model: AutoregressiveModel[Any], features: Tensor, options: Options
    ) -> LogitsProcessor:
        rewards = self.create_rewards()
        critics = [
            rewards[name]
            for name, is_trained in zip(_CRITIC_NAMES, self.trained_mask, strict=True)
            if is_trained
        ]
        return CriticPlanningProcessor(model, features, critics, options.lookahead)


class CriticPlanningProcessor:
    """Swaps the logprobs of the top two tokens if they are close and the second has the higher Q.

    They are close if their probabilities differ by less than `probability_margin`.
    """

    def __init__(
        self,
        model: AutoregressiveModel[Any],
        features: Tensor,
        critics: Sequence[RewardFunction],
        probability_margin: float,
    ) -> None:
        self._model = model
        self._batch = Batch(features, [], [], [])
        self._critics = critics
        self._probability_margin = probability_margin
        self._image_indices = list(range(len(features)))

    def __call__(self, active_hypotheses: Sequence[Hypothesis], logprobs: Tensor) -> Tensor:
        """Return the logit biases to add to `logprobs`, `(hypotheses, vocab_size)`."""
        self._image_indices = [self._image_indices[hypothesis.state_row] for hypothesis in active_hypotheses]
        logit_biases = torch.zeros_like(logprobs)
        special_token_ids = torch.tensor(
            sorted(self._model.tokenizer.special_token_ids), device=logprobs.device
        )
        top_logprobs, top_token_ids = logprobs.index_fill(1, special_token_ids, -torch.inf).topk(2)
        margins = top_logprobs[:, 0].exp() - top_logprobs[:, 1].exp()
        close_rows = (margins < self._probability_margin).nonzero()[:, 0]
        if not len(close_rows) or not self._critics:
            return logit_biases

        prefixes = []
        for row in close_rows.tolist():
            for token_id in top_token_ids[row].tolist():
                token_ids = (*active_hypotheses[row].token_ids, token_id)
                prefixes.append(RolloutPrefix(self._image_indices[row], token_ids, len(token_ids)))
        q_values = self._estimate_q_values(prefixes).view(-1, 2)
        swap_rows = close_rows[q_values[:, 1] > q_values[:, 0]]
        swap_logprobs = top_logprobs[swap_rows]
        logit_biases[swap_rows[:, None], top_token_ids[swap_rows]] = swap_logprobs.flip(1) - swap_logprobs
        return logit_biases

    def _estimate_q_values(self, prefixes: list[RolloutPrefix]) -> Tensor:
        """Return the reward of each prefix's rollout, which is greedy to keep inference deterministic."""
        rollouts = sample_rollouts(self._model, self._batch.features, prefixes, greedy=True)
        image_indices = [prefix.image_index for prefix in prefixes]
        rewards = [critic(rollouts, image_indices, self._batch) for critic in self._critics]
        return torch.stack(rewards).prod(dim=0)


class ShowAdaptTellRecipe(adversarial.AdversarialRecipe, frozen=True, kw_only=True):
    pseudo_label_init: Annotated[
        bool, "First train on pseudo-labelled pairs from the matcher. The paper does not."
    ] = True
    word_epochs: Annotated[
        NonNegativeFloat, "Without seeding: epochs on the new sentences, paired with random images."
    ] = 3.0
    reward: Annotated[str, "domain, pair, siglip, FILE.py:FUNCTION, or a mix of them."] = "domain*pair"
    num_rollouts: Annotated[SmallPositiveInt, "Monte Carlo rollouts per prefix."] = 3

    def __post_init__(self) -> None:
        parse_reward_terms(self.reward, _CRITIC_NAMES, allow_metrics=False)


def validate_inputs(recipe: ShowAdaptTellRecipe, provided_inputs: ProvidedInputs) -> None:
    if not (provided_inputs.has_initial_model and provided_inputs.has_text):
        raise CutlineError(
            "show-adapt-tell needs `start` with a trained model, and `text` with the new sentences."
        )
    if not (recipe.pseudo_label_init or provided_inputs.has_source):
        raise CutlineError(
            "with `seeding=False`, the pair critic needs `source`: the training data of the `start` model."
        )


def create_pseudo_labeled_examples(
    examples: Sequence[Example], training_data: TrainingData[ShowAdaptTellRecipe]
) -> list[Example]:
    """Return `examples`, each captioned with the target sentences that the matching model assigns to it."""
    inputs = training_data.auxiliary_inputs
    return assign_pseudo_captions(
        examples,
        inputs.unpaired_texts,
        inputs.load_embedding_store(training_data.recipe.matching_model),
        _CAPTIONS_PER_IMAGE,
        _SINKHORN_BALANCE,
        _NEIGHBOR_COUNT,
    )


def assign_random_captions(training_data: TrainingData[ShowAdaptTellRecipe]) -> list[Example]:
    """Return the training examples, each captioned with randomly chosen target sentences."""
    texts = training_data.auxiliary_inputs.unpaired_texts
    rng = np.random.default_rng(training_data.recipe.seed)
    text_indices = np.resize(rng.permutation(len(texts)), (len(training_data.examples), _CAPTIONS_PER_IMAGE))
    return [
        replace(example, captions=[texts[index] for index in indices])
        for example, indices in zip(training_data.examples, text_indices, strict=True)
    ]


def build_stages(
    model: WordLevelDecoder[Any], training_data: TrainingData[ShowAdaptTellRecipe]
) -> list[Stage]:
    recipe = training_data.recipe
    inputs = training_data.auxiliary_inputs
    critics = model.guidance_model
    assert isinstance(critics, AdaptationCritics)
    reward_names = get_reward_names(parse_reward_terms(recipe.reward, _CRITIC_NAMES))
    reward_function = create_composite_reward(recipe.reward, training_data, critics.create_rewards())

    source_data = replace(training_data, examples=inputs.source_examples)
    if recipe.pseudo_label_init:
        examples = create_pseudo_labeled_examples(training_data.examples, training_data)
        likelihood_data = replace(training_data, examples=examples)
        paired_data = likelihood_data
    else:
        examples = assign_random_captions(training_data)
        likelihood_data = replace(training_data, examples=examples).replace_recipe_fields(
            epochs=recipe.word_epochs
        )
        paired_data = source_data

    # Features are standardized per domain, so that a pair critic trained on the source transfers.
    paired_feature_norm = FeatureStandardizer(critics.feature_dim)
    paired_feature_norm.fit(ImageFeatures.from_packed(paired_data.get_sample_batch().features.cpu()))
    target_token_ids = [training_data.encode_target(text) for text in inputs.unpaired_texts]
    class_samplers = (
        adversarial.create_random_sampler(target_token_ids),
        adversarial.create_random_sampler(source_data.encode_all_captions()),
    )
    critic_phases = {
        "pair": adversarial.build_pair_critic_phase(
            critics.pair_critic,
            lambda features: critics.normalize_pooled_features(features, paired_feature_norm),
            model,
            paired_data,
        ),
        "domain": adversarial.build_sentence_critic_phase(
            "domain critic", critics.domain_critic, class_samplers, model, training_data
        ),
    }

    def initialize_critics() -> None:
        critics.feature_norm.fit(ImageFeatures.from_packed(training_data.get_sample_batch().features))
        trains_critics = bool(recipe.critic_epochs or recipe.reward_epochs)
        trained_mask = [trains_critics and name in reward_names for name in _CRITIC_NAMES]
        critics.trained_mask.copy_(torch.tensor(trained_mask))

    def compute_generator_loss(batch: Batch) -> StepMetrics:
        return compute_monte_carlo_loss(model.eval(), batch, reward_function, recipe.num_rollouts)

    stages: list[Stage] = [FitStage("scale", initialize_critics)]
    if likelihood_data.recipe.epochs:
        likelihood_stage = OptimizationStage(
            "words",
            partial(compute_likelihood_loss, model, likelihood_data),
            model.get_decoder_parameters(),
            likelihood_data,
            # Validation cannot select among weights trained on random pairs, so the last ones are kept.
            is_pretraining=not recipe.pseudo_label_init,
        )
        stages.append(likelihood_stage)
    active_phases = [phase for name, phase in critic_phases.items() if name in reward_names]
    stages += adversarial.build_adversarial_stages(
        compute_generator_loss, active_phases, model, training_data
    )
    return stages


def create_validation_metric(
    model: WordLevelDecoder[Any], training_data: TrainingData[ShowAdaptTellRecipe]
) -> ReferenceFreeMetric:
    """Return CIDEr with each validation image's pseudo-labels as its references."""
    # The assignment is balanced over all images, so the training images take part in it.
    all_examples = create_pseudo_labeled_examples(
        [*training_data.validation_examples, *training_data.examples], training_data
    )
    validation_examples = all_examples[: len(training_data.validation_examples)]
    digests = [example.digest for example in validation_examples]
    references = dict(zip(digests, tokenize_references(validation_examples), strict=True))

    def compute_score(examples: Sequence[Example], texts: Sequence[str]) -> float:
        pairs = CandidateReferencePairs(
            tokenize_lines(texts), [references[example.digest] for example in examples]
        )
        return compute_cider(pairs).compute_corpus_scores()["CIDEr"]

    return ReferenceFreeMetric("Matched CIDEr", compute_score)


METHOD = MethodSpec(
    None,
    ShowAdaptTellRecipe(epochs=8, learning_rate=2e-3),
    build_stages,
    caption_requirement="unused",
    accepted_inputs=("text", "source"),
    guidance_model_class=AdaptationCritics,
    validate_inputs=validate_inputs,
    create_validation_metric=create_validation_metric,
)
