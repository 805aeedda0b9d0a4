"""An LSTM sentence encoder, for discriminators, critics and reward models."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cutline.layers.dropout import Dropout
from cutline.layers.lstm import LSTMCell, LSTMState
from cutline.layers.tfidf import pad_sequences

TokenSequences = Sequence[Sequence[int]]


class TokenEmbedding(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.3 * torch.randn(vocab_size, hidden_size))
        self.dropout = Dropout(0.2)

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        token_ids = token_ids.to(self.weight.device)
        embeddings: Tensor = self.dropout(nn.functional.embedding(token_ids, self.weight))
        return embeddings

    def forward(self, sentences: TokenSequences) -> tuple[Tensor, Tensor]:
        """Return the embeddings (batch, sequence, hidden), and a token mask that is False for padding."""
        embeddings = self.embed_tokens(pad_sequences(sentences))
        lengths = torch.tensor(list(map(len, sentences)))
        token_mask = torch.arange(embeddings.shape[1]) < lengths[:, None]
        return embeddings, token_mask.to(embeddings.device)


class LSTMSentenceEncoder(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.token_embedding = TokenEmbedding(vocab_size, hidden_size)
        self.lstm = LSTMCell(hidden_size, hidden_size)

    def encode_step(self, token_ids: Tensor, state: LSTMState) -> LSTMState:
        next_state: LSTMState = self.lstm([self.token_embedding.embed_tokens(token_ids)], state)
        return next_state

    def compute_hidden_states(self, sentences: TokenSequences) -> tuple[Tensor, Tensor]:
        """Return the hidden state after each token, (batch, sequence, hidden), and the token mask."""
        embeddings, token_mask = self.token_embedding(sentences)
        state = self.lstm.create_zero_state(len(embeddings))
        hidden_states = []
        for embedding in embeddings.unbind(1):
            state = self.lstm([embedding], state)
            hidden_states.append(state.h)
        return torch.stack(hidden_states, dim=1), token_mask

    def forward(self, sentences: TokenSequences) -> Tensor:
        """Return sentence embeddings (batch, hidden).

        They sum all hidden states, so that the first token gets as direct a gradient as the last.
        """
        hidden_states, token_mask = self.compute_hidden_states(sentences)
        pooled = (hidden_states * token_mask[..., None]).sum(dim=1)
        return nn.functional.layer_norm(pooled, hidden_states.shape[2:])
