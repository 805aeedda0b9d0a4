import base64
import io
import re
import tarfile

import pytest
from browser import PHONE_VIEWPORT, open_monitored_page, serve_app
from caption_page import add_images, expect_status, to_uploads
from click.testing import CliRunner
from playwright.sync_api import expect
from synthetic_data import create_scene

import cutline
from cutline.apps.http import AccessPolicy
from cutline.apps.server import create_app
from cutline.cli import main
from cutline.decoding.limits import MAX_ROWS
from cutline.pipelines.dispatcher import PipelineDispatcher

# Dispatches a "paste" or "drop" event that carries one file.
DISPATCH_FILE_EVENT = """([type, name, content]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(content), (character) => character.charCodeAt())], name));
  const init = { bubbles: true, clipboardData: data, dataTransfer: data };
  document.body.dispatchEvent(type === "paste" ? new ClipboardEvent(type, init) : new DragEvent(type, init));
}"""


class FakeKeywordProposer:
    """Replaces DETR and SigLIP."""

    def propose_keywords(self, images, features):
        return [["dog", "cat"] for _ in images]


def focus_by_tab_key(page, target):
    for _ in range(30):
        page.keyboard.press("Tab")
        if target.evaluate("target => target === document.activeElement"):
            return
    pytest.fail(f"the Tab key does not reach {target}")


def test_page_corrects_captions_by_mouse(
    page, url, trained_captioner, pretrained_captioner, create_png, monkeypatch
):
    monkeypatch.setattr(PipelineDispatcher, "_proposer", FakeKeywordProposer())
    page.goto(url)
    for event_type, name, content in [
        ("drop", "a.png", create_png()),
        ("paste", "b.png", create_png(1)),
        ("drop", "c.png", b"no"),
    ]:
        page.evaluate(DISPATCH_FILE_EVENT, [event_type, name, base64.b64encode(content).decode()])
    expect_status(page, "2 captions ready, 1 image failed.")
    first_card, second_card, failed_card = page.get_by_role("article").all()
    first_editor = page.get_by_label("Caption of a.png")
    second_editor = page.get_by_label("Caption of b.png")
    best = trained_captioner.caption(create_png(), n=3)
    expect(first_editor).to_have_value(best.text)
    expect(first_card.get_by_role("listitem")).to_have_text([caption.text for caption in best.alternatives])
    expect(failed_card.get_by_role("alert")).to_contain_text("Not an image")
    failed_card.get_by_role("button", name="Remove").click()

    first_card.get_by_role("toolbar").get_by_role("button", name="mat").click()
    expect(first_card.locator(".heatmap")).to_be_visible()
    assert first_card.locator(".heatmap").bounding_box() == first_card.locator(".preview").bounding_box()

    first_card.get_by_role("button", name="Propose keywords").click()
    word = "cat" if "dog" in best.text else "dog"
    first_card.locator(".chips").get_by_role("button", name=word).click()
    expect(first_editor).to_have_value(trained_captioner.caption(create_png(), n=3, keyword=word).text)
    second_card.get_by_label("Your own keyword").fill("zebra")
    second_card.get_by_role("button", name="Add").click()
    expect(second_card.get_by_role("alert")).to_contain_text("'zebra' cannot be generated")

    typed_text = "My <b>own</b> words"
    first_editor.fill(typed_text)
    page.get_by_label("Style").select_option("funny")
    expect(second_editor).to_have_value(re.compile("plotting mischief"))
    expect_status(page, "2 captions ready.")
    page.reload()
    expect(first_editor).to_have_value(typed_text)
    expect(page.get_by_label("Style")).to_have_value("funny")
    first_card.get_by_role("listitem").filter(has_text="mischief").first.click()
    expect(first_card.get_by_role("listitem").first).to_have_text(
        typed_text
    )  # It stays among the alternatives.

    page.get_by_label("Model").first.select_option("tiny/vlm")
    expect(second_editor).to_have_value(pretrained_captioner.caption(create_png(1), n=3).text)
    expect(first_editor).to_have_value(re.compile("plotting mischief"))
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Remove all").click()
    assert page.evaluate("Object.keys(localStorage)") == ["cutline-settings"]


