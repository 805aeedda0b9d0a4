"""From Captions to Visual Concepts and Back (Fang et al., CVPR 2015): four separately trained parts.

1. A noisy-OR detector scores words:  P_w = 1 - prod_k (1 - p_kw).  Words above their threshold form a set R.
2. A maximum-entropy language model gives p(w | history, R). A word is removed from R once it is generated.
3. Beam search collects an n-best list of the captions that cover most of R.
4. The list is reranked by a weighted sum of caption features. One is the cosine of a deep multimodal
   similarity model (DMSM). Minimum error rate training (MERT) fits the weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.nbest import rerank_by_score, select_nbest
from cutline.decoding.options import Options
from cutline.decoding.search import restrict_vocabulary, run_beam_search
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.encoders.features import Detection
from cutline.layers.dmsm import DMSM
from cutline.layers.ngrams import MAX_NGRAM_ORDER, NGramContext, NGramFeatures
from cutline.layers.state import BatchedState
from cutline.methods.base import AllRegionsConfig, compute_log_frequencies
from cutline.methods.concepts.concept_base import (
    ConceptDetectorMixin,
    ConceptRecipe,
    build_detector_pretraining_stage,
)
from cutline.metrics.arrays import FloatArray, compute_offsets
from cutline.metrics.bleu import compute_bleu
from cutline.metrics.pairs import CandidateReferencePairs
from cutline.retrieval.scorer import DualEncoder
from cutline.text.ptb import tokenize_lines
from cutline.text.vocabulary import EOS_TOKEN_ID, UNK_TOKEN_ID, Vocabulary
from cutline.training.config import Dimension, Fraction, PositiveFloat, PositiveInt, SmallPositiveInt
from cutline.training.cross_entropy import build_cross_entropy_stages
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.mert import run_mert
from cutline.training.method import MethodSpec
from cutline.training.ranking_losses import compute_contrastive_loss
from cutline.training.rewards import tokenize_references
from cutline.training.stages import FitStage, OptimizationStage, Stage, StepMetrics
from cutline.training.trainable_model import TrainableAutoregressiveModel

_FREQUENT_WORD_COUNT = 100
_MAX_COVERED_CONCEPTS = 10
_DMSM_LOGIT_SCALE = 10


class VisualConceptsConfig(AllRegionsConfig, frozen=True, kw_only=True):
    num_concepts: Annotated[Dimension, "Number of most frequent words that the detector learns."] = 1000
    threshold: Annotated[Fraction, "Held-out precision (tau) at which a word counts as detected."] = 0.5
    max_ngrams: Annotated[PositiveInt, "Maximum number of n-gram features."] = 150_000
    hidden_size: Annotated[Dimension, "Hidden size of the DMSM similarity model."] = 384
    beam_size: Annotated[SmallPositiveInt, "Beam size. Half as many captions are reranked."] = 40


@dataclass(frozen=True)
class VisualConceptsState(BatchedState):
    history: NGramContext
    remaining_concepts: Tensor
    """`(batch, concepts)`: P_w for the words in R, and 0 for the others."""


class VisualConcepts(ConceptDetectorMixin, TrainableAutoregressiveModel[VisualConceptsState], DualEncoder):
    config_class = VisualConceptsConfig
    pooling = "noisy-or"
    decoder_start_token_id = EOS_TOKEN_ID
    supports_warm_start = False

    def __init__(
        self, config: VisualConceptsConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        self.thresholds = nn.Buffer(torch.ones(len(self.detector.concept_token_ids)))
        # Columns: always added, added if the word is in R, added if R is empty.
        self.unigram_weights = nn.Parameter(torch.zeros(len(vocabulary), 3))
        # One weight applies if the n-gram's last word is not in R, and the other if it is.
        self.ngram_features = NGramFeatures(config.max_ngrams, weights_per_ngram=2)
        # The weights of the features [w in R] and log P_w.
        self.concept_weights = nn.Parameter(torch.tensor([2.0, 1.0]))
        self.dmsm = DMSM(self.feature_dim, config.hidden_size)
        # One weight per value of `_compute_rerank_features`. Until MERT has run, only the logprob counts.
        self.rerank_weights = nn.Buffer(torch.eye(6 + _MAX_COVERED_CONCEPTS)[0])

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        super().initialize_from_data(training_data)
        self.unigram_weights[:, 0] = compute_log_frequencies(training_data)
        self.ngram_features.fit(training_data.encode_all_captions())

    def get_pretrained_modules(self) -> list[nn.Module]:
        return [self.detector, self.dmsm]

    def compute_thresholded_probabilities(self, features: Tensor) -> Tensor:
        """Return P_w `(images, concepts)`, with 0 where it is below the concept's threshold."""
        probabilities = self.predict_concept_probabilities(self.normalize_and_drop_features(features))
        return probabilities * (probabilities >= self.thresholds)

    def get_detections(self, features: Tensor) -> list[Detection]:
        probabilities, indices = self.compute_thresholded_probabilities(features)[0].sort(descending=True)
        return [
            Detection(self.get_concept_name(index), probability)
            for index, probability in zip(indices.tolist(), probabilities.tolist(), strict=True)
            if probability > 0
        ]

    def init_state(self, features: Tensor, options: Options) -> VisualConceptsState:
        probabilities = self.compute_thresholded_probabilities(features)
        return VisualConceptsState(NGramContext.create_empty(probabilities, MAX_NGRAM_ORDER), probabilities)

    def decode_step(
        self, token_ids: Tensor, state: VisualConceptsState
    ) -> DecoderOutput[VisualConceptsState]:
        histories, history = state.history.append_tokens(token_ids)
        last_concept = self.detector.token_to_concept[history.token_ids[:, -1:]] - 1
        concept_indices = torch.arange(state.remaining_concepts.shape[1], device=last_concept.device)
        remaining_concepts = state.remaining_concepts * (last_concept != concept_indices)
        hidden = torch.cat([histories[:, 0], remaining_concepts], dim=1)
        return DecoderOutput(hidden[:, None], VisualConceptsState(history, remaining_concepts))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        history, remaining_probabilities = self.unpack_hidden(hidden)
        base_weights, remaining_weights, empty_weights = self.unigram_weights.float().T
        logits = base_weights.addcmul(~remaining_probabilities.any(dim=1, keepdim=True), empty_weights)
        rows, token_ids = remaining_probabilities.nonzero(as_tuple=True)
        concept_logits = (
            remaining_weights[token_ids]
            + self.concept_weights[0]
            + self.concept_weights[1] * remaining_probabilities[rows, token_ids].log()
        )
        logits = logits.index_put((rows, token_ids), concept_logits, accumulate=True)
        return self.ngram_features.forward(history, logits, remaining_probabilities > 0)

    def unpack_hidden(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the n-gram history, and `remaining_concepts` expanded to `(batch, vocab_size)`."""
        history, remaining_concepts = hidden.tensor_split([MAX_NGRAM_ORDER - 1], dim=1)
        # `token_to_concept` is 1-based: the added column 0 serves tokens that have no concept.
        padded_concepts = nn.functional.pad(remaining_concepts, (1, 0))
        return history.long(), padded_concepts.index_select(1, self.detector.token_to_concept)

    def embed_images(self, features: Tensor) -> Tensor:
        return self.dmsm.embed_images(self.normalize_and_drop_features(features).pooled)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self.dmsm.embed_texts(texts)

    def get_default_options(self, detail: bool = False) -> Options:
        return replace(super().get_default_options(detail), beam=self.config.beam_size)

    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        weights = self.rerank_weights.cpu().numpy()
        return [
            rerank_by_score(hypotheses, (rerank_features @ weights).tolist(), options)
            for hypotheses, rerank_features in self.generate_nbest_lists(features, options, sampling_keys)
        ]

    @torch.inference_mode()
    def generate_nbest_lists(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[tuple[list[Hypothesis], FloatArray]]:
        """Return each image's candidates, most likely first, and their `(candidates, features)` matrix."""
        # A keyword may be outside the restricted vocabulary, so it needs the unrestricted decoder.
        has_keyword = any(row_options.keyword for row_options in (options, *options.per_image_options))
        beams = run_beam_search(
            self if has_keyword else _RestrictedVocabularyDecoder(self), features, options, sampling_keys
        )
        max_candidates = max(options.n, options.beam_size // 2)
        detected_token_ids = [
            set(self.detector.concept_token_ids[probabilities > 0].tolist())
            for probabilities in self.compute_thresholded_probabilities(features)
        ]
        nbest_lists = []
        for beam, concept_token_ids, image_embedding in zip(
            beams, detected_token_ids, self.embed_images(features), strict=True
        ):
            ranked = select_nbest(beam, replace(options, n=options.beam_size, length_penalty=0))
            # Finished and truncated captions are not mixed in one list.
            ranked = [hypothesis for hypothesis in ranked if hypothesis.status is ranked[0].status]
            candidates = select_by_coverage(ranked, concept_token_ids, max_candidates)
            texts = [candidate.text for candidate in candidates]
            cosines = (self.embed_texts(texts) @ image_embedding).tolist() if texts else []
            rows = [
                _compute_rerank_features(candidate, rank, concept_token_ids, cosines[rank])
                for rank, candidate in enumerate(candidates)
            ]
            nbest_lists.append((candidates, np.reshape(rows, (-1, len(self.rerank_weights)))))
        return nbest_lists


@dataclass(frozen=True)
class _RestrictedVocabularyDecoder:
    """Allows only EOS, frequent words, words in R, and words that followed the last word in training."""

    model: VisualConcepts
    decoder_start_token_id: int = EOS_TOKEN_ID

    @property
    def tokenizer(self) -> Vocabulary:
        return self.model.vocabulary

    def init_state(self, features: Tensor, options: Options) -> VisualConceptsState:
        return self.model.init_state(features, options)

    def decode_step(
        self, token_ids: Tensor, state: VisualConceptsState
    ) -> DecoderOutput[VisualConceptsState]:
        return self.model.decode_step(token_ids, state)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        history, remaining_probabilities = self.model.unpack_hidden(hidden)
        rows, next_token_ids, _ = self.model.ngram_features.find_continuations(history, 2)
        allowed_mask = remaining_probabilities > 0
        allowed_mask[:, :_FREQUENT_WORD_COUNT] = True
        allowed_mask[rows, next_token_ids] = True
        logprobs = self.model.compute_logits(hidden).log_softmax(dim=1)
        return restrict_vocabulary(logprobs, allowed_mask, UNK_TOKEN_ID)


def select_by_coverage(
    hypotheses: list[Hypothesis], concept_token_ids: set[int], max_count: int
) -> list[Hypothesis]:
    """Return the `max_count` hypotheses that contain the most detected words, most likely first.

    This equals the paper's rule: require T detected words, and lower T until the list is full.
    """
    by_coverage = sorted(
        hypotheses,
        key=lambda hypothesis: (-_count_covered_concepts(hypothesis, concept_token_ids), -hypothesis.logprob),
    )
    return sorted(by_coverage[:max_count], key=lambda hypothesis: -hypothesis.logprob)


def _count_covered_concepts(hypothesis: Hypothesis, concept_token_ids: set[int]) -> int:
    return min(_MAX_COVERED_CONCEPTS, len(concept_token_ids.intersection(hypothesis.token_ids)))


def _compute_rerank_features(
    hypothesis: Hypothesis, rank: int, concept_token_ids: set[int], cosine: float
) -> list[float]:
    length = len(hypothesis.token_ids)
    covered_count = _count_covered_concepts(hypothesis, concept_token_ids)
    indicators = [float(covered_count == count) for count in range(1 + _MAX_COVERED_CONCEPTS)]
    return [hypothesis.logprob, length, hypothesis.logprob / length, math.log1p(rank), cosine, *indicators]


def calibrate_thresholds(model: VisualConcepts, training_data: TrainingData[Any]) -> None:
    """Set each concept's threshold to the lowest P_w whose precision on the tuning images reaches tau."""
    batch_probabilities = []
    batch_labels = []
    for batch in training_data.create_tuning_data().iter_sequential_batches(32):
        image_features = model.normalize_and_drop_features(batch.features)
        batch_probabilities.append(model.predict_concept_probabilities(image_features))
        batch_labels.append(model.detector.build_labels(batch.caption_token_ids, batch.image_indices))
    probabilities, order = torch.cat(batch_probabilities).sort(dim=0, descending=True)  # (images, concepts)
    labels = torch.cat(batch_labels).gather(0, order)
    precision = labels.cumsum(dim=0) / torch.ones_like(labels).cumsum(dim=0)
    tau = model.config.threshold
    thresholds = probabilities.where((precision >= tau) & labels.bool(), torch.inf).amin(dim=0)
    # With no positive label and no P_w of tau or more, precision is unknown: assume that P_w is calibrated.
    has_no_evidence = ~labels.any(dim=0) & (probabilities[0] < tau)
    model.thresholds.copy_(thresholds.masked_fill(has_no_evidence, tau))


def tune_rerank_weights(model: VisualConcepts, training_data: TrainingData[Any]) -> None:
    """Fit `model.rerank_weights` with MERT, to maximize corpus BLEU-4 on the tuning images."""
    tuning_data = training_data.create_tuning_data()
    options = model.get_default_options()
    nbest_lists = []
    for batch in tuning_data.iter_sequential_batches(8):
        nbest_lists += model.generate_nbest_lists(batch.features, options)
    sizes = np.array([len(candidates) for candidates, _ in nbest_lists])
    pairs = CandidateReferencePairs(
        tokenize_lines(candidate.text for candidates, _ in nbest_lists for candidate in candidates),
        tokenize_references(tuning_data.examples),
        np.repeat(np.arange(len(sizes)), sizes),
    )
    bleu_statistics = compute_bleu(pairs)
    # Candidate indices (images, max size). A shorter list is padded by repetition; an empty one is dropped.
    indices = compute_offsets(sizes)[:, None] + np.arange(sizes.max()) % np.maximum(sizes, 1)[:, None]
    indices = indices[sizes > 0]
    rerank_features = np.concatenate([list_features for _, list_features in nbest_lists])
    weights = run_mert(
        rerank_features[indices],
        bleu_statistics.values[indices],
        lambda sums: bleu_statistics.compute_scores(sums)["Bleu_4"],
        model.rerank_weights.cpu().numpy(),
        tuning_data.recipe.seed,
    )
    model.rerank_weights.copy_(torch.from_numpy(weights))


class VisualConceptsRecipe(ConceptRecipe, frozen=True, kw_only=True):
    dmsm_epochs: Annotated[PositiveFloat, "Training epochs of DMSM, at the detector's learning rate."] = 5.0


def build_stages(model: VisualConcepts, training_data: TrainingData[VisualConceptsRecipe]) -> list[Stage]:
    def compute_dmsm_loss(batch: Batch) -> StepMetrics:
        logits = _DMSM_LOGIT_SCALE * model.compute_score_matrix(batch.features, batch.texts)
        return {"loss": compute_contrastive_loss(logits, batch.image_indices)}

    recipe = training_data.recipe
    dmsm_data = training_data.replace_recipe_fields(
        epochs=recipe.dmsm_epochs,
        learning_rate=recipe.detector_learning_rate,
        optimizer="muon",
        weight_decay=0.1,
    )
    dmsm_parameters = list(model.dmsm.parameters())
    return [
        build_detector_pretraining_stage(model, training_data),
        FitStage("thresholds", lambda: calibrate_thresholds(model, training_data)),
        OptimizationStage("DMSM", compute_dmsm_loss, dmsm_parameters, dmsm_data, is_pretraining=True),
        *build_cross_entropy_stages(model, training_data),
        FitStage("MERT", lambda: tune_rerank_weights(model, training_data)),
    ]


METHOD = MethodSpec(
    VisualConcepts,
    VisualConceptsRecipe(
        epochs=3, optimizer="adamw", learning_rate=0.04, weight_decay=0, label_smoothing=0, patience=0
    ),
    build_stages,
)
