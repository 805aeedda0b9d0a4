"""The base class of decoders that use the prior in `layers/word_prior.py`."""

from typing import Annotated, Any

import torch
from torch import Tensor

from cutline.decoding.decoder import StateT
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.encoders.features import ImageFeatures
from cutline.layers.word_prior import WordPrior
from cutline.methods.base import WordDecoderConfig, WordLevelDecoder
from cutline.retrieval.word_embeddings import compute_word_embeddings, has_text_tower
from cutline.text.vocabulary import Vocabulary
from cutline.training.stages import FitStage


class WordPriorConfig(WordDecoderConfig, frozen=True, kw_only=True):
    word_prior: Annotated[bool, "Use the encoder's text embeddings as a word prior, if it is SigLIP."] = True


class WordPriorDecoder(WordLevelDecoder[StateT]):
    """`decode_step` must append the image's `compute_word_similarities` to each hidden state."""

    def __init__(self, config: Any, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        has_prior = config.word_prior and has_text_tower(encoder)
        self.word_prior = (
            WordPrior(len(vocabulary), self.feature_dim, config.hidden_size) if has_prior else None
        )

    def compute_word_similarities(self, features: Tensor) -> Tensor:
        """Return the image-word similarities (images, vocab_size), or (images, 0) without a word prior."""
        if not self.word_prior:
            return self.lm_head.weight.new_zeros(len(features), 0)
        pooled_mean = self.feature_norm.mean[0]
        pooled = ImageFeatures.from_packed(features).pooled.to(pooled_mean.device)
        return self.word_prior.compute_word_similarities(pooled - pooled_mean)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        hidden, word_similarities = torch.tensor_split(hidden, [self.config.hidden_size], dim=1)
        hidden = self.dropout(hidden)
        logits: Tensor = self.lm_head(hidden)
        if self.word_prior:
            logits = logits + self.word_prior.compute_logits(hidden, word_similarities)
        return logits

    def build_word_prior_stages(self) -> list[FitStage]:
        word_prior = self.word_prior
        if not word_prior:
            return []
        # Computed outside the stage so that, like the image features, it does not count against `minutes`.
        # A resumed run reads the embeddings from the cache.
        word_embeddings = compute_word_embeddings(self.vocabulary.tokens, self.encoder)
        return [FitStage("word prior", lambda: word_prior.set_word_embeddings(word_embeddings))]
