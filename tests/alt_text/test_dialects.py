"""Image syntax outside CommonMark. In each case, @ marks the offset of the expected alt text."""

import shutil

import pytest

from cutline.data.caption import Caption

FILLED_CASES = [
    '!!! note "Title"\n\n    ![@](cat.png)',
    "!!! note\n    Text.\n\n    ![@](cat.png)\n\n        ![](cat.png)\n\nText.\n\n    ![](cat.png)",
    "???+ tip\n\n\t![@](cat.png)\n\n\t```\n\t![](cat.png)\n\t```",
    '=== "One"\n    Text.\n=== "Two"\n\n    !!! note\n\n        ![@][ref]\n\n    [ref]: cat.png',
    "!!! note\n    /// tab | A\n    ![@](cat.png)\n    ///\n\n        ![](cat.png)",
    "1.  Step\n\n    !!! note\n\n        ![@](cat.png)",
    "> !!! note\n>\n>     ![@](cat.png)",
    "Text[^1]\n\n[^1]: ![@](cat.png)\n\n    ![@](cat.png)",
    "Term\n:   Definition\n\n    ![@](cat.png)",
    "<figure markdown>\n  ![@](cat.png){ width=300 }\n  <figcaption>Tom</figcaption>\n</figure>",
    '<figure markdown="span">\n    ![@][ref] `![](cat.png)`\n</figure>\n\n[ref]: cat.png',
    '<div markdown="1"><p>![@](cat.png)</p><div markdown="0">![](cat.png)</div></div>',
    "<div>Text</div>\n![@](cat.png)",
    "<br>\n![@](cat.png)",
    "```{note}\n![@](cat.png)\n```\n\n```{python}\n![](cat.png)\n```",
    "---\n\n![@](cat.png)\n\n---\n\nText.",
    "---\n# Title ![@](cat.png)\nThe text. Note: this.\n---",
    "---\ntitle: a\n# comment\ntags:\n- ![](cat.png)\nog:image: |\n  ![](cat.png)\n---\n![@](cat.png)",
]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_dialect_images_are_found_and_filled(site, run_alt_text, fill_page, line_ending):
    for case in FILLED_CASES:
        case = case.replace("\n", line_ending)
        (site / "a.md").write_bytes(case.replace("@", "").encode())
        assert run_alt_text(site, "--check").stderr == f"1 page: {case.count('@')} missing alt text\n", case
        assert fill_page("a.md", case.replace("@", "")).page == case.replace("@", "A cat.")
        assert run_alt_text(site, "--check").exit_code == 0, case


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("![[cat.png]] ![[dog.png|300x200]]", "![[cat.png|A cat.]] ![[dog.png|A dog.|300x200]]"),
        ("![[img/dog.png#right]]", "![[img/dog.png#right|A dog.]]"),
        ("| a |\n|-|\n| ![[cat.png\\|50]] |", "| a |\n|-|\n| ![[cat.png\\|A cat.\\|50]] |"),
        ("![[50% é.PNG]]", "![[50% é.PNG|A 50% é.]]"),
        ("![[cat.png|Mine]] ![[Note]] `![[cat.png]]` \\![[cat.png]] ![[cat.png]](cat.png)", None),
    ],
)
def test_wiki_embeds_are_filled(site, run_alt_text, fill_page, content, expected):
    shutil.copy(site / "cat.png", site / "50% é.PNG")
    assert fill_page("a.md", content).page == (expected or content)
    assert run_alt_text(site, "--check").exit_code == 0


def test_wiki_embed_caption_contains_no_markup(fill_page, captioner):
    captioner.create_caption = lambda *_: Caption("A <b>cat]] | {{ x }} `y`.")
    assert fill_page("a.md", "![[cat.png]]").page == "![[cat.png|A b cat x y .]]"


def test_ambiguous_wiki_embed_is_not_filled(site, fill_page):
    shutil.copytree(site / "img", site / "other")
    result = fill_page("a.md", "![[dog.png]]")
    assert result.page == "![[dog.png]]"
    assert "2 files have this name" in result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<figure markdown>\n[![](cat.png)](x)\n</figure>", "only content of a link"),
        ("<div>\n\n    <img src=cat.png>\n\n</div>", "may be code"),
        ("<div markdown>\n```\n<img src=cat.png>\n```\n</div>", "may be code"),
        ("<div markdown>\n```\n<br>\n![](cat.png)\n```\n</div>", "may be code"),
        ("<Tabs>\n\n    ![](cat.png)\n\n</Tabs>", "may be code"),
        ('=== "A"\n\n    /// tab | B\n    Text\n\n        <img src="cat.png">\n    ///', "may be code"),
        ("---\n\nNote: see ![](cat.png)\n\n---\n", "may be front matter"),
        ("---\nNote: this\n![](cat.png)\n---\n", "may be front matter"),
        ("![](my cat.png)", "not examined"),
        ("![](cat.png =100x)", "not examined"),
        ('Text <img src="cat.png" width=50%">', "not examined"),
        ('{{< figure src="cat.png" >}}', "not examined"),
        ('{% include figure.html path="cat.png" %}', "not examined"),
        ('{{ "![](cat.png)" | markdownify }}', "not examined"),
        ("<?php\necho '<img src=cat.png>';\n?>", "not examined"),
        ("```{figure} cat.png\n:width: 5\n```", "not examined"),
        (":::{image} cat.png\n:::\n\nalt: text", "not examined"),
        ("<pre>\n\n![](cat.png)", "never closed"),
        ("<template>\n\n![](cat.png)", "never closed"),
    ],
)
def test_uncertain_image_fails_check_and_is_not_edited(site, run_alt_text, fill_page, content, message):
    assert fill_page("a.md", content).page == content
    result = run_alt_text(site, "--check")
    assert result.exit_code == 1
    assert message in result.output


def test_unparsed_syntax_with_alt_text_or_in_code_passes_check(site, run_alt_text):
    (site / "a.md").write_text(
        '{{< figure src="cat.png" alt="Mine" >}}{{< /figure >}} `{{< figure src="a" >}}` {{ image }}\n\n'
        "```{figure} cat.png\n:width: 5\n:alt: Mine\n```\n\n````\n```{image} cat.png\n```\n````\n"
    )
    result = run_alt_text(site, "--check")
    assert (result.exit_code, result.output) == (0, "1 page: 0 missing alt text\n")


def test_image_element_with_src_is_treated_as_img(fill_page):
    svg = '<svg><image href="cat.png"/></svg>'
    assert fill_page("a.html", f"<image src=cat.png>{svg}").page == f'<image alt="A cat." src=cat.png>{svg}'
