"""`cutline.explain` and `cutline explain`."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import cutline
from cutline import CutlineError
from cutline.methods import METHOD_CATALOG

# The words of these methods' explanations are not compared with the caption.
METHODS_WITHOUT_EXACT_WORDS = ("retrieval", "phrase", "template", "cdb-lstm", "dense", "paragraph", "voice")
METHODS_WITH_DETECTIONS = (
    "semantic-attention",
    "scn",
    "attributes",
    "template",
    "visual-concepts",
    "cdb-lstm",
)


def find_brightest_cell(explanation, word):
    """Return the (row, column) in the 7x7 grid at which the overlay of `word` is brightest."""
    white_explanation = replace(explanation, image=Image.new("RGB", (280, 280), "white"))
    overlay = white_explanation.render_overlay(word).convert("L").resize((7, 7), Image.Resampling.BOX)
    return divmod(int(np.asarray(overlay).argmax()), 7)


@pytest.mark.parametrize(
    ("method", "attribution_method"), [("up-down", "attention"), ("show-tell", "occlusion")]
)
def test_heatmap_peaks_on_named_object(method, attribution_method, train, load, held_out_examples):
    captioner = load(train.once(method))
    tolerance = 1 if attribution_method == "occlusion" else 0  # Patches are larger than the scene's cells.
    hits = []
    for scene in held_out_examples[:12]:
        explanation = cutline.explain(scene.image.resize((140, 84), Image.Resampling.NEAREST), captioner)
        word = explanation.words[-1]
        row, column = find_brightest_cell(explanation, word)
        # Masking an animal has no effect if the model predicts that animal by default.
        if word.weights.max() > 0.1:
            distances = [
                abs(row - cell // 7) + abs(column - cell % 7) for cell in scene.object_cells["animal"]
            ]
            hits.append(min(distances) <= tolerance)
    assert explanation.attribution_method == attribution_method
    assert sum(hits) >= max(4, 0.7 * len(hits))


@pytest.mark.parametrize("method", METHOD_CATALOG)
def test_explain_supports_every_method(method, train, load, held_out_examples, tmp_path):
    explanation = cutline.explain(held_out_examples[0].image, load(train.once(method)))
    explanation.save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<img") == 1 + len(explanation.words) and explanation.caption in page
    if method not in METHODS_WITHOUT_EXACT_WORDS:
        joined_words = " ".join(word.text for word in explanation.words)
        assert joined_words.lower().rstrip(".") == explanation.caption.lower().rstrip(".")
    assert ("sentinel" in page) == (method == "adaptive-attention")
    assert ("attends to " in page) == (method == "semantic-attention")
    assert ("Detected: " in page) == (method in METHODS_WITH_DETECTIONS)


def test_explain_command_writes_png_without_overwriting(train, command, held_out_examples, tmp_path):
    image_path = tmp_path / "image.png"
    held_out_examples[0].image.save(image_path)
    flags = [image_path, "--model", train.once("transformer"), "--precision", "fp32", "--output"]
    assert command("explain", *flags, tmp_path / "out.png").stdout == held_out_examples[0].caption + "\n"
    assert Image.open(tmp_path / "out.png").width > 1000
    original_content = image_path.read_bytes()
    for invalid_arguments in ([tmp_path / "out.png"], [tmp_path / "out.gif"], [image_path, "--overwrite"]):
        assert command("explain", *flags, *invalid_arguments).exit_code == 2
    assert image_path.read_bytes() == original_content


def test_provided_caption_is_escaped_and_validated(train, load, pretrained, held_out_examples, tmp_path):
    image = held_out_examples[0].image
    explanation = cutline.explain(image, load(pretrained), caption="A <script> dog $x^$")
    explanation.save(tmp_path / "page.html")
    explanation.save(tmp_path / "image.png")
    assert "<script>" not in (tmp_path / "page.html").read_text()
    with pytest.raises(CutlineError, match="font lacks"):
        replace(explanation, caption="一只狗").save(tmp_path / "chinese.png")

    captioner = load(train.once("up-down"))
    with pytest.raises(CutlineError, match="from 1 to 200 tokens"):
        cutline.explain(image, captioner, caption="dog " * 201)
    with pytest.raises(CutlineError, match="'zebra' is not in this model's vocabulary"):
        cutline.explain(image, captioner, caption="A red zebra.")
