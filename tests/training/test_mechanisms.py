"""Layers, attention methods, ensembles and LoRA: tests that fail if a paper's mechanism is missing."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from model_utils import get_token_id, run_scene_teacher_forcing
from synthetic_data import save_tiny_encoder

from cutline import CutlineError
from cutline.layers.attention import AdditiveAttention
from cutline.layers.dropout import Dropout
from cutline.layers.lora import disable_adapters
from cutline.layers.lstm import LSTMCell, LSTMState
from cutline.methods.attention.hard_attention import (
    HardAttention,
    HardAttentionRecipe,
    compute_reinforce_loss,
)
from cutline.methods.base import AttentionConfig
from cutline.methods.lora.fine_tuning import LoRAConfig, LoRAModel
from cutline.models.pretrained import soft_prompt
from cutline.models.teacher_forcing import run_teacher_forcing
from cutline.storage.model_directory import read_vocabulary, read_weights
from cutline.training.policy_gradient import MovingAverageBaseline

NO_DROPOUT = dict.fromkeys(["dropout", "word_dropout", "feature_dropout", "region_dropout"], 0)


def decode_first_step(model, state):
    batch_size = len(state.memory.row_to_image.group_indices)
    return model.decode_step(torch.full((batch_size, 1), model.decoder_start_token_id), state)


def test_lstm_cell_matches_torch():
    cell = LSTMCell(3, 5)
    reference = torch.nn.LSTMCell(3, 5)
    gate_order = torch.arange(20).view(4, 5)[[0, 1, 3, 2]].flatten()  # From i, f, g, o to i, f, o, g.
    cell.gates.weight.data = torch.cat([reference.weight_ih, reference.weight_hh], dim=1)[gate_order]
    cell.gates.bias.data = (reference.bias_ih + reference.bias_hh)[gate_order]
    x, h, c = torch.randn(2, 3), torch.randn(2, 5), torch.randn(2, 5)
    state = cell([x], LSTMState(h, c))
    torch.testing.assert_close((state.h, state.c), reference(x, (h, c)))


def test_additive_attention_matches_formula():
    attention = AdditiveAttention(3, 4, 5)
    regions = torch.randn(2, 6, 3)
    query = torch.randn(3, 4)
    image_indices = torch.tensor([1, 0, 1])
    region_mask = torch.ones(2, 6, dtype=torch.bool)
    memory = attention.precompute_memory(regions, region_mask).select_rows(image_indices)
    keys = attention.key_projection(regions[image_indices])
    expected_scores = torch.tanh(keys + attention.query_projection(query)[:, None]) @ attention.score_vector
    weights = attention(query, memory)
    torch.testing.assert_close(weights, expected_scores.softmax(-1))
    expected_context = (weights[..., None] * regions[image_indices]).sum(1)
    torch.testing.assert_close(memory.compute_context(weights), expected_context)


def test_dropout_zeroes_expected_fraction_and_preserves_mean():
    torch.manual_seed(0)
    output = Dropout(0.4)(torch.ones(301, 333))
    assert (output == 0).float().mean() == pytest.approx(0.4, abs=0.01)
    assert output.mean() == pytest.approx(1, abs=0.02)
    assert Dropout(0.4).eval()(torch.ones(9)).tolist() == [1] * 9


def test_show_tell_uses_only_pooled_vector_at_first_step(train, load, extract_features, held_out_examples):
    model = load(train.once("show-tell")).model
    features = extract_features(model, held_out_examples)
    without_regions = features.index_fill(1, torch.arange(1, 50), 0)
    assert torch.equal(
        run_scene_teacher_forcing(model, features, held_out_examples).logits,
        run_scene_teacher_forcing(model, without_regions, held_out_examples).logits,
    )
    assert type(model.init_state(features, model.get_default_options())) is LSTMState


def test_show_tell_recall_is_random_on_shuffled_images(train, load, extract_features, held_out_examples):
    model = load(train.once("show-tell")).model
    texts = list(dict.fromkeys(scene.caption for scene in held_out_examples))
    captions = [[*model.encode_caption(text), model.tokenizer.eos_token_id] for text in texts]
    image_count = len(held_out_examples)

    def count_correct(features):
        image_indices = [index for index in range(image_count) for _ in captions]
        outputs = run_teacher_forcing(model, features, captions * image_count, image_indices)
        best_indices = outputs.sum_by_caption(outputs.compute_logprobs()).view(image_count, -1).argmax(1)
        return sum(
            texts[index] == scene.caption
            for index, scene in zip(best_indices, held_out_examples, strict=True)
        )

    features = extract_features(model, held_out_examples)
    assert count_correct(features) >= 0.85 * image_count
    assert count_correct(features.roll(1, dims=0)) <= 2 * image_count / len(texts)


def test_ensemble_of_copies_matches_single_model(train, load, held_out_examples):
    directory = train.once("show-tell")
    image = held_out_examples[0].image
    expected = load(directory).caption(image)
    actual = load(directory, directory, directory).caption(image)
    assert (actual.text, actual.logprob) == (expected.text, pytest.approx(expected.logprob, abs=1e-3))


def test_ensemble_averages_probabilities_across_methods_and_encoders(
    train, load, extract_features, held_out_examples, tmp_path
):
    vit_encoder = save_tiny_encoder(tmp_path / "vit", "vit")
    vit_model = train(tmp_path / "vit-model", "up-down", encoder=vit_encoder, steps=20)
    directories = [train.once("show-tell"), train.once("transformer"), vit_model]
    scenes = held_out_examples[:1]

    def compute_probabilities(model):
        return (
            run_scene_teacher_forcing(model, extract_features(model, scenes), scenes).compute_logprobs().exp()
        )

    ensemble = load(*directories)
    member_probabilities = torch.stack([compute_probabilities(load(path).model) for path in directories])
    mean_probabilities = member_probabilities.mean(0)
    torch.testing.assert_close(compute_probabilities(ensemble.model), mean_probabilities)
    assert (mean_probabilities - member_probabilities).abs().amax(1).min() > 0.02
    assert ensemble.caption(scenes[0].image).text == scenes[0].caption


def test_ensemble_rejects_different_vocabularies(train, load, pretrained):
    with pytest.raises(CutlineError, match="different vocabularies"):
        load(train.once("show-tell"), pretrained)


@pytest.mark.parametrize("method", ["soft-attention", "hard-attention", "up-down"])
def test_attention_peaks_on_object_when_predicting_its_word(
    method, train, load, extract_features, held_out_examples
):
    model = load(train.once(method)).model
    outputs = run_scene_teacher_forcing(model, extract_features(model, held_out_examples), held_out_examples)
    is_animal = torch.isin(outputs.targets, torch.tensor(model.encode_caption("dog cat man")))
    peak_regions = outputs.extras["attention"][is_animal].argmax(1).tolist()
    hit_count = sum(
        region in held_out_examples[index].object_cells["animal"]
        for index, region in zip(outputs.caption_indices[is_animal], peak_regions, strict=True)
    )
    assert hit_count >= 0.6 * len(held_out_examples)


def test_coverage_penalty_spreads_attention(train, load, extract_features, held_out_examples, tmp_path):
    def compute_coverage_variance(directory):
        model = load(directory).model
        outputs = run_scene_teacher_forcing(
            model, extract_features(model, held_out_examples), held_out_examples
        )
        return outputs.sum_by_caption(outputs.extras["attention"]).var(dim=1).mean()

    penalized = train(tmp_path, "soft-attention", coverage=1)
    assert compute_coverage_variance(penalized) < compute_coverage_variance(train.once("soft-attention")) / 3


def test_soft_attention_closed_gate_removes_context(train, load, extract_features, held_out_examples):
    model = load(train.once("soft-attention")).model
    state = model.init_state(extract_features(model, held_out_examples), model.get_default_options())
    noise_state = replace(state, memory=replace(state.memory, values=torch.randn_like(state.memory.values)))
    assert not torch.allclose(
        decode_first_step(model, state).hidden, decode_first_step(model, noise_state).hidden
    )
    model.gate.bias.fill_(-1e9)
    assert torch.equal(decode_first_step(model, state).hidden, decode_first_step(model, noise_state).hidden)


def test_deep_output_connects_word_and_context_directly(train, load, extract_features, held_out_examples):
    model = load(train.once("soft-attention")).model
    model.state_projection.weight.zero_()
    state = model.init_state(extract_features(model, held_out_examples[:2]), model.get_default_options())
    hidden = decode_first_step(model, state).hidden
    assert not torch.allclose(hidden[0], hidden[1])
    assert not torch.allclose(hidden, model.decode_step(torch.full((2, 1), 3), state).hidden)


def test_hard_attention_uses_one_region_except_for_half_of_training_images(
    train, load, extract_features, held_out_examples
):
    model = load(train.once("hard-attention")).model
    features = extract_features(model, held_out_examples).repeat(5, 1, 1)
    contexts = []
    model.context_projection.register_forward_pre_hook(lambda _, inputs: contexts.extend(inputs))

    def compute_single_region_fraction():
        state = model.init_state(features, model.get_default_options())
        decode_first_step(model, state)
        return (state.memory.values == contexts.pop()[:, None]).all(2).any(1).float().mean()

    assert compute_single_region_fraction() == 1
    torch.manual_seed(0)
    model.train().attention.score_vector.zero_()
    assert compute_single_region_fraction() == pytest.approx(0.5, abs=0.1)


def test_hard_attention_sampled_gradient_matches_exact_gradient(
    train, load, extract_features, held_out_examples
):
    trained_model = load(train.once("hard-attention")).model
    torch.manual_seed(0)
    config = AttentionConfig(hidden_size=4, attention_size=4, **NO_DROPOUT)
    model = HardAttention(config, trained_model.vocabulary, trained_model.encoder)
    model.context_projection.weight.data *= 10
    # Keep the pooled vector and three regions: the first cell, and one cell of each object.
    object_rows = [1 + cells[0] for cells in held_out_examples[0].object_cells.values()]
    features = extract_features(trained_model, held_out_examples[:1])[:, [0, 1, *object_rows]]
    target_id = 3
    parameters = list(model.attention.parameters())

    def compute_gradient(loss):
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters)])

    state = model.eval().init_state(features, model.get_default_options())
    start_ids = torch.tensor([[model.decoder_start_token_id]])
    hidden = [
        model.decode_with_context(start_ids, state.memory.values[:, region], state).hidden[0]
        for region in range(3)
    ]
    log_likelihoods = model.compute_logits(torch.cat(hidden)).log_softmax(-1)[:, target_id]
    expected = compute_gradient(-model.attention(state.lstm_state.h, state.memory)[0] @ log_likelihoods)

    sample_count = 40_000
    baseline = MovingAverageBaseline()
    baseline(log_likelihoods, None)
    init_state = model.init_state
    model.init_state = lambda *args: replace(init_state(*args), hard_attention_mask=torch.tensor([[True]]))
    outputs = run_teacher_forcing(model.train(), features, [[target_id]] * sample_count, [0] * sample_count)
    recipe = HardAttentionRecipe(reinforce_weight=1, entropy_weight=0)
    loss = compute_reinforce_loss(outputs, None, baseline, recipe) - outputs.compute_logprobs().sum()
    actual = compute_gradient(loss / sample_count)
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_hard_attention_loss_rewards_entropy(train, load, extract_features, held_out_examples):
    model = load(train.once("hard-attention")).model
    outputs = run_scene_teacher_forcing(model, extract_features(model, held_out_examples), held_out_examples)
    entropy = torch.distributions.Categorical(outputs.extras["attention"]).entropy().sum()
    recipe = HardAttentionRecipe(reinforce_weight=0, entropy_weight=0.5)
    loss = compute_reinforce_loss(outputs, None, MovingAverageBaseline(), recipe)
    assert loss.item() == pytest.approx(-0.5 * entropy.item(), rel=1e-3)


@pytest.mark.parametrize("method", ["up-down", "soft-attention", "hard-attention", "transformer"])
def test_logits_are_invariant_to_region_order_and_padding(
    method, train, load, extract_features, held_out_examples
):
    model = load(train.once(method)).model
    features = extract_features(model, held_out_examples)
    # An all-zero box marks a region as padding.
    padding = torch.cat([9 * torch.randn(len(features), 5, 32), torch.zeros(len(features), 5, 4)], dim=2)
    shuffled_features = torch.cat([features, padding], dim=1)[:, [0, *(1 + torch.randperm(54))]]
    expected = run_scene_teacher_forcing(model, features, held_out_examples).logits
    actual = run_scene_teacher_forcing(model, shuffled_features, held_out_examples).logits
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_up_down_attention_depends_on_language_lstm_and_mean_region(
    train, load, extract_features, held_out_examples
):
    model = load(train.once("up-down")).model
    state = model.init_state(extract_features(model, held_out_examples), model.get_default_options())
    attention = decode_first_step(model, state).extras["attention"]
    language_state = state.language_lstm_state
    for perturbed_state in (
        replace(state, language_lstm_state=replace(language_state, h=language_state.h + 1)),
        replace(state, mean_region_bias=state.mean_region_bias + 1),
    ):
        assert (decode_first_step(model, perturbed_state).extras["attention"] - attention).abs().max() > 1e-3


@pytest.mark.parametrize("method", ["show-tell", "transformer"])
def test_scheduled_sampling_uses_predictions_as_inputs(
    method, train, load, extract_features, held_out_examples
):
    model = load(train.once(method)).model
    features = extract_features(model, held_out_examples)
    captions = [model.encode_caption("mat mat mat mat")] * len(features)
    model.decode_step = Mock(wraps=model.decode_step)
    torch.manual_seed(0)
    outputs = run_teacher_forcing(
        model, features, captions, range(len(features)), scheduled_sampling_probability=0.5
    )
    second_input_ids = model.decode_step.call_args_list[1].args[0]
    assert (second_input_ids == get_token_id(model, "a")).float().mean() == pytest.approx(0.45, abs=0.2)
    assert set(outputs.targets.tolist()) == set(captions[0])


def test_adapter_equals_pretrained_model_plus_lora_layers(
    train, load, extract_features, pretrained, held_out_examples
):
    directory = train.once("adapter")
    merged_model = load(directory).model
    base_model = load(pretrained).model
    lora_model = LoRAModel(LoRAConfig(), read_vocabulary(directory), merged_model.encoder)
    lora_model.load_state_dict(read_weights(directory))
    scenes = held_out_examples[:4]
    features = extract_features(merged_model, scenes)

    def compute_logits(model):
        return run_scene_teacher_forcing(model, features, scenes).logits

    torch.testing.assert_close(compute_logits(lora_model), compute_logits(merged_model), atol=2e-3, rtol=1e-3)
    with disable_adapters(lora_model):
        actual = compute_logits(lora_model)
        torch.testing.assert_close(actual, compute_logits(base_model), atol=2e-3, rtol=1e-3)


def test_adapter_keeps_soft_prompt_of_initial_model(
    train, load, extract_features, pretrained, held_out_examples, tmp_path, monkeypatch
):
    scenes = held_out_examples[:4]

    def compute_logits(directory):
        model = load(directory).model
        return run_scene_teacher_forcing(model, extract_features(model, scenes), scenes).logits

    text_prompt_adapter = train.once("adapter")
    no_update_settings = {"steps": 1, "learning_rate": 1e-9, "hold_out": 0}
    with monkeypatch.context() as patch:
        patch.setattr(soft_prompt, "SOFT_PROMPT_PATH", tmp_path / "soft_prompt")
        soft_prompt.save_soft_prompt(soft_prompt.SOFT_PROMPT_PATH, torch.randn(3, 64), pretrained)
        soft_prompt_logits = compute_logits(pretrained)
        new_adapter = train(tmp_path / "new", "adapter", **no_update_settings)
        continued_adapter = train(
            tmp_path / "continued", "adapter", start=text_prompt_adapter, **no_update_settings
        )
    assert not torch.allclose(compute_logits(pretrained), soft_prompt_logits, atol=0.1)
    torch.testing.assert_close(compute_logits(new_adapter), soft_prompt_logits, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(
        compute_logits(continued_adapter), compute_logits(text_prompt_adapter), atol=2e-3, rtol=1e-3
    )


def test_adapter_kl_penalty_limits_divergence_from_pretrained_model(
    train, load, extract_features, pretrained, held_out_examples, tmp_path
):
    def compute_logprobs(directory):
        model = load(directory).model
        outputs = run_scene_teacher_forcing(
            model, extract_features(model, held_out_examples), held_out_examples
        )
        return outputs.logits.log_softmax(-1)

    base_logprobs = compute_logprobs(pretrained)

    def compute_kl_divergence(kl_weight):
        directory = train(tmp_path / str(kl_weight), "adapter", steps=40, closeness=kl_weight, hold_out=0)
        logprobs = compute_logprobs(directory)
        return (logprobs.exp() * (logprobs - base_logprobs)).sum()

    assert compute_kl_divergence(2) < compute_kl_divergence(0) / 2
