"""Find every match between a span of a candidate and a span of one of its references.

Related phrases are computed once for the vocabulary, and then joined with their occurrences.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cutline.metrics.arrays import (
    BoolArray,
    IntArray,
    compute_offsets,
    join_equal_keys,
    lookup_sorted,
    sort_unique,
)
from cutline.metrics.meteor.stemmer import stem_word
from cutline.metrics.meteor.tables import LookupTable, MeteorTables
from cutline.metrics.meteor.wordnet import find_synsets
from cutline.metrics.pairs import CandidateReferencePairs
from cutline.metrics.sentences import TokenizedCorpus, hash_words
from cutline.metrics.statistics import MetricUnavailableError

MAX_MATCH_COUNT = 1_000_000  # For one candidate, over all its references.


class MatchType(IntEnum):
    """The match types, in the order in which the search tries them."""

    EXACT = 0
    STEM = 1
    SYNONYM = 2
    PARAPHRASE_OF_REFERENCE = 3
    PARAPHRASE_OF_CANDIDATE = 4


@dataclass(frozen=True)
class Spans:
    """The candidate side or the reference side of matches, as token positions in the sentence."""

    start: IntArray
    length: IntArray


@dataclass(frozen=True)
class Matches:
    """Sorted by pair, then by start in the reference, then in the order in which the search tries them."""

    pair: IntArray
    match_type: IntArray
    candidate: Spans
    reference: Spans


class _Phrases(NamedTuple):
    """The words and paraphrase-table phrases of a corpus. A word's phrase id is its token id."""

    row: IntArray  # (phrases,) row in the paraphrase table, or -1
    length: IntArray  # (phrases,)
    token: IntArray  # (occurrences,) index of the first token
    phrase: IntArray  # (occurrences,) phrase id


class _RelatedPhrases(NamedTuple):
    candidate: IntArray
    reference: IntArray
    match_type: IntArray


def find_matches(pairs: CandidateReferencePairs, tables: MeteorTables) -> Matches:
    corpus = pairs.corpus
    phrases = _find_phrases(corpus, tables.paraphrases)
    line_indices = corpus.line_indices[phrases.token]
    candidate_occurrences = np.flatnonzero(line_indices < len(pairs.candidates))
    reference_occurrences = np.flatnonzero(line_indices >= len(pairs.candidates))
    in_candidates = np.bincount(phrases.phrase[candidate_occurrences], minlength=len(phrases.row)) > 0
    in_references = np.bincount(phrases.phrase[reference_occurrences], minlength=len(phrases.row)) > 0
    related = _find_related_phrases(corpus, phrases, in_candidates, in_references, tables)

    # Join each candidate phrase with its related phrases, and those with the references of the same image.
    source_indices, relations = join_equal_keys(phrases.phrase[candidate_occurrences], related.candidate)
    query_occurrences = candidate_occurrences[source_indices]
    image_keys = pairs.line_to_image[line_indices] << 32
    query_keys = image_keys[query_occurrences] | related.reference[relations]
    reference_keys = image_keys[reference_occurrences] | phrases.phrase[reference_occurrences]
    _check_match_count(line_indices[query_occurrences], query_keys, reference_keys)
    query_indices, reference_indices = join_equal_keys(query_keys, reference_keys)

    # From here on, these arrays have one element per match.
    candidate_occurrences = query_occurrences[query_indices]
    reference_occurrences = reference_occurrences[reference_indices]
    relations = relations[query_indices]
    first_pairs = pairs.pair_offsets[line_indices[candidate_occurrences]]
    pair_indices = first_pairs + line_indices[reference_occurrences] - pairs.reference_indices[first_pairs]
    match_types = related.match_type[relations]
    starts = corpus.positions[phrases.token]
    lengths = phrases.length[phrases.phrase]

    # Paraphrases of the reference are ordered by reference phrase, all other matches by candidate position.
    is_reference_paraphrase = match_types == MatchType.PARAPHRASE_OF_REFERENCE
    start_keys = np.where(is_reference_paraphrase, 0, starts[candidate_occurrences])
    length_keys = np.where(
        is_reference_paraphrase, lengths[reference_occurrences], lengths[candidate_occurrences]
    )
    reference_offsets = compute_offsets(corpus.lengths[pairs.reference_indices])
    position_keys = reference_offsets[pair_indices] + starts[reference_occurrences]
    order = np.lexsort(
        (relations, ((position_keys << 3 | match_types) << 16 | start_keys) << 4 | length_keys)
    )

    # METEOR uses only exact matches for a sentence that equals its reference.
    lines = np.array(pairs.lines, dtype=object)
    is_identical = lines[pairs.candidate_indices] == lines[pairs.reference_indices]
    order = order[(~is_identical[pair_indices] | (match_types == MatchType.EXACT))[order]]
    candidate_occurrences = candidate_occurrences[order]
    reference_occurrences = reference_occurrences[order]
    return Matches(
        pair=pair_indices[order],
        match_type=match_types[order],
        candidate=Spans(starts[candidate_occurrences], lengths[candidate_occurrences]),
        reference=Spans(starts[reference_occurrences], lengths[reference_occurrences]),
    )


