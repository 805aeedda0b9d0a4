"""Attention and concept methods: tests that fail if a paper's mechanism is missing or disconnected."""

from dataclasses import replace

import pytest
import torch
import transformers
from model_utils import (
    compute_next_logits,
    filter_by_animal,
    get_concept_index,
    get_token_id,
    predict_next_word,
    run_scene_teacher_forcing,
)
from synthetic_data import save_scenes, save_tiny_encoder

from cutline import CutlineError
from cutline.decoding.hypothesis import Hypothesis
from cutline.encoders.features import ImageFeatures
from cutline.layers.cca import CCA
from cutline.methods.attention.sca_cnn import ChannelSpatialAttention, ScaCnnConfig
from cutline.methods.concepts.concept_base import group_content_words
from cutline.methods.concepts.semantic_attention import compute_attention_regularization
from cutline.methods.recurrent.show_tell import ShowTell, ShowTellConfig
from cutline.metrics.meteor.stemmer import stem_word
from cutline.models.teacher_forcing import TeacherForcingOutput
from cutline.storage.model_directory import read_weights
from cutline.text.vocabulary import Vocabulary

ANIMAL_PREFIX = "A red mat and a"


@pytest.fixture
def dog_scene(held_out_examples):
    return next(scene for scene in held_out_examples if scene.caption == "A red mat and a dog.")


def get_token_ids(model, *words):
    return torch.tensor([get_token_id(model, word) for word in words])


def init_default_state(model, features):
    return model.init_state(features, model.get_default_options())


def compute_scene_logits(model, features, scenes):
    return run_scene_teacher_forcing(model, features, scenes).logits


def test_semantic_attention_ignores_attribute_order(train, load, extract_features, dog_scene):
    model = load(train.once("semantic-attention")).model
    state = init_default_state(model, extract_features(model, [dog_scene]))
    attribute_ids = get_token_ids(model, "dog", "red", "mat")[None]

    def compute_logits(token_ids):
        input_memory, output_memory = model.build_attribute_memories(token_ids)
        new_state = replace(state, input_memory=input_memory, output_memory=output_memory)
        return compute_next_logits(model, new_state, ANIMAL_PREFIX)

    torch.testing.assert_close(compute_logits(attribute_ids), compute_logits(attribute_ids.flip(1)))


@pytest.mark.parametrize(("memory_index", "memory_name"), [(0, "input_memory"), (1, "output_memory")])
def test_semantic_attention_uses_attributes_through_either_attention(
    train, load, extract_features, dog_scene, memory_index, memory_name
):
    model = load(train.once("semantic-attention")).model
    state = init_default_state(model, extract_features(model, [dog_scene]))
    cat_memories = model.build_attribute_memories(get_token_ids(model, "cat", "red", "mat")[None])
    cat_state = replace(state, **{memory_name: cat_memories[memory_index]})
    before = compute_next_logits(model, state, ANIMAL_PREFIX)
    after = compute_next_logits(model, cat_state, ANIMAL_PREFIX)
    cat_id, dog_id = get_token_ids(model, "cat", "dog")
    assert after[cat_id] - after[dog_id] > before[cat_id] - before[dog_id] + 0.1


def test_attention_regularization_favors_sparse_attention_over_all_attributes():
    outputs = TeacherForcingOutput(None, None, torch.zeros(4, dtype=torch.long), None, 1, {})
    rotating_penalty = compute_attention_regularization(outputs, torch.eye(4))
    uniform_penalty = compute_attention_regularization(outputs, torch.full((4, 4), 0.25))
    fixed_penalty = compute_attention_regularization(outputs, torch.eye(4)[[0, 0, 0, 0]])
    assert rotating_penalty == pytest.approx(2 + 4, abs=0.05)
    assert rotating_penalty < min(uniform_penalty, fixed_penalty) - 1


def test_attention_regularization_affects_training(train, few_scenes, tmp_path):
    def train_key_weight(weight):
        directory = train(
            tmp_path / str(weight), "semantic-attention", few_scenes, regulariser=weight, steps=2
        )
        return read_weights(directory)["input_key.weight"]

    assert not torch.equal(train_key_weight(0), train_key_weight(1))


