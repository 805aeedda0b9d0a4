"""What the caption page stores in the browser: encryption, several tabs, and migration from 0.1.0."""

import base64
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from browser import INSECURE_HOST, open_monitored_page, serve_app
from caption_page import add_images, download_archive, expect_status, open_page, wait_until_saved
from playwright.sync_api import expect

from cutline.apps.http import AccessPolicy
from cutline.apps.server import create_app
from cutline.apps.server.storage_key import load_storage_key
from cutline.errors import CutlineError

CREDENTIALS = {"username": "", "password": "k"}

# Returns, as Latin-1 text, all that a page of this origin can read from the browser.
READ_STORAGE = """async () => {
  const waitForResult = (request) =>
    new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
  const toText = async (value) => {
    if (value instanceof Blob) return `${value.name} ${await toText(await value.arrayBuffer())}`;
    if (value instanceof ArrayBuffer) return new TextDecoder("latin1").decode(value);
    return (await Promise.all(Object.values(value).map(toText))).join();
  };
  const entries = { ...localStorage, ...sessionStorage };
  for (const { name } of await indexedDB.databases()) {
    const database = await waitForResult(indexedDB.open(name));
    const images = database.transaction("images").objectStore("images");
    const [keys, values] = await Promise.all([images.getAllKeys(), images.getAll()].map(waitForResult));
    for (const [index, key] of keys.entries()) entries[`${name}:${key}`] = await toText(values[index]);
  }
  return entries;
}"""

# Writes entries in the format of 0.1.0.
WRITE_LEGACY_STORAGE = """async ([notesList, images]) => {
  localStorage.setItem("cutline-settings", JSON.stringify({ model: "mats", style: "funny", detail: false }));
  for (const notes of notesList) localStorage.setItem(`cutline-photo-${notes.id}`, JSON.stringify(notes));
  const request = indexedDB.open("cutline");
  request.onupgradeneeded = () => request.result.createObjectStore("images");
  await new Promise((resolve) => (request.onsuccess = resolve));
  const transaction = request.result.transaction("images", "readwrite");
  for (const [id, [name, content]] of Object.entries(images)) {
    const original = new File([new Uint8Array(content)], name);
    transaction.objectStore("images").put({ original, preview: new Blob([original]) }, id);
  }
  await new Promise((resolve) => (transaction.oncomplete = resolve));
}"""


