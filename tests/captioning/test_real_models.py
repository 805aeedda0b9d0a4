"""The real default models: captions, keywords, styles, regions and search.

Most of the time is spent compiling. The tests share one cache, so that each network is compiled once.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

import cutline
from cutline.metrics.coco_categories import get_category_synonyms
from cutline.models.pretrained.modeling import build_modules
from cutline.models.pretrained.smolvlm import BRIEF_OPTIONS, DEFAULT_MODEL, SmolVLM
from cutline.models.teacher_forcing import run_teacher_forcing_from_state
from cutline.pipelines import keyword_proposal
from cutline.runtime.device import select_device_config
from cutline.storage.hub import resolve_model_directory

SAMPLES_DIRECTORY = Path(__file__).parents[2] / "samples"
SAMPLE_IMAGES = sorted(SAMPLES_DIRECTORY.glob("*.jpg"))
CAT_IMAGE = SAMPLES_DIRECTORY / "cat.jpg"
COFFEE_IMAGE = SAMPLES_DIRECTORY / "coffee.jpg"
TORCH_FP32 = replace(select_device_config("cpu", "fp32"), use_openvino=False)


@pytest.fixture(scope="module")
def captioner(shared_cache_directory):
    """The default model. Its encoder runs once for each distinct image, however many tests caption it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLINE_CACHE", str(shared_cache_directory))
        captioner = cutline.load()
    encode = captioner.model.encoder.encode
    features_by_pixels = {}

    def encode_with_cache(batch):
        missing = {pixels.tobytes(): pixels for pixels in batch if pixels.tobytes() not in features_by_pixels}
        if missing:
            features_by_pixels.update(zip(missing, encode(list(missing.values())), strict=True))
        return torch.stack([features_by_pixels[pixels.tobytes()] for pixels in batch])

    captioner.model.encoder.encode = encode_with_cache
    return captioner


def encode_images(model, *images):
    return model.encoder.encode([model.encoder.preprocess_image(image) for image in images])


def test_fp32_greedy_tokens_match_transformers():
    directory = resolve_model_directory(DEFAULT_MODEL)
    prompt = "Describe this image in one sentence."
    images = [Image.open(file).resize((512, 512)) for file in (CAT_IMAGE, COFFEE_IMAGE)]
    processor = AutoProcessor.from_pretrained(directory, do_image_splitting=False, size={"longest_edge": 512})
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
    chat_text = processor.apply_chat_template([message], add_generation_prompt=True)
    inputs = processor(text=[chat_text] * 2, images=[[image] for image in images], return_tensors="pt")
    reference = AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32)
    output_ids = reference.generate(**inputs, max_new_tokens=16, do_sample=False)
    pad_token_id = reference.generation_config.pad_token_id
    expected = [row[row != pad_token_id].tolist() for row in output_ids[:, inputs.input_ids.shape[1] :]]

    model = SmolVLM.from_directory(directory, TORCH_FP32)
    results = model.generate(encode_images(model, *images), cutline.Options(prompt=prompt, max_length=16))
    assert [list(hypothesis.token_ids[:16]) for [hypothesis] in results] == expected


def test_default_captions_name_sample_subjects(captioner):
    subjects = ["woman|astronaut", "cat", "coffee", "rocket"]
    for caption, subject in zip(captioner.caption_many(SAMPLE_IMAGES), subjects, strict=True):
        assert re.fullmatch(rf"[A-Z][^.]*\b({subject})\b[^.]*\.", caption.text)
    assert 2 <= captioner.caption(COFFEE_IMAGE, detail=True).text.count(".") <= 3
    assert not re.search(r"\bcat\b", captioner.caption(CAT_IMAGE, ban="cat").text)


def test_default_precision_features_are_close_to_fp32(captioner):
    """Both encoders use the same resolution, so this measures only the quantization error."""
    encoder = captioner.model.encoder
    fp32_specs = build_modules(encoder.directory, torch.float32, low_resolution=encoder.image_size == 448)
    white_pixels = np.full((encoder.image_size, encoder.image_size, 3), 255, np.uint8)
    pixels = np.stack([white_pixels, encoder.preprocess_image(SAMPLE_IMAGES[0])])
    [expected] = fp32_specs["vision"].module(torch.from_numpy(pixels))
    cosines = torch.cosine_similarity(expected, encoder.encode(pixels).cpu(), dim=-1)
    assert cosines.mean(dim=1).min() > 0.997


