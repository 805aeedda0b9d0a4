"""The beam of one image: which hypotheses are kept at each step."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from cutline.decoding.expansion import HypothesisExpander
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.decoding.lexical_constraints import LexicalConstraints, TokenSequence
from cutline.decoding.sampling import TokenCandidates

# When an active hypothesis is compared with finished ones, it is scored as if it had this many more tokens,
# each with a log-probability of 0.
_ASSUMED_REMAINING_TOKENS = 2

_PendingSuffixes = set[TokenSequence]
"""The token sequences that would complete a partly generated keyword. Empty outside a keyword."""


class Beam:
    """Keeps the `beam_size` most probable hypotheses. Each one that finishes narrows the beam by one."""

    def __init__(
        self, expander: HypothesisExpander, beam_size: int, state_row: int, rng: np.random.Generator
    ) -> None:
        self.expander = expander
        self.beam_size = beam_size
        self.rng = rng
        self.active = [Hypothesis(state_row)]
        self.finished: list[Hypothesis] = []

    def advance_step(self, candidates: TokenCandidates, first_row: int) -> None:
        """Extend the beam by one token. Row `first_row + i` of `candidates` belongs to `active[i]`."""
        expansions = [
            self.expander.expand_hypothesis(parent, row, candidates)
            for row, parent in enumerate(self.active, first_row)
        ]
        self.active = []
        for child in _merge_by_logprob(expansions):
            if child.status is HypothesisStatus.ACTIVE:
                self.active.append(child)
            else:
                self.finished.append(child)
            if len(self.active) + self._count_finished_slots() >= self.beam_size:
                break

    def _count_finished_slots(self) -> int:
        """Return `len(self.finished)`, counting different tokenizations of one finished text once."""
        finished_texts = [
            hypothesis.normalized_text
            for hypothesis in self.finished
            if hypothesis.status is HypothesisStatus.FINISHED
        ]
        truncated_count = len(self.finished) - len(finished_texts)
        return truncated_count + len(set(finished_texts))


class ConstrainedBeam(Beam):
    """Constrained beam search (Anderson, Fernando, Johnson and Gould, 2017).

    Hypotheses compete only within a bank: those with the same missing keywords, and the same number of tokens
    left in a partly generated keyword. Each is also extended with its missing keywords at every step, so
    every position in the sentence is scored. A hypothesis may finish only when no keyword is missing.
    """

    def __init__(
        self, expander: HypothesisExpander, beam_size: int, state_row: int, rng: np.random.Generator
    ) -> None:
        super().__init__(expander, beam_size, state_row, rng)
        self._constraints = LexicalConstraints(expander.tokenizer, expander.options)
        self._length_penalty = expander.options.length_penalty
        self._pending_suffixes: list[_PendingSuffixes] = [set()]
        """One entry for each hypothesis in `active`."""

    def advance_step(self, candidates: TokenCandidates, first_row: int) -> None:
        banks: dict[tuple[frozenset[int], int], dict[Hypothesis, _PendingSuffixes]] = defaultdict(dict)
        for child, suffixes in self._expand_active_hypotheses(candidates, first_row):
            missing_groups = self._constraints.find_missing_groups(child.text)
            if child.status is HypothesisStatus.ACTIVE:
                pending_token_count = min(map(len, suffixes), default=0)
                banks[missing_groups, pending_token_count][child] = suffixes
            elif not missing_groups:
                self.finished.append(child)

        score_threshold = self._compute_score_threshold()
        self.active = []
        self._pending_suffixes = []
        for (missing_groups, pending_token_count), bank in banks.items():
            ranked = sorted(bank, key=lambda hypothesis: -hypothesis.adjusted_logprob)
            for child in ranked[: self._get_bank_size(missing_groups, pending_token_count)]:
                assumed_length = len(child.token_ids) + _ASSUMED_REMAINING_TOKENS
                if child.adjusted_logprob / assumed_length**self._length_penalty > score_threshold:
                    self.active.append(child)
                    self._pending_suffixes.append(bank[child])

    def _get_bank_size(self, missing_groups: frozenset[int], pending_token_count: int) -> int:
        if pending_token_count:
            return max(1, self.beam_size // 2)
        if missing_groups:
            return max(1, self.beam_size - 1)
        return self.beam_size

    def _expand_active_hypotheses(
        self, candidates: TokenCandidates, first_row: int
    ) -> Iterator[tuple[Hypothesis, _PendingSuffixes]]:
        """Yield the children that start or continue a keyword, then the best unconstrained children."""
        unconstrained: dict[frozenset[int], list[Iterator[Hypothesis]]] = defaultdict(list)
        parents = zip(self.active, self._pending_suffixes, strict=True)
        for row, (parent, suffixes) in enumerate(parents, first_row):
            missing_groups = self._constraints.find_missing_groups(parent.text)
            if not suffixes:
                children = self.expander.expand_hypothesis(parent, row, candidates)
                unconstrained[missing_groups].append(self._filter_broken_keywords(missing_groups, children))

            sequences = suffixes or self._constraints.get_token_sequences(missing_groups)
            if not sequences:
                continue
            next_token_ids = {sequence[0] for sequence in sequences}
            children = self.expander.expand_hypothesis(parent, row, candidates, next_token_ids)
            for child in islice(children, self.beam_size):
                remainders = {sequence[1:] for sequence in sequences if sequence[0] == child.token_ids[-1]}
                if () in remainders:  # The token completes a keyword. It may also continue a longer one.
                    remainders.remove(())
                    yield child, set()
                if remainders:
                    yield child, remainders

        for expansions in unconstrained.values():
            for child in islice(_merge_by_logprob(expansions), self.beam_size + 1):
                yield child, set()

    def _filter_broken_keywords(
        self, missing_groups: frozenset[int], children: Iterator[Hypothesis]
    ) -> Iterator[Hypothesis]:
        """Drop the children that extend a generated keyword into another word, such as "dog" into "dogma"."""
        if len(missing_groups) == len(self._constraints.groups):
            return children
        return (
            child for child in children if self._constraints.find_missing_groups(child.text) <= missing_groups
        )

    def _compute_score_threshold(self) -> float:
        """Return the score of the `n`-th best finished caption, or -inf if fewer have finished."""
        scores_by_text = {
            hypothesis.normalized_text: hypothesis.compute_score(self._length_penalty)
            for hypothesis in self.finished
            if hypothesis.status is HypothesisStatus.FINISHED
        }
        n = self.expander.options.n
        return sorted(scores_by_text.values())[-n] if len(scores_by_text) >= n else -np.inf


def _merge_by_logprob(expansions: Iterable[Iterator[Hypothesis]]) -> Iterable[Hypothesis]:
    """Lazily merge iterators that are each in descending order of `adjusted_logprob`."""
    return heapq.merge(*expansions, key=lambda hypothesis: -hypothesis.adjusted_logprob)
