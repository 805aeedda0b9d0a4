import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from in_process_export import patch_exporter
from tiny_model import create_random_image, save_tiny_model

import cutline
from cutline.cli import main
from cutline.encoders.encoder import PretrainedImageEncoder


@pytest.fixture(autouse=True)
def use_shared_cache(shared_cache_directory, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(shared_cache_directory))
    patch_exporter(monkeypatch)


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny(tiny_model_directory):
    return cutline.load(tiny_model_directory, device="cpu", precision="fp32")


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """A directory with three images, inside the working directory."""
    monkeypatch.chdir(tmp_path)
    Path("photos/trip").mkdir(parents=True)
    for seed, name in enumerate(["a.jpg", "b.png", "trip/c.jpg"]):
        create_random_image(seed).save(f"photos/{name}")
    return Path("photos")


@pytest.fixture
def tiny_arguments(tiny_model_directory):
    return [
        "caption",
        "--model",
        str(tiny_model_directory),
        "--device",
        "cpu",
        "--precision",
        "fp32",
        "--max-length",
        "8",
    ]


@pytest.fixture
def caption(tiny_arguments, monkeypatch):
    """A function that runs `cutline caption` with the tiny model, and returns click's `Result`.

    `result.computed` is the number of encoded images. `result.rows` is the parsed JSON Lines output.
    """
    batch_sizes = []
    original_encode = PretrainedImageEncoder.encode

    def record_batch_size(self, pixels):
        batch_sizes.append(len(pixels))
        return original_encode(self, pixels)

    monkeypatch.setattr(PretrainedImageEncoder, "encode", record_batch_size)

    def run_command(*arguments, stdin=None):
        batch_sizes.clear()
        command = [*tiny_arguments, *map(str, arguments)]
        result = CliRunner().invoke(main, command, input=stdin, catch_exceptions=False)
        result.computed = sum(batch_sizes)
        result.rows = None
        if "jsonl" in command:
            result.rows = [json.loads(line) for line in result.stdout.splitlines()]
        return result

    return run_command
