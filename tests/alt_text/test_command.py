import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from cutline.apps.alt_text import page
from cutline.data.caption import Caption
from cutline.storage.model_directory import CONFIG_FILE, VOCABULARY_FILE, write_json
from cutline.text.vocabulary import Vocabulary


def test_default_prints_diff_without_writing(site, run_alt_text):
    content = "# Pets\n![](cat.png)\n"
    (site / "a.md").write_text(content)
    result = run_alt_text(site)
    assert result.stdout == (
        "--- a/site/a.md\n+++ b/site/a.md\n@@ -1,2 +1,2 @@\n # Pets\n-![](cat.png)\n+![A cat.](cat.png)\n"
    )
    assert result.stderr == "1 page: 1 to fill with --write\n"
    assert (site / "a.md").read_text() == content


def test_diff_outside_working_directory_is_relative_to_root(site, run_alt_text, monkeypatch):
    (site / "a.md").write_text("![](cat.png)\n")
    monkeypatch.chdir(site / "img")
    result = run_alt_text("..")
    assert result.stdout.startswith("--- a/a.md\n")
    assert f"relative to {Path.cwd().parent}" in result.stderr


def test_check_lists_missing_alt_text_and_accepts_decorative_images(site, run_alt_text):
    (site / "a.md").write_text("<img src=cat.png role=none> ![Mine](cat.png)\n")
    assert run_alt_text(site, "--check").exit_code == 0
    (site / "b.md").write_bytes(b"---\r\na: b\r\n---\r\n![](cat.png)\r\n[![]({{ a }}.png)](x)")
    result = run_alt_text(site, "--check")
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        "site/b.md:4: cat.png: missing alt text",
        f"site/b.md:5: {{{{ a }}}}.png: missing alt text: {page.ONLY_CONTENT_REASON}",
    ]


