"""The style methods and their text corpora."""

import math
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import pytest
import torch
from model_utils import get_token_id
from synthetic_data import STYLE_ADAPTER_SUFFIXES, STYLE_SUFFIXES, save_scenes, save_style_corpus

from cutline import CutlineError
from cutline.data.dataset import Dataset, read_dataset
from cutline.data.text_corpus import create_style_corpus, read_texts
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.decoding.options import Options
from cutline.methods.style.style_factual import compute_adaptive_loss
from cutline.models.caption_model import AutoregressiveModel
from cutline.models.pretrained.style_continuation import create_continuation_options
from cutline.models.teacher_forcing import (
    TeacherForcingOutput,
    run_teacher_forcing,
    run_teacher_forcing_from_state,
)
from cutline.storage.model_directory import read_weights
from cutline.text.vocabulary import EOS_TOKEN_ID, Vocabulary
from cutline.training.optimizer import MuonAdamW

METHODS = ["stylenet", "semstyle", "style-factual"]
FACTUAL_TOKEN_COUNT = 6  # As in "A red mat and a dog".


def append_style_suffix(caption, style):
    return caption.removesuffix(".") + STYLE_SUFFIXES[style] + "."


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("style", STYLE_SUFFIXES)
def test_style_adds_suffix_and_preserves_image_content(method, style, train, load, held_out_examples):
    images = [scene.image for scene in held_out_examples]
    captions = list(load(train.once(method)).caption_many(images, style=style))

    def compute_accuracy(scenes):
        pairs = zip(captions, scenes, strict=True)
        matches = [caption.text == append_style_suffix(scene.caption, style) for caption, scene in pairs]
        return sum(matches) / len(matches)

    assert compute_accuracy(held_out_examples) > 0.8
    assert compute_accuracy(held_out_examples[1:] + held_out_examples[:1]) < 0.4


def test_stylenet_style_matrix_alone_raises_style_word_probability(
    train, load, extract_features, scenes, held_out_examples, tmp_path
):
    """As in the paper, there is no output adapter, so the factual captions must contain the style words."""
    suffixes = cycle([STYLE_SUFFIXES["funny"], "", "", "", ""])
    data = save_scenes(tmp_path / "data", range(200), lambda caption: f"{caption[:-1]}{next(suffixes)}.")
    style = {"funny": save_style_corpus(tmp_path, "funny", STYLE_SUFFIXES["funny"], scenes, paired=False)}
    settings = {"own_words": False, "style": style, "steps": 450, "learning_rate": 0.03}
    model = load(train(tmp_path / "model", "stylenet", data, **settings)).model
    features = extract_features(model, held_out_examples)
    captions = [
        model.encode_caption(append_style_suffix(scene.caption, "funny")) for scene in held_out_examples
    ]
    factual = run_teacher_forcing(model, features, captions, range(len(captions)))
    styled = run_teacher_forcing(model, features, captions, range(len(captions)), style="funny")

    def compute_style_word_probability(outputs):
        return outputs.compute_logprobs().exp()[outputs.positions == FACTUAL_TOKEN_COUNT].mean()

    assert compute_style_word_probability(styled) > 1.3 * compute_style_word_probability(factual)
    is_correct = styled.logits.argmax(dim=1) == styled.targets
    assert is_correct[styled.positions < FACTUAL_TOKEN_COUNT].float().mean() > 0.95


def test_emphasis_limits_style_word_bonus(train, load, extract_features, held_out_examples):
    model = load(train.once("style-factual")).model
    features = extract_features(model, held_out_examples[:1])
    for emphasis in (0, 1.5):
        options = model.get_default_options().apply_overrides(style="funny", emphasis=emphasis)
        [[styled]] = model.generate(features, options)
        [[factual]] = model.generate(features, replace(options, style=""))
        assert "mischief" in styled.text
        assert (styled.bonus, factual.bonus) == pytest.approx((emphasis, 0), abs=0.2)


def test_adaptive_loss_matches_paper_formula():
    def create_outputs(probabilities):
        return TeacherForcingOutput(torch.tensor([probabilities]).log(), torch.tensor([1]), None, None, 1, {})

    rho = 0.5 * 0.9 + 0.5 * 0.1
    divergence = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    loss = compute_adaptive_loss(create_outputs([0.5, 0.5]), create_outputs([0.9, 0.1]), 1.1)["loss"]
    assert loss == pytest.approx(-(1 - rho) * math.log(0.5) + 1.1 * rho * divergence)


def test_unknown_style_error_lists_available_styles(train, load):
    with pytest.raises(CutlineError, match="no style 'sad'. Its styles are funny, sweet"):  # noqa: RUF043
        load(train.once("stylenet")).resolve_options(style="sad")
    with pytest.raises(CutlineError, match="It has no styles"):
        load(train.once("show-tell")).resolve_options(style="sad")


