"""Sentence classifiers for adversarial training. Class 0 is the class that the generator is rewarded for."""

import torch
from torch import Tensor, nn

from cutline.layers.dropout import Dropout
from cutline.layers.output_head import OutputHead
from cutline.layers.sentence_encoder import LSTMSentenceEncoder, TokenEmbedding, TokenSequences

_KERNEL_SIZES = (1, 2, 3, 4)


class CNNDiscriminator(nn.Module):
    """softmax(W highway(max over positions of a text CNN))"""

    def __init__(self, vocab_size: int, hidden_size: int, class_count: int) -> None:
        super().__init__()
        pooled_size = len(_KERNEL_SIZES) * hidden_size
        self.token_embedding = TokenEmbedding(vocab_size, hidden_size)
        self.filters = nn.ModuleList(nn.Linear(size * hidden_size, hidden_size) for size in _KERNEL_SIZES)
        self.highway = nn.Linear(pooled_size, 2 * pooled_size)
        self.classifier = OutputHead(pooled_size, class_count)

    def forward(self, sentences: TokenSequences) -> Tensor:
        """Return the logits (sentences, classes)."""
        embeddings, token_mask = self.token_embedding(sentences)
        pooled_outputs = []
        for size, convolution in zip(_KERNEL_SIZES, self.filters, strict=True):
            windows = nn.functional.pad(embeddings, (0, 0, size - 1, 0)).unfold(1, size, 1).flatten(2)
            pooled_outputs.append((convolution(windows).relu() * token_mask[..., None]).amax(dim=1))
        pooled = torch.cat(pooled_outputs, dim=1)
        transformed, gate = self.highway(pooled).chunk(2, dim=1)
        logits: Tensor = self.classifier(pooled.lerp(transformed.relu(), gate.sigmoid()))
        return logits.float()


class LSTMDiscriminator(nn.Module):
    """softmax(W LSTM(y))"""

    def __init__(self, vocab_size: int, hidden_size: int, class_count: int) -> None:
        super().__init__()
        self.sentence_encoder = LSTMSentenceEncoder(vocab_size, hidden_size)
        self.classifier = OutputHead(hidden_size, class_count)

    def forward(self, sentences: TokenSequences) -> Tensor:
        """Return the logits (sentences, classes)."""
        logits: Tensor = self.classifier(self.sentence_encoder(sentences))
        return logits.float()


class ImageTextDiscriminator(nn.Module):
    """softmax(W (tanh(W v) * tanh(W LSTM(y)))), over the classes paired, unpaired and generated."""

    def __init__(self, feature_dim: int, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.image_projection = nn.Sequential(Dropout(0.25), nn.Linear(feature_dim, hidden_size), nn.Tanh())
        self.text_encoder = nn.Sequential(
            LSTMSentenceEncoder(vocab_size, hidden_size), nn.Linear(hidden_size, hidden_size), nn.Tanh()
        )
        self.classifier = OutputHead(hidden_size, 3)
        # Initialize "paired" as the dot product of image and text, and "unpaired" as its negative.
        # With random signs, the loss is slow to start falling.
        self.classifier.weight.data[:2] = torch.tensor([[1.0], [-1.0]]) * hidden_size**-0.5

    def forward(self, pooled_features: Tensor, sentences: TokenSequences) -> Tensor:
        """Return the logits of every image with every sentence, (images, sentences, classes)."""
        image_embeddings = self.image_projection(pooled_features.to(self.classifier.weight.dtype))
        class_weights = image_embeddings[:, None] * self.classifier.weight  # (images, classes, hidden)
        logits: Tensor = (class_weights @ self.text_encoder(sentences).T).mT + self.classifier.bias
        return logits.float()
