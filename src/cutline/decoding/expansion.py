"""Extend a hypothesis by one token, subject to the forced prefixes, constraints and length limits."""

import math
from collections.abc import Collection, Iterator

from cutline.decoding.constraints import create_constraints, get_allowed_prefixes, has_reached_sentence_limit
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.decoding.options import Options
from cutline.decoding.sampling import TokenCandidates
from cutline.text.sentences import count_words
from cutline.text.tokenizer import Tokenizer

# Bounds the length of a word that never ends. Ordinary words take one to three tokens.
_MAX_TOKENS_PER_WORD = 6


class HypothesisExpander:
    """Extends a hypothesis with each candidate token that `options` allow."""

    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self._constraints = create_constraints(options)
        self._forced_prefixes = [tuple(tokenizer.encode(prefix)) for prefix in get_allowed_prefixes(options)]
        max_prefix_length = max(map(len, self._forced_prefixes), default=0)
        self._max_tokens = max_prefix_length + _MAX_TOKENS_PER_WORD * options.max_length

    def expand_hypothesis(
        self,
        parent: Hypothesis,
        row: int,
        candidates: TokenCandidates,
        allowed_token_ids: Collection[int] | None = None,
    ) -> Iterator[Hypothesis]:
        """Yield the children of `parent` in the order of `candidates`, where `row` is the parent's row.

        The generator is lazy, so only the few children that a beam consumes are detokenized.
        """
        forced_token_ids = self._get_forced_token_ids(parent.token_ids)
        if forced_token_ids:
            if allowed_token_ids is not None:
                forced_token_ids = [
                    token_id for token_id in forced_token_ids if token_id in allowed_token_ids
                ]
            for token_id, logprob in candidates.rank_tokens(row, forced_token_ids):
                yield self._append_token(parent, row, candidates, token_id, logprob)
            return

        if allowed_token_ids is None:
            ranked_tokens = candidates.iter_tokens(row)
        else:
            ranked_tokens = candidates.rank_tokens(row, sorted(allowed_token_ids))
        may_end_at_parent = has_reached_sentence_limit(parent.text, self.options.sentences)
        for token_id, logprob in ranked_tokens:
            if token_id in self.tokenizer.special_token_ids or not logprob > -math.inf:  # -inf or NaN.
                continue
            child = self._append_token(parent, row, candidates, token_id, logprob)
            token_confirms_end = has_reached_sentence_limit(
                parent.text, self.options.sentences, extended_text=child.text
            )
            if token_confirms_end:
                # The parent's end punctuation serves as the EOS token.
                child = parent._replace(status=HypothesisStatus.FINISHED)
            if not all(is_allowed(child) for is_allowed in self._constraints):
                continue
            if not self._is_within_length_limit(child):
                # The log-probability of a truncated caption includes the token that exceeded the limit.
                child = child._replace(text=parent.text, status=HypothesisStatus.TRUNCATED)
            yield child
            if may_end_at_parent:
                return  # Only the top-ranked allowed token decides whether the sentence has ended.

    def _get_forced_token_ids(self, token_ids: tuple[int, ...]) -> list[int]:
        """Return the tokens that continue `token_ids` in a forced prefix, or [] once a prefix is complete."""
        if any(token_ids[: len(prefix)] == prefix for prefix in self._forced_prefixes):
            return []
        position = len(token_ids)
        return sorted(
            {prefix[position] for prefix in self._forced_prefixes if prefix[:position] == token_ids}
        )

    def _append_token(
        self, parent: Hypothesis, row: int, candidates: TokenCandidates, token_id: int, logprob: float
    ) -> Hypothesis:
        token_ids = (*parent.token_ids, token_id)
        total_logprob = parent.logprob + logprob
        bonus = parent.bonus + candidates.get_logit_bias(row, token_id)
        if token_id == self.tokenizer.eos_token_id:
            return Hypothesis(
                row, token_ids, parent.text, total_logprob, HypothesisStatus.FINISHED, bonus=bonus
            )
        return Hypothesis(row, token_ids, self.tokenizer.decode(token_ids), total_logprob, bonus=bonus)

    def _is_within_length_limit(self, child: Hypothesis) -> bool:
        return count_words(child.text) <= self.options.max_length and len(child.token_ids) <= self._max_tokens
