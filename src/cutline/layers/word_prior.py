"""A prior over words, from the text embeddings of a contrastive image-text encoder.

m_w is the text tower's embedding of word w, v the pooled image vector, and h the decoder's hidden state.
P is a learned projection from the embedding space to the hidden size, and P^T its transpose. g is a learned
linear function of h, whose scalar output weights the image term.

    input embedding of w  +=  P m_w                     similar words start with similar embeddings
    logit of w            +=  m_w . (P^T h + g(h) v)    a word that matches the image is more probable
"""

import torch
from torch import Tensor, nn

_IMAGE_EMBEDDING_NORM = 12  # Gives m_w . v a standard deviation near 1.


class WordPrior(nn.Module):
    def __init__(self, vocab_size: int, embedding_dim: int, hidden_size: int) -> None:
        super().__init__()
        self.word_embeddings = nn.Buffer(torch.zeros(vocab_size, embedding_dim))  # m
        self.projection = nn.Linear(embedding_dim, hidden_size, bias=False)  # P
        self.image_gate = nn.Linear(hidden_size, 1)  # g
        nn.init.normal_(self.projection.weight, std=0.03)
        nn.init.zeros_(self.image_gate.weight)
        nn.init.constant_(self.image_gate.bias, 0.3)

    def set_word_embeddings(self, word_embeddings: Tensor) -> None:
        """Fill the rows that are zero. A warm start keeps the rows that its initial model trained with."""
        is_initialized = self.word_embeddings.any(dim=1, keepdim=True)
        self.word_embeddings.copy_(
            self.word_embeddings.where(is_initialized, word_embeddings.to(self.word_embeddings))
        )

    def compute_word_similarities(self, centered_features: Tensor) -> Tensor:
        """Return m_w . v, (images, vocab_size)."""
        image_embeddings = _IMAGE_EMBEDDING_NORM * nn.functional.normalize(centered_features)
        return (image_embeddings @ self.word_embeddings.T).to(self.projection.weight.dtype)

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        """Return P m_w, the term to add to the input embeddings."""
        embeddings: Tensor = self.projection(self.word_embeddings[token_ids].to(self.projection.weight.dtype))
        return embeddings

    def compute_logits(self, hidden: Tensor, word_similarities: Tensor) -> Tensor:
        """Return the term (tokens, vocab_size) to add to the logits."""
        word_embeddings = self.word_embeddings.to(hidden.dtype)
        # `multi_dot` picks the cheaper order: with many tokens, it projects the vocabulary, not `hidden`.
        logits: Tensor = torch.linalg.multi_dot([hidden, self.projection.weight, word_embeddings.T])
        return logits.addcmul(self.image_gate(hidden), word_similarities)
