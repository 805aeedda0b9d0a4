"""Semantic Compositional Networks (Gan et al., CVPR 2017): tag probabilities s compose the RNN's weights.

Each gate has its own six matrices, and the pre-activation

    W_a ((W_b s) * (W_c e_{t-1})) + U_a ((U_b s) * (U_c h_{t-1})) + [t = 1] C v

SCN-LSTM has four such gates. SCN-RNN has one, and h_t is the tanh of its pre-activation.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.lstm import LSTMState
from cutline.layers.state import BatchedState
from cutline.methods.base import WordLevelDecoder
from cutline.methods.concepts.concept_base import (
    ConceptConfig,
    ConceptDetectorMixin,
    ConceptRecipe,
    build_detector_and_decoder_stages,
)
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import Dimension
from cutline.training.method import MethodSpec


class ScnConfig(ConceptConfig, frozen=True, kw_only=True):
    hidden_size: Annotated[Dimension, "Size of the word embeddings and hidden states."] = 384
    num_factors: Annotated[Dimension, "Inner dimension of each gate's factored matrices."] = 192
    cell: Annotated[Literal["lstm", "rnn"], "Recurrent cell: lstm or rnn."] = "lstm"


@dataclass(frozen=True)
class ScnState(BatchedState):
    lstm_state: LSTMState
    tag_factors: Tensor
    """W_b s and U_b s, `(batch, gates, 2 * num_factors)`."""
    image_embedding: Tensor
    """C v before the first step, and zero after it."""


class Scn(ConceptDetectorMixin, WordLevelDecoder[ScnState]):
    config_class = ScnConfig

    def __init__(self, config: ScnConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        hidden_size = config.hidden_size
        tag_count = len(self.detector.concept_token_ids)
        self.gate_count = 4 if config.cell == "lstm" else 1
        total_factors = self.gate_count * config.num_factors
        self.tag_projection = nn.Linear(tag_count, 2 * total_factors)  # W_b, U_b
        self.word_projection = nn.Linear(hidden_size, total_factors, bias=False)  # W_c
        self.state_projection = nn.Linear(hidden_size, total_factors, bias=False)  # U_c
        self.gate_projections = nn.ModuleList(  # W_a, U_a
            nn.Linear(2 * config.num_factors, hidden_size) for _ in range(self.gate_count)
        )
        self.image_projection = nn.Linear(self.feature_dim, self.gate_count * hidden_size, bias=False)  # C
        # A bias of 1 acts as a tag that is always present, so training starts from an ordinary cell.
        nn.init.ones_(self.tag_projection.bias)
        if self.gate_count > 1:
            # The same forget gate bias as in `LSTMCell`.
            self.gate_projections[1].get_parameter("bias").data = torch.linspace(0, 4, hidden_size)

    def init_state(self, features: Tensor, options: Options) -> ScnState:
        image_features = self.normalize_and_drop_features(features)
        return self.init_state_from_tags(
            self.predict_concept_probabilities(image_features), self.image_projection(image_features.pooled)
        )

    def init_state_from_tags(self, tag_probabilities: Tensor, image_embedding: Tensor) -> ScnState:
        zeros = image_embedding.new_zeros(len(image_embedding), self.config.hidden_size)
        tag_factors = self._split_gates(self.tag_projection(tag_probabilities.to(image_embedding.dtype)))
        return ScnState(LSTMState(zeros, zeros), tag_factors, image_embedding)

    def compute_preactivations(self, word_embedding: Tensor, state: ScnState) -> Tensor:
        """Return the pre-activations of all gates, `(batch, gates * hidden)`."""
        word_factors = self._split_gates(self.word_projection(word_embedding))
        state_factors = self._split_gates(self.state_projection(state.lstm_state.h))
        factors = state.tag_factors * torch.cat([word_factors, state_factors], dim=2)
        gates = [
            projection(gate_factors)
            for projection, gate_factors in zip(self.gate_projections, factors.unbind(dim=1), strict=True)
        ]
        return torch.cat(gates, dim=1) + state.image_embedding

    def decode_step(self, token_ids: Tensor, state: ScnState) -> DecoderOutput[ScnState]:
        word_embedding = self.dropout(self.embed_tokens(token_ids[:, 0]))
        preactivations = self.compute_preactivations(word_embedding, state)
        if self.gate_count > 1:
            lstm_state = state.lstm_state.apply_gates(preactivations)
        else:
            lstm_state = LSTMState(preactivations.tanh(), state.lstm_state.c)
        zero_embedding = preactivations.new_zeros(len(preactivations), 1)
        return DecoderOutput(lstm_state.h[:, None], ScnState(lstm_state, state.tag_factors, zero_embedding))

    def _split_gates(self, vectors: Tensor) -> Tensor:
        return vectors.view(len(vectors), self.gate_count, -1)


METHOD = MethodSpec(Scn, ConceptRecipe(epochs=6), build_detector_and_decoder_stages)
