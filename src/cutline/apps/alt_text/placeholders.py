"""Track source offsets through the Markdown and HTML parsers, which do not report them.

At each offset where alt text could be inserted, a copy of the page gets a placeholder that encodes the
offset. If it is parsed as an attribute of an image, the image is real, and not in code, a comment or a title.
"""

import re
import secrets
from pathlib import PurePosixPath
from urllib.parse import quote

from cutline.data.file_listing import IMAGE_SUFFIXES

_PLACEHOLDER_PREFIX = f"cutline{secrets.token_hex(8)}"
OFFSET_PLACEHOLDER = re.compile(rf"{_PLACEHOLDER_PREFIX}p(\d+)x")
TEMPLATE_PLACEHOLDER = re.compile(rf"{_PLACEHOLDER_PREFIX}t(\d+)x(\d+)x")
"""Replaces a template tag, whose quotes, spaces and `>` would mislead both parsers."""
UNPARSED_PLACEHOLDER = re.compile(rf"{_PLACEHOLDER_PREFIX}u(\d+)x")
"""Marks syntax that may produce an image, but that the parsers do not interpret."""

# Elements that pass text from the Markdown renderer to the HTML parser, which knows the context.
MARKDOWN_TAG = f"{_PLACEHOLDER_PREFIX}-markdown"
INDENTED_CODE_TAG = f"{_PLACEHOLDER_PREFIX}-indented"

_IMAGE_OR_TEMPLATE_SYNTAX = re.compile(
    r"""
      (?P<tag> <(?:img|image|input)(?=[\s/>]) )
    | (?P<brackets> !\[(?=\s*\][(\[]) )
    | (?<!(?<!\\)\\) !\[\[ (?P<wiki_target> [^\[\]|\\\#<>`"\r\n]+ )
      (?: \\?\| (?:\d+(?:x\d+)?)? | \#[^\[\]|\r\n]* )? \]\] (?!\()
    | (?P<directive> (?<=```|~~~|:::) \{(?:image|figure)\} )
    | (?P<code> \{(?:%-?|\{<)\s*(?P<end>end|/)?(?:highlight|comment)(?!\w|-\w)[^{}`]*\}\}? )
    | \{\{[^{}`]*\}\} | \{%[^{}`]*%\} | \{\#[^{}`]*\#\} | \$\{[^{}`\n]*\} | <[?%][^<`\n]*?[?%]>
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
# A shortcode or helper that generates an image, or image syntax inside a template tag.
_TEMPLATE_IMAGE = re.compile(
    r"""
      \A(?:\{\{[<%]|\{%|<%=)-?\s*(?:include\s+["']?)?[\w/-]{0,40}?(?:figure|image|img|picture)(?:_tag)?\b
    | \A\{\{-?\s*(?:figure|image|img|picture)\(
    | <img[\s/>] | !\[\s*\][(\[]
    """,
    re.VERBOSE | re.IGNORECASE,
)
_CLOSING_OR_COMMENT_TAG = re.compile(r"\{#|\{[{%][<%-]?\s*(?:/|end)")
_ALT_ARGUMENT = re.compile(r"\b(?:alt|caption)\s*[=:]")
_DIRECTIVE_ALT_OPTION = re.compile(r".*(?:\n[ \t>]*(?::\w|---|[\w-]+:).*)*?\n[ \t>]*:?alt:")
_MAX_DIRECTIVE_LENGTH = 2000  # characters


def insert_placeholders(text: str, start: int) -> str:
    """Return `text[start:]` with placeholders. Their offsets refer to the complete `text`."""

    def replace_match(match: re.Match[str]) -> str:
        match_start = start + match.start()
        match_end = start + match.end()
        unparsed_placeholder = f"{_PLACEHOLDER_PREFIX}u{match_start}x"
        if match["code"]:  # Jekyll's and Hugo's code blocks.
            return "</pre>" if match["end"] else "<pre>"
        if match["tag"]:
            return f"{match[0]} {_PLACEHOLDER_PREFIX}p{match_end}x"
        if match["brackets"]:
            return f"{match[0]}{_PLACEHOLDER_PREFIX}p{match_end}x"
        if match["wiki_target"]:
            return _convert_wiki_embed(match, match_end)
        if match["directive"]:  # MyST
            has_alt = _DIRECTIVE_ALT_OPTION.match(text, match_end, match_end + _MAX_DIRECTIVE_LENGTH)
            return match[0] if has_alt else match[0] + unparsed_placeholder
        template_placeholder = f"{_PLACEHOLDER_PREFIX}t{match_start}x{match_end}x"
        if _can_generate_image_without_alt(match[0]):
            return template_placeholder + unparsed_placeholder
        return template_placeholder

    return _IMAGE_OR_TEMPLATE_SYNTAX.sub(replace_match, text[start:])


def mark_as_unparsed(fragment: str) -> str:
    """Return `fragment`, which was parsed as plain text, with its offset placeholders as unparsed ones."""
    return OFFSET_PLACEHOLDER.sub(rf"{_PLACEHOLDER_PREFIX}u\1x", fragment)


def _convert_wiki_embed(match: re.Match[str], match_end: int) -> str:
    """Return `![[a.png]]` as a CommonMark image, with the offset of its `|size` or else of its `]]`."""
    target = match["wiki_target"].strip()
    if PurePosixPath(target).suffix.lower() not in {*IMAGE_SUFFIXES, ".svg"}:
        return match[0]
    tail = match.string[match.end("wiki_target") : match.end()]
    offset = match_end - len("]]" if tail.startswith("#") else tail)
    return f"![{_PLACEHOLDER_PREFIX}p{offset}x]({quote(target, errors='surrogateescape')})"


def _can_generate_image_without_alt(template_tag: str) -> bool:
    if _CLOSING_OR_COMMENT_TAG.match(template_tag) or _ALT_ARGUMENT.search(template_tag):
        return False
    return bool(_TEMPLATE_IMAGE.search(template_tag))


def restore_source_text(fragment: str, source_text: str) -> str:
    """Return `fragment` without placeholders, with its template tags restored from `source_text`."""
    return TEMPLATE_PLACEHOLDER.sub(
        lambda match: source_text[int(match[1]) : int(match[2])], _remove_offset_placeholders(fragment)
    )


def remove_placeholders(fragment: str) -> str:
    return TEMPLATE_PLACEHOLDER.sub("", _remove_offset_placeholders(fragment))


def _remove_offset_placeholders(fragment: str) -> str:
    return UNPARSED_PLACEHOLDER.sub("", OFFSET_PLACEHOLDER.sub("", fragment))
