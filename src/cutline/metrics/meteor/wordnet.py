"""Look up the WordNet synsets of a word and of its base form."""

from collections.abc import Sequence

import numpy as np

from cutline.metrics.arrays import IntArray, find_runs
from cutline.metrics.meteor.tables import MeteorTables
from cutline.metrics.sentences import hash_words

# WordNet's rules of detachment for nouns, verbs and adjectives. The first that yields an entry is used.
_SUFFIX_RULES = [
    ("s", ""), ("ses", "s"), ("xes", "x"), ("zes", "z"), ("ches", "ch"), ("shes", "sh"), ("men", "man"),
    ("ies", "y"), ("es", "e"), ("es", ""), ("ed", "e"), ("ed", ""), ("ing", "e"), ("ing", ""),
    ("er", ""), ("est", ""), ("er", "e"), ("est", "e"),
]  # fmt: skip
_SUFFIXES = tuple({ending for ending, _ in _SUFFIX_RULES})


def find_synsets(words: Sequence[str], hashes: IntArray, tables: MeteorTables) -> tuple[IntArray, IntArray]:
    """Return parallel arrays of indices into `words` and synset ids."""
    irregular_rows = tables.irregular.find_rows(hashes)
    base_candidates = [
        (index, word.removesuffix(ending) + replacement)
        for index, (word, row) in enumerate(zip(words, irregular_rows.tolist(), strict=True))
        if row < 0 and len(word) > 2 and word.endswith(_SUFFIXES) and not word.endswith("ss")
        for ending, replacement in _SUFFIX_RULES
        if word.endswith(ending)
    ]
    rows = tables.synsets.find_rows(hash_words(base for _, base in base_candidates))
    candidate_word_indices = np.array([index for index, _ in base_candidates], dtype=np.int64)[rows >= 0]
    run_starts, _ = find_runs(candidate_word_indices)
    base_rows = np.full(len(words), -1)
    base_rows[candidate_word_indices[run_starts]] = rows[rows >= 0][run_starts]

    direct_synsets = tables.synsets.gather_values(tables.synsets.find_rows(hashes))
    word_indices, synsets = zip(
        direct_synsets,
        tables.synsets.gather_values(base_rows),
        tables.irregular.gather_values(irregular_rows),
        strict=True,
    )
    return np.concatenate(word_indices), np.concatenate(synsets)
