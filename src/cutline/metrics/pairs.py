"""Candidates paired with their references, and the n-grams that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from cutline.metrics.arrays import IntArray, compute_offsets, expand_ranges, lookup_sorted
from cutline.metrics.sentences import TokenizedCorpus

MAX_NGRAM_ORDER = 4


@dataclass(frozen=True)
class NgramCounts:
    """The n-grams of one order. An entry is one distinct n-gram in one line."""

    hashes: IntArray  # (distinct n-grams,), sorted
    line_indices: IntArray  # (entries,)
    ngram_ids: IntArray  # (entries,)
    counts: IntArray  # (entries,)
    # One row for each entry of a candidate and each of its references; an entry's rows are adjacent.
    entry_indices: IntArray
    pair_indices: IntArray
    reference_counts: IntArray


class CandidateReferencePairs:
    """Tokenized candidates, each paired with every reference of its image.

    `references` has one list per image. `image_indices` gives each candidate's image, so that several
    candidates can share one; by default, candidate i belongs to image i. Line indices refer to `lines`, which
    holds the candidates followed by the references.
    """

    def __init__(
        self,
        candidates: Sequence[str],
        references: Sequence[Sequence[str]],
        image_indices: IntArray | None = None,
    ) -> None:
        self.candidates = candidates
        self.references = references
        self.image_indices = np.arange(len(candidates)) if image_indices is None else image_indices
        self.lines = [*candidates, *chain.from_iterable(references)]

        counts_per_image = np.fromiter(map(len, references), dtype=np.int64)
        self.line_to_image = np.concatenate(
            [self.image_indices, np.repeat(np.arange(len(references)), counts_per_image)]
        )
        self.reference_counts = counts_per_image[self.image_indices]  # (candidates,)
        self.pair_offsets = compute_offsets(self.reference_counts)  # (candidates,)
        first_lines = len(candidates) + compute_offsets(counts_per_image)
        self.candidate_indices, self.reference_indices = expand_ranges(
            first_lines[self.image_indices], self.reference_counts
        )  # line indices, each of shape (pairs,)

    @cached_property
    def corpus(self) -> TokenizedCorpus:
        return TokenizedCorpus(self.lines)

    @cached_property
    def ngrams(self) -> list[NgramCounts]:
        starts: IntArray = np.arange(len(self.corpus.hashes))
        hashes = self.corpus.hashes
        orders = [self._count_ngrams(self.corpus.line_indices, hashes)]
        for length in range(1, MAX_NGRAM_ORDER):
            starts, hashes = self.corpus.extend_phrases(starts, hashes, length)
            orders.append(self._count_ngrams(self.corpus.line_indices[starts], hashes))
        return orders

    def _count_ngrams(self, line_indices: IntArray, hashes: IntArray) -> NgramCounts:
        unique_hashes, hash_ids = np.unique(hashes, return_inverse=True)
        keys, counts = np.unique(line_indices << 32 | hash_ids, return_counts=True)
        entry_lines = keys >> 32
        ngram_ids = keys & 0xFFFFFFFF
        candidate_lines = entry_lines[entry_lines < len(self.candidates)]
        entry_indices, pair_indices = expand_ranges(
            self.pair_offsets[candidate_lines], self.reference_counts[candidate_lines]
        )
        reference_keys = self.reference_indices[pair_indices] << 32 | ngram_ids[entry_indices]
        reference_counts = lookup_sorted(keys, counts, reference_keys)
        columns = (entry_lines, ngram_ids, counts, entry_indices, pair_indices, reference_counts)
        return NgramCounts(unique_hashes, *(column.astype(np.int32) for column in columns))
