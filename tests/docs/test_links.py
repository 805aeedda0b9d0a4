import re
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from docs.doc_parser import PAGES, ROOT, parse_page

pytestmark = pytest.mark.parametrize("page", PAGES)


def extract_links(page):
    for block in parse_page(page):
        for token in block.children or [block]:
            yield from (token.attrs[name] for name in ("href", "src") if name in token.attrs)
            if token.type.startswith("html"):
                yield from re.findall(r'(?:href|src)="([^"]*)"', token.content)


@cache
def list_anchors(page):
    """As GitHub makes them from the headings."""
    tokens = parse_page(page)
    headings = (
        tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(link, page):
    if (url := urlsplit(link)).scheme:
        return True
    target = (ROOT / page).parent / unquote(url.path) if url.path else ROOT / page
    return target.exists() and (not url.fragment or unquote(url.fragment) in list_anchors(target))


def test_links_resolve(page):
    assert [link for link in extract_links(page) if not is_valid_link(link, page)] == []


def test_referenced_scripts_exist(page):
    named = re.findall(r"\b(?:benchmarks|tests)/[\w/]+\.py", (ROOT / page).read_text(encoding="utf-8"))
    assert [name for name in named if not (ROOT / name).is_file()] == []
