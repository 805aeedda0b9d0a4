"""The config and decoder base class shared by StyleNet and the style-factual LSTM."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor, nn

from cutline.decoding.decoder import StateT
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.methods.recurrent.show_tell import ImageInitializedLSTM, ShowTellConfig
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import Dimension, StyleNames

_ADAPTER_RANK = 48


class StyledConfig(ShowTellConfig, frozen=True, kw_only=True):
    hidden_size: Annotated[Dimension, "Size of the word embeddings and the LSTM state."] = 384
    style_output_weights: Annotated[
        bool, "Add a low-rank term per style to the output layer. The papers do not."
    ] = True
    styles: StyleNames = msgspec.field(default_factory=list)


class StyleOutputAdapter(nn.Module):
    """One style's low-rank addition to `lm_head`, which is never trained on the style's words."""

    def __init__(self, hidden_size: int, vocab_size: int) -> None:
        super().__init__()
        self.down_projection = nn.Linear(hidden_size, _ADAPTER_RANK)
        self.output_weight = nn.Parameter(torch.zeros(vocab_size, _ADAPTER_RANK))


class StyledDecoder(ImageInitializedLSTM[StateT]):
    """An LSTM decoder with separate weights for each style."""

    def __init__(self, config: Any, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        self.styles = config.styles
        self.style_output_adapters = nn.ModuleList(
            StyleOutputAdapter(config.hidden_size, len(vocabulary)) for _ in config.styles
        )

    def get_style_index(self, options: Options) -> int | None:
        return self.styles.index(options.style) if options.style else None

    def append_style_code(self, h: Tensor, style_index: int | None, strength: Tensor | float = 1.0) -> Tensor:
        """Return the decoder's hidden output: `h`, zero padding, and the style's down-projection of `h`.

        The shape is `(batch, 1, hidden + (style_index + 1) * _ADAPTER_RANK)`, from which `compute_logits`
        recovers `style_index`. If no output adapter applies, it is `h` alone.
        """
        if style_index is None or not self.config.style_output_weights:
            return h[:, None]
        down_projection = self.style_output_adapters[style_index].get_submodule("down_projection")
        style_code = strength * down_projection(self.dropout(h))
        padding = h.new_zeros(len(h), style_index * _ADAPTER_RANK)
        return torch.cat([h, padding, style_code], dim=1)[:, None]

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits = super().compute_logits(hidden[:, : self.config.hidden_size])
        style_index = (hidden.shape[1] - self.config.hidden_size) // _ADAPTER_RANK - 1
        if style_index < 0:
            return logits
        output_weight: Tensor = self.style_output_adapters[style_index].get_parameter("output_weight")
        return logits + hidden[:, -_ADAPTER_RANK:] @ output_weight.T

    def get_style_modules(self, style_index: int) -> Sequence[nn.Module]:
        """Return the modules that only this style uses."""
        return [self.style_output_adapters[style_index]]

    def get_style_parameters(self, style_index: int) -> list[nn.Parameter]:
        modules = self.get_style_modules(style_index)
        return [parameter for module in modules for parameter in module.parameters()]

    def get_pretrained_modules(self) -> list[nn.Module]:
        return [module for index in range(len(self.styles)) for module in self.get_style_modules(index)]

    def create_style_options(self, style: str) -> Options:
        return replace(self.get_default_options(), style=style)
