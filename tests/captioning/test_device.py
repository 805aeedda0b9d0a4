"""Device selection with mock GPUs, and thread counts under CPU limits."""

import os

import joblib
import pytest
import torch

from cutline import CutlineError
from cutline.runtime.device import get_thread_limit, select_device_config


@pytest.fixture
def mock_gpus(monkeypatch):
    def install_gpus(capabilities, architectures):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
        monkeypatch.setattr(
            torch.cuda, "get_device_capability", lambda device: capabilities[device.index or 0]
        )

    return install_gpus


@pytest.fixture
def large_host(monkeypatch):
    """A host with 64 CPUs, all of which PyTorch uses by default. Returns PyTorch's mock state."""
    state = {"thread_count": 64}
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: state["thread_count"])
    monkeypatch.setattr(torch, "set_num_threads", lambda count: state.update(thread_count=count))
    return state


@pytest.mark.parametrize(
    ("capability", "architectures", "expected_device"),
    [
        ((6, 1), "sm_75 sm_80 sm_120 compute_120", "cpu"),
        ((8, 6), "sm_80", "cuda"),
        ((8, 0), "sm_86", "cpu"),
        ((12, 0), "sm_80 sm_90", "cpu"),
        ((12, 0), "sm_90 compute_90", "cuda"),
        ((12, 0), "sm_90a compute_90a", "cpu"),
        ((10, 3), "sm_100f", "cuda"),
        ((9, 4), "gfx942", "cuda"),
    ],
)
def test_auto_device_requires_kernels(mock_gpus, caplog, capability, architectures, expected_device):
    mock_gpus([capability], architectures)
    assert str(select_device_config().device) == expected_device
    assert ("has no kernels" in caplog.text) == (expected_device == "cpu")


def test_unsupported_gpu_is_skipped_or_refused(mock_gpus):
    mock_gpus([(6, 1), (8, 6)], "sm_80")
    assert str(select_device_config().device) == "cuda:1"
    with pytest.raises(CutlineError, match=r"no kernels for device 'cuda:0' \(compute capability 6\.1\)"):
        select_device_config("cuda:0")


@pytest.mark.parametrize("limit", ["quota", "affinity"])
def test_cpu_limit_sets_thread_counts(large_host, monkeypatch, limit):
    if limit == "quota":
        monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    else:
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(2))
    assert select_device_config("cpu").loader_thread_count == 1
    assert large_host["thread_count"] == 2


def test_thread_limit_is_absent_on_unrestricted_host(large_host, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    assert select_device_config("cpu").loader_thread_count == 8
    assert (get_thread_limit(), large_host["thread_count"]) == (None, 64)


def test_omp_num_threads_overrides_quota(large_host, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert get_thread_limit() == 4
