"""Model names, downloads and offline use, against a mock hub."""

import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from docs.tiny_hub import save_detr, save_siglip
from huggingface_hub import constants, hf_api, hf_hub_download, snapshot_download
from isolation import isolated_environment  # noqa: F401
from mock_hub import GATED_MESSAGE, serve_mock_hub
from synthetic_data import save_scenes, save_tiny_encoder

import cutline
from cutline.cli import main
from cutline.encoders.encoder import DEFAULT_ENCODER
from cutline.encoders.object_detector import DEFAULT_DETECTOR
from cutline.models.pretrained.smolvlm import DEFAULT_MODEL
from cutline.storage.fingerprint import compute_model_fingerprint
from cutline.storage.hub import resolve_model_directory
from cutline.storage.snapshots import PINNED_REVISIONS
from cutline.utils.filesystem import compute_cache_key

OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Point the hub client at a mock server and an empty cache."""
    monkeypatch.chdir(tmp_path)
    with serve_mock_hub() as hub:
        url_template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    """A directory with images, SigLIP, DETR, and a trained model that bundles its encoder."""
    directory = tmp_path_factory.mktemp("assets")
    save_siglip(directory / "siglip")
    save_detr(directory / "detr")
    images = save_scenes(directory / "images", range(12))
    encoder = save_tiny_encoder(directory / "encoder")
    cutline.train(images, directory / "trained", method="ngram", encoder=encoder, device="cpu")
    return directory


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def disable_network():
    """The `hub` fixture restores the setting."""
    constants.HF_HUB_OFFLINE = True


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("models/x.gguf", "GGUF is not supported"),
        ("maker/Model-GGUF", "GGUF is not supported"),
        ("runs/quantized", "GGUF is not supported"),
        ("runs/quantized/x.gguf", "GGUF is not supported"),
        ("runs/notes", "this is a file"),
        ("runs/mistyped", "the directory runs exists"),
        ("mistyped", "no such model directory"),
        ("models/mistyped", "no such model directory"),
        ("weights/model.safetensors", "no such model directory"),
        ("./maker/model", "no such model directory"),
        ("maker/model/", "no such model directory"),
        ("~/model", "no such model directory"),
        (Path("maker/model"), "no such model directory"),
    ],
)
def test_local_path_is_not_sent_to_hub(hub, name, message):
    Path("runs/quantized").mkdir(parents=True)
    Path("runs/quantized/x.gguf").touch()
    Path("runs/notes").touch()
    with pytest.raises(cutline.CutlineError, match=message):
        resolve_model_directory(name)
    assert hub.requests == []


@pytest.mark.parametrize(
    "command",
    [
        "caption {images} --model",
        "caption {images} --model {trained} --rerank",
        "train {images} --out out --encoder",
        "train {images} --out out --from",
        "search {images} --model",
        "match {images} --model",
        "download",
    ],
)
def test_model_option_refuses_gguf(hub, assets, command):
    arguments = [
        word.format(images=assets / "images", trained=assets / "trained") for word in command.split()
    ]
    result = run_command(*arguments, "models/x.gguf")
    assert (result.exit_code, hub.requests) == (2, [])
    assert "models/x.gguf: GGUF is not supported" in result.stderr


def test_local_directory_does_not_shadow_built_in_model(hub, assets):
    hub.add_commit(DEFAULT_DETECTOR, assets / "detr", PINNED_REVISIONS[DEFAULT_DETECTOR])
    Path("facebook").mkdir()
    assert resolve_model_directory(DEFAULT_DETECTOR).name == PINNED_REVISIONS[DEFAULT_DETECTOR]


@pytest.mark.parametrize(
    "absent_file", ["model.safetensors", "vocabulary.json", "splits.json", "encoder/model.safetensors"]
)
def test_partial_trained_model_is_completed(hub, assets, absent_file):
    hub.add_commit("maker/trained", assets / "trained")
    snapshot = Path(snapshot_download("maker/trained", ignore_patterns=[absent_file]))
    assert not (snapshot / absent_file).exists()
    assert cutline.load("maker/trained", device="cpu").caption(assets / "images/0000.png").text
    assert (snapshot / absent_file).read_bytes() == (assets / "trained" / absent_file).read_bytes()


def test_gated_model_error_has_hub_explanation(hub, tiny_model_directory):
    hub.add_commit("maker/gated", tiny_model_directory)
    hub.gated_names.add("maker/gated")
    with pytest.raises(cutline.CutlineError, match=f"is gated.*{GATED_MESSAGE}.*HF_TOKEN"):
        resolve_model_directory("maker/gated")


def test_unknown_or_unsupported_repository_is_reported(hub, tmp_path):
    with pytest.raises(cutline.CutlineError, match="no such model on the hub"):
        resolve_model_directory("maker/unknown")
    (tmp_path / "pickled").mkdir()
    for name in ("config.json", "preprocessor_config.json", "pytorch_model.bin"):
        (tmp_path / "pickled" / name).write_text("{}")
    hub.add_commit("maker/pickled", tmp_path / "pickled")
    with pytest.raises(cutline.CutlineError, match=r"repository has no model\.safetensors"):
        resolve_model_directory("maker/pickled")


@pytest.mark.parametrize("absent_file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_moved_main_loads_complete_snapshot_offline(hub, tiny_model_directory, absent_file):
    hub.add_commit("maker/tiny", tiny_model_directory, OLD_COMMIT)
    complete_snapshot = resolve_model_directory("maker/tiny")
    hub.add_commit("maker/tiny", tiny_model_directory, NEW_COMMIT)
    snapshot_download("maker/tiny", ignore_patterns=[absent_file])
    disable_network()
    assert resolve_model_directory("maker/tiny") == complete_snapshot


def test_recorded_revision_is_never_substituted(hub, tiny_model_directory):
    hub.add_commit("maker/tiny", tiny_model_directory, OLD_COMMIT)
    resolve_model_directory("maker/tiny")
    disable_network()
    with pytest.raises(cutline.CutlineError, match=f"cutline download maker/tiny@{NEW_COMMIT}"):
        resolve_model_directory("maker/tiny", NEW_COMMIT)


def test_every_built_in_model_is_pinned():
    assert PINNED_REVISIONS.keys() == {DEFAULT_MODEL, DEFAULT_ENCODER, DEFAULT_DETECTOR}


def test_pinned_revision_is_preferred_to_main(hub, tiny_model_directory):
    hub.add_commit(DEFAULT_MODEL, tiny_model_directory, PINNED_REVISIONS[DEFAULT_MODEL])
    hub.add_commit(DEFAULT_MODEL, tiny_model_directory, NEW_COMMIT)
    assert resolve_model_directory(DEFAULT_MODEL).name == PINNED_REVISIONS[DEFAULT_MODEL]
    snapshot_download(DEFAULT_MODEL)
    assert resolve_model_directory(DEFAULT_MODEL).name == PINNED_REVISIONS[DEFAULT_MODEL]


def test_mirror_without_pinned_revision_serves_main(hub, tiny_model_directory, caplog):
    hub.add_commit(DEFAULT_MODEL, tiny_model_directory, NEW_COMMIT)
    assert resolve_model_directory(DEFAULT_MODEL).name == NEW_COMMIT
    assert "does not serve revision" in caplog.text


def test_cached_main_keeps_fingerprint_without_requests(hub, tiny_model_directory):
    hub.add_commit(DEFAULT_MODEL, tiny_model_directory, PINNED_REVISIONS[DEFAULT_MODEL])
    hub.add_commit(DEFAULT_MODEL, tiny_model_directory, OLD_COMMIT)
    snapshot = Path(snapshot_download(DEFAULT_MODEL))
    files = sorted(snapshot.iterdir())
    expected = compute_cache_key(
        [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    )
    hub.requests.clear()
    assert resolve_model_directory(DEFAULT_MODEL) == snapshot
    assert (compute_model_fingerprint(snapshot), hub.requests) == (expected, [])


@pytest.mark.parametrize("use_suggested_command", [False, True])
def test_download_fetches_encoder_of_trained_model(hub, assets, use_suggested_command):
    hub.add_commit("maker/encoder", assets / "encoder", OLD_COMMIT)
    cutline.train(assets / "images", "trained", method="ngram", encoder="maker/encoder", device="cpu")
    hub.add_commit("maker/encoder", assets / "siglip", NEW_COMMIT)
    shutil.rmtree(constants.HF_HUB_CACHE)
    caption_arguments = ["caption", assets / "images/0000.png", "--model", "trained"]
    disable_network()
    failed_result = run_command(*caption_arguments)
    assert failed_result.exit_code == 2
    suggested_model = re.search(r"`cutline download (\S+)`", failed_result.stderr)[1]

    constants.HF_HUB_OFFLINE = False
    assert run_command("download", suggested_model if use_suggested_command else "trained").exit_code == 0
    disable_network()
    assert run_command(*caption_arguments).exit_code == 0


def test_download_extras_enables_every_feature_offline(hub, assets, tiny_model_directory):
    directories = {
        DEFAULT_MODEL: tiny_model_directory,
        DEFAULT_ENCODER: assets / "siglip",
        DEFAULT_DETECTOR: assets / "detr",
    }
    for name, directory in directories.items():
        hub.add_commit(name, directory, PINNED_REVISIONS[name])
    assert len(run_command("download", "--extras").stdout.splitlines()) == 3
    disable_network()
    caption_arguments = ["caption", assets / "images/0000.png", "--max-length", 4]
    for arguments in (
        [*caption_arguments, "--regions", 1],
        [*caption_arguments, "--rerank", "siglip"],
        ["search", assets / "images", "a dog"],
        ["match", assets / "images", "--model", "siglip"],
        ["download", "--extras"],
    ):
        result = run_command(*arguments)
        assert result.exit_code == 0 and result.stdout, result.stderr


def test_offline_error_names_download_command():
    disable_network()
    with pytest.raises(cutline.CutlineError, match=f"`cutline download {DEFAULT_DETECTOR}`, or .* --extras`"):
        resolve_model_directory(DEFAULT_DETECTOR)


def test_download_fails_if_tokenizer_is_unavailable(hub, tiny_model_directory):
    hub.add_commit("maker/tiny", tiny_model_directory)
    snapshot_download("maker/tiny", ignore_patterns=["tokenizer.json"])
    disable_network()
    result = run_command("download", "maker/tiny")
    assert result.exit_code == 2 and "HF_HUB_OFFLINE is set" in result.stderr


@pytest.mark.parametrize("file_name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_download_replaces_truncated_file(hub, tiny_model_directory, file_name):
    hub.add_commit("maker/tiny", tiny_model_directory)
    resolve_model_directory("maker/tiny")
    file = Path(hf_hub_download("maker/tiny", file_name))
    file.resolve().chmod(0o644)
    file.write_bytes(file.read_bytes()[:100])
    assert run_command("download", "maker/tiny").exit_code == 0
    assert file.read_bytes() == (tiny_model_directory / file_name).read_bytes()


@pytest.mark.parametrize("model", ["tiny", "siglip", "trained"])
def test_truncated_model_file_is_named(assets, tiny_model_directory, model):
    directory = shutil.copytree(tiny_model_directory if model == "tiny" else assets / model, Path("model"))
    load = cutline.Matcher if model == "siglip" else cutline.load
    files = [*directory.rglob("*.json"), *directory.rglob("*.safetensors")]
    for file in files:
        if file.name in ("splits.json", "generation_config.json"):  # Inference does not need these.
            continue
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2])
        with pytest.raises(
            cutline.CutlineError,
            match=f"{re.escape(str(file))}: .*(corrupt|damaged|not valid|not a valid|not a tok)",
        ):
            load(directory, device="cpu")
        file.write_bytes(content)


def test_missing_config_key_is_named(tiny_model_directory):
    directory = shutil.copytree(tiny_model_directory, Path("model"))
    (directory / "preprocessor_config.json").write_text("{}")
    with pytest.raises(cutline.CutlineError, match=r"preprocessor_config\.json: .*'image_mean' is missing"):
        cutline.load(directory, device="cpu")


@pytest.mark.parametrize("is_offline", [False, True])
def test_mistyped_path_error_names_directory_and_hub(is_offline):
    if is_offline:
        disable_network()
    with pytest.raises(cutline.CutlineError) as raised:
        resolve_model_directory("modles/x")
    assert re.match(
        f"modles/x: no directory {re.escape(str(Path.cwd() / 'modles/x'))}.* hub", str(raised.value)
    )


def test_download_refuses_revision_of_directory(tiny_model_directory):
    result = run_command("download", f"{tiny_model_directory}@{OLD_COMMIT}")
    assert result.exit_code == 2 and "applies only to hub models" in result.stderr
