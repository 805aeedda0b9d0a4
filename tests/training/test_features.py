"""Image encoders, the feature cache and word embeddings."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from synthetic_data import create_scene, save_scenes, save_tiny_encoder

from cutline import CutlineError, Options
from cutline.data.dataset import read_dataset
from cutline.encoders.encoder import DEFAULT_ENCODER, PretrainedImageEncoder
from cutline.encoders.feature_cache import FeatureCache
from cutline.encoders.features import ImageFeatures
from cutline.methods.attention.transformer import Transformer, TransformerConfig
from cutline.retrieval.word_embeddings import compute_word_embeddings
from cutline.runtime.device import DeviceConfig, select_device_config
from cutline.runtime.transformers_loading import load_pretrained
from cutline.storage.hub import resolve_model_directory
from cutline.text.vocabulary import Vocabulary

TORCH_FP32 = DeviceConfig(torch.device("cpu"), "fp32", use_openvino=False)
SAMPLES_DIRECTORY = Path(__file__).parents[2] / "samples"


@pytest.fixture(scope="module")
def siglip_encoder():
    return PretrainedImageEncoder.from_directory(resolve_model_directory(DEFAULT_ENCODER), TORCH_FP32)


def encode_images(encoder, *images):
    return encoder.encode([encoder.preprocess_image(image) for image in images])


@pytest.mark.parametrize("model_type", ["siglip_vision_model", "vit", "dinov2", "resnet"])
def test_features_match_transformers_output_pooled_to_grid(model_type, tmp_path):
    encoder = PretrainedImageEncoder.from_directory(save_tiny_encoder(tmp_path, model_type), TORCH_FP32)
    features = ImageFeatures.from_packed(encode_images(encoder, create_scene(0).image))

    pixels = torch.tensor(encoder.preprocess_image(create_scene(0).image)) / 255
    pixel_values = ((pixels - torch.tensor([0.5, 0.45, 0.5])) / torch.tensor([0.5, 0.5, 0.4])).permute(
        2, 0, 1
    )
    output = transformers.AutoModel.from_pretrained(tmp_path).requires_grad_(False)(pixel_values[None])
    feature_map = output.last_hidden_state
    pooled = output.pooler_output.flatten(1)
    if model_type in ("vit", "dinov2"):
        pooled = feature_map[:, 0]
        feature_map = feature_map[:, 1:]
    if model_type != "resnet":
        feature_map = feature_map.mT.unflatten(2, (int(feature_map.shape[1] ** 0.5), -1))
    for dimension in (2, 3):  # Make each dimension divisible by 7, so that pooling is exact.
        feature_map = feature_map.repeat_interleave(7, dimension)
    grid = torch.nn.functional.adaptive_avg_pool2d(feature_map, 7).flatten(2).mT
    torch.testing.assert_close((features.pooled, features.regions), (pooled, grid), atol=1e-4, rtol=1e-4)
    assert (7 * features.boxes[0, 9]).tolist() == pytest.approx([2, 1, 3, 2])


def test_encoder_rejects_unsupported_model_type(pretrained):
    with pytest.raises(CutlineError, match="must be SigLIP, DINOv2"):
        PretrainedImageEncoder.from_directory(pretrained, TORCH_FP32)


def test_detr_detects_cup_without_timm_and_compiles(compiling):
    directory = resolve_model_directory("facebook/detr-resnet-50")
    image = SAMPLES_DIRECTORY / "coffee.jpg"
    expected = encode_images(PretrainedImageEncoder.from_directory(directory, TORCH_FP32), image)
    actual = encode_images(PretrainedImageEncoder.from_directory(directory, compiling), image)
    torch.testing.assert_close(actual[:, :4], expected[:, :4], atol=0.01, rtol=0.01)
    features = ImageFeatures.from_packed(expected)
    assert features.regions.shape == (1, 36, 2048)
    assert 10 <= features.region_mask.sum() < 36
    cup_box = torch.tensor([0.28, 0.04, 0.69, 0.76])
    assert (features.boxes[0, :3] - cup_box).abs().amax(1).min() < 0.06


def test_compiled_default_encoder_matches_fp32(compiling, siglip_encoder):
    images = sorted(SAMPLES_DIRECTORY.glob("*.jpg"))
    device_config = DeviceConfig(compiling.device, select_device_config("cpu").precision, use_openvino=True)
    compiled_encoder = PretrainedImageEncoder.from_directory(siglip_encoder.directory, device_config)
    expected = ImageFeatures.from_packed(encode_images(siglip_encoder, *images))
    actual = ImageFeatures.from_packed(encode_images(compiled_encoder, *images))
    assert torch.cosine_similarity(expected.pooled, actual.pooled, dim=-1).min() > 0.999
    assert torch.cosine_similarity(expected.regions, actual.regions, dim=-1).median() > 0.999
    # Features must not depend on the batch, or a run killed while encoding would resume to other weights.
    assert torch.equal(encode_images(compiled_encoder, images[1])[0, 1:, :-4], actual.regions[1])


@pytest.fixture
def fill_cache(encoder, tmp_path, monkeypatch):
    """Caches a directory's images and checks all their features. Returns the number of cache misses."""
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "cache"))

    def cache_images(directory, encoder_directory=encoder):
        image_encoder = PretrainedImageEncoder.from_directory(encoder_directory, TORCH_FP32)
        cache = FeatureCache(image_encoder)
        images = {example.digest: example.image for example in read_dataset(directory).examples}
        miss_count = len(list(cache.encode_and_store(cache.find_missing(images))))
        expected = encode_images(image_encoder, *(image.read_bytes() for image in images.values()))
        torch.testing.assert_close(cache.read_features(list(images)).float(), expected, atol=1e-3, rtol=1e-3)
        return miss_count

    return cache_images


