"""Find the settings that could have no effect on a run, so that they are refused and not ignored."""

from collections.abc import Mapping
from typing import Any

from cutline.data.dataset import Dataset
from cutline.errors import CutlineError
from cutline.jobs.run_config import RunConfig

_SCHEDULE_SETTINGS = ("minutes", "epochs", "min_steps", "steps", "batch_size")
_OPTIMIZER_SETTINGS = ("optimiser", "learning_rate", "weight_decay")
_CROSS_ENTROPY_SETTINGS = ("label_smoothing", "scheduled_sampling")
_MODEL_SELECTION_SETTINGS = ("metric", "patience")
_SPLIT_SETTINGS = ("hold_out", "split_seed")
_DROPOUT_SETTINGS = ("dropout", "word_dropout", "feature_dropout", "region_dropout")

UNUSED_SETTINGS: Mapping[str, tuple[str, ...]] = {
    "adapter": ("min_count", "scheduled_sampling"),
    "cdb-lstm": ("scheduled_sampling",),
    "dense": ("scheduled_sampling",),
    "ngram": (
        *_SCHEDULE_SETTINGS,
        *_OPTIMIZER_SETTINGS,
        *_CROSS_ENTROPY_SETTINGS,
        *_MODEL_SELECTION_SETTINGS,
    ),
    "paragraph": ("scheduled_sampling",),
    "phrase": (*_CROSS_ENTROPY_SETTINGS, *_MODEL_SELECTION_SETTINGS),
    "poem": ("metric",),
    "retrieval": (
        *_SCHEDULE_SETTINGS,
        *_OPTIMIZER_SETTINGS,
        *_CROSS_ENTROPY_SETTINGS,
        *_MODEL_SELECTION_SETTINGS,
        "max_tokens",
    ),
    "scst": (*_CROSS_ENTROPY_SETTINGS, *_DROPOUT_SETTINGS, "min_count", "max_tokens"),
    "semstyle": ("scheduled_sampling",),
    "show-adapt-tell": ("metric",),
    "template": (*_CROSS_ENTROPY_SETTINGS, *_MODEL_SELECTION_SETTINGS),
    "voice": (*_MODEL_SELECTION_SETTINGS, *_SPLIT_SETTINGS, "min_count", "scheduled_sampling"),
}
"""By method: the settings that it inherits with its recipe or model config, and never reads."""


def check_unused_settings(settings: Mapping[str, Any], run_config: RunConfig, dataset: Dataset) -> None:
    """Raise if one of the user's `settings` would be ignored. The value 0 means "off", and is accepted."""
    reasons = _find_unused_settings(run_config, dataset)
    for name, value in (run_config.model_config.to_dict() | run_config.recipe.to_dict()).items():
        if value and name in settings and name in reasons:
            raise CutlineError(f"`{name}={value!r}` has no effect {reasons[name]}. Omit it.")


def _find_unused_settings(run_config: RunConfig, dataset: Dataset) -> dict[str, str]:
    """Return the reason for each unused setting, as a phrase that follows "has no effect"."""
    method = run_config.method_name
    recipe = run_config.recipe.to_dict()
    reasons: dict[str, str] = {}

    def add_reason(reason: str, *names: str) -> None:
        for name in names:
            reasons.setdefault(name, reason)

    add_reason(f"on the method {method}", *UNUSED_SETTINGS.get(method, ()))
    if recipe["steps"]:
        epoch_settings = [name for name in recipe if name.endswith("epochs")]
        add_reason(f"with `steps={recipe['steps']}`, the length of every stage", "min_steps", *epoch_settings)

    validation_examples = dataset.get_split("val")
    if validation_examples:
        add_reason(f"on {dataset.source}, which has its own validation split", *_SPLIT_SETTINGS)
    elif not recipe["hold_out"]:
        add_reason("with `hold_out=0` and no validation split", "split_seed", *_MODEL_SELECTION_SETTINGS)

    if method == "dense" and not run_config.is_warm_start:
        add_reason(
            "on the method dense without `start`: it keeps its last weights", *_MODEL_SELECTION_SETTINGS
        )
    if method == "actor-critic" and run_config.is_warm_start:
        add_reason("on the method actor-critic with `start`", "epochs", "min_count", *_CROSS_ENTROPY_SETTINGS)
    if method == "actor-critic" and not any(
        example.captions for example in validation_examples or dataset.examples
    ):
        add_reason("without captions to validate on", "metric")
    if method == "show-adapt-tell" and recipe["seeding"]:
        add_reason("with `seeding=True`", "word_epochs")
    if method == "show-adapt-tell" and not recipe["seeding"]:
        add_reason("with `seeding=False`, which uses `word_epochs`", "epochs")
    return reasons
