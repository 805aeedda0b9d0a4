import shutil
import tarfile
from pathlib import Path

import pytest
from format1_fixtures import FIXTURE_DIRECTORY
from isolation import isolated_environment  # noqa: F401


@pytest.fixture(scope="package")
def archive_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("format1")
    with tarfile.open(FIXTURE_DIRECTORY / "format1.tar.xz") as archive:
        for member in archive:
            (root / member.name).parent.mkdir(parents=True, exist_ok=True)
            (root / member.name).write_bytes(archive.extractfile(member).read())
    return root


@pytest.fixture(autouse=True)
def change_to_archive_root(archive_root, monkeypatch):
    """The manifest's paths are relative to the archive's root."""
    monkeypatch.chdir(archive_root)


@pytest.fixture
def copy_directory(tmp_path):
    return lambda source: shutil.copytree(source, tmp_path / Path(source).name)
