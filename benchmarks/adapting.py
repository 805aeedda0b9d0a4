"""Adapt a Flickr8k model to UCM's aerial images without paired data: the `show-adapt-tell` ablation.

    python benchmarks/adapting.py FLICKR8K UCM SOURCE_MODEL OUT [--split val] [VARIANT...]

To remove the pairing, UCM's training images are copied under random names, and their captions are shuffled.
"""

import argparse
import random
import shutil
from pathlib import Path

from methods import format_paired_comparison

import cutline
from cutline.data.dataset import read_dataset
from cutline.metrics.scores import Scores

NO_SEEDING = {"seeding": False}
VARIANTS = {
    "words alone": {**NO_SEEDING, "critic_epochs": 0, "reward_epochs": 0},
    "domain critic alone": {**NO_SEEDING, "reward": "domain"},
    "pair critic alone": {**NO_SEEDING, "reward": "pair"},
    "both critics": NO_SEEDING,
    "default": {},
}


def create_unpaired_data(ucm, output_directory):
    """Return a directory of images and a file of sentences, creating them on the first call."""
    image_directory = output_directory / "images"
    text_file = output_directory / "sentences.txt"
    if not text_file.exists():
        examples = read_dataset(ucm).get_split("train")
        rng = random.Random(0)
        image_directory.mkdir(parents=True, exist_ok=True)
        for index, example in enumerate(rng.sample(examples, len(examples))):
            shutil.copyfile(example.name, image_directory / f"{index}.jpg")
        sentences = [caption for example in examples for caption in example.captions]
        text_file.write_text("\n".join(rng.sample(sentences, len(sentences))))
    return image_directory, text_file


def train_variant(name, flickr, ucm, source_model, output_directory):
    image_directory, text_file = create_unpaired_data(ucm, output_directory)
    settings = VARIANTS[name]
    return cutline.train(
        image_directory,
        output_directory / name,
        method="show-adapt-tell",
        start=source_model,
        text=text_file,
        source=None if settings.get("seeding", True) else flickr,
        **settings,
    )


def compute_shuffled_cider(scores: Scores, ucm):
    """Return the CIDEr of the same captions when they are assigned to random images."""
    references = {example.name: example.captions for example in read_dataset(ucm).examples}
    shuffled = random.Random(0).sample(scores.captions, len(scores.captions))
    return cutline.score(shuffled, [references[name] for name in scores.images], metrics=["cider"])["CIDEr"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("flickr", "ucm", "source_model", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS))
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    ucm = arguments.ucm

    models = {"source only": arguments.source_model}
    for name in arguments.variants:
        models[name] = train_variant(name, arguments.flickr, ucm, arguments.source_model, arguments.out)
    models["supervised"] = cutline.train(ucm, arguments.out / "supervised", start=arguments.source_model)
    results = {}
    for name, model in models.items():
        scores = cutline.evaluate(model, ucm, split=arguments.split)
        results[name] = scores
        unguided_cider = cutline.evaluate(model, ucm, split=arguments.split, lookahead=0)["CIDEr"]
        print(
            f"{name}: CIDEr {100 * scores['CIDEr']:.1f}, with no planning {100 * unguided_cider:.1f}, "
            f"on shuffled images {100 * compute_shuffled_cider(scores, ucm):.1f}, "
            f"{len(set(scores.captions))} distinct captions"
        )
        print(*scores.captions[::40], sep=" | ", flush=True)
    print(format_paired_comparison(results, ucm))


if __name__ == "__main__":
    main()
