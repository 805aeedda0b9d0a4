"""Compare the inputs with the output directory, and decide which unit each input file belongs to.

A file stays in the unit whose part has its rows, and only the other files are divided into new units.
Outdated rows are deleted before the manifest is written. So after a kill at any point, every caption in a
part is of the version that the manifest gives, and a worker has only to add the rows that are missing.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby

from cutline.apps.batch_inference.filesystems import FileSystem
from cutline.apps.batch_inference.formats import Row
from cutline.apps.batch_inference.manifest import (
    Manifest,
    SourceIndex,
    get_source,
    pack_versions,
    unpack_versions,
)
from cutline.apps.batch_inference.output_store import OutputStore
from cutline.apps.batch_inference.partitioning import InputFile, WorkUnit, partition_files
from cutline.apps.batch_inference.recovery import recover_parts
from cutline.errors import CutlineError


class WorkPlan:
    """Creating a plan only reads the output directory. `apply_changes` writes to it."""

    def __init__(self, output_store: OutputStore, listed_units: Sequence[WorkUnit], part_size: int) -> None:
        self._output_store = output_store
        self._state = output_store.read_state()
        self._manifest: Manifest = dict(self._state.manifest)
        self._renames: dict[str, dict[str, str]] = {}
        self._duplicate_keys: set[str] = set()
        self._resumed_units: dict[str, WorkUnit] = {}
        self._new_units: list[WorkUnit] = []
        self.unlisted_count = 0
        """The number of sources that keep their rows although they are not among the inputs."""
        with closing(SourceIndex()) as index:
            self._index_parts(listed_units, index)
            for filesystem, units in groupby(listed_units, key=lambda unit: unit.filesystem):
                new_files = self._assign_files(filesystem, units, index)
                self._new_units += partition_files(filesystem, new_files, part_size)

    @property
    def units(self) -> list[WorkUnit]:
        return [*self._resumed_units.values(), *self._new_units]

    def has_part(self, key: str) -> bool:
        """Whether an earlier run wrote the part of this unit."""
        return key in self._resumed_units

    def check_conflicts(self) -> None:
        """Refuse a plan that would delete captions, or add to the output of an unrelated run."""
        state = self._state
        if state.incompatible_part_names:
            difference = " and ".join(state.changed_settings) or "parts"
            raise self._create_error(difference, f"delete its {len(state.incompatible_part_names)} parts")
        if self._duplicate_keys:
            raise self._create_error("parts", f"delete the {len(self._duplicate_keys)} that repeat images")
        if self._manifest and not self._resumed_units:
            raise self._create_error("inputs", f"delete its {len(self._manifest)} parts")
        for key in self._resumed_units:
            edited_sources = self._find_edited_sources(key)
            if not edited_sources:
                continue
            rows = self._output_store.read_part(key) or []
            failed_sources = {get_source(row) for row in rows if _is_source_error(row)}
            captioned_sources = edited_sources.intersection(map(get_source, rows)) - failed_sources
            if captioned_sources:
                action = f"caption the edited files again, such as {min(captioned_sources)}"
                raise self._create_error("inputs", action)

    def apply_changes(self, delete_unlisted: bool) -> None:
        """Delete outdated parts and rows, then write the manifest.

        If `delete_unlisted` is True, the rows of sources that are not among the inputs are deleted too.
        """
        self._output_store.delete_files(
            [
                *self._state.incompatible_part_names,
                *map(self._output_store.get_part_name, self._duplicate_keys),
            ]
        )
        manifest = {unit.key: pack_versions(unit.get_versions()) for unit in self._new_units}
        for key, packed in self._manifest.items():
            previous = unpack_versions(packed)
            versions = self._resumed_units[key].get_versions() if key in self._resumed_units else {}
            if not delete_unlisted:
                self.unlisted_count += len(previous.keys() - versions.keys())
                versions = previous | versions
            valid_sources = {source for source in previous if versions.get(source) == previous[source]}
            if len(valid_sources) < len(previous) or key in self._renames:
                self._rewrite_part(key, valid_sources)
            if any(versions.values()):  # Otherwise a later run may still verify the part by its key.
                manifest[key] = pack_versions(versions)
        self._output_store.write_record(manifest)

    def _index_parts(self, listed_units: Sequence[WorkUnit], index: SourceIndex) -> None:
        """Add the sources of every existing part to `index`, including parts that the manifest lacks."""
        for key, packed in self._manifest.items():
            index.add_sources(key, unpack_versions(packed))
        unrecorded_keys = self._state.unit_keys - self._manifest.keys()
        for key, versions, renames in recover_parts(self._output_store, unrecorded_keys, listed_units, index):
            if any(map(index.get_key, versions)):
                self._duplicate_keys.add(key)
            elif versions:
                index.add_sources(key, versions)
                self._manifest[key] = pack_versions(versions)
                if renames:
                    self._renames[key] = renames

    def _assign_files(
        self, filesystem: FileSystem, units: Iterable[WorkUnit], index: SourceIndex
    ) -> Iterator[InputFile]:
        """Collect the files that a part covers in `_resumed_units`, and yield the others."""
        pending: defaultdict[str, list[InputFile]] = defaultdict(list)
        file_counts: dict[str, int] = {}
        for unit in units:
            for source, file in unit.get_sources().items():
                key = index.get_key(source)
                if key is None:
                    yield file
                    continue
                if key not in file_counts:
                    file_counts[key] = len(unpack_versions(self._manifest[key]))
                pending[key].append(file)
                if len(pending[key]) == file_counts[key]:  # Compress the names as early as possible.
                    self._resumed_units[key] = WorkUnit.from_files(filesystem, pending.pop(key), key)
        for key, files in pending.items():
            self._resumed_units[key] = WorkUnit.from_files(filesystem, files, key)

    def _find_edited_sources(self, key: str) -> set[str]:
        previous = unpack_versions(self._manifest[key])
        versions = self._resumed_units[key].get_versions()
        return {source for source, version in versions.items() if version != previous[source]}

    def _rewrite_part(self, key: str, valid_sources: set[str]) -> None:
        if not valid_sources:
            self._output_store.delete_files([self._output_store.get_part_name(key)])
            return
        rows = [
            _rename_source(row, self._renames.get(key, {})) for row in self._output_store.read_part(key) or []
        ]
        self._output_store.write_part(key, [row for row in rows if get_source(row) in valid_sources])

    def _create_error(self, difference: str, action: str) -> CutlineError:
        return CutlineError(
            f"{self._output_store.url}: contains parts of a run that differs in its {difference}. "
            f"Use another --out directory, or add --overwrite to {action}."
        )


def _is_source_error(row: Row) -> bool:
    """Whether the row reports the failure of an image file or a whole shard, not of an image in a shard."""
    return bool(row.get("error")) and row.get("shard") in (None, row["file"])


def _rename_source(row: Row, renames: dict[str, str]) -> Row:
    source = renames.get(get_source(row))
    if source is None:
        return row
    previous_url = row.get("shard") or row["file"]
    return row | {column: source for column in ("file", "shard") if row.get(column) == previous_url}
