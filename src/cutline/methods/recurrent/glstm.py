"""Guiding Long-Short Term Memory (Jia, Gavves, Fernando and Tuytelaars, ICCV 2015).

Show and Tell, with a guidance vector q in all four gates at every step:  W x + U h + W_q q.  q is one of

    img    the image vector
    emb    its projection into a CCA space fitted to images and the TF-IDF vectors of their captions
    ret    the bag of words of the 15 nearest training captions in that space

Finished hypotheses are ranked by log p / f(l), where f is a function of their length l.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.nbest import rerank_by_score
from cutline.decoding.options import Options
from cutline.decoding.search import run_beam_search
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.cca import CCA
from cutline.layers.dynamic_buffers import DynamicBufferModule
from cutline.layers.lstm import LSTMState
from cutline.layers.state import BatchedState
from cutline.layers.tfidf import MAX_TFIDF_VOCAB_SIZE, compute_idf, compute_tfidf, pad_sequences
from cutline.methods.recurrent.show_tell import ImageInitializedLSTM, ShowTellConfig
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import Dimension, Recipe
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec

_RETRIEVED_CAPTION_COUNT = 15

LengthNormalization = Literal["polynomial", "min-hinge", "max-hinge", "gaussian"]


class GuidedLSTMConfig(ShowTellConfig, frozen=True, kw_only=True):
    guide: Annotated[
        Literal["emb", "ret", "img"],
        "Guidance vector: emb (CCA embedding), ret (retrieved captions) or img (image vector).",
    ] = "emb"
    num_components: Annotated[Dimension, "Number of CCA components."] = 200
    length_normalization: Annotated[
        LengthNormalization, "Length normalization: polynomial, min-hinge, max-hinge or gaussian."
    ] = "polynomial"


class CCAIndex(DynamicBufferModule):
    """The joint image-text CCA space. With `guide="ret"`, it also stores the embedded training set."""

    def __init__(self, num_components: int) -> None:
        super().__init__()
        self.cca = CCA(num_components)
        self.idf: Tensor = nn.Buffer(torch.zeros(0))
        self.caption_token_ids: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.int32))
        self.caption_embeddings: Tensor = nn.Buffer(torch.zeros(0))
        self.caption_image_ids: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))
        self.image_embeddings: Tensor = nn.Buffer(torch.zeros(0))

    def retrieve_bag_of_words(self, query_embeddings: Tensor) -> Tensor:
        """Return the normalized word counts (images, terms) of the captions nearest to each query.

        Training mode excludes the query image's captions, because a test image has none in the index.
        """
        similarities = query_embeddings @ self.caption_embeddings.T
        if self.training:
            query_image_ids = (query_embeddings @ self.image_embeddings.T).argmax(dim=1, keepdim=True)
            similarities = similarities.masked_fill(self.caption_image_ids == query_image_ids, -torch.inf)
        top_indices = similarities.topk(min(_RETRIEVED_CAPTION_COUNT, len(self.caption_embeddings))).indices
        return compute_tfidf(self.caption_token_ids[top_indices].flatten(1), torch.ones_like(self.idf))


@dataclass(frozen=True)
class GuidedLSTMState(BatchedState):
    lstm_state: LSTMState
    guide: Tensor
    """W_q q, (batch, 4 * hidden)"""


class GuidedLSTM(ImageInitializedLSTM[GuidedLSTMState]):
    config_class = GuidedLSTMConfig

    def __init__(
        self, config: GuidedLSTMConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        guide_sizes = {"img": self.feature_dim, "emb": config.num_components, "ret": MAX_TFIDF_VOCAB_SIZE}
        self.guide_projection = nn.Linear(guide_sizes[config.guide], 4 * config.hidden_size, bias=False)
        nn.init.zeros_(self.guide_projection.weight)  # The initial model is equivalent to Show and Tell.
        self.cca_index = CCAIndex(config.num_components)
        # The mean and standard deviation of the training captions' lengths.
        self.length_statistics = nn.Buffer(torch.ones(2))

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        super().initialize_from_data(training_data)
        captions = training_data.encode_all_captions()
        std, mean = torch.std_mean(torch.tensor([float(len(caption)) for caption in captions]), correction=0)
        self.length_statistics.copy_(torch.stack([mean, std.clamp(min=1)]))
        if self.config.guide == "img":
            return
        self.cca_index.idf = compute_idf(captions).to(self.length_statistics)
        self.cca_index.cca.fit(map(self._compute_cca_inputs, training_data.iter_sequential_batches()))
        if self.config.guide == "ret":
            self._index_training_set(training_data, captions)

    def _compute_cca_inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each image's pooled vector, and the normalized sum of its captions' TF-IDF vectors."""
        caption_tfidf = compute_tfidf(pad_sequences(batch.caption_token_ids), self.cca_index.idf)
        image_indices = torch.tensor(batch.image_indices, device=caption_tfidf.device)
        image_tfidf = caption_tfidf.new_zeros(len(batch.features), caption_tfidf.shape[1])
        image_tfidf.index_add_(0, image_indices, caption_tfidf)
        return self.normalize_and_drop_features(batch.features).pooled, nn.functional.normalize(image_tfidf)

    def _index_training_set(self, training_data: TrainingData[Any], captions: list[list[int]]) -> None:
        index = self.cca_index
        index.caption_token_ids = pad_sequences(captions).to(index.caption_token_ids)
        index.caption_embeddings = torch.cat(
            [
                index.cca.project_texts(compute_tfidf(token_ids, index.idf))
                for token_ids in torch.split(index.caption_token_ids, 1024)
            ]
        )
        caption_counts = torch.tensor([len(example.captions) for example in training_data.examples])
        index.caption_image_ids = torch.repeat_interleave(caption_counts).to(index.caption_image_ids)
        index.image_embeddings = torch.cat(
            [
                index.cca.project_images(self.normalize_and_drop_features(batch.features).pooled)
                for batch in training_data.iter_sequential_batches()
            ]
        )

    def init_state(self, features: Tensor, options: Options) -> GuidedLSTMState:
        pooled = self.normalize_and_drop_features(features).pooled
        guide = self.guide_projection(self._compute_guide(pooled).to(pooled.dtype))
        return GuidedLSTMState(self.init_state_from_image(pooled, guide), guide)

    def _compute_guide(self, pooled: Tensor) -> Tensor:
        if self.config.guide == "img":
            return pooled
        guide = self.cca_index.cca.project_images(pooled)
        if self.config.guide == "ret":
            bag_of_words = self.cca_index.retrieve_bag_of_words(guide)
            guide = nn.functional.pad(bag_of_words, (0, MAX_TFIDF_VOCAB_SIZE - bag_of_words.shape[1]))
        return math.sqrt(self.config.num_components) * guide

    def decode_step(self, token_ids: Tensor, state: GuidedLSTMState) -> DecoderOutput[GuidedLSTMState]:
        word_embedding = self.dropout(self.embed_tokens(token_ids[:, 0]))
        lstm_state = self.lstm([word_embedding], state.lstm_state, state.guide)
        return DecoderOutput(lstm_state.h[:, None], replace(state, lstm_state=lstm_state))

    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        results = []
        for hypotheses in run_beam_search(self, features, options, sampling_keys):
            scores = [self.compute_normalized_score(hypothesis, options) for hypothesis in hypotheses]
            results.append(rerank_by_score(hypotheses, scores, options))
        return results

    def compute_normalized_score(self, caption: Hypothesis, options: Options) -> float:
        """Return log p / f(l), where `config.length_normalization` selects f."""
        length = len(caption.token_ids)
        mean, std = self.length_statistics.tolist()
        divisors: dict[str, float] = {
            "polynomial": length**options.length_penalty,
            "min-hinge": min(length, mean),
            "max-hinge": max(length, mean),
            "gaussian": math.exp(-min(((length - mean) / std) ** 2 / 2, 50)),
        }
        return caption.adjusted_logprob / divisors[self.config.length_normalization]


METHOD = MethodSpec(GuidedLSTM, Recipe(epochs=6))
