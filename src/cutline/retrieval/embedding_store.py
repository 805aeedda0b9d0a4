"""Score many images against texts, with the query-independent work for each image cached on disk."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from cutline.data.image_storage import StoredImage
from cutline.encoders.encoder import ImageEncoder
from cutline.encoders.feature_cache import FeatureCache
from cutline.retrieval.scorer import DualEncoder, ImageTextScorer
from cutline.retrieval.text_cache import TextEmbeddingCache
from cutline.utils.filesystem import compute_cache_key

_IMAGE_BATCH_SIZE = 128
_TEXT_BATCH_SIZE = 1024
TEXT_PRIOR_IMAGE_COUNT = 32
"""The number of images over which the text prior, log mean p(text | image), is estimated."""


class EmbeddingStore:
    """Stores one embedding per image for a `DualEncoder`, and the full features for any other scorer."""

    def __init__(self, scorer: ImageTextScorer, fingerprint: str) -> None:
        self.scorer = scorer
        self._fingerprint = fingerprint
        self._feature_cache = FeatureCache(scorer.encoder)
        self._encoder: ImageEncoder = scorer.encoder
        if isinstance(scorer, DualEncoder):
            self._encoder = _ImageEmbeddingEncoder(scorer, fingerprint)
        self._cache = FeatureCache(self._encoder)

    def add_images(self, images: Mapping[bytes, StoredImage]) -> dict[bytes, str]:
        """Store the embeddings of `images`. Returns the reason for each undecodable image, by digest."""
        missing = self._cache.find_missing(images)
        unencoded = self._feature_cache.find_missing(missing)
        # Training, or another scorer, may have cached the features already.
        cached_digests = [digest for digest in missing if digest not in unencoded]
        for batch in _split_into_batches(cached_digests, _IMAGE_BATCH_SIZE):
            features = self._feature_cache.read_features(batch)
            self._cache.append_features(batch, self._embed_features(features))
        results = self._cache.encode_and_store(unencoded)
        progress = tqdm(results, desc="index", total=len(unencoded), leave=False, unit="image", disable=None)
        return {digest: error.reason for digest, error in progress if error}

    def read_embeddings(self, digests: Sequence[bytes]) -> Tensor:
        return self._cache.read_features(digests)

    def score_new_image(self, image: Any, texts: Sequence[str]) -> Tensor:
        """Return the scores (texts,) of a preprocessed image, without storing it."""
        return self._score_texts(self._encoder.encode([image]), texts)[0]

    def compute_score_matrix(self, digests: Sequence[bytes], texts: Sequence[str]) -> Tensor:
        """Return the scores (images, texts) of the stored images with these digests."""
        batch_size = _IMAGE_BATCH_SIZE
        if not isinstance(self.scorer, DualEncoder):  # It runs its network on every pair.
            batch_size = max(4, _IMAGE_BATCH_SIZE // len(texts))
        batches = _split_into_batches(digests, batch_size)
        progress = tqdm(batches, desc="ranking", leave=False, disable=None, delay=1)
        return torch.cat([self._score_texts(self.read_embeddings(batch), texts) for batch in progress])

    def score_pairs(self, digests: Sequence[bytes], texts: Sequence[str]) -> Tensor:
        """Return the score of `digests[i]` with `texts[i]`. Needs a `DualEncoder`, and caches no text."""
        assert isinstance(self.scorer, DualEncoder)
        text_embeddings = self.scorer.embed_texts(texts)
        return (self.read_embeddings(digests).to(text_embeddings) * text_embeddings).sum(dim=1).cpu()

    def compute_text_prior(self, digests: Sequence[bytes], texts: Sequence[str]) -> Tensor:
        """Return the scorer's text prior over the lowest `digests`: a deterministic, unbiased sample."""
        return self.scorer.compute_text_prior(
            lambda: self.read_embeddings(sorted(digests)[:TEXT_PRIOR_IMAGE_COUNT]), texts
        )

    def _embed_features(self, features: Tensor) -> Tensor:
        return self.scorer.embed_images(features) if isinstance(self.scorer, DualEncoder) else features

    def _score_texts(self, embeddings: Tensor, texts: Sequence[str]) -> Tensor:
        batches = _split_into_batches(texts, _TEXT_BATCH_SIZE)
        return torch.cat([self._score_batch(embeddings, batch) for batch in batches], dim=1)

    def _score_batch(self, embeddings: Tensor, texts: Sequence[str]) -> Tensor:
        if not isinstance(self.scorer, DualEncoder):
            return self.scorer.compute_score_matrix(embeddings, texts).float().cpu()
        cache_key = compute_cache_key((self._fingerprint, "texts"))
        text_cache = TextEmbeddingCache(
            self.scorer.embed_texts, cache_key, self._encoder.shape, self._encoder.device_config
        )
        return (embeddings.float() @ text_cache.get_embeddings(texts).T).cpu()


class _ImageEmbeddingEncoder:
    """Adapts the image side of a `DualEncoder` to the `ImageEncoder` protocol."""

    def __init__(self, dual_encoder: DualEncoder, fingerprint: str) -> None:
        self._dual_encoder = dual_encoder
        self._encoder: ImageEncoder = dual_encoder.encoder
        self.device_config = self._encoder.device_config
        self.fingerprint = compute_cache_key((fingerprint, self._encoder.fingerprint))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._dual_encoder.embed_texts(["a"])[0].shape)

    def preprocess_image(self, image: Any) -> Any:
        return self._encoder.preprocess_image(image)

    def encode(self, pixels: Sequence[Any]) -> Tensor:
        return self._dual_encoder.embed_images(self._encoder.encode(pixels))


def _split_into_batches(items: Sequence[Any], batch_size: int) -> list[Sequence[Any]]:
    return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
