import re
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from browser import PHONE_VIEWPORT, open_monitored_page, serve_app
from fastapi.testclient import TestClient
from PIL import Image
from playwright.sync_api import expect

from cutline.apps.http import AccessPolicy
from cutline.apps.human_eval import store
from cutline.apps.human_eval.server import create_rating_app
from cutline.apps.human_eval.store import read_study

INPUT_DELAY_MS = 400  # As in rate.js.


def create_client(study_path, **access):
    return TestClient(create_rating_app(study_path, AccessPolicy(**access)), base_url="http://127.0.0.1")


def read_answers(study_path):
    return {
        rated_caption.caption: rated_caption.answers
        for rated_caption in read_study(study_path).rated_captions
    }


def test_responses_do_not_reveal_system(create_study):
    client = create_client(create_study(1, "--ask describes"))
    other_fields = []
    response = client.post("/next", json={"rater": "ann"})
    while assignment := response.json():
        assert not re.search("alpha|beta|people|jpg", response.text + str(response.headers))
        assert re.fullmatch("[a-z0-9 ]+", assignment["captions"][0])
        other_fields.append(
            {key: value for key, value in assignment.items() if key not in ("id", "position", "captions")}
        )
        response = client.post(
            "/answer", json={"rater": " ANN ", "assignment_id": assignment["id"], "choice": 1}
        )
    assert other_fields == [other_fields[0]] * 3
    jpeg = client.get("/images/1").content
    assert jpeg.startswith(b"\xff\xd8") and b"a JPEG comment" not in jpeg


@pytest.mark.parametrize(
    ("overrides", "status"),
    [
        ({"rater": " "}, 400),
        ({"rater": "x" * 81}, 400),
        ({"assignment_id": 10**30}, 400),
        ({"choice": 9}, 404),
    ],
)
def test_server_rejects_invalid_answer(create_study, overrides, status):
    study_path = create_study(1)
    client = create_client(study_path)
    assignment_id = client.post("/next", json={"rater": "ann"}).json()["id"]
    body = {"rater": "ann", "assignment_id": assignment_id, "choice": 1} | overrides
    assert client.post("/answer", json=body).status_code == status
    assert not read_answers(study_path)


def test_server_requires_api_key(create_study):
    client = create_client(create_study(1), api_key="word")
    assert client.get("/images/1").status_code == 401
    assert client.get("/images/1", auth=("ann", "word")).status_code == 200
    assert client.get(f"/images/{10**30}", auth=("ann", "word")).status_code == 404


def test_server_saves_concurrent_answers(create_study):
    study_path = create_study(2, "--ask describes --raters 4")

    def answer_assignments(rater):
        assignment = client.post("/next", json={"rater": rater}).json()
        while assignment:
            assignment = client.post(
                "/answer", json={"rater": rater, "assignment_id": assignment["id"], "choice": 2}
            ).json()

    with create_client(study_path) as client, ThreadPoolExecutor(4) as pool:
        list(pool.map(answer_assignments, "abcd"))
    assert list(read_answers(study_path).values()) == [(2, 2, 2, 2)] * 6


def test_page_supports_keyboard_through_correction_failure_and_reload(create_study, page):
    study_path = create_study(1, "--ask describes")
    page.clock.install()

    def press_key(key, position):
        page.keyboard.press(key)
        expect(page.get_by_role("progressbar", name=f"Question {position} of 3")).to_be_visible()
        page.clock.run_for(INPUT_DELAY_MS)
        expect(page.locator("#choices button").first).to_be_enabled()
        return page.locator("#captions").inner_text()

    with serve_app(create_rating_app(study_path, AccessPolicy())) as url:
        page.goto(url)
        page.get_by_label("Your name").press_sequentially("Ann 1")
        first = press_key("Enter", 1)
        heading = page.get_by_role("heading", name="How well does the caption describe")
        expect(heading).to_be_focused()
        expect(heading).to_have_accessible_description(f"{first} Question 1 of 3")

        press_key("4", 2)
        assert read_answers(study_path) == {first: (4,)}
        page.get_by_role("button", name="Change last answer").focus()
        assert press_key("Enter", 1) == first
        page.keyboard.press("Tab")
        second = press_key("Enter", 2)

        page.route("**/answer", lambda route: route.abort(), times=1)
        page.keyboard.press("2")
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        third = press_key("2", 3)
        page.reload()
        expect(heading).to_have_accessible_description(f"{third} Question 3 of 3")
        expect(page.locator("#choices button").first).to_be_enabled()
        page.keyboard.press("3")
        expect(page.get_by_role("heading", name="Thank you")).to_be_focused()
    assert read_answers(study_path) == {first: (1,), second: (2,), third: (3,)}


