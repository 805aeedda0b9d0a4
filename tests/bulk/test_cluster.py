"""Tests on one real Ray cluster. A worker takes seconds to start, so each test checks several things."""

import io
import ipaddress
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
from bulk.fake_model import FakeModelSpec, create_tar, read_rows, save_files
from click.testing import CliRunner
from tiny_model import create_random_image, save_tiny_model

import cutline
from cutline.apps.batch_inference.cluster import WorkerPool, connect_to_cluster
from cutline.apps.batch_inference.run import BatchInferenceJob
from cutline.cli import main
from cutline.runtime import device

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux signals and socket listing")

# Runs in every Python process of the cluster. It logs and blocks all but loopback connections, and
# disables OpenVINO, since compiling the tiny model takes longer than running it.
SITECUSTOMIZE_SCRIPT = """
import os, sys

def block_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        address = arguments[1] if event == "socket.connect" else arguments
        if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost"):
            with open(os.environ["CONNECTIONS"], "a") as log:
                print(event, address, file=log)
            raise OSError("no network")

sys.addaudithook(block_network)
sys.modules["openvino"] = None
"""

DRIVER_SCRIPT = """
import os, sys
from pathlib import Path
from bulk.fake_model import FakeModelSpec
from cutline.apps.batch_inference.cluster import WorkerPool, connect_to_cluster
from cutline.apps.batch_inference.run import BatchInferenceJob

address = sys.argv[1]
directory = Path(sys.argv[2])
(directory / "driver").write_text(str(os.getpid()))
with connect_to_cluster(address):
    job = BatchInferenceJob([str(directory / "in")], str(directory / "out"), "jsonl", 3)
    list(job.process_units(FakeModelSpec(directory), WorkerPool(1, 1, "cpu")))
"""


@pytest.fixture(scope="module")
def cluster_address(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    (directory / "sitecustomize.py").write_text(SITECUSTOMIZE_SCRIPT)
    # The cluster's processes must import the same copy of Cutline as this one, and `bulk.fake_model`.
    import_paths = [directory, Path(cutline.__file__).parents[1], Path(__file__).parents[1]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, import_paths)))
        patch.setenv("CONNECTIONS", str(directory / "connections"))
        with connect_to_cluster():
            import ray

            yield ray.get_runtime_context().gcs_address
    assert not (directory / "connections").exists()


def test_killed_driver_and_worker_leave_one_row_per_image(cluster_address, tmp_path):
    texts = ["a", "bad", "c", "d", "kill-driver", "f", "g", "kill-worker", "i", "j"]
    input_directory = save_files(tmp_path / "in", texts)
    output_directory = tmp_path / "out"
    fake_spec = FakeModelSpec(tmp_path)

    driver = subprocess.run([sys.executable, "-c", DRIVER_SCRIPT, cluster_address, tmp_path], timeout=300)
    assert driver.returncode == -signal.SIGKILL
    assert fake_spec.pop_captioned_texts() == texts[:5] and len(read_rows(output_directory)) == 3

    job = BatchInferenceJob([str(input_directory)], str(output_directory), "jsonl", 3)
    list(job.process_units(fake_spec, WorkerPool(1, 1, "cpu")))
    assert sorted(fake_spec.pop_captioned_texts()) == sorted([*texts[3:], "g", "kill-worker"])
    assert [(row["file"], row.get("caption", "bad")) for row in read_rows(output_directory)] == [
        (str(input_directory / f"{index:02}.jpg"), text) for index, text in enumerate(texts)
    ]
    assert job.format_summary() == "7 captioned, 2 done by an earlier run, 1 failed."
    assert len(list(output_directory.iterdir())) == 4 + 1  # The parts and the record file.


def test_command_output_matches_captioner(cluster_address, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "find_spec", lambda name: None)
    monkeypatch.chdir(tmp_path)
    for name in ("model", "in"):
        Path(name).mkdir()
    save_tiny_model(Path("model"))
    create_random_image(0).save("in/a.png")
    Path("in/half.png").write_bytes(Path("in/a.png").read_bytes()[:100])
    buffer = io.BytesIO()
    create_random_image(1).save(buffer, "png")
    Path("in/0.tar").write_bytes(create_tar({"b.png": buffer.getvalue(), "b.txt": b"A person wrote this."}))
    command = "bulk in --out out --model model --device cpu --precision fp32 --threads 1 --workers 1 -n 2"

    def run_command(flags):
        return CliRunner().invoke(main, f"{command} {flags}", catch_exceptions=False)

    result = run_command("--max-length 6")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "half.png: damaged image" in result.stderr and "2 captioned, 1 failed." in result.stderr
    rows = {Path(row["file"]).name: row for row in pq.read_table("out").to_pylist()}
    assert rows["half.png"]["caption"] is None and rows["b.png"]["shard"] == str(tmp_path / "in/0.tar")
    captioner = cutline.load("model", device="cpu", precision="fp32")
    for seed, name in enumerate(["a.png", "b.png"]):
        expected = captioner.caption(create_random_image(seed), max_length=6, n=2)
        assert (rows[name]["caption"], rows[name]["logprob"]) == (
            expected.text,
            pytest.approx(expected.logprob),
        )
        assert [row["caption"] for row in rows[name]["alternatives"]] == [expected.alternatives[0].text]

    result = run_command("--max-length 7")
    assert result.exit_code == 2 and "differs in its options." in result.stderr
    Path("model/config.json").write_text(Path("model/config.json").read_text() + "\n")
    assert "differs in its model." in run_command("--max-length 6").stderr


def test_local_cluster_is_loopback_only_without_dashboard(cluster_address):
    processes = psutil.Process().children(recursive=True)
    cluster_pids = {os.getpid(), *(process.pid for process in processes)}
    listening = [
        socket
        for socket in psutil.net_connections()
        if socket.pid in cluster_pids and socket.status == "LISTEN"
    ]
    assert len(listening) > 2
    assert all(
        ipaddress.ip_address(socket.laddr.ip.removeprefix("::ffff:")).is_loopback for socket in listening
    )
    [raylet] = [process for process in psutil.Process().children() if process.name() == "raylet"]
    assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    child_arguments = [argument for process in psutil.Process().children() for argument in process.cmdline()]
    assert not any(argument.endswith("dashboard.py") for argument in child_arguments)
