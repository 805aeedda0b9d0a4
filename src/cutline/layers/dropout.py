"""Dropout that draws one random byte per element. `nn.Dropout` takes a sixth of a CPU training step."""

import torch
from torch import Tensor, nn


class Dropout(nn.Module):
    def __init__(self, probability: float) -> None:
        super().__init__()
        # An element is dropped if its random byte, 0 to 255, is below this.
        self._drop_threshold = min(255, round(256 * probability))

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self._drop_threshold):
            return x
        random_int64s = x.new_empty((x.numel() + 7) // 8, dtype=torch.int64).random_(-(2**63), None)
        random_bytes = random_int64s.view(torch.uint8)[: x.numel()].view(x.shape).to(x.dtype)
        return x * random_bytes.ge_(self._drop_threshold).mul_(256 / (256 - self._drop_threshold))
