from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from PIL import Image

from cutline.cli import main
from cutline.data.caption import Caption
from cutline.decoding.options import Options


class FakeCaptioner:
    """Returns `create_caption(image, options)` for each image, and records the image's name."""

    def __init__(self):
        self.load_count = 0
        self.captioned_names = []
        self.model = SimpleNamespace(unsupported_options={})
        self.create_caption = lambda image, options: Caption(f"A {image.stem}.")

    def load_model(self, *models, **device_options):
        self.load_count += 1
        return self

    def resolve_options(self, **overrides):
        return Options().apply_overrides(**overrides)

    def iter_caption_batches(self, images, options):
        for image in images:
            self.captioned_names.append(image.name)
            yield [replace(self.create_caption(image, options), file=image)]


@pytest.fixture
def captioner(monkeypatch):
    fake = FakeCaptioner()
    monkeypatch.setattr("cutline.pipelines.captioner.load", fake.load_model)
    return fake


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The directory `site`, with cat.png and img/dog.png. secret.png is outside it."""
    monkeypatch.chdir(tmp_path)
    Path("site/img").mkdir(parents=True)
    for name in ("site/cat.png", "site/img/dog.png", "secret.png"):
        Image.new("RGB", (8, 8), "red").save(name)
    return Path("site")


@pytest.fixture
def run_alt_text(site, captioner):
    def run_command(*arguments):
        return CliRunner().invoke(main, ["alt-text", *map(str, arguments)], catch_exceptions=False)

    return run_command


@pytest.fixture
def fill_page(site, run_alt_text):
    """Save a page in `site` and run `--write`. The result's `page` is the page's content afterwards."""

    def save_page_and_run(name, content, *arguments):
        (site / name).write_bytes(content.encode(errors="surrogateescape"))
        result = run_alt_text(site, "--write", *arguments)
        result.page = (site / name).read_bytes().decode(errors="surrogateescape")
        return result

    return save_page_and_run