def _check_match_count(candidate_indices: IntArray, query_keys: IntArray, reference_keys: IntArray) -> None:
    """Count each candidate's matches before they are allocated: repetition makes their number quadratic."""
    keys, counts = np.unique(reference_keys, return_counts=True)
    match_count = int(np.bincount(candidate_indices, lookup_sorted(keys, counts, query_keys)).max(initial=0))
    if match_count > MAX_MATCH_COUNT:
        raise MetricUnavailableError(
            f"a caption and its references repeat words so often that they have {match_count:,} "
            f"possible matches, and the limit is {MAX_MATCH_COUNT:,}"
        )


def _find_phrases(corpus: TokenizedCorpus, table: LookupTable) -> _Phrases:
    rows = [table.find_rows(corpus.vocabulary_hashes)]
    tokens: list[IntArray] = [np.arange(len(corpus.token_ids))]
    phrase_ids = [corpus.token_ids]
    in_table = rows[0][corpus.token_ids] >= 0
    starts = tokens[0]
    hashes = corpus.hashes
    while in_table.any():
        starts, hashes = corpus.extend_phrases(starts[in_table], hashes[in_table], length=len(rows))
        unique_hashes, inverse = np.unique(hashes, return_inverse=True)
        unique_rows = table.find_rows(unique_hashes)
        in_table = (unique_rows >= 0)[inverse]
        tokens.append(starts[in_table])
        phrase_ids.append(
            sum(map(len, rows)) + compute_offsets((unique_rows >= 0).astype(np.int64))[inverse[in_table]]
        )
        rows.append(unique_rows[unique_rows >= 0])
    lengths = np.repeat(np.arange(len(rows)) + 1, [len(length_rows) for length_rows in rows])
    return _Phrases(np.concatenate(rows), lengths, np.concatenate(tokens), np.concatenate(phrase_ids))


def _find_related_phrases(
    corpus: TokenizedCorpus,
    phrases: _Phrases,
    in_candidates: BoolArray,
    in_references: BoolArray,
    tables: MeteorTables,
) -> _RelatedPhrases:
    def find_pairs_with_equal_key(word_ids: IntArray, keys: IntArray) -> tuple[IntArray, IntArray]:
        """Return the (candidate, reference) pairs of different words that have a key in common."""
        candidate_mask = in_candidates[word_ids]
        reference_mask = in_references[word_ids]
        left, right = join_equal_keys(keys[candidate_mask], keys[reference_mask])
        left, right = np.divmod(
            sort_unique(word_ids[candidate_mask][left] << 32 | word_ids[reference_mask][right]), 1 << 32
        )
        return left[left != right], right[left != right]

    def find_paraphrase_pairs(sources: BoolArray, targets: BoolArray) -> tuple[IntArray, IntArray]:
        row_to_phrase = np.full(len(tables.paraphrases.keys), -1, dtype=np.int32)
        target_ids = np.flatnonzero(targets & (phrases.row >= 0))
        row_to_phrase[phrases.row[target_ids]] = target_ids
        source, rows = tables.paraphrases.gather_values(np.where(sources, phrases.row, -1))
        target = row_to_phrase[rows]
        return source[target >= 0], target[target >= 0]

    words = np.arange(len(corpus.vocabulary))
    pairs_by_type = [
        (words, words),
        find_pairs_with_equal_key(words, hash_words(map(stem_word, corpus.vocabulary))),
        find_pairs_with_equal_key(*find_synsets(corpus.vocabulary, corpus.vocabulary_hashes, tables)),
        find_paraphrase_pairs(in_references, in_candidates)[::-1],
        find_paraphrase_pairs(in_candidates, in_references),
    ]
    candidate, reference = map(np.concatenate, zip(*pairs_by_type, strict=True))
    return _RelatedPhrases(
        candidate, reference, np.repeat(list(MatchType), [len(phrase_ids) for phrase_ids, _ in pairs_by_type])
    )
