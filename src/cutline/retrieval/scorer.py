"""The interfaces of image-text scorers, which image search and reranking use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class ImageTextScorer(ABC):
    encoder: Any
    """The `ImageEncoder` whose features it takes."""

    @abstractmethod
    def compute_score_matrix(self, features: Tensor, texts: Sequence[str]) -> Tensor:
        """Return the scores (images, texts) of all pairs. Higher is better."""

    def compute_text_prior(self, get_other_features: Callable[[], Tensor], texts: Sequence[str]) -> Tensor:
        """Return a baseline (texts,) to subtract from each text's scores before texts are compared.

        `get_other_features` returns the features of a sample of images, for scorers that need one.
        """
        return torch.zeros(len(texts))


class DualEncoder(ImageTextScorer):
    """Scores a pair by the dot product of two embeddings, so images can be indexed without the texts."""

    @abstractmethod
    def embed_images(self, features: Tensor) -> Tensor: ...

    @abstractmethod
    def embed_texts(self, texts: Sequence[str]) -> Tensor: ...

    def compute_score_matrix(self, features: Tensor, texts: Sequence[str]) -> Tensor:
        image_embeddings = self.embed_images(features).float()
        return image_embeddings @ self.embed_texts(texts).to(image_embeddings).T
