"""Show, Attend and Tell (Xu et al., ICML 2015), with soft attention.

h_0, c_0 = MLPs of mean_k a_k
alpha_t  = softmax_k add(a_k, h_{t-1})
z_t      = sigmoid(w . h_{t-1}) sum_k alpha_tk a_k          the scalar factor is the gate
h_t      = LSTM([e_{t-1}; z_t])
p_t      = softmax(W_o (e_{t-1} + W h_t + W z_t))           the deep output
loss     = XE + lambda sum_k (1 - sum_t alpha_tk)^2         the doubly stochastic term

a_k is region k, e_t the embedding of word t, and add the score of `layers/attention.py`.
"""

from dataclasses import dataclass, replace
from typing import Annotated

from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.attention import AdditiveAttention, AttentionMemory
from cutline.layers.lstm import LSTMCell, LSTMState
from cutline.layers.state import BatchedState
from cutline.methods.base import AttentionConfig, WordLevelDecoder
from cutline.models.teacher_forcing import TeacherForcingOutput
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import NonNegativeFloat, Recipe
from cutline.training.cross_entropy import build_cross_entropy_stages
from cutline.training.dataloader import TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import Stage


@dataclass(frozen=True)
class AttendAndTellState(BatchedState):
    lstm_state: LSTMState
    memory: AttentionMemory


class AttendAndTell(WordLevelDecoder[AttendAndTellState]):
    """The base class of soft and hard attention, which differ only in how they compute the context z_t."""

    config_class = AttentionConfig

    def __init__(
        self, config: AttentionConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        hidden_size = config.hidden_size
        self.region_projection = nn.Sequential(nn.Linear(self.feature_dim, hidden_size), nn.ReLU())
        self.init_state_projection = nn.Sequential(nn.Linear(hidden_size, 2 * hidden_size), nn.Tanh())
        self.attention = AdditiveAttention(hidden_size, hidden_size, config.attention_size)
        self.lstm = LSTMCell(2 * hidden_size, hidden_size)
        self.state_projection = nn.Linear(hidden_size, hidden_size)
        self.context_projection = nn.Linear(hidden_size, hidden_size, bias=False)

    def init_state(self, features: Tensor, options: Options) -> AttendAndTellState:
        image_features = self.normalize_and_drop_features(features)
        regions = self.dropout(self.region_projection(image_features.regions))
        h, c = self.init_state_projection(image_features.average_regions(regions)).chunk(2, dim=1)
        memory = self.attention.precompute_memory(regions, image_features.region_mask)
        return AttendAndTellState(LSTMState(h, c), memory)

    def decode_with_context(
        self, token_ids: Tensor, context: Tensor, state: AttendAndTellState, **extras: Tensor
    ) -> DecoderOutput[AttendAndTellState]:
        """Return the step's output for `context` (batch, hidden). `extras` get a sequence dimension."""
        word_embedding = self.dropout(self.embed_tokens(token_ids[:, 0]))
        lstm_state = self.lstm([word_embedding, context], state.lstm_state)
        deep_output = word_embedding + self.state_projection(lstm_state.h) + self.context_projection(context)
        extras = {name: tensor[:, None] for name, tensor in extras.items()}
        return DecoderOutput(deep_output[:, None], replace(state, lstm_state=lstm_state), extras)


class SoftAttention(AttendAndTell):
    def __init__(
        self, config: AttentionConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        self.gate = nn.Linear(config.hidden_size, 1)

    def decode_step(self, token_ids: Tensor, state: AttendAndTellState) -> DecoderOutput[AttendAndTellState]:
        weights = self.attention(state.lstm_state.h, state.memory)
        context = self.gate(state.lstm_state.h).sigmoid() * state.memory.compute_context(weights)
        return self.decode_with_context(token_ids, context, state, attention=weights)


class SoftAttentionRecipe(Recipe, frozen=True, kw_only=True):
    coverage_weight: Annotated[NonNegativeFloat, "Weight (lambda) of the doubly stochastic term."] = 1.0


def compute_coverage_penalty(outputs: TeacherForcingOutput) -> Tensor:
    """Return sum_k (1 - sum_t alpha_tk)^2, which is lowest when a caption attends to all regions equally."""
    return (1 - outputs.sum_by_caption(outputs.extras["attention"])).square().sum()


def build_stages(model: SoftAttention, training_data: TrainingData[SoftAttentionRecipe]) -> list[Stage]:
    return build_cross_entropy_stages(
        model,
        training_data,
        lambda outputs, batch: training_data.recipe.coverage_weight * compute_coverage_penalty(outputs),
    )


METHOD = MethodSpec(SoftAttention, SoftAttentionRecipe(), build_stages)
