"""Losses for joint embeddings.

`scores` has shape (images, captions), and `image_indices` holds the index of each caption's image.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def compute_hinge_ranking_loss(scores: Tensor, image_indices: Sequence[int], margin: float) -> Tensor:
    """Return the bidirectional hinge loss: a positive pair must outscore every negative pair by `margin`."""
    positive_scores, image_rows, is_negative = _split_pair_scores(scores, image_indices)
    image_losses = (margin - positive_scores + scores).relu() * is_negative
    caption_losses = (margin - positive_scores[:, None] + image_rows).relu() * is_negative[image_indices]
    return (image_losses.sum() + caption_losses.sum()) / len(image_indices)


def compute_contrastive_loss(scores: Tensor, image_indices: Sequence[int]) -> Tensor:
    """Return the image-to-text InfoNCE loss, with the captions of the other images as negatives."""
    positive_scores, image_rows, is_negative = _split_pair_scores(scores, image_indices)
    negative_scores = image_rows.masked_fill(~is_negative[image_indices], -torch.inf)
    logits = torch.cat([positive_scores[:, None], negative_scores], dim=1)
    return -nn.functional.log_softmax(logits, dim=1)[:, 0].mean()


def _split_pair_scores(scores: Tensor, image_indices: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return three tensors.

    - The score of each caption with its image: (captions,).
    - The row of `scores` of each caption's image: (captions, captions).
    - The mask of negative pairs: (images, captions).
    """
    indices = torch.tensor(image_indices, device=scores.device)
    is_negative = torch.arange(len(scores), device=scores.device)[:, None] != indices
    return scores[indices].diagonal(), scores[indices], is_negative
