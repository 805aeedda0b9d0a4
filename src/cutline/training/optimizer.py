"""Mixed-precision optimization: the model computes in the device's dtype, with fp32 master weights."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from cutline.layers.output_head import OutputHead
from cutline.storage.checkpoint import TensorDict
from cutline.training.config import Recipe
from cutline.training.distributed import DistributedContext
from cutline.training.muon import Muon

_MAX_GRADIENT_NORM = 1.0


class MasterWeights:
    """Casts a module's parameters to `dtype`, and keeps fp32 copies: bf16 would round small updates away."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._module = module
        self.master_tensors: dict[Tensor, Tensor] = {
            parameter: parameter.data for parameter in module.parameters()
        }
        for parameter in self.master_tensors:
            parameter.data = parameter.data.to(dtype)

    def get_state_dict(self, submodule: nn.Module | None = None) -> TensorDict:
        """Return the master weights and the buffers, without copying them."""
        tensors = (self._module if submodule is None else submodule).state_dict(keep_vars=True)
        return {name: self.master_tensors.get(tensor, tensor) for name, tensor in tensors.items()}

    def clone_state_dict(self, submodule: nn.Module | None = None) -> TensorDict:
        return {name: tensor.clone() for name, tensor in self.get_state_dict(submodule).items()}

    def load_state_dict(self, state_dict: TensorDict, submodule: nn.Module | None = None) -> None:
        for name, tensor in self.get_state_dict(submodule).items():
            tensor.copy_(state_dict[name])
        self.copy_to_parameters(list(self.master_tensors))

    def copy_to_parameters(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            parameter.data.copy_(self.master_tensors[parameter])

    def restore_full_precision(self) -> None:
        """Make the fp32 master weights the module's parameters again."""
        for parameter, master in self.master_tensors.items():
            parameter.grad = master.grad = None
            parameter.data = master


def get_hidden_matrices(model: nn.Module) -> list[Tensor]:
    """Return the weight matrices that Muon suits: those of linear and GRU layers, except an `OutputHead`."""
    return [
        weight
        for module in model.modules()
        if isinstance(module, nn.Linear | nn.GRU | nn.GRUCell) and not isinstance(module, OutputHead)
        for weight in module.parameters()
        if weight.ndim == 2
    ]


class MuonAdamW:
    """Muon for `muon_matrices` and AdamW for the rest. Gradients are averaged over processes and clipped."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        muon_matrices: Iterable[Tensor],
        weights: MasterWeights,
        recipe: Recipe,
        distributed: DistributedContext,
    ) -> None:
        self._parameters = list(parameters)
        self._weights = weights
        self._distributed = distributed
        self._master_tensors = [weights.master_tensors[parameter] for parameter in parameters]
        # All gradients are views of one flat tensor, so that a step needs a single all-reduce.
        sizes = [tensor.numel() for tensor in self._master_tensors]
        self._flat_gradient = self._master_tensors[0].new_zeros(sum(sizes))
        self._gradient_views = torch.split(self._flat_gradient, sizes)

        uses_muon = set()
        if recipe.optimizer == "muon":
            uses_muon = {weights.master_tensors[matrix] for matrix in muon_matrices}
        muon_tensors = [tensor for tensor in self._master_tensors if tensor in uses_muon]
        adam_tensors = [tensor for tensor in self._master_tensors if tensor not in uses_muon]
        adam_groups = [
            {
                "params": [tensor for tensor in adam_tensors if tensor.ndim > 1],
                "weight_decay": recipe.weight_decay,
            },
            {"params": [tensor for tensor in adam_tensors if tensor.ndim < 2], "weight_decay": 0.0},
        ]
        self._optimizers: dict[str, torch.optim.Optimizer] = {
            "adam": torch.optim.AdamW(adam_groups, betas=(0.9, 0.98), fused=True),
            "muon": Muon(muon_tensors, recipe.weight_decay, parameters[0].dtype),
        }

    def backward_and_step(self, loss: Tensor, learning_rate: float) -> bool:
        """Backpropagate `loss` and update the weights.

        Returns False, and changes no weight, if the loss or its gradient is not finite in any process.
        """
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True, materialize_grads=True)
        for master, view, gradient in zip(self._master_tensors, self._gradient_views, gradients, strict=True):
            master.grad = view.view_as(master).copy_(gradient)
        # Adds 0 for a finite loss, and otherwise NaN, which the all-reduce propagates to every process.
        self._flat_gradient[0] += 0 * loss.detach()
        self._distributed.all_reduce_mean(self._flat_gradient)
        gradient_norm = float(self._flat_gradient.dot(self._flat_gradient).sqrt())
        if not math.isfinite(gradient_norm):
            return False
        if gradient_norm > _MAX_GRADIENT_NORM:
            self._flat_gradient.mul_(_MAX_GRADIENT_NORM / gradient_norm)
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
        self._weights.copy_to_parameters(self._parameters)
        return True

    def get_state_dict(self) -> TensorDict:
        """Return the optimizer state, with keys such as "adam.0.exp_avg" and "muon.0.momentum"."""
        return {
            f"{optimizer_name}.{parameter_index}.{state_name}": tensor
            for optimizer_name, optimizer in self._optimizers.items()
            for parameter_index, state in optimizer.state_dict()["state"].items()
            for state_name, tensor in state.items()
        }

    def load_state_dict(self, state_dict: TensorDict) -> None:
        states: dict[str, dict[int, TensorDict]] = {name: {} for name in self._optimizers}
        for key, tensor in state_dict.items():
            optimizer_name, parameter_index, state_name = key.split(".")
            states[optimizer_name].setdefault(int(parameter_index), {})[state_name] = tensor
        for optimizer_name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states[optimizer_name]})
