"""A report in a file, which is complete at every moment and keeps the rows of earlier runs."""

import os
import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from cutline.data.caption import Caption
from cutline.data.file_listing import IMAGE_SUFFIXES, resolve_parent_path
from cutline.data.writers.reports import ResultWriter, get_journal_path, to_bytes
from cutline.errors import CutlineError
from cutline.storage.journal import Journal, JournalEntry
from cutline.utils.filesystem import read_optional_bytes, write_atomically


def check_report_path(file: Path) -> None:
    if file.suffix.lower() in IMAGE_SUFFIXES or file.is_dir():
        raise CutlineError(f"{file}: the output cannot be an image or a directory")
    if not os.access(file.parent, os.W_OK):
        raise CutlineError(f"{file}: its directory does not exist or is not writable")
    if file.exists() and not os.access(file, os.W_OK):
        raise CutlineError(f"{file}: the file is read-only")


class ReportFile:
    """Renders the journal's rows: first those of images that are not in this run, then the run's own."""

    def __init__(
        self, file: Path, writer: ResultWriter, images: Sequence[Path], overwrite: bool, has_sidecars: bool
    ) -> None:
        self.file = file
        self.backups: list[Path] = []
        self._writer = writer
        self._overwrite = overwrite
        self._has_sidecars = has_sidecars
        self._image_paths = dict.fromkeys(map(resolve_parent_path, images))
        self._rendered_rows: dict[Path, tuple[Caption, bytes]] = {}
        content = read_optional_bytes(file)
        if not file.exists():  # Deleting the report asks for a fresh start.
            get_journal_path(file).unlink(missing_ok=True)
        self.journal = Journal(get_journal_path(file))
        self._previous_paths = set(self.journal.entries)
        # A journal that names no run has the model's rows only, and none for captions from sidecars.
        self._unjournaled_lines = set() if self.journal.run or overwrite else _split_lines(content)
        self._check_unedited(content)

    def save_changes(self) -> None:
        self._remove_obsolete_entries()
        paths = [
            *(path for path in self.journal.entries if path not in self._image_paths),
            *self._image_paths,
        ]
        rows = [self._render_row(path) for path in paths if path in self.journal.entries]
        head, separator, foot = map(
            to_bytes, (self._writer.header, self._writer.separator, self._writer.footer)
        )
        content = head + separator.join(filter(None, rows)) + foot

        old_content = read_optional_bytes(self.file)
        self._check_unedited(old_content)
        drops_lines = self._unjournaled_lines and self._unjournaled_lines - _split_lines(content)
        if drops_lines or self._is_edited(old_content):
            self._create_backup()
        self._unjournaled_lines = set()
        self.journal.record_output(content)
        write_atomically(self.file, content, old_content)

    def count_other_rows(self) -> int:
        return sum(path not in self._image_paths for path in self.journal.entries)

    def _render_row(self, path: Path) -> bytes:
        caption = self.journal.entries[path].caption
        if path not in self._rendered_rows or self._rendered_rows[path][0] != caption:
            self._rendered_rows[path] = caption, to_bytes(self._writer.format_entry(caption))
        return self._rendered_rows[path][1]

    def _remove_obsolete_entries(self) -> None:
        """Of images that no longer exist, drop errors, and rows that now stand under the image's new path."""
        entries = self.journal.entries
        other_paths = [path for path in entries if path not in self._image_paths]
        new_paths = entries.keys() - self._previous_paths if other_paths else ()
        new_identities = {_get_image_key(path, entries[path]) for path in new_paths}
        for path in other_paths:
            is_obsolete = self._overwrite or (
                (entries[path].caption.error or _get_image_key(path, entries[path]) in new_identities)
                and not os.path.lexists(path)
            )
            if is_obsolete:
                del entries[path]

    def _is_edited(self, content: bytes) -> bool:
        return bool(content) and not self.journal.has_written(content)

    def _check_unedited(self, content: bytes) -> None:
        if self._is_edited(content) and not self._overwrite:
            # With --write, --overwrite would also replace the captions beside the images.
            remedy = "move this one away" if self._has_sidecars else "replace it with --overwrite"
            raise CutlineError(
                f"{self.file}: holds something that Cutline did not write. Name another file, or {remedy}."
            )

    def _create_backup(self) -> None:
        candidates = (self.file.with_name(f"{self.file.name}.{number}.bak") for number in count(1))
        backup = next(path for path in candidates if not os.path.lexists(path))
        shutil.copy2(self.file, backup)
        self.backups.append(backup)


def _get_image_key(path: Path, entry: JournalEntry) -> tuple[str, str]:
    return path.name, entry.image_digest or entry.caption.text


def _split_lines(content: bytes) -> set[bytes]:
    return {line.removesuffix(b",") for line in content.splitlines()}
