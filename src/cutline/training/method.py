"""`MethodSpec`, which each method's module exports as `METHOD`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cutline.training.config import Recipe
from cutline.training.cross_entropy import build_cross_entropy_stages
from cutline.training.dataloader import TrainingData
from cutline.training.guidance_model import GuidanceModel
from cutline.training.stages import Stage
from cutline.training.trainable_model import TrainableModel
from cutline.training.validation import ReferenceFreeMetric


class ProvidedInputs(NamedTuple):
    """Which of the optional inputs of `cutline.train` a run has."""

    has_captions: bool
    has_initial_model: bool
    has_text: bool
    has_source: bool


@dataclass(frozen=True)
class MethodSpec:
    model_class: type[TrainableModel] | None
    """None for a method that fine-tunes another model, and keeps its architecture and vocabulary."""
    recipe: Recipe
    build_stages: Callable[[Any, TrainingData[Any]], list[Stage]] = build_cross_entropy_stages
    """Returns the training stages for a model and its training data."""
    style_data_type: Literal["", "unpaired", "paired"] = ""
    """The data of each style: "unpaired" sentences, "paired" captions of training images, or "" if none."""
    needs_images: bool = True
    caption_requirement: Literal["needed", "optional", "unused"] = "needed"
    accepted_inputs: tuple[Literal["text", "verse", "source"], ...] = ()
    """"text" and "verse" accept `text`, read as sentences or as poems. "source" accepts `source`."""
    guidance_model_class: type[GuidanceModel] | None = None
    """If set, the method fine-tunes any word-level decoder, and uses `model_class` only without `start`."""
    validate_inputs: Callable[[Any, ProvidedInputs], None] = lambda recipe, provided_inputs: None
    """Raises if a required input is missing. It is called before features are computed."""
    create_validation_metric: Callable[[Any, TrainingData[Any]], ReferenceFreeMetric | None] = (
        lambda model, training_data: None
    )
    """Returns a metric for validation without references, or None to use the reference metrics."""

    @property
    def has_fixed_architecture(self) -> bool:
        """Whether the method trains only `model_class`. Otherwise it fine-tunes other architectures."""
        return self.model_class is not None and self.guidance_model_class is None


def build_no_stages(model: TrainableModel, training_data: TrainingData[Any]) -> list[Stage]:
    """`build_stages` for a model that `initialize_from_data` fits completely."""
    return []
