"""Detect English captions. METEOR, CHAIR and the bad-ending check support only English."""

import re
from collections import Counter
from collections.abc import Sequence

_SAMPLE_SIZE = 2000  # captions
_ENGLISH_WORDS = "a the of and on with are his her their its at by from while that some two there next"
# Common words of other languages in the Latin script, none of which is common in English captions.
_NON_ENGLISH_WORDS = """
    ein eine einem einen einer eines der die das dem und mit auf im ist sind zwei vor von zu
    un une le les des du et dans sur avec est deux au aux la de en
    el los las una unos unas con por y del dos sobre il gli di che su sul sulla nel nella um uma com em na
    een het met op twee och ett med og av ja kaksi w z ze nad przez se je ve si pe cu egy az bir ile iki
    seorang seekor sebuah sedang yang dan dengan ang ng mga sa wa ya kwenye"""


def is_english_code(code: str) -> bool:
    return re.split("[-_]", code.lower())[0] in ("en", "eng", "english")


def is_english(lines: Sequence[str]) -> bool:
    """Return True unless non-English words outnumber common English words, so keyword lists count too."""
    sample = lines[:: 1 + len(lines) // _SAMPLE_SIZE]
    counts = Counter(word for line in sample for word in line.lower().split())
    non_ascii_words = [word for word in counts if not word.isascii() and any(map(str.isalpha, word))]
    english_count = sum(counts[word] for word in _ENGLISH_WORDS.split())
    non_english_count = sum(counts[word] for word in _NON_ENGLISH_WORDS.split() + non_ascii_words)
    # Tolerate loanwords and names in up to 1/12 of the tokens.
    return non_english_count <= max(english_count, counts.total() / 12)
