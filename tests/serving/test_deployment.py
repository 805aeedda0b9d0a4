"""Both servers behind real nginx with TLS, and from a second host in a network namespace."""

import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest
from browser import INSECURE_HOST as PUBLIC_NAME
from browser import serve_app
from click.testing import CliRunner
from playwright.sync_api import expect

from cutline.apps.http import AccessPolicy
from cutline.apps.human_eval.server import create_rating_app
from cutline.apps.server import create_app
from cutline.cli import main

API_KEY = "a-long-secret"
SERVER_ADDRESS = "192.0.2.1"  # These exist only inside the two namespaces.
CLIENT_ADDRESS = "192.0.2.2"
MANUAL = Path(__file__).parents[2] / "docs" / "serving.md"
RUN_WITHOUT_OPENVINO = "import sys; sys.modules['openvino'] = None; from cutline.cli import main; main()"


def require_programs(*names):
    for name in names:
        if not shutil.which(name):
            pytest.skip(f"{name} is not on PATH")


def run_command(*arguments):
    return subprocess.run(list(map(str, arguments)), check=True, capture_output=True, text=True).stdout


@contextmanager
def start_process(*arguments, **settings):
    with subprocess.Popen(list(map(str, arguments)), **settings) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def study_path(tmp_path_factory, create_png):
    directory = tmp_path_factory.mktemp("study")
    for index in range(4):
        (directory / f"{index}.png").write_bytes(create_png(index))
    results = directory / "system.jsonl"
    results.write_text("".join(f'{{"file": "{index}.png", "caption": "A mat."}}\n' for index in range(4)))
    references = directory / "references.txt"
    references.write_text(
        "".join(f"{index}.png#{number}\tView {number} .\n" for index in range(4) for number in range(3))
    )
    arguments = ["rate", "new", results, references, "--out", directory / "study.db"]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return directory / "study.db"


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    require_programs("nginx", "openssl")
    directory = tmp_path_factory.mktemp("tls")
    run_command(
        *["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"],
        *["-subj", f"/CN={PUBLIC_NAME}", "-addext", f"subjectAltName=DNS:{PUBLIC_NAME},IP:127.0.0.1"],
        *["-keyout", directory / "key.pem", "-out", directory / "certificate.pem"],
    )
    return directory


