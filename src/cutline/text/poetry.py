"""Convert poems between multi-line text and a single line with separators."""

import re
from collections.abc import Sequence

LINE_SEPARATOR = " / "
"""Replaces a line break where text must be a single line. A vocabulary treats it as a word."""


def split_poem_lines(poem: str) -> list[str]:
    return [line for line in map(str.strip, re.split(r"\n|(?<!\S)/(?!\S)", poem)) if line]


def join_poem_lines(poem: str) -> str:
    return LINE_SEPARATOR.join(split_poem_lines(poem))


def split_stanzas(poem: str, line_count: int) -> list[str]:
    """Return groups of `line_count` lines, each joined by `LINE_SEPARATOR`.

    The last group may be one line short. A smaller remainder is appended to the previous group.
    """
    lines = split_poem_lines(poem)
    starts = range(0, max(1, len(lines) - line_count + 2), line_count)
    return [
        LINE_SEPARATOR.join(lines[start:end]) for start, end in zip(starts, [*starts[1:], None], strict=True)
    ]


def wrap_to_line_lengths(prose: str, template_lines: Sequence[str]) -> str:
    """Split `prose` into lines with the word counts of `template_lines`, joined by `LINE_SEPARATOR`."""
    words = prose.split()
    lines = []
    for length in (len(line.split()) for line in template_lines):
        lines.append(" ".join(words[:length]))
        words = words[length:]
    return LINE_SEPARATOR.join(filter(None, lines))
