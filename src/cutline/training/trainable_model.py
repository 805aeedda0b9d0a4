"""The base classes of the models that `cutline.train` trains."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import nn

from cutline.decoding.decoder import StateT
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.errors import CutlineError
from cutline.models.caption_model import AutoregressiveModel, CaptionModel
from cutline.runtime.device import DeviceConfig
from cutline.storage.model_directory import WEIGHTS_FILE, check_stored_names, read_weights
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import BaseConfig
from cutline.training.dataloader import TrainingData
from cutline.training.guidance_model import GuidanceModel

_MAX_GUIDANCE_HIDDEN_SIZE = 256
_GUIDANCE_MODEL_PREFIX = "guidance_model."


@contextmanager
def _report_shape_mismatch(model_directory: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        file = model_directory / WEIGHTS_FILE
        raise CutlineError(f"{file}: the tensor shapes do not match the config and vocabulary") from error


class TrainableModel(nn.Module, CaptionModel):
    """The weights file holds its `state_dict`. The frozen encoder is not a submodule, so it is excluded."""

    config_class: ClassVar[type[BaseConfig]]
    """The class of `config`, which holds the architecture's hyperparameters."""

    supports_warm_start: ClassVar[bool] = True
    """False if it cannot be the `start` of a run, because its fitted state cannot be updated."""

    encoder: PretrainedImageEncoder

    def __init__(self, config: Any, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__()
        self.config = config
        self.vocabulary = vocabulary
        self.encoder = encoder
        self.guidance_model: GuidanceModel | None = None
        device_config = encoder.device_config.to_float_precision()
        # In fp16, gradients would underflow and overflow.
        self.device_config = replace(
            device_config, precision=device_config.precision.replace("fp16", "fp32"), use_openvino=False
        )

    @classmethod
    def load_encoder(
        cls, directory: Path, device_config: DeviceConfig, config: Any
    ) -> PretrainedImageEncoder:
        return PretrainedImageEncoder.from_directory(directory, device_config)

    @classmethod
    def get_vocabulary_corpora(
        cls, captions: Sequence[str], unpaired_texts: Sequence[str]
    ) -> Sequence[Sequence[str]]:
        """Return the corpora to build the vocabulary from. The first is the main one."""
        return [captions, unpaired_texts]

    @classmethod
    def from_directory(
        cls,
        model_directory: Path,
        config: Any,
        vocabulary: Vocabulary,
        encoder: PretrainedImageEncoder,
        guidance_model_class: type[GuidanceModel] | None,
    ) -> CaptionModel:
        """Load a trained model for inference."""
        with torch.random.fork_rng([]):  # Weight initialization must not advance the caller's RNG.
            model = cls(config, vocabulary, encoder).attach_guidance_model(guidance_model_class)
        weights = read_weights(model_directory)
        check_stored_names(model_directory / WEIGHTS_FILE, "tensor", weights, model.state_dict())
        with _report_shape_mismatch(model_directory):
            model.load_state_dict(weights)
        model.to(model.device_config.device).eval().requires_grad_(False)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(model.device_config.dtype)
        return model

    def attach_guidance_model(self, guidance_model_class: type[GuidanceModel] | None) -> Self:
        if guidance_model_class:
            self.guidance_model = guidance_model_class(
                self.vocabulary, self.encoder, min(self.config.hidden_size, _MAX_GUIDANCE_HIDDEN_SIZE)
            )
        return self

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        """Set data-dependent state, such as feature statistics. It is not called in a warm start."""

    def update_from_data(self, training_data: TrainingData[Any]) -> None:
        """In a warm start, update the loaded data-dependent state for the new captions."""

    def load_initial_weights(
        self, model_directory: Path, saved_guidance_model_class: type[GuidanceModel] | None
    ) -> None:
        """Load initial weights from `model_directory`, whose vocabulary is a prefix of this model's.

        Tensor names must match exactly, except that the guidance model is added, dropped or replaced if
        this model's is not of `saved_guidance_model_class`.
        """
        weights = read_weights(model_directory)
        state = self.state_dict()
        stored_names = set(weights)
        required_names = set(state)
        if not (saved_guidance_model_class and isinstance(self.guidance_model, saved_guidance_model_class)):
            required_names = {name for name in state if not name.startswith(_GUIDANCE_MODEL_PREFIX)}
            if saved_guidance_model_class:
                stored_names = {name for name in weights if not name.startswith(_GUIDANCE_MODEL_PREFIX)}
        check_stored_names(model_directory / WEIGHTS_FILE, "tensor", stored_names, required_names)
        with _report_shape_mismatch(model_directory):
            for name in weights.keys() & state.keys():
                saved = weights[name]
                if state[name].numel() > saved.numel():  # The vocabulary has grown.
                    state[name][tuple(map(slice, saved.shape))] = saved
                else:
                    state[name] = saved
            self.load_state_dict(state)


class TrainableAutoregressiveModel(TrainableModel, AutoregressiveModel[StateT]):
    """A trainable model that generates one token at a time."""

    def get_pretrained_modules(self) -> list[nn.Module]:
        """Return the modules that an earlier stage trains, and that are frozen while the decoder trains."""
        return []

    def get_decoder_parameters(self) -> list[nn.Parameter]:
        """Return all parameters except those of the pretrained modules and the guidance model."""
        frozen_modules = list(self.get_pretrained_modules())
        if self.guidance_model is not None:
            frozen_modules.append(self.guidance_model)
        frozen_parameters = {parameter for module in frozen_modules for parameter in module.parameters()}
        return [parameter for parameter in self.parameters() if parameter not in frozen_parameters]
