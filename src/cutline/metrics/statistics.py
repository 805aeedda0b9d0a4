"""The return type of every metric: per-image statistics, and the function that aggregates them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from cutline.errors import CutlineError
from cutline.metrics.arrays import FloatArray, divide_or_zero


class MetricUnavailableError(CutlineError):
    """A metric cannot be computed. The message is a lowercase clause that gives the reason."""


@dataclass(frozen=True)
class MetricStatistics:
    """Additive statistics, so that one function scores an image, the corpus or a resampled corpus."""

    values: FloatArray  # (images, columns)
    compute_scores: Callable[[FloatArray], dict[str, FloatArray]]  # (rows, columns) -> {key: (rows,)}

    @classmethod
    def from_ratio(cls, name: str, numerator: ArrayLike, denominator: ArrayLike = 1) -> "MetricStatistics":
        """Return statistics for `sum(numerator) / sum(denominator)`: by default, the mean over images."""
        statistics = np.column_stack(np.broadcast_arrays(numerator, denominator)).astype(float)
        return cls(statistics, partial(_compute_ratio, name))

    def compute_image_scores(self) -> dict[str, FloatArray]:
        return self.compute_scores(self.values)

    def compute_corpus_scores(self) -> dict[str, float]:
        scores = self.compute_scores(self.values.sum(axis=0, keepdims=True))
        return {name: float(value[0]) for name, value in scores.items()}


def _compute_ratio(name: str, sums: FloatArray) -> dict[str, FloatArray]:
    return {name: divide_or_zero(sums[:, 0], sums[:, 1])}
