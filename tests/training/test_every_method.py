"""Tests that every registered method must pass."""

import json
import re
import shutil
from itertools import chain, pairwise

import pytest
import torch
from model_utils import filter_by_animal, run_scene_teacher_forcing
from synthetic_data import save_scenes

from cutline import CutlineError
from cutline.methods import METHOD_CATALOG
from cutline.models.teacher_forcing import run_teacher_forcing
from cutline.storage.model_directory import read_weights
from cutline.training.optimizer import MuonAdamW

PIPELINE_METHODS = {"retrieval", "phrase", "template"}
NON_AUTOREGRESSIVE_METHODS = PIPELINE_METHODS | {"cdb-lstm", "dense", "paragraph"}
GRADIENT_FREE_METHODS = {"retrieval", "ngram"}


def parametrize_methods(exclude=()):
    return pytest.mark.parametrize("method", [name for name in METHOD_CATALOG if name not in exclude])


def extract_objects(caption):
    return set(re.findall(r"(?:red|blue) \w+|dog|cat|man", caption))


def encode_references(model, scenes):
    return [[*model.encode_caption(scene.caption), model.tokenizer.eos_token_id] for scene in scenes]


@parametrize_methods(exclude={"ngram", "voice", "dense"})  # voice and dense have separate tests.
def test_method_learns_generated_scenes(method, train, load, held_out_examples):
    captions = load(train.once(method)).caption_many([scene.image for scene in held_out_examples])
    # These methods generate other sentence structures, so compare only the objects.
    normalize = extract_objects if method in ("phrase", "template", "poem") else str
    correct_count = sum(
        normalize(caption.text) == normalize(scene.caption)
        for caption, scene in zip(captions, held_out_examples, strict=True)
    )
    assert correct_count >= 0.85 * len(held_out_examples)


@parametrize_methods(exclude=NON_AUTOREGRESSIVE_METHODS | {"ngram", "voice"})
def test_likelihood_is_lower_on_shuffled_images(method, train, load, extract_features, held_out_examples):
    model = load(train.once(method)).model
    features = extract_features(model, held_out_examples)
    outputs = run_scene_teacher_forcing(model, features, held_out_examples)
    shuffled_outputs = run_scene_teacher_forcing(model, features.roll(1, dims=0), held_out_examples)
    assert shuffled_outputs.compute_logprobs().mean() < outputs.compute_logprobs().mean() - 0.2


@parametrize_methods(exclude=NON_AUTOREGRESSIVE_METHODS)
def test_teacher_forcing_matches_stepwise_decoding(method, train, load, extract_features, held_out_examples):
    """The batch mixes lengths and repeats images. The reference decodes one caption and token at a time."""
    model = load(train.once(method)).model
    features = extract_features(model, held_out_examples[:4])
    references = encode_references(model, held_out_examples[:19])
    captions = [2 * token_ids[: 1 + index % 7] for index, token_ids in enumerate(references)]
    image_indices = [index * index % 4 if index % 3 else 3 for index in range(19)]
    outputs = run_teacher_forcing(model, features, captions, image_indices)

    expected = []
    for token_ids, image_index in zip(captions, image_indices, strict=True):
        state = model.init_state(features[image_index, None], model.get_default_options())
        logprob = 0
        for input_id, target_id in pairwise([model.decoder_start_token_id, *token_ids]):
            output = model.decode_step(torch.tensor([[input_id]]), state)
            state = output.state
            logprob += model.compute_logits(output.hidden[:, -1]).log_softmax(-1)[0, target_id].item()
        expected.append(logprob)
    actual = outputs.sum_by_caption(outputs.compute_logprobs()).tolist()
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-4)


@parametrize_methods(exclude=NON_AUTOREGRESSIVE_METHODS)
def test_beam_search_logprob_matches_teacher_forcing(
    method, train, load, extract_features, held_out_examples
):
    model = load(train.once(method)).model
    features = extract_features(model, held_out_examples[:3])
    options = model.get_default_options().apply_overrides(n=3, max_length=8, no_repeat=0)
    nbest_lists = model.generate(features, options)
    hypotheses = list(chain.from_iterable(nbest_lists))
    captions = [hypothesis.token_ids for hypothesis in hypotheses]
    image_indices = [index for index, nbest in enumerate(nbest_lists) for _ in nbest]
    outputs = run_teacher_forcing(model, features, captions, image_indices)
    expected = outputs.sum_by_caption(outputs.compute_logprobs()).tolist()
    assert [hypothesis.logprob for hypothesis in hypotheses] == pytest.approx(expected, abs=1e-3)


