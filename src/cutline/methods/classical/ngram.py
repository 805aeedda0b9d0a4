"""An n-gram language model with interpolated Kneser-Ney smoothing (Kneser and Ney, 1995).

It ignores the image, so it is a baseline for the score that language statistics alone can reach.
"""

from typing import Annotated, Any

from msgspec import Meta
from torch import Tensor

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.ngrams import MAX_NGRAM_ORDER, KneserNey, NGramContext
from cutline.methods.base import WordLevelModel
from cutline.text.vocabulary import EOS_TOKEN_ID, Vocabulary
from cutline.training.config import BaseConfig, Recipe
from cutline.training.dataloader import TrainingData
from cutline.training.method import MethodSpec, build_no_stages
from cutline.training.trainable_model import TrainableAutoregressiveModel

_DISCOUNT = 0.75


class NGramConfig(BaseConfig, frozen=True, kw_only=True):
    order: Annotated[
        Annotated[int, Meta(ge=2, le=MAX_NGRAM_ORDER)], "N-gram order: a word depends on the n - 1 before it."
    ] = 4


class NGramModel(WordLevelModel, TrainableAutoregressiveModel[NGramContext]):
    config_class = NGramConfig
    decoder_start_token_id = EOS_TOKEN_ID
    supports_multi_token_steps = True
    supports_warm_start = False

    def __init__(self, config: NGramConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        self.language_model = KneserNey()

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        self.language_model.fit(training_data.encode_all_captions(), self.config.order, _DISCOUNT)

    def init_state(self, features: Tensor, options: Options) -> NGramContext:
        return NGramContext.create_empty(features, self.config.order)

    def decode_step(self, token_ids: Tensor, state: NGramContext) -> DecoderOutput[NGramContext]:
        return DecoderOutput(*state.append_tokens(token_ids))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logprobs: Tensor = self.language_model(hidden, len(self.vocabulary)).log()
        return logprobs


METHOD = MethodSpec(NGramModel, Recipe(), build_no_stages)
