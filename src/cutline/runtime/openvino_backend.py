"""The OpenVINO backend: compile networks for this CPU once, cache them, and memory-map them."""

import logging
import mmap
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cutline.errors import CutlineError
from cutline.runtime.device import DeviceConfig, get_thread_limit
from cutline.runtime.openvino_import import openvino
from cutline.runtime.sessions import InferenceSession
from cutline.storage.fingerprint import compute_model_fingerprint
from cutline.storage.manifest import CacheMissError, compute_checksum, verify_files, write_manifest
from cutline.storage.model_directory import BUNDLED_ENCODER_DIRECTORY
from cutline.utils.filesystem import (
    compute_cache_key,
    get_cache_directory,
    get_writable_cache_directory,
    replace_atomically,
)

log = logging.getLogger(__name__)

_EXPORTER_MODULE = "cutline.runtime.export"
_NETWORKS_DIRECTORY = "networks"
_MAX_UNUSED_SECONDS = 30 * 24 * 3600

# The subpackages that any builder may call, and the files in them that can affect a compiled network.
_SHARED_SOURCE_PACKAGES = ("encoders", "runtime", "storage")
_SOURCE_FILE_PATTERNS = ("*.py", "*.json", "*.safetensors")


def get_cpu_settings(device_config: DeviceConfig) -> dict[str, str]:
    element_type = "bf16" if device_config.dtype == torch.bfloat16 else "f32"
    return {
        "INFERENCE_PRECISION_HINT": element_type,
        # By default, OpenVINO quantizes the KV cache and some activations to 8 bits.
        "KV_CACHE_PRECISION": element_type,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    }


class CompiledNetwork:
    """A `SessionFactory` for a .blob or .xml file. Each session is one OpenVINO inference request."""

    def __init__(self, core: openvino.Core, file: Path, device_config: DeviceConfig) -> None:
        self._mmap: mmap.mmap | None = None
        # Pinned threads could not migrate away from the cores that the image decoding threads are using.
        settings = get_cpu_settings(device_config) | {
            "NUM_STREAMS": str(device_config.stream_count),
            "ENABLE_CPU_PINNING": "NO",
        }
        if thread_limit := get_thread_limit():
            settings["INFERENCE_NUM_THREADS"] = str(thread_limit)
        if file.suffix == ".xml":
            self._model = core.compile_model(file, "CPU", settings)
            return
        with file.open("rb") as stream:  # The model reads from this mapping, which must outlive it.
            self._mmap = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
        blob = openvino.Tensor(np.frombuffer(self._mmap, np.uint8), shared_memory=True)
        self._model = core.import_model(blob, "CPU", settings)
        self._release_pages()

    def __call__(self) -> InferenceSession:
        return partial(self._run_inference, self._model.create_infer_request())

    def _run_inference(self, request: openvino.InferRequest, *inputs: Tensor) -> Tensor:
        output = request.infer([tensor.contiguous().numpy() for tensor in inputs])[0]
        self._release_pages()
        return torch.from_numpy(output)

    def _release_pages(self) -> None:
        """Drop the mapped pages, since OpenVINO uses repacked copies of the weights. Reads reload them."""
        if self._mmap and sys.platform != "win32":
            self._mmap.madvise(mmap.MADV_DONTNEED)


