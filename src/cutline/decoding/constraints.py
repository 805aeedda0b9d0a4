"""Constraints on hypotheses. Each checks the decoded text, so it holds however a word is tokenized."""

import re
from collections.abc import Callable

from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.decoding.options import Options
from cutline.errors import CutlineError
from cutline.text.sentences import LETTER_PATTERN, count_words, find_sentence_ends

Constraint = Callable[[Hypothesis], bool]
"""True if the hypothesis is allowed."""

_WORD_PATTERN = re.compile(rf"{LETTER_PATTERN}+|\w")
_WORD_BOUNDARY = f"(?!(?<={LETTER_PATTERN}){LETTER_PATTERN})"


def create_constraints(options: Options) -> list[Constraint]:
    """Return the constraints that every hypothesis must satisfy, finished or not."""
    constraints = [create_min_length_constraint(options.min_length, options.sentences)]
    if options.sentences:
        constraints.append(is_single_line)
    if options.no_repeat:
        constraints.append(create_no_repeat_constraint(options.no_repeat))
    if options.ban:
        constraints.append(create_ban_constraint(*options.ban))
    if options.opening:
        constraints.append(create_prefix_constraint(*options.opening))
    return constraints


def get_allowed_prefixes(options: Options) -> list[str]:
    """Return the phrases of `options.opening` that the other options allow. Raise if they exclude all."""
    constraints = create_constraints(options)
    allowed_prefixes = [
        prefix
        for prefix in options.opening
        if count_words(prefix) <= options.max_length
        and all(is_allowed(Hypothesis(0, text=prefix)) for is_allowed in constraints)
    ]
    if options.opening and not allowed_prefixes:
        raise CutlineError(
            f"`opening={options.opening[0]!r}` has a banned word, "
            "or violates `no_repeat`, `min_length` or `max_length`"
        )
    return allowed_prefixes


def has_reached_sentence_limit(text: str, sentence_count: int, extended_text: str | None = None) -> bool:
    """Return whether `text` ends at a sentence boundary, with at least `sentence_count` sentences.

    `extended_text` is `text` plus the next token. Only that distinguishes the period at the end of a sentence
    from those in "3.5", "example.com" or "Ltd.". A `sentence_count` of 0 means no limit, and gives False.
    """
    if not sentence_count or text[-1:].isalnum():
        return False
    return len(text) in find_sentence_ends(extended_text or text)[sentence_count - 1 :]


def create_min_length_constraint(min_words: int, sentence_count: int) -> Constraint:
    def is_allowed(hypothesis: Hypothesis) -> bool:
        if hypothesis.status is HypothesisStatus.FINISHED or has_reached_sentence_limit(
            hypothesis.text, sentence_count
        ):
            return count_words(hypothesis.text) >= min_words
        return True

    return is_allowed


def is_single_line(hypothesis: Hypothesis) -> bool:
    """Reject line breaks: after one, a chat model generates headings and lists."""
    return "\n" not in hypothesis.text


def create_no_repeat_constraint(ngram_size: int) -> Constraint:
    def is_allowed(hypothesis: Hypothesis) -> bool:
        words = _WORD_PATTERN.findall(hypothesis.text.casefold())
        ngrams = list(zip(*(words[start:] for start in range(ngram_size)), strict=False))
        return len(set(ngrams)) == len(ngrams)

    return is_allowed


def compile_phrase_pattern(*phrases: str) -> re.Pattern[str]:
    """Return a pattern that matches any of `phrases` as whole words, in case-folded text.

    Spaces and hyphens between words are equivalent.
    """
    alternatives = []
    for phrase in phrases:
        words = phrase.casefold().replace("-", " ").split() or [phrase]
        alternatives.append(r"[\s-]+".join(map(re.escape, words)))
    return re.compile(f"{_WORD_BOUNDARY}(?:{'|'.join(alternatives)}){_WORD_BOUNDARY}")


def create_ban_constraint(*phrases: str) -> Constraint:
    """Reject a phrase as soon as it appears. Waiting for the next token would force "man" into "manly"."""
    pattern = compile_phrase_pattern(*phrases)
    return lambda hypothesis: not pattern.search(hypothesis.text.casefold())


def create_keyword_constraint(groups: list[list[str]]) -> Constraint:
    """Require one phrase from each of `groups`. It applies to finished captions only."""
    patterns = [compile_phrase_pattern(*group) for group in groups]
    return lambda hypothesis: all(pattern.search(hypothesis.text.casefold()) for pattern in patterns)


def create_prefix_constraint(*prefixes: str) -> Constraint:
    """Require one of `prefixes` as whole words, so that "A cat" is not extended to "A cattle truck"."""
    # A trained model's vocabulary may have a word in only one letter case.
    folded_prefixes = [prefix.casefold() for prefix in prefixes]
    pattern = re.compile("|".join(re.escape(prefix) + _WORD_BOUNDARY for prefix in folded_prefixes))

    def is_allowed(hypothesis: Hypothesis) -> bool:
        text = hypothesis.text.casefold()
        return bool(pattern.match(text)) or any(prefix.startswith(text) for prefix in folded_prefixes)

    return is_allowed
