"""Training without paired captions: rewards, critics, and the three methods that use them."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from model_utils import get_token_id
from synthetic_data import save_scenes, save_unpaired_text

import cutline
from cutline import CutlineError
from cutline.data.dataset import Example
from cutline.data.text_corpus import read_texts
from cutline.decoding.guidance import WordBonusProcessor
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.options import Options
from cutline.decoding.search import search_nbest
from cutline.methods.rl import actor_critic, poem
from cutline.methods.rl.show_adapt_tell import CriticPlanningProcessor
from cutline.pipelines.model_loading import load_image_text_scorer
from cutline.runtime.device import select_device_config
from cutline.storage.checkpoint import EvaluationRecord
from cutline.storage.model_directory import read_weights
from cutline.text import poetry
from cutline.text.vocabulary import EOS_TOKEN_ID
from cutline.training import adversarial
from cutline.training.config import Recipe
from cutline.training.dataloader import AuxiliaryInputs, Batch
from cutline.training.pseudo_labeling import run_sinkhorn
from cutline.training.validation import ReferenceFreeMetric, Validator, compute_effective_caption_count

CPU_FP32 = {"device": "cpu", "precision": "fp32"}


def to_target_domain(caption):
    return caption.replace("A ", "There is a ").replace("mat and", "rug with")


def to_poem(caption):
    return caption.replace("A ", "o ").replace(" and", "\nunder the moon\nsleeps").rstrip(".")


@pytest.fixture(scope="module")
def target_domain(tmp_path_factory):
    """Uncaptioned images, and unpaired sentences with words that are new to the shared models."""
    image_directory = tmp_path_factory.mktemp("target") / "images"
    save_scenes(image_directory, range(300, 420), to_target_domain)
    text_path = save_unpaired_text(image_directory)
    for sidecar in image_directory.glob("*.txt"):
        sidecar.unlink()
    return SimpleNamespace(images=image_directory, text=text_path)


def generate_texts(captioner, scenes, **options):
    return [caption.text for caption in captioner.caption_many([scene.image for scene in scenes], **options)]


def compute_accuracy(texts, scenes, transform_caption):
    matches = [text == transform_caption(scene.caption) for text, scene in zip(texts, scenes, strict=True)]
    return sum(matches) / len(matches)


def compute_relevance(texts, scenes):
    """Return the fraction of `texts` that name both the mat color and the animal of their scene."""
    relevant_count = 0
    for text, scene in zip(texts, scenes, strict=True):
        _, color, _, _, _, animal = scene.caption.rstrip(".").split()
        relevant_count += color in text and animal in text
    return relevant_count / len(scenes)


def encode_with_eos(model, text):
    return (*model.encode_caption(text), EOS_TOKEN_ID)


# Actor-critic


def test_embedding_reward_prefers_matching_pairs_without_references(
    train, load, extract_features, held_out_examples
):
    model = load(train.once("actor-critic")).model
    captions = [Hypothesis(0, encode_with_eos(model, scene.caption)) for scene in held_out_examples]
    batch = Batch(extract_features(model, held_out_examples), [], [], [])
    indices = list(range(len(captions)))
    matched_rewards = model.guidance_model.compute_reward(captions, indices, batch)
    mismatched_rewards = model.guidance_model.compute_reward(captions, indices[1:] + indices[:1], batch)
    assert matched_rewards.mean() > mismatched_rewards.mean() + 0.2


def test_value_network_predicts_reward_and_shares_no_parameters(
    train, load, extract_features, held_out_examples
):
    model = load(train.once("actor-critic")).model
    critic = model.guidance_model
    features = extract_features(model, held_out_examples)
    captions = [encode_with_eos(model, scene.caption) for scene in held_out_examples]
    hypotheses = [Hypothesis(0, token_ids) for token_ids in captions]
    rewards = critic.compute_reward(hypotheses, range(len(hypotheses)), Batch(features, [], [], []))
    values, _ = critic.compute_values(critic.normalize_pooled_features(features), captions)
    assert (values[:, -1] - rewards).abs().mean() < 0.3 * rewards.mean()
    assert not set(critic.value_network.parameters()) & set(model.get_decoder_parameters())


def test_tfidf_prefix_scores_equal_caption_scores(train, load, extract_features, held_out_examples):
    model = load(train.once("actor-critic")).model
    critic = model.guidance_model
    regressor = critic.tfidf_regressor
    scene, other_scene = held_out_examples[:2]
    token_ids = model.encode_caption(f"{scene.caption} {other_scene.caption}")
    predicted_tfidf = regressor.predict_tfidf(
        critic.normalize_pooled_features(extract_features(model, [scene]))
    )
    prefixes = [token_ids[: index + 1] for index in range(len(token_ids))]
    expected = regressor.encode_captions(prefixes) @ predicted_tfidf[0]
    actual = regressor.score_prefixes(predicted_tfidf, torch.tensor([token_ids]))[0, :, 0]
    assert torch.allclose(actual, expected, atol=1e-5)
    assert expected[len(model.encode_caption(scene.caption)) - 1] > 0.7


def test_lookahead_follows_value_network_and_is_disabled_at_zero(
    train, load, extract_features, held_out_examples, monkeypatch
):
    captioner = load(train.once("actor-critic"))
    model = captioner.model
    scene = next(scene for scene in held_out_examples if "dog" in scene.caption)
    unguided = captioner.caption(scene.image, lookahead=0, n=3)
    [hypotheses] = search_nbest(
        model, extract_features(model, [scene]), Options(beam=5, n=3, length_penalty=0.5)
    )
    assert hypotheses[0].logprob == pytest.approx(unguided.logprob, abs=1e-3)

    # Replace the value with 1 for a prefix that contains "cat", and 0 for any other.
    value_network = model.guidance_model.value_network
    cat_id = get_token_id(model, "cat")

    def encode_step(token_ids, state):
        return replace(state, h=state.h.maximum((token_ids == cat_id)[:, None].float()))

    monkeypatch.setattr(value_network.sentence_encoder, "encode_step", encode_step)
    monkeypatch.setattr(value_network, "compute_value", lambda image_embedding, h, tfidf_scores: h[..., 0])
    guided = captioner.caption(scene.image, lookahead=0.9, max_length=6)
    assert "cat" in guided.text.lower()
    assert "cat" not in unguided.text
    assert guided.logprob < unguided.logprob


def test_curriculum_samples_two_more_words_each_round(train, few_scenes, tmp_path, monkeypatch):
    start = train.once("actor-critic")
    compute_weighted_nll = actor_critic.compute_weighted_nll
    forced_lengths = []

    def record_forced_length(model, features, captions, image_indices, token_weights, prefix_lengths):
        forced_lengths.append(int((token_weights[0] == 1).cumprod(0).sum()))
        return compute_weighted_nll(model, features, captions, image_indices, token_weights, prefix_lengths)

    monkeypatch.setattr(actor_critic, "compute_weighted_nll", record_forced_length)
    settings = {"embedding_epochs": 0, "value_epochs": 0, "rounds": 3, "steps": 3}
    train(tmp_path, "actor-critic", few_scenes, start=start, **settings)
    assert forced_lengths == [4, 2, 0]  # Each caption has six words.


def test_actor_critic_trains_on_uncaptioned_images_with_user_reward(
    train, load, target_domain, held_out_examples, tmp_path
):
    def compute_cat_reward(captions, files):
        assert all(file.endswith(".png") for file in files)
        return [5 * ("cat" in caption) for caption in captions]

    def count_cat_captions(model_directory):
        texts = generate_texts(load(model_directory), held_out_examples, lookahead=0)
        return sum("cat" in text for text in texts)

    start = train.once("show-tell")
    settings = {
        "reward": compute_cat_reward,
        "steps": 120,
        "batch_size": 32,
        "reward_rate": 0.01,
        "rounds": 1,
    }
    cutline.train(target_domain.images, tmp_path, method="actor-critic", start=start, **settings, **CPU_FP32)
    assert count_cat_captions(tmp_path) > count_cat_captions(start) + 5


def test_actor_critic_accepts_siglip_reward(train, target_domain, tmp_path, monkeypatch):
    scorer = load_image_text_scorer(train.once("visual-concepts"), select_device_config(**CPU_FP32))
    monkeypatch.setattr(
        "cutline.jobs.train.load_image_text_scorer", lambda name, device_config: {"siglip": scorer}[name]
    )
    settings = {"start": train.once("show-tell"), "reward": "siglip", "steps": 2}
    cutline.train(target_domain.images, tmp_path, method="actor-critic", **settings, **CPU_FP32)
    model_card = (tmp_path / "README.md").read_text()
    assert float(model_card.partition("held-out reward ")[2].partition(",")[0]) > 0.3


# Show, Adapt and Tell


@pytest.fixture(scope="module")
def train_adapted_model(train, target_domain, tmp_path_factory):
    def train_model(data=target_domain.images, **overrides):
        settings = {
            "start": train.once("show-tell"),
            "matcher": train.once("visual-concepts"),
            "text": target_domain.text,
            "batch_size": 16,
            "learning_rate": 0.01,
            "rollouts": 2,
            **overrides,
        }
        output_directory = tmp_path_factory.mktemp("adapted")
        return cutline.train(data, output_directory, method="show-adapt-tell", **settings, **CPU_FP32)

    return train_model


def test_pseudo_labels_teach_target_vocabulary_and_image_content(
    train_adapted_model, load, held_out_examples
):
    captioner = load(train_adapted_model(steps=120, critic_epochs=0, reward_epochs=0))
    texts = generate_texts(captioner, held_out_examples)
    assert compute_accuracy(texts, held_out_examples, to_target_domain) > 0.8
    assert compute_accuracy(texts, held_out_examples[1:] + held_out_examples[:1], to_target_domain) < 0.4


def test_pair_critic_improves_relevance_and_domain_critic_improves_domain_match(
    train_adapted_model, load, scenes, held_out_examples
):
    def evaluate_reward(reward):
        schedule = {"min_steps": 0, "word_epochs": 6, "critic_epochs": 10, "reward_epochs": 20}
        learning_rates = {"reward_rate": 0.005, "critic_rate": 0.01}
        directory = train_adapted_model(
            seeding=False, source=scenes, reward=reward, **schedule, **learning_rates
        )
        texts = generate_texts(load(directory), held_out_examples)
        domain_match = sum("rug with" in text for text in texts) / len(texts)
        return domain_match, compute_relevance(texts, held_out_examples)

    domain_match, relevance = evaluate_reward("domain*pair")
    assert domain_match > 0.8
    assert relevance > 0.5
    _, domain_only_relevance = evaluate_reward("domain")
    assert domain_only_relevance < relevance - 0.2
    pair_only_domain_match, _ = evaluate_reward("pair")
    assert pair_only_domain_match < domain_match - 0.2


def test_show_adapt_tell_ignores_target_captions(train_adapted_model, target_domain, tmp_path):
    captioned_images = shutil.copytree(target_domain.images, tmp_path / "images")
    for image_path in captioned_images.glob("*.png"):
        image_path.with_suffix(".txt").write_text("An unused caption.")
    actual = read_weights(train_adapted_model(captioned_images, steps=3))
    expected = read_weights(train_adapted_model(steps=3))
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def test_critic_planning_reorders_only_close_tokens(train, load, extract_features, held_out_examples):
    model = load(train.once("show-tell")).model
    features = extract_features(model, held_out_examples[:1])
    red_id = get_token_id(model, "red")
    blue_id = get_token_id(model, "blue")
    prefix = Hypothesis(0, (get_token_id(model, "a"),))

    def compute_blue_reward(captions, image_indices, batch):
        return torch.tensor([float("blue" in caption.text) for caption in captions])

    def select_token(red_probability, blue_probability):
        logprobs = torch.full((1, len(model.tokenizer)), -20.0)
        logprobs[0, [red_id, blue_id]] = torch.tensor([red_probability, blue_probability]).log()
        processor = CriticPlanningProcessor(model, features, [compute_blue_reward], 0.15)
        return (logprobs + processor([prefix], logprobs)).argmax()

    assert select_token(0.55, 0.45) == blue_id
    assert select_token(0.45, 0.55) == blue_id
    assert select_token(0.6, 0.4) == red_id


def test_sinkhorn_prevents_generic_text_from_matching_every_image():
    scores = 0.3 * torch.eye(4) + torch.tensor([1.0, 0, 0, 0])
    text_marginals = torch.full((4,), 0.25)
    assert run_sinkhorn(scores, text_marginals, 0).argmax(dim=1).tolist() == [0, 0, 0, 0]
    assert run_sinkhorn(scores, text_marginals, 1).argmax(dim=1).tolist() == [0, 1, 2, 3]


def test_validator_prefers_model_without_mode_collapse():
    assert compute_effective_caption_count(["a"] * 9) == 1
    assert compute_effective_caption_count(list("abcd") * 3) == pytest.approx(4)
    examples = [SimpleNamespace(digest=index, captions=[]) for index in range(40)]
    validator = Validator(None, examples, None, Recipe(), None, ReferenceFreeMetric("score", None))
    diverse = EvaluationRecord(0, 1, 0, {"score": 1, "variety": 9})
    collapsed = EvaluationRecord(0, 1, 0, {"score": 5, "variety": 2})
    assert validator.select_best_record([diverse, collapsed]) is diverse
    assert validator.select_best_record([collapsed]) is collapsed


# Poems


@pytest.fixture(scope="module")
def train_poem_model(train, scenes, tmp_path_factory):
    """The poems are unpaired, and the scenes' captions are the prose class."""

    def train_model(data=scenes, **settings):
        inputs = {"matcher": train.once("visual-concepts"), "text": save_unpaired_text(data, to_poem)}
        return train(tmp_path_factory.mktemp("poem"), "poem", data, **inputs, **settings)

    return train_model


