"""The embedding reward, the value network and the lookahead logits processor of `actor_critic.py`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import LogitsProcessor
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.dropout import Dropout
from cutline.layers.output_head import OutputHead
from cutline.layers.sentence_encoder import LSTMSentenceEncoder, TokenSequences
from cutline.layers.tfidf import pad_sequences
from cutline.layers.tfidf_regression import TfidfRegressor
from cutline.models.caption_model import AutoregressiveModel
from cutline.retrieval.scorer import DualEncoder
from cutline.text.vocabulary import EOS_TOKEN_ID, Vocabulary
from cutline.training.dataloader import Batch
from cutline.training.guidance_model import GuidanceModel

_TFIDF_REWARD_WEIGHT = 0.8  # The learned embedding's cosine has the remaining weight.
_LENGTH_PENALTY = 0.07  # Without it, a list of all plausible words would maximize the cosine.
_LOOKAHEAD_TOP_K = 8  # The value network scores only this many of the most likely next tokens.


class ValueNetwork(nn.Module):
    """Predicts the final reward of a caption from the image and a prefix."""

    def __init__(self, feature_dim: int, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.image_projection = nn.Sequential(Dropout(0.1), nn.Linear(feature_dim, hidden_size))
        self.sentence_encoder = LSTMSentenceEncoder(vocab_size, hidden_size)
        self.tfidf_projection = nn.Linear(2, hidden_size)
        self.hidden_layer = nn.Linear(3 * hidden_size, hidden_size)
        self.value_head = OutputHead(hidden_size, 1)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)

    def compute_value(self, image_embedding: Tensor, h: Tensor, tfidf_scores: Tensor) -> Tensor:
        """Return the value of each prefix, from its LSTM state `h` of shape `(..., hidden)`.

        `tfidf_scores` `(..., 2)` holds the prefix's tf-idf cosine and norm. The network predicts only the
        residual over that cosine's contribution to the reward.
        """
        # The product is an input because an MLP is slow to learn a cosine from the concatenation alone.
        inputs = torch.cat([image_embedding.expand_as(h), h, image_embedding * h], dim=-1)
        hidden = self.hidden_layer(inputs) + self.tfidf_projection(4 * tfidf_scores.to(h.dtype))
        residual: Tensor = self.value_head(hidden.relu())
        return _TFIDF_REWARD_WEIGHT * tfidf_scores[..., 0] + residual[..., 0]


class EmbeddingCritic(GuidanceModel, DualEncoder):
    """The image-text embedding that gives the reward, and the value network that predicts it."""

    default_option_overrides: ClassVar = {"lookahead": 0.8, "beam": 5}

    def __init__(self, vocabulary: Vocabulary, encoder: PretrainedImageEncoder, hidden_size: int) -> None:
        super().__init__(vocabulary, encoder, hidden_size)
        self.image_projection = nn.Sequential(Dropout(0.25), nn.Linear(self.feature_dim, hidden_size))
        self.text_encoder = nn.Sequential(
            LSTMSentenceEncoder(len(vocabulary), hidden_size), nn.Linear(hidden_size, hidden_size)
        )
        self.tfidf_regressor = TfidfRegressor(self.feature_dim, len(vocabulary))
        self.mean_length = nn.Buffer(torch.tensor(12.0))
        self.value_network = ValueNetwork(self.feature_dim, len(vocabulary), hidden_size)

    def embed_images(self, features: Tensor) -> Tensor:
        pooled_features = self.normalize_pooled_features(features)
        return _concatenate_embeddings(
            self.image_projection(pooled_features), self.tfidf_regressor.predict_tfidf(pooled_features)
        )

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self.embed_token_sequences(
            [[*self.vocabulary.encode_with_unknown(text), EOS_TOKEN_ID] for text in texts]
        )

    def embed_token_sequences(self, captions: TokenSequences) -> Tensor:
        return _concatenate_embeddings(
            self.text_encoder(captions), self.tfidf_regressor.encode_captions(captions)
        )

    def compute_reward(
        self, captions: Sequence[Hypothesis], image_indices: Sequence[int], batch: Batch
    ) -> Tensor:
        """Return each caption's cosine with its image minus a length penalty, `(captions,)`."""
        text_embeddings = self.embed_token_sequences([caption.token_ids for caption in captions])
        lengths = text_embeddings.new_tensor([len(caption.token_ids) for caption in captions])
        cosines = (self.embed_images(batch.features)[list(image_indices)] * text_embeddings).sum(dim=1)
        return cosines - _LENGTH_PENALTY * (lengths / self.mean_length - 1)

    def compute_values(self, pooled_features: Tensor, captions: TokenSequences) -> tuple[Tensor, Tensor]:
        """Return the value of every prefix, from the empty one on, and a mask that is False at padding.

        Both have the shape `(captions, 1 + max length)`. `pooled_features` has a row per caption.
        """
        return self.compute_values_from_embeddings(
            self.value_network.image_projection(pooled_features),
            self.tfidf_regressor.predict_tfidf(pooled_features),
            captions,
        )

    def compute_values_from_embeddings(
        self, image_embedding: Tensor, predicted_tfidf: Tensor, captions: TokenSequences
    ) -> tuple[Tensor, Tensor]:
        input_ids = [[EOS_TOKEN_ID, *caption] for caption in captions]
        hidden_states, token_mask = self.value_network.sentence_encoder.compute_hidden_states(input_ids)
        tfidf_scores = self.tfidf_regressor.score_prefixes(predicted_tfidf, pad_sequences(input_ids))
        values = self.value_network.compute_value(image_embedding[:, None], hidden_states, tfidf_scores)
        return values, token_mask

    def create_logits_processor(
        self, model: AutoregressiveModel[Any], features: Tensor, options: Options
    ) -> LogitsProcessor:
        return LookaheadProcessor(self, self.normalize_pooled_features(features), options.lookahead)


