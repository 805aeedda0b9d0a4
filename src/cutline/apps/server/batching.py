"""Dynamic batching: one worker thread runs the jobs that were queued during its previous batch."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from cutline.decoding.cancellation import set_cancel_condition


class BatchTask(Protocol):
    """Items share a batch if their tasks are equal."""

    @property
    def batch_size(self) -> int: ...

    def run_batch(self, items: Sequence[Any]) -> Sequence[Any]:
        """Return one result for each item, in order."""


class _Job(NamedTuple):
    task: BatchTask
    item: Any
    future: Future[Any]
    """Stays pending while the job runs, so that it can be cancelled then too."""
    is_background: bool


class Batcher:
    """Runs the oldest job next, without waiting to fill its batch. Background jobs run after all others."""

    def __init__(self, thread_name: str, on_batch: Callable[[int], None] = lambda size: None) -> None:
        self._on_batch = on_batch
        self._pending_jobs: list[_Job] = []
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, thread_name_prefix=thread_name)

    def submit_job(self, task: BatchTask, item: Any, background: bool = False) -> Future[Any]:
        """Return the job's future. Cancelling it dequeues the job, or interrupts an all-cancelled batch."""
        job = _Job(task, item, Future(), background)
        with self._lock:
            self._pending_jobs.append(job)
        self._executor.submit(self._process_next_batch)  # One call per job drains the queue.
        return job.future

    def close(self) -> None:
        self._executor.shutdown()

    def _process_next_batch(self) -> None:
        batch = self._dequeue_batch()
        if not batch:
            return
        if not batch[0].is_background:
            self._on_batch(len(batch))
        self._run_batch(batch)

    def _dequeue_batch(self) -> list[_Job]:
        batch: list[_Job] = []
        with self._lock:
            pending_jobs = self._pending_jobs
            self._pending_jobs = []
            for job in sorted(pending_jobs, key=lambda job: job.is_background):
                if batch and (job.task != batch[0].task or len(batch) == job.task.batch_size):
                    self._pending_jobs.append(job)
                elif not job.future.cancelled():
                    batch.append(job)
        return batch

    def _run_batch(self, batch: list[_Job]) -> None:
        try:
            with set_cancel_condition(lambda: all(job.future.cancelled() for job in batch)):
                results = batch[0].task.run_batch([job.item for job in batch])
                job_results = list(zip(batch, results, strict=True))
        except Exception as error:
            if len(batch) > 1:  # Run each job alone, so that only the one that causes the error fails.
                for job in batch:
                    if not job.future.cancelled():
                        self._run_batch([job])
            elif batch[0].future.set_running_or_notify_cancel():
                batch[0].future.set_exception(error)
        else:
            for job, result in job_results:
                if job.future.set_running_or_notify_cancel():
                    job.future.set_result(result)
