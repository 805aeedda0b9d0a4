"""The English Snowball stemmer (Porter2), in the version that METEOR 1.5 uses.

Current libraries differ. Of the 11,962 words in COCO val2017 and Flickr8k, PyStemmer 3.1 stems 18
differently, such as "adding", "evening" and "organic". No score in those two corpora changes, but others do:
with it, "a chef adding cheese" scores 0.88 against "a chef adds cheese", where METEOR gives 0.94.
"""

import re
from functools import lru_cache

_IRREGULAR_STEMS = {
    "skis": "ski", "skies": "sky", "dying": "die", "lying": "lie", "tying": "tie",
    "idly": "idl", "gently": "gentl", "ugly": "ugli", "early": "earli", "only": "onli", "singly": "singl",
} | {word: word for word in ("sky", "news", "howe", "atlas", "cosmos", "bias", "andes")}  # fmt: skip
_NOT_INFLECTED = {"inning", "outing", "canning", "herring", "earring", "proceed", "exceed", "succeed"}
_STEP_2 = {
    "tional": "tion", "enci": "ence", "anci": "ance", "abli": "able", "entli": "ent", "izer": "ize",
    "ization": "ize", "ational": "ate", "ation": "ate", "ator": "ate", "alism": "al", "aliti": "al",
    "alli": "al", "fulness": "ful", "ousli": "ous", "ousness": "ous", "iveness": "ive", "iviti": "ive",
    "biliti": "ble", "bli": "ble", "ogi": "og", "fulli": "ful", "lessli": "less", "li": "",
}  # fmt: skip
_STEP_3 = {
    "tional": "tion", "ational": "ate", "alize": "al", "icate": "ic", "iciti": "ic", "ical": "ic",
    "ful": "", "ness": "", "ative": "",
}  # fmt: skip

# A search from the left that is anchored at the end finds the longest suffix.
_SUFFIX_1 = re.compile(r"(eed|ed|ing)(ly)?$")
_SUFFIX_2 = re.compile("({})$".format("|".join(_STEP_2).replace("ogi", "(?<=l)ogi")))
_SUFFIX_3 = re.compile("({})$".format("|".join(_STEP_3)))
_SUFFIX_4 = re.compile(r"(al|[ae]nce|er|ic|[ai]ble|ant|e?ment|ent|ism|ate|iti|ous|i[vz]e|(?<=[st])ion)$")
_CONSONANT_Y = re.compile(r"(^|[aeiouy])y")
_REGIONS = re.compile(r"(gener|commun|arsen|.*?[aeiouy][^aeiouy]|.*)(.*?[aeiouy][^aeiouy]|.*)")
_VOWEL = re.compile(r"[aeiouy]")
_SHORT_SYLLABLE = re.compile(r"([^aeiouy][aeiouy][^aeiouywxY]|^[aeiouy][^aeiouy])$")
_DOUBLE_CONSONANTS = ("bb", "dd", "ff", "gg", "mm", "nn", "pp", "rr", "tt")


@lru_cache(maxsize=1 << 16)
def stem_word(word: str) -> str:
    if word in _IRREGULAR_STEMS or len(word) < 3:
        return _IRREGULAR_STEMS.get(word, word)
    word = word.removeprefix("'")
    if "y" in word:
        word = _CONSONANT_Y.sub(r"\1Y", word)
    regions = _REGIONS.match(word)
    assert regions
    r1 = regions.end(1)  # The start offsets of Snowball's regions R1 and R2.
    r2 = regions.end(2)

    word = _strip_plural_suffix(word)
    if word not in _NOT_INFLECTED:
        word = _strip_tense_suffix(word, r1)
        if len(word) > 2 and word[-1] in "yY" and word[-2] not in "aeiouy":
            word = word[:-1] + "i"
        word = _strip_derivational_suffix(word, r1, r2)
    return word.replace("Y", "y")


def _strip_plural_suffix(word: str) -> str:
    if "'" in word:
        word = re.sub(r"'(s'?)?$", "", word)
    if word.endswith("sses"):
        return word[:-2]
    if word.endswith(("ied", "ies")):
        return word[:-2] if len(word) > 4 else word[:-1]
    if word.endswith("s") and not word.endswith(("us", "ss")) and _VOWEL.search(word[:-2]):
        return word[:-1]
    return word


def _strip_tense_suffix(word: str, r1: int) -> str:
    suffix = _SUFFIX_1.search(word)
    if not suffix:
        return word
    base = word[: suffix.start()]
    if suffix[1] == "eed":
        return base + "ee" if len(base) >= r1 else word
    if not _VOWEL.search(base):
        return word
    if base.endswith(_DOUBLE_CONSONANTS):
        return base[:-1]
    if base.endswith(("at", "bl", "iz")) or (len(base) == r1 and _SHORT_SYLLABLE.search(base)):
        return base + "e"
    return base


def _strip_derivational_suffix(word: str, r1: int, r2: int) -> str:
    suffix = _SUFFIX_2.search(word)
    if suffix and suffix.start() >= r1 and (suffix[0] != "li" or word[-3] in "cdeghkmnrt"):
        word = word[: suffix.start()] + _STEP_2[suffix[0]]
    suffix = _SUFFIX_3.search(word)
    if suffix and suffix.start() >= (r2 if suffix[0] == "ative" else r1):
        word = word[: suffix.start()] + _STEP_3[suffix[0]]
    suffix = _SUFFIX_4.search(word)
    if suffix and suffix.start() >= r2:
        word = word[: suffix.start()]

    last_index = len(word) - 1
    has_silent_e = word.endswith("e") and (
        last_index >= r2 or (last_index >= r1 and not _SHORT_SYLLABLE.search(word[:-1]))
    )
    return word[:-1] if has_silent_e or (word.endswith("ll") and last_index >= r2) else word
