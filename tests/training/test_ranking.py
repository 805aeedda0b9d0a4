"""Search, recall and reranking."""

import json
import os

import numpy as np
import pytest
from synthetic_data import create_scene, save_scenes

import cutline
from cutline import CutlineError
from cutline.apps import image_search
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.metrics.recall import compute_caption_ranks, compute_image_ranks
from cutline.models.likelihood_scorer import LikelihoodScorer

SCORER_METHODS = ["visual-concepts", "minds-eye", "alignment", "show-tell", "retrieval"]
QUERY = "A red mat and a dog."


@pytest.fixture
def image_directory(tmp_path):
    return save_scenes(tmp_path / "images", range(1000, 1024))


def create_index(directory, model):
    return cutline.Index(directory, model, precision="fp32")


def get_scene_caption(file):
    return create_scene(int(file.stem)).caption


def list_candidate_texts(caption):
    return [candidate.text for candidate in (caption, *caption.alternatives)]


@pytest.mark.parametrize("method", SCORER_METHODS)
def test_index_retrieves_images_and_sentences(method, train, image_directory):
    index = create_index(image_directory, train.once(method))
    results = index.images(QUERY, top=3)
    [matching_file, *_] = (result.file for result in results if get_scene_caption(result.file) == QUERY)
    scores = [result.score for result in results]
    assert scores == sorted(scores, reverse=True)
    assert index.sentences(matching_file)[0].sentence == QUERY
    assert index.sentences(matching_file, ["A blue mat and a cat.", QUERY, "", "?"])[0].sentence == QUERY


def test_index_update_encodes_only_changed_images(train, image_directory, monkeypatch):
    model_directory = train.once("visual-concepts")
    top_file = create_index(image_directory, model_directory).images(QUERY, top=1)[0].file
    encode = PretrainedImageEncoder.encode
    batch_sizes = []

    def record_encode(encoder, pixels):
        batch_sizes.append(len(pixels))
        return encode(encoder, pixels)

    monkeypatch.setattr(PretrainedImageEncoder, "encode", record_encode)
    index = create_index(image_directory, model_directory)

    batch_sizes.clear()
    renamed_file = top_file.rename(image_directory / "renamed é.png")
    (image_directory / "broken.png").write_bytes(b"no image")
    index.update()
    assert index.images(QUERY, top=1)[0].file == renamed_file and not batch_sizes
    assert [error.name for error in index.failed] == [str(image_directory / "broken.png")]

    status = renamed_file.stat()
    scenes = map(create_scene, range(2000, 2020))
    other_scene = next(scene for scene in scenes if "blue mat and a cat" in scene.caption)
    other_scene.image.save(renamed_file)
    os.utime(renamed_file, ns=(status.st_atime_ns, status.st_mtime_ns))
    index.update()
    assert renamed_file not in [result.file for result in index.images(QUERY, top=3)] and batch_sizes == [1]

    renamed_file.unlink()
    index.update()
    assert len(index.images(QUERY, top=99)) == 23


def test_large_index_reranks_dual_encoder_candidates(train, image_directory, monkeypatch):
    load_scorer = image_search.load_image_text_scorer
    compute_score_matrix = LikelihoodScorer.compute_score_matrix
    substitute_directory = train.once("visual-concepts")
    scored_image_counts = []

    def load_without_siglip(name, *arguments):
        return load_scorer(substitute_directory if name == "siglip" else name, *arguments)

    def record_score_matrix(scorer, features, texts):
        scored_image_counts.append(len(features))
        return compute_score_matrix(scorer, features, texts)

    monkeypatch.setattr(image_search, "load_image_text_scorer", load_without_siglip)
    monkeypatch.setattr(image_search, "_MAX_EXHAUSTIVE_IMAGES", 10)
    monkeypatch.setattr(image_search, "_RERANK_CANDIDATE_COUNT", 6)
    monkeypatch.setattr(LikelihoodScorer, "compute_score_matrix", record_score_matrix)
    [result] = create_index(image_directory, train.once("show-tell")).images(QUERY, top=1)
    assert get_scene_caption(result.file) == QUERY and result.score < 0
    assert scored_image_counts == [6]


def test_text_prior_demotes_generic_sentence(train, tmp_path):
    data = save_scenes(tmp_path / "data", range(60), lambda caption: f"A mat.\nA mat.\nA mat.\n{caption}")
    model_directory = train(tmp_path / "model", "up-down", data, steps=120)
    scorer = LikelihoodScorer(cutline.load(model_directory, precision="fp32").model)
    texts = ["A mat.", create_scene(0).caption]
    features = scorer.encoder.encode([scorer.encoder.preprocess_image(data / "0000.png")])
    assert scorer.compute_score_matrix(features, texts).argmax() == 0
    assert create_index(data, model_directory).sentences(data / "0000.png", texts)[0].sentence == texts[1]


