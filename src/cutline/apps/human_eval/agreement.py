"""Inter-rater agreement: Krippendorff's ordinal alpha, and the fraction of answer pairs that are equal.

Krippendorff, "Computing Krippendorff's Alpha-Reliability" (2011). A caption may have any number of raters.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from cutline.metrics.arrays import FloatArray
from cutline.metrics.statistics import MetricStatistics


def compute_agreement_statistics(
    answers_by_image: Iterable[Iterable[Sequence[int]]], level_count: int
) -> MetricStatistics:
    """Return per-image statistics for the scores "alpha" and "same".

    `answers_by_image[image][caption]` holds at least two answers, each from 1 to `level_count`.
    """
    coincidences = [
        sum(_compute_coincidence_matrix(answers, level_count) for answers in image_answers)
        for image_answers in answers_by_image
    ]
    return MetricStatistics(np.array(coincidences), _compute_agreement_scores)


def _compute_coincidence_matrix(answers: Sequence[int], level_count: int) -> FloatArray:
    """Return one caption's flattened `(level, level)` pair counts, scaled to give each answer weight 1."""
    counts = np.bincount(answers, minlength=level_count + 1)[1:].astype(float)
    pair_counts: FloatArray = np.outer(counts, counts) - np.diag(counts)
    return pair_counts.ravel() / (len(answers) - 1)


def _compute_agreement_scores(coincidence_sums: FloatArray) -> dict[str, FloatArray]:
    """Return the scores of each row of `coincidence_sums`, whose shape is `(resample, level * level)`."""
    level_count = math.isqrt(coincidence_sums.shape[1])
    coincidences = coincidence_sums.reshape(-1, level_count, level_count)
    counts = coincidences.sum(axis=2)
    totals = coincidence_sums.sum(axis=1)
    ranks = counts.cumsum(axis=1) - counts / 2
    distances = (ranks[:, :, None] - ranks[:, None, :]) ** 2
    observed_disagreement = (coincidences * distances).sum(axis=(1, 2))
    expected_disagreement = np.einsum("ri,rj,rij->r", counts, counts, distances) / (totals - 1)
    with np.errstate(invalid="ignore"):  # Alpha is undefined if all answers are equal.
        return {
            "alpha": 1 - observed_disagreement / expected_disagreement,
            "same": coincidences.trace(axis1=1, axis2=2) / totals,
        }
