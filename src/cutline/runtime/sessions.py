"""Run a model's networks, defined once as PyTorch modules, on the PyTorch or the OpenVINO backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import Tensor, nn

from cutline.runtime.device import DeviceConfig

InferenceSession = Callable[..., Tensor]
"""Runs a network on input tensors and returns its output. It keeps its KV cache between calls."""

SessionFactory = Callable[[], InferenceSession]
"""Creates a session with an empty KV cache."""


@dataclass(frozen=True)
class TensorSpec:
    """An input's shape, with -1 for each dynamic dimension, and its dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    def create_zeros(self, dynamic_size: int) -> Tensor:
        return torch.zeros([dynamic_size if size < 0 else size for size in self.shape], dtype=self.dtype)


@dataclass(frozen=True)
class ModuleSpec:
    """A module that maps `(*inputs, *kv_cache)` to `(output, *kv_cache)`.

    Each KV cache tensor is (batch, heads, sequence, head_dim), and starts with a sequence length of 0.
    If there is a KV cache, the last of `inputs` holds the beam indices: for each row of the batch, the row of
    the cache that it continues. In the first call they are 0, 1, 2 and so on.
    """

    module: nn.Module
    inputs: tuple[TensorSpec, ...]
    kv_cache: tuple[TensorSpec, ...] = ()
    quantize: Callable[[], None] = lambda: None
    """Quantizes `module` to int8 in place. The default leaves it in floating point."""


def load_session_factories(
    builder: str, directory: Path, device_config: DeviceConfig, *names: str
) -> Mapping[str, SessionFactory]:
    """Return a session factory for each module in `names`.

    `builder` is the "module:function" path of a function `(directory, dtype) -> dict[str, ModuleSpec]`.
    It is a string so that a compiled model can be loaded without importing transformers.
    """
    if device_config.use_openvino:
        from cutline.runtime.openvino_backend import load_compiled_networks

        return load_compiled_networks(builder, directory, device_config, names)
    return create_torch_sessions(resolve_name(builder)(directory, device_config.dtype), device_config, *names)


def create_torch_sessions(
    specs: Mapping[str, ModuleSpec], device_config: DeviceConfig, *names: str
) -> dict[str, SessionFactory]:
    for name in names:
        specs[name].module.to(device_config.device)
    return {name: partial(_TorchSession, specs[name], device_config) for name in names}


class _TorchSession:
    def __init__(self, spec: ModuleSpec, device_config: DeviceConfig) -> None:
        self._spec = spec
        self._device_config = device_config
        self._kv_cache: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> Tensor:
        kv_cache = self._kv_cache
        if not kv_cache:
            batch_size = len(inputs[-1])
            kv_cache = [spec.create_zeros(batch_size)[:, :, :0] for spec in self._spec.kv_cache]
        outputs: tuple[Tensor, ...] = self._spec.module(*map(self._to_device, (*inputs, *kv_cache)))
        self._kv_cache = list(outputs[1:])
        return outputs[0]

    def _to_device(self, tensor: Tensor) -> Tensor:
        dtype = self._device_config.dtype if tensor.is_floating_point() else None
        return tensor.to(self._device_config.device, dtype)
