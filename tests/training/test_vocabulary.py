import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cutline.text.vocabulary import UNK_TOKEN_ID, Vocabulary, normalize_caption, split_tokens


def encode_and_decode(caption, *other_captions):
    vocabulary = Vocabulary.from_captions([caption, *other_captions], min_count=1)
    text = vocabulary.decode(vocabulary.encode_with_unknown(caption))
    return vocabulary.capitalize_sentences(text) + vocabulary.end_punctuation


@pytest.mark.parametrize(
    "caption",
    [
        "A man's T-shirt costs $3.50 (or 1,000 yen) in New York. It is black/white.",
        "iPhone on a desk.",
        "Ein großer Hund läuft über die Straße.",
        "L'été à Paris.",
        "Собака бежит по траве.",
        "一只狗在BMW旁边，看着2个人。",  # noqa: RUF001
        "犬が公園を走っている。",
        "एक कुत्ता घास पर दौड़ रहा है।",
        "كلب يركض على العشب.",
        "สุนัขวิ่งบนหญ้า ในสวน",
        "개가 잔디 위를 달린다.",
        "A family 👨‍👩‍👧 at 5:30.",
    ],
)
def test_vocabulary_round_trips_any_script(caption):
    assert encode_and_decode(caption) == caption


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ('a dog \'s ball , and a " keep out " sign ( red ) .', 'A dog\'s ball, and a "keep out" sign (red).'),
        ("two dogs\nplay  .5 miles away", "Two dogs play .5 miles away."),
        ("一只 狗 在 跑", "一只狗在跑。"),
        ("cafe\u0301 tables", "Café tables."),
    ],
)
def test_vocabulary_detokenizes_pretokenized_captions(caption, expected):
    assert encode_and_decode(caption) == expected


def test_vocabulary_uses_most_frequent_non_initial_casing():
    assert (
        encode_and_decode("see Dogs in paris", "Dogs see Paris", "Dogs see dogs", "See dogs, Paris")
        == "See dogs in Paris."
    )


@settings(derandomize=True, max_examples=300)
@given(st.text(st.characters(exclude_categories=["Cs"])))
def test_split_tokens_preserves_text(text):
    assert "".join(split_tokens(text + "!")).strip() == normalize_caption(text + "!")


def test_vocabulary_drops_rare_words_only_if_unknown_fraction_is_small():
    rare_captions = ["a zebra"]
    assert UNK_TOKEN_ID not in Vocabulary.from_captions(["a dog"] * 5 + rare_captions).encode_with_unknown(
        "a zebra"
    )
    assert UNK_TOKEN_ID in Vocabulary.from_captions(["a dog"] * 500 + rare_captions).encode_with_unknown(
        "a zebra"
    )
    assert UNK_TOKEN_ID not in Vocabulary.from_captions(
        ["a dog"] * 500 + rare_captions, min_count=1
    ).encode_with_unknown("a zebra")


def test_vocabulary_ignores_rare_end_punctuation():
    assert Vocabulary.from_captions(["一只狗"] * 9 + ["一只猫."]).end_punctuation == "。"
