"""Training settings. One field declaration defines a setting's flag, TOML key, validation and help text."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_type_hints

import msgspec
from msgspec import Meta

from cutline.data.readers.text_io import read_text
from cutline.errors import CutlineError

PositiveInt = Annotated[int, Meta(ge=1, le=10**9)]
NonNegativeInt = Annotated[int, Meta(ge=0, le=2**63 - 1)]
SmallPositiveInt = Annotated[int, Meta(ge=1, le=256)]
Dimension = Annotated[int, Meta(ge=2, le=8192)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e30)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e6)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
_DROPOUT_MARKER = object()
DropoutRate = Annotated[Fraction, _DROPOUT_MARKER]
"""Marks the only model config fields that may differ from those of the initial model."""
StyleNames = Annotated[list[str], "The style names, set by --style NAME=FILE."]

_PUBLIC_NAMES = {
    "attention_order": "first",
    "attention_regularization_weight": "regulariser",
    "attention_size": "attention_width",
    "beam_size": "candidates",
    "consensus_size": "agreeing",
    "coverage_weight": "coverage",
    "critic_learning_rate": "critic_rate",
    "detector_learning_rate": "detector_rate",
    "entropy_weight": "entropy",
    "hidden_size": "width",
    "holdout_fraction": "hold_out",
    "joint_embedding_size": "joint_width",
    "kl_weight": "closeness",
    "length_normalization": "normalisation",
    "matching_model": "matcher",
    "max_minutes": "minutes",
    "max_ngrams": "ngrams",
    "max_phrases": "phrases",
    "max_validation_images": "validation_images",
    "min_phrase_count": "least",
    "min_transition_probability": "floor",
    "nms_iou_threshold": "overlap",
    "num_attributes": "attributes",
    "num_components": "components",
    "num_concepts": "concepts",
    "num_factors": "factors",
    "num_heads": "heads",
    "num_layers": "layers",
    "num_neighbors": "neighbours",
    "num_rollouts": "rollouts",
    "num_rounds": "rounds",
    "num_samples": "samples",
    "optimizer": "optimiser",
    "pseudo_label_init": "seeding",
    "reconstruction_weight": "rebuilding",
    "reinforce_weight": "reinforce",
    "reward_learning_rate": "reward_rate",
    "score_threshold": "sure",
    "smoothness_weight": "cohesion",
    "style_lm_init": "text_start",
    "style_output_weights": "own_words",
}
"""Maps an attribute to its public name: the flag, TOML key, `cutline.train` keyword and `config.json` key."""


class BaseConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename=_PUBLIC_NAMES):
    """The base of model configs and recipes. Declare a field as `name: Annotated[type, "help"] = default`."""

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with `overrides`, by public name. Strings are parsed, and unknown names ignored."""
        values = self.to_dict()
        for name, field_type, _ in self.iter_fields():
            try:
                values[name] = msgspec.convert(overrides.get(name, values[name]), field_type, strict=False)
            except msgspec.ValidationError as error:
                raise CutlineError(f"{name} cannot be {overrides[name]!r}: {error}") from error
        return type(self)(**dict(zip(self.__struct_fields__, values.values(), strict=True)))

    def to_dict(self) -> dict[str, Any]:
        """Return the values by public name."""
        return dict(zip(self.__struct_encode_fields__, msgspec.structs.astuple(self), strict=True))

    @classmethod
    def iter_fields(cls) -> Iterator[tuple[str, Any, str]]:
        """Yield the public name, type and help text of each field."""
        hints = get_type_hints(cls, include_extras=True)
        for attribute, public_name in zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True):
            yield public_name, hints[attribute], hints[attribute].__metadata__[-1]

    @classmethod
    def get_dropout_names(cls) -> set[str]:
        """Return the names of the fields of type `DropoutRate`."""
        return {
            name for name, field_type, _ in cls.iter_fields() if _DROPOUT_MARKER in field_type.__metadata__
        }


class Recipe(BaseConfig, frozen=True, kw_only=True):
    """Training hyperparameters. Each method has its own defaults, and may add fields."""

    max_minutes: Annotated[
        PositiveFloat | None, "Time budget for training, excluding feature extraction."
    ] = None
    epochs: Annotated[PositiveFloat, "Passes over the training images."] = 8.0
    min_steps: Annotated[NonNegativeInt, "Add epochs on a small dataset to reach this many steps."] = 300
    steps: Annotated[PositiveInt | None, "Steps per stage, instead of epochs."] = None
    seed: Annotated[NonNegativeInt, "Seed for initialization, shuffling and dropout."] = 0

    batch_size: Annotated[Annotated[int, Meta(ge=1, le=4096)], "Images per step, over all processes."] = 32
    optimizer: Annotated[
        Literal["muon", "adamw"], "muon (with AdamW for embeddings and biases) or adamw."
    ] = "muon"
    learning_rate: Annotated[PositiveFloat, "Peak learning rate."] = 4e-3
    weight_decay: Annotated[NonNegativeFloat, "Decoupled weight decay, on matrices only."] = 0.1
    label_smoothing: Annotated[Fraction, "Probability mass spread uniformly over the vocabulary."] = 0.1
    scheduled_sampling: Annotated[
        Fraction, "Final probability of feeding the decoder its own sampled token."
    ] = 0.0

    metric: Annotated[
        Literal["cider", "bleu", "rouge", "meteor", "perplexity"],
        "Selects the best model: cider, bleu, rouge, meteor or perplexity.",
    ] = "cider"
    patience: Annotated[
        NonNegativeInt | None, "Stop after this many validations without improvement. 0 keeps the last model."
    ] = None
    max_validation_images: Annotated[PositiveInt, "Maximum number of validation images."] = 1000

    holdout_fraction: Annotated[
        Annotated[float, Meta(ge=0, le=0.4)], "Fraction of images in each automatically created split."
    ] = 0.1
    split_seed: Annotated[NonNegativeInt, "Seed for automatically created splits."] = 0
    min_count: Annotated[
        PositiveInt | None, "Minimum count of a vocabulary word. By default, from 1 to 5."
    ] = None
    max_tokens: Annotated[Annotated[int, Meta(ge=1, le=2000)], "Truncate captions to this many tokens."] = 100

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        if "epochs" in overrides:  # Explicit epochs replace the default step counts.
            overrides = {"min_steps": 0, "steps": None, **overrides}
        return super().apply_overrides(overrides)


def validate_setting_names(overrides: Mapping[str, Any], valid_names: list[str], method_name: str) -> None:
    for name in overrides:
        if name not in valid_names:
            matches = difflib.get_close_matches(name, valid_names, n=1)
            hint = (
                f"Did you mean {matches[0]}?" if matches else f"`cutline methods {method_name}` lists them."
            )
            raise CutlineError(f"{method_name} has no setting {name!r}. {hint}")


def read_toml(file: Path) -> dict[str, Any]:
    """Return the file's settings by the keywords of `cutline.train`. Keys may be spelled as flags are."""
    try:
        table = tomllib.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise CutlineError(f"{file}: not valid TOML ({error})") from error
    settings = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name == "from":
            name = "start"
        if name in settings:
            raise CutlineError(f"{file}: the key {key!r} sets {name} a second time.")
        settings[name] = value
    return settings
