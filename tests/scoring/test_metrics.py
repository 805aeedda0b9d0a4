"""Properties of the metrics, and tests of the metrics that pycocoevalcap lacks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutline
from cutline.metrics.coco_categories import find_object_mentions
from cutline.metrics.language import is_english
from cutline.metrics.meteor.normalize import normalize_line
from cutline.metrics.meteor.stemmer import stem_word

WORDS = ["a", "the", "dog", "dogs", "puppy", "big", "large", "on", "top", "of", "runs"]
sentences = st.lists(st.sampled_from(WORDS), min_size=1, max_size=9).map(" ".join)
corpora = st.lists(st.tuples(sentences, st.lists(sentences, min_size=1, max_size=3)), min_size=2, max_size=5)
deterministic = settings(derandomize=True, deadline=None, max_examples=40)


@deterministic
@given(corpora)
def test_score_is_independent_of_image_order(corpus):
    forward = cutline.score(*zip(*corpus, strict=True))
    backward = cutline.score(*zip(*reversed(corpus), strict=True))
    assert forward == pytest.approx(backward)
    assert forward.signature == backward.signature


@deterministic
@given(*[st.lists(st.sampled_from("xyz"), min_size=1, max_size=90)] * 2)
def test_rouge_uses_longest_common_subsequence(candidate, reference):
    table = np.zeros((len(candidate) + 1, len(reference) + 1))
    for i, j in np.ndindex(len(candidate), len(reference)):
        table[i + 1, j + 1] = max(
            table[i, j] + (candidate[i] == reference[j]), table[i, j + 1], table[i + 1, j]
        )
    expected = 2.44 * table[-1, -1] / (len(candidate) + 1.44 * len(reference))
    scores = cutline.score([" ".join(candidate)], [" ".join(reference)], metrics=["rouge"])
    assert scores["ROUGE_L"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("candidate", "reference", "weight"),
    [("zorbing", "zorbed", 0.6), ("sofa", "couch", 0.8), ("mice", "mouse", 0.8), ("sofa", "otter", 0)],
)
def test_meteor_weights_each_match_type(candidate, reference, weight):
    assert cutline.score([candidate], [reference], metrics=["meteor"])["METEOR"] == pytest.approx(weight)


def test_meteor_normalizes_untokenized_text():
    assert cutline.score(["A Dog runs."], ["a dog runs ."], tokenizer="none")["METEOR"] == 1
    assert cutline.score(["A Dog runs"], ["a dog runs"], tokenizer="none")["METEOR"] == 1


def test_meteor_matches_paraphrases():
    assert cutline.score(["next to"], ["close to"], metrics=["meteor"])["METEOR"] == pytest.approx(0.6)


def test_stem_word_matches_meteor_snowball_version():
    words = "added evening university generously ponies hoping hopping agreed skies rationalization"
    assert " ".join(map(stem_word, words.split())) == "ad even univers generous poni hope hop agre sky ration"


def test_normalize_line_splits_hyphens_apostrophes_and_periods():
    assert (
        normalize_line("a-b-c t-shirt man 's u.s. st. louis no. 5")
        == "a b-c t shirt man ' s us st. louis no . 5"
    )


REFERENCES = [["a dog runs with a stick", "a wet dog"], ["a cat naps on a rug"], ["two owls sit in a barn"]]


@deterministic
@given(corpora)
def test_cider_reward_equals_score_without_eos(corpus):
    captions, references = zip(*corpus, strict=True)
    expected = [row["CIDEr"] for row in cutline.score(captions, references).per_image.values()]
    reward = cutline.CiderReward(references, count_end=False)
    batch = [1, 0, 1]
    assert reward([captions[i] for i in batch], batch) == pytest.approx([expected[i] for i in batch])


def test_cider_reward_counts_eos():
    candidates = ["a cat naps on a rug", "a cat naps on a rug", "a cat naps on a"]
    finished, cut_off, incomplete = cutline.CiderReward(REFERENCES)(
        candidates, [1, 1, 1], [True, False, True]
    )
    assert finished == pytest.approx(10)
    assert incomplete < cut_off < finished
    assert incomplete < cutline.CiderReward(REFERENCES, count_end=False)(candidates[2:], [1])[0]


@pytest.mark.parametrize(
    ("references", "candidates", "images"),
    [
        (["a dog", "a cat"], ["a dog"], [0]),
        (REFERENCES, ["a dog"], [-1]),
        (REFERENCES, ["a dog"], [3]),
        (REFERENCES, ["a dog"], [0, 1]),
        (REFERENCES, "ab", [0, 1]),
    ],
)
def test_cider_reward_rejects_invalid_arguments(references, candidates, images):
    with pytest.raises(cutline.CutlineError):
        cutline.CiderReward(references)(candidates, images)


def test_cider_with_external_frequencies_is_independent_of_other_images():
    captions = ["a dog runs", "a cat naps", "an owl"]
    corpus_scores = cutline.score(captions, REFERENCES)
    single_image_scores = cutline.score(captions[:1], REFERENCES[:1], frequencies=REFERENCES)
    assert single_image_scores["CIDEr"] == pytest.approx(corpus_scores.per_image["0"]["CIDEr"])
    assert single_image_scores["CIDEr"] > 0
    assert "df:3-" in single_image_scores.signature


def test_diversity_counts_unique_seen_and_incomplete_captions():
    train = [
        {"file": "a.jpg", "caption": "A DOG runs!", "split": "train"},
        {"file": "b.jpg", "caption": "a cat with a", "split": "test"},
    ]
    scores = cutline.score(["A dog runs.", "a dog runs", "a cat with a"], REFERENCES, train=train)
    assert [scores[name] for name in ("unique", "vocabulary", "seen", "bad_endings")] == [
        2 / 3,
        5,
        2 / 3,
        1 / 3,
    ]


@pytest.mark.parametrize(
    ("line", "objects"),
    [
        ("two women and their puppies", ["person", "dog"]),
        ("a hot dog beside teddy bears", ["hot dog", "teddy bear"]),
        ("a couple of baby elephants", ["elephant"]),
        ("a couple with a baby", ["person", "person"]),
        ("a passenger train at a train station", ["train"]),
        ("an orange and white cat by an orange wall", ["cat"]),
        ("knives and an orange", ["knife", "orange"]),
    ],
)
def test_find_object_mentions_returns_categories(line, objects):
    assert find_object_mentions(line) == objects


def test_chair_counts_captions_mentions_and_people():
    results = {1: "A man and a puppy on a bench.", 2: "A kitten.", 3: "A woman."}
    references = {1: ["A dog."], 2: ["A cat."], 3: ["A girl."]}
    scores = cutline.score(results, references)
    assert (scores["CHAIRs"], scores["CHAIRi"], scores["invented_people"]) == (1 / 3, 2 / 5, 1 / 2)
    assert scores.per_image["1"]["invented_objects"] == ["person", "bench"]

    boxes = {
        "images": [{"id": 1}, {"id": 2}],
        "categories": [{"id": 15, "name": "bench"}],
        "annotations": [{"image_id": 1, "category_id": 15}],
    }
    scores = cutline.score(results, references, boxes=boxes)
    assert scores.per_image["1"]["invented_objects"] == ["person"]
    assert "does not list '3'" in scores.notes[0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a plate of jalapeño poppers at the café de la paix", True),
        ("sunset beach palm", True),
        ("ein hund springt in den see", False),
        ("un chat dort sur le lit", False),
        ("un perro corre a la playa", False),
        ("seekor kucing sedang tidur", False),
        ("кошка спит", False),
    ],
)
def test_is_english_detects_language(line, expected):
    assert is_english([line]) == expected
