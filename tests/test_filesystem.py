import os
import subprocess
import sys
from pathlib import Path

import pytest

from cutline.errors import CutlineError
from cutline.utils.filesystem import (
    FileChangedError,
    get_writable_cache_directory,
    lock_file,
    replace_atomically,
    write_atomically,
)

requires_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="changing a file's owner needs root on Linux"
)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("the old content")
    return path


@requires_root
@pytest.mark.parametrize("has_hard_link", [False, True])
def test_replace_keeps_owner_mode_attributes_and_links(file, has_hard_link):
    os.chown(file, 1234, 1234)
    file.chmod(0o640)
    os.setxattr(file, "user.rating", b"5")
    os.utime(file, (0, 0))
    link = file.with_name("link.txt")
    if has_hard_link:
        link.hardlink_to(file)
    else:
        link.symlink_to(file)

    write_atomically(link, "new")

    status = file.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (1234, 1234, 0o640)
    assert status.st_mtime > 0
    assert os.getxattr(file, "user.rating") == b"5"
    assert file.read_text() == "new"
    assert link.samefile(file)
    assert sorted(file.parent.iterdir()) == [file, link]


def test_replace_does_not_expose_private_content(file):
    file.chmod(0o600)
    with replace_atomically(file) as temporary_path:
        temporary_path.write_text("new")
        assert temporary_path.stat().st_mode & 0o077 == 0


def test_replace_refuses_read_only_file(file, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Root may write any file.
    with pytest.raises(PermissionError, match=r"read-only.*a\.txt"):
        write_atomically(file, "new")
    assert file.read_text() == "the old content"


def test_replace_writes_in_place_while_windows_reader_blocks_rename(file, monkeypatch):
    rename = os.replace

    def rename_unless_open(source, destination):
        if Path(destination) == file:
            raise PermissionError(13, "Access is denied")
        rename(source, destination)

    monkeypatch.setattr(os, "replace", rename_unless_open)
    write_atomically(file, "new")
    assert (list(file.parent.iterdir()), file.read_text()) == ([file], "new")


def test_full_disk_names_file_and_keeps_content(file, monkeypatch):
    def raise_full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_full_disk)
    with pytest.raises(OSError, match=r"No space.*a\.txt"):
        write_atomically(file, "new")
    assert (list(file.parent.iterdir()), file.read_text()) == ([file], "the old content")


def test_write_refuses_file_changed_since_read(file):
    with pytest.raises(FileChangedError, match=r"a\.txt"):
        write_atomically(file, "new", expected_content=b"what was read")
    assert file.read_text() == "the old content"


def test_temporary_file_is_removed_only_after_its_process_dies(file):
    script = (
        "import sys, pathlib, cutline.utils.filesystem\n"
        "with cutline.utils.filesystem.replace_atomically(pathlib.Path(sys.argv[1])):\n"
        "    print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        write_atomically(file, "new")
        assert len(list(file.parent.glob("*.part"))) == 1
        process.kill()
    subprocess.run(command, input=b"", stdout=subprocess.DEVNULL, check=True)
    assert list(file.parent.iterdir()) == [file]


def test_lock_excludes_second_writer_and_leaves_no_file(file):
    link = file.with_name("link.txt")
    link.symlink_to(file)
    with lock_file(file), pytest.raises(CutlineError, match="another run"), lock_file(link, timeout=0):
        pass
    assert sorted(file.parent.iterdir()) == [file, link]


def test_unwritable_cache_falls_back_to_temporary_directory(file, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(file / "cache"))
    directory = get_writable_cache_directory("runs")
    assert os.access(directory, os.W_OK)
    assert get_writable_cache_directory("runs") == directory