def test_poem_has_line_breaks_and_style_critic_separates_classes(
    train_poem_model, load, held_out_examples, monkeypatch, command, tmp_path
):
    create_discriminator_reward = adversarial.create_discriminator_reward
    critics = []

    def record_critic(critic):
        critics.append(critic)
        return create_discriminator_reward(critic)

    monkeypatch.setattr(adversarial, "create_discriminator_reward", record_critic)
    model_directory = train_poem_model(steps=150)
    captioner = load(model_directory)
    assert compute_accuracy(generate_texts(captioner, held_out_examples), held_out_examples, to_poem) > 0.8

    scene = held_out_examples[0]
    lines = to_poem(scene.caption).split("\n")
    texts = ["\n".join(lines), "\n".join(reversed(lines)), poetry.wrap_to_line_lengths(scene.caption, lines)]
    logits = critics[0].eval()([encode_with_eos(captioner.model, text) for text in texts])
    poem_score, disordered_score, prose_score = logits.softmax(dim=1)[:, 0]
    assert poem_score > 2 * max(disordered_score, prose_score)

    image_path = tmp_path / "photo.png"
    scene.image.save(image_path)
    stdout = command("caption", image_path, "--model", model_directory, "--write", "txt").stdout
    assert stdout.endswith(image_path.with_suffix(".txt").read_text())
    assert " / under the moon / " in stdout


