"""The driver: it lists the inputs, sends work units to the workers, and counts the results."""

from collections import Counter
from collections.abc import Iterator, Sequence

from cutline.apps.batch_inference.cluster import WorkerPool
from cutline.apps.batch_inference.credentials import redact_credentials
from cutline.apps.batch_inference.filesystems import resolve_output_url, wrap_storage_errors
from cutline.apps.batch_inference.model_spec import ModelSpec
from cutline.apps.batch_inference.output_store import OutputStore
from cutline.apps.batch_inference.partitioning import WorkUnit, find_units
from cutline.apps.batch_inference.planning import WorkPlan
from cutline.apps.batch_inference.worker import UnitResult, Worker
from cutline.apps.summary import format_counts, format_skipped_files
from cutline.errors import CutlineError


class BatchInferenceJob:
    def __init__(
        self,
        inputs: Sequence[str],
        output_url: str,
        format_name: str = "parquet",
        part_size: int = 1000,
        overwrite: bool = False,
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.unfinished_units: list[WorkUnit] = []
        self._unsupported_counts: Counter[str] = Counter()
        self._unlisted_count = 0
        self._output_url = output_url
        self._filesystem, self._directory = resolve_output_url(output_url)
        self._format_name = format_name
        self._part_size = part_size
        self._overwrite = overwrite
        self.units = list(find_units(inputs, part_size, self._unsupported_counts))
        if not self.units:
            names = ", ".join(map(redact_credentials, inputs))
            raise CutlineError(
                f"no images or tar shards in {names}{format_skipped_files(self._unsupported_counts)}"
            )

    def process_units(self, model_spec: ModelSpec, worker_pool: WorkerPool) -> Iterator[UnitResult]:
        """Yield each unit's result as it completes. `self.units` is final once the first is yielded."""
        if worker_pool.device == "cpu":
            settings = model_spec.load_model("cpu").settings
        else:  # The driver may lack a GPU, and so may not support the requested precision.
            settings = model_spec.load_model("auto", precision="auto").settings
        output_store = OutputStore(self._filesystem, self._directory, self._format_name, settings)
        with wrap_storage_errors(self._output_url):
            plan = WorkPlan(output_store, self.units, self._part_size)
            if not self._overwrite:
                plan.check_conflicts()
            output_store.remove_temporary_files()
            plan.apply_changes(delete_unlisted=self._overwrite)
        self.units = plan.units
        self._unlisted_count = plan.unlisted_count
        pending_units = {unit.key: unit for unit in self.units}
        worker = Worker(
            model_spec, settings, output_store, worker_pool.device, worker_pool.threads_per_worker
        )
        # Workers also count the rows of finished units, since there may be too many for the driver to read.
        for result in worker_pool.map_unordered(worker, self.units):
            if result.is_fatal:
                raise CutlineError(result.error_message)
            if pending_units.pop(result.unit_key, None):
                # A new unit has reused rows too, if a worker of this run died after writing its part.
                reused_count = result.reused_count if plan.has_part(result.unit_key) else 0
                self.counts += Counter({"done by an earlier run": reused_count})
                self.counts += Counter(
                    captioned=result.captioned_count - reused_count, failed=result.failed_count
                )
            yield result
        self.unfinished_units = list(pending_units.values())
        with wrap_storage_errors(self._output_url):
            output_store.remove_temporary_files()

    def format_summary(self) -> str:
        text = f"{format_counts(dict(sorted(self.counts.items())), self._unsupported_counts)}."
        if self.unfinished_units:
            text += f" {len(self.unfinished_units)} of {len(self.units)} parts are missing, such as that of"
            text += f" {self.unfinished_units[0]}. Run again to retry them."
        if self._unlisted_count:
            text += f" Kept the rows of {self._unlisted_count} files that are not among the inputs;"
            text += " --overwrite deletes them."
        return text
