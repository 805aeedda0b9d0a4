"""Which files are examined, and that `--check` fails for the others unless they are excluded."""

import os
import shutil
from pathlib import Path

import pytest

from cutline.data.caption import Caption

UNSUPPORTED_NAMES = (
    "a.mdx a.ipynb a.docx a.pptx a.PDF a.epub a.rst a.adoc a.jsx a.vue a.astro a.Rmd a.html.de"
)


def test_check_fails_for_each_unsupported_document(site, run_alt_text):
    names = UNSUPPORTED_NAMES.split()
    for name in [*names, "index.md", "style.css", "index.md.txt", "server.key"]:
        (site / name).touch()
    result = run_alt_text(site, "--check")
    assert result.exit_code == 1
    assert result.stderr.endswith(f"1 page: 0 missing alt text, {len(names)} not examined\n")
    assert all(f"site/{name}: not examined" in result.stderr for name in names)
    assert run_alt_text(site / "a.mdx", "--check").exit_code == 1


def test_write_names_unsupported_documents_and_fills_pages(site, fill_page):
    (site / "a.pdf").touch()
    result = fill_page("a.md", "![](cat.png)")
    assert (result.page, result.exit_code) == ("![A cat.](cat.png)", 0)
    assert "site/a.pdf: not examined" in result.stderr


@pytest.mark.parametrize(
    "pattern", ["*.pdf", "**/*.pdf", "img", "img/", "img/*.pdf", "./site/img", "site/img/a.PDF"]
)
def test_exclude_lets_check_pass(site, run_alt_text, pattern):
    (site / "index.md").touch()
    (site / "img/a.PDF").touch()
    for paths in ([site], [site / "index.md", site / "img/a.PDF", "--root", site]):
        result = run_alt_text(*paths, "--check", "--exclude", pattern)
        assert (result.exit_code, result.stderr) == (0, "1 page: 0 missing alt text, 1 excluded\n")
    (site / "b.docx").touch()
    assert run_alt_text(site, "--check", "--exclude", pattern).exit_code == 1


def test_excluded_page_is_not_written(site, run_alt_text, fill_page):
    (site / "index.md").touch()
    assert fill_page("draft.md", "![](cat.png)", "--exclude", "draft*").page == "![](cat.png)"
    assert run_alt_text(site, "--check", "--exclude", "*.md").exit_code == 2


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("link.md", "../outside/a.md", "site/link.md: not examined"),
        ("link", "../outside", "site/link: not examined"),
        ("link", ".hidden", "site/link: not examined"),
        ("link.md", "missing.md", "missing.md: failed"),
        ("link.md", "link.md", "site/link.md: failed"),
        ("link.md", ".hidden/README", "site/link.md:1: cat.png: missing alt text"),
    ],
)
def test_check_does_not_pass_symbolic_links_unread(site, run_alt_text, name, target, message):
    for file in (Path("outside/a.md"), site / ".hidden/README"):
        file.parent.mkdir()
        file.write_text("![](cat.png)")
    (site / "index.md").touch()
    (site / name).symlink_to(target)
    result = run_alt_text(site, "--check")
    assert result.exit_code == 1
    assert message in result.output


def test_link_to_scanned_directory_passes_check(site, run_alt_text):
    (site / "index.md").touch()
    (site / "latest").symlink_to("img")
    assert run_alt_text(site, "--check").exit_code == 0


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs FIFOs")
def test_fifo_fails_without_blocking(site, run_alt_text):
    (site / "index.md").touch()
    os.mkfifo(site / "a.md")
    assert "site/a.md: failed: not a regular file" in run_alt_text(site, "--check").stderr


def test_cp1252_page_resolves_urls_and_keeps_its_bytes(site, run_alt_text):
    shutil.copy(site / "cat.png", site / "café.png")
    template = '<p lang="en">\u201cCafé\u201d \u20ac5\r\n<img{} src="café.png">'
    (site / "a.html").write_bytes(template.format("").encode("cp1252"))
    assert run_alt_text(site, "--write").exit_code == 0
    assert (site / "a.html").read_bytes() == template.format(' alt="A caf&#233;."').encode("cp1252")


def test_legacy_encoded_russian_page_is_not_filled_in_english(site, run_alt_text):
    (site / "a.md").write_bytes("Это кошка лежит на диване и спит. ![](cat.png)".encode("cp1251"))
    assert "may not be in en" in run_alt_text(site, "--write").stderr


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_wide_encodings_fail_check(site, run_alt_text, encoding):
    (site / "a.html").write_bytes("<img src=cat.png>".encode(encoding))
    result = run_alt_text(site, "--check")
    assert result.exit_code == 1
    assert "site/a.html: failed: UTF-16" in result.stderr


def test_edit_during_fsync_is_kept(site, fill_page, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: (site / "a.md").write_text("Edited."))
    result = fill_page("a.md", "![](cat.png)")
    assert (result.page, result.exit_code) == ("Edited.", 1)


def test_page_deleted_during_run_is_not_recreated(site, run_alt_text, captioner):
    def delete_page_and_caption(image, options):
        (site / "a.md").unlink()
        return Caption("A cat.")

    (site / "a.md").write_text("![](cat.png)")
    captioner.create_caption = delete_page_and_caption
    assert run_alt_text(site, "--write").exit_code == 1
    assert not (site / "a.md").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "--check --max-chars 125",
        "--check --model other",
        "--check --language en",
        "--check --page-language en",
        "--check --device cpu",
        "--check --precision fp32",
        "--write --language de",
    ],
)
def test_inapplicable_option_is_refused(site, run_alt_text, arguments):
    (site / "a.md").touch()
    result = run_alt_text(site, *arguments.split())
    assert result.exit_code == 2
    assert f"Error: {arguments.split()[1]} " in result.stderr
