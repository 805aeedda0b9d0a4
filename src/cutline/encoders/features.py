"""The packed features that the encoders of `backbones.py` return, and `ImageFeatures`, their unpacked form.

`ImageEncoder.encode` returns a tensor, which a model unpacks with `ImageFeatures.from_packed`. SmolVLM's
encoder is the exception: its tensor is (batch, patches, hidden), and is not packed.

Packed features are (batch, 1 + regions, feature_dim + 4). Each row is a feature vector followed by its
normalized box: left, top, right and bottom. The first row describes the whole image. A row whose box is all
zeros is padding.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

BOX_DIM = 4


class Detection(NamedTuple):
    label: str
    probability: float
    box: tuple[float, ...] | None = None


@dataclass(frozen=True)
class ImageFeatures:
    pooled: Tensor
    """(batch, feature_dim)"""
    regions: Tensor
    """(batch, regions, feature_dim): the cells of a grid, or detected objects."""
    boxes: Tensor
    """(batch, regions, 4)"""

    @classmethod
    def from_packed(cls, packed_features: Tensor) -> "ImageFeatures":
        return cls(
            packed_features[:, 0, :-BOX_DIM],
            packed_features[:, 1:, :-BOX_DIM],
            packed_features[:, 1:, -BOX_DIM:],
        )

    @property
    def region_mask(self) -> Tensor:
        """(batch, regions): False for padding."""
        return self.boxes.any(dim=-1)

    def average_regions(self, regions: Tensor) -> Tensor:
        """Return the mean (batch, dim) of `regions` (batch, regions, dim), excluding padding."""
        weights = self.region_mask / self.region_mask.sum(dim=1, keepdim=True)
        return (weights[:, None].to(regions.dtype) @ regions)[:, 0]


def sample_regions(packed_features: Tensor, keep_fraction: float) -> Tensor:
    """Return `packed_features` with a random `keep_fraction` of the regions. Padding is dropped first."""
    region_mask = ImageFeatures.from_packed(packed_features).region_mask
    priorities = torch.rand_like(region_mask, dtype=torch.float32) + region_mask
    keep_count = max(1, round(keep_fraction * priorities.shape[1]))
    region_rows = 1 + priorities.topk(keep_count).indices
    rows = torch.nn.functional.pad(region_rows, (1, 0))  # Row 0, the pooled vector, is always kept.
    image_indices = torch.arange(len(packed_features), device=packed_features.device)
    return packed_features[image_indices[:, None], rows]