@contextmanager
def start_nginx(upstream_url, certificate_directory, directory):
    """Run the manual's `server` block on a free loopback port, and yield that port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server_block = re.search(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    for documented, actual in {
        "listen 443": f"listen 127.0.0.1:{port}",
        "captions.example.org": PUBLIC_NAME,
        "/etc/ssl/cutline": str(certificate_directory),
        "http://127.0.0.1:8000": upstream_url,
    }.items():
        assert documented in server_block
        server_block = server_block.replace(documented, actual)
    temp_paths = "".join(
        f"{name}_temp_path {name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (directory / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}\n"
        f"http {{ access_log off; {temp_paths}\n{server_block} }}"
    )
    with start_process("nginx", "-p", directory, "-c", "nginx.conf", "-e", "stderr") as process:
        deadline = time.monotonic() + 60
        while not (directory / "nginx.pid").exists():  # nginx writes it after it has opened its port.
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        yield port


@pytest.fixture(scope="module")
def proxy_ports(certificate_directory, trained_captioner, study_path, tmp_path_factory):
    access = AccessPolicy(api_key=API_KEY, names=[PUBLIC_NAME])
    apps = {
        "caption": create_app({"mats": trained_captioner}, access),
        "rating": create_rating_app(study_path, access),
    }
    with ExitStack() as stack:
        ports = {}
        for name, app in apps.items():
            upstream_url = stack.enter_context(serve_app(app))
            nginx = start_nginx(upstream_url, certificate_directory, tmp_path_factory.mktemp("nginx"))
            ports[name] = stack.enter_context(nginx)
        yield ports


@pytest.fixture
def create_proxy_client(proxy_ports, certificate_directory):
    def create_client(server_name):
        port = proxy_ports[server_name]
        return httpx2.Client(
            base_url=f"https://127.0.0.1:{port}",
            headers={"Host": f"{PUBLIC_NAME}:{port}", "Authorization": f"Bearer {API_KEY}"},
            verify=ssl.create_default_context(cafile=certificate_directory / "certificate.pem"),
            trust_env=False,
            timeout=60,
        )

    return create_client


@pytest.mark.parametrize("server_name", ["caption", "rating"])
def test_proxy_enforces_access_rules(create_proxy_client, server_name):
    with create_proxy_client(server_name) as client:
        public_host = client.headers["Host"]
        for headers, expected_status in [
            ({}, 200),
            ({"Origin": f"https://{public_host}"}, 200),
            ({"Authorization": ""}, 401),
            ({"Authorization": "Bearer wrong"}, 401),
            ({"Host": "other.test"}, 403),
            ({"Origin": "https://other.test"}, 403),
            ({"Origin": f"https://{PUBLIC_NAME}:1"}, 403),
        ]:
            response = client.get("/", headers=headers)
            assert response.status_code == expected_status, headers
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]
            assert "Set-Cookie" not in response.headers


def test_proxy_passes_large_upload(create_proxy_client, trained_captioner, create_png):
    with create_proxy_client("caption") as client:
        response = client.post("/caption/upload", files={"image": create_png() + bytes(3_000_000)})
    assert response.json()["caption"] == trained_captioner.caption(create_png()).text


def test_proxy_redirect_keeps_https(create_proxy_client):
    with create_proxy_client("caption") as client:
        assert client.get("/health/").headers["Location"] == f"https://{client.headers['Host']}/health"


@pytest.fixture
def browser_context(chromium):
    """A profile that accepts the self-signed certificate and answers the password prompt with the API key."""
    credentials = {"username": "any", "password": API_KEY}
    with chromium.new_context(ignore_https_errors=True, http_credentials=credentials) as context:
        context.set_default_timeout(60_000)
        yield context


def test_caption_page_works_through_proxy(proxy_ports, browser_context, trained_captioner, create_png):
    page = browser_context.new_page()
    page.goto(f"https://{PUBLIC_NAME}:{proxy_ports['caption']}/")
    upload = {"name": "a.png", "mimeType": "image/png", "buffer": create_png()}
    page.get_by_label("Choose images").set_input_files(upload)
    expect(page.locator("textarea")).to_have_value(
        trained_captioner.caption(create_png(), n=3).text, timeout=60_000
    )
    with page.expect_download() as download:
        page.get_by_role("button", name="Download for training").click()
    assert download.value.path().stat().st_size > len(create_png())
    assert browser_context.cookies() == []


def test_rating_page_works_through_proxy(proxy_ports, browser_context):
    page = browser_context.new_page()
    page.goto(f"https://{PUBLIC_NAME}:{proxy_ports['rating']}/")
    page.get_by_label("Your name").fill("Ann")
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#image")).not_to_have_js_property("naturalWidth", 0, timeout=60_000)
    with page.expect_response("**/answer") as answer:
        page.locator("#choices button").first.click()
    assert answer.value.status == 200
    assert browser_context.cookies() == []


@pytest.fixture(scope="module")
def namespaces():
    """A server and a client namespace, joined by a veth pair. Neither has a route to anything else."""
    require_programs("ip", "curl")
    names = [f"cutline-{role}-{os.getpid()}" for role in ("server", "client")]
    with ExitStack() as stack:
        try:
            for name in names:
                run_command("ip", "netns", "add", name)
                stack.callback(run_command, "ip", "netns", "delete", name)
            peer = ["peer", "name", "veth0", "netns", names[1]]
            run_command("ip", "-n", names[0], "link", "add", "veth0", "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot create network namespaces: {error.stderr}")
        for name, address in zip(names, (SERVER_ADDRESS, CLIENT_ADDRESS), strict=True):
            run_command("ip", "-n", name, "address", "add", f"{address}/30", "dev", "veth0")
            for interface in ("lo", "veth0"):
                run_command("ip", "-n", name, "link", "set", interface, "up")
        yield names


@contextmanager
def start_server_in_namespace(namespace, *arguments):
    command = ["ip", "netns", "exec", namespace, sys.executable, "-c", RUN_WITHOUT_OPENVINO, *arguments]
    environment = {**os.environ, "CUTLINE_API_KEY": API_KEY}
    with start_process(
        *command, "--port", 8000, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        log_lines = []
        for line in process.stderr:
            log_lines.append(line)
            if "in a browser" in line:
                break
        else:
            pytest.fail("".join(log_lines))
        yield


def send_request(namespace, path, *curl_arguments, address=SERVER_ADDRESS):
    """Return the status and the body. The status is 0 if no connection is made."""
    curl = ["curl", "--disable", "--silent", "--noproxy", "*", "--max-time", "60"]
    arguments = [*curl_arguments, "--write-out", "%{http_code}", f"http://{address}:8000{path}"]
    output = subprocess.run(
        ["ip", "netns", "exec", namespace, *curl, *arguments], capture_output=True, text=True, check=False
    ).stdout
    return int(output[-3:]), output[:-3]


@pytest.mark.parametrize("server_name", ["caption", "rating"])
def test_second_host_needs_key_and_known_name(
    namespaces, server_name, trained_captioner, study_path, create_png
):
    server_namespace, client_namespace = namespaces
    if server_name == "caption":
        command = [
            "serve",
            "--model",
            trained_captioner.model_directories[0],
            "--device",
            "cpu",
            "--precision",
            "fp32",
        ]
        request = ["/caption/upload", "--form", f"image=@{study_path.with_name('0.png')}"]
        expected = {"caption": trained_captioner.caption(create_png(0)).text}
    else:
        command = ["rate", "serve", study_path]
        request = ["/next", "--header", "Content-Type: application/json", "--data", '{"rater": "Bo"}']
        expected = {"position": 1}

    with start_server_in_namespace(
        server_namespace, *command, "--host", "0.0.0.0", "--allow-host", PUBLIC_NAME
    ):
        status, body = send_request(client_namespace, *request, "--user", f"any:{API_KEY}")
        assert status == 200
        assert expected.items() <= json.loads(body).items()
        for key, header, expected_status in [
            (API_KEY, f"Host: {PUBLIC_NAME}:8000", 200),
            (API_KEY, f"Origin: http://{SERVER_ADDRESS}:8000", 200),
            (API_KEY, "Host: other.test", 403),
            (API_KEY, f"Origin: http://{CLIENT_ADDRESS}:8000", 403),
            ("wrong", "Host: localhost", 401),
        ]:
            status, _ = send_request(client_namespace, *request, "--oauth2-bearer", key, "--header", header)
            assert status == expected_status, header
        assert send_request(client_namespace, "/")[0] == 401


def test_second_host_cannot_connect_by_default(namespaces, study_path):
    server_namespace, client_namespace = namespaces
    with start_server_in_namespace(server_namespace, "rate", "serve", study_path):
        assert send_request(server_namespace, "/", address="127.0.0.1")[0] == 401
        assert send_request(client_namespace, "/")[0] == 0
