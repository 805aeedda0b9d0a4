"""METEOR 1.5 for English (Denkowski and Lavie, 2014): exact, stem, synonym and paraphrase matches."""

from collections.abc import Iterator

import numpy as np

from cutline.metrics.arrays import FloatArray, compute_offsets, divide_or_zero, expand_ranges, find_runs
from cutline.metrics.meteor.alignment import MAX_PAIRS, MAX_WORDS, align_matches
from cutline.metrics.meteor.matching import find_matches
from cutline.metrics.meteor.normalize import normalize_line
from cutline.metrics.meteor.tables import MeteorTables, load_tables
from cutline.metrics.pairs import CandidateReferencePairs
from cutline.metrics.statistics import MetricStatistics, MetricUnavailableError

_ALPHA = 0.85  # weight of precision against recall
_BETA = 0.2  # exponent of the fragmentation penalty
_GAMMA = 0.6  # maximum fragmentation penalty
_DELTA = 0.75  # weight of content words against function words
_MATCH_TYPE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6, 0.6])  # indexed by MatchType
_COST_PER_BLOCK = 1 << 21  # in pairs of words
_COST_PER_PAIR = 2 * _COST_PER_BLOCK // MAX_PAIRS


def compute_meteor(pairs: CandidateReferencePairs) -> MetricStatistics:
    """Return the METEOR statistics of each candidate.

    Raises `MetricUnavailableError` if the tables are missing, or a caption exceeds `MAX_WORDS` or
    `MAX_MATCH_COUNT`.
    """
    tables = load_tables()
    return MetricStatistics(
        np.concatenate([_compute_best_statistics(block, tables) for block in _split_into_blocks(pairs)]),
        _compute_scores,
    )


def _split_into_blocks(pairs: CandidateReferencePairs) -> Iterator[CandidateReferencePairs]:
    """Yield the normalized corpus in blocks that need similar memory, whatever the caption lengths."""
    lengths = pairs.corpus.lengths
    costs = np.add.reduceat(
        lengths[pairs.candidate_indices] * lengths[pairs.reference_indices] + _COST_PER_PAIR,
        pairs.pair_offsets,
    )
    for start, size in zip(*find_runs(compute_offsets(costs) // _COST_PER_BLOCK), strict=True):
        block_slice = slice(start, start + size)
        references = [
            list(map(normalize_line, pairs.references[image])) for image in pairs.image_indices[block_slice]
        ]
        block = CandidateReferencePairs(list(map(normalize_line, pairs.candidates[block_slice])), references)
        if block.corpus.lengths.max() > MAX_WORDS:
            raise MetricUnavailableError(f"a caption has more than {MAX_WORDS:,} words")
        yield block


def _compute_best_statistics(pairs: CandidateReferencePairs, tables: MeteorTables) -> FloatArray:
    """Return each candidate's statistics against its best reference (the first one on a tie)."""
    statistics = _compute_pair_statistics(pairs, tables)
    order = np.lexsort((-_compute_scores(statistics)["METEOR"], pairs.candidate_indices))
    return statistics[order[pairs.pair_offsets]]


def _compute_pair_statistics(pairs: CandidateReferencePairs, tables: MeteorTables) -> FloatArray:
    """Return statistics of shape (pairs, 6).

    The columns are the matched and total word weight of the candidate, the same two for the reference, the
    mean number of matched words per side, and the number of chunks.
    """
    corpus = pairs.corpus
    pair_count = len(pairs.reference_indices)
    matches = find_matches(pairs, tables)
    selected, chunk_counts = align_matches(matches, pair_count)
    pair_indices = matches.pair[selected]
    match_weights = _MATCH_TYPE_WEIGHTS[matches.match_type[selected]]

    is_function_word = tables.function_words.find_rows(corpus.vocabulary_hashes) >= 0
    token_weights = np.where(is_function_word, 1 - _DELTA, _DELTA)[corpus.token_ids]
    line_weights = np.bincount(corpus.line_indices, token_weights, len(pairs.lines))
    columns = []
    matched_word_counts = np.zeros(pair_count)
    for line_indices, spans in (
        (pairs.candidate_indices, matches.candidate),
        (pairs.reference_indices, matches.reference),
    ):
        starts = corpus.starts[line_indices[pair_indices]] + spans.start[selected]
        match_indices, token_indices = expand_ranges(starts, spans.length[selected])
        weights = match_weights[match_indices] * token_weights[token_indices]
        columns += [np.bincount(pair_indices[match_indices], weights, pair_count), line_weights[line_indices]]
        matched_word_counts += np.bincount(pair_indices[match_indices], minlength=pair_count)

    # A pair that is fully matched in one chunk has no fragmentation penalty.
    word_counts = corpus.lengths[pairs.candidate_indices] + corpus.lengths[pairs.reference_indices]
    is_single_chunk = (matched_word_counts == word_counts) & (chunk_counts == 1)
    return np.column_stack([*columns, matched_word_counts / 2, np.where(is_single_chunk, 0, chunk_counts)])


def _compute_scores(sums: FloatArray) -> dict[str, FloatArray]:
    candidate_matched, candidate_total, reference_matched, reference_total, word_counts, chunk_counts = sums.T
    precision = divide_or_zero(candidate_matched, candidate_total)
    recall = divide_or_zero(reference_matched, reference_total)
    f_mean = divide_or_zero(precision * recall, _ALPHA * precision + (1 - _ALPHA) * recall)
    return {"METEOR": f_mean * (1 - _GAMMA * divide_or_zero(chunk_counts, word_counts) ** _BETA)}
