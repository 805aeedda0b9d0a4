"""Retrieval metrics: recall at k and median rank, for text-to-image and image-to-text retrieval."""

import numpy as np

from cutline.metrics.arrays import FloatArray, IntArray
from cutline.metrics.scores import Scores
from cutline.metrics.statistics import MetricStatistics

_RECALL_K_VALUES = (1, 5, 10)


def compute_image_ranks(scores: FloatArray, image_indices: IntArray) -> IntArray:
    """Return the 1-based rank of each caption's image. Ties get the worst rank.

    `scores` has shape (images, captions), and `image_indices` gives the image of each caption.
    """
    ranks: IntArray = (~(scores < scores[image_indices, np.arange(len(image_indices))])).sum(axis=0)
    return ranks


def compute_caption_ranks(scores: FloatArray, image_indices: IntArray) -> IntArray:
    """Return the 1-based rank of each image's best-scoring ground-truth caption."""
    is_positive = np.arange(len(scores))[:, None] == image_indices
    best_positive = np.where(is_positive, scores, -np.inf).max(axis=1, keepdims=True)
    ranks: IntArray = 1 + (~(scores < best_positive) & ~is_positive).sum(axis=1)
    return ranks


def add_recall(scores: Scores, key_prefix: str, ranks: IntArray, image_indices: IntArray) -> None:
    """Add recall at k and the median of `ranks` to `scores`.

    `image_indices` gives the image of each query, because confidence intervals resample images.
    """
    for k in _RECALL_K_VALUES:
        hit_counts = np.bincount(image_indices, ranks <= k)
        scores.add_statistics(
            MetricStatistics.from_ratio(f"{key_prefix}_R@{k}", hit_counts, np.bincount(image_indices))
        )
    scores[f"{key_prefix}_median_rank"] = int(np.median(ranks))
