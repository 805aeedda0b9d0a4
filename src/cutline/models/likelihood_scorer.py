"""The likelihood of captions under a model, and an image-text scorer that uses it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutline.models.caption_model import AutoregressiveModel
from cutline.models.teacher_forcing import run_teacher_forcing
from cutline.retrieval.scorer import ImageTextScorer

_MAX_LOGIT_COUNT = 10_000_000


@torch.inference_mode()
def compute_caption_logprobs(
    model: AutoregressiveModel[Any],
    features: Tensor,
    caption_token_ids: Sequence[Sequence[int]],
    image_indices: Sequence[int],
) -> Tensor:
    """Return log p(caption | image) for each caption, with shape (caption_count,).

    `image_indices` gives each caption's row of `features`, and must be in ascending order.
    """
    caption_count = len(caption_token_ids)
    logits_per_caption = len(model.tokenizer) * sum(map(len, caption_token_ids)) // caption_count
    batch_size = max(1, min(model.max_decoder_rows, _MAX_LOGIT_COUNT // logits_per_caption))
    logprobs = []
    for start in range(0, caption_count, batch_size):
        rows = image_indices[start : start + batch_size]
        output = run_teacher_forcing(
            model,
            features[rows[0] : rows[-1] + 1],
            caption_token_ids[start : start + batch_size],
            [row - rows[0] for row in rows],
        )
        logprobs.append(output.sum_by_caption(output.compute_logprobs()))
    return torch.cat(logprobs)


class LikelihoodScorer(ImageTextScorer):
    """Scores by log p(caption | image), as Vinyals et al. (2015) do."""

    def __init__(self, model: AutoregressiveModel[Any]) -> None:
        self._model = model
        self.encoder = model.encoder

    def compute_score_matrix(self, features: Tensor, texts: Sequence[str]) -> Tensor:
        image_count = len(features)
        captions = [[*self._model.encode_caption(text), self._model.tokenizer.eos_token_id] for text in texts]
        image_indices = [index for index in range(image_count) for _ in texts]
        logprobs = compute_caption_logprobs(self._model, features, captions * image_count, image_indices)
        return logprobs.view(image_count, -1)

    def compute_text_prior(self, get_other_features: Callable[[], Tensor], texts: Sequence[str]) -> Tensor:
        """Return log mean p(text | image) over other images, for each of `texts`.

        Without this normalization, the shortest and most generic text would rank first for every image.
        """
        scores = self.compute_score_matrix(get_other_features(), texts)
        return scores.logsumexp(dim=0).cpu() - math.log(len(scores))
