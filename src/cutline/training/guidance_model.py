"""A critic or value network that is saved with a captioning model, and guides its decoding."""

from typing import Any, ClassVar

from torch import Tensor, nn

from cutline.decoding.decoder import LogitsProcessor
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.encoders.features import BOX_DIM, ImageFeatures
from cutline.layers.feature_normalization import FeatureStandardizer
from cutline.models.caption_model import AutoregressiveModel
from cutline.text.vocabulary import Vocabulary


class GuidanceModel(nn.Module):
    """Shares no weights with the captioning model, so it can be attached to any word-level decoder."""

    default_option_overrides: ClassVar[dict[str, Any]]
    """Overrides of the model's default generation options, including `lookahead`."""

    def __init__(self, vocabulary: Vocabulary, encoder: PretrainedImageEncoder, hidden_size: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.encoder = encoder
        self.feature_dim = encoder.shape[1] - BOX_DIM
        self.feature_norm = FeatureStandardizer(self.feature_dim)

    def normalize_pooled_features(
        self, features: Tensor, feature_norm: FeatureStandardizer | None = None
    ) -> Tensor:
        """Return the standardized pooled vectors of packed `features`, with shape (batch, feature_dim)."""
        parameter = next(self.parameters())
        standardizer = (feature_norm or self.feature_norm).to(parameter.device)
        pooled_features = ImageFeatures.from_packed(features[:, :1].to(parameter.device))
        normalized: ImageFeatures = standardizer(pooled_features, parameter.dtype)
        return normalized.pooled

    def create_logits_processor(
        self, model: AutoregressiveModel[Any], features: Tensor, options: Options
    ) -> LogitsProcessor:
        raise NotImplementedError
