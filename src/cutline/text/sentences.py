"""Word counts and sentence boundaries of captions."""

import re
from bisect import bisect
from itertools import pairwise

from cutline.text.ptb_rules import UNSPACED_SCRIPT_RANGES

FULL_STOPS = ".\u3002\uff0e\u0964\u06d4\u0589\u1362"  # Latin, CJK, Devanagari, Urdu, Armenian, Ethiopic
LETTER_PATTERN = rf"[^\W{UNSPACED_SCRIPT_RANGES}]"
"""A word character in a script with spaces. In other scripts, each character counts as a word."""

_NON_LATIN_TERMINATORS = (*FULL_STOPS[1:], "\uff01", "\uff1f", "\u061f")
_WORD_WITH_MARKS = re.compile(rf"[{UNSPACED_SCRIPT_RANGES}][^\w\s]*|[^\s{UNSPACED_SCRIPT_RANGES}]+")
# The lookbehinds allow one attempt for each word or run of terminators, which keeps the search linear.
_SENTENCE_END = re.compile(r"""(?<!\w)(?:\w++|(?<![.!?]))[.!?]++["'\u201d\u2019)]*+(?=\s|$)""")
_OPENING_QUOTE = re.compile(r'(?:^|[\s(])["\u201c]')
_CLOSING_QUOTE = re.compile(r'[^\s(]["\u201d]')
_ABBREVIATIONS = frozenset(
    "Mr Mrs Ms Dr Prof St Mt Ft Jr Sr No Ave Blvd Rd Co Inc Ltd Bros vs approx".split()  # noqa: SIM905
)
_NEW_SENTENCE = re.compile(r"\s+(The|An?|It|This|There|These|They|He|She|In)\b")


def has_words(text: str) -> bool:
    """Return whether `text` contains at least one letter or digit."""
    return any(map(str.isalnum, text))


def count_words(text: str) -> int:
    return len(text.split() if text.isascii() else _WORD_WITH_MARKS.findall(text))


def find_sentence_ends(text: str) -> list[int]:
    """Return the offset after each complete sentence. Terminators inside a quotation are ignored."""
    opening_offsets = [quote.end() for quote in _OPENING_QUOTE.finditer(text)]
    closing_offsets = [quote.end() for quote in _CLOSING_QUOTE.finditer(text)]
    return [
        match.end()
        for match in _SENTENCE_END.finditer(text)
        if (not _is_abbreviation(match[0]) or _NEW_SENTENCE.match(text, match.end()))
        and bisect(opening_offsets, match.end()) <= bisect(closing_offsets, match.end())
    ]


def find_multilingual_sentence_ends(text: str) -> list[int]:
    non_latin_ends = (
        index + 1 for index, character in enumerate(text) if character in _NON_LATIN_TERMINATORS
    )
    return sorted({*find_sentence_ends(text), *non_latin_ends})


def split_sentences(text: str) -> list[str]:
    parts = (
        text[start:end].strip()
        for start, end in pairwise([0, *find_multilingual_sentence_ends(text), len(text)])
    )
    return list(filter(has_words, parts))


def format_sentence(text: str, *, capitalize: bool, end_punctuation: str) -> str:
    """Return `text` on one line, optionally capitalized, with `end_punctuation` if it has no terminator."""
    text = " ".join(text.split())
    first_word = text.partition(" ")[0]
    if capitalize and first_word.islower():  # Not "iPhone".
        text = text[0].upper() + text[1:]
    has_terminator = text.endswith(_NON_LATIN_TERMINATORS) or any(
        match.end() == len(text) for match in _SENTENCE_END.finditer(text)
    )
    if end_punctuation and text and not has_terminator:
        return text.rstrip(",;: \uff0c\u3001") + end_punctuation
    return text


def _is_abbreviation(punctuated_word: str) -> bool:
    word = punctuated_word.removesuffix(".")
    return word in _ABBREVIATIONS or (len(word) == 1 and word.isalpha())
