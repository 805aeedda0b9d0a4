"""Retrieval, template, phrase, n-gram and visual-concepts: tests that fail if a mechanism is missing."""

import re
from dataclasses import replace
from itertools import product
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from model_utils import compute_next_logits, filter_by_animal, get_concept_index, get_token_id
from synthetic_data import GRID_SIZE, create_scene, save_scenes

import cutline
from cutline import CutlineError
from cutline.decoding.hypothesis import Hypothesis
from cutline.layers.concept_detector import compute_noisy_or
from cutline.layers.ngrams import KneserNey, NGramFeatures
from cutline.methods.classical.template import PREPOSITIONS, ObjectCandidate
from cutline.methods.concepts.visual_concepts import (
    _RestrictedVocabularyDecoder,
    calibrate_thresholds,
    select_by_coverage,
)
from cutline.text.chunks import split_into_chunks
from cutline.training.mert import run_mert


def test_retrieval_consensus_rejects_outlier_caption_of_nearest_image(train, load, tmp_path):
    data = save_scenes(tmp_path / "data", range(100))
    for index in range(4):  # Near-duplicates of scene 0, which differ from it by one pixel.
        scene = create_scene(0)
        scene.image.putpixel((index, 55), (0, 0, 0))
        scene.image.save(data / f"copy{index}.png")
        (data / f"copy{index}.txt").write_text(scene.caption)
    outlier_text = "Something else entirely."
    (data / "0000.txt").write_text(outlier_text)

    def caption_with_neighbors(neighbor_count):
        settings = {"neighbours": neighbor_count, "hold_out": 0}
        directory = train(tmp_path / str(neighbor_count), "retrieval", data, **settings)
        return load(directory).caption(data / "0000.png", n=5)

    nearest = caption_with_neighbors(1)
    consensus = caption_with_neighbors(5)
    assert (nearest.text, nearest.logprob) == (outlier_text, None)
    assert consensus.text == create_scene(0).caption
    training_texts = {outlier_text, *(create_scene(seed).caption for seed in range(100))}
    assert {alternative.text for alternative in consensus.alternatives} <= training_texts


def test_retrieval_rejects_sampling_and_ensembles(train, load, held_out_examples):
    with pytest.raises(CutlineError, match="cannot sample"):
        load(train.once("retrieval")).caption(held_out_examples[0].image, temperature=1)
    with pytest.raises(CutlineError, match="cannot join an ensemble"):
        load(train.once("show-tell"), train.once("retrieval"))


def create_candidates(model, dog_box, mat_box):
    candidates = []
    for word, box in [("dog", dog_box), ("mat", mat_box)]:
        concept_index = get_concept_index(model, word)
        logits = torch.full((len(model.is_noun),), -9.0)
        logits[concept_index] = 5
        candidates.append(ObjectCandidate(torch.tensor(box), logits, [concept_index]))
    return candidates


def test_template_preposition_depends_on_box_positions(train, load):
    model = load(train.once("template")).model
    model.relation_logprobs.zero_()
    top_box = [0.4, 0.0, 0.6, 0.2]
    bottom_box = [0.4, 0.7, 0.6, 0.9]

    def render_best_sentence(dog_box, mat_box):
        candidates = create_candidates(model, dog_box, mat_box)
        return model.render_sentence(max(model.enumerate_assignments(candidates)))

    assert render_best_sentence(top_box, bottom_box).endswith("The dog is above the mat")
    assert render_best_sentence(bottom_box, top_box).endswith("The dog is under the mat")


def test_template_cooccurrence_breaks_detector_ties(train, load):
    model = load(train.once("template")).model
    candidates = create_candidates(model, [0.0, 0.0, 0.2, 0.2], [0.5, 0.5, 0.7, 0.7])
    red, blue, mat, dog = (get_concept_index(model, word) for word in ("red", "blue", "mat", "dog"))
    assert model.attribute_logprobs[mat, red] > model.attribute_logprobs[dog, red] + 2
    assert model.relation_logprobs[mat, dog].argmax() == list(PREPOSITIONS).index("near")
    candidates[1].logits[[red, blue]] = 2
    for expected in (red, blue):
        model.attribute_logprobs[mat, expected] = model.attribute_logprobs[mat].max() + 1
        assert max(model.enumerate_assignments(candidates)).attributes[1] == expected


