"""Buffers whose shapes depend on the training data, such as n-gram tables. They are saved as weights."""

import json
from typing import Any

import torch
from torch import Tensor, nn


class DynamicBufferModule(nn.Module):
    """A module whose `load_state_dict` first resizes each buffer to the shape of the stored tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_resize_buffers)  # type: ignore[no-untyped-call]


def _resize_buffers(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, buffer in module.named_buffers(recurse=False):
        setattr(module, name, buffer.new_empty(state_dict.get(prefix + name, buffer).shape))


class JsonBuffer(DynamicBufferModule):
    """Stores a JSON-serializable value as a uint8 buffer."""

    def __init__(self) -> None:
        super().__init__()
        self.json_bytes: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.uint8))

    def write_json(self, content: Any) -> None:
        encoded = torch.frombuffer(bytearray(json.dumps(content), "ascii"), dtype=torch.uint8)
        self.json_bytes = encoded.to(self.json_bytes.device)

    def read_json(self) -> Any:
        return json.loads(self.json_bytes.cpu().numpy().tobytes())
