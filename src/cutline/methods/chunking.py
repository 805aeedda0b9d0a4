"""Shallow parsing of the training captions into noun, verb and prepositional phrases."""

from typing import Any

from cutline.errors import CutlineError
from cutline.metrics.language import is_english
from cutline.text.chunks import Chunk, split_into_chunks
from cutline.training.dataloader import TrainingData


def chunk_captions(training_data: TrainingData[Any], method: str) -> list[list[list[Chunk]]]:
    """Return the chunks of the training captions, indexed by image, caption and position."""
    require_english(training_data, method)
    return [list(map(split_into_chunks, example.captions)) for example in training_data.examples]


def require_english(training_data: TrainingData[Any], method: str) -> None:
    if not is_english([caption for example in training_data.examples for caption in example.captions]):
        raise CutlineError(
            f"{method} parses the training captions, and supports only English. Choose another method."
        )
