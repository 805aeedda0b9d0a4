"""What Value Do Explicit High Level Concepts Have (Wu, Shen, Liu, Dick and van den Hengel, CVPR 2016).

    s_w = max of the detector's scores for word w, over the regions and the whole image
    h_0 = LSTM(W s)

The decoder is that of Show and Tell. The attribute vector s is its only image input.
"""

from typing import Any

from torch import Tensor, nn

from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.lstm import LSTMState
from cutline.methods.concepts.concept_base import (
    ConceptConfig,
    ConceptDetectorMixin,
    ConceptRecipe,
    build_detector_and_decoder_stages,
    group_content_words,
)
from cutline.methods.recurrent.show_tell import ShowTell
from cutline.metrics.meteor.stemmer import stem_word
from cutline.text.vocabulary import Vocabulary
from cutline.training.dataloader import TrainingData
from cutline.training.method import MethodSpec

# s is sparse. This scale gives it about the norm of a normalized feature vector.
_ATTRIBUTE_SCALE = 8


class AttributeLSTM(ConceptDetectorMixin, ShowTell):
    config_class = ConceptConfig
    pooling = "max"

    def __init__(
        self, config: ConceptConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        self.image_projection = nn.Linear(len(self.detector.concept_token_ids), config.hidden_size)

    def select_concepts(self, training_data: TrainingData[Any]) -> list[list[int]]:
        return group_content_words(self.vocabulary, key=stem_word)

    def init_state(self, features: Tensor, options: Options) -> LSTMState:
        probabilities = self.predict_concept_probabilities(self.normalize_and_drop_features(features))
        return self.init_state_from_image(_ATTRIBUTE_SCALE * probabilities.to(self.token_embedding.dtype))


METHOD = MethodSpec(AttributeLSTM, ConceptRecipe(epochs=7), build_detector_and_decoder_stages)
