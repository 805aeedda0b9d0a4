"""SCA-CNN (Chen et al., CVPR 2017): channel-wise and spatial attention, in one or two encoder layers.

For a feature map A of K regions and C channels, with m_c the mean of channel c:

    beta  = softmax_c(w . tanh(m_c w_1 + W h_{t-1}))        channel-wise
    alpha = softmax_k add(beta * a_k, h_{t-1})              spatial
    X_kc  = (C beta_c) (K alpha_k) A_kc

The spatial-first order computes alpha first, and beta from the weighted map. With two layers, X goes through
the encoder's last convolution at every step, and a second attention is applied to the result. The mean of the
last X enters the LSTM with e_{t-1}, and p_t is computed from h_t and e_{t-1}.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.encoders.features import ImageFeatures
from cutline.errors import CutlineError
from cutline.layers.attention import AdditiveAttention
from cutline.layers.lstm import LSTMCell, LSTMState
from cutline.layers.state import BatchedState
from cutline.methods.base import AttentionConfig, WordLevelDecoder
from cutline.runtime.device import DeviceConfig
from cutline.storage.hub import read_json_config
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import Dimension, Recipe
from cutline.training.dataloader import TrainingData
from cutline.training.method import MethodSpec

_CHANNEL_ATTENTION_SIZE = 16
_BOTTLENECK_EXPANSION = 4  # Output channels per input channel, in ResNet's last convolution.


class ScaCnnConfig(AttentionConfig, frozen=True, kw_only=True):
    attention_size: Annotated[Dimension, "Hidden size of the spatial attention layer."] = 64
    attention_order: Annotated[
        Literal["channels", "places"], "The attention to apply first: channels, or places (spatial)."
    ] = "channels"
    num_layers: Annotated[Literal[1, 2], "Number of encoder layers to attend to. 2 needs a ResNet."] = 1


class AttentionWeights(NamedTuple):
    channel_weights: Tensor
    """C beta, (batch, channels)"""
    spatial_weights: Tensor
    """alpha, (batch, regions)"""

    def modulate_features(self, maps: Tensor, region_mask: Tensor) -> Tensor:
        """Return X, (batch, regions, channels)."""
        region_scales = self.spatial_weights * region_mask.sum(dim=1, keepdim=True)
        return maps * region_scales[..., None].to(maps.dtype) * self.channel_weights[:, None]

    def pool_features(self, maps: Tensor) -> Tensor:
        """Return the mean of X over the regions, (batch, channels), without materializing X."""
        return self.channel_weights * _compute_weighted_sum(maps, self.spatial_weights)


class ChannelSpatialAttention(nn.Module):
    def __init__(self, channel_count: int, config: ScaCnnConfig) -> None:
        super().__init__()
        self.channels_first = config.attention_order == "channels"
        self.channel_attention = AdditiveAttention(1, config.hidden_size, _CHANNEL_ATTENTION_SIZE)
        self.spatial_attention = AdditiveAttention(channel_count, config.hidden_size, config.attention_size)

    def forward(self, maps: Tensor, region_mask: Tensor, h: Tensor) -> AttentionWeights:
        if self.channels_first:
            uniform_weights = region_mask / region_mask.sum(dim=1, keepdim=True)
            channel_weights = self._compute_channel_weights(_compute_weighted_sum(maps, uniform_weights), h)
            weighted_maps = maps * channel_weights[:, None]
            spatial_weights = self.spatial_attention.compute_uncached_weights(weighted_maps, region_mask, h)
        else:
            spatial_weights = self.spatial_attention.compute_uncached_weights(maps, region_mask, h)
            channel_weights = self._compute_channel_weights(_compute_weighted_sum(maps, spatial_weights), h)
        return AttentionWeights(channel_weights, spatial_weights)

    def _compute_channel_weights(self, channel_means: Tensor, h: Tensor) -> Tensor:
        beta = self.channel_attention.compute_uncached_weights(
            channel_means[..., None], torch.ones_like(channel_means, dtype=torch.bool), h
        )
        return (channel_means.shape[1] * beta).to(channel_means.dtype)


def _compute_weighted_sum(maps: Tensor, spatial_weights: Tensor) -> Tensor:
    return (maps * spatial_weights[..., None].to(maps.dtype)).sum(dim=1)


class LowerAttentionLayer(nn.Module):
    """Attends to the input of ResNet's last convolution, and applies a frozen copy of that convolution.

    The encoder's features are that input, concatenated with the block's shortcut along the channels.
    """

    def __init__(self, feature_dim: int, config: ScaCnnConfig) -> None:
        super().__init__()
        self.channel_count = feature_dim // (1 + _BOTTLENECK_EXPANSION)
        self.attention = ChannelSpatialAttention(self.channel_count, config)
        self.weight = nn.Buffer(torch.zeros(_BOTTLENECK_EXPANSION * self.channel_count, self.channel_count))
        self.bias = nn.Buffer(torch.zeros(_BOTTLENECK_EXPANSION * self.channel_count))

    def forward(self, maps: Tensor, region_mask: Tensor, h: Tensor) -> Tensor:
        lower_maps = maps[..., : self.channel_count].contiguous()
        shortcut = maps[..., self.channel_count :]
        weights = self.attention(lower_maps, region_mask, h)
        return self.apply_last_convolution(weights.modulate_features(lower_maps, region_mask), shortcut)

    def apply_last_convolution(self, feature_maps: Tensor, shortcut: Tensor) -> Tensor:
        output = nn.functional.linear(feature_maps, self.weight.to(feature_maps), self.bias.to(feature_maps))
        return output.add_(shortcut).relu_()


@dataclass(frozen=True)
class ScaCnnState(BatchedState):
    lstm_state: LSTMState
    feature_maps: Tensor
    """(batch, regions, channels)"""
    region_mask: Tensor


class ScaCnn(WordLevelDecoder[ScaCnnState]):
    config_class = ScaCnnConfig

    def __init__(self, config: ScaCnnConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        hidden_size = config.hidden_size
        self.lower_layer = LowerAttentionLayer(self.feature_dim, config) if config.num_layers == 2 else None
        if self.lower_layer:
            # The projection follows attention and pooling.
            channel_count = len(self.lower_layer.weight)
            self.projection = nn.Linear(channel_count, hidden_size)
        else:
            # The projection precedes attention: a learned 1x1 convolution to far fewer channels.
            channel_count = hidden_size
            self.projection = nn.Linear(self.feature_dim, hidden_size)
        self.attention = ChannelSpatialAttention(channel_count, config)
        self.lstm = LSTMCell(2 * hidden_size, hidden_size)
        self.state_projection = nn.Linear(hidden_size, hidden_size)

    @classmethod
    def load_encoder(
        cls, directory: Path, device_config: DeviceConfig, config: ScaCnnConfig
    ) -> PretrainedImageEncoder:
        if config.num_layers == 1:
            return PretrainedImageEncoder.from_directory(directory, device_config)
        if read_json_config(directory / "config.json").get("layer_type") != "bottleneck":
            raise CutlineError(
                "sca-cnn with `layers=2` needs a ResNet, such as `encoder='microsoft/resnet-50'`."
            )
        return PretrainedImageEncoder.from_directory(directory, device_config, "build_intermediate_extractor")

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        super().initialize_from_data(training_data)
        if self.lower_layer:
            from cutline.encoders.backbones import load_last_convolution

            weight, bias = load_last_convolution(self.encoder.directory)
            self.lower_layer.weight.copy_(weight)
            self.lower_layer.bias.copy_(bias)

    def init_state(self, features: Tensor, options: Options) -> ScaCnnState:
        if self.lower_layer:
            # The pretrained convolution needs the original features, without standardization.
            image_features = ImageFeatures.from_packed(self.drop_regions(features).to(self.token_embedding))
            maps = image_features.regions
        else:
            image_features = self.normalize_and_drop_features(features)
            maps = self.projection(image_features.regions).relu()
        return ScaCnnState(self.lstm.create_zero_state(len(features)), maps, image_features.region_mask)

    def decode_step(self, token_ids: Tensor, state: ScaCnnState) -> DecoderOutput[ScaCnnState]:
        word_embedding = self.dropout(self.embed_tokens(token_ids[:, 0]))
        maps = state.feature_maps
        if self.lower_layer:
            maps = self.lower_layer(maps, state.region_mask, state.lstm_state.h)
        weights = self.attention(maps, state.region_mask, state.lstm_state.h)
        context = self.dropout(weights.pool_features(maps))
        if self.lower_layer:
            context = self.projection(nn.functional.layer_norm(context, context.shape[1:]))
        lstm_state = self.lstm([word_embedding, context], state.lstm_state)
        hidden = word_embedding + self.state_projection(lstm_state.h)
        extras = {"attention": weights.spatial_weights[:, None]}
        return DecoderOutput(hidden[:, None], replace(state, lstm_state=lstm_state), extras)

    @property
    def max_decoder_rows(self) -> int:
        return super().max_decoder_rows // (4 if self.lower_layer else 1)


METHOD = MethodSpec(ScaCnn, Recipe())
