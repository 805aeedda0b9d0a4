import io
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_model import create_random_image, save_tiny_model
from tokenizers import Tokenizer
from transformers import AutoModelForImageTextToText

import cutline
from cutline.models.pretrained import modeling, soft_prompt
from cutline.models.pretrained.smolvlm import BRIEF_OPTIONS, DETAILED_OPTIONS, SmolVLM
from cutline.runtime.device import select_device_config
from cutline.runtime.quantization import StaticInt8Linear, get_max_int8_weight

IMAGES = [create_random_image(seed) for seed in range(16)]
FP32 = select_device_config("cpu", "fp32")
FASTEST = select_device_config("cpu")

DEVICE_CONFIGS = {
    "compiled fp32": FP32,
    "compiled fastest": FASTEST,
    "torch fp32": replace(FP32, use_openvino=False),
    "torch bf16": replace(FP32, use_openvino=False, precision="bf16"),
    "torch fp16": replace(FP32, use_openvino=False, precision="fp16"),
}
if FASTEST.dtype == torch.bfloat16:
    DEVICE_CONFIGS["compiled bf16"] = select_device_config("cpu", "bf16")
if torch.cuda.is_available():
    DEVICE_CONFIGS["cuda"] = select_device_config("cuda")


@pytest.fixture(scope="module")
def smolvlm2_directory(tmp_path_factory):
    """Shared so that it is compiled once. A test may change its weights."""
    return save_tiny_model(tmp_path_factory.mktemp("smolvlm2"), "smolvlm")


def compute_reference_logits(model_directory, pixels, token_ids, prompt):
    """Return the next-token logits from one forward pass of the unmodified transformers model."""
    reference = AutoModelForImageTextToText.from_pretrained(model_directory)
    config = json.loads((model_directory / "preprocessor_config.json").read_text())
    pixel_values = (pixels / 255 - torch.tensor(config["image_mean"])) / torch.tensor(config["image_std"])
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    image_tokens = f"<fake_token_around_image><global-img>{'<image>' * 4}<fake_token_around_image>"
    prompt_ids = tokenizer.encode(
        f"<|im_start|>User:{image_tokens}{prompt}<end_of_utterance>\nAssistant:"
    ).ids
    input_ids = torch.cat([torch.tensor([prompt_ids] * len(token_ids)), token_ids], dim=1)
    with torch.no_grad():
        output = reference(input_ids=input_ids, pixel_values=pixel_values.permute(0, 3, 1, 2)[:, None])
    return output.logits[:, -1]


def assert_logits_match_transformers(model_directory, device_config):
    """Decode in three steps, with the rows repeated, reordered and dropped between them."""
    model = SmolVLM.from_directory(model_directory, device_config)
    pixels = torch.from_numpy(np.stack(IMAGES[:3]))
    token_ids = torch.randint(5, 250, (4, 3), generator=torch.Generator().manual_seed(0))
    image_indices = torch.tensor([2, 0, 2, 1])
    kept_rows = torch.tensor([3, 0, 2])

    state = model.init_state(model.encoder.encode(pixels), cutline.Options(prompt="A dog"))
    output = model.decode_step(torch.full((3, 1), model.decoder_start_token_id), state)
    output = model.decode_step(token_ids[:, :2], output.state.select_rows(image_indices))
    output = model.decode_step(token_ids[kept_rows, 2:], output.state.select_rows(kept_rows))
    actual = model.compute_logits(output.hidden[:, -1]).float().cpu()

    expected = compute_reference_logits(
        model_directory, pixels[image_indices[kept_rows]], token_ids[kept_rows], "A dog"
    )
    if device_config.precision == "fp32":
        tolerance = 1e-4
    elif get_max_int8_weight() == 127:
        tolerance = 0.1
    else:
        tolerance = 0.15
    assert (actual - expected).norm() / expected.norm() < tolerance


def scale_weights(model_directory, factor, names=None):
    """Multiply the tensors `names`, by default all, by `factor` in the model's weights file."""
    path = model_directory / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {name: factor * weights[name] for name in names or weights}, path)


@pytest.mark.parametrize("device_config", DEVICE_CONFIGS.values(), ids=DEVICE_CONFIGS)
def test_decode_step_with_reordered_rows_matches_transformers(tiny_model_directory, device_config):
    assert_logits_match_transformers(tiny_model_directory, device_config)


def test_torch_backend_loads_checkpoint_once(tiny_model_directory, monkeypatch):
    load_pretrained = Mock(wraps=modeling.load_pretrained)
    monkeypatch.setattr(modeling, "load_pretrained", load_pretrained)
    model = SmolVLM.from_directory(tiny_model_directory, DEVICE_CONFIGS["torch fp32"])
    model.encoder.encode([model.encoder.preprocess_image(IMAGES[0])])
    assert load_pretrained.call_count == 1