def test_sca_cnn_weights_depend_on_state_and_attention_order():
    torch.manual_seed(0)
    attention = ChannelSpatialAttention(6, ScaCnnConfig(hidden_size=4))
    feature_maps = torch.rand(2, 5, 6) * 3
    region_mask = torch.ones(2, 5, dtype=torch.bool)
    h, other_h = torch.randn(2, 2, 4)
    channel_first = attention(feature_maps, region_mask, h)
    other_weights = attention(feature_maps, region_mask, other_h)
    assert not torch.allclose(channel_first.channel_weights, other_weights.channel_weights, atol=1e-4)
    torch.testing.assert_close(channel_first.channel_weights.mean(1), torch.ones(2))
    torch.testing.assert_close(
        channel_first.pool_features(feature_maps),
        channel_first.modulate_features(feature_maps, region_mask).mean(1),
    )
    attention.channels_first = False
    spatial_first = attention(feature_maps, region_mask, h)
    assert not torch.allclose(channel_first.channel_weights, spatial_first.channel_weights, atol=1e-5)
    assert not torch.allclose(channel_first.spatial_weights, spatial_first.spatial_weights, atol=1e-5)


def test_sca_cnn_with_two_layers_applies_last_encoder_convolution(
    train, load, extract_features, dog_scene, few_scenes, tmp_path
):
    resnet = save_tiny_encoder(tmp_path / "resnet", "resnet")
    settings = {"data": few_scenes, "encoder": resnet, "layers": "2", "first": "places", "steps": 2}
    model = load(train(tmp_path / "model", "sca-cnn", **settings)).model
    feature_maps = ImageFeatures.from_packed(extract_features(model, [dog_scene])).regions
    layer = model.lower_layer

    pixels = torch.tensor(model.encoder.preprocess_image(dog_scene.image))[None] / 255
    pixels = ((pixels - torch.tensor([0.5, 0.45, 0.5])) / torch.tensor([0.5, 0.5, 0.4])).permute(0, 3, 1, 2)
    expected = transformers.AutoModel.from_pretrained(resnet)(pixels).last_hidden_state.flatten(2).mT
    actual = layer.apply_last_convolution(*feature_maps.tensor_split([layer.channel_count], 2))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    region_mask = torch.ones(1, 49, dtype=torch.bool)
    h, other_h = 3 * torch.randn(2, 1, 32)
    assert not torch.equal(layer(feature_maps, region_mask, h), layer(feature_maps, region_mask, other_h))
    with pytest.raises(CutlineError, match="needs a ResNet"):
        train(tmp_path / "other", "sca-cnn", few_scenes, layers=2)


def test_sentinel_weight_is_higher_on_function_words(train, load, extract_features, held_out_examples):
    model = load(train.once("adaptive-attention")).model
    outputs = run_scene_teacher_forcing(model, extract_features(model, held_out_examples), held_out_examples)

    def compute_visual_weight(*words):
        token_mask = torch.isin(outputs.targets, get_token_ids(model, *words))
        return (1 - outputs.extras["sentinel"][token_mask]).mean()

    assert compute_visual_weight("dog", "cat", "man", "red", "blue") > compute_visual_weight("a", "and")
    total = outputs.extras["sentinel"] + outputs.extras["attention"].sum(1)
    torch.testing.assert_close(total, torch.ones_like(total))


def test_sentinel_weight_of_one_makes_grid_irrelevant(
    train, load, extract_features, held_out_examples, monkeypatch
):
    model = load(train.once("adaptive-attention")).model
    features = extract_features(model, held_out_examples)
    swapped_features = torch.cat([features[:, :1], features[:, 1:].roll(1, dims=0)], dim=1)
    assert not torch.allclose(
        compute_scene_logits(model, features, held_out_examples),
        compute_scene_logits(model, swapped_features, held_out_examples),
    )
    monkeypatch.setattr(model.attention, "score_extra_key", lambda key, query: torch.full((len(key), 1), 1e4))
    torch.testing.assert_close(
        compute_scene_logits(model, features, held_out_examples),
        compute_scene_logits(model, swapped_features, held_out_examples),
    )


