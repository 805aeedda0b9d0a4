"""Resolve a model's name, and load it as a captioning model or an image-text scorer."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from cutline.encoders.encoder import DEFAULT_ENCODER
from cutline.errors import CutlineError
from cutline.methods import find_method
from cutline.models.caption_model import AutoregressiveModel, CaptionModel
from cutline.models.likelihood_scorer import LikelihoodScorer
from cutline.models.pretrained.smolvlm import DEFAULT_MODEL, SmolVLM
from cutline.retrieval.scorer import ImageTextScorer
from cutline.retrieval.siglip_scorer import Matcher
from cutline.runtime.device import DeviceConfig
from cutline.storage.fingerprint import compute_model_fingerprint
from cutline.storage.hub import read_json_config, resolve_model_directory
from cutline.storage.model_directory import (
    CONFIG_FILE,
    check_stored_names,
    is_cutline_model,
    read_config,
    read_encoder_reference,
    read_vocabulary,
)
from cutline.utils.filesystem import compute_text_key

if TYPE_CHECKING:
    from cutline.training.config import BaseConfig
    from cutline.training.trainable_model import TrainableModel

ModelName = str | os.PathLike[str]


def resolve_default_alias(name: ModelName) -> ModelName:
    return DEFAULT_MODEL if name == "default" else name


def resolve_model_alias(name: ModelName) -> ModelName:
    """Return the hub name of "default" or "siglip", and any other name unchanged."""
    return DEFAULT_ENCODER if name == "siglip" else resolve_default_alias(name)


def resolve_scorer_directory(name: ModelName) -> Path:
    return resolve_model_directory(resolve_model_alias(name))


def read_model_config(model_directory: Path) -> "BaseConfig":
    """Return a trained model's config. Raise if that or its recipe has an unknown or missing key."""
    config = read_config(model_directory)
    config_path = model_directory / CONFIG_FILE
    defaults = get_model_class(config.architecture).config_class()
    check_stored_names(config_path, "model_config key", config.model_config, defaults.to_dict())
    check_stored_names(config_path, "recipe key", config.recipe, find_method(config.method).recipe.to_dict())
    try:
        return defaults.apply_overrides(config.model_config)
    except CutlineError as error:
        raise CutlineError(f"{config_path}: {error}") from error


def load_model(model_directory: Path, device_config: DeviceConfig) -> CaptionModel:
    """Load a model that Cutline trained, or else a SmolVLM checkpoint."""
    if not is_cutline_model(model_directory):
        return SmolVLM.from_directory(model_directory, device_config)
    config = read_config(model_directory)
    encoder_reference = read_encoder_reference(model_directory)
    model_class = get_model_class(config.architecture)
    model_config = read_model_config(model_directory)
    try:
        encoder_directory = resolve_model_directory(encoder_reference.name, encoder_reference.revision)
    except CutlineError as error:
        raise CutlineError(f"{model_directory}: its encoder cannot be loaded: {error}") from error
    encoder = model_class.load_encoder(encoder_directory, device_config, model_config)
    return model_class.from_directory(
        model_directory,
        model_config,
        read_vocabulary(model_directory),
        encoder,
        find_method(config.method).guidance_model_class,
    )


def load_image_text_scorer(
    name: ModelName, device_config: DeviceConfig, use_likelihood: bool = False
) -> tuple[ImageTextScorer, str]:
    """Return the scorer for the model `name`, and its fingerprint.

    The scorer is SigLIP, a trained model's own image-text matching, or else the model's likelihood.
    `use_likelihood` selects the likelihood even if the model has its own matching.
    """
    # Imported here, so that captioning with the default model does not import the training package.
    from cutline.training.trainable_model import TrainableModel

    if use_likelihood and _is_siglip(name):
        raise CutlineError(f"{name} has no likelihood to rank by: select a captioning model.")
    directory = resolve_scorer_directory(name)
    fingerprint = compute_text_key(
        f"({compute_model_fingerprint(directory)!r}, {device_config.serialize()}, {use_likelihood!r})"
    )
    if _is_siglip(directory):
        return Matcher.from_device_config(device_config, directory), fingerprint
    model = load_model(directory, device_config)
    if not use_likelihood:
        guidance_model = model.guidance_model if isinstance(model, TrainableModel) else None
        for candidate in (guidance_model, model):
            if isinstance(candidate, ImageTextScorer):
                return candidate, fingerprint
    if not isinstance(model, AutoregressiveModel):
        raise CutlineError(f"{name} is not autoregressive, so it has no likelihood to rank by.")
    return LikelihoodScorer(model), fingerprint


def _is_siglip(name: ModelName) -> bool:
    if name == "siglip":  # The alias is recognized without downloading the model.
        return True
    return read_json_config(resolve_scorer_directory(name) / CONFIG_FILE).get("model_type") == "siglip"


def get_model_class(architecture: str) -> "type[TrainableModel]":
    model_class = find_method(architecture).model_class
    if model_class is None:
        raise CutlineError(f"{architecture} fine-tunes a trained model. Name one with `start`.")
    return model_class
