"""Compare `cutline serve` with the command line and the library, and soak-test it with mixed requests.

    python benchmarks/serving.py IMAGES [throughput] [overhead] [soak] [--model NAME|DIR] [--count N]

IMAGES is a directory of JPEGs. Run it on an idle machine.
"""

import argparse
import base64
import json
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from statistics import mean, median

import httpx2
from timing import CUTLINE_COMMAND, time_command

import cutline

CLIENT_COUNT = 16


@contextmanager
def start_server(model):
    """Run `cutline serve` on a free loopback port, and yield an HTTP client for it."""
    command = [*CUTLINE_COMMAND, "serve", "--model", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(1) as log:
        try:
            matches = (re.search(r"http://127\S+", line) for line in server.stderr)
            url = next(filter(None, matches))[0]
            log.submit(sys.stderr.writelines, server.stderr)
            with httpx2.Client(base_url=url, timeout=600, trust_env=False) as client:
                yield client
        finally:
            server.send_signal(signal.SIGINT)


def read_metric(client, name):
    return float(re.search(f"^{name} (.*)", client.get("/metrics").text, re.MULTILINE)[1])


def upload_image(client, content):
    return client.post("/caption/upload", files={"image": content})


def benchmark_throughput(model, files, count=160):
    """Both figures exclude start-up. For the command line, the time of a one-image run is subtracted."""
    files = files[:count]
    command = [*CUTLINE_COMMAND, "caption", "--format", "jsonl", "--model", model]
    time_command(command, files[:1])  # Compile.
    single_run = time_command(command, files[:1])
    full_run = time_command(command, files)
    command_throughput = (len(files) - 1) / (full_run.seconds - single_run.seconds)
    with start_server(model) as client, ThreadPoolExecutor(CLIENT_COUNT) as executor:
        start_time = time.perf_counter()
        responses = list(
            executor.map(lambda file: upload_image(client, file.read_bytes()).raise_for_status(), files)
        )
        throughput = len(responses) / (time.perf_counter() - start_time)
        batch_count = read_metric(client, "cutline_batch_images_count")
        mean_batch_size = read_metric(client, "cutline_batch_images_sum") / batch_count
    print(f"command line: {command_throughput:.2f} images/s ({full_run.throughput:.2f} with its start-up)")
    print(
        f"{CLIENT_COUNT} clients: {throughput:.2f} images/s, {throughput / command_throughput:.0%} of that, "
        f"in batches of {mean_batch_size:.1f}"
    )


def benchmark_overhead(model, files, count=40):
    def measure_milliseconds(function, *arguments):
        time.sleep(0.1)  # Wait for the other process's threads to stop spinning.
        start_time = time.perf_counter()
        function(*arguments)
        return 1000 * (time.perf_counter() - start_time)

    captioner = cutline.load(model)
    contents = [file.read_bytes() for file in files[: count + 1]]
    with start_server(model) as client:
        pairs = [
            (
                measure_milliseconds(captioner.caption, content),
                measure_milliseconds(upload_image, client, content),
            )
            for content in contents
        ]
    pairs = pairs[1:]  # The first is a warm-up.
    overheads = [server - library for library, server in pairs]
    library, server = map(median, zip(*pairs, strict=True))
    print(f"one client: library {library:.0f} ms, server {server:.0f} ms")
    print(f"  added to the same image: median {median(overheads):.1f} ms, mean {mean(overheads):.1f} ms")


def create_mixed_requests(content):
    """Return five valid and five invalid requests, as (expected status, route, keyword arguments)."""
    uri = f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": uri}}]}]
    truncated_json = {
        "content": json.dumps({"image": uri})[:-9],
        "headers": {"Content-Type": "application/json"},
    }
    return [
        (200, "/caption", {"json": {"image": uri}}),
        (422, "/", {"content": content[: len(content) // 2]}),
        (200, "/caption/upload", {"files": {"image": content}, "data": {"n": 2}}),
        (422, "/caption/upload", {"files": {"image": content[::-1]}}),
        (200, "/v1/chat/completions", {"json": {"messages": messages}}),
        (400, "/caption", {"json": {"image": uri, "beam": 999}}),
        (200, "/v1/chat/completions", {"json": {"messages": messages, "stream": True}}),
        (400, "/caption", truncated_json),
        (200, "/", {"content": content}),
        (400, "/caption", {"json": {"image": "photo.jpg"}}),
    ]


def run_soak_test(model, files, count=2000):
    resident_megabytes = []

    def send_request(index, file):
        expected, route, request_arguments = create_mixed_requests(file.read_bytes())[index % 10]
        status = client.post(route, **request_arguments).status_code
        if (index + 1) % max(1, count // 10) == 0:
            resident_megabytes.append(round(read_metric(client, "process_resident_memory_bytes") / 1e6))
        return expected, status

    with start_server(model) as client, ThreadPoolExecutor(CLIENT_COUNT) as executor:
        status_counts = Counter(executor.map(send_request, range(count), cycle(files)))
    correct_counts = {
        status: total for (expected, status), total in status_counts.items() if status == expected
    }
    correct_count = sum(correct_counts.values())
    print(f"{correct_count} of {count} requests got the expected status: {correct_counts}")
    print(f"  MB resident after each tenth: {resident_megabytes}")
    if correct_count < count:
        sys.exit(f"(expected, actual): {status_counts}")


BENCHMARKS = {"throughput": benchmark_throughput, "overhead": benchmark_overhead, "soak": run_soak_test}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("benchmarks", nargs="*", metavar="|".join(BENCHMARKS))
    parser.add_argument("--model", default="default")
    parser.add_argument("--count", type=int, help="overrides each benchmark's number of images or requests")
    arguments = parser.parse_args()

    files = sorted(arguments.images.glob("*.jpg"))
    overrides = {"count": arguments.count} if arguments.count else {}
    for name in arguments.benchmarks or BENCHMARKS:
        BENCHMARKS[name](arguments.model, files, **overrides)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