def test_check_and_empty_plan_do_not_import_torch(site):
    (site / "a.html").write_text('<html lang="de"><img src="cat.png">')
    script = """
import sys
from click.testing import CliRunner
from cutline.cli import main
codes = [CliRunner().invoke(main, ["alt-text", "site", flag]).exit_code for flag in ("--check", "--write")]
print(codes, "torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1, 0] False\n"


def test_write_captions_each_image_once_and_skips_ignored_directories(site, run_alt_text, captioner):
    (site / "same.png").symlink_to("cat.png")
    pages = {
        "a.md": "same.png",
        "img/b.md": "../cat.png",
        ".git/c.md": "/cat.png",
        "node_modules/d.md": "/cat.png",
    }
    for name, source in pages.items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(f"![]({source})")
    (site / "link.md").symlink_to("a.md")
    (site / "a.md").chmod(0o640)
    result = run_alt_text(site, site / "a.md", "--write")
    assert (captioner.captioned_names, result.stderr) == (["cat.png"], "2 pages: 2 filled\n")
    assert result.stdout.splitlines()[0] == "site/a.md:1: same.png: filled: A cat."
    assert (site / "a.md").stat().st_mode & 0o777 == 0o640


def test_symlinks_outside_root_are_not_followed(site, fill_page, captioner):
    Path("outside.md").write_text("![](/cat.png)")
    for name, target in {"b.md": "../outside.md", "b.png": "../secret.png", "up": ".."}.items():
        (site / name).symlink_to(target)
    assert fill_page("a.md", "![](b.png) ![](up/secret.png)").stderr.count("outside the site's root") == 3
    assert (captioner.captioned_names, Path("outside.md").read_text()) == ([], "![](/cat.png)")
    assert fill_page("a.md", "![](b.png)", "--root", ".").page == "![A secret.](b.png)"


def test_invalid_image_does_not_affect_other_images(site, fill_page):
    (site / "empty.png").touch()
    (site / "loop.png").symlink_to("loop.png")
    Image.new("RGB", (100, 1)).save(site / "rule.gif")
    invalid_images = "![](empty.png) ![](gone\udcff.png) ![](loop.png) ![](a%00.png) ![](//[) ![](rule.gif) "
    result = fill_page("a.md", invalid_images + "![](cat.png)")
    assert (result.page, result.exit_code) == (invalid_images + "![A cat.](cat.png)", 1)
    assert "empty.png: failed: the file is empty" in result.stderr
    assert "rule.gif: skipped: a spacer" in result.stderr
    assert result.stderr.endswith("1 filled, 1 skipped, 5 failed\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("![](cat.png)".encode("utf-16"), "UTF-16"),
        (b"<!-- open\n\n![](cat.png)", "by line 3 is never closed"),
        (b">" * 120 + b" ![](cat.png)", "limit of 100 levels"),
        (b" " * 1001, "larger than the limit"),
    ],
    ids=["utf-16", "unclosed", "deep", "large"],
)
def test_invalid_page_does_not_affect_other_pages(site, fill_page, monkeypatch, content, message):
    monkeypatch.setattr(page, "MAX_PAGE_BYTES", 1000)
    (site / "a.md").write_bytes(content)
    result = fill_page("b.md", "![](cat.png)")
    assert (result.page, result.exit_code) == ("![A cat.](cat.png)", 1)
    assert result.stderr.startswith("site/a.md: failed: ")
    assert message in result.stderr
    assert (site / "a.md").read_bytes() == content


def test_concurrent_page_edit_is_kept(site, fill_page, captioner):
    def edit_page_and_caption(image, options):
        (site / "a.md").write_text("Mine ![](cat.png)")
        return Caption("A cat.")

    captioner.create_caption = edit_page_and_caption
    result = fill_page("a.md", "![](cat.png)")
    assert (result.page, result.exit_code) == ("Mine ![](cat.png)", 1)
    assert "changed since it was read" in result.stderr


def test_interrupt_keeps_finished_pages(site, fill_page, captioner):
    def interrupt_on_dog(image, options):
        if image.stem == "dog":
            raise KeyboardInterrupt
        return Caption("A cat.")

    captioner.create_caption = interrupt_on_dog
    (site / "b.md").write_text("![](img/dog.png)")
    result = fill_page("a.md", "![](cat.png)")
    assert (result.page, result.exit_code) == ("![A cat.](cat.png)", 130)


LONG_CAPTION = Caption("A cat sits on a mat in the sun.")
TRUNCATED_CAPTION = Caption("A cat on", cut_off=True)


@pytest.mark.parametrize(
    ("first_caption", "retry_caption", "expected"),
    [
        (Caption("A cat sits on a mat."), LONG_CAPTION, "A cat sits on a mat."),
        (Caption("A cat\nsits. It is on", cut_off=True), LONG_CAPTION, "A cat sits."),
        (
            LONG_CAPTION,
            Caption(LONG_CAPTION.text, alternatives=(TRUNCATED_CAPTION, Caption("A cat."))),
            "A cat.",
        ),
        (TRUNCATED_CAPTION, Caption("A cat."), "A cat."),
        (LONG_CAPTION, TRUNCATED_CAPTION, ""),
        (Caption(error="no caption"), Caption("A cat."), ""),
    ],
)
def test_alt_text_is_complete_sentence_within_max_chars(
    fill_page, captioner, first_caption, retry_caption, expected
):
    captioner.create_caption = lambda image, options: retry_caption if options.beam > 1 else first_caption
    result = fill_page("a.md", "![](cat.png)", "--max-chars", 20)
    assert (result.page, result.exit_code) == (f"![{expected}](cat.png)", 0 if expected else 1)


def save_model_vocabulary(caption, monkeypatch):
    """Save a model directory with the vocabulary of `caption`, and return the flags that select it."""
    Path("model").mkdir()
    write_json(Path("model", CONFIG_FILE), {"model_type": "cutline"})
    write_json(Path("model", VOCABULARY_FILE), Vocabulary.from_captions([caption]))
    monkeypatch.setattr("cutline.storage.hub.resolve_model_directory", Path)
    return "--model", "model"


def test_english_model_needs_no_language_option(fill_page, monkeypatch):
    model_flags = save_model_vocabulary("A dog runs on the grass.", monkeypatch)
    assert "A cat." in fill_page("a.html", "<p lang=en-US><img src=cat.png>", *model_flags).page


def test_non_english_model_fills_only_matching_pages(fill_page, monkeypatch):
    model_flags = save_model_vocabulary("Ein Hund läuft auf der Wiese.", monkeypatch)
    template = "<p lang=de-AT><img{} src=cat.png><p lang=en><img src=cat.png>"
    template += "<p>Das ist die Katze hier <img{} src=cat.png>"
    original = template.format("", "")
    alt = ' alt="A cat."'
    result = fill_page("a.html", original, *model_flags)
    assert (result.exit_code, result.page) == (2, original)
    assert "--language" in result.stderr
    assert fill_page("a.html", original, *model_flags, "--language", "de").page == template.format(alt, "")
    result = fill_page("a.html", original, *model_flags, "--language", "de", "--page-language", "de")
    assert result.page == template.format(alt, alt)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone"], "gone: no such file or directory"),
        ([""], "no such file or directory"),
        (["site"], "no HTML or Markdown files in site"),
        (["secret.png"], "not an HTML or Markdown file"),
        ([".", "--root", "site"], "not under --root site"),
        (["site", "--write", "--check"], "either"),
        (["site", "--language", "German"], "not a language code"),
    ],
)
def test_invalid_usage_exits_with_2(run_alt_text, arguments, message):
    result = run_alt_text(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
