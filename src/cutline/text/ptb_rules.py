"""Penn Treebank token patterns that reproduce the observed behavior of CoreNLP 3.4.1.

At each offset the longest match wins, and the earlier rule wins a tie. A rule that needs trailing context
captures its token as the group `token`; the context counts toward the match length.
"""

import re
import unicodedata
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

# Abbreviations keep their period. Those that can end a sentence are also split from a following letter.
_SENTENCE_FINAL_ABBREVIATIONS = """
    al ala apr ariz assn aug bancorp bhd bldg blvd bros calif co colo conn corp cos ct dak dec esq est etc
    ext feb fla fri ga inc ind intl jan jr jul jun kan kans ky ltd mar md mich minn mo mon mont neb nev nov
    oct okla penn plc ppte ppty pte ptes pty ptys rd rt sep sept seq sq sr sys tel tenn thu thurs tue tues
    univ va vt wed wis wisc wyo ph\\.d ed\\.d"""
_CAPITALIZED_ABBREVIATIONS = "Ark Az Del Ill La Mass Miss Ore Pa Tex Wash"
_TITLES = """
    adj adm adv alex assoc asst atty attys ave brig capt cf cie cmdr col comdr cpl dept det dr drs elec ens
    ft gen gov govs hon insp invt jos lieut lt maj messrs mfg mlle mme mr mrs ms msgr mt mtg natl pfc ph
    pres prof profs pvt rep reps rev sen sens sfc sgt spc st ste supt supts treas vs wm"""
_ABBREVIATIONS_BEFORE_NUMBERS = "art ca fig figs no nos op pp prop"
# Before one of these, the period after a single letter ends a sentence instead of an initial.
_SENTENCE_OPENERS = """
    A About According Additionally After An As At But Earlier He Her Here However If In It Last Many More
    Mr\\. Ms\\. Now Once One Other Our She Since So Some Such That The Their Then There These They This We
    What When While Yet You"""
_FILE_EXTENSIONS = """
    bat bmp c cgi class cpp dll doc docx exe gif gz h htm html jar java jpeg jpg mov mp3 pdf php pl png ppt
    ps py sql tar txt wav x xml zip"""

# Scripts that put no spaces between words: Thai, Lao, Myanmar, Khmer, kana and Han.
UNSPACED_SCRIPT_RANGES = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\U00020000-\U000323af"
)
# Punctuation of other languages, which coco-caption counts as words.
FOREIGN_PUNCTUATION = (
    "\u00a1\u00bf\u0589\u05be\u05c0\u05c3\u05c6\u05f3\u05f4\u0606-\u060c\u061b\u061e\u061f\u066d\u06d4"
    "\u0700-\u070d\u07f6-\u07f8\u0964\u0965\u0e4f\u201e\u3001\u3002\u3012\u30fb\uff01\uff02\uff07-\uff09"
    "\uff0c-\uff0f\uff1a\uff1b\uff1f\uff20\uff3b-\uff40\uff5b-\uff65"
)
_SYMBOLS = (
    "!-~\u00a2-\u00a9\u00ac\u00ae-\u00b4\u00b6-\u00b9\u00bc-\u00be\u00d7\u00f7\u066a\u0e3f\u2016\u2017"
    "\u2020-\u2023\u2030-\u2038\u203b\u203e-\u2042\u2044\u2070\u2074-\u207e\u2080-\u208e\u20a0\u20a4\u20ac"
    "\u2100-\u214f\u2153-\u215e\u2190-\u2bff\uff03-\uff06\uff0a\uff0b\uff1c-\uff1e\uffe0\uffe1\uffe5\uffe6"
)
_TOKEN_REPLACEMENTS = {
    "(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-",
    "¢": "cents", "£": "#", "¤": "$", "₠": "$", "€": "$",
    "¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3",
    "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": "''", "&apos;": "'", "&nbsp;": "",
    "&mdash;": "--", "&ndash;": "--",
}  # fmt: skip
_QUOTE_TRANSLATION = str.maketrans(
    {'"': "''", "\u2018": "`", "\u2019": "'", "\u201b": "`", "\u2039": "`", "\u203a": "'"}
    | {"\u201c": "``", "\u201d": "''", "\u00ab": "``", "\u00bb": "''"}
)
_SPACE_AND_BRACKET_TRANSLATION = str.maketrans({" ": "\u00a0", "(": "-lrb-", ")": "-rrb-"})


class TokenRule(NamedTuple):
    pattern: re.Pattern[str]
    normalize_token: Callable[[str], str]


