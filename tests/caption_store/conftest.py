"""Runs the commands on a fake model, since these tests concern files and not captions."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from fake_captioner import FakeCaptioner
from PIL import Image

from cutline.cli import main


@pytest.fixture
def captioner(monkeypatch):
    fake = FakeCaptioner()
    monkeypatch.setitem(
        sys.modules, "cutline.pipelines.captioner", SimpleNamespace(load=lambda *_, **__: fake)
    )
    return fake


@pytest.fixture
def create_images(tmp_path, monkeypatch):
    """Returns a function that creates distinct images in the working directory."""
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    widths = iter(range(8, 1000))

    def create_files(*names, **save_options):
        for path in map(Path, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (next(widths), 8)).save(path, **save_options)

    return create_files


@pytest.fixture
def photos(create_images):
    create_images("photos/a.jpg", "photos/b.jpg", "photos/c.jpg")
    return Path("photos")


@pytest.fixture
def run_cli(captioner):
    """Returns a function that runs `cutline`. Its result also lists the images that the model saw."""

    def run_command(*arguments):
        captioner.captioned_names.clear()
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        result.captioned_names = list(captioner.captioned_names)
        return result

    return run_command


@pytest.fixture
def read_rows():
    return lambda path: [json.loads(line) for line in Path(path).read_text().splitlines()]
