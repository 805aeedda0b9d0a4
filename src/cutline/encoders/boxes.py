"""Operations on boxes (..., 4): left, top, right and bottom, normalized to [0, 1] by the image size."""

import torch
from torch import Tensor


def compute_area(boxes: Tensor) -> Tensor:
    sizes = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)
    return sizes[..., 0] * sizes[..., 1]


def compute_intersection(first: Tensor, second: Tensor) -> Tensor:
    """Return the areas of the intersections of two broadcastable tensors of boxes."""
    top_left = first[..., :2].maximum(second[..., :2])
    bottom_right = first[..., 2:].minimum(second[..., 2:])
    return compute_area(torch.cat([top_left, bottom_right], -1))


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection over union of each pair of boxes, (len(first), len(second))."""
    intersection = compute_intersection(first[:, None], second)
    union = compute_area(first)[:, None] + compute_area(second) - intersection
    return intersection / union.clamp(min=1e-9)


def apply_nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_count: int) -> list[int]:
    """Non-maximum suppression. Returns the indices of at most `max_count` boxes, by descending score."""
    kept_indices: list[int] = []
    remaining = scores.argsort(descending=True)
    while len(remaining) and len(kept_indices) < max_count:
        kept_indices.append(int(remaining[0]))
        ious = compute_iou(boxes[remaining[:1]], boxes[remaining[1:]])[0]
        remaining = remaining[1:][ious <= iou_threshold]
    return kept_indices


def apply_box_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Return `boxes` moved by `deltas`: x = x_a + t_x w_a for the center, w = w_a exp(t_w) for the size."""
    center, size = _to_center_and_size(boxes)
    center = center + deltas[..., :2] * size
    size = size * deltas[..., 2:].clamp(-4, 4).exp()
    return torch.cat([center - size / 2, center + size / 2], dim=-1)


def encode_box_deltas(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return the deltas with which `apply_box_deltas` maps `boxes` to `targets`."""
    center, size = _to_center_and_size(boxes)
    target_center, target_size = _to_center_and_size(targets)
    return torch.cat([(target_center - center) / size, (target_size / size).log()], dim=-1)


def _to_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]).clamp(min=1e-3)
