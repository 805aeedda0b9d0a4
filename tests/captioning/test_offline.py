"""Run Cutline in subprocesses, and check for network connections, unexpected files and slow imports."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from tiny_model import create_random_image

import cutline
from cutline.storage.hub import resolve_model_directory

# Blocks and logs network access in every Python process of a run, including the exporter.
SITECUSTOMIZE = """
import os, sys

def block_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        with open(os.environ["CONNECTIONS"], "a") as log:
            print(event, arguments, file=log)
        raise OSError("no network")

sys.addaudithook(block_network)
"""


@pytest.fixture
def run_python(tmp_path):
    """Runs Python with an empty home directory, no CI variable and no network."""
    (tmp_path / "home").mkdir()
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    create_random_image(0).save(tmp_path / "a.jpg")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path / "home"),
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(cutline.__file__).parents[1])]),
        "CONNECTIONS": str(tmp_path / "connections"),
    }

    def run_process(*arguments, **variables):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True
        )

    return run_process


def test_first_run_makes_no_connection_and_writes_only_to_cache(run_python, tmp_path, tiny_model_directory):
    repository = tmp_path / "hub/models--maker--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    (repository / "snapshots").mkdir()
    (repository / "snapshots" / ("0" * 40)).symlink_to(tiny_model_directory)
    command = ["-m", "cutline", "caption", "a.jpg", "--model", "maker/tiny", "--device", "cpu"]
    variables = {"HF_HUB_CACHE": str(repository.parent), "CUTLINE_CACHE": str(tmp_path / "cache")}

    first_run = run_python(*command, **variables)
    assert (first_run.returncode, first_run.stderr) == (
        0,
        "Compiling the model for this CPU. This happens once.\n",
    )
    assert not (tmp_path / "connections").exists()
    assert list((tmp_path / "home").iterdir()) == []

    second_run = run_python("-X", "importtime", *command, **variables)
    assert second_run.stdout == first_run.stdout
    assert "transformers" not in second_run.stderr


def test_cached_snapshot_downloads_missing_tokenizer_once(tmp_path, tiny_model_directory, monkeypatch):
    snapshot = tmp_path / "models--maker--tiny/snapshots" / ("0" * 40)
    shutil.copytree(tiny_model_directory, snapshot, ignore=shutil.ignore_patterns("tokenizer.json"))
    requests = []

    def download_file(name, file, revision):
        requests.append((name, file, revision))
        shutil.copy(tiny_model_directory / file, snapshot)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    assert [resolve_model_directory("maker/tiny", snapshot.name) for _ in range(2)] == [snapshot] * 2
    assert requests == [("maker/tiny", "tokenizer.json", snapshot.name)]


def test_uncached_model_without_network_reports_failed_download(run_python):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        result = run_python(
            "-m",
            "cutline",
            "caption",
            "a.jpg",
            HF_ENDPOINT=f"http://127.0.0.1:{unused_socket.getsockname()[1]}",
        )
    assert result.returncode == 2
    assert "no copy on this machine, and the download failed" in result.stderr
    assert "Traceback" not in result.stderr


def test_help_imports_no_slow_library(run_python):
    result = run_python("-X", "importtime", "-m", "cutline", "caption", "--help")
    assert "--beam" in result.stdout
    assert not any(name in result.stderr for name in ("numpy", "torch", "PIL"))
