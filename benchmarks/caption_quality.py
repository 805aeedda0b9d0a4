"""Caption quality metrics for the captioning benchmarks. CIDEr is pycocoevalcap's, which needs Java."""

import json
import re
from collections import defaultdict

import numpy as np
from pycocoevalcap.cider.cider import Cider
from scoring_baseline import tokenize_groups

import cutline

_PERSON_PATTERN = re.compile(
    r"\b(men|women|children|ladies|babies|families|(man|woman|boy|girl|person|people|child|kid|guy|lady|player"
    r"|baby|toddler|couple|crowd|someone|skier|surfer|snowboarder|skateboarder|rider|batter|worker|family)s?)\b",
    re.IGNORECASE,
)


def read_references(file):
    """Return the captions in a COCO annotation file, by image file name."""
    coco = json.loads(file.read_bytes())
    names = {image["id"]: image["file_name"] for image in coco["images"]}
    references = defaultdict(list)
    for row in coco["annotations"]:
        references[names[row["image_id"]]].append(row["caption"])
    return references


def compute_cider(captions, references):
    """Return each image's CIDEr, times 100."""
    reference_tokens = tokenize_groups(references[name] for name in captions)
    candidate_tokens = tokenize_groups([text] for text in captions.values())
    _, image_scores = Cider().compute_score(reference_tokens, candidate_tokens)
    return 100 * image_scores


def has_no_person(references):
    """Whether an image's `references` mention no person. Five are required, since one often omits people."""
    return len(references) >= 5 and not _PERSON_PATTERN.search(" ".join(references))


def format_hallucinated_people(captions, references):
    """Return "M of N": N images contain no person, and M of their captions mention one."""
    names = [name for name in captions if has_no_person(references[name])]
    hallucination_count = sum(bool(_PERSON_PATTERN.search(captions[name])) for name in names)
    return f"{hallucination_count} of {len(names)}"


def format_mean(scores):
    """Return the mean of `scores` with its standard error."""
    return f"{scores.mean():.1f} ± {scores.std(ddof=1) / np.sqrt(len(scores)):.1f}"


def format_quality(captions, references, baseline_captions=None):
    """Return CIDEr, hallucinated people, Cutline's CHAIR, and the CIDEr gain over `baseline_captions`."""
    scores = compute_cider(captions, references)
    chair = cutline.score(captions, {name: references[name] for name in captions}, metrics=["chair"])
    text = (
        f"CIDEr {format_mean(scores)}, hallucinated people {format_hallucinated_people(captions, references)}"
    )
    text += f", CHAIRs {100 * chair['CHAIRs']:.1f}, CHAIRi {100 * chair['CHAIRi']:.1f}"
    if baseline_captions:
        text += f", difference {format_mean(scores - compute_cider(baseline_captions, references))}"
    return text
