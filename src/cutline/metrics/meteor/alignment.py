"""METEOR's beam search for an alignment, vectorized over all sentence pairs.

The search moves through the reference. At each match boundary, a path takes a match that starts there or
skips the word. Paths are ranked by higher coverage, then fewer chunks, then lower distance. Beam search is
not exhaustive, so the published scores depend on these details, including the order of tied paths.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutline.metrics.arrays import BoolArray, IntArray, compute_offsets, expand_ranges, find_runs, sort_unique
from cutline.metrics.meteor.matching import Matches, MatchType, Spans

BEAM_SIZE = 40

# A path's rank is one packed integer; lower is better. From the high bits: pair index, uncovered words,
# chunk count, distance.
_CHUNK_RANK_UNIT = 1 << 22
_WORD_RANK_UNIT = 1 << 33
_PAIR_RANK_UNIT = 1 << 46
MAX_PAIRS = (1 << 63) // _PAIR_RANK_UNIT
MAX_WORDS = _WORD_RANK_UNIT // _CHUNK_RANK_UNIT - 1
_NO_INDEX = -1


@dataclass(frozen=True)
class _MatchBoundaries:
    """The sorted reference positions at which a match starts or ends. The search visits only these."""

    pair: IntArray
    position: IntArray
    first_transition: IntArray
    transition_count: IntArray


@dataclass(frozen=True)
class _Transitions:
    """For each boundary, its matches followed by a skip. An unambiguous match cannot be skipped."""

    match: IntArray
    word_mask: NDArray[Any]  # bit mask of the matched candidate words
    start: IntArray  # in the candidate
    end: IntArray  # in the candidate
    reference_end: IntArray
    coverage: IntArray
    distance: IntArray


def align_matches(matches: Matches, pair_count: int) -> tuple[IntArray, IntArray]:
    """Return the indices of the matches in the best alignments, and the chunk count of each pair."""
    boundaries, transitions = _build_transitions(matches)
    is_last = np.append(boundaries.pair[1:] != boundaries.pair[:-1], True)
    chunk_counts = np.zeros(pair_count, dtype=np.int64)

    # Each array has one element per path.
    boundary = find_runs(boundaries.pair)[0]
    rank = boundaries.pair[boundary] * _PAIR_RANK_UNIT + (_PAIR_RANK_UNIT - _WORD_RANK_UNIT)
    used_mask = np.zeros(len(boundary), dtype=transitions.word_mask.dtype)
    distance = np.zeros_like(boundary)
    next_position = np.zeros_like(boundary)  # the first reference position after the path's matches
    chunk_end = np.full_like(boundary, _NO_INDEX)
    history = []
    while len(boundary):
        # A path inside a matched phrase can only take the boundary's last transition, the skip.
        in_phrase = next_position > boundaries.position[boundary]
        branch_count = np.where(in_phrase, 1, boundaries.transition_count[boundary])
        parent, transition = expand_ranges(
            boundaries.first_transition[boundary] + boundaries.transition_count[boundary] - branch_count,
            branch_count,
        )
        valid = np.flatnonzero((used_mask[parent] & transitions.word_mask[transition]) == 0)
        parent = parent[valid]
        transition = transition[valid]

        in_chunk = (chunk_end != _NO_INDEX) & ~in_phrase
        ends_chunk = in_chunk[parent] & (chunk_end[parent] != transitions.start[transition])
        new_rank = (
            rank[parent] - transitions.coverage[transition] * _WORD_RANK_UNIT + ends_chunk * _CHUNK_RANK_UNIT
        )
        # METEOR adds a transition's distance to its later siblings, not to the path that takes it.
        distance_offsets = compute_offsets(transitions.distance[transition])
        new_distance = (distance - distance_offsets[find_runs(parent)[0]])[parent] + distance_offsets
        order = np.argsort(new_rank + np.minimum(new_distance, _CHUNK_RANK_UNIT - 1), kind="stable")

        # Sorting reorders paths only within a pair, so the group offsets remain valid.
        group_starts, group_sizes = find_runs(boundary[parent])
        is_finished = is_last[boundary[parent[group_starts]]]
        best = order[group_starts[is_finished]]
        chunk_counts[new_rank[best] // _PAIR_RANK_UNIT] = new_rank[best] % _WORD_RANK_UNIT // _CHUNK_RANK_UNIT
        selected = order[
            expand_ranges(group_starts, np.where(is_finished, 0, np.minimum(group_sizes, BEAM_SIZE)))[1]
        ]
        history.append((parent[selected], transition[selected], parent[best], transition[best]))

        parent = parent[selected]
        transition = transition[selected]
        boundary = boundary[parent] + 1
        rank = new_rank[selected]
        distance = new_distance[selected]
        used_mask = used_mask[parent] | transitions.word_mask[transition]
        chunk_end = np.where(in_phrase[parent], chunk_end[parent], transitions.end[transition])
        next_position = np.maximum(next_position[parent], transitions.reference_end[transition])

    match_indices = transitions.match[_trace_back(history)]
    return match_indices[match_indices != _NO_INDEX], chunk_counts


def _trace_back(history: list[tuple[IntArray, IntArray, IntArray, IntArray]]) -> IntArray:
    """Return the transition indices of the best paths, by following the back pointers in `history`."""
    paths: IntArray = np.zeros(0, dtype=np.int64)
    selected = [paths]
    for parents, transitions, best_parents, best_transitions in reversed(history):
        selected += [transitions[paths], best_transitions]
        paths = np.concatenate([parents[paths], best_parents])
    return np.concatenate(selected)


def _build_transitions(matches: Matches) -> tuple[_MatchBoundaries, _Transitions]:
    candidate = matches.candidate
    reference = matches.reference
    start_keys = matches.pair << 32 | reference.start
    boundary_keys = sort_unique(np.concatenate([start_keys, start_keys + reference.length]))
    boundary_indices = np.searchsorted(boundary_keys, start_keys)
    is_unambiguous = _is_unambiguous(matches.pair, candidate) & _is_unambiguous(matches.pair, reference)
    skip_counts = np.ones(len(boundary_keys), dtype=np.int64)
    skip_counts[boundary_indices[is_unambiguous]] = 0
    transition_counts = np.bincount(boundary_indices, minlength=len(boundary_keys)) + skip_counts
    match_indices = np.arange(len(boundary_indices))
    transition_indices = match_indices + compute_offsets(skip_counts)[boundary_indices]

    def build_column(match_values: NDArray[Any], skip_value: int) -> NDArray[Any]:
        column = np.full(transition_counts.sum(), skip_value, dtype=match_values.dtype)
        column[transition_indices] = match_values
        return column

    ends = candidate.start + candidate.length
    mask_dtype = np.uint64 if ends.max(initial=0) <= 64 else object  # Python integers have no size limit.
    word_masks = ((1 << candidate.length) - 1).astype(mask_dtype) << candidate.start.astype(mask_dtype)
    inexact_coverage = candidate.length // 2 + reference.length // 2
    boundaries = _MatchBoundaries(
        pair=boundary_keys >> 32,
        position=boundary_keys & 0xFFFFFFFF,
        first_transition=compute_offsets(transition_counts),
        transition_count=transition_counts,
    )
    transitions = _Transitions(
        match=build_column(match_indices, _NO_INDEX),
        word_mask=build_column(word_masks, 0),
        start=build_column(candidate.start, _NO_INDEX),
        end=build_column(ends, _NO_INDEX),
        reference_end=build_column(reference.start + reference.length, 0),
        coverage=build_column(np.where(matches.match_type == MatchType.EXACT, 2, inexact_coverage), 0),
        distance=build_column(np.abs(candidate.start - reference.start), 0),
    )
    return boundaries, transitions


def _is_unambiguous(pair: IntArray, spans: Spans) -> BoolArray:
    """Return, for each match, whether no other match of its pair overlaps its span in `spans`."""
    extent = np.zeros(pair.max(initial=0) + 1, dtype=np.int64)
    np.maximum.at(extent, pair, spans.start + spans.length)
    match, word = expand_ranges(compute_offsets(extent)[pair] + spans.start, spans.length)
    is_exclusive: BoolArray = np.bincount(match, np.bincount(word)[word], len(pair)) == spans.length
    return is_exclusive
