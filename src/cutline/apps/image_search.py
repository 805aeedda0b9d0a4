"""`cutline.Index`: text-to-image and image-to-text retrieval over a directory of images."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from cutline.data.file_listing import find_images
from cutline.data.image_storage import ImageFile
from cutline.data.images import ImageSource
from cutline.data.readers.captions import format_name_list
from cutline.data.readers.discovery import find_captions
from cutline.errors import CutlineError, ImageError
from cutline.models.likelihood_scorer import LikelihoodScorer
from cutline.pipelines.model_loading import ModelName, load_image_text_scorer, resolve_scorer_directory
from cutline.retrieval.embedding_store import EmbeddingStore
from cutline.retrieval.scorer import DualEncoder
from cutline.runtime.device import check_precision_support, select_device_config
from cutline.storage.digest_cache import compute_cached_digests
from cutline.storage.model_directory import is_cutline_model, read_vocabulary

log = logging.getLogger(__name__)

_MAX_EXHAUSTIVE_IMAGES = 1000
_RERANK_CANDIDATE_COUNT = 50
_MIN_PRIOR_IMAGES = 8
_MAX_TEXT_LENGTH = 10_000


@dataclass(frozen=True)
class SearchResult:
    """A score, with the `file` from `Index.images` or the `sentence` from `Index.sentences`."""

    score: float
    file: Path | None = None
    sentence: str | None = None


class Index:
    """A search index of the images in a directory.

    Embeddings are cached by image content, so a moved or renamed file is not encoded again. A model that is
    not a dual encoder must score each image-text pair: above 1,000 images, it reranks SigLIP's top 50.

    Args:
        folder: The directory of images. Subdirectories are included.
        model: The scorer: "siglip", or the directory or hub name of a model.
        likelihood: If True, rank by log p(sentence | image), even if `model` has another scoring function.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "int8", "bf16", "fp16" or "fp32".

    Attributes:
        files: The indexed image files.
        failed: An `ImageError` for each image file that cannot be read.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: ModelName = "siglip",
        *,
        likelihood: bool = False,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        self.folder = Path(folder)
        self._check_directory()
        self._device_config = select_device_config(device, precision)
        scorer, fingerprint = load_image_text_scorer(model, self._device_config, likelihood)
        check_precision_support(str(model), precision, scorer.encoder.device_config)
        self._embedding_store = EmbeddingStore(scorer, fingerprint)
        # Ranks all images by dot product: either the model itself, or SigLIP as a first stage.
        self._dual_encoder_store = self._embedding_store if isinstance(scorer, DualEncoder) else None
        model_directory = resolve_scorer_directory(model)
        self._vocabulary = read_vocabulary(model_directory) if is_cutline_model(model_directory) else None
        self.files: list[Path] = []
        self.failed: list[ImageError] = []
        self.update()

    def update(self) -> None:
        """Index the images that were added or changed, and drop those that were deleted."""
        self._check_directory()
        results = compute_cached_digests(find_images([self.folder]).images, self.folder)
        digests = {file: digest for file, digest in results.items() if isinstance(digest, bytes)}
        images = {digest: ImageFile(file) for file, digest in digests.items()}
        failure_reasons = self._embedding_store.add_images(images)
        if self._dual_encoder_store is None and len(images) > _MAX_EXHAUSTIVE_IMAGES:
            log.info(
                "The directory has more than %d images, so this model reranks SigLIP's top %d.",
                _MAX_EXHAUSTIVE_IMAGES,
                _RERANK_CANDIDATE_COUNT,
            )
            self._dual_encoder_store = EmbeddingStore(*load_image_text_scorer("siglip", self._device_config))
        if self._dual_encoder_store not in (None, self._embedding_store):
            failure_reasons |= self._dual_encoder_store.add_images(images)

        self.failed = [error for error in results.values() if isinstance(error, ImageError)]
        for file, digest in digests.items():
            if digest in failure_reasons:
                self.failed.append(ImageError(str(file), failure_reasons[digest]))
        self.files = [file for file, digest in digests.items() if digest not in failure_reasons]
        self._digests = [digests[file] for file in self.files]
        if self._dual_encoder_store and self.files:
            self._image_embeddings = self._dual_encoder_store.read_embeddings(self._digests).float()

    def images(self, sentence: str, top: int = 10) -> list[SearchResult]:
        """Return the images that best match a sentence, by descending score.

        Args:
            sentence: The query, of 1 to 10,000 characters.
            top: The maximum number of results.
        """
        _validate_query([sentence], top)
        if self._vocabulary and (unknown_tokens := self._vocabulary.find_unknown_tokens(sentence)):
            log.warning("This model's vocabulary does not contain %s.", format_name_list(unknown_tokens))
        if not self.files:
            return []
        candidates: Sequence[int] = range(len(self.files))
        if self._dual_encoder_store:
            dual_encoder = self._dual_encoder_store.scorer
            assert isinstance(dual_encoder, DualEncoder)
            text_embedding = dual_encoder.embed_texts([sentence])[0].to(self._image_embeddings)
            scores = self._image_embeddings @ text_embedding
            if self._dual_encoder_store is self._embedding_store:
                ranking = _select_top_k(scores, top)
                return [SearchResult(score, file=self.files[index]) for index, score in ranking]
            candidates = [index for index, _ in _select_top_k(scores, max(top, _RERANK_CANDIDATE_COUNT))]
        digests = [self._digests[index] for index in candidates]
        scores = self._embedding_store.compute_score_matrix(digests, [sentence])[:, 0]
        ranking = _select_top_k(scores, top)
        return [SearchResult(score, file=self.files[candidates[index]]) for index, score in ranking]

    def sentences(
        self, image: ImageSource, sentences: Sequence[str] | None = None, top: int = 10
    ) -> list[SearchResult]:
        """Return the sentences that best match an image, by descending score.

        Args:
            image: The query, in any form that `Captioner.caption` accepts. It need not be in the index.
            sentences: The candidates. The default is all captions that are stored in the indexed directory.
            top: The maximum number of results.
        """
        scorer = self._embedding_store.scorer
        pixels = scorer.encoder.preprocess_image(image)
        if sentences is None:
            sentences = self._read_captions()
        elif isinstance(sentences, str):
            sentences = [sentences]
        texts = list(dict.fromkeys(text for text in sentences if text.strip()))
        if not texts:
            raise CutlineError("there is no sentence to rank.")
        _validate_query(texts, top)
        scores = self._embedding_store.score_new_image(pixels, texts)
        if isinstance(scorer, LikelihoodScorer) and len(set(self._digests)) < _MIN_PRIOR_IMAGES:
            raise CutlineError(
                f"{self.folder}: ranking sentences by likelihood needs {_MIN_PRIOR_IMAGES} images in this "
                "directory, to estimate each sentence's prior probability."
            )
        if self._digests:
            scores = scores - self._embedding_store.compute_text_prior(self._digests, texts)
        return [SearchResult(score, sentence=texts[index]) for index, score in _select_top_k(scores, top)]

    def _read_captions(self) -> list[str]:
        captions: list[str] = []
        for caption_set in find_captions(self.folder):
            for image in caption_set.images:
                captions.extend(image.captions)
        return captions

    def _check_directory(self) -> None:
        if not self.folder.is_dir():
            raise CutlineError(f"{self.folder}: no such directory")


def _validate_query(texts: Sequence[str], top: int) -> None:
    if top < 1:
        raise CutlineError(f"`top` must be at least 1, not {top}")
    for text in texts:
        if not text.strip() or len(text) > _MAX_TEXT_LENGTH:
            raise CutlineError(
                f"a sentence must have from 1 to {_MAX_TEXT_LENGTH:,} characters, not {text[:40]!r}"
            )


def _select_top_k(scores: Tensor, k: int) -> list[tuple[int, float]]:
    """Return `(index, score)` for the `k` highest scores, sorted by descending score and then by index."""
    values, indices = torch.topk(scores, min(k, len(scores)))
    return sorted(zip(indices.tolist(), values.tolist(), strict=True), key=lambda pair: (-pair[1], pair[0]))
