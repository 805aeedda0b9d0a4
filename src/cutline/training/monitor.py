"""Report training progress: a progress bar, sample captions, a learning curve plot and TensorBoard logs."""

import logging
import math
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tensorboardX import SummaryWriter
from tqdm import tqdm

from cutline.data.writers.reports import escape_control_characters
from cutline.storage.checkpoint import EvaluationRecord, TrainerState
from cutline.training.validation import Validator
from cutline.utils.filesystem import replace_atomically

log = logging.getLogger(__name__)

LEARNING_CURVE_FILE = "curve.png"
LOG_DIRECTORY = "logs"

_EVENT_FILE_PREFIX = "events.out.tfevents."
_EVENT_FILE_DIGITS = 10
_SAMPLE_CAPTION_COUNT = 2
_PLOT_INTERVAL_SECONDS = 15
_PLOT_COLUMN_COUNT = 3


class TrainingMonitor:
    def __init__(self, output_directory: Path, validator: Validator, silent: bool) -> None:
        self._output_directory = output_directory
        self._validator = validator
        self._silent = silent
        self._logged_record_count = 0
        self._next_plot_time = time.monotonic() + _PLOT_INTERVAL_SECONDS

    @contextmanager
    def track_stage(self, stage_name: str, state: TrainerState) -> Iterator[None]:
        """Show a progress bar during the block, and write the logs and the plot after it."""
        if state.steps and not self._silent and state.earlier_steps:
            log.info("Next stage: %s.", stage_name)
        self._last_step = state.earlier_steps + state.steps
        disable = True if self._silent else None  # None: shown on a terminal only.
        with tqdm(
            desc=stage_name, total=state.steps, initial=state.step, smoothing=0, leave=False, disable=disable
        ) as self._progress_bar:
            yield
        if not self._silent:
            self._write_tensorboard_events(state.history)
            self._plot_learning_curve(state.history)

    def report_step(self, metrics: dict[str, float]) -> None:
        self._progress_bar.set_postfix(metrics, refresh=False)
        self._progress_bar.update()

    def report_validation(
        self, history: Sequence[EvaluationRecord], captions: Sequence[str], is_best: bool
    ) -> None:
        if self._silent or not history[-1].metrics:
            return
        record = history[-1]
        with tqdm.external_write_mode(sys.stderr):
            step_prefix = f"Step {record.step}/{self._last_step}, " if self._last_step else ""
            elapsed = tqdm.format_interval(record.seconds)
            suffix = " (saved)" if is_best else ""
            log.info("%s%s: %s%s", step_prefix, elapsed, format_metrics(record.metrics), suffix)
            for example, caption in zip(
                self._validator.examples, captions[:_SAMPLE_CAPTION_COUNT], strict=False
            ):
                log.info("  %s", escape_control_characters(f"{Path(example.name).name}: {caption}"))
        self._write_tensorboard_events(history)
        if time.monotonic() > self._next_plot_time:
            self._plot_learning_curve(history)

    def _write_tensorboard_events(self, history: Sequence[EvaluationRecord]) -> None:
        """Write the new records to a new event file.

        A resumed run replaces all event files, which may hold records from after its checkpoint.
        """
        directory = self._output_directory / LOG_DIRECTORY
        if self._logged_record_count == len(history):
            return
        if not self._logged_record_count:  # Other files in the directory are the user's.
            for path in directory.glob(_EVENT_FILE_PREFIX + "[0-9]" * _EVENT_FILE_DIGITS):
                path.unlink()
        directory.mkdir(exist_ok=True)
        path = directory / f"{_EVENT_FILE_PREFIX}{len(history):0{_EVENT_FILE_DIGITS}d}"
        with replace_atomically(path) as temporary_path:
            events = _serialize_events(history[self._logged_record_count :], temporary_path)
            temporary_path.write_bytes(events)
        self._logged_record_count = len(history)

    def _plot_learning_curve(self, history: Sequence[EvaluationRecord]) -> None:
        from matplotlib.figure import Figure

        names = list(dict.fromkeys(name for record in reversed(history) for name in record.metrics))
        row_count = max(1, math.ceil(len(names) / _PLOT_COLUMN_COUNT))
        figure = Figure(figsize=(10, 2.6 * row_count))
        figure.subplots_adjust(
            left=0.06, right=0.98, bottom=0.2 / row_count, top=1 - 0.14 / row_count, hspace=0.5, wspace=0.25
        )
        for index, name in enumerate(names, start=1):
            records = [record for record in history if name in record.metrics]
            steps = [record.step for record in records]
            values = [_scale_for_display(name, record.metrics[name]) for record in records]
            axes = figure.add_subplot(row_count, _PLOT_COLUMN_COUNT, index, xlabel="step")
            axes.plot(steps, values, ".-")
            axes.set_title(f"{'validation' if name in self._validator.metric_keys else 'training'} {name}")
            axes.grid(alpha=0.3)
        with replace_atomically(self._output_directory / LEARNING_CURVE_FILE) as temporary_path:
            figure.savefig(temporary_path, format="png")
        self._next_plot_time = time.monotonic() + _PLOT_INTERVAL_SECONDS


def _serialize_events(records: Sequence[EvaluationRecord], temporary_directory: Path) -> bytes:
    """Return the content of a TensorBoard event file. `temporary_directory` is created and removed.

    `SummaryWriter` names its file after the time and the host, and does not write it atomically.
    """
    # The queue is unbounded, so that `add_scalar` cannot block if the writer's thread has failed.
    with SummaryWriter(str(temporary_directory), max_queue=0) as writer:
        for record in records:
            for name, value in record.metrics.items():
                writer.add_scalar(name.replace(" ", "_"), value, record.step, walltime=record.seconds)
    [event_file] = temporary_directory.iterdir()
    content = event_file.read_bytes()
    shutil.rmtree(temporary_directory)
    return content


def format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {_scale_for_display(name, value):.4g}" for name, value in metrics.items())


def _scale_for_display(name: str, value: float) -> float:
    """Multiply caption metrics, whose names are capitalized, by 100, as papers report them."""
    return 100 * value if name[0].isupper() else value