def _concatenate_embeddings(learned_embeddings: Tensor, tfidf_vectors: Tensor) -> Tensor:
    """Return unit vectors whose dot product is the weighted sum of the two components' cosines."""
    learned_embeddings = nn.functional.normalize(learned_embeddings.float())
    return torch.cat(
        [(1 - _TFIDF_REWARD_WEIGHT) ** 0.5 * learned_embeddings, _TFIDF_REWARD_WEIGHT**0.5 * tfidf_vectors],
        dim=1,
    )


class LookaheadProcessor:
    """Adds (1 - lambda) / lambda * val to log p, which ranks prefixes as the paper's score does.

    `value_weight` is 1 - lambda. The empty prefix's value is subtracted from val, or every token would get a
    positive bonus, which favors long captions.
    """

    def __init__(self, critic: EmbeddingCritic, pooled_features: Tensor, value_weight: float) -> None:
        image_count = len(pooled_features)
        self._value_network = critic.value_network
        self._tfidf_regressor = critic.tfidf_regressor
        self._value_scale = value_weight / (1 - value_weight)
        self._image_embedding = critic.value_network.image_projection(pooled_features)
        self._predicted_tfidf = critic.tfidf_regressor.predict_tfidf(pooled_features)
        self._lstm_state = critic.value_network.sentence_encoder.lstm.create_zero_state(image_count)
        self._initial_values, _ = critic.compute_values_from_embeddings(
            self._image_embedding, self._predicted_tfidf, [[]] * image_count
        )
        self._image_indices = torch.arange(image_count)

    def __call__(self, active_hypotheses: Sequence[Hypothesis], logprobs: Tensor) -> Tensor:
        """Return the logit biases to add to `logprobs`, `(hypotheses, vocab_size)`."""
        # Reorder the state to follow the beam, and advance it by each hypothesis's last token.
        sentence_encoder = self._value_network.sentence_encoder
        state_rows = torch.tensor([hypothesis.state_row for hypothesis in active_hypotheses])
        prefix_ids = torch.tensor(
            [[EOS_TOKEN_ID, *hypothesis.token_ids] for hypothesis in active_hypotheses],
            device=logprobs.device,
        )
        self._image_indices = self._image_indices[state_rows]
        self._lstm_state = sentence_encoder.encode_step(
            prefix_ids[:, -1], self._lstm_state.select_rows(state_rows)
        )

        # Evaluate each hypothesis extended by each of its top-k tokens, in one flat batch.
        top_token_ids = logprobs.topk(min(_LOOKAHEAD_TOP_K, logprobs.shape[1])).indices
        rows = torch.arange(len(active_hypotheses)).repeat_interleave(top_token_ids.shape[1])
        image_indices = self._image_indices[rows]
        h = sentence_encoder.encode_step(top_token_ids.flatten(), self._lstm_state.select_rows(rows)).h
        extended_ids = torch.cat([prefix_ids[rows], top_token_ids.view(-1, 1)], dim=1)
        tfidf_scores = self._tfidf_regressor.score_prefixes(
            self._predicted_tfidf[image_indices], extended_ids
        )
        values = self._value_network.compute_value(
            self._image_embedding[image_indices], h, tfidf_scores[:, -1]
        )
        advantages = values.view_as(top_token_ids) - self._initial_values[self._image_indices]
        top_biases = self._value_scale * advantages

        # Every other token gets the lowest bonus of its row.
        logit_biases = top_biases.amin(dim=1, keepdim=True).repeat(1, logprobs.shape[1])
        return logit_biases.scatter(1, top_token_ids, top_biases)
