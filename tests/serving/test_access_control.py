import gc
import mimetypes
import socket
import sys

import httpx2
import pytest
from browser import serve_app
from click.testing import CliRunner
from fastapi import Request

from cutline import apps
from cutline.apps import http as http_module
from cutline.apps.server import create_app
from cutline.cli import main


def serve_echo_app(access):
    app = http_module.create_secured_app(access, max_body_bytes=1000)

    @app.post("/")
    async def count_body_bytes(request: Request):
        return len(await request.body())

    app.get("/health")(lambda: "ok")
    return serve_app(app)


@pytest.fixture(scope="module")
def loopback_url():
    with serve_echo_app(http_module.AccessPolicy()) as url:
        yield url


@pytest.fixture(scope="module")
def public_url():
    """A server on loopback, with the access policy of one that listens on every address."""
    with serve_echo_app(http_module.AccessPolicy("0.0.0.0", "sésame", ["captions.example"])) as url:
        yield url


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "LocalHost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example:80"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_server_rejects_unknown_host_and_origin(loopback_url, http_client, headers, status):
    response = http_client.post(loopback_url, headers=headers)
    assert response.status_code == status
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]


def test_api_key_is_bearer_token_or_password(public_url, http_client):
    def get_status(**headers):
        return http_client.post(
            public_url, headers={"Authorization": "Bearer sésame".encode(), **headers}
        ).status_code

    assert (
        get_status()
        == get_status(Host="192.0.2.1:80")
        == get_status(Origin="https://captions.example")
        == 200
    )
    assert (
        get_status(Host="captions.example")
        == http_client.post(public_url, auth=("me", "sésame")).status_code
        == 200
    )
    assert get_status(Host="other.example") == get_status(Origin="https://other.example") == 403
    assert {
        get_status(Authorization=authorization)
        for authorization in ("", "Bearer", "Bearer sesame", "Basic A")
    } == {401}
    assert http_client.post(public_url).headers["WWW-Authenticate"].startswith("Basic")
    assert http_client.get(f"{public_url}/health").status_code == 200


def test_body_limit_applies_with_and_without_content_length(loopback_url, http_client):
    assert http_client.post(loopback_url, content=b"x" * 1000).json() == 1000
    for content in (b"x" * 1001, iter([b"x" * 600] * 2)):
        response = http_client.post(loopback_url, content=content)
        assert response.status_code == 413 and "limit of 0.001 MB" in response.text


def test_read_timeout_ends_stalled_upload(loopback_url, monkeypatch):
    monkeypatch.setattr(http_module, "READ_TIMEOUT", 0.02)
    with socket.create_connection(("127.0.0.1", httpx2.URL(loopback_url).port), timeout=30) as client:
        client.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nhalf")
        assert client.recv(100).startswith(b"HTTP/1.1 408")


def test_upload_timeout_applies_without_a_long_pause(loopback_url, monkeypatch):
    monkeypatch.setattr(http_module, "UPLOAD_TIMEOUT", 0.02)
    with socket.create_connection(("127.0.0.1", httpx2.URL(loopback_url).port), timeout=30) as client:
        client.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nhalf")
        assert client.recv(100).startswith(b"HTTP/1.1 408")


def test_script_media_type_overrides_system_mapping(trained_captioner, http_client):
    mimetypes.add_type("text/plain", ".js")
    with serve_app(create_app({"mats": trained_captioner})) as url:
        assert http_client.get(f"{url}/page/app.js").headers["Content-Type"].startswith("text/javascript")


@pytest.fixture
def run_serve(monkeypatch):
    monkeypatch.delenv("CUTLINE_API_KEY", raising=False)
    yield lambda *arguments, **env: CliRunner().invoke(main, ["serve", *map(str, arguments)], env=env)
    gc.unfreeze()


@pytest.mark.parametrize("arguments", [["--host", "0.0.0.0"], ["--host", ""], ["--allow-host", "a.example"]])
def test_serve_requires_api_key_for_remote_access(run_serve, arguments):
    result = run_serve(*arguments, CUTLINE_API_KEY="")
    assert result.exit_code == 2 and "requires an API key. Pass --api-key" in result.stderr


def test_serve_reports_port_in_use_before_loading_model(run_serve, loopback_url):
    result = run_serve("--port", httpx2.URL(loopback_url).port, "--model", "./missing")
    assert result.exit_code == 2 and "already in use. Choose another --port" in result.stderr


def test_serve_names_missing_extra(run_serve, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, "cutline.apps.http")
    monkeypatch.delattr(apps, "http")
    result = run_serve()
    assert result.exit_code == 2 and "cutline[web]" in result.stderr


def test_serve_listens_on_loopback_and_names_model_by_directory(
    run_serve, trained_captioner, http_client, monkeypatch
):
    def check_app(app, listener):
        assert listener.getsockname()[0] == "127.0.0.1"
        with serve_app(app) as url:
            assert http_client.get(f"{url}/v1/models").status_code == 401
            print(http_client.get(f"{url}/v1/models", auth=("", "k")).json()["data"][0]["id"])

    monkeypatch.setattr(http_module, "run_server", check_app)
    result = run_serve(
        "--model",
        trained_captioner.model_directories[0],
        "--port",
        0,
        "--precision",
        "fp32",
        CUTLINE_API_KEY="k",
    )
    assert (result.exit_code, result.stdout) == (0, "mats\n")
