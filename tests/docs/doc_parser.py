"""The pages of the manual, and the examples in them."""

import shlex
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


class Command(NamedTuple):
    before: list  # Variables, a launcher, or what is piped in.
    arguments: list
    after: list  # Redirections.


def parse_page(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def extract_commands(block):
    """The calls of `cutline` in a console block. Where lines have a prompt, the others are output."""
    lines = block.replace("\\\n", " ").splitlines()
    for line in [line[2:] for line in lines if line.startswith("$ ")] or lines:
        words = shlex.split(line, comments=True)
        if "cutline" in words and "install" not in words:
            index = words.index("cutline")
            before = words[:index]
            rest = words[index + 1 :]
            arguments = list(takewhile(lambda word: word not in ("<", ">", "|"), rest))
            yield Command(before, arguments, rest[len(arguments) :])