def test_template_boxes_are_centered_on_objects(train, load, extract_features, held_out_examples):
    model = load(train.once("template")).model
    hit_count = 0
    for scene, features in zip(held_out_examples, extract_features(model, held_out_examples), strict=True):
        detections = model.get_detections(features[None])
        left, top, right, bottom = next(detection.box for detection in detections if detection.label != "mat")
        row = int(GRID_SIZE * (top + bottom) / 2)
        column = int(GRID_SIZE * (left + right) / 2)
        hit_count += GRID_SIZE * row + column in scene.object_cells["animal"]
    assert hit_count > 0.8 * len(held_out_examples)


@pytest.mark.parametrize("method", ["template", "phrase"])
def test_chunking_rejects_non_english_captions(train, tmp_path, method):
    data = save_scenes(tmp_path / "data", range(5), lambda _: "Ein Hund liegt auf der Matte.")
    with pytest.raises(CutlineError, match="supports only English"):
        train(tmp_path / "model", method, data)


def test_kneser_ney_matches_worked_example():
    language_model = KneserNey()
    language_model.fit([[2, 3, 0], [2, 3, 0], [2, 4, 0], [4, 3, 0]], order=2, discount=0.75)
    # There are 7 distinct bigrams. Token 3 ends two of them, and 4 distinct tokens end at least one.
    unigram_probability = (2 - 0.75) / 7 + 0.75 * 4 / 7 / 5
    expected = [1.25 / 3 + 0.5 * unigram_probability, unigram_probability]
    assert language_model(torch.tensor([[2], [1]]), 5)[:, 3].tolist() == pytest.approx(expected)


def test_ngram_distribution_is_normalized_and_depends_only_on_history(
    train, load, extract_features, held_out_examples
):
    model = load(train.once("ngram")).model
    histories = torch.tensor(list(product(range(len(model.vocabulary)), repeat=3)))
    torch.testing.assert_close(model.compute_logits(histories).exp().sum(1), torch.ones(len(histories)))

    def compute_logits(text, image_index=0):
        state = model.init_state(
            extract_features(model, [held_out_examples[image_index]]), model.get_default_options()
        )
        return compute_next_logits(model, state, text)

    assert torch.equal(compute_logits("red mat and a"), compute_logits("dog mat and a", image_index=1))
    assert not torch.equal(compute_logits("red mat and a"), compute_logits("red dog and a"))


def test_ngram_features_add_weights_to_observed_continuations():
    ngram_features = NGramFeatures(max_ngrams=9)
    ngram_features.fit([[2, 3, 0], [2, 3, 0], [2, 4, 0]])  # `max_ngrams` excludes those that occur once.
    ngram_features.weights.data.fill_(1)
    logits = ngram_features(torch.tensor([[0, 0, 2], [4, 4, 2]]), torch.zeros(2, 5))
    assert logits.tolist() == [[0, 0, 0, 3, 0], [0, 0, 0, 1, 0]]


def test_split_into_chunks_follows_paper():
    chunks = split_into_chunks(
        "A black and white dog runs quickly next to a girl, and a boy jumps on top of the wall."
    )
    assert "|".join(chunk.chunk_type + "".join(chunk.tokens) for chunk in chunks) == (
        "NP a black and white dog|VP runs quickly|PP next to|NP a girl|,|"
        "PP and|NP a boy|VP jumps|PP on top of|NP the wall"
    )


def test_phrase_candidates_follow_grammar_and_are_ranked_by_score(
    train, load, extract_features, held_out_examples
):
    model = load(train.once("phrase")).model
    scores = model.score_phrases(extract_features(model, held_out_examples[:1]))
    options = model.get_default_options()
    [candidates] = model.generate_candidates(scores, options, min_transition_probability=0)
    phrase_types = [phrase_type for phrase_type, _ in model.phrases.read_json()]
    assert len(candidates) > 5
    for candidate in candidates:
        phrase_ids = candidate.token_ids[:-1]
        assert re.fullmatch("NP((VP|PP)NP){1,3}", "".join(phrase_types[index] for index in phrase_ids))
        assert len(set(phrase_ids)) == len(phrase_ids)
    [ranking] = model.rank_candidates([candidates], scores, options)
    [negated_ranking] = model.rank_candidates([candidates], -scores, options)
    assert ranking[0].text != negated_ranking[0].text


