"""Bootstrap confidence intervals and paired significance tests, by resampling images."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cutline.errors import CutlineError
from cutline.metrics.arrays import FloatArray
from cutline.metrics.statistics import MetricStatistics

DEFAULT_RESAMPLE_COUNT = 1000
_MAX_WEIGHTS_PER_BLOCK = 1 << 21


class ConfidenceInterval(NamedTuple):
    """The central 95% of the resampled values."""

    low: float
    high: float

    @classmethod
    def from_samples(cls, samples: FloatArray) -> "ConfidenceInterval":
        return cls(*np.percentile(samples, [2.5, 97.5]).tolist())


def bootstrap_scores(
    metric_statistics: Sequence[MetricStatistics], resample_count: int, seed: int
) -> dict[str, FloatArray]:
    """Return each score on `resample_count` corpora sampled with replacement.

    The same `seed` samples the same images for every system.
    """
    if not metric_statistics:
        return {}
    image_count = len(metric_statistics[0].values)
    rng = np.random.default_rng(seed)
    blocks = []
    for block_size in _iterate_block_sizes(resample_count, image_count):
        samples = rng.integers(image_count, size=(block_size, image_count))
        weights = np.array([np.bincount(sample, minlength=image_count) for sample in samples], dtype=float)
        block_scores: dict[str, FloatArray] = {}
        for statistics in metric_statistics:
            block_scores |= statistics.compute_scores(weights @ statistics.values)
        blocks.append(block_scores)
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def compute_p_values(
    first: Sequence[MetricStatistics], second: Sequence[MetricStatistics], resample_count: int, seed: int
) -> dict[str, float]:
    """Return the p-value of each score in a two-sided paired randomization test.

    It is the probability that randomly swapping the two systems' captions gives a difference at least as
    large as the observed one.
    """
    if not first:
        return {}
    image_count = len(first[0].values)
    rng = np.random.default_rng(seed)
    extreme_counts: Counter[str] = Counter()
    for block_size in _iterate_block_sizes(resample_count, image_count):
        swaps = rng.integers(2, size=(block_size, image_count)).astype(float)
        for baseline, system in zip(first, second, strict=True):
            # Row 0 swaps nothing, and so gives the observed difference.
            deltas = np.pad(swaps @ (system.values - baseline.values), ((1, 0), (0, 0)))
            baseline_scores = baseline.compute_scores(np.maximum(baseline.values.sum(axis=0) + deltas, 0))
            system_scores = baseline.compute_scores(np.maximum(system.values.sum(axis=0) - deltas, 0))
            for name in baseline_scores:
                differences = np.abs(baseline_scores[name] - system_scores[name])
                extreme_counts[name] += int((differences[1:] >= differences[0] - 1e-12).sum())
    return {name: (count + 1) / (resample_count + 1) for name, count in extreme_counts.items()}


def _iterate_block_sizes(resample_count: int, image_count: int) -> Iterator[int]:
    if image_count < 2 or resample_count < 1:
        raise CutlineError("Intervals and significance need at least two images and one resample.")
    block_size = max(1, _MAX_WEIGHTS_PER_BLOCK // image_count)
    return (min(block_size, resample_count - start) for start in range(0, resample_count, block_size))
