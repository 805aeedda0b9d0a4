import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest
from browser import serve_app

from cutline.apps import http as http_module
from cutline.apps.server import create_app
from cutline.apps.server.batching import Batcher
from cutline.decoding.cancellation import check_cancelled
from cutline.pipelines.captioner import Captioner


class BlockingCaptioner(Captioner):
    """Records the style and size of each batch, and blocks it until `unblocked` is set."""

    def __init__(self, captioner):
        super().__init__(captioner.model, captioner.model_directories, captioner.fingerprint)
        self.unblocked = threading.Event()
        self.batches = []
        self.failing_input = None

    def caption_batch(self, images, options):
        self.batches.append((options.style, len(images)))
        assert self.unblocked.wait(60)
        if any((image == self.failing_input).all() for image in images):
            raise RuntimeError("internal model error")
        return super().caption_batch(images, options)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class ServerHarness:
    """Serves a `BlockingCaptioner` with `queue=12`."""

    def __init__(self, captioner, http_client, stack, submitted_jobs):
        self.captioner = BlockingCaptioner(captioner)
        self._http_client = http_client
        self._submitted_jobs = submitted_jobs
        self._client_pool = stack.enter_context(ThreadPoolExecutor(16))
        self._server_stack = stack.enter_context(ExitStack())
        self.url = self._server_stack.enter_context(serve_app(create_app({"mats": self.captioner}, queue=12)))
        stack.callback(self.captioner.unblocked.set)

    def close(self):
        self._server_stack.close()

    def post_image(self, image, timeout=60, **options):
        return self._http_client.post(
            f"{self.url}/caption/upload", files={"image": image}, data=options, timeout=timeout
        )

    def enqueue_image(self, image, **options):
        """Return a future of the response, once the request is queued and the first batch has started."""
        job_count = len(self._submitted_jobs)
        future = self._client_pool.submit(self.post_image, image, **options)
        wait_until(lambda: len(self._submitted_jobs) > job_count and self.captioner.batches)
        return future

    def read_metrics(self):
        return self._http_client.get(f"{self.url}/metrics").text

    def get_metric(self, name):
        return float(re.search(f"^{name} (.*)", self.read_metrics(), re.MULTILINE)[1])


@pytest.fixture
def server(trained_captioner, http_client, monkeypatch):
    submitted_jobs = []
    submit_job = Batcher.submit_job

    def record_submission(*arguments, **keywords):
        future = submit_job(*arguments, **keywords)
        submitted_jobs.append(future)
        return future

    monkeypatch.setattr(Batcher, "submit_job", record_submission)
    with ExitStack() as stack:
        yield ServerHarness(trained_captioner, http_client, stack, submitted_jobs)


def test_batching_is_oldest_first_and_preserves_captions(server, trained_captioner, create_png):
    styles = ["", "funny", *[""] * 9, "funny"]
    futures = [server.enqueue_image(create_png(seed), style=style) for seed, style in enumerate(styles)]
    server.captioner.unblocked.set()
    for seed, (style, future) in enumerate(zip(styles, futures, strict=True)):
        expected = trained_captioner.caption(create_png(seed), style=style)
        assert future.result().json()["caption"] == expected.text
        assert future.result().json()["logprob"] == pytest.approx(expected.logprob, abs=2e-4)
    assert server.captioner.batches == [("", 1), ("funny", 2), ("", 8), ("", 1)]
    assert (
        server.get_metric("cutline_batch_images_count"),
        server.get_metric("cutline_batch_images_sum"),
    ) == (4, 12)


def test_bad_image_or_model_error_fails_only_one_request(server, trained_captioner, create_png):
    server.captioner.failing_input = trained_captioner.preprocess_image(
        create_png(2), trained_captioner.resolve_options()
    )
    futures = [server.enqueue_image(create_png(seed)) for seed in range(4)]
    assert server.post_image(create_png()[:200]).status_code == 422  # Without waiting for the model.
    server.captioner.unblocked.set()
    assert [future.result().status_code for future in futures] == [200, 200, 500, 200]
    assert "internal model error" not in futures[2].result().text


def test_full_queue_returns_429_with_retry_after(server, http_client, create_png):
    futures = [server.enqueue_image(create_png()) for _ in range(12)]
    rejected_response = server.post_image(create_png())
    assert (rejected_response.status_code, rejected_response.headers["Retry-After"]) == (429, "1")
    assert http_client.get(f"{server.url}/health").json() == {"status": "ok"}
    assert server.get_metric("cutline_queue_requests") == 12
    server.captioner.unblocked.set()
    assert (
        {future.result().status_code for future in futures}
        == {200}
        == {server.post_image(create_png()).status_code}
    )
    wait_until(lambda: server.get_metric("cutline_queue_requests") == 0)
    assert [server.get_metric(f'cutline_requests_total{{status="{code}"}}') for code in (200, 429)] == [13, 1]


