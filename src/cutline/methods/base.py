"""Base classes and configs for the methods that build a word vocabulary from their training data."""

from dataclasses import replace
from itertools import chain
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import LogitsProcessor, StateT
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.decoding.options import MAX_WORDS, Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.encoders.features import BOX_DIM, ImageFeatures, sample_regions
from cutline.errors import CutlineError
from cutline.layers.dropout import Dropout
from cutline.layers.feature_normalization import FeatureStandardizer
from cutline.layers.output_head import OutputHead
from cutline.text.sentences import format_sentence
from cutline.text.vocabulary import EOS_TOKEN_ID, UNK_TOKEN_ID, Vocabulary
from cutline.training.config import BaseConfig, Dimension, DropoutRate
from cutline.training.dataloader import TrainingData
from cutline.training.trainable_model import TrainableAutoregressiveModel, TrainableModel

_CPU_MAX_DECODER_ROWS = 384
_MAX_SAMPLED_TEXTS = 5000


class FeatureConfig(BaseConfig, frozen=True, kw_only=True):
    feature_dropout: Annotated[DropoutRate, "Dropout rate for the image features."] = 0.25
    region_dropout: Annotated[DropoutRate, "Fraction of the regions dropped in each training step."] = 0.5


class AllRegionsConfig(FeatureConfig, frozen=True, kw_only=True):
    region_dropout: Annotated[DropoutRate, "Fraction of the regions dropped. Noisy-OR needs them all."] = 0.0


class WordDecoderConfig(FeatureConfig, frozen=True, kw_only=True):
    hidden_size: Annotated[Dimension, "Size of the word embeddings and hidden states."] = 256
    dropout: Annotated[DropoutRate, "Dropout rate for the hidden units."] = 0.2
    word_dropout: Annotated[DropoutRate, "Fraction of input words replaced by the unknown token."] = 0.3


class AttentionConfig(WordDecoderConfig, frozen=True, kw_only=True):
    attention_size: Annotated[Dimension, "Hidden size of the attention layer."] = 128


class WordLevelModel(TrainableModel):
    """A model with a word vocabulary built from the training captions, and standardized image features."""

    def __init__(self, config: Any, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        self.tokenizer = vocabulary
        self.feature_dim = encoder.shape[1] - BOX_DIM
        self.feature_norm = FeatureStandardizer(self.feature_dim)

    def normalize_and_drop_features(self, features: Tensor) -> ImageFeatures:
        """Return `normalize_features(features)`, with region and feature dropout in training mode."""
        image_features = self.normalize_features(self.drop_regions(features))
        dropout = Dropout(self.config.feature_dropout).train(self.training)
        return ImageFeatures(
            dropout(image_features.pooled), dropout(image_features.regions), image_features.boxes
        )

    def drop_regions(self, features: Tensor) -> Tensor:
        if self.training and self.config.region_dropout:
            return sample_regions(features, keep_fraction=1 - self.config.region_dropout)
        return features

    def normalize_features(self, features: Tensor) -> ImageFeatures:
        """Return the packed `features` unpacked and standardized, with the model's device and dtype."""
        model_tensor = next(self.parameters(), self.feature_norm.mean)  # Some models have no parameters.
        image_features: ImageFeatures = self.feature_norm(
            ImageFeatures.from_packed(features.to(model_tensor.device)), model_tensor.dtype
        )
        return image_features

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        self.feature_norm.fit(ImageFeatures.from_packed(training_data.get_sample_batch().features))

    def get_default_options(self, detail: bool = False) -> Options:
        if detail:
            raise CutlineError(
                "`detail=True` is for the pretrained model only. "
                "This model generates captions as detailed as its training captions."
            )
        max_length = min(MAX_WORDS, max(20, self.vocabulary.max_caption_words))
        options = Options(beam=3, length_penalty=0.5, max_length=max_length)
        if self.styles:  # Without `no_repeat`, styled captions tend to repeat the sentence.
            options = replace(options, emphasis=3.5, no_repeat=3)
        if self.guidance_model:
            options = replace(options, **self.guidance_model.default_option_overrides)
        return options

    def encode_caption(self, caption: str) -> list[int]:
        return self.vocabulary.encode_with_unknown(caption)

    def format_caption(self, hypothesis: Hypothesis, options: Options) -> str:
        is_truncated = hypothesis.status is HypothesisStatus.TRUNCATED
        return format_sentence(
            self.vocabulary.capitalize_sentences(hypothesis.text),
            capitalize=False,
            end_punctuation="" if is_truncated else self.vocabulary.end_punctuation,
        )

    @property
    def max_decoder_rows(self) -> int:
        return _CPU_MAX_DECODER_ROWS if self.device_config.device.type == "cpu" else 8 * _CPU_MAX_DECODER_ROWS


class WordLevelDecoder(WordLevelModel, TrainableAutoregressiveModel[StateT]):
    """Provides the token embedding and the LM head. A subclass implements `init_state` and `decode_step`."""

    decoder_start_token_id = EOS_TOKEN_ID

    def __init__(self, config: Any, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        self.lm_head = OutputHead(config.hidden_size, len(vocabulary))
        self.token_embedding = nn.Parameter(0.3 * torch.randn_like(self.lm_head.weight))
        self.dropout = Dropout(config.dropout)

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        """Return the embeddings (..., hidden) of `token_ids`, with word dropout in training mode."""
        token_ids = token_ids.clamp(min=0).to(self.lm_head.weight.device)  # `PAD_TOKEN_ID` is negative.
        if self.training:
            is_dropped = torch.rand_like(token_ids, dtype=torch.float32) < self.config.word_dropout
            token_ids = token_ids.masked_fill(is_dropped & (token_ids != EOS_TOKEN_ID), UNK_TOKEN_ID)
        return self.lookup_embeddings(token_ids)

    def lookup_embeddings(self, token_ids: Tensor) -> Tensor:
        return nn.functional.embedding(token_ids, self.token_embedding)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(self.dropout(hidden))
        return logits

    def create_logits_processor(self, features: Tensor, options: Options) -> LogitsProcessor | None:
        if self.guidance_model and options.lookahead:
            return self.guidance_model.create_logits_processor(self, features, options)
        return None

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        super().initialize_from_data(training_data)
        # Starting from the unigram distribution saves the steps that it would take to learn it.
        self.lm_head.bias.copy_(compute_log_frequencies(training_data))


def compute_log_frequencies(training_data: TrainingData[Any]) -> Tensor:
    """Return each token's log frequency in a sample of the training text, centered to a mean of 0."""
    unpaired_texts = training_data.auxiliary_inputs.unpaired_texts[:_MAX_SAMPLED_TEXTS]
    if unpaired_texts:
        sequences = list(map(training_data.encode_target, unpaired_texts))
    else:
        sequences = training_data.get_sample_batch().caption_token_ids
    token_ids = torch.tensor(list(chain.from_iterable(sequences)))
    log_counts = (token_ids.bincount(minlength=len(training_data.model.tokenizer)) + 0.5).log()
    return log_counts - log_counts.mean()
