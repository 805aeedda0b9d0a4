"""Pair unpaired images and texts by an image-text scorer. The resulting pairs are model-labelled."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from cutline.data.dataset import Example
from cutline.retrieval.embedding_store import EmbeddingStore

_IMAGE_BATCH_SIZE = 4096
_INVERSE_TEMPERATURE = 6.0  # For scores with a standard deviation of 1.
_SINKHORN_ITERATIONS = 20


def assign_pseudo_captions(
    examples: Sequence[Example],
    texts: Sequence[str],
    embedding_store: EmbeddingStore,
    captions_per_image: int,
    balance: float,
    neighbor_count: int = 1,
) -> list[Example]:
    """Return copies of `examples` with `captions_per_image` of their best-matching `texts` as captions.

    A text is repeated in proportion to its weight for the image. `balance` is passed to `run_sinkhorn`, and
    `neighbor_count` to `smooth_scores`.
    """
    if not examples:
        return []
    text_counts = Counter(texts)
    unique_texts = sorted(text_counts)
    text_marginals = torch.tensor([text_counts[text] / len(texts) for text in unique_texts])
    quantiles = (torch.arange(captions_per_image) + 0.5) / captions_per_image
    # Sorting by digest is a deterministic shuffle.
    order = sorted(range(len(examples)), key=lambda index: examples[index].digest)
    text_indices = []
    for chunk in torch.tensor(order).chunk(1 + len(order) // _IMAGE_BATCH_SIZE):
        scores = embedding_store.compute_score_matrix(
            [examples[index].digest for index in chunk], unique_texts
        )
        transport_plan = run_sinkhorn(smooth_scores(scores, neighbor_count), text_marginals, balance)
        top_weights, top_indices = transport_plan.topk(min(captions_per_image, len(unique_texts)))
        # Systematic sampling: evenly spaced quantiles of the distribution over each image's top texts.
        cumulative_weights = nn.functional.normalize(top_weights, p=1, eps=1e-30).cumsum(dim=1)
        ranks = torch.searchsorted(cumulative_weights, quantiles.repeat(len(chunk), 1))
        text_indices += top_indices.gather(1, ranks.clamp(max=top_indices.shape[1] - 1)).tolist()
    text_indices_by_example = dict(zip(order, text_indices, strict=True))
    return [
        replace(example, captions=[unique_texts[index] for index in text_indices_by_example[example_index]])
        for example_index, example in enumerate(examples)
    ]


def smooth_scores(scores: Tensor, neighbor_count: int) -> Tensor:
    """Replace each row of `scores` (images, texts) with the mean of its `neighbor_count` most similar rows.

    The neighbors include the row itself, and are at most 2% of the images.
    """
    neighbor_count = min(neighbor_count, len(scores) // 50)
    if neighbor_count < 2:
        return scores
    centered = scores - scores.mean(dim=0)
    centered = nn.functional.normalize(centered - centered.mean(dim=1, keepdim=True))
    neighbor_indices = (centered @ centered.T).topk(neighbor_count).indices
    return nn.functional.embedding_bag(neighbor_indices, scores)


def run_sinkhorn(scores: Tensor, text_marginals: Tensor, balance: float) -> Tensor:
    """Return assignment weights of shape (images, texts) by Sinkhorn scaling. Rows are not normalized.

    Without scaling, a few generic texts would rank first for every image. With `balance=1`, each text's
    total weight follows `text_marginals`. With `balance=0`, there is no scaling.
    """
    shifted_scores = scores - scores.amax(dim=1, keepdim=True)
    kernel = (_INVERSE_TEMPERATURE * shifted_scores / (scores.std().nan_to_num() + 1e-9)).exp()
    text_scales = torch.ones_like(text_marginals)
    for _ in range(_SINKHORN_ITERATIONS):
        image_scales = 1 / (kernel @ (text_scales * text_marginals))
        column_means = image_scales @ kernel / len(kernel)
        text_scales = (column_means + 1e-12) ** -balance
    return kernel * text_scales * text_marginals
