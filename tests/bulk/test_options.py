"""Each option of the command is passed to the component that applies it, or is rejected."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from bulk.fake_model import SerialPool, create_tar, save_files
from click.testing import CliRunner

from cutline.apps.batch_inference import cluster, model_spec
from cutline.cli import main


@pytest.fixture
def mocks(fake_spec, monkeypatch):
    mocks = SimpleNamespace(
        connect_to_cluster=Mock(return_value=nullcontext()),
        from_cluster_resources=Mock(return_value=SerialPool(1, 1, "cpu")),
        model_spec_class=Mock(return_value=fake_spec),
    )
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(cluster, "connect_to_cluster", mocks.connect_to_cluster)
    monkeypatch.setattr(cluster.WorkerPool, "from_cluster_resources", mocks.from_cluster_resources)
    monkeypatch.setattr(model_spec, "ModelSpec", mocks.model_spec_class)
    return mocks


def test_options_are_forwarded(mocks):
    save_files(Path("in"), "abc")
    command = (
        "bulk in --out out --format JSONL --part-size 2 --address auto --workers 3 --threads 4 --device cpu "
        "--model a --model b --rerank c --precision fp32 --batch-size 5 --beam 6 --ban dog"
    )
    assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code == 0
    assert len(list(Path("out").glob("part-*.jsonl"))) == 2
    mocks.connect_to_cluster.assert_called_once_with("auto")
    mocks.from_cluster_resources.assert_called_once_with("cpu", 4, 3, can_autoscale=True)
    *model_arguments, generation_options = mocks.model_spec_class.call_args.args
    assert model_arguments == [("a", "b"), "c", "fp32", 5]
    assert {name: value for name, value in generation_options.items() if value} == {
        "beam": 6,
        "ban": ("dog",),
    }


def test_part_size_is_refused_if_all_inputs_are_shards(mocks):
    Path("0.tar").write_bytes(create_tar({"0.jpg": b"a"}))
    result = CliRunner().invoke(main, "bulk 0.tar --out out --part-size 1000")
    assert result.exit_code == 2 and "--part-size applies to image files" in result.stderr
    assert CliRunner().invoke(main, "bulk 0.tar --out out").exit_code == 0


def test_address_local_starts_the_restricted_cluster(mocks):
    save_files(Path("in"), "a")
    assert CliRunner().invoke(main, "bulk in --out out --address local").exit_code == 0
    mocks.connect_to_cluster.assert_called_once_with(None)
