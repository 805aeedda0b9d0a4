"""Bottom-Up and Top-Down Attention (Anderson et al., CVPR 2018).

    h1_t = LSTM1([h2_{t-1}; mean_k a_k; e_{t-1}])
    z_t  = sum_k softmax_k(add(a_k, h1_t)) a_k
    h2_t = LSTM2([z_t; h1_t])        p_t = softmax(W h2_t)

LSTM1 is the attention LSTM, and LSTM2 the language LSTM. Depending on the encoder, the regions a_k are
detected objects or grid cells.
"""

from dataclasses import dataclass, replace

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
class UpDownState(BatchedState):
    attention_lstm_state: LSTMState
    language_lstm_state: LSTMState
    mean_region_bias: Tensor
    """The mean region's term in the attention LSTM's gates, which is the same at every step."""
    memory: AttentionMemory


class UpDown(WordLevelDecoder[UpDownState]):
    config_class = AttentionConfig

    def __init__(
        self, config: AttentionConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        hidden_size = config.hidden_size
        self.region_projection = nn.Sequential(nn.Linear(self.feature_dim, hidden_size), nn.ReLU())
        self.mean_projection = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        self.attention_lstm = LSTMCell(2 * hidden_size, hidden_size)
        self.attention = AdditiveAttention(hidden_size, hidden_size, config.attention_size)
        self.language_lstm = LSTMCell(2 * hidden_size, hidden_size)

    def init_state(self, features: Tensor, options: Options) -> UpDownState:
        image_features = self.normalize_and_drop_features(features)
        regions = self.dropout(self.region_projection(image_features.regions))
        zero_state = self.attention_lstm.create_zero_state(len(features))
        memory = self.attention.precompute_memory(regions, image_features.region_mask)
        mean_region_bias = self.mean_projection(image_features.average_regions(regions))
        return UpDownState(zero_state, zero_state, mean_region_bias, memory)

    def decode_step(self, token_ids: Tensor, state: UpDownState) -> DecoderOutput[UpDownState]:
        word_embedding = self.dropout(self.embed_tokens(token_ids[:, 0]))
        attention_state = self.attention_lstm(
            [state.language_lstm_state.h, word_embedding], state.attention_lstm_state, state.mean_region_bias
        )
        weights = self.attention(attention_state.h, state.memory)
        context = state.memory.compute_context(weights)
        language_state = self.language_lstm([context, attention_state.h], state.language_lstm_state)
        state = replace(state, attention_lstm_state=attention_state, language_lstm_state=language_state)
        return DecoderOutput(language_state.h[:, None], state, {"attention": weights[:, None]})


METHOD = MethodSpec(UpDown, Recipe())
