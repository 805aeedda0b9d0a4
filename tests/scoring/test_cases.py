"""Edge cases of scoring: single images, unmatched ids, empty captions, other languages and size limits."""

import os
import subprocess
import sys

import pytest

import cutline
from cutline import CutlineError
from cutline.metrics.language import is_english
from cutline.metrics.meteor import tables

RESULTS = {1: "a dog runs on the sand", 2: "a cat naps on a rug"}
REFERENCES = {1: ["a dog runs along the sand"], 2: ["a cat naps on a rug", "a sleeping cat"]}


def test_score_skips_cider_for_single_image():
    scores = cutline.score({1: "a dog runs on the sand"}, {1: ["a dog runs on the sand"]})
    assert "CIDEr" not in scores
    assert "always 0" in scores.notes[0] and "`frequencies`" in scores.notes[0]
    assert scores["METEOR"] == scores["ROUGE_L"] == 1


def test_score_raises_if_requested_metric_is_unavailable():
    with pytest.raises(CutlineError, match="CIDEr cannot be computed"):
        cutline.score({1: "a dog"}, {1: ["a dog"]}, metrics=["cider"])


@pytest.mark.parametrize("separator", ["\n", "\r\n", "\u2028", "\x0c", " ||| "])
def test_score_treats_separators_in_caption_as_text(separator):
    caption = f"a dog{separator}runs on sand"
    scores = cutline.score({1: caption, 2: RESULTS[2]}, {1: [caption], 2: REFERENCES[2]})
    assert [row["METEOR"] for row in scores.per_image.values()] == [1, 1]


def test_score_matches_integer_id_to_text_and_keeps_leading_zeros():
    scores = cutline.score({42: "one", "007": "two", "7": "three"}, {"7": "three", "42": "one", "007": "two"})
    assert scores["ROUGE_L"] == 1
    with pytest.raises(CutlineError, match=r"No references.*'007'"):
        cutline.score({"007": "two"}, {7: "two"})


def test_score_reports_unknown_duplicate_and_missing_images_together():
    results = [{"image_id": image, "caption": "a dog"} for image in (1, "1", 9)]
    with pytest.raises(CutlineError, match=r"No references.*'9'.*More than one caption for: '1'.*: '2'"):
        cutline.score(results, REFERENCES)


def test_score_reports_and_ignores_references_without_result(caplog):
    scores = cutline.score(RESULTS, REFERENCES | {3: ["a dog on a rug"]})
    assert scores == cutline.score(RESULTS, REFERENCES)
    assert "'3'" in caplog.text


def test_score_does_not_report_other_splits_as_missing():
    splits = {1: "test", 2: "test", 3: "train"}
    references = [{"image_id": image, "caption": "a dog", "split": split} for image, split in splits.items()]
    assert cutline.score(RESULTS, references).notes == []


def test_score_reports_empty_captions():
    scores = cutline.score(RESULTS | {1: ""}, REFERENCES | {2: [*REFERENCES[2], " "]})
    assert scores == cutline.score(RESULTS | {1: ""}, REFERENCES)
    assert scores.per_image["1"]["CIDEr"] == 0
    assert [note.rpartition(": ")[2] for note in scores.notes] == ["'1'.", "'2'."]


@pytest.mark.parametrize(
    "captions",
    [
        ["一只白猫在屋顶上睡觉。", "两个孩子在河边放风筝。"],
        ["एक बिल्ली छत पर सो रही है।", "दो बच्चे नदी के पास खेल रहे हैं।"],
        ["Eine Katze schläft auf dem Dach.", "Zwei Kinder spielen am Fluss."],
    ],
)
def test_score_skips_english_metrics_for_other_languages(captions):
    scores = cutline.score(captions, captions)
    assert (scores["Bleu_4"], scores["CIDEr"]) == pytest.approx((1, 10))
    assert not scores.keys() & {"METEOR", "CHAIRs", "bad_endings"}
    assert "METEOR is skipped: it supports only English" in scores.notes[0]
    assert cutline.score(captions, captions, language="en")["METEOR"] == 1


def test_score_splits_chinese_into_characters_unless_segmented():
    def compute_bleu_and_tokenizer(candidate, reference, **options):
        scores = cutline.score([candidate], [reference], **options)
        return round(scores["Bleu_1"], 6), scores.signature.split("|")[4]

    assert compute_bleu_and_tokenizer("白猫睡觉", "黑猫睡觉") == (3 / 4, "tok:ptb")
    assert compute_bleu_and_tokenizer("白猫 睡觉", "黑猫 睡觉") == (1 / 2, "tok:coco")
    assert (
        compute_bleu_and_tokenizer("白猫睡觉", "黑猫 睡觉")
        == compute_bleu_and_tokenizer("白猫 睡觉", "黑猫睡觉")
        == (3 / 4, "tok:ptb")
    )
    assert compute_bleu_and_tokenizer("白猫 睡觉", "黑猫 睡觉", tokenizer="ptb") == (3 / 4, "tok:ptb")


def test_is_english_samples_whole_corpus():
    captions = ["a cat on the roof"] * 2000 + ["eine Katze auf dem Dach"] * 6000
    assert not is_english(captions)


def test_score_warns_if_results_equal_references():
    table = [
        {"file": f"{image_id}.jpg", "my_system": "a hen", "caption": text}
        for image_id, text in RESULTS.items()
    ]
    assert "Every result equals one of its references" in cutline.score(table, table).notes[0]


@pytest.mark.parametrize("option", ["frequencies", "train", "boxes"])
def test_score_rejects_option_of_unselected_metric(option):
    with pytest.raises(CutlineError, match=f"`{option}` is for"):
        cutline.score(RESULTS, REFERENCES, metrics=["bleu"], **{option: REFERENCES})


def test_score_enforces_caption_length_limits():
    assert 0 < cutline.score(RESULTS | {1: "a dog " * 500}, REFERENCES).per_image["1"]["METEOR"] < 0.1
    assert "more than 2,047 words" in cutline.score(RESULTS | {1: "a " * 3000}, REFERENCES).notes[0]
    with pytest.raises(CutlineError, match="limit of 20,000 characters"):
        cutline.score(RESULTS | {1: "a dog " * 5000}, REFERENCES)


@pytest.mark.parametrize(("word_count", "reference_count"), [(2000, 1), (500, 5)])
def test_meteor_refuses_quadratic_match_count(word_count, reference_count):
    results = RESULTS | {1: "dog " * word_count}
    references = REFERENCES | {1: ["dog " * word_count] * reference_count}
    scores = cutline.score(results, references, language="en")
    assert "METEOR" not in scores
    assert scores.per_image["1"]["ROUGE_L"] == pytest.approx(1)
    with pytest.raises(CutlineError, match=f"{word_count**2 * reference_count:,} possible matches"):
        cutline.score(results, references, language="en", metrics=["meteor"])


def test_signature_depends_on_references():
    changed_scores = cutline.score(RESULTS, REFERENCES | {1: ["a fox runs along the sand"]})
    assert changed_scores.signature != cutline.score(RESULTS, REFERENCES).signature


def test_score_needs_no_java_network_or_torch():
    tables.load_tables()
    script = """
import sys

def reject_external_access(event, arguments):
    assert not event.startswith(("socket.", "subprocess.")), event

sys.addaudithook(reject_external_access)
import cutline
assert cutline.score(["a sofa"], ["a couch"])["METEOR"] > 0.8
assert not sys.modules.keys() & {"torch", "transformers", "pycocoevalcap"}
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PATH": ""}, check=True)
