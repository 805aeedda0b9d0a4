"""METEOR's index, built from small tables in pycocoevalcap's layout."""

import gzip
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

import cutline
from cutline.metrics.meteor import tables


@pytest.fixture
def meteor_directory(tmp_path, monkeypatch):
    directory = tmp_path / "package" / "meteor"
    (directory / "data").mkdir(parents=True)
    with zipfile.ZipFile(directory / "meteor-1.5.jar", "w") as jar:
        jar.writestr("function/english.words", "the\n")
        jar.writestr("synonym/english.synsets", "blick\n01 02\nwug\n02\n")
        jar.writestr("synonym/english.exceptions", "wug\nwuggen\n")
    (directory / "data" / "paraphrase-en.gz").write_bytes(gzip.compress(b"0.5\nfar off place\nyonder\n"))
    spec = SimpleNamespace(submodule_search_locations=[directory.parent])
    monkeypatch.setattr(tables, "find_spec", lambda name: spec)
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "cache"))
    tables.load_tables.cache_clear()
    yield directory
    tables.load_tables.cache_clear()


def score_with_reloaded_tables():
    tables.load_tables.cache_clear()
    return cutline.score(["blicks", "yonder"], ["wuggen", "far off place"])


def assert_expected_scores():
    assert [row["METEOR"] for row in score_with_reloaded_tables().per_image.values()] == pytest.approx(
        [0.8, 0.6]
    )


def test_index_is_built_once_then_memory_mapped(meteor_directory):
    assert_expected_scores()
    (meteor_directory / "meteor-1.5.jar").unlink()
    assert_expected_scores()
    assert isinstance(tables.load_tables().paraphrases.values.base, np.memmap)


@pytest.mark.parametrize("truncated_size", [0, 130])
def test_index_is_rebuilt_if_truncated(meteor_directory, tmp_path, truncated_size):
    assert_expected_scores()
    [file] = tmp_path.glob("cache/meteor/*/paraphrases.keys.npy")
    content = file.read_bytes()
    file.write_bytes(content[:truncated_size])
    assert_expected_scores()
    assert file.read_bytes() == content


def test_index_is_built_in_memory_if_cache_is_unwritable(meteor_directory, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, not a directory")
    assert_expected_scores()
    assert "CUTLINE_CACHE" in caplog.text


def test_score_reports_corrupt_tables(meteor_directory):
    (meteor_directory / "data" / "paraphrase-en.gz").write_bytes(b"half a download")
    assert "cannot be read" in score_with_reloaded_tables().notes[0]


def test_score_skips_only_meteor_without_tables(meteor_directory, monkeypatch):
    monkeypatch.setattr(tables, "find_spec", lambda name: None)
    scores = score_with_reloaded_tables()
    assert "METEOR" not in scores and "CIDEr" in scores
    [note] = scores.notes
    assert "pip install" in note and "\n" not in note


def test_tables_are_found_behind_clone_without_them(meteor_directory, tmp_path, monkeypatch):
    installed_package = meteor_directory.parent.rename(tmp_path / "pycocoevalcap")
    meteor_directory.mkdir(parents=True)
    monkeypatch.syspath_prepend(installed_package.parent)
    assert_expected_scores()


def test_index_build_removes_output_of_killed_build(meteor_directory, tmp_path, monkeypatch):
    def interrupt_save(file, array):
        file.write_bytes(b"half")
        sys.exit()

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(np, "save", interrupt_save)
        score_with_reloaded_tables()
    assert list(tmp_path.glob("cache/meteor/*.part/*"))
    assert_expected_scores()
    assert not list(tmp_path.glob("cache/meteor/*.part"))
