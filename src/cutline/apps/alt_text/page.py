"""Parse one HTML or Markdown file, and locate the images that lack alt text."""

import hashlib
import re
import stat
from bisect import bisect
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from textwrap import dedent
from urllib.parse import unquote

from markdown_it.utils import EnvType

from cutline.apps.alt_text.elements import ElementContext, ImageElement, ImageElementParser
from cutline.apps.alt_text.front_matter import parse_front_matter
from cutline.apps.alt_text.markdown import render_html
from cutline.apps.alt_text.placeholders import (
    OFFSET_PLACEHOLDER,
    UNPARSED_PLACEHOLDER,
    insert_placeholders,
    restore_source_text,
)
from cutline.errors import CutlineError

MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdown", ".mkd")
PAGE_SUFFIXES = (".html", ".htm", ".xhtml", *MARKDOWN_SUFFIXES)
MAX_PAGE_BYTES = 50_000_000

DECORATIVE_REASON = "marked as decorative"
ONLY_CONTENT_REASON = "the only content of a link or button: its alt text must describe the target or action"
TEMPLATED_REASON = "a template generates its URL or attributes"
POSSIBLY_CODE_REASON = (
    "indented or after backticks inside HTML or a /// block, so it may be code. "
    "If it is, fence it after a blank line"
)
POSSIBLY_FRONT_MATTER_REASON = "in a leading --- block, which may be front matter"
UNSUPPORTED_SYNTAX_REASON = (
    "a shortcode, a directive or malformed syntax. Add alt text, or check the built site"
)

_MAX_FRAGMENT_DEPTH = 10
_MAX_EXCERPT_LENGTH = 200  # characters
# Matches at the offset of a non-image: an escaped `![` or `<img`, an undefined reference, `<input`, `<image`.
_LITERAL_SYNTAX = re.compile(r"(?<=\\!\[)|(?<=\\<img)|\s*\]\[|(?<=<input|<image)", re.IGNORECASE)
_LINE_END = re.compile(r"\r\n?|\n")
_TEXT_SAMPLE_LENGTH = 5000  # characters


class ImageSyntax(Enum):
    HTML = auto()
    MARKDOWN = auto()
    WIKI_EMBED = auto()
    WIKI_EMBED_IN_TABLE = auto()

    @property
    def is_wiki_embed(self) -> bool:
        return self in (ImageSyntax.WIKI_EMBED, ImageSyntax.WIKI_EMBED_IN_TABLE)


@dataclass(frozen=True)
class MissingAltText:
    offset: int
    """The insertion offset in the page's text: just after `<img`, `![` or the target of a wiki embed."""
    line: int
    source: str
    """The image's URL, or the target of a wiki embed."""
    language: str
    """The language that the page declares for this image, or ""."""
    skip_reason: str
    """Why the markup rules out a generated description, or ""."""
    syntax: ImageSyntax = ImageSyntax.HTML


@dataclass(frozen=True)
class Page:
    """A parsed page. It stores a digest instead of its text, so that a site of any size fits in memory."""

    file: Path
    digest: bytes
    missing_alt_texts: tuple[MissingAltText, ...] = ()
    base_url: str = ""
    text_sample: str = ""
    """The start of the page's prose, for language detection."""
    unparsed_images: tuple[MissingAltText, ...] = ()
    """Syntax that may produce an image without alt text. Each `source` is an excerpt of the page."""

    @classmethod
    def from_file(cls, file: Path) -> "Page":
        return cls.from_text(file, _read_page_text(file))

    @classmethod
    def from_text(cls, file: Path, text: str) -> "Page":
        front_matter = parse_front_matter(text)
        body = insert_placeholders(text, front_matter.body_start)
        if not OFFSET_PLACEHOLDER.search(body) and not UNPARSED_PLACEHOLDER.search(body):
            return cls(file, _compute_digest(text))
        env: EnvType = {}
        if is_markdown(file):
            parsers = _parse_html(render_html(body, env), ElementContext(), env)
        else:
            parsers = _parse_html(body, ElementContext(markdown_enabled=False), env)
        line_starts = [0, *(match.end() for match in _LINE_END.finditer(text))]
        for parser in parsers:
            offset = parser.find_unclosed_offset()
            if offset is not None:
                line = bisect(line_starts, offset)
                raise CutlineError(f"a tag, quote or comment that opens by line {line} is never closed")

        images = [image for parser in parsers for image in parser.images_without_alt]
        missing_alt_texts = []
        for image in sorted(images, key=lambda image: image.offset):
            syntax = _detect_syntax(text, image)
            source = restore_source_text(image.source, text)
            missing_alt = MissingAltText(
                offset=image.offset,
                line=bisect(line_starts, image.offset),
                source=unquote(source, errors="surrogateescape") if syntax.is_wiki_embed else source,
                language=image.context.language or front_matter.language or parsers[0].language,
                skip_reason=_get_skip_reason(image, front_matter.ambiguous_end),
                syntax=syntax,
            )
            missing_alt_texts.append(missing_alt)
        unparsed_images = [
            _create_unparsed_image(text, offset, line_starts)
            for offset in sorted(offset for parser in parsers for offset in parser.unparsed_offsets)
            if not _LITERAL_SYNTAX.match(text, offset)
        ]
        words = (word for parser in parsers for chunk in parser.text_chunks for word in chunk.split())
        return cls(
            file=file,
            digest=_compute_digest(text),
            missing_alt_texts=tuple(missing_alt_texts),
            base_url=restore_source_text(parsers[0].base_url, text),
            text_sample=" ".join(words)[:_TEXT_SAMPLE_LENGTH] if missing_alt_texts else "",
            unparsed_images=tuple(unparsed_images),
        )

    def read_text(self) -> str:
        """Return the text that was parsed. Raises `CutlineError` if the file has changed since."""
        text = _read_page_text(self.file)
        if _compute_digest(text) != self.digest:
            raise CutlineError("changed since it was read, so it was not edited. Run the command again")
        return text