def load_compiled_networks(
    builder: str, model_directory: Path, device_config: DeviceConfig, names: Sequence[str]
) -> dict[str, CompiledNetwork]:
    """Load the networks in `names` from the cache, compiling the model if its entry is absent or corrupt."""
    key = _compute_entry_key(builder, model_directory, device_config)
    persistent_directory = get_cache_directory("compiled") / key
    with suppress(CacheMissError):  # A valid entry needs neither a lock nor write access.
        return _load_entry(persistent_directory, device_config, names)

    from filelock import FileLock

    entry_directory = get_writable_cache_directory("compiled") / key
    with FileLock(entry_directory.with_suffix(".lock")):
        try:
            # Another process may have compiled it meanwhile.
            return _load_entry(entry_directory, device_config, names)
        except CacheMissError as error:
            if (entry_directory / _NETWORKS_DIRECTORY).exists():
                log.warning("%s. Compiling the model again.", error)
            elif entry_directory == persistent_directory:
                log.info("Compiling the model for this CPU. This happens once.")
            else:
                log.warning(
                    "%s is not writable, so the model is compiled for this run only. "
                    "Set CUTLINE_CACHE to a writable directory to keep it.",
                    persistent_directory.parent,
                )
        _remove_stale_entries(entry_directory)
        _compile_entry(builder, model_directory, device_config, entry_directory)
        return _load_entry(entry_directory, device_config, names)


def list_source_files(builder: str) -> list[Path]:
    """Return the package's files that can affect the networks that `builder` defines.

    These are the files of the builder's own package, with its bundled weights, and of the shared packages.
    """
    package_directory = Path(__file__).parents[1]
    builder_module = builder.partition(":")[0]
    builder_directory = package_directory.parent.joinpath(*builder_module.split(".")).parent
    directories = {builder_directory, *(package_directory / name for name in _SHARED_SOURCE_PACKAGES)}
    files: set[Path] = set()
    for directory in directories:
        for pattern in _SOURCE_FILE_PATTERNS:
            files.update(directory.rglob(pattern))
    return sorted(files)


def _compute_entry_key(builder: str, model_directory: Path, device_config: DeviceConfig) -> str:
    """Hash everything that a compiled network depends on."""
    cpu_features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    return compute_cache_key(
        (
            compute_model_fingerprint(model_directory),
            # The base weights of an adapter that bundles them.
            compute_model_fingerprint(model_directory / BUNDLED_ENCODER_DIRECTORY),
            builder,
            [compute_checksum(file) for file in list_source_files(builder)],
            cpu_features,
            [openvino.__version__, torch.__version__, version("transformers")],
            device_config,
            get_cpu_settings(device_config),
        )
    )


def _load_entry(
    entry_directory: Path, device_config: DeviceConfig, names: Sequence[str]
) -> dict[str, CompiledNetwork]:
    core = openvino.Core()
    networks = {}
    for file in verify_files(entry_directory / _NETWORKS_DIRECTORY, names):
        if file.suffix in (".blob", ".xml"):  # OpenVINO finds the .bin file of an .xml file itself.
            try:
                networks[file.stem] = CompiledNetwork(core, file, device_config)
            except (FileNotFoundError, RuntimeError, ValueError) as error:
                reason = " ".join(str(error).split())
                raise CacheMissError(f"{file}: OpenVINO cannot load this file ({reason})") from error
    with suppress(OSError):  # The modification time records the last use, unless the cache is read-only.
        os.utime(entry_directory)
    return networks


def _remove_stale_entries(entry_directory: Path) -> None:
    """Remove `entry_directory`, with the partial output of a killed run, and all unused entries."""
    for path in entry_directory.parent.iterdir():
        with suppress(FileNotFoundError):  # Another process may be removing it too.
            if path == entry_directory or time.time() - path.stat().st_mtime > _MAX_UNUSED_SECONDS:
                shutil.rmtree(path, ignore_errors=True)


def _compile_entry(
    builder: str, model_directory: Path, device_config: DeviceConfig, entry_directory: Path
) -> None:
    entry_directory.mkdir(exist_ok=True)
    with replace_atomically(entry_directory / _NETWORKS_DIRECTORY) as output_directory:
        output_directory.mkdir()
        # A child process returns the exporter's memory, 1 to 2 GB, to the system when it exits.
        arguments = [builder, str(model_directory), device_config.precision, str(output_directory)]
        process = subprocess.run(
            [sys.executable, "-P", "-m", _EXPORTER_MODULE, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode:
            reason = process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
            raise CutlineError(f"{model_directory}: the model could not be compiled: {reason}")
        write_manifest(output_directory)
