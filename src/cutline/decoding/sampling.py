"""Rank each row's next tokens: by log-probability, or with Gumbel noise for sampling."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from cutline.decoding.options import Options

# Ranks a token outside `top_k` or `top_p` below all tokens inside. It is finite, so that if the constraints
# reject all of those, the most probable remaining token is used.
_EXCLUDED_TOKEN_PENALTY = -1e4


class TokenCandidates:
    """Each row's next tokens with their log-probabilities, in descending order of ranking score."""

    def __init__(
        self, logprobs: Tensor, ranking_scores: Tensor, top_k: int, logit_biases: Tensor | None = None
    ) -> None:
        """Rank the first `top_k` tokens of all rows in one operation. A search seldom needs more.

        Args:
            logprobs: The model's log-probabilities (batch, vocab_size).
            ranking_scores: `logprobs`, or for sampling the result of `add_gumbel_noise`.
            top_k: The number of tokens to precompute. The rest of a row is sorted on demand.
            logit_biases: A logits processor's output (batch, vocab_size), to add to `ranking_scores`.
        """
        self._logit_biases = None
        if logit_biases is not None:
            ranking_scores = ranking_scores + logit_biases
            self._logit_biases = logit_biases.cpu().numpy()
        self._logprobs = logprobs
        self._ranking_scores = ranking_scores
        top_token_ids = ranking_scores.topk(min(top_k, ranking_scores.shape[1])).indices
        self._top_token_ids: list[list[int]] = top_token_ids.tolist()
        self._top_logprobs: list[list[float]] = logprobs.gather(1, top_token_ids).tolist()

    def iter_tokens(self, row: int) -> Iterator[tuple[int, float]]:
        """Yield `(token_id, logprob)` in ranking order. Tokens with a probability of 0 may be omitted."""
        top_token_ids = self._top_token_ids[row]
        yield from zip(top_token_ids, self._top_logprobs[row], strict=True)
        if self._top_logprobs[row][-1] > -math.inf:
            finite_token_ids = self._logprobs[row].isfinite().nonzero()[:, 0].tolist()
            for token_id, logprob in self.rank_tokens(row, finite_token_ids):
                if token_id not in top_token_ids:
                    yield token_id, logprob

    def get_logit_bias(self, row: int, token_id: int) -> float:
        return 0.0 if self._logit_biases is None else float(self._logit_biases[row, token_id])

    def rank_tokens(self, row: int, token_ids: Sequence[int]) -> Iterator[tuple[int, float]]:
        """Return `(token_id, logprob)` for each of `token_ids`, in ranking order."""
        if len(token_ids) == 1:
            return iter([(token_ids[0], self._logprobs[row, token_ids[0]].item())])
        indices = torch.tensor(token_ids, dtype=torch.long, device=self._logprobs.device)
        sorted_indices = indices[self._ranking_scores[row, indices].argsort(descending=True)]
        return zip(sorted_indices.tolist(), self._logprobs[row, sorted_indices].tolist(), strict=True)


def add_gumbel_noise(logprobs: Tensor, options: Options, generators: Sequence[np.random.Generator]) -> Tensor:
    """Return scores (batch, vocab_size) whose descending order is a sample without replacement.

    This is the Gumbel-max trick, with `temperature`, `top_k` and `top_p`, and one generator per row. The
    first token that the constraints allow is therefore an unbiased sample from the allowed tokens.
    """
    vocab_size = logprobs.shape[1]
    scores = (logprobs - logprobs.amax(-1, keepdim=True)) / (options.temperature or 1.0)
    threshold = torch.full_like(scores[:, :1], -torch.inf)
    if options.top_k and options.top_k < vocab_size:
        threshold = scores.topk(options.top_k).values[:, -1:]
    if options.top_p is not None and options.top_p < 1:
        sorted_scores = scores.masked_fill(scores < threshold, -torch.inf).sort(descending=True).values
        last_index = (sorted_scores.softmax(-1).cumsum(-1) < options.top_p).sum(-1, keepdim=True)
        threshold = threshold.maximum(sorted_scores.gather(1, last_index.clamp(max=vocab_size - 1)))
    exponential_noise = np.stack([rng.standard_exponential(vocab_size, np.float32) for rng in generators])
    gumbel_noise = -torch.from_numpy(exponential_noise).to(scores.device).clamp_(min=1e-20).log_()
    return scores + gumbel_noise.masked_fill(scores < threshold, _EXCLUDED_TOKEN_PENALTY)
