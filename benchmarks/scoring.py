"""Compare Cutline's scorer with pycocoevalcap 1.2, which needs Java.

    python benchmarks/scoring.py DATA [tokens] [agreement] [speed] [growth] [reward]

DATA contains the directories scoring/, coco/, flickr8k/, flickrstyle/, ucm/ and poems/.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import scoring_baseline

import cutline
from cutline.data.readers import read_captions
from cutline.text.ptb import tokenize_lines

REFERENCE_FILE = "scoring/captions_val2017.json"
RESULT_FILES = ["scoring/show_and_tell_results.json", "scoring/gan_results.json"]
FLICKR_CAPTION_FILE = "flickr8k/Flickr8k.token.txt"
OTHER_CAPTION_FILES = ["coco/captions_train.json", "coco/captions_val.json", "ucm/dataset.json"]
STYLE_CAPTION_FILES = ["flickrstyle/funny.csv", "flickrstyle/romantic.csv"]
SCORE_COMMAND = [sys.executable, "-m", "cutline", "score", "--json"]
BASELINE_COMMAND = [sys.executable, scoring_baseline.__file__]


def read_captions_by_image(path):
    return {image.name: image.captions for image in read_captions(path).images}


def compare_tokens(data):
    texts = [
        caption
        for name in [
            REFERENCE_FILE,
            *RESULT_FILES,
            FLICKR_CAPTION_FILE,
            *OTHER_CAPTION_FILES,
            *STYLE_CAPTION_FILES,
        ]
        for captions in read_captions_by_image(data / name).values()
        for caption in captions
    ]
    texts += [json.loads(line)["text"] for line in (data / "poems/poems.jsonl").read_bytes().splitlines()]
    expected_lines = scoring_baseline.tokenize_groups([texts])[0]
    actual_lines = tokenize_lines(texts)
    mismatch_count = sum(
        actual != expected for actual, expected in zip(actual_lines, expected_lines, strict=True)
    )
    print(
        f"tokens differ in {mismatch_count} of {len(texts):,} captions: "
        f"{1 - mismatch_count / len(texts):.4%} identical"
    )


def compare_scores(data):
    references = read_captions_by_image(data / REFERENCE_FILE)
    corpora = {}
    for name in RESULT_FILES:
        results = read_captions_by_image(data / name)
        corpora[name] = [[*captions, *references[image]] for image, captions in results.items()]
    corpora["Flickr8k, first reference held out"] = list(
        read_captions_by_image(data / FLICKR_CAPTION_FILE).values()
    )

    for name, images in corpora.items():
        candidates = [captions[0] for captions in images]
        reference_lists = [captions[1:] for captions in images]
        actual = cutline.score(candidates, reference_lists)
        expected = scoring_baseline.compute_scores(candidates, reference_lists)
        match_count = sum(
            tokenize_lines(captions) == tokens
            for captions, tokens in zip(images, expected["tokens"], strict=True)
        )
        print(f"{name}: {len(images):,} images, tokens agree in {match_count:,}")
        for metric, expected_score in expected["corpus"].items():
            image_scores = np.array([row[metric] for row in actual.per_image.values()])
            max_difference = np.abs(image_scores - expected["images"][metric]).max()
            print(
                f"  {metric:8} {actual[metric]:.6f}"
                f"  corpus difference {abs(actual[metric] - expected_score):.0e}"
                f"  largest difference for an image {max_difference:.0e}"
            )


def measure_process(command, **environment):
    """Return the seconds and peak megabytes of `command`. The peak is that of its largest process."""
    start_time = time.perf_counter()
    process = subprocess.Popen(
        ["/usr/bin/time", "-f", "%M", *map(str, command)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=os.environ | environment,
    )
    messages = process.communicate()[1].decode()
    if process.returncode:
        sys.exit(messages)
    return time.perf_counter() - start_time, int(messages.split()[-1]) * 1024 / 1e6


def format_runs(runs):
    return f"{median(seconds for seconds, _ in runs):.2f} s, {max(memory for _, memory in runs):.0f} MB"


def benchmark_speed(data):
    files = [data / RESULT_FILES[0], data / REFERENCE_FILE]
    with tempfile.TemporaryDirectory() as cache:
        print(
            "first run, which builds the index:",
            format_runs([measure_process(SCORE_COMMAND + files, CUTLINE_CACHE=cache)]),
        )
        commands = {
            "pycocoevalcap": BASELINE_COMMAND,
            "cutline, the same four metrics": [*SCORE_COMMAND, "--metrics", "bleu,meteor,rouge,cider"],
            "cutline, everything": SCORE_COMMAND,
        }
        rounds = [
            [measure_process(command + files, CUTLINE_CACHE=cache) for command in commands.values()]
            for _ in range(3)
        ]
    medians = np.median(np.array(rounds)[:, :, 0], axis=0)
    for name, runs, seconds in zip(commands, zip(*rounds, strict=True), medians, strict=True):
        print(f"{name}: {format_runs(runs)}, {medians[0] / seconds:.1f}x")


def benchmark_scaling(data):
    """Score copies of val2017 with two words of each caption swapped, so that each copy adds n-grams."""
    references = read_captions_by_image(data / REFERENCE_FILE)
    results = read_captions_by_image(data / RESULT_FILES[0])
    rng = random.Random(0)

    def swap_random_words(caption):
        words = caption.split()
        if len(words) > 1:
            first, second = rng.sample(range(len(words)), 2)
            words[first], words[second] = words[second], words[first]
        return " ".join(words)

    for size in (10, 500, 5000, 15_000, 50_000):
        images = (list(results) * 10)[:size]
        with tempfile.TemporaryDirectory() as directory:
            files = [Path(directory, "results.json"), Path(directory, "references.json")]
            for file, captions in zip(files, (results, references), strict=True):
                rows = [
                    {"image_id": index, "caption": swap_random_words(caption)}
                    for index, image in enumerate(images)
                    for caption in captions[image]
                ]
                file.write_text(json.dumps(rows))
            print(
                f"{size:,} images:", format_runs([measure_process(SCORE_COMMAND + files) for _ in range(3)])
            )


def benchmark_reward(data):
    """Time the CIDEr reward of one self-critical step: 32 images with 5 samples each."""
    images = [
        tokenize_lines(captions) for captions in read_captions_by_image(data / FLICKR_CAPTION_FILE).values()
    ]
    cider = cutline.CiderReward([lines[1:] for lines in images])
    batches = np.random.default_rng(0).integers(len(images) - 5, size=(200, 32))
    start_time = time.perf_counter()
    for batch in batches:
        cider([images[image + offset][0] for image in batch for offset in range(5)], batch.repeat(5))
    seconds = (time.perf_counter() - start_time) / len(batches)
    print(f"reward for 160 captions: {1000 * seconds:.1f} ms, {160 / seconds:,.0f} captions/s")


BENCHMARKS = {
    "tokens": compare_tokens,
    "agreement": compare_scores,
    "speed": benchmark_speed,
    "growth": benchmark_scaling,
    "reward": benchmark_reward,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("benchmarks", nargs="*", default=list(BENCHMARKS))
    arguments = parser.parse_args()
    for name in arguments.benchmarks:
        BENCHMARKS[name](arguments.data)


if __name__ == "__main__":
    main()
