"""Quantize a transformer's linear layers to int8, without calibration data.

The residual stream has a few outlier channels, which make naive quantization inaccurate. An orthogonal
rotation spreads them over all channels, and folds into the weights at no runtime cost (as in QuaRot,
Ashkboos et al., 2024). After a layer norm, every channel is then close to a standard normal for any image, so
the layers that follow a norm use one static activation range. The others use a dynamic range per token.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from cutline.runtime.device import has_cpu_feature

# The static range, in standard deviations. A wider range wastes quantization levels; a narrower one clips.
_ACTIVATION_RANGE = 4.2
_QKV_NAMES = ("q_proj", "k_proj", "v_proj")


def get_max_int8_weight() -> int:
    """Without VNNI, the sum of two products of a weight and an input (up to 255) must fit in 16 bits."""
    return 127 if has_cpu_feature("avx_vnni") or has_cpu_feature("avx512_vnni") else 64


class StaticInt8Linear(nn.Module):
    """A linear layer with a static input range. OpenVINO compiles this pattern to an int8 matmul."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.scale = nn.Buffer(weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-8) / get_max_int8_weight())
        self.weight = nn.Buffer((weight / self.scale).round().to(torch.int8))
        self.bias = nn.Buffer(torch.zeros(len(weight)) if bias is None else bias.clone())

    def forward(self, inputs: Tensor) -> Tensor:
        quantized = torch.fake_quantize_per_tensor_affine(inputs, _ACTIVATION_RANGE / 127, 0, -128, 127)
        return nn.functional.linear(quantized, self.weight.float() * self.scale, self.bias)


class DynamicInt8Linear(StaticInt8Linear):
    """A linear layer whose input range is computed per token.

    If the inputs have the lower bound `input_min`, they are shifted and quantized to uint8, which doubles the
    resolution. Channels with small weights may have large activations, so they are scaled down first (as in
    SmoothQuant, Xiao et al., 2023).
    """

    def __init__(self, linear: nn.Linear, input_min: float | None = None) -> None:
        smoothing_scale = linear.weight.norm(dim=0).clamp(min=1e-8).sqrt()
        super().__init__(linear.weight / smoothing_scale, linear.bias)
        self.smoothing_scale = nn.Buffer(smoothing_scale)
        self.input_min = input_min
        # The bias compensates for the shift by `input_min`.
        self.bias.add_((self.weight * self.scale) @ smoothing_scale * (input_min or 0))

    def forward(self, inputs: Tensor) -> Tensor:
        low, high = (-128, 127) if self.input_min is None else (0, 255)
        smoothed = (inputs - (self.input_min or 0)) * self.smoothing_scale
        token_scale = smoothed.abs().amax(dim=-1, keepdim=True) + 1e-6
        quantized = torch.fake_quantize_per_tensor_affine(
            smoothed * (1 / token_scale), 1 / high, 0, low, high
        )
        return nn.functional.linear(quantized, self.weight.float() * self.scale) * token_scale + self.bias


@torch.no_grad()
def quantize_vision_tower(tower: Any) -> None:
    """Quantize a SigLIP-style vision tower in place. Its output changes only by quantization error."""
    position_embedding = tower.embeddings.position_embedding
    rotation = _create_rotation(position_embedding.embedding_dim)
    position_embedding.weight.copy_(position_embedding.weight @ rotation)
    _rotate_output(tower.embeddings.patch_embedding, rotation)
    for layer_index, layer in enumerate(tower.encoder.layers):
        attention = layer.self_attn
        mlp = layer.mlp
        layer.layer_norm1 = _quantize_input_projections(layer.layer_norm1, attention, _QKV_NAMES, rotation)
        layer.layer_norm2 = _quantize_input_projections(layer.layer_norm2, mlp, ["fc1"], rotation)
        attention.out_proj = DynamicInt8Linear(_rotate_output(attention.out_proj, rotation))
        _rotate_output(mlp.fc2, rotation)
        # In the first layer, the residual stream is small compared with the quantization error of fc2.
        if layer_index > 0:
            activation_min = float(mlp.activation_fn(torch.linspace(-8, 0, 800)).min())
            mlp.fc2 = DynamicInt8Linear(mlp.fc2, activation_min)
    tower.post_layernorm = _append_inverse_rotation(tower.post_layernorm, rotation)


