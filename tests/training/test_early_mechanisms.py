"""Alignment, m-RNN and Mind's Eye: tests that fail if a paper's mechanism is missing."""

from dataclasses import replace
from itertools import pairwise, product

import pytest
import torch
from model_utils import get_token_id, run_scene_teacher_forcing

from cutline.methods.recurrent.alignment import run_viterbi
from cutline.methods.recurrent.minds_eye import MindsEye
from cutline.text.sentences import count_words
from cutline.training.ranking_losses import compute_contrastive_loss, compute_hinge_ranking_loss


def test_alignment_matches_nouns_to_regions_without_box_labels(
    train, load, extract_features, held_out_examples
):
    model = load(train.once("alignment")).model
    model.config = model.config.apply_overrides({"cohesion": 0})
    hit_count = 0
    for scene, features in zip(held_out_examples, extract_features(model, held_out_examples), strict=True):
        alignment = model.compute_alignment(features[None], model.encode_caption(scene.caption))
        hit_count += int(alignment[-1].argmax()) in scene.object_cells["animal"]
    assert hit_count > 0.5 * len(held_out_examples)  # A random choice would hit 4 times in 49.


def test_viterbi_finds_optimal_path_for_any_smoothness_weight():
    scores = torch.randn(5, 3, generator=torch.manual_seed(0))
    assert run_viterbi(scores, 0) == scores.argmax(1).tolist()
    assert run_viterbi(scores, 1e3) == [int(scores.sum(0).argmax())] * 5

    def score_path(path):
        return scores[range(5), path].sum() + 0.7 * sum(left == right for left, right in pairwise(path))

    assert tuple(run_viterbi(scores, 0.7)) == max(product(range(3), repeat=5), key=score_path)


def test_ranking_losses_take_negatives_only_from_other_images():
    scores = torch.tensor([[3.0, 1.0, 0.5], [2.5, -1.0, 2.0]])
    image_indices = [0, 0, 1]
    assert compute_hinge_ranking_loss(scores, image_indices, margin=1) == pytest.approx((0.5 + 0.5 + 1.5) / 3)
    candidate_scores = [[3.0, 0.5], [1.0, 0.5], [2.0, 2.5, -1.0]]  # The positive, and then its negatives.
    expected = sum(-torch.tensor(row).log_softmax(0)[0] for row in candidate_scores) / 3
    assert compute_contrastive_loss(scores, image_indices) == pytest.approx(expected)


def test_alignment_generator_receives_image_only_at_first_step(
    train, load, extract_features, held_out_examples
):
    model = load(train.once("alignment")).model
    token_ids = torch.zeros(len(held_out_examples), 1, dtype=torch.long)
    state = model.init_state(extract_features(model, held_out_examples), model.get_default_options())
    state = model.decode_step(token_ids, state).state
    assert not state.image_embedding.any()
    assert state.h.std(0).max() > 0.1


def test_m_rnn_receives_image_after_recurrence(train, load, extract_features, held_out_examples):
    model = load(train.once("m-rnn")).model
    token_ids = torch.zeros(len(held_out_examples), 1, dtype=torch.long)
    state = model.init_state(extract_features(model, held_out_examples), model.get_default_options())
    for _ in range(3):
        output = model.decode_step(token_ids, state)
        state = output.state
    assert state.h.std(0).max() < 1e-5
    assert output.hidden.std(0).max() > 0.1


def test_minds_eye_memory_retrieves_image_from_words_only(train, load, extract_features, held_out_examples):
    model = load(train.once("minds-eye")).model
    features = extract_features(model, held_out_examples)
    outputs = run_scene_teacher_forcing(model, features, held_out_examples)
    shuffled_outputs = run_scene_teacher_forcing(model, features.roll(1, dims=0), held_out_examples)
    assert torch.equal(outputs.extras["memory"], shuffled_outputs.extras["memory"])

    def count_correct(word_count):
        prefixes = [" ".join(scene.caption.split()[:word_count]) for scene in held_out_examples]
        best_indices = model.compute_score_matrix(features, prefixes).argmax(0)
        return sum(
            held_out_examples[index].caption == scene.caption
            for index, scene in zip(best_indices, held_out_examples, strict=True)
        )

    full_caption_count = count_correct(6)
    assert count_correct(1) < count_correct(3) < full_caption_count
    assert full_caption_count > 0.5 * len(held_out_examples)  # A random choice would get a sixth.


def test_minds_eye_distribution_depends_on_memory_and_ngrams(
    train, load, extract_features, held_out_examples
):
    model = load(train.once("minds-eye")).model
    state = model.init_state(extract_features(model, held_out_examples[:1]), model.get_default_options())
    for token_id in model.encode_caption("A red"):
        state = model.decode_step(torch.tensor([[token_id]]), state).state

    def compute_probabilities(state):
        output = model.decode_step(torch.tensor([[get_token_id(model, "mat")]]), state)
        return model.compute_logits(output.hidden[:, 0]).exp()

    probabilities = compute_probabilities(state)
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    assert not torch.allclose(probabilities, compute_probabilities(replace(state, u=0 * state.u)), atol=1e-3)
    model.ngram_features.weights.zero_()
    assert not torch.allclose(probabilities, compute_probabilities(state), atol=1e-3)


def test_minds_eye_class_bias_shifts_all_words_of_class_equally(train, load):
    trained_model = load(train.once("minds-eye")).model
    vocabulary = replace(trained_model.vocabulary, tokens=tuple(f" w{index}" for index in range(150)))
    model = MindsEye(trained_model.config, vocabulary, trained_model.encoder).eval()
    hidden = torch.zeros(1, 35)  # 32 hidden units, and 3 token ids of history.
    logprobs = model.compute_logits(hidden)[0]
    model.class_head.bias.data[1] += 2
    shift = model.compute_logits(hidden)[0] - logprobs
    assert logprobs.exp().sum().item() == pytest.approx(1, abs=1e-5)
    torch.testing.assert_close(shift[64:128], shift[0].expand(64) + 2)


def test_minds_eye_sampling_reranks_candidates_of_one_length(train, load, held_out_examples):
    captioner = load(train.once("minds-eye"))
    scene = held_out_examples[0]
    caption = captioner.caption(scene.image, temperature=1.5, seed=1, n=5)
    assert caption.text == scene.caption
    assert {count_words(alternative.text) for alternative in caption.alternatives} == {6}
    captioner.model.config = captioner.model.config.apply_overrides({"rebuilding": 0})
    assert captioner.caption(scene.image, temperature=1.5, seed=1).score < caption.score
