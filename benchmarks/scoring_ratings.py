"""Correlate each metric with human ratings, and test the match score on wrong captions. Needs SciPy.

    python benchmarks/scoring_ratings.py DATA

The ratings are those of Hodosh, Young and Hockenmaier (2013): three raters for each image and caption.
"""

import sys
import time
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau

import cutline
from cutline.apps.human_eval.flickr8k_annotations import read_expert_annotations
from cutline.data.readers import read_captions
from cutline.data.readers.instances import read_instances


def print_correlations(directory, matcher: cutline.Matcher):
    references = {
        image.name: image.captions for image in read_captions(directory / "Flickr8k.token.txt").images
    }
    rated = []
    for pair in read_expert_annotations(directory / "ExpertAnnotations.txt").rated_captions:
        source, caption_index = pair.caption.split("#")
        if source != pair.image:  # A caption of the image itself would be scored against itself.
            rated.append((pair.image, references[source][int(caption_index)], pair.answers))
    images, captions, ratings = zip(*sorted(rated), strict=True)

    scores = cutline.score(captions, [references[image] for image in images])
    names = ["Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr"]
    columns = {name: [row[name] for row in scores.per_image.values()] for name in names}
    columns["1 - CHAIRi"] = [1 - row["CHAIRi"] for row in scores.per_image.values()]
    captions_by_file = {}
    for image, caption in zip(images, captions, strict=True):
        captions_by_file.setdefault(directory / "images" / image, []).append(caption)
    columns["match"] = [
        match.score for matches in matcher.match_many(captions_by_file.items()) for match in matches
    ]

    print(f"{len(rated):,} pairs. Kendall's tau-c over all ratings, and tau-b against each pair's mean:")
    for name, values in columns.items():
        tau_c = kendalltau(np.repeat(values, 3), np.ravel(ratings), variant="c").statistic
        print(f"  {name:10} {tau_c:.3f} {kendalltau(values, np.mean(ratings, axis=1)).statistic:.3f}")


def print_mismatch_detection(directory, matcher: cutline.Matcher):
    """Score each image with its index first caption, and with that of another image."""
    images = read_captions(directory / "captions_val.json").images
    order = np.random.default_rng(0).permutation(len(images))
    items = [
        (directory / "val" / images[index].file, [images[index].captions[0], images[other_index].captions[0]])
        for index, other_index in zip(order, np.roll(order, 1), strict=True)
    ]
    start_time = time.perf_counter()
    right, wrong = np.array([[match.score for match in matches] for matches in matcher.match_many(items)]).T
    throughput = len(items) / (time.perf_counter() - start_time)
    print(f"{len(items)} images with two captions each: {throughput:.1f} images/s")
    print(f"  median score: right {np.median(right):.3f}, wrong {np.median(wrong):.3f}")
    print(f"  area under the ROC curve: {np.mean(right[:, None] > wrong):.4f}")
    print(f"  below 0.03: {np.mean(right < 0.03):.1%} of the right, {np.mean(wrong < 0.03):.1%} of the wrong")


def print_chair_scores(data):
    references = data / "scoring/captions_val2017.json"
    instances_file = data / "coco/instances_val.json"
    annotated_ids = {image.id for image in read_instances(instances_file).images}
    images = read_captions(data / "scoring/show_and_tell_results.json").images
    results = {image.id: image.captions for image in images if image.id in annotated_ids}
    for name, boxes in (("references alone", None), ("with boxes", instances_file)):
        scores = cutline.score(results, references, metrics=["chair"], boxes=boxes)
        print(f"CHAIR on {len(results)} images, {name}:", scores)


def main(data):
    matcher = cutline.Matcher()
    print_chair_scores(data)
    print_mismatch_detection(data / "coco", matcher)
    print_correlations(data / "flickr8k", matcher)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
