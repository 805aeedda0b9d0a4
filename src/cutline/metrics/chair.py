"""CHAIR (Rohrbach et al., 2018): objects that a caption mentions but no reference or box contains."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cutline.metrics.coco_categories import find_object_mentions
from cutline.metrics.statistics import MetricStatistics


class ChairResult(NamedTuple):
    statistics: list[MetricStatistics]
    hallucinated_objects: list[list[str]]  # the category of each hallucinated mention, for each caption


def find_reference_objects(references: Iterable[str]) -> set[str]:
    """Return the COCO categories that an image's tokenized references mention."""
    return set(find_object_mentions(" ; ".join(references)))


def compute_chair(lines: Sequence[str], reference_objects: Sequence[set[str]]) -> ChairResult:
    """Return the fractions of captions (CHAIRs) and of object mentions (CHAIRi) with a hallucination.

    `invented_people` is the fraction of the images without a person whose caption mentions one.
    """
    mentions = [find_object_mentions(line) for line in lines]
    hallucinated = [
        [category for category in categories if category not in objects]
        for categories, objects in zip(mentions, reference_objects, strict=True)
    ]
    statistics = [
        MetricStatistics.from_ratio("CHAIRs", list(map(bool, hallucinated))),
        MetricStatistics.from_ratio("CHAIRi", list(map(len, hallucinated)), list(map(len, mentions))),
    ]
    has_no_person = ["person" not in objects for objects in reference_objects]
    if any(has_no_person):
        hallucinates_person = ["person" in categories for categories in hallucinated]
        statistics.append(MetricStatistics.from_ratio("invented_people", hallucinates_person, has_no_person))
    return ChairResult(statistics, hallucinated)