@pytest.mark.parametrize("text_start", ["image", "noise"])
def test_stylenet_style_step_updates_only_that_style(text_start, train, few_scenes, tmp_path, monkeypatch):
    original_step = MuonAdamW.backward_and_step
    updated_names = []

    def record_step(self, loss, learning_rate):
        before = self._weights.clone_state_dict()
        is_applied = original_step(self, loss, learning_rate)
        after = self._weights.get_state_dict()
        # The trainer holds the model at index 0 of a module list.
        updated_names.append(
            {name.removeprefix("0.") for name in after if not torch.equal(after[name], before[name])}
        )
        return is_applied

    monkeypatch.setattr(MuonAdamW, "backward_and_step", record_step)
    train(tmp_path, "stylenet", few_scenes, steps=8, text_start=text_start)
    factual, _, funny, sweet = updated_names[4:]
    assert funny == {
        "s.1.weight",
        "style_output_adapters.0.output_weight",
        "style_output_adapters.0.down_projection.weight",
        "style_output_adapters.0.down_projection.bias",
    }
    assert "s.2.weight" in sweet
    assert not funny & sweet
    assert {"u.weight", "v.weight", "s.0.weight", "lm_head.weight"} < factual
    assert not factual & (funny | sweet)


def test_stylenet_input_matrix_is_u_s_v(train, load, extract_features, held_out_examples):
    model = load(train.once("stylenet")).model
    s = torch.eye(16) + (model.s[0].weight + model.s[2].weight)[16:32]
    input_matrix = model.compute_input_matrix(1)
    torch.testing.assert_close(input_matrix[32:64], model.u.weight[32:64] @ s @ model.v.weight[16:32])

    state = model.init_state(
        extract_features(model, held_out_examples[:1]), model.create_style_options("sweet")
    )
    assert torch.equal(state.input_matrix, input_matrix)
    assert not torch.equal(state.input_matrix, model.compute_input_matrix(None))

    token_ids = torch.tensor([[0]])
    gates = model.lstm.gates(state.lstm_state.h) + model.embed_tokens(token_ids[0]) @ state.input_matrix.T
    next_state = model.decode_step(token_ids, state).state.lstm_state
    torch.testing.assert_close(next_state.h, gates[:, 64:96].sigmoid() * next_state.c)


def test_semstyle_depends_only_on_terms_and_corpus(train, load, extract_features, held_out_examples):
    model = load(train.once("semstyle")).model
    terms = model.extract_terms(model.encode_caption("A blue mat and a cat plotting mischief."))
    assert model.vocabulary.decode(terms) == "blue mat cat"
    texts = ["A blue mat and a cat.", "A blue mat and a cat plotting mischief.", "A red mat and a dog."]
    captions = [[*model.encode_caption(text), EOS_TOKEN_ID] for text in texts]
    for corpus_index in (0, 1):
        state = model.encode_terms([terms], [corpus_index])
        outputs = run_teacher_forcing_from_state(model, state, captions, [0, 0, 0])
        assert outputs.sum_by_caption(outputs.compute_logprobs()).argmax() == corpus_index

    matching_scenes = [scene for scene in held_out_examples if scene.caption == texts[0]][:2]
    outputs = run_teacher_forcing(model, extract_features(model, matching_scenes), captions[:1] * 2, [0, 1])
    torch.testing.assert_close(
        outputs.logits[outputs.caption_indices == 0], outputs.logits[outputs.caption_indices == 1]
    )


def test_style_factual_style_stage_freezes_factual_weights(train, few_scenes, tmp_path):
    no_kl_weights = read_weights(train(tmp_path / "no-kl", "style-factual", few_scenes, steps=4, closeness=0))
    kl_weights = read_weights(train(tmp_path / "kl", "style-factual", few_scenes, steps=4, closeness=9))
    changed_names = [name for name in no_kl_weights if not torch.equal(no_kl_weights[name], kl_weights[name])]
    assert {name.partition(".")[0] for name in changed_names} == {"style_weights", "style_output_adapters"}


def test_style_factual_gate_rises_and_agreement_falls_at_style_words(
    train, load, extract_features, held_out_examples
):
    model = load(train.once("style-factual")).model
    features = extract_features(model, held_out_examples)
    captions = [
        [*model.encode_caption(append_style_suffix(scene.caption, "funny")), EOS_TOKEN_ID]
        for scene in held_out_examples
    ]
    styled = run_teacher_forcing(model, features, captions, range(len(captions)), style="funny")
    factual = run_teacher_forcing(model, features, captions, range(len(captions)))
    style_token_ids = torch.tensor([get_token_id(model, "plotting"), get_token_id(model, "mischief")])
    style_mask = torch.isin(styled.targets, style_token_ids)
    factual_mask = styled.positions < FACTUAL_TOKEN_COUNT
    assert styled.extras["style"][style_mask].mean() > styled.extras["style"][factual_mask].mean()

    def compute_agreement(mask):
        return compute_adaptive_loss(styled.select_tokens(mask), factual.select_tokens(mask), 1.1)[
            "agreement"
        ]

    assert compute_agreement(style_mask) < 0.3
    assert compute_agreement(factual_mask) > 0.5

    model.style_weights[0].gates[2].bias.fill_(-1e4)  # Forces g = 0.
    zero_gate_outputs = run_teacher_forcing(model, features, captions, range(len(captions)), style="funny")
    torch.testing.assert_close(zero_gate_outputs.logits, factual.logits)