def test_page_fits_phone_and_ignores_double_tap(write_inputs, run_rate, chromium):
    write_inputs(1)
    Path("beta.csv").write_text("file,caption\n0.jpg,a &amp; <b>view</b> " + "x" * 60)
    run_rate("new beta.csv refs.txt --ask as-good")
    study_path = Path("study.db")
    submitted_choices = []

    def record_answer_request(request):
        if request.url.endswith("/answer"):
            submitted_choices.append(request.post_data_json["choice"])

    with (
        serve_app(create_rating_app(study_path, AccessPolicy())) as url,
        open_monitored_page(chromium, viewport=PHONE_VIEWPORT, has_touch=True, is_mobile=True) as page,
    ):
        page.on("request", record_answer_request)
        page.goto(url)
        page.get_by_label("Your name").fill("<i>Bo</i>")
        page.get_by_role("button", name="Start").tap()
        for position in (1, 2):
            expect(page.get_by_text(f"Question {position} of 2")).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
            expect(page.get_by_role("button", name="B is better")).to_be_in_viewport(ratio=1)
            expect(page.get_by_role("button", name="A is better")).to_be_enabled()
            # The second click of a double tap must not submit an answer.
            page.get_by_role("button", name="A is better").dispatch_event("click", {"detail": 2})
            page.get_by_role("button", name="equally good").tap()
        expect(page.get_by_role("heading", name="Thank you")).to_be_visible()
        expect(page.get_by_role("button", name="Stop rating as <i>Bo</i>")).to_be_visible()
    assert submitted_choices == [2, 2]
    assert list(read_answers(study_path).values()) == [(2,), (2,)]


def start_rating(page, rater):
    page.get_by_label("Your name").fill(rater)
    page.get_by_role("button", name="Start").click()


def submit_choice(page, choice):
    page.locator("#choices button").nth(choice - 1).click()


def test_page_shows_images_of_the_study_that_replaced_another(create_study, run_rate, page):
    study_path = create_study(1, "--ask describes")
    Image.new("RGB", (48, 16), "red").save("0.jpg")
    run_rate("new alpha.jsonl refs.txt --ask describes --out second.db")
    with serve_app(create_rating_app(study_path, AccessPolicy())) as url:
        page.goto(url)
        start_rating(page, "ann")
        expect(page.locator("#image")).to_have_js_property("naturalWidth", 24)
        first_image_url = page.locator("#image").evaluate("image => image.src")

        shutil.copy("second.db", study_path)
        submit_choice(page, 1)
        expect(page.get_by_role("alert")).to_contain_text("Reload the page")
        page.get_by_role("button", name="Stop rating").click()
        start_rating(page, "ann")
        expect(page.get_by_text("Question 1 of 2")).to_be_visible()
        expect(page.locator("#image")).to_have_js_property("naturalWidth", 48)
        assert page.request.get(first_image_url).status == 404
    assert not read_answers(study_path)