def test_smolvlm2_architecture_matches_transformers(smolvlm2_directory):
    assert_logits_match_transformers(smolvlm2_directory, FP32)


@pytest.mark.parametrize("options", [{}, {"beam": 3}, {"temperature": 1, "seed": 0}])
def test_captions_are_independent_of_batch_size(tiny, options):
    def generate_texts(batch_size):
        captions = tiny.caption_many(IMAGES, batch_size=batch_size, max_length=8, **options)
        return [caption.text for caption in captions]

    texts = generate_texts(batch_size=1)
    assert generate_texts(batch_size=16) == texts
    assert len(set(texts)) > 8


def test_caption_accepts_path_bytes_pil_image_and_array(tiny, tmp_path):
    path = tmp_path / "a.png"
    IMAGES[0].save(path)
    sources = [
        path,
        str(path),
        path.read_bytes(),
        Image.open(io.BytesIO(path.read_bytes())),
        np.array(IMAGES[0]),
    ]
    assert len({tiny.caption(source).text for source in sources}) == 1
    assert [caption.file for caption in tiny.caption_many(tmp_path)] == [path]


def test_invalid_image_raises_in_caption_and_sets_error_in_caption_many(tiny, caplog):
    with pytest.raises(cutline.ImageError, match=r"missing\.jpg: no such file"):
        tiny.caption("missing.jpg")
    captions = list(tiny.caption_many([IMAGES[0], b"junk", IMAGES[1]]))
    assert [bool(caption.error) for caption in captions] == [False, True, False]
    assert captions[2].text == tiny.caption(IMAGES[1]).text
    assert "not an image" in caplog.text


def test_caption_many_consumes_infinite_iterator_lazily(tiny):
    counter = itertools.count()
    next(tiny.caption_many((IMAGES[0] for _ in counter), max_length=2))
    assert next(counter) < 20


def test_caption_many_allows_iterator_to_reuse_buffer(tiny):
    def iter_frames():
        buffer = np.zeros_like(IMAGES[0])
        for frame in IMAGES:
            buffer[:] = frame
            yield buffer

    actual = list(tiny.caption_many(iter_frames(), max_length=8))
    assert actual == list(tiny.caption_many(IMAGES, max_length=8))
    with pytest.raises(cutline.CutlineError, match="For one image, use `caption`"):
        tiny.caption_many(np.array(IMAGES[0]))


def test_captioner_is_thread_safe(tiny):
    thread_count = torch.get_num_threads()
    caption_image = partial(tiny.caption, max_length=8)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(caption_image, IMAGES)) == list(map(caption_image, IMAGES))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == thread_count


def test_explicit_length_limit_adjusts_other_default(tiny):
    assert tiny.resolve_options(min_length=50).max_length > 50
    assert tiny.resolve_options(detail=True, max_length=5).min_length <= 5


def test_nbest_is_sorted_and_filtered_by_min_score(tiny):
    def generate_nbest(**options):
        best = tiny.caption(IMAGES[0], n=6, **options)
        return [(caption.cut_off, -caption.score, caption.text) for caption in (best, *best.alternatives)]

    nbest = generate_nbest()
    assert len(nbest) == 6
    assert nbest == sorted(nbest)
    mean_cost = sum(cost for _, cost, _ in nbest) / 6
    expected = [(cut_off, cost, text) for cut_off, cost, text in nbest if cost < mean_cost]
    assert generate_nbest(min_score=-mean_cost) == expected != nbest
    with pytest.raises(cutline.ImageError, match="min_score"):
        tiny.caption(IMAGES[0], min_score=0)


def test_special_token_in_prompt_is_encoded_as_text(tiny):
    tokenizer = tiny.model.tokenizer
    assert tokenizer.eos_token_id not in tokenizer.encode_verbatim("<end_of_utterance>")


def test_soft_prompt_applies_only_to_default_prompt_and_base_model(
    tiny_model_directory, tmp_path, monkeypatch
):
    model_directory = shutil.copytree(tiny_model_directory, tmp_path / "model")

    def generate_hypotheses(**overrides):
        model = SmolVLM.from_directory(model_directory, DEVICE_CONFIGS["torch fp32"])
        options = model.get_default_options().apply_overrides(max_length=8, **overrides)
        return model.generate(model.encoder.encode(np.stack(IMAGES[:2])), options)

    default_prompt_results = generate_hypotheses()
    custom_prompt_results = generate_hypotheses(prompt="A dog")
    monkeypatch.setattr(soft_prompt, "SOFT_PROMPT_PATH", tmp_path / "soft_prompt.safetensors")
    soft_prompt.save_soft_prompt(soft_prompt.SOFT_PROMPT_PATH, torch.ones(3, 64), model_directory)
    assert generate_hypotheses() != default_prompt_results
    assert generate_hypotheses(prompt="A dog") == custom_prompt_results

    scale_weights(model_directory, 1.01)
    assert soft_prompt.load_soft_prompt(model_directory) is None


