"""The replacement for `COCOEvalCap`, on real pycocotools objects."""

import pytest
from pycocotools.coco import COCO

import cutline

RESULTS = {1: "A dog runs on sand.", 2: "A cat naps on a mat.", 3: "Two owls."}
REFERENCES = {1: ["A dog runs on the sand.", "A wet dog."], 2: ["A cat naps on a rug."], 3: ["Two owls."]}


def create_evaluator(results, references):
    coco = COCO()
    pairs = [(image, caption) for image, captions in references.items() for caption in captions]
    coco.dataset = {
        "info": {},
        "images": [{"id": image} for image in references],
        "annotations": [
            {"id": index, "image_id": image_id, "caption": caption}
            for index, (image_id, caption) in enumerate(pairs)
        ],
    }
    coco.createIndex()
    return cutline.COCOEvalCap(
        coco,
        coco.loadRes([{"image_id": image_id, "caption": caption} for image_id, caption in results.items()]),
    )


def run_evaluation(results, references):
    evaluation = create_evaluator(results, references)
    evaluation.evaluate()
    return evaluation


def test_coco_eval_matches_score_on_selected_images():
    results = {image: RESULTS[image] for image in (2, 3)}
    evaluation = create_evaluator(results, REFERENCES)
    with pytest.raises(cutline.CutlineError, match="'1'"):
        evaluation.evaluate()

    evaluation.params["image_id"] = evaluation.cocoRes.getImgIds()
    evaluation.evaluate()
    expected = cutline.score(results, REFERENCES)
    assert evaluation.eval == dict(list(expected.items())[:7])
    assert evaluation.imgToEval[2]["CIDEr"] == expected.per_image["2"]["CIDEr"]
    assert [row["image_id"] for row in evaluation.evalImgs] == [2, 3]


@pytest.mark.parametrize(
    "ids", [("a.jpg#0", "a.jpg#1", "b.jpg#0"), ("data", "image", "text"), (0.5, 1.5, 2.5)]
)
def test_coco_eval_accepts_any_ids(ids):
    renamed = run_evaluation(
        *(dict(zip(ids, captions.values(), strict=True)) for captions in (RESULTS, REFERENCES))
    )
    assert renamed.eval == run_evaluation(RESULTS, REFERENCES).eval
    assert tuple(renamed.imgToEval) == ids


def test_coco_eval_matches_pycocoevalcap_on_other_languages_and_empty_references():
    results = {1: "白猫 在 屋顶 睡觉 。", 2: "बिल्ली छत पर है।", 3: "¿Un gato negro?"}
    references = {1: ["黑猫 在 屋顶 睡觉 。", ""], 2: ["बिल्ली घर पर है।"], 3: ["¿Un perro negro?"]}
    expected = {
        "Bleu_1": 0.785714,
        "Bleu_4": 0.42342,
        "METEOR": 0.461748,
        "ROUGE_L": 0.783333,
        "CIDEr": 3.395833,
    }
    scores = run_evaluation(results, references).eval
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_coco_eval_gives_zero_cider_and_warning_for_single_image(caplog):
    assert run_evaluation({1: RESULTS[1]}, {1: REFERENCES[1]}).eval["CIDEr"] == 0
    assert "always 0" in caplog.text


def test_coco_eval_accepts_custom_metric():
    evaluation = run_evaluation(RESULTS, REFERENCES)
    evaluation.setEval(4, "words")
    evaluation.setImgToEvalImgs([5, 6, 2], RESULTS.keys(), "words")
    evaluation.setEvalImgs()
    assert evaluation.eval["words"] == 4
    assert [(row["words"], "CIDEr" in row) for row in evaluation.evalImgs] == [
        (5, True),
        (6, True),
        (2, True),
    ]
