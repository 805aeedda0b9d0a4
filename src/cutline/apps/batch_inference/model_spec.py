"""The arguments with which each worker loads the same model. They are sent instead of the weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cutline.data.caption import Caption
from cutline.storage.fingerprint import compute_file_digests
from cutline.utils.filesystem import compute_cache_key


class LoadedModel(NamedTuple):
    settings: dict[str, str]
    """The model fingerprint, options and precision. They do not depend on the machine."""
    generate_captions: Callable[[Iterable[bytes]], Iterable[Caption]]


@dataclass(frozen=True)
class ModelSpec:
    models: Sequence[str] = ("default",)
    rerank: str | None = None
    precision: str = "auto"
    batch_size: int | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "models", tuple(map(_resolve_model_path, self.models)))
        object.__setattr__(self, "rerank", self.rerank and _resolve_model_path(self.rerank))

    def load_model(self, device: str, precision: str | None = None) -> LoadedModel:
        """Load the model. `precision` overrides `self.precision` for loading, but not in the settings."""
        from cutline.pipelines.captioner import GENERATION_REVISION, load
        from cutline.pipelines.model_loading import resolve_scorer_directory

        captioner = load(
            self.models, rerank=self.rerank, device=device, precision=precision or self.precision
        )
        options = captioner.resolve_options(**self.options)
        directories = captioner.model_directories
        if self.rerank:
            directories = [*directories, resolve_scorer_directory(self.rerank)]

        def generate_captions(images: Iterable[bytes]) -> Iterable[Caption]:
            for batch in captioner.iter_caption_batches(images, options, self.batch_size):
                yield from batch

        fingerprint = compute_cache_key([GENERATION_REVISION, *map(compute_file_digests, directories)])
        settings = {"model": fingerprint, "options": options.serialize(), "precision": self.precision}
        return LoadedModel(settings, generate_captions)


def _resolve_model_path(model: str) -> str:
    """Make a local model directory absolute, because workers have another working directory."""
    return str(Path(model).absolute()) if Path(model).is_dir() else model
