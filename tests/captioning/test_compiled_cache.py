"""The cache of compiled networks: corruption, its key, and read-only or full disks."""

import os
import shutil
import sys
import tarfile
from pathlib import Path

import joblib
import pytest
import torch
from docs.tiny_hub import save_detr, save_siglip
from format1_fixtures import FIXTURE_DIRECTORY
from tiny_model import create_random_image

import cutline
from cutline.encoders import backbones
from cutline.models.pretrained import modeling
from cutline.retrieval import text_tower
from cutline.runtime import export, openvino_backend
from cutline.runtime.device import select_device_config
from cutline.runtime.sessions import ModuleSpec, TensorSpec
from cutline.storage import manifest
from cutline.utils import filesystem

SMOLVLM_BUILDER = "cutline.models.pretrained.modeling:build_modules"


def caption_image(model_directory):
    captioner = cutline.load(model_directory, device="cpu", precision="fp32")
    caption = captioner.caption(create_random_image(0), max_length=6)
    return caption.text, caption.score


@pytest.fixture(scope="module")
def reference(tiny_model_directory, shared_cache_directory):
    """The expected caption, and a valid cache entry."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLINE_CACHE", str(shared_cache_directory))
        key = openvino_backend._compute_entry_key(
            SMOLVLM_BUILDER, tiny_model_directory, select_device_config("cpu", "fp32")
        )
        return caption_image(tiny_model_directory), shared_cache_directory / "compiled" / key


@pytest.fixture
def compilations(reference, monkeypatch):
    """Replace the exporter with a copy of the reference entry. Returns the entries that were requested."""
    entries = []

    def copy_entry(builder, model_directory, device_config, entry):
        entries.append(entry)
        shutil.copytree(reference[1], entry)

    monkeypatch.setattr(openvino_backend, "_compile_entry", copy_entry)
    return entries


@pytest.fixture
def entry(reference, use_shared_cache, tmp_path, monkeypatch):
    """A private copy of the reference entry, with current stamps."""
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "cache"))
    entry = shutil.copytree(reference[1], tmp_path / "cache/compiled" / reference[1].name)
    manifest.verify_files(entry / "networks", ["vision", "language", "head"])
    return entry


def overwrite_with_zeros(file):
    """Zero 16 kB, and keep the size and mtime."""
    status = file.stat()
    with file.open("r+b") as stream:
        stream.seek(status.st_size // 2)
        stream.write(bytes(16_384))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate_file(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize(
    ("pattern", "corrupt"),
    [
        ("vision.b*", overwrite_with_zeros),
        ("vision.b*", Path.unlink),
        ("language.b*", truncate_file),
        ("manifest.json", truncate_file),
        ("manifest.json", Path.unlink),
    ],
)
def test_corrupt_entry_is_compiled_again(
    tiny_model_directory, reference, entry, compilations, caplog, pattern, corrupt
):
    [file] = entry.glob(f"networks/{pattern}")
    corrupt(file)
    assert caption_image(tiny_model_directory) == reference[0]
    assert compilations == [entry]
    assert str(file) in caplog.text


def test_warm_start_hashes_no_network(tiny_model_directory, entry, compilations, monkeypatch):
    hashed_files = []
    compute_checksum = manifest.compute_checksum

    def record_checksum(file):
        hashed_files.append(file)
        return compute_checksum(file)

    monkeypatch.setattr(manifest, "compute_checksum", record_checksum)
    [file] = entry.glob("networks/vision.b*")
    os.utime(file, (0, 0))
    caption_image(tiny_model_directory)
    caption_image(tiny_model_directory)
    assert (hashed_files, compilations) == ([file], [])


def test_valid_entry_needs_no_write_access(tiny_model_directory, reference, entry, compilations, monkeypatch):
    def raise_read_only_error(*arguments):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(manifest, "write_atomically", raise_read_only_error)
    for file in entry.glob("networks/*"):
        file.chmod(0o444)  # This changes ctime, so the manifest's stamps are stale.
    assert caption_image(tiny_model_directory) == reference[0]
    assert (list(entry.parent.iterdir()), compilations) == ([entry], [])


def test_unwritable_cache_compiles_to_temporary_directory(
    tiny_model_directory, reference, compilations, tmp_path, monkeypatch, caplog
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "file/cache"))
    assert caption_image(tiny_model_directory) == reference[0]
    assert [entry.parent for entry in compilations] == [filesystem.get_writable_cache_directory("compiled")]
    assert "for this run only" in caplog.text


def test_cpu_quota_limits_openvino_threads(tiny_model_directory, entry, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    loaded = openvino_backend.load_compiled_networks(
        SMOLVLM_BUILDER, tiny_model_directory, select_device_config("cpu", "fp32"), ["head"]
    )
    assert loaded["head"]._model.get_property("INFERENCE_NUM_THREADS") == 1


def test_failed_graph_write_names_file(tmp_path):
    spec = ModuleSpec(torch.nn.Linear(2, 2), (TensorSpec((1, 2)),))
    graph = tmp_path / "vision.xml"
    graph.with_suffix(".bin").mkdir()
    with pytest.raises(cutline.CutlineError, match=r"vision\.xml: the write failed .* MB free"):
        export._save_graph(spec, select_device_config("cpu", "fp32"), graph)


def extract_format_1_adapter(output_directory):
    """Loading this adapter also runs the format migration."""
    with tarfile.open(FIXTURE_DIRECTORY / "format1.tar.xz") as archive:
        for member in archive:
            if member.name.startswith("models/adapter/"):
                file = output_directory / member.name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.extractfile(member).read())
    return output_directory / "models/adapter"


def list_executed_source_files(build_modules, directory):
    """Return the package's files that run while the modules are built, quantized and called."""
    file_names = set()
    sys.setprofile(lambda frame, *_: file_names.add(frame.f_code.co_filename))
    try:
        for spec in build_modules(directory, "auto").values():
            spec.quantize()
            spec.module(*(input_spec.create_zeros(2) for input_spec in spec.inputs + spec.kv_cache))
    finally:
        sys.setprofile(None)
    package_directory = Path(cutline.__file__).parent
    return {Path(name) for name in file_names if Path(name).is_relative_to(package_directory)}


