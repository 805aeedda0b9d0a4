"""BLEU-1 to 4 (Papineni et al., 2002), with coco-caption's smoothing and closest reference length."""

import numpy as np

from cutline.metrics.arrays import FloatArray, find_runs
from cutline.metrics.pairs import MAX_NGRAM_ORDER, CandidateReferencePairs
from cutline.metrics.statistics import MetricStatistics

_NUMERATOR_EPSILON = 1e-15
_DENOMINATOR_EPSILON = 1e-9


def compute_bleu(pairs: CandidateReferencePairs) -> MetricStatistics:
    """Return per-candidate columns: 4 clipped match counts, 4 n-gram counts, closest reference length."""
    candidate_count = len(pairs.candidates)
    lengths = pairs.corpus.lengths
    match_counts = []
    for ngrams in pairs.ngrams:
        max_reference_counts = np.maximum.reduceat(
            ngrams.reference_counts, find_runs(ngrams.entry_indices)[0]
        )
        clipped_counts = np.minimum(ngrams.counts[: len(max_reference_counts)], max_reference_counts)
        match_counts.append(
            np.bincount(ngrams.line_indices[: len(max_reference_counts)], clipped_counts, candidate_count)
        )
    ngram_counts = [np.maximum(lengths[:candidate_count] - n, 0) for n in range(MAX_NGRAM_ORDER)]

    length_differences = np.abs(lengths[pairs.reference_indices] - lengths[pairs.candidate_indices])
    # The minimum of the packed (difference, length) is the closest length, and the shorter one on a tie.
    closest_lengths = (
        np.minimum.reduceat(length_differences << 32 | lengths[pairs.reference_indices], pairs.pair_offsets)
        & 0xFFFFFFFF
    )
    return MetricStatistics(
        np.column_stack([*match_counts, *ngram_counts, closest_lengths]).astype(float), _compute_scores
    )


def _compute_scores(sums: FloatArray) -> dict[str, FloatArray]:
    match_counts = sums[:, :MAX_NGRAM_ORDER]
    ngram_counts = sums[:, MAX_NGRAM_ORDER:-1]
    reference_length = sums[:, -1]
    precision_products = np.cumprod(
        (match_counts + _NUMERATOR_EPSILON) / (ngram_counts + _DENOMINATOR_EPSILON), axis=1
    )
    brevity_penalty = np.exp(
        np.minimum(
            0, 1 - (reference_length + _DENOMINATOR_EPSILON) / (ngram_counts[:, 0] + _NUMERATOR_EPSILON)
        )
    )
    return {
        f"Bleu_{n}": precision_products[:, n - 1] ** (1 / n) * brevity_penalty
        for n in range(1, MAX_NGRAM_ORDER + 1)
    }
