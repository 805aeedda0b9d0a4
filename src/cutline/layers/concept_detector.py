"""A multi-label classifier that detects words in images. It is trained on captions, without boxes."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from cutline.encoders.features import ImageFeatures
from cutline.layers.dropout import Dropout
from cutline.layers.output_head import OutputHead
from cutline.text.vocabulary import EOS_TOKEN_ID

Pooling = Literal["whole", "max", "noisy-or"]
"""How a concept's probability P in an image is computed.

whole: from the pooled image vector.
max: the maximum over the pooled vector and the regions.
noisy-or: P = 1 - prod_k (1 - p_k), where p_k is the probability in region k.
"""


class ConceptDetector(nn.Module):
    """A concept is a list of token ids: one word, or several inflections of a word."""

    def __init__(
        self, feature_dim: int, hidden_size: int, concept_count: int, vocab_size: int, pooling: Pooling
    ) -> None:
        super().__init__()
        self.pooling = pooling
        self.global_projection = nn.Linear(feature_dim, hidden_size) if pooling != "noisy-or" else None
        self.region_projection = nn.Linear(feature_dim, hidden_size) if pooling != "whole" else None
        self.dropout = Dropout(0.3)
        self.classifier = OutputHead(hidden_size, concept_count)
        self.concept_token_ids = nn.Buffer(torch.full((concept_count,), EOS_TOKEN_ID))
        """The first token of each concept. `EOS_TOKEN_ID` marks a slot unused by a small vocabulary."""
        self.token_to_concept = nn.Buffer(torch.zeros(vocab_size, dtype=torch.long))
        """For each token, 1 + the index of its concept, or 0 if it has none."""

    def assign_concepts(self, concepts: Sequence[Sequence[int]]) -> None:
        """Assign a classifier slot to each of the first `concept_count` `concepts`, most frequent first.

        A concept that has a slot keeps it. A new concept takes an unused slot, or else that of the least
        frequent concept that is no longer requested.
        """
        requested_concepts = concepts[: len(self.concept_token_ids)]
        requested_ids = {token_ids[0] for token_ids in requested_concepts}
        current_ids = self.concept_token_ids.tolist()
        unused_slots = [slot for slot, token_id in enumerate(current_ids) if token_id == EOS_TOKEN_ID]
        obsolete_slots = [
            slot
            for slot, token_id in enumerate(current_ids)
            if token_id != EOS_TOKEN_ID and token_id not in requested_ids
        ]
        free_slots = unused_slots + obsolete_slots[::-1]
        for token_ids in requested_concepts:
            slot = current_ids.index(token_ids[0]) if token_ids[0] in current_ids else free_slots.pop(0)
            self.token_to_concept[self.token_to_concept == slot + 1] = 0
            self.concept_token_ids[slot] = token_ids[0]
            self.token_to_concept[list(token_ids)] = slot + 1

    def initialize_bias(self, labels: Tensor, region_count: int) -> None:
        """Set the classifier's bias from each concept's frequency in `labels` (images, concepts)."""
        priors = (labels.sum(dim=0) + 0.5) / (len(labels) + 1)
        if self.pooling == "noisy-or":
            priors = priors / region_count
        self.classifier.bias.copy_(priors.logit())

    @property
    def concept_mask(self) -> Tensor:
        """(concepts,): False for unused slots."""
        return self.concept_token_ids != EOS_TOKEN_ID

    def build_labels(self, captions: Sequence[Sequence[int]], image_indices: Sequence[int]) -> Tensor:
        """Return labels (images, concepts): 1 where any caption of the image contains the concept."""
        rows = [index for index, caption in zip(image_indices, captions, strict=True) for _ in caption]
        columns = self.token_to_concept[[token_id for caption in captions for token_id in caption]]
        labels = torch.zeros(
            max(image_indices) + 1, 1 + len(self.concept_token_ids), device=self.concept_token_ids.device
        )
        labels[rows, columns] = 1
        return labels[:, 1:]  # Column 0 collects the tokens that have no concept.

    def forward(self, image_features: ImageFeatures) -> Tensor:
        """Return the logits of P, (images, concepts)."""
        if self.global_projection is None:
            return compute_noisy_or(self.compute_region_logits(image_features))
        global_logits = self._classify_hidden(self.global_projection(image_features.pooled))
        if self.region_projection is None:
            return global_logits
        return global_logits.maximum(self.compute_region_logits(image_features).amax(dim=1))

    def compute_region_logits(self, image_features: ImageFeatures) -> Tensor:
        """Return the logits of p_k, (images, regions, concepts), with -1e4 for padding."""
        assert self.region_projection
        logits = self._classify_hidden(self.region_projection(image_features.regions))
        return logits.masked_fill(~image_features.region_mask[..., None], -1e4)

    def _classify_hidden(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.dropout(hidden.relu()))
        return logits.float()


def compute_noisy_or(logits: Tensor) -> Tensor:
    """Return the logits (..., concepts) of P = 1 - prod_k (1 - p_k), from those of p_k.

    `logits` is (..., regions, concepts).
    """
    absence_nll = nn.functional.softplus(logits).sum(dim=-2) + 1e-12  # -log(1 - P)
    return absence_nll + (-(-absence_nll).expm1()).log()
