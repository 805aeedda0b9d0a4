"""Reference-free caption scores: the cosine similarity of SigLIP's image and text embeddings.

SigLIP: Zhai et al., "Sigmoid Loss for Language Image Pre-Training", 2023.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from cutline.data.images import ImageSource
from cutline.encoders.encoder import DEFAULT_ENCODER, Pixels, PretrainedImageEncoder
from cutline.encoders.features import BOX_DIM, ImageFeatures
from cutline.errors import CutlineError, ImageError
from cutline.retrieval.scorer import DualEncoder
from cutline.retrieval.text_cache import TextEmbeddingCache
from cutline.runtime.device import DeviceConfig, select_device_config
from cutline.runtime.prefetch import prefetch_batches
from cutline.runtime.sessions import InferenceSession, load_session_factories
from cutline.storage.hub import read_json_config, resolve_model_directory
from cutline.storage.model_directory import read_tensors
from cutline.storage.model_files import TOKENIZER_FILE
from cutline.text.subwords import load_tokenizer
from cutline.utils.filesystem import compute_cache_key

_TEXT_TOWER_BUILDER = "cutline.retrieval.text_tower:build_text_tower"
_DEFAULT_MAX_POSITIONS = 64  # For a config without `max_position_embeddings`.


@dataclass(frozen=True)
class Match:
    """The score of one caption for one image."""

    caption: str
    score: float
    """The cosine similarity of the image and text embeddings."""
    probability: float
    """SigLIP's probability that the caption matches the image. It increases monotonically with `score`."""


