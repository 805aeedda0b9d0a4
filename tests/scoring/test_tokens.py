import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cutline.text import ptb
from cutline.text.ptb import tokenize_lines


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("一只猫\uff0c在2个iPad上。", ["一", "只", "猫", "在", "2", "个", "ipad", "上"]),
        ("बिल्ली छत पर सो रही है।", ["बिल्ली", "छत", "पर", "सो", "रही", "है"]),
        ("Ein „großer“ Bär läuft.", ["ein", "großer", "bär", "läuft"]),
        ("¿Un niño?", ["un", "niño"]),
        ("cafe\u0301", ["café"]),
        ("น้ำ", ["น้", "ำ"]),
        ("one\ntwo\r\nthree\u2028four\x85five", ["one", "two", "three", "four", "five"]),
        (" . ", []),
    ],
)
def test_tokenize_lines_handles_other_scripts_and_line_breaks(text, tokens):
    assert tokenize_lines([text]) == [" ".join(tokens)]


def test_tokenize_lines_is_independent_of_next_caption():
    assert tokenize_lines(["row no.", "5 boats"]) == ["row no", "5 boats"]


FRAGMENTS = ["dog", "The", "A", "b", "no", "St", "cannot", "n't", "'s", "12", "345", "1/2", "<i", "é"]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from([*FRAGMENTS, *"    ..,'\"-()>&"]), max_size=12).map("".join))
def test_tokenize_lines_with_word_cache_equals_uncached_tokenization(text):
    assert tokenize_lines([text]) == [ptb._tokenize_text(text)]


@settings(derandomize=True, deadline=None)
@given(st.text(max_size=40))
def test_tokenize_lines_separates_tokens_by_single_spaces(text):
    [line] = tokenize_lines([text])
    assert not line or all(token and token == token.strip() for token in line.split(" "))
