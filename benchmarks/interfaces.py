"""Measure the latency and throughput of each feature through Python, the command line and HTTP.

    python benchmarks/interfaces.py IMAGES TRAINED_MODEL [one] [many] [features] [--scale 1]

IMAGES is a directory of JPEGs that no setting was tuned on. The command line's time includes start-up, and
the other two are timed with their models loaded. Run it on an idle machine.
"""

import argparse
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from serving import CLIENT_COUNT, start_server
from timing import CUTLINE_COMMAND, time_command

import cutline

FEATURE_OPTIONS: list[dict[str, Any]] = [
    {},
    {"best": True},
    {"detail": True},
    {"keyword": "table"},
    {"keywords": "auto"},
    {"style": "funny"},
    {"regions": 3},
    {"paragraph": True},
]
IMAGE_SIZES = {"256 px": (256, 256), "24 MP": (6000, 4000)}
# Matrix multiplication only. Both vision towers have 85 million weights, with 784 and 196 patches. The
# language model has 106 million, with about 130 tokens. Attention and the output layer are never int8.
OPERATIONS_PER_IMAGE = {
    "default": {torch.int8: 161e9, torch.bfloat16: 26e9},
    "trained": {torch.bfloat16: 35e9},
}


def time_call(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def format_flags(options):
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]


def post_image(client, route, fields, file):
    client.post(route, files={"image": file.read_bytes()}, data=fields).raise_for_status()


def print_row(name, *cells):
    print(f"| {name} |", " | ".join(f"{cell:.3g}" if cell else "" for cell in cells), "|", flush=True)


def print_latencies(name, files, call_python, command_arguments, call_http=None):
    """Print the seconds that each interface takes for `files[1]`, after a warm-up on `files[0]`."""
    warmup_file, file = files[:2]
    call_python(warmup_file)
    if call_http:
        call_http(warmup_file)
    command_seconds = time_command([*CUTLINE_COMMAND, *command_arguments, file]).seconds
    python_seconds = time_call(call_python, file)
    http_seconds = time_call(call_http, file) if call_http else None
    print_row(name, python_seconds, command_seconds, http_seconds)


def benchmark_latency(files, trained_model, temporary_directory, scale):
    for label, model, option_sets in (
        ("default", "default", FEATURE_OPTIONS),
        ("trained", trained_model, [{}]),
    ):
        captioner = cutline.load(model)
        with start_server(model) as client:
            for options in option_sets:
                print_latencies(
                    " ".join([label, *format_flags(options)]),
                    files,
                    partial(captioner.caption, **options),
                    ["caption", "--model", model, *format_flags(options)],
                    partial(post_image, client, "/caption/upload", options),
                )
            if label == "trained":
                output_file = temporary_directory / "explained.png"
                print_latencies(
                    "trained, explain",
                    files,
                    partial(cutline.explain, model=captioner, caption="A dog."),
                    ["explain", "--model", model, "--caption", "A dog.", "-o", output_file],
                    partial(post_image, client, "/explain", {"caption": "A dog."}),
                )
    search_directory = temporary_directory / "searched"
    search_directory.mkdir()
    for file in files[:20]:
        shutil.copy(file, search_directory)
    index = cutline.Index(search_directory)
    print_latencies(
        "search, a new sentence",
        files,
        lambda _: index.images(f"a {time.time()}"),
        ["search", search_directory],
    )


def measure_throughputs(captioner: cutline.Captioner, model, client, files, options):
    """Return the images per second of Python, the command line and HTTP."""
    command = [*CUTLINE_COMMAND, "caption", "--model", model, *format_flags(options)]
    upload_file = partial(post_image, client, "/caption/upload", options)
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        durations = (
            time_call(lambda: list(captioner.caption_many(files, **options))),
            time_command(command, files).seconds,
            time_call(lambda: list(executor.map(upload_file, files))),
        )
    return [len(files) / seconds for seconds in durations]


def benchmark_throughput(files, trained_model, temporary_directory, scale):
    """The last column is the upper bound that the hardware's matrix multiplication speed sets."""
    for label, model, image_counts in (
        ("default", "default", (100, 24)),
        ("trained", trained_model, (1000, 100)),
    ):
        captioner = cutline.load(model)
        captioner.caption(files[0])
        with start_server(model) as client:
            for (size_name, size), image_count in zip(IMAGE_SIZES.items(), image_counts, strict=True):
                resized_files = [
                    create_resized_copy(file, size, temporary_directory)
                    for file in files[: round(image_count * scale)]
                ]
                min_seconds = sum(
                    operation_count / measure_matmul_speed(dtype)
                    for dtype, operation_count in OPERATIONS_PER_IMAGE[label].items()
                )
                throughputs = measure_throughputs(captioner, model, client, resized_files, {})
                print_row(f"{label}, {len(resized_files)} of {size_name}", *throughputs, 1 / min_seconds)


def benchmark_features(files, trained_model, temporary_directory, scale):
    captioner = cutline.load()
    timed_files = files[: round(12 * scale)]
    with start_server("default") as client:
        for options in FEATURE_OPTIONS:
            captioner.caption(files[-1], **options)  # Warm up.
            post_image(client, "/caption/upload", options, files[-1])
            throughputs = measure_throughputs(captioner, "default", client, timed_files, options)
            print_row(" ".join(["default", *format_flags(options)]), *throughputs)


def measure_matmul_speed(dtype, size=2048):
    """Return the peak operations per second for a product of two (size, size) matrices."""
    matrix = torch.randint(-9, 9, (size, size)).to(dtype)
    multiply = torch._int_mm if dtype == torch.int8 else torch.mm
    return 2 * size**3 / min(time_call(multiply, matrix, matrix) for _ in range(20))


def create_resized_copy(file, size, directory):
    copy = directory / f"{size[0]}-{file.name}"
    if not copy.exists():
        Image.open(file).convert("RGB").resize(size, Image.Resampling.BILINEAR).save(copy, quality=92)
    return copy


BENCHMARKS = {"one": benchmark_latency, "many": benchmark_throughput, "features": benchmark_features}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("trained_model")
    parser.add_argument("benchmarks", nargs="*", metavar="|".join(BENCHMARKS))
    parser.add_argument("--scale", type=float, default=1, help="a factor for the image counts")
    arguments = parser.parse_args()

    files = sorted(arguments.images.glob("*.jpg"))
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in arguments.benchmarks or BENCHMARKS:
            BENCHMARKS[name](files, arguments.trained_model, Path(temporary_directory), arguments.scale)


if __name__ == "__main__":
    main()
