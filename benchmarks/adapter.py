"""Measure what `--from default` gains from 200 captioned images, and what it loses on COCO.

    python benchmarks/adapter.py PAIRS COCO_CAPTIONS MODEL [flags of cutline train]

PAIRS is a dataset with splits, such as Flickr8k. Only the images of COCO_CAPTIONS that have five captions are
used: tune on captions_train.json, and report on captions_val.json.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from caption_quality import format_hallucinated_people
from methods import get_captions_by_image
from timing import CUTLINE_COMMAND

import cutline
from cutline.data.dataset import read_dataset

SPLIT_SIZES = {"train": 200, "val": 16, "test": 100}


def select_rows(data):
    """Return a deterministic subset of each split, as the rows of a JSON caption file."""
    dataset = read_dataset(data)
    rows = []
    for split, size in SPLIT_SIZES.items():
        for example in sorted(dataset.get_split(split), key=lambda example: example.digest)[:size]:
            file = str(Path(example.name).resolve())
            rows.append({"file": file, "captions": example.captions, "split": example.split})
    return rows


def train_adapter(rows, model, flags):
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_file = Path(temporary_directory, "pairs.json")
        data_file.write_text(json.dumps(rows))
        command = [*CUTLINE_COMMAND, "train", str(data_file), "--from", "default", "--out", model, *flags]
        start_time = time.perf_counter()
        subprocess.run(command, check=True)
    print(f"{(time.perf_counter() - start_time) / 60:.1f} minutes")


def compare_with_default(label, model, data):
    """Print the CIDEr on `data` before and after tuning, and return both models' captions by image."""
    before = cutline.evaluate("default", data)
    after = cutline.evaluate(model, data)
    systems = {"before": get_captions_by_image(before), "after": get_captions_by_image(after)}
    low, high = cutline.compare(systems, data, metrics=["cider"]).differences["after"]["CIDEr"].interval
    print(
        f"{label}: CIDEr {100 * before['CIDEr']:.1f} to {100 * after['CIDEr']:.1f}, "
        f"a gain of {100 * low:.1f} to {100 * high:.1f}"
    )
    return list(systems.values())


def main(pairs, coco, model, *flags):
    rows = select_rows(pairs)
    train_adapter(rows, model, flags)
    compare_with_default("in-domain test images", model, rows)

    coco_examples = read_dataset(coco).examples
    references = {example.name: example.captions for example in coco_examples if len(example.captions) >= 5}
    before, after = compare_with_default("COCO", model, references)
    counts = [format_hallucinated_people(captions, references) for captions in (before, after)]
    print("hallucinated people:", *counts, sep="  ")
    for pair in list(zip(before.values(), after.values(), strict=True))[:8]:
        print(pair)


if __name__ == "__main__":
    main(*sys.argv[1:])
