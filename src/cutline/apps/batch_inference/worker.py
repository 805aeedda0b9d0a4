"""Caption a work unit and write its part file. Only a `UnitResult` is returned to the driver."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from cutline.apps.batch_inference.credentials import redact_credentials
from cutline.apps.batch_inference.filesystems import FileSystem
from cutline.apps.batch_inference.formats import Row
from cutline.apps.batch_inference.manifest import get_source
from cutline.apps.batch_inference.model_spec import LoadedModel, ModelSpec
from cutline.apps.batch_inference.output_store import OutputStore
from cutline.apps.batch_inference.partitioning import InputFile, WorkUnit
from cutline.apps.batch_inference.reader import RETRYABLE_ERRORS, read_images
from cutline.errors import CutlineError


class UnitResult(NamedTuple):
    unit_key: str
    """Empty if no part was written."""
    captioned_count: int = 0
    failed_count: int = 0
    error_message: str = ""
    """The first error in the part, or the reason why no part was written."""
    is_fatal: bool = False
    """Whether every other unit would fail in the same way."""
    reused_count: int = 0
    """How many of the `captioned_count` rows were already in the part."""


class Worker:
    def __init__(
        self,
        model_spec: ModelSpec,
        settings: dict[str, str],
        output_store: OutputStore,
        device: str,
        thread_count: int,
    ) -> None:
        self._model_spec = model_spec
        self._settings = settings
        self._output_store = output_store
        self._device = device
        self._thread_count = thread_count

    def __call__(self, unit: WorkUnit) -> UnitResult:
        try:
            return self._update_part(unit)
        except Exception as error:  # A failure in one unit must not stop the others.
            reason = redact_credentials(str(error) or repr(error))
            return UnitResult(
                "", error_message=f"{unit}: not written, and the next run will retry it: {reason}"
            )

    def _update_part(self, unit: WorkUnit) -> UnitResult:
        """Caption the files that have no row or a retryable error, and keep all other rows."""
        sources = unit.get_sources()
        stored_rows = self._output_store.read_part(unit.key)
        pending = _find_pending_sources(sources, stored_rows)
        rows = [row for row in stored_rows or [] if get_source(row) not in pending]
        reused_count = sum(get_source(row) in sources and not row.get("error") for row in rows)
        if pending:
            with self._output_store.track_attempt(unit.key):
                model = self._model_or_error
                if isinstance(model, str):
                    error_message = f"a worker cannot load the model: {redact_credentials(model)}"
                    return UnitResult("", error_message=error_message, is_fatal=True)
                rows += _caption_files(unit.filesystem, list(pending.values()), model)
                self._output_store.write_part(unit.key, rows)
        rows = [row for row in rows if get_source(row) in sources]
        failures = [row for row in rows if row.get("error")]
        error_message = _format_row_error(failures[0]) if failures else ""
        return UnitResult(
            unit.key, len(rows) - len(failures), len(failures), error_message, reused_count=reused_count
        )

    @cached_property
    def _model_or_error(self) -> LoadedModel | str:
        """The model, or an error message. It loads lazily, since a worker may get only finished units."""
        os.environ["OMP_NUM_THREADS"] = str(self._thread_count)  # Before PyTorch is imported.
        try:
            model = self._model_spec.load_model(self._device)
        except (CutlineError, OSError) as error:
            return str(error)
        return (
            model if model.settings == self._settings else "its copy of the model differs from the driver's"
        )


def _find_pending_sources(
    sources: dict[str, InputFile], stored_rows: list[Row] | None
) -> dict[str, InputFile]:
    if stored_rows is None:
        return sources
    finished = {get_source(row) for row in stored_rows if row.get("error") not in RETRYABLE_ERRORS}
    # A shard's part is complete even if it has no rows.
    return {source: file for source, file in sources.items() if source not in finished and not file.is_shard}


def _caption_files(filesystem: FileSystem, files: list[InputFile], model: LoadedModel) -> list[Row]:
    rows: list[Row] = []

    def iter_image_bytes() -> Iterator[bytes]:
        """Append a row for every image, and yield the content of those that could be read."""
        for columns, content in read_images(filesystem, files):
            if isinstance(content, str):
                rows.append(columns | {"error": content})
            else:
                rows.append(columns)
                yield content

    captions = list(model.generate_captions(iter_image_bytes()))
    for row, caption in zip([row for row in rows if "error" not in row], captions, strict=True):
        row.update(caption.to_row())
    return rows


def _format_row_error(row: Row) -> str:
    if row.get("shard") in (None, row["file"]):
        return f"{row['file']}: {row['error']}"
    return f"{row['shard']}: {row['file']}: {row['error']}"
