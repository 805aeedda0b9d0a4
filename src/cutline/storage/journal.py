"""The record of a caption run: the rows of its report, and what a killed run need not compute again."""

import hashlib
import json
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cutline.data.caption import Caption
from cutline.data.file_listing import resolve_parent_path
from cutline.utils.filesystem import add_path_to_errors, read_optional_bytes, write_atomically


class JournalEntry(NamedTuple):
    caption: Caption
    image_digest: str | None
    settings: str | None
    """Identifies the model and options that wrote the caption. None if it must not be reused."""


class Journal:
    """A JSON line for each run that starts, each row, and each state in which the report was left."""

    def __init__(self, file: Path) -> None:
        self.entries: dict[Path, JournalEntry] = {}
        """By the image's resolved path."""
        self.run: dict[str, str] = {}
        """The `id` and `policy` of the latest run."""
        self.finished = False
        self._file = resolve_parent_path(file)
        self._output_digests: list[str] = []
        self._reusable_captions: defaultdict[tuple[str, str], dict[str | None, Caption]] = defaultdict(dict)
        for line in read_optional_bytes(file).splitlines():
            with suppress(ValueError, KeyError, TypeError):  # A kill can leave half a line.
                self._load_record(json.loads(line))

    def find_reusable_entry(self, image: Path, settings: str) -> JournalEntry | None:
        """Return the entry of a file with the same name, bytes and settings, wherever it was then."""
        captions = self._reusable_captions.get((image.name, settings))
        digest = compute_file_digest(image) if captions else None
        if captions and digest in captions:
            return JournalEntry(captions[digest], digest, settings)
        return None

    def start_run(self, run_id: str, policy: str) -> None:
        self._append_record({"run": {"id": run_id, "policy": policy}})

    def record_entry(self, image: Path, entry: JournalEntry) -> None:
        path = resolve_parent_path(image)
        if self.entries.get(path) != entry:
            self._append_record(self._serialize_entry(path, entry))

    def record_output(self, content: bytes) -> None:
        """Call this before the report is written."""
        self._append_record({"output": hashlib.sha256(content).hexdigest()})

    def has_written(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() in self._output_digests

    def expire_entries(self, keep_rows: bool) -> None:
        """Have every image captioned again."""
        self._reusable_captions.clear()
        entries = self.entries.items() if keep_rows else ()
        self.entries = {path: entry._replace(settings=None) for path, entry in entries}
        self._rewrite_file([{"output": digest} for digest in self._output_digests])

    def finish_run(self) -> None:
        self._rewrite_file([{"run": self.run}, {"output": self._output_digests[-1], "finished": True}])

    def delete_file(self) -> None:
        self._file.unlink(missing_ok=True)

    def _rewrite_file(self, last_records: list[dict[str, Any]]) -> None:
        records = [*(self._serialize_entry(*item) for item in self.entries.items()), *last_records]
        write_atomically(self._file, "".join(f"\n{json.dumps(record)}" for record in records))

    def _serialize_entry(self, path: Path, entry: JournalEntry) -> dict[str, Any]:
        # A relative path stays valid when the images and the report move together.
        is_same_drive = path.anchor == self._file.anchor
        return {
            "image": os.path.relpath(path, self._file.parent) if is_same_drive else str(path),
            "sha256": entry.image_digest,
            "settings": entry.settings,
            "row": entry.caption.to_row(),
        }

    def _append_record(self, record: dict[str, Any]) -> None:
        with add_path_to_errors(self._file), self._file.open("a") as file:
            file.write(f"\n{json.dumps(record)}")  # The line break comes first, to end any half line.
        self._load_record(record)

    def _load_record(self, record: dict[str, Any]) -> None:
        self.finished = "finished" in record
        if "output" in record:
            self._output_digests.append(record["output"])
        elif "run" in record:
            self.run = record["run"]
        else:
            path = Path(os.path.normpath(self._file.parent / record["image"]))
            caption = Caption.from_row(record["row"], Path(record["row"]["file"]))
            entry = self.entries[path] = JournalEntry(caption, record["sha256"], record["settings"])
            if entry.settings and entry.image_digest:
                self._reusable_captions[path.name, entry.settings][entry.image_digest] = caption


def compute_file_digest(file: Path) -> str | None:
    with suppress(OSError):
        if file.is_file():  # A pipe can be read only once.
            with file.open("rb") as content:
                return hashlib.file_digest(content, "sha256").hexdigest()
    return None
