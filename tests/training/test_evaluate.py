"""`cutline.evaluate` applies or refuses each option, scores no training image, and loses no file."""

import json
import shutil

import pytest
from synthetic_data import save_scenes

import cutline
from cutline import CutlineError
from cutline.data.image_storage import compute_digest
from cutline.encoders.features import Detection
from cutline.jobs import evaluate as evaluation
from cutline.pipelines.dispatcher import PipelineDispatcher
from cutline.storage.model_directory import read_splits, write_splits


@pytest.fixture(scope="module")
def model(train):
    return train.once("show-tell")


@pytest.fixture(scope="module")
def new_scenes(tmp_path_factory):
    return save_scenes(tmp_path_factory.mktemp("new"), range(700, 706))


@pytest.mark.parametrize(
    "options",
    [{"paragraph": True}, {"box": (0, 0, 8, 8)}, {"keywords": "xmp"}, {"temperature": 5, "seed": 3}],
    ids=lambda options: next(iter(options)),
)
def test_evaluate_scores_the_captions_that_caption_returns(options, model, load, new_scenes, monkeypatch):
    detections = [Detection(label=word, probability=1.0, box=(0, 0, 0.5, 0.5)) for word in ("cat", "dog")]
    monkeypatch.setattr(
        PipelineDispatcher, "_detect_objects", lambda self, images: iter([detections] * len(images))
    )
    monkeypatch.setattr("cutline.pipelines.dispatcher.try_read_tags", lambda path: ["man"] if path else [])
    captioner = load(model)
    scores = cutline.evaluate(captioner, new_scenes, **options)
    assert scores.captions == [caption.text for caption in captioner.caption_many(scores.images, **options)]
    assert scores.captions != cutline.evaluate(captioner, new_scenes).captions
    assert ("perplexity" in scores) == ("box" not in options)


def test_evaluate_reports_captions_below_min_score_as_failed(model, load, new_scenes):
    captioner = load(model)
    captions = sorted(captioner.caption_many(new_scenes), key=lambda caption: caption.score)
    scores = cutline.evaluate(captioner, new_scenes, min_score=(captions[1].score + captions[2].score) / 2)
    assert set(scores.failed) == {str(caption.file) for caption in captions[:2]}
    assert set(scores.images) == {str(caption.file) for caption in captions[2:]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"regions": 3}, "`regions` is not supported"),
        ({"limit": 0}, "`limit` must be"),
        ({"limit": -2}, "`limit` must be"),
        ({"device": "cuda"}, "Pass them to cutline.load"),
        ({"precision": "bf16"}, "Pass them to cutline.load"),
    ],
)
def test_evaluate_refuses_an_argument_without_effect(arguments, message, model, load, new_scenes):
    with pytest.raises(CutlineError, match=message):
        cutline.evaluate(load(model), new_scenes, **arguments)


@pytest.mark.parametrize("recall", [False, True])
def test_evaluate_excludes_training_images(recall, model, scenes):
    scores = cutline.evaluate(model, scenes, split="all", limit=50, recall=recall)
    training = cutline.evaluate(model, scenes, split="train", limit=50, recall=recall)
    assert (len(scores.images), len(training.images)) == (40, 50)
    assert not set(scores.images) & set(training.images)
    assert "Excluded 160 of 200 images that the model was trained on" in scores.notes[0]


@pytest.mark.parametrize(
    ("method", "likelihood", "expected"),
    [
        ("show-tell", False, "likelihood"),
        ("alignment", False, "alignment"),
        ("alignment", True, "likelihood"),
    ],
)
def test_recall_signature_names_the_scorer(method, likelihood, expected, train, new_scenes):
    scores = cutline.evaluate(train.once(method), new_scenes, recall=True, likelihood=likelihood)
    assert scores.signature == f"recall|images:6|captions:6|by:{expected}"


def test_evaluate_excludes_training_images_of_every_ensemble_member(model, new_scenes, tmp_path):
    member = shutil.copytree(model, tmp_path / "member")
    write_splits(member, {compute_digest((new_scenes / "0700.png").read_bytes()): "train"})
    expected = [str(new_scenes / f"0{seed}.png") for seed in range(701, 706)]
    assert cutline.evaluate([model, member], new_scenes).images == expected


def test_eval_scores_only_training_images_with_split_train_alone(command, model, scenes, tmp_path):
    splits = read_splits(model)
    paths = [path for path in scenes.glob("*.png") if splits[compute_digest(path.read_bytes())] == "train"]
    save_scenes(tmp_path, [int(path.stem) for path in paths[:3]])
    refused = command("eval", model, tmp_path)
    assert refused.exit_code == 2 and "trained on all 3" in refused.stderr
    accepted = command("eval", model, tmp_path, "--split", "train")
    assert accepted.exit_code == 0 and "images:3|" in accepted.stdout


def test_eval_keeps_an_output_file_created_during_the_run(command, model, new_scenes, tmp_path, monkeypatch):
    output = tmp_path / "captions.jsonl"
    evaluate = evaluation.evaluate

    def create_output_and_evaluate(*arguments, **options):
        output.write_text("mine")
        return evaluate(*arguments, **options)

    monkeypatch.setattr(evaluation, "evaluate", create_output_and_evaluate)
    result = command("eval", model, new_scenes, "-o", output)
    assert result.exit_code == 2 and "CIDEr" in result.stdout
    assert output.read_text() == "mine"


def test_eval_never_overwrites_references_in_a_directory(command, model, tmp_path):
    sidecar = save_scenes(tmp_path, range(700, 703)) / "0700.txt"
    expected = sidecar.read_text()
    assert command("eval", model, tmp_path, "-o", sidecar, "--overwrite").exit_code == 2
    assert sidecar.read_text() == expected
    assert "--overwrite needs --output" in command("eval", model, tmp_path, "--overwrite").stderr


@pytest.mark.parametrize("name", ["score", "compare"])
def test_partial_scores_exit_1_without_subset(name, command, tmp_path):
    captions = {"a.jpg": "A dog runs.", "b.jpg": "A cat sits.", "c.jpg": "A man waves."}
    complete = tmp_path / "complete.json"
    complete.write_text(json.dumps(captions))
    partial = tmp_path / "partial.json"
    partial.write_text(json.dumps({"a.jpg": "A dog.", "b.jpg": "A cat."}))
    prefix = [name, "--metrics", "bleu", *([complete] if name == "compare" else [])]

    result = command(*prefix, partial, complete)
    assert result.exit_code == 1 and "BLEU-1" in result.stdout and "--subset" in result.stderr
    subset = command(*prefix, partial, complete, "--subset")
    assert (subset.exit_code, subset.stdout) == (0, result.stdout)
    assert command(*prefix, complete, complete).exit_code == 0