@parametrize_methods()
def test_captions_are_independent_of_batch_size(method, train, load, held_out_examples):
    captioner = load(train.once(method))
    images = [scene.image for scene in held_out_examples[:16]]

    def generate_texts(batch_size):
        captions = captioner.caption_many(images, batch_size=batch_size, n=2)
        return [list(map(str, [caption, *caption.alternatives])) for caption in captions]

    assert generate_texts(batch_size=1) == generate_texts(batch_size=16)


@parametrize_methods()
def test_model_directory_is_self_contained(method, train, load, held_out_examples, tmp_path, monkeypatch):
    image_path = tmp_path / "raw.jpg"
    held_out_examples[0].image.save(image_path, quality=95)
    expected = load(train.once(method)).caption(image_path)
    directory = shutil.copytree(train.once(method), tmp_path / "copy")
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "empty"))
    captioner = load(directory)
    assert captioner.caption(image_path) == expected
    assert captioner.model.encoder.directory.is_relative_to(directory)
    config = json.loads((directory / "config.json").read_text())
    assert (config["format"], config["method"], config["recipe"]["seed"]) == (2, method, 0)
    assert {path.suffix for path in directory.glob("*.*")} == {".json", ".safetensors", ".md", ".png"}


@parametrize_methods(exclude=GRADIENT_FREE_METHODS)
def test_resume_in_each_stage_reproduces_weights(method, train, few_scenes, tmp_path, monkeypatch):
    settings = {"data": few_scenes, "steps": 4, "validation_images": 2}
    if method == "scst":
        settings["baseline"] = "running"
    expected = read_weights(train(tmp_path / "uninterrupted", method, **settings))

    original_step = MuonAdamW.backward_and_step
    call_count = 0

    def interrupt_step(*args):
        """Interrupt the third of each stage's four steps. With the retry, a stage makes five calls."""
        nonlocal call_count
        call_count += 1
        if call_count % 5 == 3:
            raise KeyboardInterrupt
        return original_step(*args)

    monkeypatch.setattr(MuonAdamW, "backward_and_step", interrupt_step)
    interrupt_count = 0
    while not (tmp_path / "resumed/README.md").exists():
        try:
            train(tmp_path / "resumed", method, **settings)
        except KeyboardInterrupt:
            interrupt_count += 1
    actual = read_weights(tmp_path / "resumed")
    assert call_count == 5 * interrupt_count > 0
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.fixture(scope="module")
def new_word_scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("new-words")
    return save_scenes(directory, range(12), lambda caption: caption.replace("mat", "woollen rug"))


@parametrize_methods(exclude={"scst", "adapter", "voice", "dense", "cdb-lstm", "actor-critic"})
def test_warm_start_extends_vocabulary_or_raises(
    method, train, load, new_word_scenes, held_out_examples, tmp_path
):
    settings = {"data": new_word_scenes, "start": train.once(method), "steps": 2}
    if method in PIPELINE_METHODS | GRADIENT_FREE_METHODS | {"visual-concepts"}:
        with pytest.raises(CutlineError, match="does not support further training"):
            train(tmp_path / "model", method, **settings)
    else:
        captioner = load(train(tmp_path / "model", method, **settings))
        caption = captioner.caption(held_out_examples[0].image, opening="A woollen")
        assert caption.text.lower().startswith("a woollen")


@parametrize_methods()
def test_ban_excludes_word(method, train, load, held_out_examples):
    scene = filter_by_animal(held_out_examples, "dog")[0]
    [caption] = load(train.once(method)).caption_many([scene.image], ban="dog")
    assert "dog" not in caption.text
    assert caption.text or (method in ("retrieval", "template") and "options allow" in caption.error)
