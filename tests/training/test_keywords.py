"""Keywords: constrained beam search with any model, the bilateral LSTM, and proposed keywords."""

import re
from dataclasses import replace
from itertools import product

import pytest
import torch
from model_utils import filter_by_animal, get_token_id

import cutline
from cutline import CutlineError
from cutline.methods import METHOD_CATALOG
from cutline.models.likelihood_scorer import compute_caption_logprobs
from cutline.pipelines.keyword_proposal import build_keyword_vocabulary

XMP = """<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:subject><rdf:Bag>
<rdf:li>Animals|Cat</rdf:li><rdf:li>Holiday 2024</rdf:li><rdf:li>dog</rdf:li>
</rdf:Bag></dc:subject></rdf:Description></rdf:RDF></x:xmpmeta>"""
NON_AUTOREGRESSIVE_METHODS = {"retrieval", "template", "phrase"}


@pytest.fixture
def dog_image(held_out_examples):
    return next(scene for scene in held_out_examples if scene.caption == "A red mat and a dog.").image


def split_words(text):
    return re.findall(r"\w+", text.lower())


def encode_with_eos(model, text):
    return [*model.encode_caption(text), model.tokenizer.eos_token_id]


@pytest.mark.parametrize("method", sorted(METHOD_CATALOG.keys() - NON_AUTOREGRESSIVE_METHODS))
def test_keyword_occurs_in_caption_of_every_generative_method(method, train, load, dog_image):
    caption = load(train.once(method)).caption(dog_image, keyword="blue", max_length=12)
    assert "blue" in split_words(caption.text)


@pytest.mark.parametrize("method", ["ngram", "cdb-lstm"])
@pytest.mark.parametrize(
    ("keyword", "expected"),
    [
        ("blue", r"A blue mat and a \w+\."),
        ("blue mat", r"A blue mat and a \w+\."),
        (["cat", "blue"], r"A blue mat and a cat\."),
        ("man|dog|a very large zebra", r"A \w+ mat and a (man|dog)\."),
    ],
)
def test_keyword_occurs_at_grammatical_position(method, keyword, expected, train, load, dog_image):
    assert re.fullmatch(expected, load(train.once(method)).caption(dog_image, keyword=keyword).text)


def test_wide_constrained_beam_equals_exhaustive_search(train, load, extract_features, held_out_examples):
    model = load(train.once("transformer")).model
    features = extract_features(model, held_out_examples[:1])
    word_ids = range(2, len(model.vocabulary))
    eos_token_id = model.tokenizer.eos_token_id
    sequences = [[*ids, eos_token_id] for length in range(1, 5) for ids in product(word_ids, repeat=length)]
    sequences = [ids for ids in sequences if re.search("(?=.*cat).*blue mat", model.vocabulary.decode(ids))]
    best_index = compute_caption_logprobs(model, features, sequences, [0] * len(sequences)).argmax()
    options = model.get_default_options().apply_overrides(
        keyword=["cat", "blue mat"], beam=64, max_length=4, length_penalty=0
    )
    assert model.generate(features, options)[0][0].token_ids == tuple(sequences[best_index])


def test_subword_keyword_occurs_as_whole_word(pretrained, load, dog_image):
    """Without the constraint, the untrained model would extend "do" to "dog" or to a non-word."""
    captioner = load(pretrained)
    for keyword in ("do", "fire hydrant", "żółw"):
        best = captioner.caption(dog_image, keyword=keyword, n=4, max_length=8)
        for caption in (best, *best.alternatives):
            assert re.search(rf"\b{keyword}\b", caption.text.lower())


def test_per_image_options_give_each_row_its_keyword(train, load, extract_features, held_out_examples):
    model = load(train.once("show-tell")).model
    defaults = model.get_default_options()
    row_options = tuple(defaults.apply_overrides(keyword=keyword) for keyword in ("cat", (), "man"))
    features = extract_features(model, filter_by_animal(held_out_examples, "dog")[:3])
    results = model.generate(features, replace(defaults, per_image_options=row_options))
    assert [split_words(hypotheses[0].text)[-1] for hypotheses in results] == ["cat", "dog", "man"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keyword": "zebra"}, "'zebra' is not in this model's vocabulary"),
        ({"keyword": "a dog", "ban": "dog"}, "it is banned"),
        ({"keyword": "dog|"}, "must have a word in each alternative"),
        ({"keyword": "dog", "temperature": 1}, "need beam search"),
        ({"keyword": "red mat and", "max_length": 2}, "`max_length=2` must exceed the keywords' word count"),
        ({"keyword": list("abcdef")}, "5 keywords"),
        ({"keywords": "dog"}, "auto or xmp, not 'dog'. To require a word, use `keyword`"),
    ],
)
def test_resolve_options_rejects_unsatisfiable_keyword(options, message, train, load):
    with pytest.raises(CutlineError, match=message):
        load(train.once("show-tell")).resolve_options(**options)


