"""Serve an app on a free loopback port, and open it in Chromium.

In a conftest.py: `from browser import chromium, page  # noqa: F401`.
"""

import shutil
import tempfile
import threading
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from cutline.apps import http

PHONE_VIEWPORT = {"width": 360, "height": 740}
INSECURE_HOST = "captions.test"  # Resolves to loopback, but Chromium does not treat it as a secure context.

_NETWORK_ISOLATION_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def serve_app(app, port=0):
    """Yield the app's URL, without a trailing slash. On exit, the server shuts down as it does on Ctrl-C."""
    with http.create_listener("127.0.0.1", port) as listener:
        server = http.create_server(app)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.005)
        assert server.started
        try:
            yield http.get_listener_url(listener)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def launch_chromium():
    executable_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable_path:
        pytest.skip("Chromium is not on PATH")
    with (
        tempfile.TemporaryDirectory() as data_directory,
        pytest.MonkeyPatch.context() as patch,
        sync_playwright() as playwright,
    ):
        # Opening the caption page creates its storage key in this directory.
        patch.setenv("CUTLINE_DATA", data_directory)
        browser = playwright.chromium.launch(executable_path=executable_path, args=_NETWORK_ISOLATION_FLAGS)
        yield browser
        browser.close()


@contextmanager
def open_monitored_page(browser, **context_options):
    """Yield a page in a new profile. A script error, a CSP violation or an external request is a failure."""
    violations = []

    def record_external_request(request):
        if not request.url.startswith(("http://127.0.0.1:", f"http://{INSECURE_HOST}:", "blob:", "data:")):
            violations.append(request.url)

    def record_csp_violation(message):
        if "Content Security Policy" in message.text:
            violations.append(message.text)

    with browser.new_context(**context_options) as context:
        context.set_default_timeout(30_000)
        context.on("request", record_external_request)
        context.on("weberror", lambda event: violations.append(event.error))
        context.on("console", record_csp_violation)
        yield context.new_page()
    assert not violations


@pytest.fixture(scope="module")
def chromium():
    """Playwright keeps an event loop running in this thread, so it must not outlive the module."""
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(chromium):
    with open_monitored_page(chromium) as monitored_page:
        yield monitored_page
