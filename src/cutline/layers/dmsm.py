"""The deep multimodal similarity model (DMSM; Fang et al., 2015): a joint image-text embedding."""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain

import torch
from torch import Tensor, nn

from cutline.layers.dropout import Dropout
from cutline.text.vocabulary import split_tokens

_HASH_BUCKET_COUNT = 4096


class DMSM(nn.Module):
    """Embeds a word as the sum of its hashed character trigrams, so it handles out-of-vocabulary words."""

    def __init__(self, feature_dim: int, hidden_size: int) -> None:
        super().__init__()
        self.image_encoder = nn.Sequential(
            nn.Linear(feature_dim, hidden_size),
            nn.Tanh(),
            nn.Linear(hidden_size, hidden_size),
            nn.Tanh(),
            nn.Linear(hidden_size, hidden_size),
            nn.Tanh(),
        )
        self.trigram_embedding = nn.Parameter(0.2 * torch.randn(_HASH_BUCKET_COUNT, hidden_size))
        self.convolution = nn.Linear(3 * hidden_size, hidden_size)
        self.text_projection = nn.Sequential(Dropout(0.1), nn.Linear(hidden_size, hidden_size), nn.Tanh())

    def embed_images(self, pooled: Tensor) -> Tensor:
        """Return unit vectors (images, hidden)."""
        return nn.functional.normalize(self.image_encoder(pooled).float())

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return unit vectors (texts, hidden)."""
        # All sentences are concatenated. An empty word pads each side of a sentence, so that no convolution
        # window spans two sentences. Padding is pooled into an extra row, which is discarded.
        sentences = [[(), *(map(_hash_trigrams, split_tokens(text) or ["."])), ()] for text in texts]
        words = list(chain.from_iterable(sentences))
        padding_row = len(texts)
        device = self.trigram_embedding.device
        trigram_ids = torch.tensor(list(chain.from_iterable(words)), device=device)
        offsets = torch.tensor(list(accumulate(map(len, words[:-1]), initial=0)), device=device)
        word_rows = torch.tensor(
            [row if word else padding_row for row, sentence in enumerate(sentences) for word in sentence],
            device=device,
        )

        embeddings = nn.functional.embedding_bag(trigram_ids, self.trigram_embedding, offsets, mode="sum")
        activations = self.convolution(embeddings.unfold(0, 3, 1).flatten(1)).tanh()
        pooled = activations.new_full((len(texts) + 1, activations.shape[1]), -1)  # The minimum of tanh.
        pooled = pooled.scatter_reduce(0, word_rows[1:-1, None].expand_as(activations), activations, "amax")
        return nn.functional.normalize(self.text_projection(pooled[:padding_row]).float())


@lru_cache(maxsize=1 << 16)
def _hash_trigrams(word: str) -> tuple[int, ...]:
    padded_word = f"#{word.strip().lower()}#"
    trigrams = (padded_word[start : start + 3] for start in range(len(padded_word) - 2))
    return tuple(zlib.crc32(trigram.encode()) % _HASH_BUCKET_COUNT for trigram in trigrams)