def test_style_adapter_continues_base_model_caption(train, load, pretrained, held_out_examples, monkeypatch):
    captioner = load(train.once("voice"))
    image = held_out_examples[0].image
    assert captioner.caption(image) == load(pretrained).caption(image)

    original_generate = AutoregressiveModel.generate

    def generate_with_fixed_base_caption(model, features, *arguments):
        # The tiny model cannot caption images, so only the text-only continuation is really generated.
        if features.numel():
            return [[Hypothesis(0, (1,), "A red mat and a dog.", -1, HypothesisStatus.FINISHED)]]
        return original_generate(model, features, *arguments)

    monkeypatch.setattr(AutoregressiveModel, "generate", generate_with_fixed_base_caption)
    monkeypatch.setattr("cutline.models.pretrained.style_continuation._MIN_CONTINUATION_WORDS", 1)
    for style, suffix in STYLE_ADAPTER_SUFFIXES.items():
        assert captioner.caption(image, style=style).text == f"A red mat and a dog{suffix}."


def test_style_continuation_bans_people_absent_from_caption():
    caption = Hypothesis(0, text="A man and a dog.", status=HypothesisStatus.FINISHED)
    options = create_continuation_options(caption, Options(ban="cat"), "")
    assert options.opening == ("A man and a dog,",)
    assert {"woman", "children", "cat"} < set(options.ban)
    assert "man" not in options.ban


def test_style_corpus_excludes_held_out_images(few_scenes, tmp_path):
    dataset = read_dataset(few_scenes)
    for index, example in enumerate(dataset.examples):
        example.split = "val" if index == 1 else "train"
    rows = [
        "image,caption,split",
        "0000.png,Kept.,train",
        "0001.png,Held out by the data.,train",
        "0002.png,Held out here.,test",
        "x.png,Alone.,train",
    ]
    path = tmp_path / "style.csv"
    path.write_text("\n".join(rows))
    corpus = create_style_corpus(read_texts(path), dataset)
    assert corpus.sentences == ["Kept.", "Alone."]
    assert [Path(example.name).name for example in corpus.paired_examples] == ["0000.png"]


def test_style_corpus_matches_held_out_images_by_id(few_scenes, tmp_path):
    rows = [
        {"image_id": f"id{index}", "file_name": f"000{index}.png", "caption": "x", "split": split}
        for index, split in enumerate(["train", "test"])
    ]
    path = tmp_path / "style.csv"
    path.write_text("image_id,caption\nid0,Kept.\nid1,Held out.")
    assert create_style_corpus(read_texts(path), read_dataset(rows, few_scenes)).sentences == ["Kept."]


def test_vocabulary_keeps_rare_words_of_small_style_corpus():
    vocabulary = Vocabulary.from_captions(
        ["A dog runs."] * 500 + ["A typo."], extra_corpora=[["A dog philosophises."]]
    )
    assert vocabulary.find_unknown_tokens("A typo philosophises") == ["typo"]


def test_style_corpus_handles_bom_crlf_and_lines_without_words(tmp_path):
    path = tmp_path / "jokes.TXT"
    path.write_bytes(b"\xef\xbb\xbf1 dog, 2 cats.\r\n\r\n  Caption, text; image.\t \r\n---\r\n")
    corpus = create_style_corpus(read_texts(path), Dataset(""))
    assert corpus.sentences == ["1 dog, 2 cats.", "Caption, text; image."]


def test_train_command_validates_styles_before_training(few_scenes, encoder, command, tmp_path):
    jokes = save_style_corpus(tmp_path, "funny", " plotting mischief", few_scenes, paired=False)
    (tmp_path / "empty.txt").write_text("\n")
    base_arguments = ["train", "--out", tmp_path / "model", "--steps", "3", "--precision", "fp32"]
    data = [few_scenes, "--encoder", encoder]
    for flags, expected_message in [
        ([*data, "--method", "stylenet"], "needs from 1 to 16 styles"),
        ([*data, "--style", f"funny={jokes}"], "transformer learns no styles"),
        ([*data, "--method", "stylenet", "--style", jokes], "NAME=FILE"),
        ([*data, "--method", "stylenet", "--style", "funny=absent.txt"], "absent.txt: No such file"),
        ([*data, "--method", "stylenet", "--style", f"a={tmp_path / 'empty.txt'}"], "no sentence"),
        (
            [*data, "--method", "style-factual", "--style", f"funny={jokes}"],
            "captions that name training images",
        ),
        ([], "needs a dataset of captioned images"),
    ]:
        result = command(*base_arguments, *flags)
        assert result.exit_code == 2, flags
        assert expected_message in result.stderr
        assert not (tmp_path / "model").exists()

    config_path = tmp_path / "run.toml"
    config_path.write_text('method = "stylenet"\nwidth = 8\nfactors = 4\nstyle.funny = "funny.txt"')
    arguments = [*base_arguments, *data, "--config", config_path]
    assert command(*arguments).exit_code == 0
    assert "already trained" in command(*arguments).stderr
    jokes.write_text("Other jokes.")
    assert "holds another model" in command(*arguments).stderr