@pytest.mark.parametrize(("reward", "uses_style_critic"), [("pair", False), ("pair=0.8,style=0.2", True)])
def test_poem_style_critic_has_effect_only_if_in_reward(
    reward, uses_style_critic, train_poem_model, few_scenes, monkeypatch
):
    def compute_fake_reward(captions, image_indices, batch):
        return torch.arange(len(captions))

    settings = {"data": few_scenes, "steps": 4, "reward": reward, "hold_out": 0}
    weights = read_weights(train_poem_model(**settings))
    monkeypatch.setattr(adversarial, "create_discriminator_reward", lambda critic: compute_fake_reward)
    other_weights = read_weights(train_poem_model(**settings))
    assert any(not torch.equal(weights[name], other_weights[name]) for name in weights) == uses_style_critic


def test_word_bonus_applies_once_per_word_up_to_max_bonus():
    processor = WordBonusProcessor(torch.tensor([[0.0, 2, 3], [4, 0, 0]]), max_bonus=3.5)
    logprobs = torch.zeros(2, 3)
    assert processor([Hypothesis(0), Hypothesis(1)], logprobs).tolist() == [[0, 2, 3], [3.5, 0, 0]]
    hypotheses = [Hypothesis(0, (1,), bonus=2), Hypothesis(0, (0,))]
    assert processor(hypotheses, logprobs).tolist() == [[0, 0, 1.5], [0, 2, 3]]


