"""A word-level vocabulary, built from captions in any script.

A token is a word, a punctuation mark, or one character of a script that is written without spaces. It
includes its leading space, so concatenating tokens restores the text.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import ClassVar

import regex

from cutline.errors import CutlineError
from cutline.text.ptb_rules import UNSPACED_SCRIPT_RANGES
from cutline.text.sentences import FULL_STOPS, count_words

EOS_TOKEN_ID = 0
UNK_TOKEN_ID = 1

_MAX_VOCAB_SIZE = 20_000
_DEFAULT_MIN_COUNT = 5
_MAX_UNKNOWN_FRACTION = 0.03
# Extra corpora have many more words that occur once, and each token slows every decoding step.
_MAX_EXTRA_UNKNOWN_FRACTION = 0.1

_CJK = r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uff65]"
_TOKEN_PATTERN = regex.compile(rf"(?V1) ?(?:['\u2019-]?[\w--[{UNSPACED_SCRIPT_RANGES}]]+|\X)")
_STARTS_UNSPACED = regex.compile(f"[{UNSPACED_SCRIPT_RANGES}]")
# Spaces that a tokenizer or a word segmenter inserted into the captions of many datasets.
_STRAY_SPACE = regex.compile(
    rf" (?=[.,;:!?%)\]]+(?!\w)|(?:['\u2019](?:s|re|ve|ll|d|m)|n['\u2019]t)\b)"
    rf"|(?<=[(\[]) |(?<={_CJK}) (?={_CJK})"
)
_SPACED_QUOTATION = regex.compile(r'(?<!\S)" ([^"]+) "')
_END_PUNCTUATION = regex.compile(rf"(?<!\.) ?([{FULL_STOPS}])$")
_SENTENCE_START = regex.compile(r"(?:^|(?<=\w\w[.!?] ))\p{Ll}+\b")


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...]
    """The most frequent surface form of each token. Lookup is case-insensitive."""
    end_punctuation: str = "."
    """The punctuation that ends a caption. It is not a token: EOS replaces it."""
    max_caption_words: int = 20
    """The word count of the longest caption."""

    eos_token_id: ClassVar[int] = EOS_TOKEN_ID
    special_token_ids: ClassVar[frozenset[int]] = frozenset({UNK_TOKEN_ID})

    @classmethod
    def from_captions(
        cls,
        captions: Sequence[str],
        min_count: int | None = None,
        base_vocabulary: "Vocabulary | None" = None,
        extra_corpora: Sequence[Sequence[str]] = (),
    ) -> "Vocabulary":
        """Build a vocabulary of the tokens that occur at least `min_count` times.

        The tokens of `base_vocabulary` keep their ids, and new tokens are appended. If `min_count` is None,
        it is selected per corpus (`captions` and each of `extra_corpora`), so small ones keep their words.
        """
        corpora = [(captions, _MAX_UNKNOWN_FRACTION)]
        corpora += [(corpus, _MAX_EXTRA_UNKNOWN_FRACTION) for corpus in extra_corpora]
        initial_counts: Counter[str] = Counter()
        non_initial_counts: Counter[str] = Counter()
        frequent_tokens: set[str] = set()
        for corpus, max_unknown_fraction in corpora:
            corpus_counts: Counter[str] = Counter()
            for tokens in map(split_tokens, corpus):
                initial_counts.update(tokens[:1])
                non_initial_counts.update(tokens[1:])
                corpus_counts.update(map(str.lower, tokens))
            threshold = min_count or _select_min_count(corpus_counts, max_unknown_fraction)
            frequent_tokens.update(token for token, count in corpus_counts.items() if count >= threshold)
        if not frequent_tokens:
            raise CutlineError(
                f"no word occurs {min_count} times in the training captions: lower `min_count`"
            )

        counts: Counter[str] = Counter()
        surface_forms: dict[str, str] = {}
        # Prefer non-initial occurrences, because any word is capitalized at the start of a caption.
        for token, count in chain(non_initial_counts.most_common(), initial_counts.most_common()):
            counts[token.lower()] += count
            surface_forms.setdefault(token.lower(), token)
        selected_tokens = sorted(frequent_tokens, key=lambda token: (-counts[token], token))[:_MAX_VOCAB_SIZE]
        base_vocabulary = base_vocabulary or cls(("", "\ufffd"))  # EOS and UNK.
        new_tokens = [
            surface_forms[token] for token in selected_tokens if token not in base_vocabulary._token_to_id
        ]
        all_texts = list(chain(captions, *extra_corpora))
        return cls(
            (*base_vocabulary.tokens, *new_tokens),
            _infer_end_punctuation(all_texts),
            max(map(count_words, all_texts)),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def encode_with_unknown(self, caption: str) -> list[int]:
        return [self._token_to_id.get(token.lower(), UNK_TOKEN_ID) for token in split_tokens(caption)]

    def find_unknown_tokens(self, text: str) -> list[str]:
        pairs = zip(split_tokens(text), self.encode_with_unknown(text), strict=True)
        return [token.strip() for token, token_id in pairs if token_id == UNK_TOKEN_ID]

    def encode(self, text: str) -> list[int]:
        token_ids = self.encode_with_unknown(text)
        if UNK_TOKEN_ID in token_ids:
            raise CutlineError(f"{self.find_unknown_tokens(text)[0]!r} is not in this model's vocabulary")
        return token_ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return "".join([self.tokens[token_id] for token_id in token_ids]).lstrip(" ")

    def get_surface_form(self, token: str) -> str:
        """Return the most frequent casing of `token`, or `token` itself if it is unknown."""
        return self.tokens[self._token_to_id[token.lower()]] if token.lower() in self._token_to_id else token

    def capitalize_sentences(self, text: str) -> str:
        return str(_SENTENCE_START.sub(lambda word: word[0].capitalize(), text))

    @cached_property
    def _token_to_id(self) -> dict[str, int]:
        return {token.lower(): token_id for token_id, token in enumerate(self.tokens)}


def normalize_caption(caption: str) -> str:
    """Return `caption` in NFC on one line, with standard spacing around punctuation."""
    text = " ".join(unicodedata.normalize("NFC", caption).encode(errors="ignore").decode().split())
    return str(_STRAY_SPACE.sub("", _SPACED_QUOTATION.sub(r'"\1"', text)))


def split_tokens(caption: str) -> list[str]:
    text = _END_PUNCTUATION.sub("", normalize_caption(caption))
    return list(_TOKEN_PATTERN.findall(f" {text}" if text and not _STARTS_UNSPACED.match(text) else text))


def _select_min_count(counts: Counter[str], max_unknown_fraction: float) -> int:
    """Return the highest threshold, up to 5, that maps at most `max_unknown_fraction` of the text to UNK.

    The papers use 5, which would drop most of the words of a small dataset.
    """
    max_unknown_count = max_unknown_fraction * counts.total()
    return max(
        threshold
        for threshold in range(1, _DEFAULT_MIN_COUNT + 1)
        if sum(count for count in counts.values() if count < threshold) <= max_unknown_count
    )


def _infer_end_punctuation(captions: Iterable[str]) -> str:
    """Return the full stop that ends over a fifth of `captions`, or else the default for their script."""
    last_character_counts = Counter(caption.rstrip()[-1:] for caption in captions)
    for character, count in last_character_counts.most_common():
        if character in FULL_STOPS and 5 * count > last_character_counts.total():
            return character
    most_common_character = last_character_counts.most_common(1)[0][0]
    if regex.match(_CJK, most_common_character):
        return "\u3002"
    if _STARTS_UNSPACED.match(most_common_character):
        return ""
    return "."
