"""The summary line of a run over directories."""

from collections import Counter
from collections.abc import Mapping

_MAX_LISTED_SUFFIXES = 8


def format_counts(outcome_counts: Mapping[str, int], unsupported_counts: Counter[str]) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcome_counts.items())
    return (counts or "0 captioned") + format_skipped_files(unsupported_counts)


def format_skipped_files(unsupported_counts: Counter[str]) -> str:
    """Return a clause that counts the skipped files by suffix, or "" if there are none."""
    if not unsupported_counts:
        return ""
    most_common = unsupported_counts.most_common(_MAX_LISTED_SUFFIXES)
    suffix_counts = ", ".join(f"{count} {suffix}" for suffix, count in most_common)
    return f"; {unsupported_counts.total()} unsupported skipped ({suffix_counts})"
