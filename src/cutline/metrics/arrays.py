"""Vectorized operations on ragged and sorted arrays, for processing a whole corpus at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.integer[Any]]
FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]


def compute_offsets(sizes: IntArray) -> IntArray:
    """Return the exclusive cumulative sum: the start of each group when the groups are concatenated."""
    return np.cumsum(sizes) - sizes


def expand_ranges(starts: IntArray, sizes: IntArray) -> tuple[IntArray, IntArray]:
    """Concatenate the ranges `[start, start + size)`. Return each element's range index and its value."""
    range_indices = np.repeat(np.arange(len(sizes)), sizes)
    return range_indices, (starts - compute_offsets(sizes))[range_indices] + np.arange(len(range_indices))


def find_runs(values: IntArray) -> tuple[IntArray, IntArray]:
    """Return the start index and the size of each run of equal values."""
    is_run_start = np.ones(len(values), dtype=bool)
    is_run_start[1:] = values[1:] != values[:-1]
    starts = np.flatnonzero(is_run_start)
    return starts, np.diff(starts, append=len(values))


def sort_unique(values: IntArray) -> IntArray:
    """Return the sorted distinct values. For integers this is several times faster than `np.unique`."""
    sorted_values = np.sort(values)
    return sorted_values[find_runs(sorted_values)[0]]


def find_sorted_indices(sorted_keys: IntArray, queries: IntArray) -> IntArray:
    """Return the index of each query in `sorted_keys`, or -1 if it is absent."""
    if not len(sorted_keys):
        return np.full(len(queries), -1)
    indices = np.minimum(np.searchsorted(sorted_keys, queries), len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == queries, indices, -1)


def lookup_sorted(sorted_keys: IntArray, values: IntArray, queries: IntArray) -> IntArray:
    """Return `values[i]` for each query that equals `sorted_keys[i]`, or 0 if the query is absent."""
    indices = find_sorted_indices(sorted_keys, queries)
    return np.where(indices >= 0, values[indices], 0) if len(values) else np.zeros_like(indices)


def join_equal_keys(left: IntArray, right: IntArray) -> tuple[IntArray, IntArray]:
    """Return arrays `i` and `j` of all index pairs with `left[i] == right[j]`, sorted by `i`, then `j`."""
    order = np.argsort(right, kind="stable")
    starts, sizes = find_runs(right[order])
    groups = find_sorted_indices(right[order[starts]], left)
    left_indices = np.flatnonzero(groups >= 0)
    range_indices, sorted_indices = expand_ranges(starts[groups[left_indices]], sizes[groups[left_indices]])
    return left_indices[range_indices], order[sorted_indices]


def divide_or_zero(numerator: FloatArray | IntArray, denominator: FloatArray | IntArray) -> FloatArray:
    """Return `numerator / denominator`, or 0 where `denominator` is 0."""
    quotient = np.zeros(np.broadcast(numerator, denominator).shape)
    np.divide(numerator, denominator, out=quotient, where=denominator != 0)
    return quotient