def test_poem_pairing_keeps_real_pairs_and_pseudo_labels_other_images():
    embedding_store = SimpleNamespace(
        compute_score_matrix=lambda digests, stanzas: torch.ones(len(digests), len(stanzas))
    )
    training_data = SimpleNamespace(
        examples=[
            Example("", None, b"1", ["paired\npoem"], "train"),
            Example("", None, b"2", ["Prose."], "train"),
        ],
        auxiliary_inputs=AuxiliaryInputs(lambda name: embedding_store, unpaired_texts=["unpaired\nverse"]),
        recipe=poem.METHOD.recipe,
    )
    examples = poem.pair_images_with_poems(training_data)
    assert [example.captions for example in examples] == [["paired\npoem"], 5 * ["unpaired / verse"]]
    assert poetry.split_stanzas("\n".join("abcdefghi"), 4) == ["a / b / c / d", "e / f / g / h / i"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("poems.txt", "\ufeffone\r\ntwo\r\n \r\n\r\nthree\r\n"),
        ("poems.jsonl", '{"Text": "one\\ntwo", "author": "x"}\n\n{"Text": "three"}'),
        ("poems.JSON", json.dumps(["one\ntwo", "three"])),
        ("poems.tsv", 'My poems\n\nauthor\ttext\t\nx\t"one\ntwo"\t\n\t\t\ny\tthree\t\n'),
        ("poems.csv", 'Poem\r\n"one\r\ntwo"\r\n\r\nthree\r\n'),
    ],
)
def test_read_texts_parses_poems_in_each_format(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    entries = read_texts(tmp_path / name, is_poetry=True).images
    assert [entry.captions for entry in entries] == [["one\ntwo"], ["three"]]


# All three methods


def test_train_command_rejects_missing_inputs_before_computing_features(
    train, target_domain, scenes, command, tmp_path, monkeypatch
):
    start = ["--from", train.once("show-tell")]
    retrieval_start = ["--from", train.once("retrieval")]
    text = ["--text", target_domain.text]
    adapt_arguments = [target_domain.images, "--method", "show-adapt-tell"]
    poem_arguments = [target_domain.images, "--method", "poem"]
    actor_critic_arguments = [target_domain.images, "--method", "actor-critic", *start]
    rewards_path = tmp_path / "rewards.py"
    rewards_path.write_text("def short(captions, files): return [-len(caption) for caption in captions]")
    monkeypatch.setattr("cutline.jobs.train.cache_features", None)
    for arguments, expected_message in [
        ([*adapt_arguments, *text], "Name one with --from"),
        ([*adapt_arguments, *start], "--text with the new sentences"),
        ([*adapt_arguments, *start, *text, "--seeding", "false"], "needs --source"),
        ([*adapt_arguments, *start, "--text", "absent.txt"], "absent.txt: No such file"),
        ([*adapt_arguments, *retrieval_start, *text], "needs an autoregressive word-level model"),
        ([*adapt_arguments, *start, *text, "--reward", "cider"], "cannot be 'cider'"),
        (poem_arguments, "poem needs --text"),
        ([*poem_arguments, *text, "--matcher", tmp_path], "incomplete model directory"),
        (actor_critic_arguments, "--reward 'siglip'"),
        ([*actor_critic_arguments, "--reward", f"{rewards_path}:long"], "no function 'long'"),
        ([scenes, *text], "takes no --text"),
    ]:
        result = command("train", "--out", tmp_path / "model", *arguments)
        assert result.exit_code == 2, arguments
        assert expected_message in result.stderr
        assert not (tmp_path / "model").exists(), arguments


def test_non_numeric_reward_error_names_function(train, few_scenes, tmp_path):
    def get_captions(captions, files):
        return captions

    with pytest.raises(CutlineError, match="get_captions must give a finite number for each caption"):
        train(tmp_path, "scst", few_scenes, reward={"cider": 1, get_captions: 0.5})


def test_lookahead_requires_critic(train, load):
    with pytest.raises(CutlineError, match="for a model with a critic"):
        load(train.once("show-tell")).resolve_options(lookahead=0.5)
