"""Nearest neighbors with consensus (Devlin, Gupta, Girshick, Mitchell and Zitnick, 2015).

The pool is the captions of the k training images nearest to the image. The output is the caption c with the
highest

    score(c) = mean of the m largest CIDEr(c, c') over the other c' in the pool

The same score can re-rank any other model's captions (Mao et al., 2015).
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.nbest import create_text_hypothesis, filter_and_rank
from cutline.decoding.options import MAX_WORDS, Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.dynamic_buffers import DynamicBufferModule, JsonBuffer
from cutline.methods.base import WordLevelModel
from cutline.metrics.arrays import FloatArray
from cutline.metrics.cider import DocumentFrequencies, compute_similarities
from cutline.metrics.pairs import CandidateReferencePairs
from cutline.retrieval.scorer import ImageTextScorer
from cutline.text.ptb import tokenize_lines
from cutline.text.vocabulary import Vocabulary, normalize_caption
from cutline.training.config import BaseConfig, PositiveInt, Recipe, SmallPositiveInt
from cutline.training.dataloader import TrainingData
from cutline.training.method import MethodSpec, build_no_stages
from cutline.training.rewards import tokenize_references

_MIN_IMAGES_PER_NEIGHBOR = 20  # Limits the neighbors to about 1/20 of a small training set.
_MAX_POOL_SIZE = 500


class RetrievalConfig(BaseConfig, frozen=True, kw_only=True):
    num_neighbors: Annotated[SmallPositiveInt, "Number (k) of nearest images to take captions from."] = 20
    consensus_size: Annotated[
        PositiveInt, "Number (m) of most similar captions that a caption's score is averaged over."
    ] = 100


class RetrievalModel(WordLevelModel, DynamicBufferModule, ImageTextScorer):
    config_class = RetrievalConfig
    supports_warm_start = False

    def __init__(
        self, config: RetrievalConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        self.image_embeddings: Tensor = nn.Buffer(torch.zeros(0))
        self.captions = JsonBuffer()  # [texts, PTB-tokenized texts], each indexed by image and caption.

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        super().initialize_from_data(training_data)
        self.image_embeddings = torch.cat(
            [
                self._compute_unit_embeddings(batch.features)
                for batch in training_data.iter_sequential_batches()
            ]
        )
        texts = [list(map(normalize_caption, example.captions)) for example in training_data.examples]
        self.captions.write_json([texts, tokenize_references(training_data.examples)])

    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        results = []
        for row, (texts, tokenized_pool) in enumerate(self._find_caption_pools(features)):
            similarities = self._compute_similarities(tokenized_pool, tokenized_pool)
            np.fill_diagonal(similarities, 0)
            hypotheses = list(map(create_text_hypothesis, texts))
            scores = self._compute_consensus_scores(similarities)
            results.append(filter_and_rank(hypotheses, scores, options.get_row_options(row)))
        return results

    def compute_score_matrix(self, features: Tensor, texts: Sequence[str]) -> Tensor:
        tokenized_texts = tokenize_lines(texts)
        return torch.tensor(
            [
                self._compute_consensus_scores(self._compute_similarities(tokenized_texts, tokenized_pool))
                for _, tokenized_pool in self._find_caption_pools(features)
            ]
        )

    def get_default_options(self, detail: bool = False) -> Options:
        return super().get_default_options(detail).apply_overrides(beam=1, max_length=MAX_WORDS)

    def _compute_unit_embeddings(self, features: Tensor) -> Tensor:
        return nn.functional.normalize(self.normalize_features(features).pooled)

    def _find_caption_pools(self, features: Tensor) -> list[tuple[list[str], list[str]]]:
        """Return the captions of each image's neighbors, nearest first, as texts and as tokenized texts."""
        max_neighbors = 1 + len(self.image_embeddings) // _MIN_IMAGES_PER_NEIGHBOR
        similarities = self._compute_unit_embeddings(features) @ self.image_embeddings.T
        top_indices = similarities.topk(min(self.config.num_neighbors, max_neighbors)).indices
        texts, tokenized_texts = self._decoded_captions
        pools = []
        for neighbor_indices in top_indices.tolist():
            pool = [text for index in neighbor_indices for text in texts[index]]
            tokenized_pool = [text for index in neighbor_indices for text in tokenized_texts[index]]
            pools.append((pool[:_MAX_POOL_SIZE], tokenized_pool[:_MAX_POOL_SIZE]))
        return pools

    def _compute_similarities(self, candidates: Sequence[str], pool: Sequence[str]) -> FloatArray:
        """Return the CIDEr similarities (candidates, pool) of tokenized texts."""
        pairs = CandidateReferencePairs(candidates, [pool], np.zeros(len(candidates), np.int64))
        return compute_similarities(pairs, self._document_frequencies).reshape(len(candidates), -1)

    def _compute_consensus_scores(self, similarity_matrix: FloatArray) -> list[float]:
        top_similarities = np.sort(similarity_matrix, axis=1)[:, -self.config.consensus_size :]
        return list(top_similarities.mean(axis=1).tolist())

    @cached_property
    def _decoded_captions(self) -> list[list[list[str]]]:
        return list(self.captions.read_json())

    @cached_property
    def _document_frequencies(self) -> DocumentFrequencies:
        _, tokenized_texts = self._decoded_captions
        return DocumentFrequencies.from_pairs(CandidateReferencePairs([], tokenized_texts))


METHOD = MethodSpec(RetrievalModel, Recipe(), build_no_stages)
