"""Create validation and test splits that are disjoint from the training split."""

import logging
from collections.abc import Mapping
from hashlib import sha256

from cutline.data.dataset import Dataset, Example
from cutline.data.readers.captions import format_name_list
from cutline.errors import CutlineError

log = logging.getLogger(__name__)

_MAX_HELD_OUT_IMAGES = 1000

SplitAssignments = Mapping[bytes, str]
"""The split of each image digest, for a model and the models that it was fine-tuned from."""


def create_missing_splits(
    dataset: Dataset, holdout_fraction: float, seed: int, previous_assignments: SplitAssignments
) -> list[str]:
    """Assign training examples to the held-out splits that `dataset` lacks, and return their names.

    Only images that are not in `previous_assignments` are newly held out. They are ordered by a hash of
    their content and `seed`, so duplicates of an image get the same split.
    """
    existing_splits = {example.split for example in dataset.examples if example.split}
    candidates = _exclude_held_out(dataset.get_split("train") or dataset.get_split(None), dataset)
    if not candidates:
        names = " and ".join(sorted(existing_splits - {"train"}))
        reason = f"all its images are in {names}" if names else "none of its captioned images can be read"
        raise CutlineError(f"{dataset.source}: nothing to train on: {reason}.")

    if "val" in existing_splits or not holdout_fraction:
        missing_splits = []
    elif existing_splits:
        missing_splits = ["val"]
    else:
        missing_splits = ["val", "test"]

    digests = {example.digest for example in candidates}
    assignments = {digest: previous_assignments[digest] for digest in digests & previous_assignments.keys()}
    new_digests = sorted(
        digests - assignments.keys(), key=lambda digest: sha256(b"%d" % seed + digest).digest()
    )
    holdout_count = min(int(holdout_fraction * len(new_digests)), _MAX_HELD_OUT_IMAGES)
    for split in missing_splits:
        assignments |= dict.fromkeys(new_digests[:holdout_count], split)
        new_digests = new_digests[holdout_count:]
    for example in candidates:
        split = assignments.get(example.digest, "")
        example.split = split if split in missing_splits else "train"
    if not dataset.get_split("train"):
        raise CutlineError(f"{dataset.source}: nothing to train on: the initial model held out every image.")
    return missing_splits


def merge_split_assignments(dataset: Dataset, previous_assignments: SplitAssignments) -> SplitAssignments:
    """Return `previous_assignments` updated from `dataset`. A training image stays a training image."""
    current_assignments = {example.digest: example.split for example in dataset.examples if example.split}
    return {
        **previous_assignments,
        **current_assignments,
        **{digest: split for digest, split in previous_assignments.items() if split == "train"},
    }


def _exclude_held_out(examples: list[Example], dataset: Dataset) -> list[Example]:
    held_out = {example.digest for example in dataset.examples if example.split not in ("train", None)}
    duplicates = [example for example in examples if example.digest in held_out]
    if duplicates:
        log.warning(
            "Excluded from training, because they are also in another split: %s",
            format_name_list([example.name for example in duplicates]),
        )
    for example in duplicates:
        example.split = None
    return [example for example in examples if example.digest not in held_out]
