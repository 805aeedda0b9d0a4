"""Tokenized sentences as flat arrays. A phrase is identified by a corpus-independent 64-bit hash."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import chain, count

import numpy as np

from cutline.metrics.arrays import IntArray, compute_offsets, expand_ranges


def assign_ids(texts: Iterable[str]) -> tuple[list[str], IntArray]:
    """Return the distinct texts in order of first appearance, and each text's index in that list."""
    text_to_id: defaultdict[str, int] = defaultdict(count().__next__)
    ids = np.fromiter(map(text_to_id.__getitem__, texts), dtype=np.int64)
    return list(text_to_id), ids


def hash_words(words: Iterable[str]) -> IntArray:
    digests = (blake2b(word.encode(errors="surrogatepass"), digest_size=8).digest() for word in words)
    return np.frombuffer(b"".join(digests), dtype="<u8")


def extend_hashes(phrase_hashes: IntArray, next_word_hashes: IntArray) -> IntArray:
    """Return the hash of each phrase extended by one word. The xor-shift makes the mixing nonlinear."""
    mixed = (phrase_hashes ^ (phrase_hashes >> 29)) * np.uint64(0x9E3779B97F4A7C15)
    extended_hashes: IntArray = mixed + next_word_hashes
    return extended_hashes


class TokenizedCorpus:
    """Lines of space-separated tokens. Per-token arrays cover the concatenation of all lines."""

    def __init__(self, lines: Sequence[str]) -> None:
        self.vocabulary, self.token_ids = assign_ids(chain.from_iterable(map(str.split, lines)))
        self.vocabulary_hashes = hash_words(self.vocabulary)
        self.hashes = self.vocabulary_hashes[self.token_ids]

        self.lengths: IntArray = np.fromiter(map(len, map(str.split, lines)), dtype=np.int64)
        self.starts = compute_offsets(self.lengths)
        self.line_indices, self.positions = expand_ranges(np.zeros_like(self.lengths), self.lengths)

    def extend_phrases(self, starts: IntArray, hashes: IntArray, length: int) -> tuple[IntArray, IntArray]:
        """Extend the `length`-word phrases at `starts` by one word. Return their starts and hashes.

        Phrases that are at the end of their line are dropped.
        """
        has_next = self.positions[starts] + length < self.lengths[self.line_indices[starts]]
        return starts[has_next], extend_hashes(hashes[has_next], self.hashes[starts[has_next] + length])
