"""Which images are filled, and that nothing else changes. In each case, @ marks the expected alt text."""

import random
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from cutline.data.caption import Caption

HTML_CASES = [
    '<img@ src="cat.png">',
    "<IMG@ SRC=cat.png WIDTH=3>",
    "<img@\n  class='a>b'\n  src='cat.png'/>",
    '<img@ src="cat.png" title="<img src=cat.png>" data-alt="x" aria-label="">',
    '<img src="cat.png" alt=""><img alt src=cat.png><img ALT="Mine" src=cat.png><img :alt="x" src=cat.png>',
    '<img src="cat.png" aria-label="Mine"><img src="cat.png" aria-labelledby="x">',
    '<!-- <img src="cat.png"> -->',
    "<script>let a = '<img src=\"cat.png\">'</script>",
    '<textarea><!-- <img src="cat.png"></textarea><img@ src="cat.png">',
    '<pre><b><img src="cat.png"></b></pre><img@ src="cat.png">',
    '<template><template></template><img src="cat.png"></template>',
    '<picture><source srcset="cat.png 1x, x.png 2x"><img@></picture>',
    '<img@ srcset="cat.png 100w,x.png 200w">',
    '<img@ src="data:," data-src="cat.png">',
    '<a href="x"><img@ src="cat.png"> <b>Tom</b></a>',
    '<a name="x"><img@ src="cat.png"></a>',
    '<div lang="de"><span lang="en-GB"><img@ src="cat.png"></span></div>',
    '<ul><li lang="de">Hund<li><img@ src="cat.png"></ul>',
    '<table role="presentation"><tr><td><img@ src="cat.png"></td></tr></table>',
    '<img@ src="/img/../c%61t.png?v=1&amp;w=2#top">',
    '<div><![if !IE]><![odd]><img@ src="cat.png"><![endif]></div>',
    '<div><img {% if a > b %}alt="{{ t("x") }}"{% endif %} src="cat.png"></div>',
    '{% highlight html %}\n<img src="cat.png">\n{% endhighlight %}',
    "<p>caf\udce9 \u2028 \x0c é</p>",
]
MARKDOWN_CASES = [
    "![@](cat.png) and ![Mine](cat.png) and ![@ ](<cat.png> 'title')",
    "![@][Ref] ![][nothing]\n\n[ref]: cat.png",
    "| a | b |\n|---|---|\n| `![](cat.png)` \\| | ![@](cat.png) <img@ src=cat.png> |",
    "> - text\n>   ![@](cat.png)\n>\n>   <img@\n>   src='cat.png'>",
    "# ![@](cat.png) #",
    "`![](cat.png)` ![@](cat.png) ``<img src=cat.png> ` ``",
    "```html\n![](cat.png)\n<img src=cat.png>\n```",
    "1. item\n\n   ~~~\n   ![](cat.png)\n   ~~~\n\n   ![@](cat.png)",
    "Code:\n\n    ![](cat.png)",
    "\\![](cat.png) \\<img src=cat.png> <code>![](cat.png)</code>",
    "<!--\n\n![](cat.png)\n\n-->",
    "<div>\n![](cat.png)\n</div>",
    "<details>\n\n![@](cat.png)\n\n</details>",
    '[![@](cat.png) Tom](x "![](cat.png)")',
    '![](cat.png){fig-alt="Mine"} ![@](cat.png){width=50%}',
    "An odd ` and ![@](cat.png) and <img@ src=cat.png> *here*",
]
MARKUP_CAPTION = 'A "cat" & <b>dog</b> &amp; [x](y) `z` *a* _b_ ~~c~~ | \\ {{ d }} {% e %} $f$ it\'s 猫.'


def insert_expected_alt_text(case):
    return re.sub("(?<=\\[)@", "A cat.", case).replace("@", ' alt="A cat."')


@pytest.mark.parametrize(("name", "cases"), [("a.html", HTML_CASES), ("a.md", HTML_CASES + MARKDOWN_CASES)])
def test_write_fills_exactly_the_marked_images(fill_page, name, cases):
    for case in cases:
        result = fill_page(name, case.replace("@", ""))
        assert (result.page, result.exit_code) == (insert_expected_alt_text(case), 0)
        assert ": skipped" not in result.stderr, case


@pytest.mark.parametrize("apply", ["--write", "git apply", "patch --binary -p1"])
def test_random_pages_change_only_by_inserted_alt_text(site, run_alt_text, apply):
    if apply != "--write" and not shutil.which(apply.split()[0]):
        pytest.skip(f"{apply} is not installed")
    rng = random.Random(apply)
    expected = {}
    for index in range(60):
        suffix, cases = rng.choice([(".HTML", HTML_CASES), (".md", HTML_CASES + MARKDOWN_CASES)])
        head = rng.choice(["", "\ufeff"]) + rng.choice(["", "---\nx: ![](cat.png) <img>\n---\n"])
        page = head + "\n\nThe end.\n\n".join(rng.choices(cases, k=8)) + rng.choice(["", "\n"])
        page = page.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
        file = site / (rng.choice(["a", "a b", "é", 'a"\t\\b']) + f"{index}{suffix}")
        file.write_bytes(page.replace("@", "").encode(errors="surrogateescape"))
        expected[file] = insert_expected_alt_text(page).encode(errors="surrogateescape")

    if apply == "--write":
        result = run_alt_text(site, "--page-language", "en", "--write")
    else:
        result = run_alt_text(site, "--page-language", "en")
        subprocess.run(apply.split(), input=result.stdout_bytes, check=True, capture_output=True)

    assert {file: file.read_bytes() for file in expected} == expected
    assert (result.exit_code, run_alt_text(site, "--check").exit_code) == (0, 0)


