"""Train a method and score it on the test split: one row of the table in docs/methods.md.

    python benchmarks/methods.py DATA MODEL [flags of cutline train]
    python benchmarks/methods.py flickr8k models/up-down --method up-down
    python benchmarks/methods.py flickr8k models/scst --method scst --from models/transformer

With --from, it also prints the paired difference from that model.
"""

import argparse
import os
import subprocess
import sys
import time

import cutline
from cutline.data.dataset import read_dataset
from cutline.metrics.report import format_comparison_table
from cutline.metrics.scores import Scores

TIMED_IMAGE_COUNT = 96


def measure_throughput(captioner: cutline.Captioner, files):
    """Return images per second from JPEG files to captions, with no cached features."""
    captioner.caption(files[-1])  # Warm up.
    start_time = time.perf_counter()
    captions = list(captioner.caption_many(files[:TIMED_IMAGE_COUNT]))
    return len(captions) / (time.perf_counter() - start_time)


def get_captions_by_image(scores: Scores):
    return dict(zip(scores.images, scores.captions, strict=True))


def format_paired_comparison(results, data, images=None):
    """Return a table of each system's difference from the first. `results` maps names to `Scores`."""
    systems = {name: get_captions_by_image(scores) for name, scores in results.items()}
    baseline_captions = next(iter(systems.values()))
    examples = read_dataset(data, images).examples
    references = {example.name: example.captions for example in examples if example.name in baseline_captions}
    return format_comparison_table(cutline.compare(systems, references, metrics=["bleu", "cider"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("data", "model", "--images"):
        parser.add_argument(name)
    parser.add_argument("--from", dest="start")
    arguments, _ = parser.parse_known_args()

    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "cutline", "train", sys.argv[1], "--out", *sys.argv[2:]], check=True
    )
    times = os.times()
    print(f"{(time.perf_counter() - start_time) / 60:.1f} minutes of wall time", end=", and ")
    print(f"{(times.children_user + times.children_system) / 60:.1f} of CPU time", flush=True)

    captioner = cutline.load(arguments.model)
    scores = cutline.evaluate(captioner, arguments.data, images=arguments.images)
    low, high = scores.intervals()["CIDEr"]
    score_keys = ("Bleu_4", "METEOR", "CIDEr", "unique", "seen", "bad_endings")
    print(*(f"{key} {100 * scores[key]:.1f}" for key in score_keys if key in scores), sep=", ")
    print(
        f"CIDEr's 95% interval: {100 * low:.1f} to {100 * high:.1f}; perplexity: {scores.get('perplexity')}"
    )
    print(*scores.captions[:5], sep="\n")
    if arguments.start:
        before = cutline.evaluate(arguments.start, arguments.data, images=arguments.images)
        print(format_paired_comparison({"before": before, "after": scores}, arguments.data, arguments.images))
    print(f"{measure_throughput(captioner, scores.images):.1f} images/s")


if __name__ == "__main__":
    main()