def _build_alternation(words: str) -> str:
    return "(?i:{})".format("|".join(sorted(words.split(), key=len, reverse=True)))


def _build_capitalized_alternation(words: str) -> str:
    return f"(?=[A-Z]){_build_alternation(words)}"


def _normalize_quotes(token: str) -> str:
    return token.translate(_QUOTE_TRANSLATION)


def _escape_spaces_and_brackets(token: str) -> str:
    return token.translate(_SPACE_AND_BRACKET_TRANSLATION)


def _replace_symbol(token: str) -> str:
    return _TOKEN_REPLACEMENTS.get(token.lower(), token)


@cache
def _build_character_class(*categories: str) -> str:
    """Return the body of a character class for Unicode `categories`, which `re` does not support."""
    basic_plane = map(chr, range(0x80, 0x10000))
    return "".join(character for character in basic_plane if unicodedata.category(character) in categories)


# A whitespace-delimited word whose tokenization may depend on the next word.
NEEDS_LOOKAHEAD_PATTERN = re.compile(
    rf"(?:\d\)?|(?<![A-Za-z])(?:[A-Za-z]|{_build_alternation(_ABBREVIATIONS_BEFORE_NUMBERS)})\.)$|<"
)
# Words that are two tokens, split after their third letter.
ASSIMILATED_CONTRACTIONS = frozenset({"cannot", "gimme", "gonna", "gotta", "lemme", "wanna"})


@cache
def compile_unspaced_character_pattern() -> re.Pattern[str]:
    """Return a pattern for one letter of a script without spaces, with its combining marks."""
    return re.compile(rf"((?=\w)[{UNSPACED_SCRIPT_RANGES}][{_build_character_class('Mn', 'Mc')}]*)")


