"""Steps that the tests of the caption page share."""

import tarfile

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def to_uploads(images):
    """`images` are (name, content) pairs."""
    return [{"name": name, "mimeType": "image/png", "buffer": content} for name, content in images]


def add_images(page, *images):
    page.get_by_label("Choose images").set_input_files(to_uploads(images))


def expect_status(page, status):
    expect(page.get_by_role("status")).to_have_text(status)


def open_page(page, url, *contents):
    """Add the images as a.png, b.png and so on, wait for their captions, and return their cards."""
    page.goto(url)
    add_images(page, *((f"{chr(ord('a') + index)}.png", content) for index, content in enumerate(contents)))
    noun = "captions" if len(contents) > 1 else "caption"
    expect_status(page, f"{len(contents)} {noun} ready.")
    return page.get_by_role("article").all()


def add_keyword(card, word):
    card.get_by_label("Your own keyword").fill(word)
    card.get_by_role("button", name="Add").click()


def wait_until_saved(page):
    """The page cancels `beforeunload` while a write is pending."""
    for _ in range(600):
        if page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))"):
            return
        page.wait_for_timeout(50)
    raise TimeoutError("the page still has unsaved changes after 30 seconds")


def download_archive(page):
    """Return the archive's contents by member name."""
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    with tarfile.open(download.value.path()) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}
