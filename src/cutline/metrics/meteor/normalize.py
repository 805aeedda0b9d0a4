"""METEOR's English normalization, which it applies after the tokenization of coco-caption."""

import re
from itertools import pairwise

_LETTERS = "A-Za-zŠŽšžŸÀ-ÖØ-öø-ž\u0400-\u0527\u1d00-\u1d7f\ua640-\ua697"
_ALNUM = f"0-9{_LETTERS}"
_ALREADY_NORMALIZED = re.compile("[a-z0-9 ]*")
_LETTER = re.compile(f"[{_LETTERS}]")
_ABBREVIATIONS = {"v.", "vs.", "rev."}

# Applied in order. Matches do not overlap, so "a-b-c" becomes "a b-c", as it does in METEOR.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (rf"([^{_ALNUM} .'`,\u2018\u2019-]|\.{{2,}})", r" \1 "),
        (r"(?<!\d),|,(?!\d)", " , "),
        ("[`\u2018\u2019]", "'"),
        ("[\u201c\u201d]|''", ' " '),
        ("\u2013|--", "-"),
        (rf"([{_ALNUM}.])-([{_ALNUM}])", r"\1 \2"),
        (rf"([^{_LETTERS}])'([^{_LETTERS}])", r"\1 ' \2"),
        (rf"([^{_ALNUM}])'([{_LETTERS}])", r"\1 ' \2"),
        (rf"([{_LETTERS}])'([^{_LETTERS}])", r"\1 ' \2"),
        (rf"([{_LETTERS}])'([{_LETTERS}])", r"\1 '\2"),
        (r"(\d)'s", r"\1 's"),
    ]
]


def normalize_line(line: str) -> str:
    """Return `line` in lowercase, with hyphens, apostrophes and periods split as METEOR splits them."""
    if _ALREADY_NORMALIZED.fullmatch(line):
        return line
    line = f" {line} "
    for pattern, replacement in _REWRITES:
        line = pattern.sub(replacement, line)
    return " ".join(
        _normalize_period(word, next_word) for word, next_word in pairwise([*line.split(), ""])
    ).lower()


def _normalize_period(word: str, next_word: str) -> str:
    if not word.endswith(".") or not word.strip("."):
        return word
    if "." in word[:-1] and _LETTER.search(word):
        return word.replace(".", "")
    sentence_continues = "a" <= next_word[:1] <= "z" or (word == "pp." and next_word[:1].isdigit())
    return word if sentence_continues or word in _ABBREVIATIONS else f"{word[:-1]} ."