@cache
def compile_token_rules(ascii_only: bool) -> list[TokenRule]:
    """Return the rules in priority order. With `ascii_only`, they are faster to compile and to run."""
    if ascii_only:
        letter = "[A-Za-z]"
        alnum = "[A-Za-z0-9]"
    else:
        mark = "[{}]".format(_build_character_class("Mn", "Mc"))
        base = rf"[^\W\d_{_build_character_class('No', 'Nl')}]"
        letter = rf"(?:{base}|(?![\ufe00-\ufe0f\u20d0-\u20ff]){mark}|[\u200c\u200d](?={base}))"
        alnum = rf"(?:{letter}|\d)"
    apostrophe = "['\u2019]"
    apostrophe_like = "['\u2019`\u2018\u201b]"
    # Spacing accents and HTML entities for accented vowels count as letters only in a plain word.
    accent = "[\u02c2-\u02ff\u0384\u0385]|&(?i:[aeiou](?:acute|grave|uml));"
    letters = f"(?:{letter}|{accent})(?:{alnum}|{accent})*"
    word = rf"{letters}(?:[.!?]{letters})*"
    clitic = rf"{apostrophe}(?i:[smd]|re|ve|ll)"
    negation = rf"[nN]{apostrophe_like}[tT]"
    part = rf"(?:[dDoOlL]{apostrophe_like}{alnum})?{alnum}+"
    compound = rf"{part}(?:[-_\u2010\u2011]{part})*"
    initials = r"[A-Za-z](?:\.[A-Za-z])+"
    measure = rf"[A-Za-z0-9][A-Za-z0-9.,]*(?:-(?:{initials}\.|[A-Za-z0-9]+))+"
    company_name = r"[A-Z]+(?:(?:&amp;|[+&])[A-Z]+)+"
    slashed_part = r"[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
    capitalized_abbreviation = _build_capitalized_alternation(_CAPITALIZED_ABBREVIATIONS)
    final_abbreviation = f"(?:{_build_alternation(_SENTENCE_FINAL_ABBREVIATIONS)}|{capitalized_abbreviation})"
    url_tail = r"""[^\s"<>|()]+[^\s"<>|.!?(){},-]"""
    address_part = r"""[^\s"<>|().]+"""
    tag_name = r"[A-Za-z][A-Za-z0-9_:.-]*"

    rules: list[str | tuple[str, Callable[[str], str]]] = [
        # Contractions.
        rf"(?={_build_alternation(' '.join(ASSIMILATED_CONTRACTIONS))})(?P<token>...)(?i:not|[mnt][ae])",
        r"(?P<token>'[tT])(?i:is|was)",
        rf"(?P<token>{word}){clitic}",
        rf"(?P<token>[A-Za-z]*[A-MO-Za-mo-z]){negation}",
        word,
        # Words that keep an apostrophe.
        rf"{apostrophe}(?i:n{apostrophe}?|em|till?|cause|[2-9]0s)",
        rf"(?i:[ldj]|ol|dunkin|somethin){apostrophe}",
        rf"(?P<token>[yY]{apostrophe}){letter}",
        rf"(?P<token>{apostrophe}\d\d)\s",
        rf"[A-HJ-XZn]{apostrophe_like}{letter}{{2,}}",
        rf"{letter}+[aeiouyAEIOUY]{apostrophe_like}[aeiouA-Z]{letter}*",
        _build_alternation(r"c'mon cont'd\. e'er ev'ry li'l nat'l nor'easter s'mores"),
        rf"[oO]{apostrophe_like}[oO]",
        # URLs, email addresses, handles, hashtags and HTML tags.
        rf"(?i:https?)://{url_tail}",
        rf"(?:www\.(?:[\w-]+\.)+[A-Za-z]{{2,4}}|(?:[a-z#%&*+~]+\.)+(?i:com|net|org|edu))(?:/{url_tail})?",
        rf"""<?[A-Za-z0-9][^\s"<>|()]*@(?:{address_part}\.)*{address_part}>?""",
        rf"@[A-Za-z_][A-Za-z0-9_]*|#{letter}+",
        (
            rf"""</?{tag_name}(?: +{tag_name}(?: *= *(?:"[^"]*"|'[^']*'))?)* */?>""",
            _escape_spaces_and_brackets,
        ),
        (rf"(?P<token>{clitic})[^A-Za-z]", _normalize_quotes),
        (rf"(?P<token>{negation})[^A-Za-z]", _normalize_quotes),
        # Numbers: dates, amounts, fractions and telephone numbers.
        r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}",
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
        "[⁺⁻₊₋]?(?:[⁰¹²³⁴-⁹]+|[₀-₉]+)",
        (r"(?:\d{1,4}[- \u00a0])?\d{1,4}(?:\\?/|\u2044)\d{1,4}", _escape_spaces_and_brackets),
        (
            r"(?:\(\d{2,3}\) ?|\+{0,2}(?:\d{2,4}[- ])?\d{2,4}[- ])\d{3,4}[- ]?\d{3,5}",
            _escape_spaces_and_brackets,
        ),
        r"[A-Z]*\$|#+",
        # Abbreviations. A single letter at the end of a sentence is not an initial.
        rf"(?P<token>{final_abbreviation}\.)(?s:..?)",
        rf"(?P<token>[A-Za-z])\.\s+(?:{_build_capitalized_alternation(_SENTENCE_OPENERS)}\s|$)",
        rf"(?:{_build_alternation(_TITLES)}|{initials}|[A-Za-z])\.",
        rf"(?P<token>{_build_alternation(_ABBREVIATIONS_BEFORE_NUMBERS)}\.)\s?\d",
        rf"(?P<token>{alnum}+(?:\.{alnum}+)*\.{_build_alternation(_FILE_EXTENSIONS)})[\s.?!,]",
        *(rf"(?P<token>{pattern}\.)[,;:]" for pattern in (word, compound, measure, company_name)),
        # Compounds.
        compound,
        measure,
        (company_name, lambda token: token.replace("&amp;", "&")),
        rf"{slashed_part}(?:\\?/{slashed_part}){{1,2}}",
        r"(?i:anti-|pro-|c\+\+|[cf]#|-[lr][rcs]b-)",
        # Emoticons, punctuation and symbols.
        (r"(?P<token>[<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])[^A-Za-z]", _escape_spaces_and_brackets),
        r"[-^x=~<>']_[-^x=~<>']",
        (r"(?P<token>')[A-Za-z]\S", lambda _: "`"),
        (clitic, _normalize_quotes),
        ("''|\"|[`\u2018-\u201f\u2039\u203a\u00ab\u00bb]{1,2}", _normalize_quotes),
        (r"\.{3,5}|(?:\. ){2,4}\.", lambda _: "..."),
        (r"-+", lambda dashes: "--" if len(dashes) < 5 else dashes),
        r"[?!]+|\*+|(?:\\\*){1,3}|_+|@+|<<|>>|&#\d+;",
        (rf"(?i:&(?:amp|lt|gt|quot|apos|nbsp|[mn]dash);)|[{_SYMBOLS}{FOREIGN_PUNCTUATION}]", _replace_symbol),
    ]
    rule_pairs = [(rule, str) if isinstance(rule, str) else rule for rule in rules]
    return [TokenRule(re.compile(pattern), normalize_token) for pattern, normalize_token in rule_pairs]
