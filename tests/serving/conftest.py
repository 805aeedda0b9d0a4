import base64
import io
import os
from functools import cache

import httpx2
import pytest
from browser import chromium, page, serve_app  # noqa: F401
from isolation import isolated_environment  # noqa: F401
from synthetic_data import create_scene, save_scenes, save_style_corpus, save_tiny_encoder
from tiny_model import save_tiny_model

import cutline
from cutline.apps.server import create_app

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # MarkItDown imports onnxruntime, which would report its use.

CPU_FP32 = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="session")
def model_root(tmp_path_factory):
    """Model fixtures are module-scoped, like `isolated_environment`. `cache` shares them across modules."""
    return tmp_path_factory.mktemp("serving")


@pytest.fixture(scope="module")
@cache
def encoder_directory(model_root):
    return save_tiny_encoder(model_root / "encoder")


@pytest.fixture(scope="module")
@cache
def pretrained_captioner(model_root):
    return cutline.load(save_tiny_model(model_root / "pretrained"), **CPU_FP32)


@pytest.fixture(scope="module")
@cache
def trained_captioner(encoder_directory, model_root):
    """A model named "mats", whose style "funny" ends captions with "plotting mischief"."""
    scene_directory = save_scenes(model_root / "scenes", range(24))
    style_corpus = save_style_corpus(model_root, "funny", " plotting mischief", scene_directory, paired=True)
    settings = {"width": 24, "steps": 90, "batch_size": 8, "learning_rate": 0.03, "validation_images": 2}
    cutline.train(
        scene_directory,
        model_root / "mats",
        method="style-factual",
        encoder=encoder_directory,
        style={"funny": style_corpus},
        **settings,
        **CPU_FP32,
    )
    return cutline.load(model_root / "mats", **CPU_FP32)


@pytest.fixture(scope="module")
def url(trained_captioner, pretrained_captioner):
    with serve_app(create_app({"mats": trained_captioner, "tiny/vlm": pretrained_captioner})) as server_url:
        yield server_url


@pytest.fixture(scope="module")
def http_client():
    with httpx2.Client(trust_env=False, verify=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def create_png():
    def encode_scene(seed=0):
        content = io.BytesIO()
        create_scene(seed).image.save(content, "PNG")
        return content.getvalue()

    return encode_scene


@pytest.fixture(scope="module")
def create_data_uri(create_png):
    return lambda seed=0: f"data:image/png;base64,{base64.b64encode(create_png(seed)).decode()}"