def test_scn_input_weight_is_sum_of_one_matrix_per_tag(train, load):
    model = load(train.once("scn")).model
    tags = torch.rand(1, len(model.detector.concept_token_ids))
    word_embedding = torch.randn(1, 32)
    state = model.init_state_from_tags(tags, torch.zeros(1, 128))
    preactivations = model.compute_preactivations(word_embedding, state).view(4, 32)
    # The bias is the column of a constant tag.
    w_b = torch.cat([model.tag_projection.weight, model.tag_projection.bias[:, None]], dim=1).view(4, 32, -1)
    for gate in range(4):
        w_a = model.gate_projections[gate].weight[:, :16]
        w_c = model.word_projection.weight.view(4, 16, 32)[gate]
        matrices = [w_a @ column.diag() @ w_c for column in w_b[gate, :16].T]
        expected = sum(
            s * matrix @ word_embedding[0] for s, matrix in zip([*tags[0], 1], matrices, strict=True)
        )
        torch.testing.assert_close(
            preactivations[gate], expected + model.gate_projections[gate].bias, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("cell", ["lstm", "rnn"])
def test_scn_tag_swap_changes_predicted_word(train, load, extract_features, dog_scene, tmp_path, cell):
    model = load(train.once("scn") if cell == "lstm" else train(tmp_path, "scn", cell="rnn")).model
    image_features = model.normalize_and_drop_features(extract_features(model, [dog_scene]))
    tags = model.predict_concept_probabilities(image_features)
    # Zero is the mean of the normalized features, and so identifies no animal.
    image_embedding = model.image_projection(0 * image_features.pooled)
    before = compute_next_logits(model, model.init_state_from_tags(tags, image_embedding), ANIMAL_PREFIX)
    tag_indices = [get_concept_index(model, "dog"), get_concept_index(model, "cat")]
    tags[:, tag_indices] = tags[:, tag_indices[::-1]]
    after = compute_next_logits(model, model.init_state_from_tags(tags, image_embedding), ANIMAL_PREFIX)
    assert before.argmax() == get_token_id(model, "dog")
    assert after.argmax() == get_token_id(model, "cat")


def test_glstm_with_zero_guide_equals_show_tell(train, load, extract_features, held_out_examples):
    model = load(train.once("glstm")).model
    show_tell = ShowTell(ShowTellConfig(hidden_size=32), model.vocabulary, model.encoder).eval()
    show_tell.load_state_dict({name: model.state_dict()[name] for name in show_tell.state_dict()})
    features = extract_features(model, held_out_examples)
    expected = compute_scene_logits(show_tell, features, held_out_examples)
    assert not torch.allclose(compute_scene_logits(model, features, held_out_examples), expected, atol=0.1)
    model.guide_projection.weight.zero_()
    torch.testing.assert_close(compute_scene_logits(model, features, held_out_examples), expected)


def test_glstm_guide_affects_late_step(train, load, extract_features, held_out_examples):
    model = load(train.once("glstm")).model
    state = init_default_state(model, extract_features(model, held_out_examples))
    token_ids = torch.zeros(len(held_out_examples), 1, dtype=torch.long)
    for _ in range(5):
        state = model.decode_step(token_ids, state).state
    other_state = replace(state, guide=state.guide.roll(1, dims=0))
    assert not torch.allclose(
        model.decode_step(token_ids, state).hidden,
        model.decode_step(token_ids, other_state).hidden,
        atol=0.01,
    )


@pytest.mark.parametrize("normalization", ["polynomial", "min-hinge", "max-hinge", "gaussian"])
def test_glstm_length_normalization_favors_longer_caption(train, load, normalization):
    model = load(train.once("glstm")).model
    model.config = model.config.apply_overrides({"normalisation": normalization})
    model.length_statistics[:] = torch.tensor([6, 2] if normalization == "max-hinge" else [10, 2])
    options = model.get_default_options()
    short_score = model.compute_normalized_score(Hypothesis(0, (2,) * 4, logprob=-5), options)
    long_score = model.compute_normalized_score(Hypothesis(0, (2,) * 10, logprob=-6), options)
    assert long_score > short_score


def test_glstm_retrieved_guide_contains_image_words(
    train, load, extract_features, held_out_examples, tmp_path
):
    model = load(train(tmp_path, "glstm", guide="ret", steps=1)).model
    index = model.cca_index
    cat_id, dog_id, and_id = get_token_ids(model, "cat", "dog", "and")
    cat_features = model.normalize_and_drop_features(
        extract_features(model, filter_by_animal(held_out_examples, "cat"))
    )
    bags = index.retrieve_bag_of_words(index.cca.project_images(cat_features.pooled))
    assert bags[:, cat_id].mean() > 3 * bags[:, dog_id].mean()
    assert model.guide_projection.weight.any()

    # Make the first training image's caption distinctive and nearest to it. Training mode must exclude it.
    index.caption_token_ids[0] = and_id
    index.caption_embeddings[0] = 9 * index.image_embeddings[0]
    training_bags = index.train().retrieve_bag_of_words(index.image_embeddings[:1])
    inference_bags = index.eval().retrieve_bag_of_words(index.image_embeddings[:1])
    assert training_bags[0, and_id] < inference_bags[0, and_id]


def test_glstm_supports_image_guide_and_normalizes_length_in_search(
    train, load, extract_features, held_out_examples, tmp_path
):
    model = load(train(tmp_path, "glstm", guide="img", normalisation="gaussian", steps=20)).model
    features = extract_features(model, held_out_examples[:2])
    assert init_default_state(model, features).guide.diff(dim=0).any()

    def measure_caption_length(mean_length):
        model.length_statistics[:] = torch.tensor([mean_length, 1])
        [hypotheses] = model.generate(features[:1], model.get_default_options().apply_overrides(beam=20))
        return len(hypotheses[0].token_ids)

    assert measure_caption_length(8) > measure_caption_length(2)


def test_detector_adds_new_concepts_on_warm_start(train, load, tmp_path):
    data = save_scenes(tmp_path / "data", range(40), lambda caption: caption.replace("dog", "hound"))
    start = train.once("attributes")
    directory = train(tmp_path / "model", "attributes", data, start=start, steps=2, patience=0, hold_out=0)
    old_model = load(start).model
    new_model = load(directory).model
    assert new_model.get_concept_name(get_concept_index(new_model, "hound")) == "hound"
    assert get_concept_index(new_model, "cat") == get_concept_index(old_model, "cat")


def test_cca_recovers_shared_components():
    torch.manual_seed(0)
    shared = torch.randn(2000, 2)

    def create_view():
        return torch.cat([shared, 1.5 * torch.randn(2000, 4)], 1) @ torch.linalg.qr(torch.randn(6, 6)).Q + 5

    images = create_view()
    texts = create_view()
    cca = CCA(3)
    cca.fit(zip(images.split(300), texts.split(300), strict=True))
    assert (cca.project_images(images) * cca.project_texts(texts)).sum(1).mean() > 0.9
    assert (cca.project_images(images) * cca.project_texts(texts).roll(1, 0)).sum(1).mean().abs() < 0.1


def test_attribute_lstm_depends_only_on_attributes(
    train, load, extract_features, held_out_examples, monkeypatch
):
    model = load(train.once("attributes")).model
    probabilities = torch.zeros(1, len(model.detector.concept_token_ids))
    probabilities[0, [get_concept_index(model, word) for word in ("red", "mat", "cat")]] = 1
    monkeypatch.setattr(model, "predict_concept_probabilities", lambda image_features: probabilities)
    for scene in filter_by_animal(held_out_examples, "dog")[:3]:
        state = init_default_state(model, extract_features(model, [scene]))
        assert predict_next_word(model, state, ANIMAL_PREFIX) == "cat"


def test_attribute_lstm_scores_higher_with_true_attributes(
    train, load, extract_features, held_out_examples, monkeypatch
):
    model = load(train.once("attributes")).model
    features = extract_features(model, held_out_examples)
    noisy_features = features + features.std() * torch.randn(features.shape, generator=torch.manual_seed(0))

    def compute_mean_logprob():
        return run_scene_teacher_forcing(model, noisy_features, held_out_examples).compute_logprobs().mean()

    baseline_logprob = compute_mean_logprob()
    labels = model.detector.build_labels(
        [model.encode_caption(scene.caption) for scene in held_out_examples], range(len(held_out_examples))
    )
    monkeypatch.setattr(model, "predict_concept_probabilities", lambda image_features: labels)
    assert compute_mean_logprob() > baseline_logprob + 0.02


def test_group_content_words_merges_inflections_and_skips_stop_words():
    vocabulary = Vocabulary.from_captions(["The dog runs.", "Two dogs are running, on a lawn."], 1)
    groups = {vocabulary.decode(sorted(group)) for group in group_content_words(vocabulary, stem_word)}
    assert groups == {"dog dogs", "running runs", "Two", "lawn"}


def test_detector_is_frozen_during_decoder_training(train, few_scenes, tmp_path):
    low_rate_weights = read_weights(train(tmp_path / "low", "scn", few_scenes, steps=3, learning_rate=0.01))
    high_rate_weights = read_weights(train(tmp_path / "high", "scn", few_scenes, steps=3, learning_rate=0.1))
    detector_key = "detector.classifier.weight"
    assert torch.equal(low_rate_weights[detector_key], high_rate_weights[detector_key])
    assert not torch.equal(low_rate_weights["lm_head.weight"], high_rate_weights["lm_head.weight"])


def test_detector_rejects_captions_without_content_words(train, tmp_path):
    with pytest.raises(CutlineError, match="no content word for the word detector to learn"):
        train(tmp_path / "model", "scn", save_scenes(tmp_path / "data", range(4), lambda _: "It is."))
