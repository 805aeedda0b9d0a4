"""N-gram tables: a Kneser-Ney language model, and n-gram features for a maximum-entropy model.

A history is the last n - 1 tokens, oldest first, left-padded with `EOS_TOKEN_ID`. An n-gram's key is an
integer whose digits are its tokens, so the continuations of a history are contiguous in a sorted key table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cutline.layers.dynamic_buffers import DynamicBufferModule
from cutline.layers.state import BatchedState
from cutline.text.vocabulary import EOS_TOKEN_ID

MAX_NGRAM_ORDER = 4
# Four digits in this radix fit in 63 bits. A digit is token_id + 1, so keys of different orders are distinct.
_KEY_RADIX = 55_000


@dataclass(frozen=True)
class NGramContext(BatchedState):
    token_ids: Tensor
    """The history, (batch, n - 1)."""

    @classmethod
    def create_empty(cls, features: Tensor, order: int) -> "NGramContext":
        """Return the initial context, with the batch size and device of `features`."""
        return cls(torch.full((len(features), order - 1), EOS_TOKEN_ID, device=features.device))

    def append_tokens(self, token_ids: Tensor) -> tuple[Tensor, "NGramContext"]:
        """Return the history after each of `token_ids`, (batch, sequence, n - 1), and the final context."""
        sequence = torch.cat([self.token_ids, token_ids.clamp(min=0).to(self.token_ids.device)], dim=1)
        histories = sequence.unfold(1, self.token_ids.shape[1] + 1, 1)[..., 1:]
        return histories, NGramContext(histories[:, -1])


class NGramContinuations(NamedTuple):
    """Parallel vectors, with an entry for each row and each token that follows its history in the table."""

    row_indices: Tensor
    token_ids: Tensor
    ngram_indices: Tensor
    """Indices into `NGramTable.keys`."""


class NGramTable(DynamicBufferModule):
    def __init__(self) -> None:
        super().__init__()
        self.keys: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))  # Sorted.

    def find_continuations(self, history: Tensor, order: int) -> NGramContinuations:
        """Return the n-grams of length `order` that start with the last `order - 1` tokens of `history`."""
        min_keys = _encode_ngram_keys(history[:, history.shape[1] + 1 - order :]) * _KEY_RADIX
        starts, ends = torch.searchsorted(self.keys, torch.stack([min_keys, min_keys + _KEY_RADIX]))
        counts = ends - starts
        # Concatenate range(start, end) over the rows.
        row_indices = torch.repeat_interleave(counts)
        offsets = ends - counts.cumsum(0)
        ngram_indices = torch.arange(len(row_indices), device=row_indices.device) + offsets[row_indices]
        return NGramContinuations(row_indices, self.keys[ngram_indices] % _KEY_RADIX - 1, ngram_indices)


class KneserNey(NGramTable):
    """p(w | h) = max(N(h, w) - D, 0) / N(h)  +  backoff(h) p(w | h without its oldest token)

    D is the discount, and backoff(h) is the probability mass that the first term leaves unassigned.
    """

    def __init__(self) -> None:
        super().__init__()
        self.discounted_probabilities: Tensor = nn.Buffer(torch.zeros(0))

    def fit(self, captions: Sequence[Sequence[int]], order: int, discount: float) -> None:
        keys_by_order: list[Tensor] = []
        probabilities_by_order: list[Tensor] = []
        keys = _encode_ngram_keys(_extract_ngrams(captions, order))
        for length in range(order, 0, -1):
            # Below the highest order these are continuation counts: the number of distinct preceding tokens.
            keys, counts = (keys % _KEY_RADIX**length).unique(return_counts=True)
            _, history_indices = (keys // _KEY_RADIX).unique_consecutive(return_inverse=True)
            history_counts = history_indices.bincount(counts)[history_indices]
            keys_by_order.insert(0, keys)
            probabilities_by_order.insert(0, (counts - discount) / history_counts)
        self.keys = torch.cat(keys_by_order).to(self.keys)
        self.discounted_probabilities = torch.cat(probabilities_by_order).to(self.discounted_probabilities)

    def forward(self, history: Tensor, vocab_size: int) -> Tensor:
        """Return the next-token probabilities (batch, vocab_size)."""
        probabilities = self.discounted_probabilities.new_full((len(history), vocab_size), 1 / vocab_size)
        for order in range(1, history.shape[1] + 2):
            row_indices, token_ids, ngram_indices = self.find_continuations(history, order)
            discounted = torch.zeros_like(probabilities)
            discounted.index_put_((row_indices, token_ids), self.discounted_probabilities[ngram_indices])
            backoff_weights = (1 - discounted.sum(dim=1, keepdim=True)).clamp(min=0)
            probabilities = discounted + backoff_weights * probabilities
        return probabilities


class NGramFeatures(NGramTable):
    """Maximum-entropy features: each n-gram with n >= 2 adds a learned weight to its last token's logit."""

    def __init__(self, max_ngrams: int, weights_per_ngram: int = 1) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(max_ngrams, weights_per_ngram))

    def fit(self, captions: Sequence[Sequence[int]]) -> None:
        """Select the n-grams of `captions`, by the lowest count threshold that keeps at most `max_ngrams`."""
        ngrams = _extract_ngrams(captions, MAX_NGRAM_ORDER)
        keys_by_order = [_encode_ngram_keys(ngrams[:, -order:]) for order in range(2, MAX_NGRAM_ORDER + 1)]
        keys, counts = torch.unique(torch.cat(keys_by_order), return_counts=True)
        min_count = 1
        while (counts >= min_count).sum() > len(self.weights):
            min_count += 1
        self.keys = keys[counts >= min_count].to(self.keys)

    def forward(self, history: Tensor, logits: Tensor, weight_indices: Tensor | None = None) -> Tensor:
        """Return `logits` (batch, vocab_size) plus the weights of the n-grams that continue `history`.

        `weight_indices` (batch, vocab_size) selects one of the `weights_per_ngram` weights for each token.
        """
        continuations = [self.find_continuations(history, order) for order in range(2, MAX_NGRAM_ORDER + 1)]
        row_indices, token_ids, ngram_indices = map(torch.cat, zip(*continuations, strict=True))
        flat_weight_indices = ngram_indices * self.weights.shape[1]
        if weight_indices is not None:
            flat_weight_indices += weight_indices[row_indices, token_ids].long()
        weights = self.weights.float().flatten().index_select(0, flat_weight_indices)
        flat_logit_indices = row_indices * logits.shape[1] + token_ids
        return logits.float().flatten().index_add(0, flat_logit_indices, weights).view_as(logits)


def _extract_ngrams(captions: Sequence[Sequence[int]], order: int) -> Tensor:
    """Return (tokens, order): each token of `captions`, preceded by its history."""
    padding = [-1] * (order - 1)
    token_ids = torch.tensor(list(chain.from_iterable([*padding, *caption] for caption in captions)))
    windows = token_ids.unfold(0, order, 1)
    return windows[windows[:, -1] >= 0].clamp(min=EOS_TOKEN_ID)


def _encode_ngram_keys(token_ids: Tensor) -> Tensor:
    powers = _KEY_RADIX ** torch.arange(token_ids.shape[1], device=token_ids.device).flip(0)
    return ((token_ids + 1) * powers).sum(dim=1)
