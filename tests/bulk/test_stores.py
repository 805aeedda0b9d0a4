"""Archives, an S3-compatible server and an HTTP server. Both servers listen on loopback."""

import base64
import json
import pickle
import secrets
import threading
import traceback
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
from bulk.fake_model import SerialPool, create_tar, read_output_captions, read_rows, save_files
from click.testing import CliRunner
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import ThreadedMotoServer

from cutline.apps.batch_inference.manifest import unpack_versions
from cutline.cli import main
from cutline.errors import CutlineError

PASSWORD = "hunter2"


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint_url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setitem(
            fsspec.config.conf, "s3", {"endpoint_url": endpoint_url, "key": "test", "secret": "test"}
        )
        yield fsspec.filesystem("s3")
    server.stop()


@pytest.fixture
def bucket(s3):
    name = secrets.token_hex(8)
    s3.mkdir(name)
    return name


@pytest.fixture
def http_address(fake_spec):
    """Serves the working directory to the user `ada`. A request for broken.tar has no valid response."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if (
                self.headers["Authorization"]
                != f"Basic {base64.b64encode(f'ada:{PASSWORD}'.encode()).decode()}"
            ):
                return self.send_error(401)
            if self.path.endswith("broken.tar") and Path("fail").exists():
                return self.send_error(500)
            return super().send_head()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_zips_with_the_same_member_get_distinct_urls(run_bulk, fake_spec):
    class RemotePool(SerialPool):
        """Its worker receives a copy of each unit, and has another working directory."""

        def map_unordered(self, function, items):
            for item in items:
                with pytest.MonkeyPatch.context() as patch:
                    patch.chdir("/")
                    result = function(pickle.loads(pickle.dumps(item)))
                yield result

    for name, text in {"a": "same", "b": "same", "c": "other"}.items():
        with zipfile.ZipFile(f"{name}.zip", "w") as archive:
            archive.writestr("0001.jpg", text)
    assert (
        run_bulk("zip://::{a,b,c}.zip", "zip://*.jpg::./a.zip", pool_class=RemotePool).format_summary()
        == "3 captioned."
    )
    rows = read_rows(Path("out"))
    assert [row["file"] for row in rows] == [f"zip://0001.jpg::{Path.cwd()}/{name}.zip" for name in "abc"]
    for row in rows:
        with fsspec.open(row["file"], "rt") as file:
            assert file.read() == row["caption"]


def test_hosts_with_the_same_path_get_distinct_urls(run_bulk, monkeypatch):
    class HostFileSystem(MemoryFileSystem):
        """Parses URLs as the FTP and SFTP file systems do."""

        protocol = "mock"
        _get_kwargs_from_urls = staticmethod(fsspec.get_filesystem_class("ftp")._get_kwargs_from_urls)
        _strip_protocol = fsspec.get_filesystem_class("ftp")._strip_protocol

    fsspec.register_implementation("mock", HostFileSystem, clobber=True)
    monkeypatch.setitem(MemoryFileSystem.store, "/hosts/a.jpg", None)
    MemoryFileSystem().pipe_file("/hosts/a.jpg", b"a")
    run_bulk(f"mock://ada:{PASSWORD}@one/hosts", "mock://two:2121/hosts")
    expected = ["mock://ada@one/hosts/a.jpg", "mock://two:2121/hosts/a.jpg"]
    assert [row["file"] for row in read_rows(Path("out"))] == expected


def test_s3_run_resumes_in_a_directory_with_brackets(run_bulk, fake_spec, s3, bucket):
    for name in "bcd":
        s3.pipe_file(f"{bucket}/in/{name}[1].jpg", name.encode())
    for index in range(2):
        s3.pipe_file(f"{bucket}/s-{index:03}.tar", create_tar({"0.jpg": str(index).encode()}))
    inputs = (f"s3://{bucket}/in", f"s3://{bucket}/s-{{000..001}}.tar")
    output_url = f"s3://{bucket}/run[1]"

    class DeletingPool(SerialPool):
        def map_unordered(self, function, items):
            s3.rm_file(f"{bucket}/in/c[1].jpg")
            return map(function, items)

    assert (
        run_bulk(*inputs, out=output_url, pool_class=DeletingPool).format_summary()
        == "4 captioned, 1 failed."
    )
    fake_spec.pop_captioned_texts()
    s3.pipe_file(f"{bucket}/in/c[1].jpg", b"c")
    s3.pipe_file(f"{bucket}/in/a.jpg", b"a")
    assert run_bulk(*inputs, out=output_url).format_summary() == "2 captioned, 4 done by an earlier run."
    assert sorted(fake_spec.pop_captioned_texts()) == ["a", "c"]
    paths = [path for path in s3.ls(output_url, refresh=True) if not path.endswith("_cutline")]
    lines = [line for path in paths for line in s3.cat_file(path).splitlines()]
    assert sorted(json.loads(line)["caption"] for line in lines) == list("01abcd")


def test_missing_bucket_is_refused_and_not_created(run_bulk, s3, bucket):
    save_files(Path("in"), "a")
    with pytest.raises(CutlineError, match=f"the bucket '{bucket}x' does not exist"):
        run_bulk("in", out=f"s3://{bucket}x/captions")
    assert f"{bucket}x" not in s3.ls("", refresh=True)
    with pytest.raises(CutlineError, match="starts with s3://"):
        run_bulk("in", out=f"s3:/{bucket}/captions")
    assert not Path("s3:").exists()
    assert run_bulk("in", out=f"s3://{bucket}").format_summary() == "1 captioned."


def test_password_is_absent_from_output_and_error_messages(run_bulk, http_address, caplog):
    class FailingPool(SerialPool):
        def map_unordered(self, function, items):
            Path("fail").touch()
            return map(function, items)

    save_files(Path("in"), ["a", "bad"])
    for name in ("0.tar", "broken.tar"):
        Path("in", name).write_bytes(create_tar({"0.jpg": b"b"}))
    with caplog.at_level("INFO"):
        job = run_bulk(
            f"http://ada:{PASSWORD}@{http_address}/in/{{00.jpg,01.jpg,0.tar,broken.tar}}",
            pool_class=FailingPool,
        )
    assert read_output_captions() == ["a", None, "b"]
    assert read_rows(Path("out"))[0]["file"] == f"http://ada:***@{http_address}/in/00.jpg"
    assert len(job.error_messages) == 2 and "broken.tar" in job.format_summary()
    stored_texts = [path.read_text() for path in Path("out").iterdir()]
    manifest = json.loads(Path("out/_cutline").read_text())["manifest"]
    sources = [source for packed in manifest.values() for source in unpack_versions(packed)]
    assert PASSWORD not in "".join(
        [*stored_texts, *sources, *job.error_messages, job.format_summary(), caplog.text]
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "http://ada:{password}@{address}/missing.tar --out out",
        "http://ada:{password}@{address}/notes.txt --out out",
        "http://ada:x@{password}@{address}/in/00.jpg --out out",
        "http://{password}@{address}/in/00.jpg --out out",
        "http://{address}/0.tar?a=1&X-Amz-Signature={password} --out out",
        "http://ada:{password}/x@{address}/0.tar --out out",
        "http://ada:[{password}]@{address}/0.tar --out out",
        "zip://::http://ada:{password}@{address}/missing.zip --out out",
        "nostore://ada:{password}@{address}/in --out out",
        "in --out nostore://ada:{password}@{address}/out",
        "in --out s3://ada:{password}@bucket/out",
        "s3://ada:{password}@bucket/in --out out",
    ],
)
def test_password_is_absent_from_errors(s3, http_address, arguments):
    save_files(Path("in"), "a")
    Path("notes.txt").touch()
    command = ["bulk", *arguments.format(password=PASSWORD, address=http_address).split()]
    result = CliRunner().invoke(main, command, standalone_mode=False)
    assert result.exception.exit_code == 2
    assert "***" in str(result.exception)
    assert PASSWORD not in "".join(traceback.format_exception(result.exception))


def test_urls_that_are_equal_after_redaction_are_refused(run_bulk, http_address):
    Path("image").write_text("a")
    with pytest.raises(CutlineError, match="differ only in a value that is masked") as raised:
        run_bulk(*(f"http://ada:{PASSWORD}@{http_address}/image?key={name}.jpg" for name in "ab"))
    assert PASSWORD not in str(raised.value)
