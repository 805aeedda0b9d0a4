"""Minimum error rate training (Och, 2003): tune the weights that rerank n-best lists."""

from collections.abc import Callable

import numpy as np

from cutline.metrics.arrays import FloatArray, IntArray

CorpusScoreFunction = Callable[[FloatArray], FloatArray]
"""Maps rows of sufficient statistics, each summed over a corpus, to one corpus score per row."""

_RESTART_COUNT = 4
_MAX_ITERATIONS = 6


def run_mert(
    features: FloatArray,
    statistics: FloatArray,
    compute_score: CorpusScoreFunction,
    initial_weights: FloatArray,
    seed: int,
) -> FloatArray:
    """Return the feature weights that maximize the corpus score of each list's top candidate.

    `features` and `statistics` have shape (lists, candidates, columns). The result scores at least as well
    as `initial_weights`.
    """
    rng = np.random.default_rng(seed)
    # A feature that is constant within every list gets no noise, since no line search would correct it.
    is_varying = np.ptp(features, axis=1).any(axis=0)
    noise_scale = is_varying / (features.std(axis=(0, 1)) + 0.1)

    def score_weights(weights: FloatArray) -> float:
        top_indices = (features @ weights).argmax(axis=1)
        totals = statistics[np.arange(len(top_indices)), top_indices].sum(axis=0, keepdims=True)
        return float(compute_score(totals)[0])

    def run_coordinate_ascent(weights: FloatArray) -> FloatArray:
        for _ in range(_MAX_ITERATIONS):
            previous_score = score_weights(weights)
            for axis, direction in enumerate(np.eye(len(weights))):
                step = _run_line_search(features @ weights, features[..., axis], statistics, compute_score)
                weights = max(weights, weights + step * direction, key=score_weights)
            if score_weights(weights) == previous_score:
                break
        return weights

    starting_points = [initial_weights]
    for _ in range(_RESTART_COUNT):
        starting_points.append(initial_weights + rng.normal(size=len(initial_weights)) * noise_scale)
    return max(map(run_coordinate_ascent, starting_points), key=score_weights)


def _run_line_search(
    intercepts: FloatArray, slopes: FloatArray, statistics: FloatArray, compute_score: CorpusScoreFunction
) -> float:
    """Return the step along one weight that maximizes the corpus score.

    A candidate's model score is a line in the step, so the corpus score changes only at the breakpoints of
    each list's upper envelope. `intercepts` and `slopes` have shape (lists, candidates).
    """
    active_lists: IntArray = np.arange(len(intercepts))
    top_indices: IntArray = np.lexsort((-intercepts, slopes))[:, 0]  # The top lines at step -inf.
    initial_totals = statistics[active_lists, top_indices].sum(axis=0)
    breakpoints = []
    deltas = []
    while len(active_lists):
        crossings, next_indices = _find_next_envelope_line(
            intercepts[active_lists], slopes[active_lists], top_indices
        )
        has_crossing = np.isfinite(crossings)
        active_lists = active_lists[has_crossing]
        previous_indices = top_indices[has_crossing]
        top_indices = next_indices[has_crossing]
        breakpoints.append(crossings[has_crossing])
        deltas.append(statistics[active_lists, top_indices] - statistics[active_lists, previous_indices])
    edges = np.concatenate(breakpoints)
    if not len(edges):
        return 0.0
    order = np.argsort(edges, kind="stable")
    edges = np.concatenate([[edges.min() - 2], edges[order], [edges.max() + 2]])
    scores = compute_score(np.vstack([initial_totals, np.concatenate(deltas)[order]]).cumsum(axis=0))
    best_interval = np.where(np.diff(edges) > 1e-9, scores, -np.inf).argmax()
    return float(edges[best_interval : best_interval + 2].mean())


def _find_next_envelope_line(
    intercepts: FloatArray, slopes: FloatArray, top_indices: IntArray
) -> tuple[FloatArray, IntArray]:
    """Return, per list, the step at which a steeper line first crosses the top line, and that line's index.

    The step is infinite if no line is steeper.
    """
    rows = np.arange(len(top_indices))
    slope_gaps = slopes - slopes[rows, top_indices, None]
    intercept_gaps = intercepts[rows, top_indices, None] - intercepts
    crossings = np.divide(
        intercept_gaps, slope_gaps, out=np.full_like(intercept_gaps, np.inf), where=slope_gaps > 0
    )
    return crossings.min(axis=1), crossings.argmin(axis=1)
