"""The keys of journals, `bulk` output and feature caches have the values that version 0.1.0 computed."""

import hashlib
import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
from click.testing import CliRunner
from format1_fixtures import CPU_FP32

import cutline
from cutline.cli import main

DEVICE_KEY = "Hardware(device=device(type='cpu'), precision='fp32', compiled=False)"
OPTIONS_KEY = (
    "Options(prompt='', beam=3, n=1, best=False, length_penalty=0.5, min_score=None, lookahead=0.0, "
    "temperature=None, top_k=None, top_p=None, seed=None, min_length=1, max_length=20, sentences=0, "
    "no_repeat=0, ban=(), opening=(), keyword=(), keywords='', style='', emphasis=0.0, box=(), regions=0, "
    "paragraph=False, each=())"
)


def compute_key(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def compute_fingerprint(directory):
    """It depends on absolute paths and modification times, so no fixture can store it."""
    files = sorted([*Path(directory).glob("*.json"), *Path(directory).glob("*.safetensors")])
    return compute_key(
        repr([(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    )


def compute_captioner_fingerprint(model_directory):
    return f"{compute_fingerprint(model_directory)} {DEVICE_KEY} 1"


def read_rows(report):
    return [json.loads(line) for line in report.read_text().splitlines()]


def test_options_key_is_unchanged():
    assert cutline.Options(beam=3, length_penalty=0.5, max_length=20).serialize() == OPTIONS_KEY


@pytest.mark.parametrize("name", [field.name for field in fields(cutline.Options)])
def test_options_key_depends_on_field(name):
    options = cutline.Options()
    object.__setattr__(options, name, "changed")
    assert options.serialize() != cutline.Options().serialize()


def test_captioner_fingerprint_is_unchanged():
    captioner = cutline.load("models/show-tell", rerank="models/alignment", **CPU_FP32)
    scorer_key = compute_key(f"({compute_fingerprint('models/alignment')!r}, {DEVICE_KEY}, False)")
    assert captioner.fingerprint == f"{compute_captioner_fingerprint('models/show-tell')} {scorer_key}"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("show-tell", "'cutline.vision.towers:build', 56, <Resampling.BICUBIC: 3>"),
        ("sca-cnn-resnet", "'cutline.vision.towers:build_inside', 224, <Resampling.BICUBIC: 3>"),
        ("adapter", "'cutline.methods.smolvlm.networks:build', 32, <Resampling.LANCZOS: 1>"),
    ],
)
def test_encoder_fingerprint_is_unchanged(name, expected):
    encoder = cutline.load(f"models/{name}", **CPU_FP32).model.encoder
    fingerprint = compute_fingerprint(f"models/{name}/encoder")
    assert encoder.fingerprint == compute_key(f"({fingerprint!r}, {expected}, {DEVICE_KEY}, 1)")


def test_caption_resumes_from_stored_journal(archive_root, copy_directory, tmp_path, monkeypatch):
    model_directory = archive_root / "models/show-tell"
    settings_key = compute_key(f"({compute_captioner_fingerprint(model_directory)!r}, {OPTIONS_KEY})")
    journal = Path(".report.jsonl.cutline").read_text()
    journal = journal.replace("@ROOT@", tmp_path.as_posix()).replace("@SETTINGS@", settings_key)
    report = Path(shutil.copy("report.jsonl", tmp_path))
    expected = [row["caption"] for row in read_rows(report)]
    # The model cannot generate this text, so it reaches the report only if the journal's row is reused.
    (tmp_path / ".report.jsonl.cutline").write_text(journal.replace(expected[0], "From the journal.", 1))
    images = copy_directory("images")
    shutil.copy(images / "1001.png", images / "2000.png")
    monkeypatch.chdir(tmp_path)

    arguments = ["caption", "images", "--model", str(model_directory), "-o", report.name]
    result = CliRunner().invoke(main, [*arguments, "--device", "cpu", "--precision", "fp32"])

    assert result.exit_code == 0, result.output
    assert [row["caption"] for row in read_rows(report)] == ["From the journal.", *expected[1:], expected[1]]
