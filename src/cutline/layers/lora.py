"""Low-rank adaptation of a frozen linear layer (LoRA; Hu et al., 2022)."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class LoRALayer(nn.Module):
    """Changes the output of `linear` from W x to W x + B A x, with a forward hook. B is initialized to 0."""

    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.lora_A = nn.Parameter(torch.randn(rank, linear.in_features) / linear.in_features**0.5)
        self.lora_B = nn.Parameter(torch.zeros(linear.out_features, rank))
        self.enabled = True
        linear.register_forward_hook(self._add_lora_output)

    def _add_lora_output(self, linear: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not self.enabled:
            return output
        return output + inputs[0] @ self.lora_A.T @ self.lora_B.T


@contextmanager
def disable_adapters(model: nn.Module) -> Iterator[None]:
    """Run `model` without its LoRA layers inside the context."""
    lora_layers = [module for module in model.modules() if isinstance(module, LoRALayer)]
    for layer in lora_layers:
        layer.enabled = False
    try:
        yield
    finally:
        for layer in lora_layers:
            layer.enabled = True
