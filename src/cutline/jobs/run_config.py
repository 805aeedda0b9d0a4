"""Resolve the method, settings and encoder of a training run, and validate them before reading data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutline.encoders.encoder import DEFAULT_ENCODER
from cutline.errors import CutlineError
from cutline.methods import DEFAULT_METHOD, find_method
from cutline.methods.base import WordLevelDecoder
from cutline.pipelines.model_loading import (
    ModelName,
    get_model_class,
    read_model_config,
    resolve_default_alias,
)
from cutline.storage.hub import create_model_reference, resolve_model_directory
from cutline.storage.model_directory import (
    BUNDLED_ENCODER_DIRECTORY,
    ModelReference,
    SavedModelConfig,
    is_cutline_model,
    read_config,
    read_encoder_reference,
    read_weights,
)
from cutline.training.adversarial import AdversarialRecipe
from cutline.training.config import BaseConfig, Recipe, validate_setting_names
from cutline.training.method import MethodSpec
from cutline.training.trainable_model import TrainableAutoregressiveModel

_ADAPTER_METHOD = "adapter"
_VOICE_METHOD = "voice"
_MAX_STYLES = 16
_STYLE_NAME_PATTERN = re.compile(r"\w[\w-]{0,39}")


@dataclass(frozen=True)
class RunConfig:
    method_name: str
    architecture: str
    """The name of the method that defines the model class. For scst, it is that of the initial model."""
    method: MethodSpec
    recipe: Recipe
    model_config: BaseConfig
    encoder: ModelReference
    initial_model_directory: Path | None
    """The directory of `start`, if that is a model that Cutline trained."""
    is_warm_start: bool
    """Whether the run starts from a trained or pretrained model. The latter has no directory above."""

    @property
    def custom_matcher(self) -> str | None:
        """The recipe's `matcher`, if it has one and that is not the default, "siglip"."""
        if isinstance(self.recipe, AdversarialRecipe) and self.recipe.matching_model != "siglip":
            return self.recipe.matching_model
        return None

    def create_saved_config(self, preprocessing: str, input_digests: dict[str, str]) -> SavedModelConfig:
        return SavedModelConfig(
            method=self.method_name,
            architecture=self.architecture,
            model_config=self.model_config.to_dict(),
            encoder=self.encoder if self.encoder.revision else ModelReference(BUNDLED_ENCODER_DIRECTORY),
            preprocessing=preprocessing,
            recipe=self.recipe.to_dict(),
            input_digests=input_digests,
        )


def resolve_run_config(
    method: str | None,
    encoder: ModelName | None,
    start: ModelName | None,
    settings: Mapping[str, Any],
    styles: Sequence[str] = (),
) -> RunConfig:
    """Combine the arguments of `cutline.train` with the defaults of the method and the initial model."""
    if not start and method in (_ADAPTER_METHOD, _VOICE_METHOD):
        start = "default"
    if start and encoder:
        raise CutlineError(f"`encoder` cannot be combined with `start`: {start} keeps its own encoder.")
    initial_directory = _find_trained_model(start) if start else None

    if initial_directory:
        architecture = read_config(initial_directory).architecture
    elif not start:
        architecture = method or DEFAULT_METHOD
    elif method == _VOICE_METHOD or (styles and not method):
        architecture = _VOICE_METHOD
    else:
        architecture = _ADAPTER_METHOD
    method_name = method or architecture
    method_spec = find_method(method_name)
    _check_architecture(method_name, method_spec, architecture, start)
    if initial_directory and not get_model_class(architecture).supports_warm_start:
        raise CutlineError(
            f"{start} is a {architecture} model, which does not support further training. "
            "Train a new model, without `start`."
        )

    _check_styles(method_name, method_spec, styles)
    if styles:
        settings = {**settings, "styles": list(styles)}

    if initial_directory:
        base_config = read_model_config(initial_directory)
    else:
        base_config = get_model_class(architecture).config_class()
    validate_setting_names(settings, [*method_spec.recipe.to_dict(), *base_config.to_dict()], method_name)
    recipe = method_spec.recipe.apply_overrides(settings)
    model_config = base_config.apply_overrides(settings)

    if initial_directory:
        read_weights(initial_directory)  # Raises if the file is missing or damaged.
        _check_config_unchanged(base_config, model_config, str(start))
        encoder_reference = read_encoder_reference(initial_directory)
    else:
        encoder_reference = create_model_reference(resolve_default_alias(start or encoder or DEFAULT_ENCODER))
    return RunConfig(
        method_name=method_name,
        architecture=architecture,
        method=method_spec,
        recipe=recipe,
        model_config=model_config,
        encoder=encoder_reference,
        initial_model_directory=initial_directory,
        is_warm_start=bool(start),
    )


def _find_trained_model(name: ModelName) -> Path | None:
    """Return the model's directory if Cutline trained it, or None for a pretrained model."""
    directory = resolve_model_directory(resolve_default_alias(name))
    return directory if is_cutline_model(directory) else None


def _check_architecture(
    method_name: str, method: MethodSpec, architecture: str, start: ModelName | None
) -> None:
    """Raise unless `method` can train a model of this `architecture`."""
    if method.has_fixed_architecture and method_name != architecture:
        raise CutlineError(f"{start} has the architecture {architecture}, which {method_name} cannot train.")
    if not (start or method.model_class):
        raise CutlineError(f"{method_name} fine-tunes a trained model. Name one with `start`.")
    model_class = get_model_class(architecture)
    if method.guidance_model_class and not issubclass(model_class, WordLevelDecoder):
        raise CutlineError(
            f"{method_name} needs an autoregressive word-level model that was trained from scratch."
        )
    if not method.model_class and not issubclass(model_class, TrainableAutoregressiveModel):
        raise CutlineError(f"{method_name} needs an autoregressive model, which {architecture} is not.")


def _check_config_unchanged(saved_config: BaseConfig, requested_config: BaseConfig, model_name: str) -> None:
    """Raise if the configs differ in anything but dropout rates."""
    requested = requested_config.to_dict()
    dropout_names = requested_config.get_dropout_names()
    for name, value in saved_config.to_dict().items():
        if value != requested[name] and name not in dropout_names:
            raise CutlineError(f"{model_name} has `{name}={value}`, which a run with `start` cannot change.")


def _check_styles(method_name: str, method: MethodSpec, styles: Sequence[str]) -> None:
    if styles and not method.style_data_type:
        raise CutlineError(
            f"{method_name} learns no styles. Set `method` to stylenet, semstyle or style-factual, "
            "or use `start='default'`."
        )
    if method.style_data_type and not 0 < len(styles) <= _MAX_STYLES:
        raise CutlineError(
            f"{method_name} needs from 1 to {_MAX_STYLES} styles in `style`, each with a name and a file."
        )
    for style in styles:
        if not _STYLE_NAME_PATTERN.fullmatch(style):
            raise CutlineError(f"a style's name is up to 40 letters, digits and hyphens, not {style!r}")
