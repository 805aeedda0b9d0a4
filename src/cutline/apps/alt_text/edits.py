"""Insert alt text into a page, and format the change as a unified diff. No existing byte is changed."""

import html
import os
import re
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path

from cutline.apps.alt_text.page import ImageSyntax, MissingAltText, encode_page_text
from cutline.errors import CutlineError

_CONTEXT_LINE_COUNT = 3
# Characters that Markdown or a template engine would interpret. They become character references, because
# a backslash escape has no effect inside an HTML tag or before a closing backtick.
_MARKUP = re.compile(r"[\\`*_\[\]|~{}$]")
_WIKI_MARKUP = re.compile(r"[\\`\[\]|{}<>]")
_LINE = re.compile(rb"[^\n]*\n|[^\n]+")  # For git and patch, a lone CR is not a line ending.
_ESCAPED_PATH_BYTE = re.compile(rb'[\x00-\x1f\x7f"\\]')


def insert_alt_texts(text: str, alt_texts: Mapping[MissingAltText, str], is_markdown: bool) -> str:
    """Return `text` with each of `alt_texts` inserted at its key's offset, escaped for the key's syntax."""
    has_undecoded_bytes = re.search("[\udc80-\udcff]", text)
    # An HTML page that is pure ASCII may be served in any encoding.
    is_utf8 = not has_undecoded_bytes and (is_markdown or not text.isascii())
    segments = []
    position = 0
    for missing_alt in sorted(alt_texts, key=attrgetter("offset")):
        segments.append(text[position : missing_alt.offset])
        segments.append(_format_alt_text(alt_texts[missing_alt], missing_alt.syntax, is_utf8))
        position = missing_alt.offset
    segments.append(text[position:])
    return "".join(segments)


def _format_alt_text(sentence: str, syntax: ImageSyntax, is_utf8: bool) -> str:
    if syntax.is_wiki_embed:
        if not is_utf8 and not sentence.isascii():
            raise CutlineError(f"a wiki embed cannot contain {sentence!r} unless the page is saved as UTF-8")
        # A wiki embed has no escapes, so characters that would be markup are removed.
        separator = "\\|" if syntax is ImageSyntax.WIKI_EMBED_IN_TABLE else "|"
        return separator + " ".join(_WIKI_MARKUP.sub(" ", sentence.replace('"', "'")).split())
    alt_text = _MARKUP.sub(lambda match: f"&#{ord(match[0])};", html.escape(sentence, quote=False))
    if not is_utf8:  # Character references are independent of the encoding.
        alt_text = alt_text.encode("ascii", "xmlcharrefreplace").decode()
    if syntax is ImageSyntax.HTML:
        return ' alt="{}"'.format(alt_text.replace('"', "&quot;"))
    return alt_text


def create_unified_diff(path: Path, old_text: str, new_text: str) -> bytes:
    """Return a unified diff of two texts that have the same number of lines.

    Lines are compared by index, which avoids the alignment that makes difflib slow on long pages.
    """
    old_lines = _LINE.findall(encode_page_text(old_text))
    new_lines = _LINE.findall(encode_page_text(new_text))
    line_pairs = list(zip(old_lines, new_lines, strict=True))
    diff_lines = [b"--- " + _format_diff_path("a" / path), b"+++ " + _format_diff_path("b" / path)]
    for hunk in _find_hunks(line_pairs):
        line_range = b"%d,%d" % (hunk.start + 1, len(hunk))
        diff_lines.append(b"@@ -%b +%b @@\n" % (line_range, line_range))
        for old_line, new_line in line_pairs[hunk.start : hunk.stop]:
            if old_line == new_line:
                diff_lines.append(b" " + old_line)
            else:
                diff_lines += [b"-" + old_line, b"+" + new_line]
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in diff_lines
    )


def _find_hunks(line_pairs: list[tuple[bytes, bytes]]) -> list[range]:
    """Return the index ranges of the changed lines and their context. Ranges that touch are merged."""
    hunks: list[range] = []
    for index, (old_line, new_line) in enumerate(line_pairs):
        if old_line == new_line:
            continue
        start = max(0, index - _CONTEXT_LINE_COUNT)
        stop = min(len(line_pairs), index + _CONTEXT_LINE_COUNT + 1)
        if hunks and start <= hunks[-1].stop:
            start = hunks.pop().start
        hunks.append(range(start, stop))
    return hunks


def _format_diff_path(path: Path) -> bytes:
    """Return `path` quoted as in the header of a git diff, with the line ending."""
    name, escape_count = _ESCAPED_PATH_BYTE.subn(
        lambda match: b"\\%03o" % match[0][0], os.fsencode(path.as_posix())
    )
    if escape_count:
        return b'"%b"\n' % name
    return name + (b"\t\n" if b" " in name else b"\n")
