"""The output directory: one part file per work unit, and a record file with the settings and the manifest.

A part's name is derived from its unit key and the settings, and it is written atomically. Processing a
unit is therefore idempotent: each image has one row, however many workers process it.
"""

import fnmatch
import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from cutline.apps.batch_inference.filesystems import (
    FileSystem,
    get_url,
    wrap_storage_errors,
    write_file_atomically,
)
from cutline.apps.batch_inference.formats import PART_FORMATS, Row
from cutline.apps.batch_inference.manifest import Manifest
from cutline.errors import CutlineError
from cutline.utils.filesystem import TEMPORARY_FILE_PATTERN, compute_cache_key

_RECORD_FILE_NAME = "_cutline"  # Parquet dataset readers ignore names that start with "_".
_FORMAT_MARKER = "cutline bulk 2"
_SUPPORTED_FORMAT_MARKERS = ("cutline bulk 1", _FORMAT_MARKER)
_ATTEMPT_COUNTER_GLOB = ".cutline-*.attempts"
_MAX_ATTEMPTS = 4
_PART_NAME_PATTERN = re.compile(rf"part-[0-9a-f]{{16}}-([0-9a-f]{{16}})\.(?:{'|'.join(PART_FORMATS)})")


class OutputState(NamedTuple):
    unit_keys: set[str]
    """The units that have a part with the current settings."""
    manifest: Manifest
    """The stored manifest's entries for `unit_keys`."""
    incompatible_part_names: set[str]
    """The parts written with other settings."""
    changed_settings: list[str]


class OutputStore:
    def __init__(
        self, filesystem: FileSystem, directory: str, format_name: str, settings: dict[str, Any]
    ) -> None:
        self.url = get_url(filesystem, directory)
        self._filesystem = filesystem
        self._directory = directory
        self._format_name = format_name
        self._settings = settings | {"format": format_name}
        self._settings_key = compute_cache_key(self._settings)

    def get_part_name(self, unit_key: str) -> str:
        return f"part-{self._settings_key}-{unit_key}.{self._format_name}"

    def read_state(self) -> OutputState:
        """Return the existing parts and manifest, compared with the current settings.

        Raises `CutlineError` if another program wrote the record file, or files that are named like parts.
        """
        names = self._list_file_names()
        matches = filter(None, map(_PART_NAME_PATTERN.fullmatch, names))
        keys_by_name = {match[0]: match[1] for match in matches}
        record = self._read_record() if keys_by_name or _RECORD_FILE_NAME in names else self._settings
        keys = {key for name, key in keys_by_name.items() if name == self.get_part_name(key)}
        changed_settings = [name for name, value in self._settings.items() if record.get(name) != value]
        manifest: Any = {} if changed_settings else record.get("manifest", {})
        return OutputState(
            unit_keys=keys,
            manifest={key: packed for key, packed in manifest.items() if key in keys},
            incompatible_part_names=keys_by_name.keys() - set(map(self.get_part_name, keys)),
            changed_settings=changed_settings,
        )

    def write_record(self, manifest: Manifest) -> None:
        record = {"written by": _FORMAT_MARKER, **self._settings, "manifest": manifest}
        self._filesystem.makedirs(self._directory, exist_ok=True)
        write_file_atomically(
            self._filesystem, self._get_path(_RECORD_FILE_NAME), json.dumps(record, indent=2).encode()
        )

    def read_part(self, unit_key: str) -> list[Row] | None:
        """Return the unit's rows, or None if it has no part file."""
        name = self.get_part_name(unit_key)
        with wrap_storage_errors(name), suppress(FileNotFoundError):
            content = self._filesystem.cat_file(self._get_path(name))
            return PART_FORMATS[self._format_name].decode(content)
        return None

    def get_modification_time(self, unit_key: str) -> float:
        return float(self._filesystem.modified(self._get_path(self.get_part_name(unit_key))).timestamp())

    @contextmanager
    def track_attempt(self, unit_key: str) -> Iterator[None]:
        """Count an attempt at the unit, and raise `CutlineError` after `_MAX_ATTEMPTS` unfinished ones.

        Ray would retry a unit that kills its worker indefinitely. The counter file has one byte per attempt,
        and is deleted when the block completes.
        """
        counter_path = self._get_path(_ATTEMPT_COUNTER_GLOB.replace("*", unit_key))
        attempt_count = 0
        with suppress(FileNotFoundError):
            attempt_count = len(self._filesystem.cat_file(counter_path))
        if attempt_count >= _MAX_ATTEMPTS:
            raise CutlineError(f"{attempt_count} workers died while processing it, possibly out of memory")
        self._filesystem.pipe_file(counter_path, b"x" * (attempt_count + 1))
        yield
        with suppress(FileNotFoundError):
            self._filesystem.rm_file(counter_path)

    def write_part(self, unit_key: str, rows: list[Row]) -> None:
        write_file_atomically(
            self._filesystem,
            self._get_path(self.get_part_name(unit_key)),
            PART_FORMATS[self._format_name].encode(rows),
        )

    def delete_files(self, names: Iterable[str]) -> None:
        for name in names:
            self._filesystem.rm_file(self._get_path(name))

    def remove_temporary_files(self) -> None:
        """Delete the temporary files and attempt counters that killed workers left."""
        names = self._list_file_names()
        self.delete_files(
            [*fnmatch.filter(names, TEMPORARY_FILE_PATTERN), *fnmatch.filter(names, _ATTEMPT_COUNTER_GLOB)]
        )

    def _list_file_names(self) -> set[str]:
        self._filesystem.invalidate_cache()
        with suppress(FileNotFoundError):  # An object store has no empty directories.
            return {posixpath.basename(path) for path in self._filesystem.ls(self._directory, detail=False)}
        return set()

    def _read_record(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError, TypeError):
            record = dict(json.loads(self._filesystem.cat_file(self._get_path(_RECORD_FILE_NAME))))
            if record.get("written by") in _SUPPORTED_FORMAT_MARKERS:
                return record
        raise CutlineError(
            f"{self.url}: {_RECORD_FILE_NAME} is missing or was not written by Cutline, so no file was "
            "changed. Use another --out directory."
        )

    def _get_path(self, name: str) -> str:
        return posixpath.join(self._directory, name)
