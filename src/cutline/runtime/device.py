"""Select the device, the precision and the backend (PyTorch or OpenVINO) for this machine."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

import joblib
import torch

from cutline.errors import CutlineError

log = logging.getLogger(__name__)

_COMPUTE_LOCK = threading.RLock()
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    precision: str
    """One of int8, bf16, fp16 and fp32. With int8, the layers that are not quantized compute in `dtype`."""
    use_openvino: bool
    """Whether networks run in OpenVINO rather than in PyTorch."""
    stream_count: int = field(default=1, repr=False)
    """The number of OpenVINO streams: inference requests that run concurrently, each on its own cores."""

    def serialize(self) -> str:
        """Return the text that resume keys and cache keys hash. `stream_count` affects no result."""
        return (
            f"Hardware(device={self.device!r}, precision={self.precision!r}, compiled={self.use_openvino!r})"
        )

    @property
    def dtype(self) -> torch.dtype:
        if self.precision == "int8":
            return _DTYPES[_list_float_precisions(self.device)[0]]
        return _DTYPES[self.precision]

    def to_float_precision(self) -> "DeviceConfig":
        """Return this config with int8 replaced by the device's preferred floating-point precision."""
        if self.precision != "int8":
            return self
        return replace(self, precision=_list_float_precisions(self.device)[0])

    @property
    def image_batch_size(self) -> int:
        if self.device.type != "cpu":
            return 64
        # A larger batch is only 2% faster, and needs hundreds of megabytes more.
        return 8 if self.dtype == torch.float32 else 16

    @property
    def max_decoder_rows(self) -> int:
        """The maximum number of sequences in a decoder batch. Each has a KV cache of a few megabytes."""
        return 3 * self.image_batch_size

    @property
    def loader_thread_count(self) -> int:
        """The number of image decoding threads. Each may hold a full-size decoded image in memory."""
        cpus_per_thread = 8 if self.device.type == "cpu" else 1
        return max(1, min(16, joblib.cpu_count() // cpus_per_thread))

    @contextmanager
    def acquire_compute_lock(self) -> Iterator[None]:
        """Hold the process-wide lock that serializes model computation.

        With OpenVINO, PyTorch is limited to one thread meanwhile: its idle threads would busy-wait on the
        cores that OpenVINO uses.
        """
        with _COMPUTE_LOCK:
            previous_thread_count = torch.get_num_threads()
            torch.set_num_threads(1 if self.use_openvino else previous_thread_count)
            try:
                yield
            finally:
                torch.set_num_threads(previous_thread_count)


def check_precision_support(model_name: str, precision: str, encoder_device_config: DeviceConfig) -> None:
    """Raise if `precision` asks for int8, and the model's encoder runs in floating point."""
    if precision == "int8" and encoder_device_config.precision != "int8":
        raise CutlineError(f"`precision='int8'` is not supported by {model_name}: use auto or fp32")


def select_device_config(device: str = "auto", precision: str = "auto") -> DeviceConfig:
    """Resolve "auto" to the fastest supported choice. Raises if an explicit choice is unavailable."""
    torch_device = _select_device(device)
    _apply_thread_limit()
    use_openvino = torch_device.type == "cpu" and find_spec("openvino") is not None
    supported_precisions = _list_float_precisions(torch_device)
    if use_openvino and has_cpu_feature("avx2"):
        supported_precisions.insert(0, "int8")
    if precision == "auto":
        precision = supported_precisions[0]
    elif precision not in supported_precisions:
        raise CutlineError(
            f"`precision={precision!r}` is not available on this {torch_device.type}: "
            f"use {' or '.join(supported_precisions)}"
        )
    return DeviceConfig(torch_device, precision, use_openvino)


def get_thread_limit() -> int | None:
    """Return the maximum number of compute threads, or None if the process may use every CPU.

    `OMP_NUM_THREADS` takes precedence over the CPU affinity and the cgroup's CPU quota.
    """
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    usable_cpu_count: int = joblib.cpu_count()
    return usable_cpu_count if usable_cpu_count < (os.cpu_count() or 1) else None


def _apply_thread_limit() -> None:
    """PyTorch's default thread count ignores a container's CPU quota."""
    limit = get_thread_limit()
    if limit is not None and torch.get_num_threads() > limit:
        torch.set_num_threads(limit)


def _select_device(name: str) -> torch.device:
    available = ["cpu"]
    gpu_count = 0 if name == "cpu" else torch.cuda.device_count()
    if gpu_count and torch.cuda.is_available():
        available = ["cuda", *(f"cuda:{index}" for index in range(gpu_count)), "cpu"]
    if torch.backends.mps.is_available():
        available.append("mps")
    if name not in ("auto", *available):
        raise CutlineError(f"`device={name!r}` is not available here: use {' or '.join(available)}")
    if name != "auto":
        if message := _describe_missing_kernels(torch.device(name)):
            raise CutlineError(f"{message} Install a PyTorch build for this GPU, or use `device='cpu'`.")
        return torch.device(name)
    devices = map(torch.device, available)
    selected = next(device for device in devices if not _describe_missing_kernels(device))
    if message := _describe_missing_kernels(torch.device(available[0])):
        log.warning("%s Using device '%s'.", message, selected)
    return selected


def _describe_missing_kernels(device: torch.device) -> str | None:
    """Return a message if `device` is an NVIDIA GPU that the installed PyTorch cannot run code on."""
    if device.type != "cuda" or torch.version.hip:
        return None
    capability = torch.cuda.get_device_capability(device)
    architectures = torch.cuda.get_arch_list()
    if not architectures or any(_can_run(architecture, capability) for architecture in architectures):
        return None
    return (
        f"PyTorch {torch.__version__} has no kernels for device '{device}' (compute capability "
        f"{capability[0]}.{capability[1]}): it was built for {', '.join(architectures)}."
    )


def _can_run(architecture: str, capability: tuple[int, int]) -> bool:
    """Whether code for `architecture`, such as sm_80 or compute_90, runs on a GPU of this capability."""
    parsed = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)
    if parsed is None:  # An unknown target is no evidence that the GPU is unusable.
        return True
    code_type, major, minor, suffix = parsed.groups()
    target = (int(major), int(minor))
    if suffix == "a":  # Architecture-specific code.
        return capability == target
    if code_type == "compute" and not suffix:  # The driver compiles PTX for any later GPU.
        return capability >= target
    return capability >= target and capability[0] == target[0]


def _list_float_precisions(device: torch.device) -> list[str]:
    """Return the floating-point precisions that `device` supports natively, in order of preference."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
        return ["bf16", "fp16", "fp32"] if has_bf16 else ["fp16", "fp32"]
    if device.type == "cpu" and has_cpu_feature("avx512_bf16"):
        return ["bf16", "fp32"]
    return ["fp32"]


def has_cpu_feature(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))