@pytest.mark.parametrize("independent", [False, True])
def test_cdb_lstm_directions_interact_only_through_context(
    independent, train, load, extract_features, held_out_examples
):
    model = load(train.once("cdb-lstm")).model.requires_grad_()
    model.config = model.config.apply_overrides({"independent": independent})
    captions = [encode_with_eos(model, text) for text in ("A red mat and a dog", "Dog and mat and a dog")]
    features = extract_features(model, held_out_examples[:1])
    _, forward_output = model.run_bidirectional_teacher_forcing(features, captions, [0, 0], [2, 2])
    first_rows = forward_output.caption_indices == 0
    second_rows = forward_output.caption_indices == 1
    assert forward_output.targets[first_rows].tolist() == captions[0][3:]
    assert (
        torch.allclose(forward_output.logits[first_rows], forward_output.logits[second_rows]) == independent
    )
    [gradient] = torch.autograd.grad(
        forward_output.compute_logprobs().sum(), model.backward_decoder.lm_head.weight, materialize_grads=True
    )
    assert gradient.any() != independent


def test_cdb_lstm_generates_backward_from_keyword(
    train, load, extract_features, held_out_examples, dog_image
):
    captioner = load(train.once("cdb-lstm"))
    model = captioner.model
    backward_output, _ = model.run_bidirectional_teacher_forcing(
        extract_features(model, held_out_examples[:1]),
        [encode_with_eos(model, "A red mat and a dog")],
        [0],
        [2],
    )
    expected = [get_token_id(model, "red"), get_token_id(model, "a"), model.tokenizer.eos_token_id]
    assert backward_output.targets.tolist() == expected
    model.config = model.config.apply_overrides({"independent": True})
    assert captioner.caption(dog_image, keyword="blue").text.startswith("A blue")


def test_cdb_lstm_accepts_keywords_in_any_order(train, load, dog_image):
    caption = load(train.once("cdb-lstm")).caption(dog_image, keyword=["dog", "blue"])
    assert caption.text == "A blue mat and a dog."


def test_xmp_keywords_give_one_caption_per_tag(train, load, dog_image, tmp_path, command):
    pytest.importorskip("exiv2")
    model_directory = train.once("show-tell")
    for name in ("tagged", "bare", "damaged"):
        dog_image.save(tmp_path / f"{name}.png")
    (tmp_path / "tagged.xmp").write_text(XMP)
    (tmp_path / "damaged.xmp").write_text(XMP[:150])

    bare, damaged, tagged = load(model_directory).caption_many(tmp_path, keywords="xmp")
    assert (bare.text, bare.keyword) == ("A red mat and a dog.", None)
    assert "damaged.xmp" in damaged.error
    captions = (tagged, *tagged.alternatives)
    assert [caption.keyword for caption in captions] == ["dog", "cat"]
    assert [split_words(caption.text)[-1] for caption in captions] == ["dog", "cat"]
    assert tagged.score > tagged.alternatives[0].score
    assert cutline.Caption.from_row(tagged.to_row(), tagged.file) == tagged

    arguments = ["caption", tmp_path / "tagged.png", "--keywords", "xmp", "--model", model_directory]
    assert command(*arguments).stdout.splitlines()[1].endswith("cat.\tcat")

    # A resumed run captions the image again if its tags have changed.
    report_path = tmp_path / "report.txt"
    command(*arguments, "-o", report_path)
    (tmp_path / "tagged.xmp").write_text(re.sub("[Cc]at<", "Man<", XMP))
    command(*arguments, "-o", report_path)
    assert report_path.read_text().splitlines()[1].endswith("\tman")


def test_keyword_vocabulary_is_caption_nouns_or_coco_synonyms(train, load, pretrained):
    assert set(build_keyword_vocabulary(load(train.once("show-tell")).model)) == {"mat", "dog", "cat", "man"}
    assert {"woman", "fire hydrant"} < set(build_keyword_vocabulary(load(pretrained).model))