def test_disconnect_dequeues_request(server, create_png):
    first_future = server.enqueue_image(create_png())
    with pytest.raises(httpx2.ReadTimeout):
        server.post_image(create_png(), timeout=0.2, style="funny")
    wait_until(lambda: server.get_metric("cutline_queue_requests") == 1)
    server.captioner.unblocked.set()
    assert first_future.result().status_code == server.post_image(create_png()).status_code == 200
    assert server.captioner.batches == [("", 1), ("", 1)]


class SteppedEncoder:
    """Replaces a model's `encode`, and blocks each call until the test releases it."""

    def __init__(self, captioner, monkeypatch):
        self.call_count = 0
        self.permits = threading.Semaphore(0)
        self._encode = captioner.model.encoder.encode
        monkeypatch.setattr(captioner.model.encoder, "encode", self)

    def __call__(self, pixels):
        self.call_count += 1
        assert self.permits.acquire(timeout=30)
        return self._encode(pixels)


def open_explain_connection(server, image):
    request = httpx2.Request(
        "POST", f"{server.url}/explain", files={"image": image}, data={"caption": "A red mat."}
    )
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    connection = socket.create_connection(("127.0.0.1", request.url.port), timeout=30)
    connection.sendall(f"POST /explain HTTP/1.1\r\n{headers}\r\n".encode() + request.read())
    return connection


def test_caption_runs_before_next_explanation_pass(server, trained_captioner, create_png, monkeypatch):
    encoder = SteppedEncoder(trained_captioner, monkeypatch)
    server.captioner.unblocked.set()
    server.captioner.batches.append("lets `enqueue_image` return before a batch has run")
    with open_explain_connection(server, create_png()) as connection:
        wait_until(lambda: encoder.call_count == 1)
        caption_future = server.enqueue_image(create_png())
        encoder.permits.release(2)  # The pass in progress, and the caption.
        assert caption_future.result(30).status_code == 200
        encoder.permits.release(26)
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_explanation_is_cancelled_on_disconnect(server, trained_captioner, create_png, monkeypatch):
    encoder = SteppedEncoder(trained_captioner, monkeypatch)
    with open_explain_connection(server, create_png()):
        wait_until(lambda: encoder.call_count == 1)
    wait_until(lambda: server.get_metric("cutline_queue_requests") == 0)
    encoder.permits.release(100)
    server.close()  # Joins the worker threads.
    assert encoder.call_count == 1


def test_explanations_leave_queue_slots_for_captions(server, trained_captioner, create_png, monkeypatch):
    encoder = SteppedEncoder(trained_captioner, monkeypatch)
    with ExitStack() as stack:
        stack.callback(encoder.permits.release, 100)
        for _ in range(12):
            stack.enter_context(open_explain_connection(server, create_png()))
        wait_until(lambda: 'status="429"} 9' in server.read_metrics())
        assert server.get_metric("cutline_queue_requests") == 3


def test_shutdown_timeout_ends_upload_and_running_batch(
    trained_captioner, http_client, create_png, monkeypatch
):
    batch_started = threading.Event()

    def block_until_cancelled(images, options):
        batch_started.set()
        wait_until(check_cancelled)

    monkeypatch.setattr(http_module, "SHUTDOWN_TIMEOUT", 0.1)
    monkeypatch.setattr(trained_captioner, "caption_batch", block_until_cancelled)
    with ThreadPoolExecutor(1) as pool, socket.socket() as upload:
        with serve_app(create_app({"mats": trained_captioner})) as url:
            upload.connect(("127.0.0.1", httpx2.URL(url).port))
            upload.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nhalf")
            response = pool.submit(http_client.post, url, content=create_png())
            assert batch_started.wait(30)
            shutdown_start = time.monotonic()
        assert time.monotonic() - shutdown_start < 20
        assert upload.recv(100).startswith(b"HTTP/1.1 503")
        assert response.result().json()["error"]["type"] == "server_error"


def test_shutdown_finishes_accepted_work(server, create_png):
    def is_port_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", httpx2.URL(server.url).port)) != 0

    futures = [server.enqueue_image(create_png(seed)) for seed in range(5)]
    shutdown_thread = threading.Thread(target=server.close)
    shutdown_thread.start()
    wait_until(is_port_closed)
    server.captioner.unblocked.set()
    shutdown_thread.join()
    assert [future.result().status_code for future in futures] == [200] * 5