@torch.no_grad()
def quantize_language_model(llama: Any) -> nn.Module:
    """Quantize a Llama-style decoder in place. Returns the layer that must rotate its input embeddings."""
    rotation = _create_rotation(llama.config.hidden_size)
    for layer in llama.layers:
        attention = layer.self_attn
        mlp = layer.mlp
        layer.input_layernorm = _quantize_input_projections(
            layer.input_layernorm, attention, _QKV_NAMES, rotation
        )
        layer.post_attention_layernorm = _quantize_input_projections(
            layer.post_attention_layernorm, mlp, ["gate_proj", "up_proj"], rotation
        )
        attention.o_proj = DynamicInt8Linear(_rotate_output(attention.o_proj, rotation))
        mlp.down_proj = DynamicInt8Linear(_rotate_output(mlp.down_proj, rotation))
    llama.norm = _append_inverse_rotation(llama.norm, rotation)
    input_rotation: nn.Module = _rotate_output(_create_identity_layer(len(rotation)), rotation)
    return input_rotation


def _create_rotation(hidden_size: int) -> Tensor:
    """Return a random orthogonal matrix that fixes (1, ..., 1), and so preserves mean and variance."""
    generator = torch.Generator().manual_seed(0)
    matrices = torch.randn(2, hidden_size, hidden_size, dtype=torch.float64, generator=generator)
    matrices[:, :, 0] = 1
    first_basis, second_basis = torch.linalg.qr(matrices).Q  # Both have that axis as their first vector.
    rotation: Tensor = first_basis @ second_basis.T
    return rotation.float()


def _rotate_output(layer: Any, rotation: Tensor) -> Any:
    for tensor in layer.parameters():
        tensor.copy_(torch.einsum("o...,or->r...", tensor, rotation))
    return layer


def _quantize_input_projections(
    norm: Any, block: nn.Module, names: Sequence[str], rotation: Tensor
) -> nn.Module:
    """Quantize the layers `names` of `block`, which follow `norm`. Returns `norm` without its affine."""
    for name in names:
        linear = _fold_norm_and_rotation(norm, getattr(block, name), rotation)
        setattr(block, name, StaticInt8Linear(linear.weight, linear.bias))
    return _remove_norm_affine(norm)


def _append_inverse_rotation(norm: Any, rotation: Tensor) -> nn.Module:
    inverse_rotation = _fold_norm_and_rotation(norm, _create_identity_layer(len(rotation)), rotation)
    return nn.Sequential(_remove_norm_affine(norm), inverse_rotation)


def _fold_norm_and_rotation(norm: Any, linear: nn.Linear, rotation: Tensor) -> nn.Linear:
    """Fold the weight and bias of `norm`, and the inverse of `rotation`, into `linear` in place."""
    if isinstance(norm, nn.LayerNorm):
        linear.bias.add_(linear.weight @ norm.bias)
    linear.weight.copy_((linear.weight * norm.weight) @ rotation)
    return linear


def _remove_norm_affine(norm: Any) -> nn.Module:
    if isinstance(norm, nn.LayerNorm):
        return nn.LayerNorm(list(norm.normalized_shape), norm.eps, elementwise_affine=False)
    nn.init.ones_(norm.weight)
    return cast(nn.Module, norm)


def _create_identity_layer(hidden_size: int) -> nn.Linear:
    identity = nn.Linear(hidden_size, hidden_size)
    nn.init.eye_(identity.weight)
    nn.init.zeros_(identity.bias)
    return identity
