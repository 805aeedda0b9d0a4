"""Expand `shard-{000..009}.tar` and `{train,val}.tar` with the library that WebDataset uses."""

import re
from itertools import islice

from braceexpand import braceexpand

from cutline.errors import CutlineError

MAX_EXPANSION_COUNT = 1_000_000


def expand_braces(url: str) -> list[str]:
    """Return the URLs that `url` expands to, or `[url]` if it has no list or range."""
    # braceexpand holds each range in memory before it yields the first result.
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", url)
    if all(abs(int(last) - int(first)) < MAX_EXPANSION_COUNT for first, last in ranges):
        try:
            urls = list(islice(braceexpand(url, escape=False), MAX_EXPANSION_COUNT + 1))
        except ValueError:  # Unbalanced braces.
            return [url]
        if len(urls) <= MAX_EXPANSION_COUNT:
            return urls
    raise CutlineError(f"{url}: expands to more than {MAX_EXPANSION_COUNT:,} names. Use a wildcard.")
