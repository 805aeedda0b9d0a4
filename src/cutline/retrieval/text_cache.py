"""An on-disk cache of text embeddings, stored in a `FeatureCache`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from tqdm import tqdm

from cutline.data.image_storage import compute_digest
from cutline.encoders.feature_cache import FeatureCache
from cutline.runtime.device import DeviceConfig


@dataclass
class TextEmbeddingCache:
    """Adapts a text encoder to the `ImageEncoder` protocol. `encode` is called only for uncached texts."""

    encode: Callable[[Sequence[str]], Tensor]
    fingerprint: str
    shape: tuple[int, ...]
    device_config: DeviceConfig

    def get_embeddings(self, texts: Sequence[str]) -> Tensor:
        """Return the float32 embeddings (len(texts), *shape)."""
        cache = FeatureCache(self)
        stored_texts = [_StoredText(text.encode(errors="ignore")) for text in texts]
        digests = [compute_digest(text.content) for text in stored_texts]
        missing = cache.find_missing(dict(zip(digests, stored_texts, strict=True)))
        results = cache.encode_and_store(missing)
        for _ in tqdm(
            results, desc="texts", total=len(missing), leave=False, unit="text", disable=None, delay=1
        ):
            pass
        return cache.read_features(digests).float()

    def preprocess_image(self, image: Any) -> str:
        """Decode the UTF-8 content of a `_StoredText`."""
        return str(image.decode())


@dataclass(frozen=True)
class _StoredText:
    """Adapts a text to the `StoredImage` protocol."""

    content: bytes

    def read_bytes(self) -> bytes:
        return self.content
