"""Compare the throughput of `cutline bulk` and `cutline caption`, as subprocesses on the same images.

    python benchmarks/bulk.py DIRECTORY [--images 600] [--price 0.04] [--model NAME]

Each is timed on 8 images and on all, to separate start-up time from throughput. Run it on an idle machine.
"""

import argparse
import os
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
from timing import CUTLINE_COMMAND, time_command

from cutline.data.file_listing import find_images

SHORT_RUN_SIZE = 8
PART_SIZE = 100


def write_shards(files, directory):
    """Pack `files` into tar shards of `PART_SIZE` images, and return their paths."""
    shards = []
    for start in range(0, len(files), PART_SIZE):
        shard = Path(directory, f"{start:06}.tar")
        with tarfile.open(shard, "w", dereference=True) as archive:
            for index, file in enumerate(files[start : start + PART_SIZE]):
                archive.add(file, f"{index:06}{file.suffix}")
        shards.append(shard)
    return shards


def time_caption(files, flags):
    run = time_command([*CUTLINE_COMMAND, "caption", "--format", "jsonl", *flags], files)
    assert len(run.output.splitlines()) == len(files)
    return run.seconds


def time_bulk(files, flags, use_shards=False):
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory, "out")
        command = [*CUTLINE_COMMAND, "bulk", "--out", output_directory, *flags]
        if use_shards:
            run = time_command(command, write_shards(files, temporary_directory))
        else:
            run = time_command([*command, "--part-size", str(PART_SIZE)], files)
        assert pq.read_table(output_directory).num_rows == len(files)
    return run.seconds


BENCHMARKS = {
    "caption": time_caption,
    "bulk, files": time_bulk,
    "bulk, shards": partial(time_bulk, use_shards=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--price", type=float, default=0.04, help="dollars per core-hour")
    parser.add_argument("--model", default="default")
    arguments = parser.parse_args()

    files = find_images([arguments.directory]).images[: arguments.images]
    if len(files) <= SHORT_RUN_SIZE:
        parser.error(f"more than {SHORT_RUN_SIZE} images are needed, not {len(files)}")
    core_count = len(os.sched_getaffinity(0))
    flags = ["--model", arguments.model, "--device", "cpu"]
    time_caption(files[:1], flags)  # Download and compile.
    for name, time_run in BENCHMARKS.items():
        short_seconds = time_run(files[:SHORT_RUN_SIZE], flags)
        full_seconds = time_run(files, flags)
        throughput = (len(files) - SHORT_RUN_SIZE) / (full_seconds - short_seconds)
        startup_seconds = short_seconds - SHORT_RUN_SIZE / throughput
        core_hours = 1e8 / throughput * core_count / 3600
        print(
            f"{name}: start-up {startup_seconds:.1f} s, "
            f"then {throughput:.2f} images/s on {core_count} cores; "
            f"100 million take {core_hours:,.0f} core-hours, ${core_hours * arguments.price:,.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
