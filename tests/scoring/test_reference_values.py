"""Compare with stored output of pycocoevalcap 1.2, which `benchmarks/scoring_baseline.py` regenerates.

The sentences were written for these tests. The random word sequences among them have many competing matches,
which exercise METEOR's beam search.
"""

import json
from pathlib import Path

import pytest

import cutline
from cutline.metrics import meteor
from cutline.metrics.meteor import alignment
from cutline.text.ptb import tokenize_lines

FIXTURE = json.loads(Path(__file__).with_name("reference_values.json").read_bytes())
DATA = Path(__file__).parents[3] / "shared" / "data" / "scoring"


def score_fixture(**options):
    images = FIXTURE["images"]
    return cutline.score(
        [image["caption"] for image in images], [image["references"] for image in images], **options
    )


def get_image_scores(scores, metric):
    return [row[metric] for row in scores.per_image.values()]


def get_expected_scores(metric):
    return pytest.approx([image["scores"][metric] for image in FIXTURE["images"]], abs=1e-9)


@pytest.fixture(scope="module")
def scores():
    return score_fixture()


@pytest.mark.parametrize(("text", "tokens"), FIXTURE["tokens"])
def test_tokenize_lines_matches_pycocoevalcap(text, tokens):
    assert tokenize_lines([text], multilingual=False) == [tokens]


@pytest.mark.parametrize("metric", FIXTURE["corpus"])
def test_score_matches_pycocoevalcap(scores, metric):
    assert scores[metric] == pytest.approx(FIXTURE["corpus"][metric], abs=1e-9)
    assert get_image_scores(scores, metric) == get_expected_scores(metric)


def test_meteor_is_independent_of_block_size(monkeypatch):
    monkeypatch.setattr(meteor, "_COST_PER_BLOCK", 2000)
    assert get_image_scores(score_fixture(metrics=["meteor"]), "METEOR") == get_expected_scores("METEOR")


@pytest.mark.parametrize("beam_size", [10, 400])
def test_meteor_differs_from_fixture_with_other_beam_size(monkeypatch, beam_size):
    monkeypatch.setattr(alignment, "BEAM_SIZE", beam_size)
    assert get_image_scores(score_fixture(metrics=["meteor"]), "METEOR") != get_expected_scores("METEOR")


def test_score_matches_worked_example():
    scores = cutline.score(
        ["a dog runs on the field", "two kids play with a ball", "a man rides a red bike"],
        [
            ["a brown dog runs on the grass", "a dog is running through a field"],
            ["two children play with a ball", "kids are playing soccer in a park"],
            ["a man rides a red bike", "a cyclist on the road"],
        ],
    )
    values = [0.945959, 0.846092, 0.767136, 0.697917, 0.516567, 0.864013, 3.700477]
    assert list(scores.values())[:7] == pytest.approx(values, abs=1e-6)
    assert get_image_scores(scores, "METEOR") == pytest.approx([0.309568, 0.95, 1.0], abs=1e-6)


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the COCO captions")
def test_score_matches_published_show_and_tell_values():
    scores = cutline.score(DATA / "show_and_tell_results.json", DATA / "captions_val2017.json")
    published = {"Bleu_4": 0.280096, "METEOR": 0.238989, "ROUGE_L": 0.502445, "CIDEr": 0.876594}
    assert {name: scores[name] for name in published} == pytest.approx(published, abs=1e-6)
