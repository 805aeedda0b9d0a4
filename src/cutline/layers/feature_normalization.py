"""Standardize image features, so that one learning rate works with every encoder."""

import torch
from torch import nn

from cutline.encoders.features import ImageFeatures


class FeatureStandardizer(nn.Module):
    """Gives each channel a mean of 0 and a variance near 1 over the training images."""

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        # Row 0 is for the pooled vector, and row 1 for the regions.
        self.mean = nn.Buffer(torch.zeros(2, feature_dim))
        self.scale = nn.Buffer(torch.ones(2, feature_dim))

    def fit(self, features: ImageFeatures) -> None:
        pooled = features.pooled.float()
        regions = features.regions[features.region_mask].float()
        for row, vectors in enumerate([pooled, regions]):
            variance, mean = torch.var_mean(vectors, dim=0, correction=0)
            # Bound the scale: a channel that is nearly constant in this sample may vary in other images.
            smoothed_variance = variance + 0.1 * variance.mean() + 1e-4 * vectors.square().mean() + 1e-12
            self.mean[row] = mean
            self.scale[row] = smoothed_variance.rsqrt()

    def forward(self, features: ImageFeatures, dtype: torch.dtype) -> ImageFeatures:
        pooled = (features.pooled - self.mean[0]).mul_(self.scale[0]).to(dtype)
        regions = (features.regions - self.mean[1]).mul_(self.scale[1]).to(dtype)
        return ImageFeatures(pooled, regions, features.boxes)
