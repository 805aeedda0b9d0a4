"""Normalized canonical correlation analysis (CCA) between image and text vectors (Gong et al., 2014)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cutline.layers.dynamic_buffers import DynamicBufferModule

_CORRELATION_POWER = 4
# Relative to the mean variance of the channels. A lower value overfits a few thousand images.
_RIDGE_PENALTY = 0.5


class CCA(DynamicBufferModule):
    """Projects images and texts to unit vectors. Each component is scaled by its correlation ** 4."""

    def __init__(self, num_components: int) -> None:
        super().__init__()
        self.num_components = num_components
        self.mean: Tensor = nn.Buffer(torch.zeros(0))  # (image_dim + text_dim,)
        self.image_projection: Tensor = nn.Buffer(torch.zeros(0))  # (image_dim, num_components)
        self.text_projection: Tensor = nn.Buffer(torch.zeros(0))  # (text_dim, num_components)

    def fit(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fit to `batches` of paired image vectors (batch, image_dim) and text vectors (batch, text_dim)."""
        sample_count = 0
        vector_sum = self.mean.new_zeros(())
        gram_matrix = self.mean.new_zeros(())
        for image_vectors, text_vectors in batches:
            image_dim = image_vectors.shape[1]
            vectors = torch.cat([image_vectors, text_vectors], dim=1).float()
            sample_count += len(vectors)
            vector_sum = vector_sum + vectors.sum(dim=0)
            gram_matrix = gram_matrix + vectors.T @ vectors
        self.mean = vector_sum / sample_count
        covariance = gram_matrix / sample_count - self.mean.outer(self.mean)

        image_whitening = _compute_whitening_matrix(covariance[:image_dim, :image_dim])
        text_whitening = _compute_whitening_matrix(covariance[image_dim:, image_dim:])
        cross_covariance = image_whitening @ covariance[:image_dim, image_dim:] @ text_whitening.T
        u, correlations, vh = torch.linalg.svd(cross_covariance, full_matrices=False)
        scales = correlations**_CORRELATION_POWER
        padding = (0, self.num_components - len(correlations))  # Negative padding truncates.
        self.image_projection = nn.functional.pad(image_whitening.T @ u * scales, padding).contiguous()
        self.text_projection = nn.functional.pad(text_whitening.T @ vh.T * scales, padding).contiguous()

    def project_images(self, vectors: Tensor) -> Tensor:
        image_mean = self.mean[: len(self.image_projection)]
        return nn.functional.normalize((vectors - image_mean) @ self.image_projection)

    def project_texts(self, vectors: Tensor) -> Tensor:
        text_mean = self.mean[len(self.image_projection) :]
        return nn.functional.normalize((vectors - text_mean) @ self.text_projection)


def _compute_whitening_matrix(covariance: Tensor) -> Tensor:
    """Return the inverse Cholesky factor of the regularized `covariance`."""
    identity = torch.eye(len(covariance), device=covariance.device)
    ridge = _RIDGE_PENALTY * covariance.diagonal().mean() + 1e-6
    cholesky_factor = torch.linalg.cholesky(covariance + ridge * identity)
    inverse: Tensor = torch.linalg.solve_triangular(cholesky_factor, identity, upper=False)
    return inverse
