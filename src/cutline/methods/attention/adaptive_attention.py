"""Knowing When to Look (Lu, Xiong, Parikh and Socher, CVPR 2017): attention with a visual sentinel.

x_t = [e_{t-1}; v]        h_t, c_t = LSTM(x_t)
s_t = sigmoid(W x_t + U h_{t-1}) * tanh(c_t)                       the visual sentinel
[alpha_t; beta_t] = softmax([add(a_k, h_t) for each k; w . tanh(W_s s_t + W_h h_t)])
p_t = softmax(W (beta_t s_t + sum_k alpha_tk a_k + h_t))

beta_t is the attention weight that goes to the sentinel instead of the regions a_k.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.attention import AdditiveAttention, AttentionMemory
from cutline.layers.lstm import LSTMCell, LSTMState
from cutline.layers.state import BatchedState
from cutline.methods.base import AttentionConfig, WordLevelDecoder
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import Recipe
from cutline.training.method import MethodSpec


@dataclass(frozen=True)
class AdaptiveAttentionState(BatchedState):
    lstm_state: LSTMState
    image_embedding: Tensor
    memory: AttentionMemory


class AdaptiveAttention(WordLevelDecoder[AdaptiveAttentionState]):
    config_class = AttentionConfig

    def __init__(
        self, config: AttentionConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        hidden_size = config.hidden_size
        self.region_projection = nn.Sequential(nn.Linear(self.feature_dim, hidden_size), nn.ReLU())
        self.image_projection = nn.Sequential(nn.Linear(self.feature_dim, hidden_size), nn.ReLU())
        self.lstm = LSTMCell(2 * hidden_size, hidden_size)
        self.sentinel_gate = nn.Linear(3 * hidden_size, hidden_size)
        self.sentinel_key = nn.Linear(hidden_size, config.attention_size)
        self.attention = AdditiveAttention(hidden_size, hidden_size, config.attention_size)

    def init_state(self, features: Tensor, options: Options) -> AdaptiveAttentionState:
        image_features = self.normalize_and_drop_features(features)
        regions = self.dropout(self.region_projection(image_features.regions))
        memory = self.attention.precompute_memory(regions, image_features.region_mask)
        image_embedding = self.dropout(self.image_projection(image_features.pooled))
        return AdaptiveAttentionState(self.lstm.create_zero_state(len(features)), image_embedding, memory)

    def decode_step(
        self, token_ids: Tensor, state: AdaptiveAttentionState
    ) -> DecoderOutput[AdaptiveAttentionState]:
        inputs = [self.dropout(self.embed_tokens(token_ids[:, 0])), state.image_embedding]
        lstm_state = self.lstm(inputs, state.lstm_state)
        gate = self.sentinel_gate(torch.cat([*inputs, state.lstm_state.h], dim=1)).sigmoid()
        sentinel = gate * lstm_state.c.tanh()

        region_scores = self.attention.compute_scores(lstm_state.h, state.memory)
        sentinel_score = self.attention.score_extra_key(self.sentinel_key(sentinel), lstm_state.h)
        weights = torch.cat([region_scores, sentinel_score], dim=1).softmax(dim=1)
        alpha, beta = weights.tensor_split([-1], dim=1)
        context = beta.to(sentinel.dtype) * sentinel + state.memory.compute_context(alpha)
        extras = {"attention": alpha[:, None], "sentinel": beta}
        return DecoderOutput((context + lstm_state.h)[:, None], replace(state, lstm_state=lstm_state), extras)


METHOD = MethodSpec(AdaptiveAttention, Recipe())
