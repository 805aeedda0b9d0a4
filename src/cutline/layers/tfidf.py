"""TF-IDF vectors of captions, over the `MAX_TFIDF_VOCAB_SIZE` most frequent tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cutline.text.vocabulary import EOS_TOKEN_ID

MAX_TFIDF_VOCAB_SIZE = 3000


def pad_sequences(captions: Sequence[Sequence[int]]) -> Tensor:
    """Return token ids (batch, sequence), right-padded with `EOS_TOKEN_ID`."""
    max_length = max(map(len, captions))
    padded = [[*caption, *[EOS_TOKEN_ID] * (max_length - len(caption))] for caption in captions]
    return torch.tensor(padded, dtype=torch.long)


def compute_idf(documents: Sequence[Sequence[int]]) -> Tensor:
    """Return the inverse document frequency of each token id, up to the highest id that is counted."""
    token_ids = [
        token_id for document in documents for token_id in set(document) if token_id < MAX_TFIDF_VOCAB_SIZE
    ]
    document_frequencies = torch.tensor([EOS_TOKEN_ID, *token_ids]).bincount()
    return ((1 + len(documents)) / document_frequencies.clamp(min=1)).log()


def compute_tfidf(token_ids: Tensor, term_weights: Tensor) -> Tensor:
    """Return unit vectors (batch, terms) of token counts times `term_weights`, for padded `token_ids`.

    EOS and the tokens that have no entry in `term_weights` are not counted.
    """
    token_ids = token_ids.to(term_weights.device, torch.long)
    token_ids = token_ids.where(token_ids < len(term_weights), EOS_TOKEN_ID)
    counts = term_weights.new_zeros(len(token_ids), len(term_weights))
    counts.scatter_add_(1, token_ids, (token_ids != EOS_TOKEN_ID).float())
    return nn.functional.normalize(counts * term_weights)