def test_train_reads_downloaded_archive(page, url, encoder_directory, create_png, tmp_path):
    tiff = io.BytesIO()  # A format that browsers cannot display.
    create_scene(3).image.save(tiff, "TIFF")
    images = [
        ("a.png", create_png()),
        ("a.png", create_png(1)),
        (f".{'é' * 60}.v2", create_png(2)),
        ("A.tif", tiff.getvalue()),
    ]
    page.goto(url)
    add_images(page, *images, ("bad.png", b"no"))
    expect_status(page, "4 captions ready, 1 image failed.")
    animals = ["Zebra", "Émeu", "Yak", "Okapi"]
    for editor, animal in zip(page.locator("textarea").all(), animals, strict=False):
        editor.fill(f"{animal} at\nhome.")
    page.reload()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    archive_path = tmp_path / download.value.suggested_filename
    download.value.save_as(archive_path)

    with tarfile.open(archive_path) as archive:
        contents = {member.name: archive.extractfile(member).read() for member in archive}
    assert list(contents.values())[::2] == [content for _, content in images]
    assert (contents["a-2.png"], contents["a-2.txt"].decode()) == (create_png(1), "Émeu at home.\n")
    arguments = [
        "--method",
        "retrieval",
        "--encoder",
        encoder_directory,
        "--hold-out",
        0,
        "--precision",
        "fp32",
    ]
    result = CliRunner().invoke(
        main, list(map(str, ["train", archive_path, "--out", tmp_path / "new", *arguments]))
    )
    assert result.exit_code == 0, result.output
    results = cutline.load(tmp_path / "new", precision="fp32").caption_many(content for _, content in images)
    assert [caption.text for caption in results] == [f"{animal} at home." for animal in animals]


def test_page_supports_keyboard_and_screen_reader_on_phone(chromium, trained_captioner, create_png):
    phone_options = {"viewport": PHONE_VIEWPORT, "is_mobile": True, "has_touch": True}
    credentials = {"http_credentials": {"username": "", "password": "k"}}
    app = create_app({"mats": trained_captioner}, AccessPolicy(api_key="k"))
    with serve_app(app) as url, open_monitored_page(chromium, **phone_options, **credentials) as page:
        page.goto(url)
        with page.expect_file_chooser() as chooser:
            focus_by_tab_key(page, page.get_by_label("Choose images"))
            page.keyboard.press("Space")
        chooser.value.set_files(to_uploads([(f"{'long' * 30}.png", create_png())]))
        expect_status(page, "1 caption ready.")

        words = page.get_by_role("toolbar").get_by_role("button")
        focus_by_tab_key(page, words.first)
        page.keyboard.press("End")
        expect(words.last).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator("[aria-live]")).to_contain_text(re.compile("“(cat|dog|man)” draws"))
        words.first.tap()
        expect(page.locator("[aria-live]")).to_contain_text("“a” draws")
        focus_by_tab_key(page, page.get_by_label("Your own keyword"))
        page.keyboard.type("blue\n")
        expect(page.get_by_role("button", name="blue", pressed=True)).to_be_visible()
        expect(page.get_by_role("img")).to_have_accessible_name(
            trained_captioner.caption(create_png(), n=3, keyword="blue").text
        )

        tree = page.context.new_cdp_session(page).send("Accessibility.getFullAXTree")["nodes"]
        roles_and_names = [
            (node["role"]["value"], node["name"]["value"]) for node in tree if not node["ignored"]
        ]
        controls = {"button", "textbox", "combobox", "checkbox", "image", "link", "toolbar", "article"}
        assert {role for role, name in roles_and_names if name} >= controls
        assert [role for role, name in roles_and_names if role in controls and not name] == []
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]

        focus_by_tab_key(page, page.get_by_role("article").get_by_role("button", name="Remove"))
        page.keyboard.press("Enter")
        expect(page.get_by_label("Choose images")).to_be_focused()

        page.get_by_role("link", name="API").click()
        expect(page.get_by_role("heading", name="POST /v1/chat/completions")).to_be_visible()
        expect(page.locator("#CaptionRequest")).to_contain_text(
            f"integer, from 1, up to {MAX_ROWS}. Beam size"
        )
