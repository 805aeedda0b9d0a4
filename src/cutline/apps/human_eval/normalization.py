"""Normalize captions, so that case, punctuation and tokenizer spacing do not reveal their author."""

import unicodedata

import regex

_APOSTROPHE = regex.compile(r"[\u2018\u2019\u02bc`]")
_BRACKET = regex.compile(r"-[lr][rsc]b-")  # Penn Treebank bracket tokens, such as -LRB-.
# Many systems never write an apostrophe, so "man's" and "man 's" both become "mans".
_BEFORE_CLITIC = regex.compile(r" (?=n't\b)| ?' ?(?=(?:s|t|d|m|re|ve|ll)\b(?!'))")
_WORD = regex.compile(r"(?:[^\W_]|(?<=\d)[.,:](?=\d))+|[%&#@+\p{Sc}\p{So}]")
_UNSPACED_SCRIPTS = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_SEGMENTING_SPACE = regex.compile(rf" (?={_UNSPACED_SCRIPTS})|(?<={_UNSPACED_SCRIPTS}) ")


def normalize_typography(caption: str) -> str:
    """Return the words of `caption` in lower case, without punctuation."""
    text = _APOSTROPHE.sub("'", unicodedata.normalize("NFKC", caption).lower())
    text = _BEFORE_CLITIC.sub("", " ".join(_BRACKET.sub(" ", text).split()))
    return _SEGMENTING_SPACE.sub("", " ".join(_WORD.findall(text)))