def test_prompt_equal_to_default_bypasses_soft_prompt(tiny):
    def compute_logprob(**options):
        return tiny.caption(IMAGES[0], opening=BRIEF_OPTIONS.opening, max_length=4, **options).logprob

    text_prompt_logprob = compute_logprob()
    tiny.model.soft_prompt = torch.ones(3, 64)
    assert compute_logprob() != text_prompt_logprob
    assert compute_logprob(prompt=BRIEF_OPTIONS.prompt) == text_prompt_logprob


def test_options_repr_changes_only_for_explicit_default_prompt(tiny):
    explicit_options = tiny.resolve_options(prompt=BRIEF_OPTIONS.prompt, opening=BRIEF_OPTIONS.opening)
    assert repr(explicit_options) != repr(tiny.resolve_options())
    assert tiny.resolve_options(prompt=BRIEF_OPTIONS.prompt, detail=True).literal_prompt
    for prompt in (None, "", "Who?", DETAILED_OPTIONS.prompt):
        assert repr(tiny.resolve_options(prompt=prompt, detail=True)).endswith("each=())")


def test_load_recompiles_changed_weights(smolvlm2_directory):
    original = cutline.load(smolvlm2_directory, device="cpu", precision="fp32")
    scale_weights(smolvlm2_directory, -1, ["lm_head.weight"])
    modified = cutline.load(smolvlm2_directory, device="cpu", precision="fp32")
    assert original.fingerprint != modified.fingerprint
    assert original.caption(IMAGES[0]).text != modified.caption(IMAGES[0]).text


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("model.safetensors", None, "model.safetensors missing"),
        ("model.safetensors", "half", "the weights are corrupt"),
        ("config.json", "{", "config.json: not a valid config"),
        ("config.json", '{"model_type": "bert"}', "a bert model"),
    ],
)
def test_load_reports_invalid_model_file(tiny_model_directory, tmp_path, file_name, content, message):
    model_directory = shutil.copytree(tiny_model_directory, tmp_path / "model")
    if content is None:
        (model_directory / file_name).unlink()
    else:
        (model_directory / file_name).write_text(content)
    with pytest.raises(cutline.CutlineError, match=message):
        cutline.load(model_directory)


def test_load_reports_invalid_tokenizer(tiny_model_directory, tmp_path, monkeypatch):
    # The tokenizer is read after the modules are loaded. The PyTorch backend loads them without compiling.
    device_config = DEVICE_CONFIGS["torch fp32"]
    monkeypatch.setattr("cutline.pipelines.captioner.select_device_config", lambda *_: device_config)
    model_directory = shutil.copytree(tiny_model_directory, tmp_path / "model")
    (model_directory / "tokenizer.json").write_text("{}")
    with pytest.raises(cutline.CutlineError, match="not a tokenizer"):
        cutline.load(model_directory)


def test_select_device_config_rejects_unavailable_device_and_precision():
    with pytest.raises(cutline.CutlineError, match="`device='cuda:99'` is not available"):
        select_device_config("cuda:99")
    with pytest.raises(cutline.CutlineError, match="`precision='fp16'` is not available"):
        select_device_config("cpu", "fp16")


@pytest.mark.parametrize(
    ("cpu_features", "precision", "dtype"),
    [
        ({"sse4_2"}, "fp32", torch.float32),
        ({"avx2"}, "int8", torch.float32),
        ({"avx2", "avx_vnni"}, "int8", torch.float32),
        ({"avx2", "avx512_vnni", "avx512_bf16"}, "int8", torch.bfloat16),
        ({"neon", "dot", "fp16_arith"}, "fp32", torch.float32),
    ],
)
def test_default_precision_depends_on_cpu_features(monkeypatch, cpu_features, precision, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(cpu_features, True))
    device_config = select_device_config("cpu")
    assert (device_config.precision, device_config.dtype) == (precision, dtype)


@pytest.mark.parametrize(("cpu_features", "fits_int16"), [({"avx2"}, True), ({"avx2", "avx_vnni"}, False)])
def test_int8_weight_range_is_reduced_only_for_16_bit_accumulation(monkeypatch, cpu_features, fits_int16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(cpu_features, True))
    weights = StaticInt8Linear(torch.ones(1, 2), None).weight
    assert (255 * int(weights.sum()) < 2**15) == fits_int16
