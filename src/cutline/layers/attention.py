"""Additive attention over an image's regions (Bahdanau et al., 2015)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from cutline.layers.state import RowGrouping


@dataclass(frozen=True)
class AttentionMemory:
    """Precomputed keys and values, stored once per image. `select_rows` does not copy them."""

    keys: Tensor
    """2 W_a a_k: (images, regions, attention_size). `_compute_additive_scores` explains the factor 2."""
    values: Tensor
    """a_k: (images, regions, region_dim)"""
    region_mask: Tensor
    """(images, regions): False for padding."""
    row_to_image: RowGrouping

    def select_rows(self, rows: Tensor) -> "AttentionMemory":
        return replace(self, row_to_image=self.row_to_image.select_rows(rows))

    def compute_context(self, weights: Tensor) -> Tensor:
        """Return sum_k alpha_k a_k, (batch, region_dim), for attention `weights` (batch, regions)."""
        weights_by_image = self.row_to_image.group_rows(weights.to(self.values.dtype))
        return self.row_to_image.ungroup_rows(weights_by_image @ self.values)


class AdditiveAttention(nn.Module):
    """alpha = softmax_k(w . tanh(W_a a_k + W_h h)), for regions a_k and a query h."""

    def __init__(self, region_dim: int, query_dim: int, attention_size: int) -> None:
        super().__init__()
        self.key_projection = nn.Linear(region_dim, attention_size)
        self.query_projection = nn.Linear(query_dim, attention_size, bias=False)
        self.score_vector = nn.Parameter(torch.randn(attention_size) / attention_size**0.5)

    def precompute_memory(self, regions: Tensor, region_mask: Tensor) -> AttentionMemory:
        doubled_keys = 2 * self.key_projection(regions)
        return AttentionMemory(doubled_keys, regions, region_mask, RowGrouping.create_identity(regions))

    def forward(self, query: Tensor, memory: AttentionMemory) -> Tensor:
        """Return the attention weights (batch, regions), in fp32."""
        return self.compute_scores(query, memory).softmax(-1)

    def compute_uncached_weights(self, regions: Tensor, region_mask: Tensor, query: Tensor) -> Tensor:
        """Return the attention weights for `regions` (batch, regions, region_dim) that change every step."""
        scores = self._compute_additive_scores(2 * self.key_projection(regions), query)
        return scores.where(region_mask, -torch.inf).softmax(-1)

    def compute_scores(self, query: Tensor, memory: AttentionMemory) -> Tensor:
        """Return the scores before the softmax, (batch, regions), with -inf for padding."""
        image_indices = memory.row_to_image.group_indices
        scores = self._compute_additive_scores(memory.keys.index_select(0, image_indices), query)
        return scores.where(memory.region_mask[image_indices], -torch.inf)

    def score_extra_key(self, key: Tensor, query: Tensor) -> Tensor:
        """Return the score (batch, 1) of an already projected `key`, on the scale of `compute_scores`."""
        return self._compute_additive_scores(2 * key[:, None], query)

    def _compute_additive_scores(self, doubled_keys: Tensor, query: Tensor) -> Tensor:
        # tanh(u) = 2 sigmoid(2 u) - 1. The sigmoid is three times as fast, and the softmax cancels the - 1.
        # This overwrites `doubled_keys`, because it is the largest tensor of a decoding step.
        activations = doubled_keys.add_(2 * self.query_projection(query)[:, None]).sigmoid_()
        return nn.functional.linear(activations, 2 * self.score_vector[None])[..., 0].float()