def test_repeated_key_press_gives_one_answer(create_study, page):
    study_path = create_study(1, "--ask describes")
    page.clock.install(time=0)
    with serve_app(create_rating_app(study_path, AccessPolicy())) as url:
        page.goto(url)
        start_rating(page, "ann")
        expect(page.locator("#choices button").first).to_be_enabled()
        page.clock.pause_at(3600)
        page.keyboard.press("4")
        expect(page.get_by_text("Question 2 of 3")).to_be_visible()
        second_caption = page.locator("#captions").inner_text()
        page.clock.run_for(120)
        page.keyboard.press("4")
        page.clock.run_for(1000)
        page.keyboard.press("1")
        expect(page.get_by_text("Question 3 of 3")).to_be_visible()
    assert read_answers(study_path)[second_caption] == (1,)
    assert sorted(read_answers(study_path).values()) == [(1,), (4,)]


def test_last_answer_can_be_changed_after_reload(create_study, page):
    study_path = create_study(1, "--ask describes")
    with serve_app(create_rating_app(study_path, AccessPolicy())) as url:
        page.goto(url)
        start_rating(page, "ann")
        submit_choice(page, 4)
        expect(page.get_by_text("Question 2 of 3")).to_be_visible()
        [caption] = read_answers(study_path)
        page.reload()
        page.get_by_role("button", name="Change last answer").click()
        expect(page.locator("#captions")).to_have_text(caption)
        submit_choice(page, 2)
        expect(page.get_by_text("Question 2 of 3")).to_be_visible()
    assert read_answers(study_path) == {caption: (2,)}


def test_page_distinguishes_new_and_returning_raters(create_study, page):
    study_path = create_study(1, "--ask describes --raters 1")
    client = create_client(study_path)
    while assignment := client.post("/next", json={"rater": "anna"}).json():
        client.post("/answer", json={"rater": "anna", "assignment_id": assignment["id"], "choice": 1})
    with serve_app(create_rating_app(study_path, AccessPolicy())) as url:
        page.goto(url)
        start_rating(page, "Ana")
        expect(page.get_by_role("status")).to_contain_text("new rater")
        expect(page.locator("#end")).not_to_contain_text("saved")
        page.get_by_role("button", name="Stop rating").click()
        start_rating(page, "Anna")
        expect(page.get_by_role("status")).to_have_text("Continuing as Anna. Answers saved: 3.")
        expect(page.locator("#end")).to_contain_text("Your answers are saved")


def test_errors_state_whether_the_answer_was_saved(create_study, page, monkeypatch):
    monkeypatch.setattr(store, "LOCK_TIMEOUT_SECONDS", 0.05)
    study_path = create_study(1, "--ask describes")
    alert = page.get_by_role("alert")
    with serve_app(create_rating_app(study_path, AccessPolicy())) as url:
        page.goto(url)
        start_rating(page, "ann")
        expect(page.get_by_text("Question 1 of 3")).to_be_visible()
        with closing(sqlite3.connect(study_path)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            submit_choice(page, 1)
            expect(alert).to_contain_text(re.compile("may not have been saved.*locked"))
        assert study_path.name not in alert.inner_text()

        page.route("**/answer", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
        submit_choice(page, 2)
        expect(alert).to_contain_text("HTTP 502")
        assert not read_answers(study_path)

        # A tab can reuse a loaded image without a request, so the failure is injected in the decoder.
        page.evaluate("() => { HTMLImageElement.prototype.decode = () => Promise.reject(new Error()); }")
        submit_choice(page, 3)
        expect(alert).to_contain_text("Your answer is saved")
    assert list(read_answers(study_path).values()) == [(3,)]


@pytest.mark.parametrize("content", [b"not a database", b"SQLite format 3\0" + bytes(200)])
def test_database_error_names_file_only_in_log(create_study, caplog, content):
    study_path = create_study(1)
    client = create_client(study_path)
    study_path.write_bytes(content)
    for response in (client.post("/next", json={"rater": "ann"}), client.get("/images/1")):
        assert response.status_code == 503
        assert study_path.name not in response.text
    assert study_path.name in caplog.text
