"""Options that an architecture cannot apply are rejected before any image is read."""

from dataclasses import replace

import pytest

import cutline
from cutline import CutlineError
from cutline.decoding.nbest import create_text_hypothesis, filter_and_rank
from cutline.decoding.options import Options
from cutline.methods import METHOD_CATALOG, find_method
from cutline.models.capabilities import UNSUPPORTED_OPTIONS, get_unsupported_options
from cutline.models.caption_model import AutoregressiveModel
from cutline.runtime.device import select_device_config


def test_unsupported_options_lists_every_model_class_that_overrides_generate():
    model_classes = {name: find_method(name).model_class for name in METHOD_CATALOG}
    expected = {
        name
        for name, model_class in model_classes.items()
        if model_class and model_class.generate is not AutoregressiveModel.generate
    }
    assert set(UNSUPPORTED_OPTIONS) == expected


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        ("retrieval", "beam", 5),
        ("retrieval", "best", True),
        ("retrieval", "top_k", 5),
        ("template", "length_penalty", 2),
        ("phrase", "best", True),
        ("phrase", "length_penalty", 2),
        ("visual-concepts", "length_penalty", 2),
        ("cdb-lstm", "opening", "A"),
        ("cdb-lstm", "temperature", 1),
    ],
)
def test_resolve_options_rejects_unsupported_option(train, load, method, name, value):
    with pytest.raises(CutlineError, match=f"^`{name}=.*` is not supported"):
        load(train.once(method)).resolve_options(**{name: value})


def test_resolve_options_accepts_values_without_effect(train, load):
    captioner = load(train.once("retrieval"))
    assert not captioner.resolve_options(beam=1, best=False, temperature=0, lookahead=0).is_sampling


def test_resolve_options_keeps_large_default_beam(train, load):
    captioner = load(train.once("phrase"))
    keywords = ["a", "red", "dog"]
    assert captioner.resolve_options(keyword=keywords).beam == captioner.resolve_options().beam == 40
    with pytest.raises(CutlineError, match="gives 328 hypotheses"):
        captioner.resolve_options(keyword=keywords, beam=41)


def test_glstm_accepts_best_only_to_widen_beam(train, load):
    captioner = load(train.once("glstm"))
    assert captioner.resolve_options(best=True, length_penalty=2).beam == 8
    with pytest.raises(CutlineError, match="`best=True` is not supported"):
        captioner.resolve_options(best=True, beam=5)
    assert "length_penalty" in get_unsupported_options("glstm", {"normalisation": "gaussian"})


def test_reranked_model_rejects_options_that_scorer_overrides(train):
    captioner = cutline.load(train.once("retrieval"), rerank=train.once("retrieval"), precision="fp32")
    assert captioner.resolve_options(beam=4).beam == 4
    for options in ({"best": True}, {"length_penalty": 2}, {"temperature": 1}):
        with pytest.raises(CutlineError, match="is not supported"):
            captioner.resolve_options(**options)
    with pytest.raises(CutlineError, match="`rerank` is not supported"):
        cutline.load(train.once("paragraph"), rerank=train.once("retrieval"), precision="fp32")


def test_ensemble_rejects_second_pass_style(train, load):
    with pytest.raises(CutlineError, match="`style='funny'` is not supported"):
        load(train.once("voice"), train.once("voice")).resolve_options(style="funny")


def test_dense_model_applies_n_and_min_score(train, load, held_out_examples):
    captioner = load(train.once("dense"))
    image = held_out_examples[0].image
    caption = captioner.caption(image, n=2, min_score=0)
    assert caption.alternatives == caption.regions[1:2] != ()
    assert len(captioner.caption(image, box=(0, 0, 28, 28), n=2).alternatives) == 1
    with pytest.raises(cutline.ImageError, match="min_score"):
        captioner.caption(image, box=(0, 0, 28, 28), min_score=1)


def test_filter_and_rank_applies_sentence_limit():
    candidates = [create_text_hypothesis("A dog runs. It is red."), create_text_hypothesis("A dog runs.")]
    assert filter_and_rank(candidates, [2, 1], Options(sentences=1))[0].text == "A dog runs."


def test_explain_rejects_occlusion_without_decoder(train, load, held_out_examples):
    with pytest.raises(CutlineError, match="`occlusion` needs token probabilities"):
        cutline.explain(held_out_examples[0].image, load(train.once("retrieval")), occlusion=True)


def test_load_rejects_int8_for_floating_point_encoder(train, monkeypatch):
    directory = train.once("retrieval")
    fp32_config = select_device_config("cpu", "fp32")
    monkeypatch.setattr("cutline.pipelines.captioner.select_device_config", lambda *_: fp32_config)
    with pytest.raises(CutlineError, match="`precision='int8'` is not supported"):
        cutline.load(directory, precision="int8")


@pytest.mark.parametrize("method", ["show-tell", "scst", "voice"])
def test_train_rejects_int8_unless_encoder_uses_it(train, method, tmp_path, monkeypatch):
    train.once("show-tell")  # The initial model of scst.
    int8_config = replace(select_device_config("cpu", "fp32"), precision="int8")
    monkeypatch.setattr("cutline.jobs.train.select_device_config", lambda *_: int8_config)
    with pytest.raises(CutlineError, match="`precision='int8'` is not supported"):
        train(tmp_path / "model", method, precision="int8")
    assert not (tmp_path / "model").exists()
