"""Parse HTML that contains placeholders, to find the images without alt text and their context."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from html.parser import HTMLParser

from cutline.apps.alt_text.placeholders import (
    INDENTED_CODE_TAG,
    MARKDOWN_TAG,
    OFFSET_PLACEHOLDER,
    TEMPLATE_PLACEHOLDER,
    UNPARSED_PLACEHOLDER,
    remove_placeholders,
)
from cutline.text.sentences import has_words

_VOID_TAGS = {
    "area",
    "base",
    "br",
    "col",
    "embed",
    "hr",
    "img",
    "input",
    "link",
    "meta",
    "source",
    "track",
    "wbr",
}
_RAW_TEXT_TAGS = ("script", "style", "textarea", "title", "xmp", "iframe", "noembed", "noframes")
_NON_PROSE_TAGS = {*_RAW_TEXT_TAGS, "pre", "code", "template"}
_BLOCK_TAGS = "p div ul ol dl table figure section article aside blockquote h1 h2 h3 h4 h5 h6"
# The only elements that Markdown itself generates around a block.
_MARKDOWN_CONTAINERS = {"blockquote", "ul", "ol", "li", MARKDOWN_TAG}
# Markdown syntax in the raw text of these is literal, unless a `markdown` attribute enables it.
_LITERAL_TEXT_TAGS = {*_BLOCK_TAGS.split(), "details"} - _MARKDOWN_CONTAINERS
# Optional end tags: maps a start tag to the open elements that it closes implicitly.
_IMPLIED_END_TAGS = {
    **{tag: {"p"} for tag in _BLOCK_TAGS.split()},
    **{tag: {"p", "dt", "dd"} for tag in ("dt", "dd")},
    **{tag: {"p", "td", "th"} for tag in ("td", "th")},
    "tr": {"p", "td", "th", "tr"},
    "li": {"p", "li"},
    "a": {"a"},
}
# `alt`, its bound forms in Vue, Alpine, Angular and Thymeleaf, and Quarto's `fig-alt`.
_ALT_ATTRIBUTE = re.compile(r"(.*[:.\[]|fig-)?alt\]?")
_CODE_DELIMITER = re.compile("`+|~~~+")


@dataclass
class InteractiveElement:
    """A link or a button."""

    has_text: bool = False


@dataclass(frozen=True)
class ElementContext:
    """An open element, with the state that its descendants inherit."""

    tag: str = ""
    language: str = ""
    interactive_element: InteractiveElement | None = None
    is_decorative: bool = False
    is_inert: bool = False
    """Whether this is code or other non-prose content, in which images are ignored."""
    picture_sources: list[str] = field(default_factory=list)
    """The URLs of the preceding `<source>` elements of a `<picture>`."""
    in_table_cell: bool = False
    in_raw_html: bool = False
    markdown_enabled: bool | None = None
    """Whether Markdown syntax in raw text is rendered. None if no ancestor has set it."""
    possibly_code: bool = False
    """Indented or between code delimiters inside HTML, which only some dialects render as code."""


@dataclass(frozen=True)
class ImageElement:
    offset: int
    source: str
    context: ElementContext
    is_templated: bool
    """Whether a template generates its URL or some of its attributes."""


class ImageElementParser(HTMLParser):
    """Parses `html` on construction, and keeps the results in its public attributes."""

    CDATA_CONTENT_ELEMENTS = _RAW_TEXT_TAGS  # type: ignore[misc]

    def __init__(self, html: str, root_context: ElementContext) -> None:
        super().__init__()
        self.markdown_fragments: list[tuple[str, ElementContext]] = []
        """Raw text that contains placeholders, which the caller must parse as Markdown in its context."""
        self.unparsed_offsets: list[int] = []
        self._after_code_delimiter = False  # The raw text so far has an unmatched code delimiter.
        self._inert_offset: int | None = None  # Of the first placeholder in the open inert element.
        self.images_without_alt: list[ImageElement] = []
        self.base_url = ""
        self.language = ""
        """The value of `<meta http-equiv="Content-Language">`."""
        self.text_chunks: list[str] = []
        self._context_stack = [replace(root_context, tag="")]
        self._open_tag_counts: Counter[str] = Counter()
        # `close` is not called, because it would parse the content of an unclosed comment as markup.
        self.feed(html + "\n")

    def find_unclosed_offset(self) -> int | None:
        """Return the offset of the first image that an unclosed tag, quote, comment or element hides."""
        placeholder = OFFSET_PLACEHOLDER.search(self.rawdata) or UNPARSED_PLACEHOLDER.search(self.rawdata)
        return int(placeholder[1]) if placeholder else self._inert_offset

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        # If an attribute is repeated, its first value is used.
        attributes = {name: (value or "").strip() for name, value in reversed(attrs)}
        if tag == "image" and "src" in attributes:  # Browsers parse it as <img>. SVG's element has `href`.
            tag = "img"
        while self._context_stack[-1].tag in _IMPLIED_END_TAGS.get(tag, ()):
            self._pop_element()
        context = _create_child_context(self._get_context(), tag, attributes)
        if tag not in _VOID_TAGS:
            self._context_stack.append(context)
            self._open_tag_counts[tag] += 1
        elif context.is_inert:
            self._record_inert_placeholder(" ".join(attributes))
        elif tag == "img" or (tag == "input" and attributes.get("type", "").lower() == "image"):
            self._handle_image(attributes, context)
        elif tag == "source":
            context.picture_sources.append(_get_image_source(attributes))
        elif tag == "base":
            self.base_url = self.base_url or attributes.get("href", "")
        elif tag == "meta" and attributes.get("http-equiv", "").lower() == "content-language":
            self.language = remove_placeholders(attributes.get("content", ""))

    def handle_endtag(self, tag: str) -> None:
        while self._open_tag_counts[tag] and self._pop_element() != tag:
            pass

    def handle_data(self, data: str) -> None:
        context = self._get_context()
        if context.markdown_enabled and not context.is_inert and len(_CODE_DELIMITER.findall(data)) % 2:
            self._after_code_delimiter = not self._after_code_delimiter
        if context.is_inert:
            self._record_inert_placeholder(data)
        elif context.markdown_enabled is not False and OFFSET_PLACEHOLDER.search(data):
            self.markdown_fragments.append((data, context))
            return
        else:
            self.text_chunks.append(remove_placeholders(data))
            self.unparsed_offsets += map(int, UNPARSED_PLACEHOLDER.findall(data))
        if context.tag not in _RAW_TEXT_TAGS:
            _record_accessible_text(remove_placeholders(data), context)

    def handle_pi(self, data: str) -> None:
        """Report image syntax in a processing instruction, since PHP code can print it."""
        if not self._context_stack[-1].is_inert and "alt=" not in data:
            self.unparsed_offsets += map(int, OFFSET_PLACEHOLDER.findall(data))

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        """Parse a `<![` other than CDATA as a comment, as browsers do. Python before 3.13 raises."""
        is_cdata = self.rawdata.startswith("<![CDATA[", i)
        return super().parse_marked_section(i, report) if is_cdata else self.parse_bogus_comment(i, report)

    def _get_context(self) -> ElementContext:
        context = self._context_stack[-1]
        return replace(context, possibly_code=True) if self._after_code_delimiter else context

    def _pop_element(self) -> str:
        tag = self._context_stack.pop().tag
        self._open_tag_counts[tag] -= 1
        if not self._context_stack[-1].is_inert:
            self._inert_offset = None
        if not self._context_stack[-1].markdown_enabled:
            self._after_code_delimiter = False
        return tag

    def _record_inert_placeholder(self, text: str) -> None:
        if self._inert_offset is not None:
            return
        placeholder = OFFSET_PLACEHOLDER.search(text)
        if placeholder:
            self._inert_offset = int(placeholder[1])

    def _handle_image(self, attributes: dict[str, str], context: ElementContext) -> None:
        labels = [
            value for name, value in attributes.items() if _ALT_ATTRIBUTE.fullmatch(remove_placeholders(name))
        ]
        labels += [attributes[name] for name in ("aria-label", "aria-labelledby") if attributes.get(name)]
        if labels:
            _record_accessible_text("".join(labels), context)
            return
        placeholder = next(filter(None, map(OFFSET_PLACEHOLDER.fullmatch, attributes)), None)
        if placeholder:
            source = _get_image_source(attributes) or next(iter(context.picture_sources), "")
            is_templated = any(map(TEMPLATE_PLACEHOLDER.search, (source, *attributes)))
            self.images_without_alt.append(ImageElement(int(placeholder[1]), source, context, is_templated))


def _create_child_context(parent: ElementContext, tag: str, attributes: dict[str, str]) -> ElementContext:
    role = next(iter(attributes.get("role", "").lower().split()), "")
    is_link = tag == "a" and any(name.rstrip("]").endswith("href") for name in attributes)
    is_control = is_link or tag in ("button", "summary", "input") or role in ("link", "button")
    # A presentation role is not inherited, but screen readers skip the descendants of role="img".
    hiding_roles = ("presentation", "none") if tag == "img" else ("img",)
    is_hidden = role in hiding_roles or attributes.get("aria-hidden", "").lower() == "true"
    is_indented = tag == INDENTED_CODE_TAG
    return replace(
        parent,
        tag=tag,
        language=remove_placeholders(attributes.get("lang", attributes.get("xml:lang", parent.language))),
        interactive_element=InteractiveElement() if is_control else parent.interactive_element,
        is_decorative=parent.is_decorative or is_hidden,
        is_inert=parent.is_inert or tag in _NON_PROSE_TAGS or (is_indented and not parent.in_raw_html),
        picture_sources=parent.picture_sources if tag in _VOID_TAGS else [],
        in_table_cell=parent.in_table_cell or tag in ("td", "th"),
        in_raw_html=parent.in_raw_html or tag not in _MARKDOWN_CONTAINERS,
        markdown_enabled=_resolve_markdown_enabled(parent.markdown_enabled, tag, attributes),
        possibly_code=parent.possibly_code or is_indented,
    )


def _resolve_markdown_enabled(inherited: bool | None, tag: str, attributes: dict[str, str]) -> bool | None:
    if tag in (MARKDOWN_TAG, INDENTED_CODE_TAG):
        return True
    if "markdown" in attributes:
        return attributes["markdown"] != "0"
    if inherited is None and tag in _LITERAL_TEXT_TAGS:
        return False
    return inherited


def _record_accessible_text(text: str, context: ElementContext) -> None:
    if context.interactive_element and not context.is_decorative and has_words(text):
        context.interactive_element.has_text = True


def _get_image_source(attributes: dict[str, str]) -> str:
    """Return the image's URL. A lazy loader's `data-src` has priority, since its `src` is a dummy image."""
    candidates = (attributes.get("data-srcset") or attributes.get("srcset", "")).replace(",", " ").split()
    return attributes.get("data-src") or attributes.get("src") or next(iter(candidates), "")
