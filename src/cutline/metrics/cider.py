"""CIDEr-D (Vedantam et al., 2015), as a score and as a training reward."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
from numpy.typing import ArrayLike

from cutline.errors import CutlineError
from cutline.metrics.arrays import FloatArray, IntArray, divide_or_zero, lookup_sorted, sort_unique
from cutline.metrics.pairs import MAX_NGRAM_ORDER, CandidateReferencePairs
from cutline.metrics.statistics import MetricStatistics

_SIGMA = 6.0
_EOS_TOKEN = "<END>"  # Tokens are lowercase, so this cannot collide with a word.


@dataclass(frozen=True)
class DocumentFrequencies:
    """For each n-gram, the number of images whose references contain it."""

    image_count: int
    hashes: list[IntArray]  # one sorted array per n-gram order
    counts: list[IntArray]

    @classmethod
    def from_pairs(cls, pairs: CandidateReferencePairs) -> "DocumentFrequencies":
        counts: list[IntArray] = []
        for ngrams in pairs.ngrams:
            is_reference = ngrams.line_indices >= len(pairs.candidates)
            image_ngram_keys = sort_unique(
                pairs.line_to_image[ngrams.line_indices[is_reference]] << 32 | ngrams.ngram_ids[is_reference]
            )
            counts.append(np.bincount(image_ngram_keys & 0xFFFFFFFF, minlength=len(ngrams.hashes)))
        return cls(len(pairs.references), [ngrams.hashes for ngrams in pairs.ngrams], counts)

    def compute_idf(self, order: int, hashes: IntArray) -> FloatArray:
        """Return the inverse document frequency of each n-gram hash. `order` is 0 for unigrams."""
        counts = lookup_sorted(self.hashes[order], self.counts[order], hashes)
        weights: FloatArray = np.log(self.image_count) - np.log(np.maximum(counts, 1))
        return weights

    def compute_fingerprint(self) -> str:
        digest = sha256()
        for hashes, counts in zip(self.hashes, self.counts, strict=True):
            digest.update(hashes.tobytes() + counts.tobytes())
        return f"{self.image_count}-{digest.hexdigest()[:8]}"


def compute_cider(
    pairs: CandidateReferencePairs, frequencies: DocumentFrequencies | None = None
) -> MetricStatistics:
    """Return CIDEr-D. `frequencies` defaults to those of the references in `pairs`, as in coco-caption."""
    similarity = compute_similarities(pairs, frequencies or DocumentFrequencies.from_pairs(pairs))
    return MetricStatistics.from_ratio(
        "CIDEr", np.add.reduceat(similarity, pairs.pair_offsets) / pairs.reference_counts
    )


def compute_similarities(pairs: CandidateReferencePairs, frequencies: DocumentFrequencies) -> FloatArray:
    """Return the CIDEr-D of each candidate against each single reference, of shape (pairs,)."""
    similarity = np.zeros(len(pairs.reference_indices))
    for order, ngrams in enumerate(pairs.ngrams):
        squared_idf = frequencies.compute_idf(order, ngrams.hashes)[ngrams.ngram_ids] ** 2
        norms = np.sqrt(np.bincount(ngrams.line_indices, squared_idf * ngrams.counts**2, len(pairs.lines)))
        clipped_counts = np.minimum(ngrams.counts[ngrams.entry_indices], ngrams.reference_counts)
        products = squared_idf[ngrams.entry_indices] * clipped_counts * ngrams.reference_counts
        dot_products = np.bincount(ngrams.pair_indices, products, len(similarity))
        similarity += divide_or_zero(
            dot_products, norms[pairs.candidate_indices] * norms[pairs.reference_indices]
        )

    bigram_counts = np.maximum(pairs.corpus.lengths - 1, 0)
    similarity *= np.exp(
        -((bigram_counts[pairs.candidate_indices] - bigram_counts[pairs.reference_indices]) ** 2)
        / (2 * _SIGMA**2)
    )
    return 10 / MAX_NGRAM_ORDER * similarity


class CiderReward:
    """CIDEr-D for batches of sampled captions, with the document frequencies of the training set.

    All captions must be tokenized already, with spaces between the tokens.

    Args:
        references: The reference captions of each training image. At least two images are required.
        count_end: If True, the end of a sentence counts as a token. Without it, training learns to stop at
            "with a".
    """

    def __init__(self, references: Sequence[Sequence[str]], *, count_end: bool = True) -> None:
        if len(references) < 2 or any(isinstance(lines, str) or not len(lines) for lines in references):
            raise CutlineError("`references` must have at least two images, each with a list of captions.")
        self._eos_suffix = f" {_EOS_TOKEN}" if count_end else ""
        self._references = [[line + self._eos_suffix for line in lines] for lines in references]
        self._frequencies = DocumentFrequencies.from_pairs(CandidateReferencePairs([], self._references))

    def __call__(
        self, candidates: Sequence[str], images: ArrayLike, finished: ArrayLike = True
    ) -> FloatArray:
        """Return the reward of each candidate, of shape (candidates,).

        Args:
            candidates: Tokenized captions.
            images: For each candidate, the index of its image in `references`.
            finished: Whether each candidate ended with EOS rather than at the length limit.
        """
        unique_images, image_indices = np.unique(np.asarray(images, dtype=np.int64), return_inverse=True)
        if isinstance(candidates, str) or image_indices.shape != (len(candidates),):
            raise CutlineError("`candidates` must be a list, and `images` must have one index per candidate.")
        if ((unique_images < 0) | (unique_images >= len(self._references))).any():
            raise CutlineError(
                f"`images` must be indices into `references`, from 0 to {len(self._references) - 1}."
            )
        finished_mask = np.broadcast_to(finished, image_indices.shape)
        lines = [
            line + self._eos_suffix if is_finished else line
            for line, is_finished in zip(candidates, finished_mask, strict=True)
        ]
        references = [self._references[index] for index in unique_images]
        pairs = CandidateReferencePairs(lines, references, image_indices)
        return compute_cider(pairs, self._frequencies).compute_image_scores()["CIDEr"]