def test_cache_key_covers_every_executed_source_file(tiny_model_directory, tmp_path):
    save_siglip(tmp_path / "siglip")
    save_detr(tmp_path / "detr")
    for build_modules, directory in [
        (modeling.build_modules, tiny_model_directory),
        (modeling.build_merged_modules, extract_format_1_adapter(tmp_path)),
        (backbones.build_feature_extractor, tmp_path / "detr"),
        (backbones.build_detector, tmp_path / "detr"),
        (text_tower.build_text_tower, tmp_path / "siglip"),
    ]:
        executed_files = list_executed_source_files(build_modules, directory)
        assert len(executed_files) > 1
        assert executed_files <= set(openvino_backend.list_source_files(f"{build_modules.__module__}:build"))
    bundled_weights = modeling.BUNDLED_STYLE_ADAPTERS_DIRECTORY / "model.safetensors"
    assert bundled_weights in openvino_backend.list_source_files(SMOLVLM_BUILDER)


def test_cache_key_changes_with_source_and_bundled_weights(tiny_model_directory, tmp_path, monkeypatch):
    source = tmp_path / "source.py"
    monkeypatch.setattr(openvino_backend, "list_source_files", lambda builder: [source])
    device_config = select_device_config("cpu", "fp32")
    keys = set()
    for text in ("before", "after"):
        source.write_text(text)
        keys.add(openvino_backend._compute_entry_key(SMOLVLM_BUILDER, tmp_path, device_config))
    shutil.copytree(tiny_model_directory, tmp_path / "encoder")
    keys.add(openvino_backend._compute_entry_key(SMOLVLM_BUILDER, tmp_path, device_config))
    assert len(keys) == 3
