"""Each option of `search` and `match` is applied or refused."""

import json

import pytest
from click.testing import CliRunner
from docs.tiny_hub import save_siglip
from isolation import isolated_environment  # noqa: F401
from synthetic_data import save_scenes

from cutline.cli import main
from cutline.runtime import device
from cutline.storage.digest_cache import compute_cached_digests


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return save_scenes(tmp_path_factory.mktemp("images"), range(4))


@pytest.fixture(scope="module")
def run_command(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("siglip")
    save_siglip(model_directory)

    def invoke_main(command, *arguments):
        command_line = [command, "--model", model_directory, "--device", "cpu", *arguments]
        return CliRunner().invoke(main, list(map(str, command_line)), catch_exceptions=False)

    return invoke_main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["search", "--top", "3"], "pass a SENTENCE or --image"),
        (["search", "--json"], "pass a SENTENCE or --image"),
        (["search", "a dog", "--precision", "int8"], "--precision 'int8' is not supported"),
        (["match", "--precision", "int8"], "--precision 'int8' is not supported"),
        (["search", "a dog", "--likelihood"], "has no likelihood"),
        (["search", "a dog", "--model", "siglip", "--likelihood"], "has no likelihood"),
    ],
)
def test_inapplicable_option_is_refused(run_command, images, monkeypatch, arguments, message):
    monkeypatch.setattr(device, "find_spec", lambda name: name)
    monkeypatch.setattr(device, "has_cpu_feature", lambda feature: feature == "avx2")
    result = run_command(arguments[0], images, *arguments[1:])
    assert result.exit_code == 2 and message in result.stderr


def test_match_applies_images_and_worst(run_command, images, tmp_path):
    (tmp_path / "captions.csv").write_text("image,caption\n0000.png,A dog.\n0001.png,A cat.\n")
    arguments = ["match", tmp_path / "captions.csv", "--images", images, "--json"]
    rows = run_command(*arguments).stdout.splitlines()
    assert {json.loads(row)["file"] for row in rows} == {str(images / "0000.png"), str(images / "0001.png")}
    assert run_command(*arguments, "--worst", 1).stdout.splitlines() == rows[:1]


def test_match_refuses_images_with_absolute_paths(run_command, images, tmp_path):
    (tmp_path / "captions.csv").write_text(f"image,caption\n{images / '0000.png'},A dog.\n")
    assert run_command("match", tmp_path / "captions.csv", "--images", images).exit_code == 0
    result = run_command("match", tmp_path / "captions.csv", "--images", tmp_path)
    assert result.exit_code == 2 and "does not apply" in result.stderr


def test_digests_are_returned_with_unwritable_cache(images, tmp_path, monkeypatch, caplog):
    files = sorted(images.glob("*.png"))
    expected = compute_cached_digests(files, images)
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "file/cache"))
    assert compute_cached_digests(files, images) == expected
    assert str(tmp_path / "file/cache") in caplog.text


def test_search_and_match_work_with_unwritable_cache(run_command, images, tmp_path, monkeypatch):
    commands = [
        ["search", images, "a dog"],
        ["search", images, "--image", images / "0000.png"],
        ["match", images],
    ]
    expected = [run_command(*command).stdout for command in commands]
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "file/cache"))
    assert all(expected) and [run_command(*command).stdout for command in commands] == expected
