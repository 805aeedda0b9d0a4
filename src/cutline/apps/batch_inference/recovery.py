"""Determine the sources of parts that the manifest lacks, without captioning anything again.

Format 1 has no manifest, and its URLs lack the host and the enclosing archive and may contain a password.
A worker that outlives its driver can also write a part that a later manifest lacks.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from cutline.apps.batch_inference.credentials import redact_credentials
from cutline.apps.batch_inference.filesystems import FileSystem, is_local
from cutline.apps.batch_inference.manifest import (
    UNKNOWN_VERSION,
    SourceIndex,
    SourceVersions,
    get_source,
    normalize_source,
)
from cutline.apps.batch_inference.output_store import OutputStore
from cutline.apps.batch_inference.partitioning import InputFile, WorkUnit, compute_unit_key, hash_files


class RecoveredPart(NamedTuple):
    key: str
    versions: SourceVersions
    renames: dict[str, str]
    """The source to write in place of each outdated name in the part's rows."""


class _ListedFile(NamedTuple):
    filesystem: FileSystem
    file: InputFile
    source: str


def recover_parts(
    output_store: OutputStore, keys: set[str], units: Sequence[WorkUnit], index: SourceIndex
) -> Iterator[RecoveredPart]:
    """Yield a result for each of `keys`. The caller adds its sources to `index` before taking the next."""
    for unit in units:
        if unit.key in keys:  # The key is a digest of the URLs and versions.
            yield RecoveredPart(unit.key, unit.get_versions(), {})
    remaining_keys = sorted(keys - {unit.key for unit in units})
    if not remaining_keys:
        return
    inputs_by_filesystem = _index_inputs(units, index)
    unverified_keys = []
    for key in remaining_keys:
        names = list(_read_source_statuses(output_store, key))
        for inputs in inputs_by_filesystem:
            matches = {name: inputs[name] for name in names if name in inputs}
            if matches and len(matches) == len(names) and _has_key(list(matches.values()), key):
                yield _create_result(key, names, matches, unchanged_names=set(names))
                break
        else:
            unverified_keys.append(key)
    # These come last, because a format 1 name can match a file in each of several archives.
    for key in unverified_keys:
        yield _recover_changed_part(output_store, key, inputs_by_filesystem, index)


def _recover_changed_part(
    output_store: OutputStore,
    key: str,
    inputs_by_filesystem: list[dict[str, _ListedFile]],
    index: SourceIndex,
) -> RecoveredPart:
    """Recover a part with a removed or edited source. A source older than the part counts as unchanged."""
    has_caption = _read_source_statuses(output_store, key)
    candidates = [
        {
            name: inputs[name]
            for name in has_caption
            if name in inputs and not index.get_key(inputs[name].source)
        }
        for inputs in inputs_by_filesystem
    ]
    matches = max(candidates, key=len, default={})
    unchanged_names = set()
    with suppress(NotImplementedError):  # The file system has no modification times.
        part_time = output_store.get_modification_time(key)
        for name, (filesystem, file, source) in matches.items():
            if not has_caption[name] or name != source:
                continue
            if filesystem.modified(file.path).timestamp() <= part_time:
                unchanged_names.add(name)
    if len(unchanged_names) == len(has_caption):  # The times do not show which one changed.
        unchanged_names.clear()
    return _create_result(key, list(has_caption), matches, unchanged_names)


def _read_source_statuses(output_store: OutputStore, key: str) -> dict[str, bool]:
    """Return each source name in the part, in order, and whether its last row has a caption."""
    return {get_source(row): not row.get("error") for row in output_store.read_part(key) or []}


def _index_inputs(units: Sequence[WorkUnit], index: SourceIndex) -> list[dict[str, _ListedFile]]:
    """For each file system, return the inputs that are not in `index`, by source and by format 1 name."""
    inputs_by_filesystem: dict[FileSystem, dict[str, _ListedFile]] = {}
    for unit in units:
        inputs = inputs_by_filesystem.setdefault(unit.filesystem, {})
        for source, file in unit.get_sources().items():
            if not index.get_key(source):
                inputs[source] = _ListedFile(unit.filesystem, file, source)
                inputs[normalize_source(_get_format_1_url(unit.filesystem, file.path))] = inputs[source]
    return list(inputs_by_filesystem.values())


def _has_key(inputs: list[_ListedFile], key: str) -> bool:
    """Whether `key` is the unit key of exactly these files, in format 1 or in the current format."""
    filesystem = inputs[0].filesystem
    files = [entry.file for entry in inputs]
    format_1_key = hash_files(_get_format_1_url(filesystem, files[0].path), files)
    return key in (format_1_key, compute_unit_key(filesystem, files))


def _create_result(
    key: str, names: list[str], matches: dict[str, _ListedFile], unchanged_names: set[str]
) -> RecoveredPart:
    versions = {}
    renames = {}
    for name in names:
        source = matches[name].source if name in matches else redact_credentials(name)
        versions[source] = matches[name].file.version if name in unchanged_names else UNKNOWN_VERSION
        if source != name:
            renames[name] = source
    return RecoveredPart(key, versions, renames)


def _get_format_1_url(filesystem: FileSystem, path: str) -> str:
    return path if is_local(filesystem) else str(filesystem.unstrip_protocol(path))
