"""Keywords that a caption must contain, for constrained beam search."""

from collections.abc import Set

from cutline.decoding.constraints import compile_phrase_pattern
from cutline.decoding.options import Options
from cutline.errors import CutlineError
from cutline.text.sentences import count_words
from cutline.text.tokenizer import Tokenizer

TokenSequence = tuple[int, ...]


class LexicalConstraints:
    """The tokenized `options.keyword_groups`. One alternative of each group must occur, as whole words."""

    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self.groups = [_encode_alternatives(group, tokenizer, options) for group in options.keyword_groups]
        self._patterns = [compile_phrase_pattern(*group) for group in self.groups]
        min_word_count = sum(min(map(count_words, group)) for group in self.groups)
        if min_word_count >= options.max_length > 1:
            raise CutlineError(
                f"`max_length={options.max_length}` must exceed the keywords' word count ({min_word_count})"
            )

    def find_missing_groups(self, text: str) -> frozenset[int]:
        """Return the indices of the groups that have no alternative in `text`."""
        folded_text = text.casefold()
        return frozenset(
            index for index, pattern in enumerate(self._patterns) if not pattern.search(folded_text)
        )

    def get_token_sequences(self, group_indices: Set[int]) -> set[TokenSequence]:
        return {sequence for index in group_indices for sequence in self.groups[index].values()}


def can_generate_phrase(phrase: str, tokenizer: Tokenizer, options: Options) -> bool:
    try:
        _encode_phrase(phrase, tokenizer, options)
    except CutlineError:
        return False
    return True


def _encode_alternatives(
    alternatives: list[str], tokenizer: Tokenizer, options: Options
) -> dict[str, TokenSequence]:
    """Return the tokens of each alternative that can be generated. Raise `CutlineError` if none can."""
    sequences = {}
    error_messages = []
    for phrase in alternatives:
        try:
            sequences[phrase] = _encode_phrase(phrase, tokenizer, options)
        except CutlineError as error:
            error_messages.append(f"the keyword {phrase!r} cannot be generated: {error}")
    if not sequences:
        raise CutlineError(error_messages[0])
    return sequences


def _encode_phrase(phrase: str, tokenizer: Tokenizer, options: Options) -> TokenSequence:
    if options.ban and compile_phrase_pattern(*options.ban).search(phrase.casefold()):
        raise CutlineError("it is banned")
    token_ids = tokenizer.encode(phrase)
    if not compile_phrase_pattern(phrase).search(tokenizer.decode(token_ids).casefold()):
        raise CutlineError("its tokens decode to a different text")
    return tuple(token_ids)
