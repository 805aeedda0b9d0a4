"""The multimodal RNN (Mao, Xu, Yang, Wang, Huang and Yuille, ICLR 2015): late fusion of the image.

e_t = two embedding layers        h_t = relu(U h_{t-1} + e_{t-1})
p_t = softmax(W 1.7159 tanh(2/3 (W e_{t-1} + W h_t + W v)))
"""

from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.state import BatchedState
from cutline.methods.base import WordDecoderConfig, WordLevelDecoder
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import Dimension, Recipe
from cutline.training.method import MethodSpec


class MultimodalRNNConfig(WordDecoderConfig, frozen=True, kw_only=True):
    hidden_size: Annotated[
        Dimension, "Size of the first embedding layer and the multimodal layer. The RNN has half this size."
    ] = 512


@dataclass(frozen=True)
class MultimodalRNNState(BatchedState):
    h: Tensor
    image_embedding: Tensor


class MultimodalRNN(WordLevelDecoder[MultimodalRNNState]):
    config_class = MultimodalRNNConfig

    def __init__(
        self, config: MultimodalRNNConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        rnn_size = config.hidden_size // 2
        self.second_embedding = nn.Linear(config.hidden_size, rnn_size)
        self.recurrence = nn.Linear(rnn_size, rnn_size, bias=False)
        self.language_projection = nn.Linear(2 * rnn_size, config.hidden_size)
        self.image_projection = nn.Linear(self.feature_dim, config.hidden_size, bias=False)

    def init_state(self, features: Tensor, options: Options) -> MultimodalRNNState:
        image_embedding = self.image_projection(self.normalize_and_drop_features(features).pooled)
        h = image_embedding.new_zeros(len(image_embedding), self.config.hidden_size // 2)
        return MultimodalRNNState(h, image_embedding)

    def decode_step(self, token_ids: Tensor, state: MultimodalRNNState) -> DecoderOutput[MultimodalRNNState]:
        word_embedding = self.second_embedding(self.dropout(self.embed_tokens(token_ids[:, 0])))
        h = (self.recurrence(state.h) + word_embedding).relu()
        fused = self.language_projection(torch.cat([word_embedding, h], dim=1)) + state.image_embedding
        hidden = 1.7159 * (2 / 3 * fused).tanh()
        return DecoderOutput(hidden[:, None], replace(state, h=h))


METHOD = MethodSpec(MultimodalRNN, Recipe(epochs=6, learning_rate=2e-3))