class Matcher(DualEncoder):
    """Scores how well captions match images, with SigLIP. Each tower is loaded on first use.

    Args:
        model: The directory or hub name of a SigLIP model. "siglip" selects the default.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "bf16", "fp16" or "fp32".

    Raises:
        CutlineError: If `model` is not a SigLIP model, or `device` or `precision` is unavailable.
    """

    encoder: PretrainedImageEncoder

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_ENCODER,
        *,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        if precision == "int8":
            raise CutlineError("`precision='int8'` is not supported by SigLIP: use auto or fp32")
        self._device_config = select_device_config(device, precision).to_float_precision()
        self._directory = resolve_model_directory(DEFAULT_ENCODER if model == "siglip" else model)
        config = read_json_config(self._directory / "config.json")
        if config.get("model_type") != "siglip":
            raise CutlineError(f"{model}: not a SigLIP model")
        self.encoder = PretrainedImageEncoder.from_directory(self._directory, self._device_config)
        text_config = config.get("text_config", {})
        self._max_positions: int = text_config.get("max_position_embeddings", _DEFAULT_MAX_POSITIONS)
        self._tokenizer = load_tokenizer(self._directory / TOKENIZER_FILE)
        padding = self._tokenizer.padding
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._eos_token_id = self._tokenizer.encode("").ids[-1]
        # SigLIP pads with EOS. SigLIP 2 has a separate padding token.
        self._pad_token_id = padding["pad_id"] if padding else self._eos_token_id

    @classmethod
    def from_device_config(
        cls, device_config: DeviceConfig, model: str | os.PathLike[str] = DEFAULT_ENCODER
    ) -> "Matcher":
        """Create a matcher on the same device as another model.

        Args:
            device_config: The other model's device and precision. int8 is replaced with floating point.
            model: The directory or hub name of a SigLIP model.
        """
        precision = device_config.to_float_precision().precision
        return cls(model, device=str(device_config.device), precision=precision)

    def match(self, image: ImageSource, caption: str) -> Match:
        """Return the score of one caption for one image.

        Args:
            image: An image, in any form that `Captioner.caption` accepts.
            caption: The text to score.

        Raises:
            ImageError: If `image` cannot be read.
        """
        return self._match_batch([([caption], self.encoder.preprocess_image(image))])[0][0]

    def match_many(
        self, items: Iterable[tuple[ImageSource, Sequence[str]]]
    ) -> Iterator[list[Match] | ImageError]:
        """Score the captions of many images, in batches.

        Args:
            items: `(image, captions)` pairs. `captions` is a sequence of strings, or one string.

        Yields:
            For each image in order, one `Match` per caption, or an `ImageError` if the image cannot be read.
        """
        images = (([texts] if isinstance(texts, str) else texts, image) for image, texts in items)
        batch_size = self._device_config.image_batch_size
        for batch in prefetch_batches(
            self.encoder.preprocess_image, self._device_config, images, batch_size, batch_size
        ):
            readable = [(texts, pixels) for texts, pixels in batch if not isinstance(pixels, ImageError)]
            matches = iter(self._match_batch(readable) if readable else ())
            for _, pixels in batch:
                yield pixels if isinstance(pixels, ImageError) else next(matches)

    def _match_batch(self, batch: Sequence[tuple[Sequence[str], Pixels]]) -> list[list[Match]]:
        captions, pixels = zip(*batch, strict=True)
        unique_texts = list(dict.fromkeys(chain.from_iterable(captions)))
        if not unique_texts:
            return [[] for _ in batch]
        columns = {text: index for index, text in enumerate(unique_texts)}
        cosines = self.compute_score_matrix(self.encoder.encode(pixels), unique_texts)
        scale, bias = self._logit_scale_and_bias
        rows = zip(captions, cosines.tolist(), (cosines * scale + bias).sigmoid().tolist(), strict=True)
        return [
            [Match(text, scores[columns[text]], probabilities[columns[text]]) for text in image_captions]
            for image_captions, scores, probabilities in rows
        ]

    def embed_images(self, features: Tensor) -> Tensor:
        """Return L2-normalized image embeddings (batch, embedding_dim).

        Args:
            features: The packed features that `self.encoder` returns.
        """
        return normalize(ImageFeatures.from_packed(features).pooled.float())

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return L2-normalized text embeddings (len(texts), embedding_dim).

        Args:
            texts: The texts. One that exceeds SigLIP's context length is split into windows of equal length,
                whose embeddings are averaged.
        """
        # SigLIP was trained on lower case. JSON can hold a lone surrogate, which the tokenizer rejects.
        texts = [text.lower().encode(errors="ignore").decode() for text in texts]
        window_size = self._max_positions - 1  # One position is reserved for EOS.
        windows = []
        text_indices = []
        for text_index, encoding in enumerate(self._tokenizer.encode_batch(texts, add_special_tokens=False)):
            window_count = max(1, math.ceil(len(encoding.ids) / window_size))
            for token_ids in np.array_split(np.array(encoding.ids, dtype=np.int64), window_count):
                # SigLIP was trained on texts padded to full length, and pools the last position.
                padding = [self._pad_token_id] * (window_size - len(token_ids))
                windows.append([*token_ids, self._eos_token_id, *padding])
                text_indices.append(text_index)
        input_ids = torch.from_numpy(np.array(windows, np.int64))
        batches = torch.split(input_ids, self._device_config.image_batch_size)
        with self._device_config.acquire_compute_lock():
            embeddings = normalize(torch.cat([self._text_tower(batch) for batch in batches]))
        sums = embeddings.new_zeros(len(texts), embeddings.shape[1])
        return normalize(sums.index_add(0, torch.tensor(text_indices, device=sums.device), embeddings))

    def embed_words(self, words: Sequence[str]) -> Tensor:
        """Return the result of `embed_texts`, through an on-disk cache.

        Args:
            words: The texts to embed.
        """
        cache_key = compute_cache_key((self.encoder.fingerprint, self._pad_token_id))
        shape = (self.encoder.shape[1] - BOX_DIM,)
        cache = TextEmbeddingCache(self.embed_texts, cache_key, shape, self.encoder.device_config)
        return cache.get_embeddings(words)

    @cached_property
    def _text_tower(self) -> InferenceSession:
        factories = load_session_factories(_TEXT_TOWER_BUILDER, self._directory, self._device_config, "text")
        return factories["text"]()

    @cached_property
    def _logit_scale_and_bias(self) -> tuple[float, float]:
        tensors: dict[str, Tensor] = {}
        for file in self._directory.glob("*.safetensors"):
            tensors |= read_tensors(file, selected_names={"logit_scale", "logit_bias"})[0]
        return math.exp(tensors["logit_scale"]), float(tensors["logit_bias"])