def test_low_resolution_preserves_small_text_and_its_position(captioner):
    image = Image.new("RGB", (800, 800), "white")
    ImageDraw.Draw(image).text((500, 100), "Pharmacy", "black", ImageFont.load_default(24))
    assert "pharmacy" in captioner.caption(image, prompt="What does the text say?", max_length=8).text.lower()
    text_features, blank_features = encode_images(captioner.model, image, image.crop((0, 400, 400, 800)))
    row, column = divmod(int((text_features - blank_features).norm(dim=1).argmax()), 8)
    assert row <= 2 and column >= 4


def test_soft_prompt_increases_likelihood_of_short_caption(captioner):
    model = captioner.model
    features = encode_images(model, CAT_IMAGE)
    token_ids = model.encode_caption("A close up of a cat looking at the camera.")

    def compute_logprob(prompt):
        state = model.init_state(features, cutline.Options(prompt))
        return run_teacher_forcing_from_state(model, state, [token_ids], [0]).compute_logprobs().sum()

    reworded_prompt = BRIEF_OPTIONS.prompt.replace("Provide", "Write")
    assert compute_logprob(BRIEF_OPTIONS.prompt) > compute_logprob(reworded_prompt) + 2


def test_keywords_appear_inside_one_sentence(captioner):
    text = captioner.caption(COFFEE_IMAGE, keyword=["red", "wooden table"]).text
    assert " red " in text and "wooden table" in text and ("coffee" in text or "cup" in text)
    assert text.count(".") == 1 and not text.endswith(" red.")


def test_style_continues_unstyled_caption(captioner):
    unstyled, funny, romantic = (
        captioner.caption(CAT_IMAGE, style=style).text for style in ("", "funny", "romantic")
    )
    assert funny.startswith(unstyled[:-1])
    assert romantic.startswith(unstyled[:-1])
    assert len({unstyled, funny, romantic}) == 3


def test_detector_proposes_regions_and_keywords(captioner, monkeypatch):
    # SigLIP embeds every synonym, so only a few categories are kept.
    categories = ("cup", "spoon", "cat", "dog", "bird", "bus")
    synonyms = {category: get_category_synonyms()[category] for category in categories}
    monkeypatch.setattr(keyword_proposal, "get_category_synonyms", lambda: synonyms)
    regions = captioner.caption(COFFEE_IMAGE, regions=3).regions
    cup = next(region for region in regions if region.keyword == "cup")
    left, top, width, height = cup.box
    image_width, image_height = captioner.caption(COFFEE_IMAGE, box=cup.box).size
    assert left < image_width / 2 < left + width < image_width
    assert top < image_height / 2 < top + height

    caption = captioner.caption(CAT_IMAGE, keywords="auto", n=2)
    assert caption.keyword in ("cat", "tabby", "kitten", "kitty") and caption.keyword in caption.text
    monkeypatch.setattr(keyword_proposal, "_MIN_MATCH_Z_SCORE", -9)  # Every word passes SigLIP's threshold.
    assert not captioner.caption(CAT_IMAGE, keywords="auto").alternatives


def test_siglip_searches_images_and_reranks_captions():
    index = cutline.Index(SAMPLES_DIRECTORY)
    assert [index.images(query, 1)[0].file.stem for query in ("a kitten", "an espresso")] == ["cat", "coffee"]
    results = index.sentences(SAMPLES_DIRECTORY / "rocket.jpg", ["A cat.", "A rocket."])
    assert results[0].sentence == "A rocket."

    caption = cutline.load(rerank="siglip").caption(CAT_IMAGE, n=3, beam=3)
    texts = [candidate.text for candidate in (caption, *caption.alternatives)]
    [matches] = cutline.Matcher().match_many([(CAT_IMAGE, texts)])
    scores = [match.score for match in matches]
    assert scores == sorted(scores, reverse=True)
    assert caption.score == pytest.approx(scores[0], abs=2e-3)