def is_markdown(file: Path) -> bool:
    return file.suffix.lower() in MARKDOWN_SUFFIXES


def encode_page_text(text: str) -> bytes:
    """Return the bytes that `text` was decoded from, including any that are not valid UTF-8."""
    return text.encode(errors="surrogateescape")


def _read_page_text(file: Path) -> str:
    status = file.stat()
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):  # Reading a FIFO would block.
        raise CutlineError("not a regular file")
    if status.st_size > MAX_PAGE_BYTES:
        raise CutlineError(f"larger than the limit of {MAX_PAGE_BYTES // 1_000_000} MB")
    content = file.read_bytes()
    if b"\0" in content:
        raise CutlineError("UTF-16, or not text. Save it as UTF-8")
    return content.decode(errors="surrogateescape")


def _compute_digest(text: str) -> bytes:
    return hashlib.sha256(encode_page_text(text)).digest()


def _parse_html(html: str, context: ElementContext, env: EnvType, depth: int = 0) -> list[ImageElementParser]:
    """Return the parser of `html`, followed by the parsers of the Markdown fragments in its raw text."""
    if depth > _MAX_FRAGMENT_DEPTH:
        raise CutlineError(f"Markdown and HTML alternate more than the limit of {_MAX_FRAGMENT_DEPTH} times")
    parser = ImageElementParser(html, context)
    parsers = [parser]
    for fragment, fragment_context in parser.markdown_fragments:
        parsers += _parse_html(render_html(dedent(fragment), env), fragment_context, env, depth + 1)
    return parsers


def _detect_syntax(text: str, image: ImageElement) -> ImageSyntax:
    if text.endswith("![", 0, image.offset):
        return ImageSyntax.MARKDOWN
    if text[image.offset] not in "]|\\":
        return ImageSyntax.HTML
    return ImageSyntax.WIKI_EMBED_IN_TABLE if image.context.in_table_cell else ImageSyntax.WIKI_EMBED


def _create_unparsed_image(text: str, offset: int, line_starts: list[int]) -> MissingAltText:
    line = bisect(line_starts, offset)
    start = max(line_starts[line - 1], offset - len("<img"))
    excerpt = _LINE_END.split(text[start : start + _MAX_EXCERPT_LENGTH])[0]
    return MissingAltText(offset, line, excerpt.strip(), language="", skip_reason=UNSUPPORTED_SYNTAX_REASON)


def _get_skip_reason(image: ImageElement, ambiguous_end: int) -> str:
    if image.context.is_decorative:
        return DECORATIVE_REASON
    if image.offset < ambiguous_end:
        return POSSIBLY_FRONT_MATTER_REASON
    if image.context.possibly_code:
        return POSSIBLY_CODE_REASON
    if image.context.interactive_element and not image.context.interactive_element.has_text:
        return ONLY_CONTENT_REASON
    return TEMPLATED_REASON if image.is_templated else ""
