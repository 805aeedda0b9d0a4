"""Every method and tool on CUDA, at the default precision. Skipped without a GPU."""

import pytest
import torch

import cutline
from cutline.methods import METHOD_CATALOG
from cutline.models.caption_model import AutoregressiveModel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU_SETTINGS = {"device": "cuda", "precision": "auto"}


def generate_texts(captioner, scenes):
    return [caption.text for caption in captioner.caption_many([scene.image for scene in scenes])]


def compute_match_rate(actual, expected):
    return sum(map(str.__eq__, actual, expected)) / len(actual)


@pytest.mark.parametrize("method", METHOD_CATALOG)
def test_gpu_trained_model_works_on_gpu_and_cpu(method, train, load, scenes, held_out_examples, tmp_path):
    directory = train(tmp_path / "model", method, **GPU_SETTINGS)
    captioner = cutline.load(directory)
    assert captioner.model.device_config.device.type == "cuda"
    cpu_texts = generate_texts(load(directory), held_out_examples)
    gpu_fp32_texts = generate_texts(cutline.load(directory, precision="fp32"), held_out_examples)
    assert compute_match_rate(gpu_fp32_texts, cpu_texts) >= 0.95
    if method not in ("ngram", "voice", "dense", "phrase", "template", "poem"):
        references = [scene.caption for scene in held_out_examples]
        assert compute_match_rate(generate_texts(captioner, held_out_examples), references) >= 0.8

    image = held_out_examples[0].image
    assert cutline.evaluate(captioner, scenes, limit=4)["Bleu_1"] >= 0
    assert captioner.caption(image, box=(0, 0, 30, 30)).box == (0, 0, 30, 30)
    cutline.explain(image, captioner).save(tmp_path / "explained.png")
    for style in captioner.model.styles:
        assert captioner.caption(image, style=style).text
    if isinstance(captioner.model, AutoregressiveModel):
        assert "cat" in captioner.caption(image, keyword="cat").text
        assert captioner.caption(image, temperature=1.0, top_p=0.9, n=3).text
        assert cutline.load([directory, directory]).caption(image).text
    if isinstance(captioner.model, AutoregressiveModel) or method in ("retrieval", "visual-concepts"):
        index = cutline.Index(scenes, directory)
        assert len(index.images(held_out_examples[0].caption, 3)) == len(index.sentences(image, top=3)) == 3
        assert cutline.evaluate(directory, scenes, recall=True, limit=4)
    if method in ("retrieval", "visual-concepts", "alignment", "minds-eye", "actor-critic"):
        assert cutline.load(directory, rerank=directory).caption(image).text
