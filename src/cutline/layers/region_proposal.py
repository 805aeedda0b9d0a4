"""DenseCap's localization layer (Johnson et al., 2016): a region proposal network and RoI pooling."""

from itertools import product

import torch
from torch import Tensor, nn

from cutline.encoders.boxes import apply_box_deltas, compute_iou

_ANCHOR_SIZES = (0.12, 0.25, 0.45, 0.75)
_ANCHOR_ASPECT_RATIOS = (0.5, 1.0, 2.0)
_ROI_SIZE = 4
_POSITIVE_IOU_THRESHOLD = 0.7
_NEGATIVE_IOU_THRESHOLD = 0.3


class LocalizationLayer(nn.Module):
    """Boxes are (left, top, right, bottom), normalized. Each head outputs a logit and 4 box deltas."""

    def __init__(self, feature_dim: int, hidden_size: int, grid_size: int) -> None:
        super().__init__()
        self.grid_size = grid_size
        channel_count = max(2, hidden_size // 2)
        self.projection = nn.Linear(feature_dim, channel_count)
        self.position_embedding = nn.Parameter(0.3 * torch.randn(grid_size * grid_size, channel_count))
        self.rpn_conv = nn.Linear(9 * channel_count, hidden_size)  # A 3x3 convolution.
        self.proposal_head = nn.Linear(hidden_size, 5 * len(_ANCHOR_SIZES) * len(_ANCHOR_ASPECT_RATIOS))
        self.roi_mlp = nn.Sequential(
            nn.Linear(channel_count * _ROI_SIZE**2, hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, hidden_size),
        )
        self.refinement_head = nn.Linear(hidden_size, 5)
        for head in (self.proposal_head, self.refinement_head):
            nn.init.zeros_(head.weight)
            nn.init.zeros_(head.bias)
        self.anchors = nn.Buffer(_create_anchors(grid_size), persistent=False)

    def compute_feature_maps(self, regions: Tensor) -> Tensor:
        """Return feature maps (images, channels, grid_size, grid_size)."""
        cells: Tensor = (self.projection(regions) + self.position_embedding).relu()
        return cells.mT.reshape(len(cells), -1, self.grid_size, self.grid_size)

    def propose_boxes(self, feature_maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the objectness logits (images, anchors) and the proposed boxes (images, anchors, 4)."""
        hidden = self.rpn_conv(nn.functional.unfold(feature_maps, 3, padding=1).mT).relu()
        proposals = self.proposal_head(hidden).float().view(len(feature_maps), -1, 5)
        return proposals[..., 0], apply_box_deltas(self.anchors, proposals[..., 1:] / 4)

    def encode_rois(self, feature_map: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the embeddings (boxes, hidden), logits (boxes,) and deltas (boxes, 4) for one image."""
        bin_centers = (torch.arange(_ROI_SIZE, device=boxes.device) + 0.5) / _ROI_SIZE
        points = torch.cartesian_prod(bin_centers, bin_centers).flip(1)
        grid = 2 * boxes[:, None, :2].lerp(boxes[:, None, 2:], points) - 1
        crops = nn.functional.grid_sample(feature_map[None].float(), grid[None], align_corners=False)[0]
        roi_embeddings = self.roi_mlp(crops.transpose(0, 1).flatten(1).to(feature_map.dtype))
        refinement = self.refinement_head(roi_embeddings.relu()).float()
        return roi_embeddings, refinement[:, 0], refinement[:, 1:] / 4


def match_proposals(
    boxes: Tensor, target_boxes: Tensor, max_positives: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the indices of sampled positive `boxes`, their targets, all negatives, and sampled negatives.

    A box is positive for a target if their IoU is above 0.7, or is the highest for that target. Any other box
    is negative if its IoU with every target is below 0.3.
    """
    iou = compute_iou(boxes, target_boxes)
    is_match = (iou > _POSITIVE_IOU_THRESHOLD) | (iou == iou.amax(dim=0))
    is_negative = (iou.amax(dim=1) < _NEGATIVE_IOU_THRESHOLD) & ~is_match.any(dim=1)
    matches = is_match.nonzero()  # Rows of (box index, target index).
    negative_indices = is_negative.nonzero()[:, 0]

    # Scale the random sort keys so that every target is equally likely, however many matches it has.
    match_counts = is_match.sum(dim=0)[matches[:, 1]]
    order = (torch.rand_like(matches[:, 1], dtype=torch.float32) * match_counts).argsort()
    positive_indices, target_indices = matches[order[: min(max_positives, 2 * len(target_boxes))]].T
    sampled_negative_indices = negative_indices[torch.randperm(len(negative_indices))[: 2 * max_positives]]
    return positive_indices, target_indices, negative_indices, sampled_negative_indices


def _create_anchors(grid_size: int) -> Tensor:
    """Return (anchors, 4): a box of each size and aspect ratio, centered on each grid cell."""
    anchors = []
    for row, column in product(range(grid_size), repeat=2):
        x = (column + 0.5) / grid_size
        y = (row + 0.5) / grid_size
        for size, aspect_ratio in product(_ANCHOR_SIZES, _ANCHOR_ASPECT_RATIOS):
            half_width = size * aspect_ratio**0.5 / 2
            half_height = size * aspect_ratio**-0.5 / 2
            anchors.append([x - half_width, y - half_height, x + half_width, y + half_height])
    return torch.tensor(anchors)
