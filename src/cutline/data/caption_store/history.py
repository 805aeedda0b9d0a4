"""The append-only record of what Cutline wrote in a directory, and of the text that it replaced."""

import json
import os
import stat
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from cutline.data.caption_store.provenance import Provenance, compute_text_digest
from cutline.data.caption_store.stored_caption import CaptionFormat, StoredCaption, get_path_key
from cutline.data.writers.reports import format_json_line, to_bytes
from cutline.utils.filesystem import add_path_to_errors

HISTORY_FILE_NAME = ".cutline-history.jsonl"


class HistoryEntry(msgspec.Struct, omit_defaults=True):
    time: datetime
    run_id: str
    image: str
    """Relative to the history file, as `file` is."""
    file: str
    format: CaptionFormat
    provenance: Provenance
    previous_texts: tuple[str, ...] = ()
    previous_value: Any = None
    undone: bool = False
    """This line cancels the entry that has the same time, run, image and file."""

    @property
    def replaces_text(self) -> bool:
        changes_text = compute_text_digest(self.previous_texts) != self.provenance.digest
        return bool(self.provenance.superseded or (self.previous_texts and changes_text))


class History:
    def __init__(self, directory: Path) -> None:
        """`directory` is absolute."""
        self.directory = directory
        self.path = directory / HISTORY_FILE_NAME
        self._offset = 0
        self._entries: defaultdict[tuple[str, str], list[HistoryEntry]] = defaultdict(list)

    def get_records(self, caption: StoredCaption) -> list[Provenance]:
        """Return Cutline's writes to the file of `caption` for its image, oldest first."""
        self._read_new_lines()
        if not self._entries:
            return []
        entries = self._entries.get((get_path_key(caption.image), caption.file.name), [])
        return [entry.provenance for entry in entries]

    def list_entries(self) -> list[HistoryEntry]:
        self._read_new_lines()
        return [entry for entries in self._entries.values() for entry in entries]

    def record_write(self, previous: StoredCaption, provenance: Provenance, run_id: str) -> None:
        """Call this before the write, so that a kill between the two loses nothing."""
        entry = HistoryEntry(
            time=datetime.now(UTC),
            run_id=run_id,
            image=Path(os.path.relpath(previous.image, self.directory)).as_posix(),
            file=previous.file.name,
            format=previous.format,
            provenance=provenance,
            previous_texts=previous.texts,
            previous_value=previous.raw_value,
        )
        self._append_entry(entry, previous.file)

    def record_undo(self, entry: HistoryEntry) -> None:
        cancellation = msgspec.structs.replace(entry, previous_texts=(), previous_value=None, undone=True)
        self._append_entry(cancellation, self.directory / entry.file)

    def _append_entry(self, entry: HistoryEntry, caption_file: Path) -> None:
        # The line break comes first, to end a line that a kill left incomplete.
        line = to_bytes("\n" + format_json_line(msgspec.to_builtins(entry)).rstrip("\n"))
        with add_path_to_errors(self.path), self.path.open("ab", buffering=0) as file:
            if file.tell() == 0:
                self._inherit_directory_permissions()
            if entry.previous_texts:
                self._restrict_permissions(caption_file)
            if file.write(line) < len(line):
                file.write(line)  # Raises the cause of the short write, or else repeats the entry in full.
            if entry.previous_texts:
                os.fsync(file.fileno())

    def _inherit_directory_permissions(self) -> None:
        """Whoever may write captions in the directory must be able to record them."""
        status = self.directory.stat()
        with suppress(OSError, AttributeError):  # Windows has no chown.
            self.path.chmod(status.st_mode & 0o666)
            os.chown(self.path, status.st_uid, status.st_gid)

    def _restrict_permissions(self, caption_file: Path) -> None:
        """The copy of a caption must not be more widely readable than the original."""
        with suppress(OSError):
            denied = (stat.S_IRGRP | stat.S_IROTH) & ~caption_file.stat().st_mode
            if denied:
                self.path.chmod(stat.S_IMODE(self.path.stat().st_mode) & ~denied)

    def _read_new_lines(self) -> None:
        # Without a readable history, every caption counts as a person's.
        with suppress(OSError):
            if self.path.stat().st_size == self._offset:
                return
            with self.path.open("rb") as file:
                file.seek(self._offset)
                lines = file.read().split(b"\n")
                self._offset = file.tell()
            for line in lines:
                with suppress(ValueError, RecursionError, msgspec.ValidationError):  # An incomplete line.
                    self._add_entry(msgspec.convert(json.loads(line), HistoryEntry))

    def _add_entry(self, entry: HistoryEntry) -> None:
        entries = self._entries[get_path_key(self.directory / entry.image), entry.file]
        if not entry.undone:
            entries.append(entry)
            return
        entries[:] = [other for other in entries if (other.time, other.run_id) != (entry.time, entry.run_id)]
