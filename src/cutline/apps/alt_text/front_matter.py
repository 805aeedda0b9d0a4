"""Distinguish a page's front matter from content between two `---` thematic breaks."""

import re
from dataclasses import dataclass

_FRONT_MATTER_BLOCK = re.compile(
    r"\ufeff?(---|\+\+\+)[ \t]*(?=[\r\n])(.*?)[\r\n](?:\1|\.\.\.)[ \t]*(?![^\r\n])", re.DOTALL
)
_YAML_KEY = re.compile(r"""(?:"[^"]*"|'[^']*'|[\w$@][\w$@./:-]*(?: [\w-]+){0,3}) *:(?:\s|$)""")
_YAML_CONTINUATION = re.compile(r"[ \t\]}]|-(?:\s|$)")
_LANGUAGE_FIELD = re.compile(
    r"""[\r\n](?:lang|language|locale)[ \t]*[:=][ \t]*["']?([\w-]+)""", re.IGNORECASE
)


@dataclass(frozen=True)
class FrontMatter:
    body_start: int
    """The offset at which parsing starts."""
    ambiguous_end: int = 0
    """Text before this offset may be front matter or content, so it is examined but never edited."""
    language: str = ""


def parse_front_matter(text: str) -> FrontMatter:
    bom_length = int(text.startswith("\ufeff"))
    block = _FRONT_MATTER_BLOCK.match(text)
    if not block:
        return FrontMatter(bom_length)
    language = next(iter(_LANGUAGE_FIELD.findall(block[2])), "")
    if block[1] == "+++":
        return FrontMatter(block.end(), language=language)

    all_lines = re.split(r"\r\n?|\n", block[2])[1:]
    lines = [line for line in all_lines if line.strip() and not line.startswith("#")]
    if not lines or not _YAML_KEY.match(lines[0].lstrip(" {")):
        return FrontMatter(bom_length)
    is_mapping = all(_YAML_KEY.match(line) or _YAML_CONTINUATION.match(line) for line in lines)
    # Pandoc parses `---` before a blank line as a thematic break, and Jekyll as front matter.
    if is_mapping and all_lines[0].strip():
        return FrontMatter(block.end(), language=language)
    return FrontMatter(bom_length, block.end(), language)
