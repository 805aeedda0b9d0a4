"""Render Markdown that contains placeholders as HTML, so that one parser handles both formats."""

import html
import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict

from cutline.apps.alt_text.placeholders import (
    INDENTED_CODE_TAG,
    MARKDOWN_TAG,
    OFFSET_PLACEHOLDER,
    UNPARSED_PLACEHOLDER,
    mark_as_unparsed,
)
from cutline.errors import CutlineError

_MAX_NESTING_DEPTH = 100
# As in `![](a.png){: role="presentation" }`, which kramdown, MkDocs and Pandoc read.
_ATTRIBUTE_LIST = re.compile(r"\{[^{}]*\}")
_ATTRIBUTE = re.compile(r"""(?<![\w-])([\w-]+)=("[^"]*"|'[^']*'|[^\s}]*)""")

# Starts a block whose content is indented: an MkDocs admonition or tab, a footnote, or a definition.
_CONTAINER_MARKER = re.compile(
    r"""(?:!!!|\?\?\?\+?)[ \t]*(?=[\w"])|===[!+]{0,2}[ \t]+(?=")|\[\^[^\]\s]+\]:[ \t]*|:[ \t]+"""
)
_CONTAINER_INDENT = 4
# A line that opens a block of PyMdown Extensions, such as `/// tab | Title`, or that closes one.
_BLOCK_DELIMITER = re.compile(r"^[ \t]*/{3,}[ \t]*(?P<name>[\w-]*)", re.MULTILINE)
# The info strings of fences that contain Markdown and not code: MyST directives and Obsidian admonitions.
_PROSE_FENCE = re.compile(
    r"ad-\w|\{(?:admonition|attention|card|caution|container|danger|div|dropdown|epigraph|error|figure|grid|hint"
    r"|important|list-table|margin|note|only|seealso|sidebar|tab|table|tip|toggle|topic|warning)(?![a-z])"
)


class _PlaceholderRenderer(RendererHTML):
    """markdown-it calls the method that is named after each token's type."""

    def image(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        image = tokens[idx]
        alt_text = image.content.strip()
        if OFFSET_PLACEHOLDER.fullmatch(alt_text):  # It becomes an attribute, as in an HTML page.
            image.attrs = {alt_text: "", "src": image.attrs["src"]}
        else:
            image.attrSet("alt", image.content)
        if idx + 1 < len(tokens):
            _move_attribute_list(tokens[idx + 1], image)
        return self.renderToken(tokens, idx, options, env)

    def text(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        return mark_as_unparsed(super().text(tokens, idx, options, env))

    def code_block(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        code = f"<{INDENTED_CODE_TAG}>{html.escape(tokens[idx].content)}</{INDENTED_CODE_TAG}>"
        # Inside any raw element, indented text is examined but not edited.
        return f"<span>{code}</span>" if tokens[idx].meta.get("is_ambiguous") else code

    def fence(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        info = tokens[idx].info.strip()
        if info == "{=html}":  # Pandoc's raw block.
            return tokens[idx].content
        placeholders = "".join(match[0] for match in UNPARSED_PLACEHOLDER.finditer(info))
        if _PROSE_FENCE.match(info):
            return f"{placeholders}<{MARKDOWN_TAG}>{html.escape(tokens[idx].content)}</{MARKDOWN_TAG}>"
        return placeholders + super().fence(tokens, idx, options, env)


class _VerbatimLinkParser(MarkdownIt):
    """Neither validates nor normalizes URLs. This is safe because its output never reaches a browser."""

    def validateLink(self, url: str) -> bool:
        return True

    def normalizeLink(self, url: str) -> str:
        return url


def _move_attribute_list(next_token: Token, image: Token) -> None:
    """If `next_token` is text that starts with `{name=value ...}`, move those attributes to `image`."""
    if next_token.type != "text":
        return
    match = _ATTRIBUTE_LIST.match(next_token.content)
    if match:
        image.attrs |= {name: value.strip("\"'") for name, value in _ATTRIBUTE.findall(match[0])}
        next_token.content = next_token.content[match.end() :]


def _parse_container(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """A markdown-it block rule: parse the lines indented under `_CONTAINER_MARKER` as blocks, not as code."""
    content_start = state.bMarks[start_line] + state.tShift[start_line]
    marker = _CONTAINER_MARKER.match(state.src, content_start, state.eMarks[start_line])
    if not marker or state.is_code_block(start_line):
        return False
    if silent:
        return True
    saved_indents = state.blkIndent, state.tShift[start_line], state.sCount[start_line]
    # As in a list item, the rest of the marker's line is the first line of the content.
    state.blkIndent = state.sCount[start_line] + _CONTAINER_INDENT
    state.sCount[start_line] = state.blkIndent
    state.tShift[start_line] = 0
    line_start = state.bMarks[start_line]
    state.bMarks[start_line] = marker.end()
    state.push("container_open", "blockquote", 1)
    state.md.block.tokenize(state, start_line, end_line)
    state.push("container_close", "blockquote", -1)
    state.bMarks[start_line] = line_start
    state.blkIndent, state.tShift[start_line], state.sCount[start_line] = saved_indents
    return True


_PARSER = _VerbatimLinkParser(
    "js-default", {"html": True, "maxNesting": _MAX_NESTING_DEPTH}, renderer_cls=_PlaceholderRenderer
)
_PARSER.block.ruler.before(
    "fence", "container", _parse_container, {"alt": ["paragraph", "reference", "blockquote"]}
)


def _mark_ambiguous_code(tokens: Sequence[Token]) -> None:
    """Set `meta["is_ambiguous"]` on each indented code block that a dialect may render as Markdown.

    PyMdown Extensions does so if the code's `///` block is in an indented container.
    """
    open_block_count = 0
    for token in tokens:
        if token.type == "inline":
            for name in _BLOCK_DELIMITER.findall(token.content):
                open_block_count = open_block_count + 1 if name else max(0, open_block_count - 1)
        elif token.type == "code_block":
            token.meta["is_ambiguous"] = open_block_count > 0 and token.level > 0


def render_html(markdown: str, env: EnvType) -> str:
    """Return `markdown` as HTML. `env` collects the link references that all fragments of a page share."""
    tokens = _PARSER.parse(markdown, env)
    if any(token.level >= _MAX_NESTING_DEPTH - 1 for token in tokens):  # The parser drops deeper content.
        raise CutlineError(f"nested deeper than the limit of {_MAX_NESTING_DEPTH} levels")
    _mark_ambiguous_code(tokens)
    return str(_PARSER.renderer.render(tokens, _PARSER.options, env))