def test_phrase_candidates_use_only_shortlist(train, load, extract_features, held_out_examples, monkeypatch):
    model = load(train.once("phrase")).model
    monkeypatch.setattr("cutline.methods.classical.phrase._SHORTLIST_SIZES", {"NP": 2, "PP": 1})
    scores = model.score_phrases(extract_features(model, held_out_examples[:1]))
    [candidates] = model.generate_candidates(scores, model.get_default_options(), 0)
    used_ids = {phrase_id for candidate in candidates for phrase_id in candidate.token_ids[:-1]}
    assert used_ids == set(model.select_shortlist(scores)[0].nonzero()[:, 0].tolist())
    assert len(used_ids) == 3


def test_noisy_or_matches_formula_and_stays_finite():
    assert compute_noisy_or(torch.zeros(2, 1)).sigmoid().item() == pytest.approx(0.75)
    assert compute_noisy_or(torch.tensor([[-1e4, 90.0]] * 49)).isfinite().all()


def test_concept_detector_top_region_is_on_object(train, load, extract_features, held_out_examples):
    model = load(train.once("visual-concepts")).model
    image_features = model.normalize_and_drop_features(extract_features(model, held_out_examples))
    top_regions = model.detector.compute_region_logits(image_features).argmax(1)
    hit_count = 0
    for row, scene in enumerate(held_out_examples):
        concept_index = get_concept_index(model, scene.caption.split()[-1])
        hit_count += top_regions[row, concept_index] in scene.object_cells["animal"]
    assert hit_count > 0.9 * len(held_out_examples)


def test_visual_concepts_lowers_probability_of_used_concept(train, load, extract_features, held_out_examples):
    model = load(train.once("visual-concepts")).model
    animal = held_out_examples[0].caption.split()[-1].rstrip(".")
    token_id = get_token_id(model, animal)
    concept_index = get_concept_index(model, animal)
    state = model.init_state(extract_features(model, held_out_examples[:1]), model.get_default_options())
    next_state = model.decode_step(torch.tensor([[token_id]]), state).state
    assert state.remaining_concepts[0, concept_index] > 0.5 > next_state.remaining_concepts[0, concept_index]

    def compute_probability(remaining_concepts):
        initial_state = replace(state, remaining_concepts=remaining_concepts)
        return compute_next_logits(model, initial_state, "A red mat and a").softmax(0)[token_id]

    unused_probability = compute_probability(state.remaining_concepts)
    assert compute_probability(next_state.remaining_concepts) < 0.7 * unused_probability


def test_select_by_coverage_lowers_required_count_until_list_is_full():
    logprobs = {(5, 6): -9, (5,): -3, (6,): -4, (7,): -1}
    hypotheses = [Hypothesis(0, token_ids, logprob=logprob) for token_ids, logprob in logprobs.items()]
    selected = select_by_coverage(hypotheses, {5, 6}, 2)
    assert [hypothesis.token_ids for hypothesis in selected] == [(5,), (5, 6)]


def test_dmsm_matches_captions_and_affects_reranking(train, load, extract_features, held_out_examples):
    model = load(train.once("visual-concepts")).model
    features = extract_features(model, held_out_examples)
    texts = sorted({scene.caption for scene in held_out_examples})
    best_indices = model.compute_score_matrix(features, texts).argmax(1)
    correct_count = sum(
        texts[index] == scene.caption for index, scene in zip(best_indices, held_out_examples, strict=True)
    )
    assert correct_count > 0.85 * len(held_out_examples)
    torch.testing.assert_close(model.embed_texts(texts)[1], model.embed_texts([texts[1], "Other words"])[0])

    model.rerank_weights.zero_()
    model.rerank_weights[4] = -1  # Rank by the negated DMSM score only.
    nbest_lists = model.generate(features, model.get_default_options())
    assert not any(
        nbest[0].text + "." == scene.caption
        for nbest, scene in zip(nbest_lists, held_out_examples, strict=True)
    )


