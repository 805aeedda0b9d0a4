"""Muon (Jordan et al., 2024): SGD with momentum, whose update matrix is orthogonalized.

A few dominant directions of the image features account for most of Adam's update. Muon brings all singular
values close to 1, so the weak directions are learned too.
PyTorch has a Muon, but it always computes in bf16, which most CPUs must emulate, and on whole matrices.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.95
_BLOCK_ROW_COUNT = 256  # Orthogonalizing a whole LSTM matrix would cost as much as the rest of a step.
_ADAM_UPDATE_RMS = 0.2  # The usual root mean square of Adam's update, so that one learning rate serves both.


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__([{"params": list(matrices)}], {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = dtype

    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for matrix in group["params"]:
            state = self.state[matrix]
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
            nesterov_update = matrix.grad.lerp(state["momentum"], _MOMENTUM).to(self._dtype)
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            block_count = math.ceil(len(matrix) / _BLOCK_ROW_COUNT)
            for block, update in zip(
                matrix.chunk(block_count), nesterov_update.chunk(block_count), strict=True
            ):
                step_size = group["lr"] * _ADAM_UPDATE_RMS * max(block.shape) ** 0.5
                block.sub_(orthogonalize_matrix(update), alpha=step_size)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Approximate U V^T of the SVD of `matrix` by five Newton-Schulz steps, with the paper's coefficients."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    x: Tensor = matrix / (torch.linalg.norm(matrix) + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
