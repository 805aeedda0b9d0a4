"""Statistics that detect repeated captions, copies of training captions, and incomplete sentences."""

import re
from collections.abc import Sequence, Set

from cutline.metrics.statistics import MetricStatistics

_BAD_ENDING = re.compile(
    r"(?:^| )(?:an?|the|its|their|and|or|with|of|in|on|at|to|for|from|by|near|upon|before|after|is|are|am)$"
)


def compute_diversity(lines: Sequence[str]) -> dict[str, float]:
    """Return corpus-level statistics, which have no per-image value and no confidence interval."""
    return {
        "unique": len(set(lines)) / len(lines),
        "vocabulary": len({word for line in lines for word in line.split()}),
    }


def compute_seen_fraction(lines: Sequence[str], training_lines: Set[str]) -> MetricStatistics:
    return MetricStatistics.from_ratio("seen", [line in training_lines for line in lines])


def compute_bad_ending_fraction(lines: Sequence[str]) -> MetricStatistics:
    return MetricStatistics.from_ratio(
        "bad_endings", [bool(_BAD_ENDING.search(line.lower())) for line in lines]
    )
