"""The base classes of all captioning models: an image encoder, plus generation from its features."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic

from torch import Tensor

from cutline.decoding.decoder import DecoderOutput, StateT
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.options import Options
from cutline.decoding.search import search_nbest
from cutline.encoders.encoder import ImageEncoder
from cutline.encoders.features import Detection
from cutline.runtime.device import DeviceConfig
from cutline.text.tokenizer import Tokenizer


class CaptionModel(ABC):
    encoder: ImageEncoder
    device_config: DeviceConfig
    tokenizer: Tokenizer

    styles: Sequence[str] = ()
    """The values that `Options.style` may have, besides "" for no style."""
    styles_in_second_pass = False
    """Whether a style continues the finished unstyled caption, without the image."""
    unsupported_options: Mapping[str, str] = {}
    """The name of each option that the model cannot apply, with the reason."""

    @abstractmethod
    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        """Return up to `options.n` hypotheses per image, best first. See `search_nbest` for the keys."""

    @abstractmethod
    def get_default_options(self, detail: bool = False) -> Options: ...

    @abstractmethod
    def encode_caption(self, caption: str) -> list[int]:
        """Return the token ids that the model would generate for `caption`, without the EOS token."""

    @abstractmethod
    def format_caption(self, hypothesis: Hypothesis, options: Options) -> str:
        """Return the text of `hypothesis` for output, with capitalization and end punctuation."""

    @property
    def max_decoder_rows(self) -> int:
        """The maximum number of hypotheses in one decoder step."""
        return self.device_config.max_decoder_rows

    def get_detections(self, features: Tensor) -> list[Detection]:
        """Return the concepts that the model detects in one image before decoding, most probable first."""
        return []

    def compute_alignment(self, features: Tensor, token_ids: Sequence[int]) -> Tensor | None:
        """Return a (tokens, regions) alignment for one image, if the model has one other than attention."""
        return None


class AutoregressiveModel(CaptionModel, Generic[StateT]):
    """A model that generates token by token. It implements the `Decoder` protocol."""

    decoder_start_token_id: int

    supports_multi_token_steps: ClassVar[bool] = False
    """Whether `decode_step` accepts more than one token per row."""

    @abstractmethod
    def init_state(self, features: Tensor, options: Options) -> StateT: ...

    @abstractmethod
    def decode_step(self, token_ids: Tensor, state: StateT) -> DecoderOutput[StateT]: ...

    @abstractmethod
    def compute_logits(self, hidden: Tensor) -> Tensor: ...

    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        return search_nbest(self, features, options, sampling_keys)


class DenseCaptionModel(CaptionModel):
    """A model that proposes regions: `generate` returns up to `options.regions` phrases with boxes."""

    @abstractmethod
    def caption_boxes(self, features: Tensor, boxes: Tensor, options: Options) -> list[list[Hypothesis]]:
        """Return the hypotheses for each of `boxes` (box_count, 4) in one image."""
