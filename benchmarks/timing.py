"""Helpers that time a subprocess, and compare the throughput of two functions."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

CUTLINE_COMMAND = [sys.executable, "-m", "cutline"]


class TimedRun(NamedTuple):
    seconds: float
    peak_memory_mb: float
    output: bytes

    @property
    def captions(self):
        """The captions by file name, if `output` is JSON Lines."""
        return {Path(row["file"]).name: row["caption"] for row in map(json.loads, self.output.splitlines())}

    @property
    def throughput(self):
        """Images per second, including start-up."""
        return len(self.captions) / self.seconds

    def __str__(self):
        return (
            f"{len(self.captions)} images, {self.throughput:.3f} images/s, peak {self.peak_memory_mb:.0f} MB"
        )


def time_command(command, files=()) -> TimedRun:
    """Run `command` with `files` appended. Exit if it fails."""
    start_time = time.perf_counter()
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}  # Keeps hub requests out of the baseline's time.
    process = subprocess.Popen(
        [*command, *files], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return TimedRun(time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e6, output)


def compare_throughput(label, item_count, run_cutline, run_baseline, round_count):
    """Print the median items per second of two functions that each process `item_count` items per call.

    They alternate for `round_count` rounds, after one warm-up round.
    """

    def measure_throughput(function):
        start_time = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return item_count / (time.perf_counter() - start_time)

    rounds = [
        (measure_throughput(run_cutline), measure_throughput(run_baseline)) for _ in range(1 + round_count)
    ]
    throughput, baseline_throughput = map(median, zip(*rounds[1:], strict=True))
    speedup = throughput / baseline_throughput
    print(
        f"{label}: cutline {throughput:.1f}, baseline {baseline_throughput:.1f}, {speedup:.2f}x", flush=True
    )
