"""Training batches. A batch depends only on the seed and its index, so resuming needs no loader state."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import msgspec
import numpy as np
import torch
from torch import Tensor

from cutline.data.dataset import Example, StyleCorpus
from cutline.data.image_storage import ImageFile
from cutline.errors import CutlineError
from cutline.models.caption_model import CaptionModel
from cutline.retrieval.embedding_store import EmbeddingStore
from cutline.training.config import Recipe
from cutline.training.distributed import DistributedContext

# If an image has more captions than this, each batch takes a new random subset.
_MAX_CAPTIONS_PER_IMAGE = 5
_STATISTICS_BATCH_SIZE = 256  # Images per batch for data-dependent initialization.

RecipeT = TypeVar("RecipeT", bound=Recipe, covariant=True)

UserRewardFunction = Callable[[list[str], list[str]], Iterable[float]]
"""Maps captions and the names of their images to one reward per caption."""


@dataclass(frozen=True)
class Batch:
    features: Tensor
    """Packed image features, with one row per image."""
    example_indices: list[int]
    """The index of each image in `TrainingData.examples`."""
    caption_token_ids: list[list[int]]
    """The target token ids of each caption, ending in EOS unless it was truncated."""
    image_indices: list[int]
    """Each caption's row of `features`."""
    progress: float = 0.0
    """The completed fraction of the stage, from 0 to 1."""
    texts: Sequence[str] = ()
    """The captions before tokenization."""


@dataclass(frozen=True)
class AuxiliaryInputs:
    """The inputs of a run other than its images and captions."""

    load_embedding_store: Callable[[str], EmbeddingStore]
    """Maps the name of an image-text scorer to its embeddings of the training and validation images."""
    is_warm_start: bool = False
    """Whether the model starts from trained weights."""
    unpaired_texts: Sequence[str] = ()
    """The sentences or poems of `text`."""
    source_examples: Sequence[Example] = ()
    """Captioned images from the source domain, which the initial model was trained on."""
    reward_functions: Mapping[str, UserRewardFunction] = field(default_factory=dict)


def _raise_missing_auxiliary_inputs(name: str) -> EmbeddingStore:
    raise CutlineError(f"cannot load the scorer {name}: this TrainingData has no auxiliary_inputs")


@dataclass(frozen=True)
class TrainingData(Generic[RecipeT]):
    examples: Sequence[Example]
    read_features: Callable[[Sequence[Example]], Tensor]
    model: CaptionModel
    recipe: RecipeT
    validation_examples: Sequence[Example] = ()
    styles: Mapping[str, StyleCorpus] = field(default_factory=dict)
    auxiliary_inputs: AuxiliaryInputs = field(
        default_factory=lambda: AuxiliaryInputs(_raise_missing_auxiliary_inputs)
    )

    def replace_recipe_fields(self, **values: Any) -> Self:
        """Return a copy whose recipe has these `values`, by attribute name and not by public name."""
        return replace(self, recipe=msgspec.structs.replace(self.recipe, **values))

    def create_reward_data(self, epochs: float, learning_rate: float) -> Self:
        """Return a copy for fine-tuning with noisy policy gradients: AdamW without weight decay."""
        return self.replace_recipe_fields(
            epochs=epochs, learning_rate=learning_rate, optimizer="adamw", weight_decay=0
        )

    def create_text_only_data(self, sentences: Sequence[str], batch_size_multiplier: int = 1) -> Self:
        """Return a copy whose examples are `sentences` without images. Features have shape (batch, 0)."""
        examples = [Example("", ImageFile(Path()), b"", [sentence], "train") for sentence in sentences]
        data = self.replace_recipe_fields(batch_size=batch_size_multiplier * self.recipe.batch_size)
        return replace(data, examples=examples, read_features=lambda batch: torch.zeros(len(batch), 0))

    def create_tuning_data(self) -> Self:
        """Return a copy whose examples are the validation images, or training images if there are none."""
        return replace(
            self, examples=(self.validation_examples or self.examples)[: self.recipe.max_validation_images]
        )

    @property
    def batch_size(self) -> int:
        return min(self.recipe.batch_size, len(self.examples))

    def get_batch(self, batch_index: int, distributed: DistributedContext, progress: float = 0.0) -> Batch:
        """Return this process's shard of a batch. Batches are slices of the concatenated shuffled epochs."""
        batch_size = max(self.batch_size, distributed.world_size)
        example_count = len(self.examples)
        example_indices = []
        for position in range(batch_index * batch_size, (batch_index + 1) * batch_size):
            epoch, offset = divmod(position, example_count)
            example_indices.append(_get_epoch_permutation(example_count, self.recipe.seed, epoch)[offset])
        return self._collate_batch(distributed.get_local_shard(example_indices), batch_index, progress)

    def get_sample_batch(self, image_count: int = _STATISTICS_BATCH_SIZE) -> Batch:
        """Return a random batch of up to `image_count` images that is identical in every process."""
        permutation = _get_epoch_permutation(len(self.examples), self.recipe.seed, 0)
        return self._collate_batch(permutation[:image_count], batch_index=0, progress=0.0)

    def iter_sequential_batches(self, batch_size: int = _STATISTICS_BATCH_SIZE) -> Iterator[Batch]:
        """Yield every image once, in order and without sharding."""
        indices = range(len(self.examples))
        for start in range(0, len(indices), batch_size):
            yield self._collate_batch(indices[start : start + batch_size], batch_index=0, progress=0.0)

    def encode_all_captions(self) -> list[list[int]]:
        """Return the target token ids of every caption of every example."""
        return [self.encode_target(caption) for example in self.examples for caption in example.captions]

    def _collate_batch(self, example_indices: Sequence[int], batch_index: int, progress: float) -> Batch:
        rng = np.random.default_rng([self.recipe.seed, batch_index])
        examples = [self.examples[index] for index in example_indices]
        texts = []
        image_indices = []
        for image_index, example in enumerate(examples):
            for caption_index in rng.permutation(len(example.captions))[:_MAX_CAPTIONS_PER_IMAGE]:
                texts.append(example.captions[caption_index])
                image_indices.append(image_index)
        return Batch(
            features=self.read_features(examples),
            example_indices=list(example_indices),
            caption_token_ids=[self.encode_target(text) for text in texts],
            image_indices=image_indices,
            progress=progress,
            texts=texts,
        )

    def encode_target(self, caption: str) -> list[int]:
        """Return the token ids and EOS, or the first `max_tokens` ids without EOS if there are more."""
        token_ids = self.model.encode_caption(caption)
        if len(token_ids) > self.recipe.max_tokens:
            return token_ids[: self.recipe.max_tokens]
        return [*token_ids, self.model.tokenizer.eos_token_id]


@lru_cache(maxsize=4)
def _get_epoch_permutation(example_count: int, seed: int, epoch: int) -> list[int]:
    return list(np.random.default_rng([seed, epoch, example_count]).permutation(example_count).tolist())
