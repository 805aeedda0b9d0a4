"""Image-text similarity as the cosine between a caption's TF-IDF vector and one predicted from the image.

    similarity(I, y) = cos(U v + b, tf-idf(y))

U and b are a ridge regression from the image vector v to the mean TF-IDF vector of the image's captions.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cutline.layers.sentence_encoder import TokenSequences
from cutline.layers.tfidf import MAX_TFIDF_VOCAB_SIZE, compute_idf, compute_tfidf, pad_sequences
from cutline.text.vocabulary import EOS_TOKEN_ID


class TfidfRegressor(nn.Module):
    def __init__(self, feature_dim: int, vocab_size: int) -> None:
        super().__init__()
        self.idf = nn.Buffer(torch.zeros(min(vocab_size, MAX_TFIDF_VOCAB_SIZE)))
        self.coefficients = nn.Buffer(torch.zeros(feature_dim + 1, len(self.idf)))  # The last row is b.

    def fit(
        self, captions: TokenSequences, batches: Iterable[tuple[Tensor, TokenSequences]], image_count: int
    ) -> None:
        """Fit the IDF to `captions`, and the regression to `batches`.

        Each batch is image vectors (batch, feature_dim), and one caption for each of those rows.
        """
        idf = compute_idf(captions)
        self.idf.zero_()
        self.idf[: len(idf)] = idf
        input_size = len(self.coefficients)
        gram_matrix = self.idf.new_zeros(input_size, input_size)
        cross_products = torch.zeros_like(self.coefficients)
        for image_vectors, batch_captions in batches:
            inputs = _append_bias_column(image_vectors)
            gram_matrix += inputs.T @ inputs
            cross_products += inputs.T @ self.encode_captions(batch_captions)
        # The ridge penalty scales with the captions per image, because they are not independent samples.
        gram_matrix.diagonal()[:-1] += input_size * len(captions) / image_count
        self.coefficients.copy_(torch.linalg.solve(gram_matrix.cpu(), cross_products.cpu()))

    def predict_tfidf(self, pooled_features: Tensor) -> Tensor:
        return nn.functional.normalize(_append_bias_column(pooled_features) @ self.coefficients)

    def encode_captions(self, captions: TokenSequences) -> Tensor:
        return compute_tfidf(pad_sequences(captions), self.idf)

    def score_prefixes(self, predicted_tfidf: Tensor, token_ids: Tensor) -> Tensor:
        """Return (batch, sequence, 2): the similarity of each prefix, and the norm of its TF-IDF / 10."""
        token_ids = token_ids.to(predicted_tfidf.device)
        token_ids = token_ids.where(token_ids < len(self.idf), EOS_TOKEN_ID)
        weights = self.idf[token_ids] * (token_ids != EOS_TOKEN_ID)
        # Raising a token's count from n to n + 1 adds (2 n + 1) weight ** 2 to the squared norm.
        previous_counts = (token_ids[:, :, None] == token_ids[:, None]).tril(-1).sum(dim=2)
        norms = (weights.square() * (2 * previous_counts + 1)).cumsum(dim=1).sqrt()
        dot_products = (weights * predicted_tfidf.gather(1, token_ids)).cumsum(dim=1)
        return torch.stack([dot_products / norms.clamp(min=1e-6), norms / 10], dim=2)


def _append_bias_column(vectors: Tensor) -> Tensor:
    return nn.functional.pad(vectors.float(), (0, 1), value=1.0)
