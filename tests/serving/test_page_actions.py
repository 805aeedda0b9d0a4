"""The caption page reports only what happened, and keeps what was typed."""

import io
import re

from browser import PHONE_VIEWPORT, open_monitored_page, serve_app
from caption_page import (
    add_images,
    add_keyword,
    download_archive,
    expect_status,
    open_page,
    wait_until_saved,
)
from PIL import ExifTags, Image
from playwright.sync_api import expect
from synthetic_data import create_scene

from cutline.apps.server import MAX_BODY_BYTES, create_app

CAPTION_ROUTE = "**/caption/upload"
FUNNY_CAPTION = re.compile("plotting mischief")


def send_server_error(route):
    route.fulfill(status=500, json={"error": {"message": "out of memory"}})


def intercept_requests(page, pattern):
    """Return the list that collects the routes, which stay unanswered."""
    routes = []
    page.route(pattern, lambda route: routes.append(route))
    return routes


def test_download_includes_file_renamed_on_disk(page, url, create_png, tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    for seed, path in enumerate(paths):
        path.write_bytes(create_png(seed))
    page.goto(url)
    page.get_by_label("Choose images").set_input_files(paths)
    expect_status(page, "2 captions ready.")
    paths[0].rename(tmp_path / "renamed.png")
    paths[1].write_bytes(create_png(5))

    page.get_by_label("Style").select_option("funny")
    expect(page.get_by_label("Caption of a.png")).to_have_value(FUNNY_CAPTION)
    expect_status(page, "2 captions ready.")
    members = download_archive(page)
    assert [members["a.png"], members["b.png"]] == [create_png(0), create_png(1)]


def test_download_reports_failures(page, url, create_png):
    open_page(page, url, create_png(0), create_png(1))
    page.route("**/strip-metadata", lambda route: route.abort())
    page.get_by_role("button", name="Download").click()
    expect(page.locator("#download-error")).to_contain_text("Nothing was downloaded. The server does not")
    expect(page.locator("#download-result")).to_be_empty()

    page.unroute("**/strip-metadata")
    page.route("**/strip-metadata", send_server_error, times=1)
    assert len(download_archive(page)) == 2  # One image and its caption.
    expect(page.locator("#download-result")).to_contain_text("with 1 captioned image (")
    expect(page.locator("#download-error")).to_have_text(re.compile(r"Missing .* [ab]\.png \(Out of memory"))


def test_download_states_contents_and_omits_location(page, url, create_png):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (48.0, 51.0, 30.0)
    jpeg = io.BytesIO()
    create_scene(0).image.save(jpeg, "JPEG", exif=exif)
    tiff = io.BytesIO()
    create_scene(1).image.save(tiff, "TIFF", exif=exif.tobytes())
    assert all(Image.open(file).getexif().get_ifd(ExifTags.IFD.GPSInfo) for file in (jpeg, tiff))
    page.goto(url)
    add_images(
        page, ("a.jpg", jpeg.getvalue()), ("b.tif", tiff.getvalue()), ("c.png", create_png()), ("d.png", b"x")
    )
    expect_status(page, "3 captions ready, 1 image failed.")
    page.get_by_label("Caption of a.jpg").fill("Corrected.")
    page.get_by_label("Caption of c.png").fill("")
    intercept_requests(page, CAPTION_ROUTE)
    add_images(page, ("e.png", create_png(2)))

    contents = (
        "2 captioned images (1 typed or picked by you, 1 uncorrected draft). "
        "Left out: 1 unfinished, 1 with an empty caption, 1 failed."
    )
    expect(page.locator("#download-summary")).to_contain_text(f"{contents} Location data")
    members = download_archive(page)
    expect(page.locator("#download-result")).to_contain_text(contents)
    assert list(members) == ["a.jpg", "a.txt", "b.png", "b.txt"]
    assert not Image.open(io.BytesIO(members["a.jpg"])).getexif()
    assert not Image.open(io.BytesIO(members["b.png"]), formats=["PNG"]).getexif()

    page.get_by_label("Include uncorrected drafts").uncheck()
    expect(page.locator("#download-summary")).to_contain_text("Left out: 1 uncorrected draft, 1 unfinished")
    assert list(download_archive(page)) == ["a.jpg", "a.txt"]


def test_typed_captions_stay_among_alternatives(page, url, trained_captioner, create_png):
    [card] = open_page(page, url, create_png())
    editor = card.get_by_label("Caption of")
    editor.fill("First text")
    add_keyword(card, "blue")
    keyword_caption = trained_captioner.caption(create_png(), n=3, keyword="blue").text
    expect(editor).to_have_value(keyword_caption)
    editor.press("End")
    editor.press("Backspace")
    expect(card.locator(".typed")).to_have_text(["First text"])

    editor.press("ControlOrMeta+a")
    editor.press_sequentially("New")
    card.get_by_label("Your own keyword").fill("unsent")
    wait_until_saved(page)
    page.reload()
    expect(editor).to_have_value("New")
    expect(card.locator(".typed")).to_have_text([keyword_caption[:-1], "First text"])
    expect(card.get_by_label("Your own keyword")).to_have_value("unsent")


def test_typed_caption_stays_visible_when_image_fails(page, url):
    page.goto(url)
    routes = intercept_requests(page, "**/preview")
    with page.expect_request("**/preview"):
        add_images(page, ("a.png", b"x"))
    page.get_by_label("Caption of a.png").fill("Typed early")
    routes[0].continue_()
    expect_status(page, "0 captions ready, 1 image failed.")
    expect(page.get_by_label("Caption of a.png")).to_be_visible()
    expect(page.get_by_label("Caption of a.png")).to_have_value("Typed early")


def test_double_click_acts_once_and_can_be_undone(page, url, create_png):
    page.set_viewport_size({"width": 1200, "height": 1600})  # The next card moves under the pointer.
    card, *_ = open_page(page, url, create_png(), create_png(), create_png())
    editor = card.get_by_label("Caption of")
    draft = editor.input_value()
    alternative = card.get_by_role("listitem").first.inner_text()
    card.get_by_role("listitem").first.dblclick()
    expect(editor).to_have_value(alternative)
    card.get_by_role("button", name="Undo pick").click()
    expect(editor).to_have_value(draft)
    expect(card.locator(".state")).to_have_text("Draft")

    names = page.get_by_role("article").get_by_role("heading", level=2)
    editor.fill("Typed")
    page.get_by_label("Remove a.png").dblclick()
    expect(names).to_have_text(["b.png", "c.png"])
    for _ in range(3):  # Each further key-down is an auto-repeat.
        page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    expect(names).to_have_text(["c.png"])

    wait_until_saved(page)
    page.reload()
    page.get_by_role("button", name="Undo").dblclick()
    expect(names).to_have_text(["b.png", "c.png"])
    page.get_by_role("button", name="Undo").click()
    expect(names).to_have_text(["a.png", "b.png", "c.png"])
    expect(editor).to_have_value("Typed")
    assert download_archive(page)["a.png"] == create_png()


def test_double_tap_removes_one_card(chromium, url, create_png):
    with open_monitored_page(chromium, viewport={**PHONE_VIEWPORT, "height": 2400}, has_touch=True) as page:
        open_page(page, url, create_png(), create_png())
        # Safari reports each tap with detail 1.
        page.evaluate("""() => {
          for (const _ of [1, 2]) {
            const button = document.querySelector(".remove");
            button.dispatchEvent(new PointerEvent("pointerdown", { pointerType: "touch" }));
            button.dispatchEvent(new MouseEvent("click", { detail: 1 }));
          }
        }""")
        expect(page.get_by_role("article")).to_have_count(1)


def test_outdated_captions_are_redone_after_reload(page, url, create_png):
    [card] = open_page(page, url, create_png())
    page.route(CAPTION_ROUTE, send_server_error)
    page.get_by_label("Style").select_option("funny")
    expect_status(page, "0 captions ready, 1 outdated.")
    wait_until_saved(page)
    page.unroute(CAPTION_ROUTE)
    page.reload()
    expect(card.get_by_label("Caption of")).to_have_value(FUNNY_CAPTION)
    expect_status(page, "1 caption ready.")


def test_outdated_captions_are_redone_after_server_restart(page, trained_captioner, create_png):
    with serve_app(create_app({"mats": trained_captioner})) as url:
        draft_card, typed_card = open_page(page, url, create_png(0), create_png(1))
    typed_card.get_by_label("Caption of").fill("Typed offline")
    page.get_by_label("Style").select_option("funny")
    expect_status(page, "1 caption ready, 1 outdated.")
    expect(draft_card.locator(".state")).to_have_text("Outdated")
    expect(page.locator("#download-summary")).to_contain_text("Left out: 1 outdated.")

    with serve_app(create_app({"mats": trained_captioner}), port=int(url.rpartition(":")[2])):
        expect(draft_card.get_by_label("Caption of")).to_have_value(FUNNY_CAPTION)
        expect_status(page, "2 captions ready.")
        expect(typed_card.get_by_label("Caption of")).to_have_value("Typed offline")


def test_retry_repeats_failed_keyword_and_proposal(page, url, trained_captioner, create_png):
    [card] = open_page(page, url, create_png())
    page.route(CAPTION_ROUTE, send_server_error, times=1)
    add_keyword(card, "blue")
    expect(card.get_by_role("alert")).to_have_text("Out of memory")
    card.get_by_role("button", name="Try again").click()
    expect(card.get_by_role("button", name="blue", pressed=True)).to_be_visible()
    expect(card.get_by_label("Caption of")).to_have_value(
        trained_captioner.caption(create_png(), n=3, keyword="blue").text
    )
    expect_status(page, "1 caption ready.")

    page.route(CAPTION_ROUTE, send_server_error)
    card.get_by_role("button", name="Propose keywords").click()
    expect(card.get_by_role("alert")).to_have_text("Out of memory")
    page.route(CAPTION_ROUTE, lambda route: route.fulfill(json={"caption": "A yak.", "keyword": "yak"}))
    card.get_by_role("button", name="Try again").click()
    expect(card.get_by_role("button", name="yak")).to_be_visible()


def test_retry_all_shows_progress(page, url, create_png):
    page.goto(url)
    page.route(CAPTION_ROUTE, send_server_error)
    add_images(page, *[(f"{index}.png", create_png()) for index in range(7)])
    expect_status(page, "0 captions ready, 7 images failed.")
    routes = intercept_requests(page, CAPTION_ROUTE)
    with page.expect_request(CAPTION_ROUTE):
        page.get_by_role("button", name="Retry all (7)").click()
    expect_status(page, "Writing captions… 0 of 7 done.")
    page.route(CAPTION_ROUTE, lambda route: route.continue_())
    while not routes:
        page.wait_for_timeout(10)
    held_route = routes.pop()
    for route in routes:
        route.continue_()
    expect_status(page, "Writing captions… 6 of 7 done.")
    held_route.continue_()
    expect_status(page, "7 captions ready.")
    expect(page.get_by_role("button", name="Retry all")).to_be_hidden()


def test_explanation_starts_on_request_only(page, url, create_png):
    page.clock.install()
    [card] = open_page(page, url, create_png())
    explain_urls = []

    def record_explain_request(request):
        if "explain" in request.url:
            explain_urls.append(request.url)

    page.on("request", record_explain_request)
    word = card.get_by_role("toolbar").get_by_role("button").first
    word.focus()
    word.hover()
    page.clock.run_for(5000)
    expect(card.locator(".note")).to_contain_text("Select a word")
    assert explain_urls == []
    word.press("Enter")
    expect(card.locator(".heatmap")).to_be_visible()
    assert len(explain_urls) == 1


def test_oversized_file_is_refused_with_server_limit(page, url, tmp_path):
    path = tmp_path / "video.png"
    with path.open("wb") as file:
        file.truncate(MAX_BODY_BYTES + 1)
    page.goto(url)
    page.get_by_label("Choose images").set_input_files(path)
    expected_message = f"The file is larger than the limit of {MAX_BODY_BYTES / 1e6:g} MB."
    expect(page.get_by_role("article").get_by_role("alert")).to_have_text(expected_message)
