import json
from pathlib import Path

import pytest
from browser import chromium, page  # noqa: F401
from click.testing import CliRunner
from PIL import Image

from cutline.cli import main


@pytest.fixture
def run_rate():
    def invoke_command(arguments, exit_code=0):
        result = CliRunner().invoke(main, ["rate", *arguments.split()], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return invoke_command


@pytest.fixture
def write_inputs(tmp_path, monkeypatch):
    """Write images, two systems' results and references, each with a different format and typography.

    The second word of a caption identifies its author: "good" is alpha, "poor" is beta, "human" a reference.
    """
    monkeypatch.chdir(tmp_path)

    def write_files(image_count, reference_count=5):
        indices = range(image_count)
        for index in indices:
            Image.new("RGB", (24, 16), "teal").save(f"{index}.jpg", comment="a JPEG comment")
        alpha_rows = [{"file": f"{index}.jpg", "caption": f"A good view, of {index}."} for index in indices]
        Path("alpha.jsonl").write_text("\n".join(map(json.dumps, alpha_rows)))
        beta_lines = [f"{index}.jpg,a poor view of {index}\n" for index in indices]
        Path("beta.csv").write_text("file,caption\n" + "".join(beta_lines))
        reference_lines = [
            f"{index}.jpg#{number}\tA human view {number} of {index} .\n"
            for index in indices
            for number in range(reference_count)
        ]
        Path("refs.txt").write_text("".join(reference_lines))

    return write_files


@pytest.fixture
def create_study(write_inputs, run_rate):
    def build_study(image_count, options="", reference_count=5):
        write_inputs(image_count, reference_count)
        run_rate(f"new alpha.jsonl beta.csv refs.txt {options}")
        return Path("study.db")

    return build_study