@pytest.fixture
def key_path(chromium, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_DATA", str(tmp_path / "data"))
    return tmp_path / "data" / "page-storage.key"


@pytest.fixture(scope="module")
def insecure_url(trained_captioner):
    with serve_app(
        create_app({"mats": trained_captioner}, AccessPolicy(api_key="k", names=[INSECURE_HOST]))
    ) as url:
        yield url.replace("127.0.0.1", INSECURE_HOST)


def assert_unreadable(entries, *texts):
    for name, value in entries.items():
        decoded = value if ":" in name else base64.b64decode(value).decode("latin-1")
        assert [text for text in (*texts, "IHDR", "JFIF") if text in name + decoded] == []


def write_legacy_storage(page, url, create_png):
    def create_notes(photo_id, name, text, typed):
        drafts = ["Draft one.", "Draft two."]
        notes = {"id": photo_id, "name": name, "text": text, "typed": typed, "offered": drafts}
        return {**notes, "settled": text != drafts[0], "keywords": ["blue", "red"], "chosen": ["blue"]}

    notes_list = [
        create_notes("1-0", "typed.png", "Typed émeu", "Typed émeu"),
        create_notes("1-1", "picked.png", "Draft two.", "Replaced text"),
        create_notes("1-2", "draft.png", "Draft one.", ""),
        create_notes("1-3", "removed.png", "Orphaned text", "Orphaned text"),  # Removed in a second tab.
    ]
    images = {
        notes["id"]: [notes["name"], list(create_png(index))] for index, notes in enumerate(notes_list[:3])
    }
    page.goto(f"{url}/health")
    page.evaluate(WRITE_LEGACY_STORAGE, [notes_list, images])


@pytest.mark.parametrize("is_secure_context", [True, False])
def test_storage_is_encrypted_and_survives_restart(
    chromium, trained_captioner, create_png, is_secure_context
):
    host = "127.0.0.1" if is_secure_context else INSECURE_HOST
    access = AccessPolicy(api_key="k", names=[INSECURE_HOST])
    with open_monitored_page(chromium, http_credentials=CREDENTIALS) as page:
        with serve_app(create_app({"mats": trained_captioner}, access)) as url:
            [card] = open_page(page, url.replace("127.0.0.1", host), create_png())
            assert page.evaluate("isSecureContext") == is_secure_context
            card.get_by_label("Caption of").fill("Private text")
            page.get_by_label("Style").select_option("funny")
            expect(card.get_by_role("listitem").first).to_contain_text("mischief")
            wait_until_saved(page)
        entries = page.evaluate(READ_STORAGE)
        assert sum(name.endswith(("/original", "/preview", "/edit")) for name in entries) == 3
        secret = base64.b64encode(load_storage_key().secret).decode()
        assert_unreadable(entries, "Private text", "a.png", "funny", "mischief", secret)

        card.get_by_label("Caption of").fill("Typed offline")
        if not is_secure_context:
            expect(page.locator("#problem")).to_contain_text("Your work is not saved")
        with serve_app(create_app({"mats": trained_captioner}, access), port=int(url.rpartition(":")[2])):
            wait_until_saved(page)
            page.reload()
            expect(card.locator(".typed")).to_have_text(["Private text"])
            assert download_archive(page) == {"a.png": create_png(), "a.txt": b"Typed offline\n"}


def test_write_is_retried_after_outage_that_health_check_misses(chromium, insecure_url, create_png):
    with open_monitored_page(chromium, http_credentials=CREDENTIALS) as page:
        [card] = open_page(page, insecure_url, create_png())
        wait_until_saved(page)
        page.route("**/storage/encrypt", lambda route: route.abort())
        card.get_by_label("Caption of").fill("Typed during the outage")
        expect(page.locator("#problem")).to_contain_text("Your work is not saved")
        page.unroute("**/storage/encrypt")
        wait_until_saved(page)
        page.reload()
        expect(card.get_by_label("Caption of")).to_have_value("Typed during the outage")


def test_storage_key_is_not_in_http_cache(page, url):
    with page.expect_response("**/storage/key"):
        page.goto(url)
    read_cache = """(path) => fetch(path, { cache: "only-if-cached", mode: "same-origin" })
      .then((response) => response.ok, () => false)"""
    assert page.evaluate(read_cache, "v1/models")
    assert not page.evaluate(read_cache, "storage/key")


def test_storage_key_requires_access(http_client, insecure_url):
    url = f"{insecure_url.replace(INSECURE_HOST, '127.0.0.1')}/storage"
    assert [http_client.post(f"{url}/{path}").status_code for path in ("key", "encrypt", "decrypt")] == [
        401
    ] * 3
    headers = {"Authorization": "Bearer k", "Origin": "http://127.0.0.1:1"}
    assert http_client.post(f"{url}/key", headers=headers).status_code == 403


def test_storage_key_is_created_once_and_private(key_path):
    with ThreadPoolExecutor(8) as executor:
        keys = set(executor.map(lambda _: load_storage_key(), range(8)))
    assert [key.secret for key in keys] == [key_path.read_bytes()]
    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600

    key_path.write_bytes(b"short")
    with pytest.raises(CutlineError, match=r"page-storage\.key: the storage key has 5 bytes"):
        load_storage_key()
    assert key_path.read_bytes() == b"short"


def test_different_key_deletes_nothing(page, url, create_png, key_path):
    [card] = open_page(page, url, create_png())
    card.get_by_label("Caption of").fill("Under the first key")
    wait_until_saved(page)
    first_secret = key_path.read_bytes()
    key_path.unlink()

    open_page(page, url, create_png(1))
    expect(page.locator("#problem")).to_contain_text("1 stored image cannot be decrypted")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Remove all").click()
    wait_until_saved(page)

    key_path.write_bytes(first_secret)
    page.reload()
    assert download_archive(page) == {"a.png": create_png(), "a.txt": b"Under the first key\n"}
    expect(page.locator("#problem")).to_be_empty()


def test_legacy_storage_is_migrated(page, url, create_png):
    write_legacy_storage(page, url, create_png)
    for _ in range(2):  # The second load reads only the encrypted copies.
        page.goto(url)
        expect_status(page, "3 captions ready, 1 image failed.")
        typed, picked, draft, orphaned = page.get_by_role("article").all()
        expect(page.get_by_label("Style")).to_have_value("funny")
        expect(picked.locator(".typed")).to_have_text(["Replaced text"])
        expect(typed.get_by_role("button", pressed=True)).to_have_text(["blue"])
        expect(typed.locator(".chips button")).to_have_text(["blue", "red"])
        expect(orphaned.get_by_role("textbox", name="Caption of")).to_have_value("Orphaned text")
        assert "blue" in draft.get_by_label("Caption of").input_value()
        members = download_archive(page)
        assert [members[f"{stem}.png"] for stem in ("typed", "picked", "draft")] == [
            create_png(0),
            create_png(1),
            create_png(2),
        ]
        assert [members["typed.txt"].decode(), members["picked.txt"]] == ["Typed émeu\n", b"Draft two.\n"]
        wait_until_saved(page)
        entries = page.evaluate(READ_STORAGE)
        assert [name for name in entries if name.startswith(("cutline-photo-", "cutline:"))] == []
        assert_unreadable(entries, "Typed", "Replaced", "typed.png", "funny")


def test_legacy_storage_is_kept_without_key(page, url, create_png, key_path):
    key_path.parent.write_text("A file, so that the directory cannot be created.")
    write_legacy_storage(page, url, create_png)
    expected_entries = page.evaluate(READ_STORAGE)
    page.goto(url)
    expect_status(page, "3 captions ready, 1 image failed.")
    expect(page.locator("#problem")).to_contain_text("Your work is not saved")
    expect(page.locator("#problem")).to_contain_text("Set CUTLINE_DATA")
    assert download_archive(page)["typed.txt"].decode() == "Typed émeu\n"
    assert page.evaluate(READ_STORAGE) == expected_entries


def test_full_storage_is_reported_and_guards_unload(page, url, create_png):
    [card] = open_page(page, url, create_png())
    page.evaluate("""() => {
      for (let length = 2 ** 23; length >= 1; length /= 2) {
        try { localStorage.setItem(`filler${length}`, "x".repeat(length)); } catch {}
      }
    }""")
    card.get_by_label("Caption of").fill("A caption that does not fit")
    expect(page.locator("#problem")).to_contain_text("Your work is not saved")
    with page.expect_event("dialog") as dialog:
        page.close(run_before_unload=True)
    assert dialog.value.type == "beforeunload"
    dialog.value.dismiss()


def test_tabs_stay_synchronized(page, url, create_png):
    open_page(page, url, create_png(0), create_png(1))
    other_tab = page.context.new_page()
    other_tab.goto(url)
    other_tab.get_by_label("Caption of a.png").fill("Typed in the other tab")
    page.get_by_label("Remove a.png").click()
    expect(other_tab.get_by_role("article")).to_have_count(1)
    other_tab.get_by_role("button", name="Undo").click()
    expect(page.get_by_label("Caption of a.png")).to_have_value("Typed in the other tab")

    add_images(page, ("c.png", create_png(2)))
    page.get_by_label("Style").select_option("funny")
    expect(other_tab.get_by_label("Style")).to_have_value("funny")
    for tab in (page, other_tab):
        expect(tab.get_by_role("article").last.get_by_role("listitem").first).to_contain_text("mischief")
        expect_status(tab, "3 captions ready.")
    assert download_archive(other_tab) == download_archive(page)

    page.get_by_label("Remove b.png").click()
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete permanently").click()
    expect(other_tab.get_by_role("article")).to_have_count(2)
    expect(other_tab.get_by_role("button", name="Undo")).to_be_hidden()
    wait_until_saved(page)
    photo_ids = {name.split("/")[2] for name in page.evaluate(READ_STORAGE) if "/" in name}
    assert len(photo_ids) == 2


def test_concurrent_edits_in_two_tabs_are_both_kept(page, url, create_png):
    open_page(page, url, create_png())
    with page.expect_popup() as popup:
        page.evaluate("window.otherTab = window.open(location.href); null")
    expect_status(popup.value, "1 caption ready.")
    texts = ["First tab", "Second tab"]
    # Both edits and the removal happen in one task, before either tab has seen the other's change.
    page.evaluate(
        """(texts) => {
          for (const [index, tab] of [window, otherTab].entries()) {
            const editor = tab.document.querySelector("textarea");
            editor.value = texts[index];
            editor.dispatchEvent(new Event("input"));
          }
          document.querySelector(".remove").click();
        }""",
        texts,
    )
    popup.value.get_by_role("button", name="Undo").click()
    shown_texts = []
    for tab in (page, popup.value):
        expect(tab.locator(".typed")).to_have_count(1)
        shown_texts.append([tab.locator("textarea").input_value(), tab.locator(".typed").text_content()])
    assert shown_texts[0] == shown_texts[1]
    assert sorted(shown_texts[0]) == texts