def parse_elements(html):
    """Return (tag, alt text) for each start tag."""
    elements = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: elements.append((tag, dict(attributes).get("alt")))
    parser.feed(html)
    return elements


def test_caption_is_escaped_in_html(fill_page, captioner):
    captioner.create_caption = lambda *_: Caption(MARKUP_CAPTION)
    page = fill_page("a.html", "<img src=cat.png>").page
    assert parse_elements(page) == [("img", MARKUP_CAPTION)]
    assert page.isascii()  # The page's encoding is not known.
    assert "{" not in page


@pytest.mark.parametrize("image", ["![](cat.png)", "<img src=cat.png>"])
def test_caption_is_escaped_in_markdown(fill_page, captioner, image):
    captioner.create_caption = lambda *_: Caption(MARKUP_CAPTION)
    page = fill_page("a.md", f"| a |\n|-|\n| ` * {image} |\n").page
    html = MarkdownIt("js-default", {"html": True}).render(page)
    assert parse_elements(html)[-2:] == [("td", None), ("img", MARKUP_CAPTION)]
    assert "猫" in page


def test_non_utf8_page_gets_character_references(fill_page, captioner):
    captioner.create_caption = lambda *_: Caption("A café.")
    assert fill_page("a.md", "\udce9 ![](cat.png)").page == "\udce9 ![A caf&#233;.](cat.png)"


SKIPPED_CASES_BY_REASON = {
    "link or button": [
        '<a href="x">\n  <span><img src="cat.png"></span>&nbsp;</a>',
        '<a href="x"><img src="cat.png"><img src="cat.png" alt=""><i aria-hidden="true">Go</i></a>',
        '<button><img src="cat.png"></button>',
        '<div role="button"><img src="cat.png"></div>',
        '<input type="IMAGE" src="cat.png">',
        "[![](cat.png)](x) text",
        "[**![](cat.png){width=5}**][x]\n\n[x]: y",
        '<a href="x">\n\n![](cat.png)\n\n</a>',
    ],
    "decorative": [
        '<img src="cat.png" role="presentation">',
        '<img src="cat.png" role="NONE">',
        '<div aria-hidden="true"><img src="cat.png"></div>',
        '![](cat.png){: role="presentation" }',
    ],
    "SVG": ["![](a.SVG?x=1)", "![](data:image/svg+xml,abc)"],
    "not a local file": [
        "![](https://example.com/cat.png)",
        "![](//example.com/cat.png)",
        "![](data:image/png;base64,AAAA)",
        '<base href="https://example.com/"><img src="cat.png">',
    ],
    "template": [
        "![]({{ site.url }}/cat.png)",
        '<img src="<?= $a ?>">',
        '<img src="${a}">',
        '<img src="cat.png" {{ more }}>',
    ],
    "outside the site's root": ["![](../secret.png)", "![](/../secret.png)", "![](%2e%2e%2fsecret.png)"],
    "no URL": ["![]()", "<img>"],
    "the page is in de": [
        '<html lang="de"><body><p><img src="cat.png">',
        '<meta http-equiv="Content-Language" content="de"><img src="cat.png">',
        '<div lang="de">\n\n![](cat.png)\n\n</div>',
        "\ufeff---\r\ntitle: x\r\nlang: 'de'\r\n---\r\n![](cat.png)",
        '+++\nlanguage = "de"\n+++\n![](cat.png)',
    ],
    "declares no language": [
        "Das ist die Katze auf dem Sofa. ![](cat.png)",
        "这是一只猫。" * 4 + "![](cat.png)",
    ],
}


@pytest.mark.parametrize("reason", SKIPPED_CASES_BY_REASON)
def test_skipped_image_is_reported_without_loading_model(fill_page, captioner, reason):
    for case in SKIPPED_CASES_BY_REASON[reason]:
        result = fill_page("a.md", case)
        assert (result.page, result.exit_code, captioner.load_count) == (case, 0, 0)
        assert re.match(rf"site/a.md:\d+: .*skipped: .*{reason}", result.stderr), case


def test_urls_resolve_as_in_browser(fill_page, site):
    shutil.copytree(site / "img", site / "static/pics")
    shutil.copy(site / "cat.png", site / "img/é b.png")
    sources = ["dog.png", "..\\cat.png", "/pics/dog.png", " %C3%A9%20b.png "]
    page = '<base href="/img/index.html">' + "".join(f'<img src="{source}">' for source in sources)
    assert [alt for _, alt in parse_elements(fill_page("a.html", page).page)[1:]] == [
        "A dog.",
        "A cat.",
        "A dog.",
        "A é b.",
    ]