@pytest.mark.parametrize("seed", range(3))
def test_mert_finds_informative_feature_and_keeps_optimal_weights(seed):
    features = np.random.default_rng(seed).normal(size=(60, 8, 5))
    metric_values = features[..., 3:4].copy()
    optimal_total = metric_values.max(1).sum()

    def compute_total(weights):
        return metric_values[range(60), (features @ weights).argmax(1)].sum()

    weights = run_mert(features, metric_values, lambda sums: sums[:, 0], np.eye(5)[0], seed)
    assert np.abs(weights).argmax() == 3
    assert compute_total(weights) > 0.99 * optimal_total
    weights = run_mert(features, metric_values, lambda sums: sums[:, 0], np.eye(5)[3], seed)
    assert compute_total(weights) == optimal_total


def test_visual_concepts_mert_improves_bleu_over_likelihood(train, load, tmp_path):
    """The short caption is the most probable, but the long one is also a reference and has 4-grams."""
    data = save_scenes(tmp_path / "data", range(40), lambda caption: f"Mat.\nMat.\nMat.\nMat.\n{caption}")
    captioner = load(train(tmp_path / "model", "visual-concepts", data, steps=40))
    tuned_bleu = cutline.evaluate(captioner, data, split="val")["Bleu_4"]
    captioner.model.rerank_weights.copy_(torch.eye(len(captioner.model.rerank_weights))[0])
    assert tuned_bleu > cutline.evaluate(captioner, data, split="val")["Bleu_4"] + 0.1


def test_mert_keeps_weight_of_constant_feature():
    features = np.random.default_rng(0).normal(size=(30, 6, 3)) * [1, 1, 0]
    assert run_mert(features, features[..., 1:2], lambda sums: sums[:, 0], np.eye(3)[0], 0)[2] == 0


def test_calibrate_thresholds_selects_lowest_probability_with_required_precision():
    model = Mock(thresholds=torch.ones(3))
    model.config.threshold = 0.5
    model.predict_concept_probabilities.return_value = torch.tensor(
        [[0.9, 0.95, 0.1], [0.3, 0.9, 0.1], [0.2, 0.8, 0.1], [0.1, 0.1, 0.1]]
    )
    model.detector.build_labels.return_value = torch.tensor([[1.0, 0, 0], [1, 0, 0], [0, 0, 0], [0, 1, 0]])
    training_data = Mock()
    training_data.create_tuning_data.return_value.iter_sequential_batches.return_value = [Mock()]
    calibrate_thresholds(model, training_data)
    assert model.thresholds.tolist() == pytest.approx([0.3, torch.inf, 0.5])


def test_restricted_decoder_allows_frequent_detected_and_successor_words(
    train, load, extract_features, held_out_examples, monkeypatch
):
    monkeypatch.setattr("cutline.methods.concepts.visual_concepts._FREQUENT_WORD_COUNT", 1)
    model = load(train.once("visual-concepts")).model
    features = extract_features(model, filter_by_animal(held_out_examples, "dog")[:1])
    state = model.init_state(features, model.get_default_options())
    hidden = model.decode_step(torch.tensor([model.encode_caption("mat")]), state).hidden
    is_allowed = _RestrictedVocabularyDecoder(model).compute_logits(hidden[:, 0])[0].isfinite()
    assert is_allowed[get_token_id(model, "dog")]
    assert is_allowed[get_token_id(model, "and")]
    assert not is_allowed[get_token_id(model, "cat")]


def test_phrase_search_applies_min_transition_probability(train, load, extract_features, held_out_examples):
    model = load(train.once("phrase")).model
    scores = model.score_phrases(extract_features(model, held_out_examples[:1]))

    def compute_min_logprob(min_transition_probability):
        options = model.get_default_options()
        [candidates] = model.generate_candidates(scores, options, min_transition_probability)
        return min(candidate.logprob for candidate in candidates)

    assert compute_min_logprob(0) < -20 < compute_min_logprob(0.01)


def test_template_tunes_weights_and_does_not_duplicate_quoted_word(train, load, tmp_path, monkeypatch):
    data = save_scenes(tmp_path / "data", range(20))
    (data / "0000.txt").write_text('A mat and a "dog".')
    monkeypatch.setattr("cutline.methods.classical.template._CANDIDATE_WEIGHTS", (0.25, 0.5))
    model = load(train(tmp_path / "model", "template", data, steps=2, hold_out=0)).model
    token_ids = model.detector.concept_token_ids[model.detector.concept_mask].tolist()
    assert len(set(token_ids)) == len(token_ids)
    assert set(model.crf_weights.tolist()) <= {0.25, 0.5}
