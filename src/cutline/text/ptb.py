"""The tokenization of coco-caption: lowercase Penn Treebank tokens, without most punctuation.

It differs from the original in four ways. A caption's tokens never depend on the next caption. Text is
NFC-normalized. With `multilingual=True`, scripts without spaces are split into characters, and the
punctuation of other languages is dropped too.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from cutline.text.ptb_rules import (
    ASSIMILATED_CONTRACTIONS,
    FOREIGN_PUNCTUATION,
    NEEDS_LOOKAHEAD_PATTERN,
    UNSPACED_SCRIPT_RANGES,
    compile_token_rules,
    compile_unspaced_character_pattern,
)

# Brackets and runs such as "!!" are not here: coco-caption keeps them.
_DROPPED_TOKENS = frozenset({"", "''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"})
_ASCII_WORD = re.compile(r"[A-Za-z]+(?=\s)")
# Several rules scan to the next space, so without a bound their time would be quadratic in a long word.
_MAX_TOKEN_LENGTH = 256
_MAX_MEAN_WORD_LENGTH = 8  # In characters. Unsegmented Thai has spaces too, but only between clauses.


def tokenize_lines(captions: Iterable[str], *, multilingual: bool = True) -> list[str]:
    """Return each caption's tokens, joined by spaces. A token such as "2 1/2" has a no-break space."""
    token_cache = _TokenCache()
    lines = []
    for caption in captions:
        if not caption.isascii():
            caption = _normalize_unicode(caption, multilingual)
        parts = list(map(token_cache.__getitem__, caption.split()))
        lines.append(_tokenize_text(caption) if None in parts else " ".join(filter(None, parts)))
    return lines


def is_segmented(captions: Iterable[str]) -> bool:
    """Return whether the captions are in a script without spaces, and have been word-segmented."""
    text = "\n".join(caption for caption in captions if not caption.isascii())
    if not text:
        return False
    space_count = len(re.findall(f"[{UNSPACED_SCRIPT_RANGES}] +(?=[{UNSPACED_SCRIPT_RANGES}])", text))
    return 0 < len(re.findall(f"[{UNSPACED_SCRIPT_RANGES}]", text)) <= space_count * _MAX_MEAN_WORD_LENGTH


def _normalize_unicode(caption: str, multilingual: bool) -> str:
    caption = unicodedata.normalize("NFC", caption).replace("\N{SOFT HYPHEN}", "")
    if not multilingual:
        return caption
    caption = re.sub(f"[{FOREIGN_PUNCTUATION}]", " ", caption)
    return " ".join(filter(None, compile_unspaced_character_pattern().split(caption)))


class _TokenCache(dict[str, str | None]):
    """The tokens of each whitespace-delimited word, or None if they depend on the next word."""

    def __missing__(self, word: str) -> str | None:
        tokens: str | None = word.lower()
        if not (word.isascii() and word.isalpha()) or tokens in ASSIMILATED_CONTRACTIONS:
            tokens = None if NEEDS_LOOKAHEAD_PATTERN.search(word) else _tokenize_text(word)
        self[word] = tokens
        return tokens


def _tokenize_text(text: str) -> str:
    tokens = _iterate_longest_matches(text.replace("\n", " ") + "\n")
    return " ".join(token for token in tokens if token not in _DROPPED_TOKENS).lower()


def _iterate_longest_matches(text: str) -> Iterator[str]:
    rules = compile_token_rules(text.isascii())
    offset = 0
    while offset < len(text):
        if text[offset].isspace():
            offset += 1
        elif (word := _ASCII_WORD.match(text, offset)) and word[0].lower() not in ASSIMILATED_CONTRACTIONS:
            yield word[0]
            offset = word.end()
        else:
            end_offset = offset + _MAX_TOKEN_LENGTH
            matches = [
                (match, normalize_token)
                for pattern, normalize_token in rules
                if (match := pattern.match(text, offset, end_offset))
            ]
            if not matches:  # Emoji, control characters and the like.
                offset += 1
                continue
            match, normalize_token = max(matches, key=lambda candidate: candidate[0].end())
            token = match[match.lastgroup or 0]
            yield normalize_token(token)
            offset += len(token)