def test_feature_cache_is_keyed_by_content_and_encoder(fill_cache, tmp_path):
    directory = save_scenes(tmp_path / "a", range(20))
    assert fill_cache(directory) == 20
    assert fill_cache(shutil.copytree(directory, tmp_path / "moved")) == 0
    create_scene(99).image.save(directory / "0003.png")
    assert fill_cache(directory) == 1
    assert fill_cache(directory, save_tiny_encoder(tmp_path / "other", seed=1)) == 20


@pytest.mark.parametrize("file_name", ["rows", "keys"])
def test_truncated_feature_cache_loses_only_last_row(fill_cache, tmp_path, file_name):
    directory = save_scenes(tmp_path / "a", range(20))
    fill_cache(directory)
    [file] = tmp_path.glob(f"cache/features/*/{file_name}")
    file.write_bytes(file.read_bytes()[:-5])
    assert fill_cache(save_scenes(directory, range(20, 22))) == 3
    assert fill_cache(directory) == 0


def test_feature_cache_checks_free_disk_space(fill_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=1000))
    with pytest.raises(CutlineError, match="set CUTLINE_CACHE"):
        fill_cache(save_scenes(tmp_path / "a", range(2)))


def test_word_prior_favors_words_that_match_image(siglip_encoder):
    words = ["cat", "coffee", "rocket"]
    vocabulary = Vocabulary.from_captions([*words, "猫"])
    network = Transformer(TransformerConfig(hidden_size=8, num_heads=1), vocabulary, siglip_encoder)
    network.eval().requires_grad_(False)
    features = encode_images(siglip_encoder, *(SAMPLES_DIRECTORY / f"{word}.jpg" for word in words))
    network.feature_norm.fit(ImageFeatures.from_packed(features))
    network.word_prior.set_word_embeddings(compute_word_embeddings(vocabulary.tokens, siglip_encoder))
    for weight in (*network.lm_head.parameters(), network.word_prior.projection.weight):
        weight.zero_()
    assert [hypothesis.text for [hypothesis] in network.generate(features, Options(max_length=1))] == words
    assert not network.word_prior.word_embeddings[vocabulary.encode_with_unknown("猫")].any()


def test_load_pretrained_disables_hub_kernels(encoder):
    assert not load_pretrained(transformers.AutoModel, encoder, torch.float32).use_kernels
