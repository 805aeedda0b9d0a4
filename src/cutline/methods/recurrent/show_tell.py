"""Show and Tell (Vinyals, Toshev, Bengio and Erhan, CVPR 2015): an LSTM whose first input is the image.

    h_0 = LSTM(W v)        h_t = LSTM(e_{t-1})        p_t = softmax(W h_t)

v is the pooled image vector, e_t the embedding of word t, and p_t the distribution of word t.
"""

from typing import Annotated, ClassVar

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput, StateT
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.lstm import LSTMCell, LSTMState
from cutline.methods.base import WordDecoderConfig, WordLevelDecoder
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import BaseConfig, Dimension, Recipe
from cutline.training.method import MethodSpec


class ShowTellConfig(WordDecoderConfig, frozen=True, kw_only=True):
    hidden_size: Annotated[Dimension, "Size of the word embeddings and the LSTM that stores the image."] = 512


class ImageInitializedLSTM(WordLevelDecoder[StateT]):
    """An LSTM whose first input is the image embedding. Several later methods extend it."""

    config_class: ClassVar[type[BaseConfig]] = ShowTellConfig

    def __init__(
        self, config: WordDecoderConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        self.image_projection = nn.Linear(self.feature_dim, config.hidden_size)
        self.lstm = LSTMCell(config.hidden_size, config.hidden_size)
        self.image_bias = nn.Buffer(torch.zeros(4 * config.hidden_size))  # Added to the first step's gates.
        # Initialize half of the units to store the image: their input gate is open at the image step and
        # closed at word steps, and their forget gate is near 1.
        image_units = slice(config.hidden_size // 2, config.hidden_size)
        input_gate_bias, forget_gate_bias, *_ = self.lstm.gates.bias.data.chunk(4)
        self.image_bias[image_units] = 8
        input_gate_bias[image_units] = -4
        forget_gate_bias[image_units] = 6

    def init_state_from_image(self, image_vector: Tensor, gate_bias: Tensor | int = 0) -> LSTMState:
        """Return the LSTM state after the image step. `gate_bias` is added to that step's gates."""
        image_embedding = self.image_projection(image_vector)
        lstm_state: LSTMState = self.lstm(
            [image_embedding],
            self.lstm.create_zero_state(len(image_embedding)),
            self.image_bias.to(image_embedding.dtype) + gate_bias,
        )
        return lstm_state


class ShowTell(ImageInitializedLSTM[LSTMState]):
    def init_state(self, features: Tensor, options: Options) -> LSTMState:
        return self.init_state_from_image(self.normalize_and_drop_features(features).pooled)

    def decode_step(self, token_ids: Tensor, state: LSTMState) -> DecoderOutput[LSTMState]:
        word_embedding = self.dropout(self.embed_tokens(token_ids[:, 0]))
        lstm_state = self.lstm([word_embedding], state)
        return DecoderOutput(lstm_state.h[:, None], lstm_state)


METHOD = MethodSpec(ShowTell, Recipe(epochs=6))