def test_search_command_prints_results_and_reports_errors(train, image_directory, command):
    flags = ["--model", train.once("minds-eye"), "--precision", "fp32", "--top", "2"]

    def run_search(*arguments):
        return command("search", image_directory, *arguments, *flags)

    rows = [json.loads(line) for line in run_search(QUERY, "A cat.", "--json").stdout.splitlines()]
    assert [row["query"] for row in rows] == [QUERY, QUERY, "A cat.", "A cat."]
    assert run_search(QUERY).stdout.splitlines()[0].split("\t")[1] == rows[0]["file"]
    assert run_search("--image", rows[0]["file"]).stdout.splitlines()[0].endswith(QUERY)
    assert "24 images are indexed" in command("search", image_directory, *flags[:4]).stderr

    (image_directory / "empty.jpg").touch()
    result = run_search(QUERY)
    assert result.exit_code == 1 and "empty.jpg: the file is empty" in result.stderr and result.stdout
    for invalid_arguments in ([" "], ["x" * 10_001], ["--image", image_directory / "empty.jpg"]):
        assert run_search(*invalid_arguments).exit_code == 2


def test_ranks_start_at_one_and_ties_count_against_target():
    scores = np.array([[5, 1, 5, 0], [2, 1, 7, np.nan]])
    image_indices = np.array([0, 0, 1, 1])
    assert compute_image_ranks(scores, image_indices).tolist() == [1, 2, 1, 2]
    assert compute_caption_ranks(scores[:, :3], image_indices[:3]).tolist() == [2, 1]


def test_eval_recall_decreases_with_shuffled_captions(train, command, tmp_path):
    seeds_by_caption = {create_scene(seed).caption: seed for seed in range(1000, 1040)}
    data = save_scenes(tmp_path / "data", seeds_by_caption.values())
    flags = ["--recall", "--json", "--precision", "fp32"]
    metrics = json.loads(command("eval", train.once("minds-eye"), data, "--likelihood", *flags).stdout)
    assert metrics["images_R@1"] == metrics["captions_R@1"] == metrics["images_median_rank"] == 1
    assert metrics["signature"].endswith("|by:likelihood")

    for seed, caption in zip(seeds_by_caption.values(), np.roll(list(seeds_by_caption), 1), strict=True):
        (data / f"{seed}.txt").write_text(caption)
    shuffled_metrics = json.loads(command("eval", train.once("minds-eye"), data, *flags).stdout)
    assert shuffled_metrics["images_R@1"] < 0.3 and shuffled_metrics["captions_median_rank"] > 1
    assert "median rank" in command("eval", train.once("alignment"), data, "--recall", "--intervals").stdout


@pytest.mark.parametrize("reranker_method", ["retrieval", "visual-concepts"])
def test_reranking_improves_model_that_ignores_image(reranker_method, train, held_out_examples):
    def compute_accuracy(rerank):
        captioner = cutline.load(train.once("ngram"), precision="fp32", rerank=rerank)
        images = [scene.image for scene in held_out_examples]
        captions = captioner.caption_many(images, beam=40, min_length=6, max_length=6)
        pairs = zip(captions, held_out_examples, strict=True)
        return sum(caption.text == scene.caption for caption, scene in pairs) / len(held_out_examples)

    assert compute_accuracy(rerank=None) < 0.4
    assert compute_accuracy(rerank=train.once(reranker_method)) > 0.7


def test_reranker_may_use_different_encoder(train, pretrained, held_out_examples):
    image = held_out_examples[0].image
    base_captioner = cutline.load(pretrained, precision="fp32")
    reranked_captioner = cutline.load(pretrained, rerank=train.once("visual-concepts"), precision="fp32")
    base_caption = base_captioner.caption(image, n=4, beam=4, max_length=6)
    reranked_caption = reranked_captioner.caption(image, n=4, beam=4, max_length=6)
    assert set(list_candidate_texts(base_caption)) == set(list_candidate_texts(reranked_caption))
    scorer = cutline.load(train.once("visual-concepts"), precision="fp32").model
    features = scorer.encoder.encode([scorer.encoder.preprocess_image(image)])
    expected_score = scorer.compute_score_matrix(features, [reranked_caption.text]).item()
    assert reranked_caption.score == pytest.approx(expected_score, abs=1e-3)
    assert base_captioner.fingerprint != reranked_captioner.fingerprint


def test_index_rejects_model_without_scoring_function(train, image_directory):
    with pytest.raises(CutlineError, match="no likelihood to rank by"):
        create_index(image_directory, train.once("template"))


def test_likelihood_scorer_rejects_reranking_and_small_index(train, tmp_path):
    with pytest.raises(CutlineError, match="favors the most generic caption"):
        cutline.load(train.once("ngram"), rerank=train.once("show-tell"))
    index = create_index(save_scenes(tmp_path, [1]), train.once("show-tell"))
    with pytest.raises(CutlineError, match="needs 8 images"):
        index.sentences(create_scene(1).image, [QUERY])


def test_index_warns_about_out_of_vocabulary_word(train, image_directory, caplog):
    create_index(image_directory, train.once("minds-eye")).images("A zebra.")
    assert "vocabulary does not contain 'zebra'" in caplog.text
