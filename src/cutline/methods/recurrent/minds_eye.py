"""Mind's Eye (Chen and Zitnick, CVPR 2015): a visual memory u reconstructs the image vector v from words.

    s_t = sigmoid(W e_{t-1} + U s_{t-1} + M * (W v))    M masks v from half of the units
    u_t = sigmoid(W e_{t-1} + U u_{t-1})                u does not depend on v
    p_t = softmax(W s_t + W u_t + n-gram weights)       as p(class) p(word | class), with classes by frequency
    loss = XE + lambda sum_t BCE(sigmoid(W u_t), v)     v is scaled to [0, 1]

s and u use tanh(x) = 2 sigmoid(2 x) - 1, which is an equivalent parameterization that converges faster.
"""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.nbest import rerank_by_score
from cutline.decoding.options import Options
from cutline.decoding.search import run_beam_search
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.ngrams import MAX_NGRAM_ORDER, NGramContext, NGramFeatures
from cutline.layers.state import BatchedState
from cutline.methods.base import WordDecoderConfig, WordLevelDecoder
from cutline.models.teacher_forcing import TeacherForcingOutput
from cutline.retrieval.scorer import DualEncoder
from cutline.text.sentences import count_words
from cutline.text.vocabulary import EOS_TOKEN_ID, Vocabulary
from cutline.training.config import Dimension, NonNegativeFloat, PositiveInt, Recipe
from cutline.training.cross_entropy import build_cross_entropy_stages
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import Stage

_WORDS_PER_CLASS = 64
_MIN_SAMPLE_COUNT = 100
_STORED_LENGTH_COUNT = 256


class MindsEyeConfig(WordDecoderConfig, frozen=True, kw_only=True):
    hidden_size: Annotated[
        Dimension, "Size of the word embeddings and the RNN. The visual memory has half this size."
    ] = 512
    max_ngrams: Annotated[PositiveInt, "Maximum number of n-gram features."] = 50_000
    reconstruction_weight: Annotated[
        NonNegativeFloat, "Weight (lambda) of the image vector's reconstruction loss."
    ] = 0.05


@dataclass(frozen=True)
class MindsEyeState(BatchedState):
    s: Tensor
    """The RNN's hidden state, (batch, hidden)."""
    u: Tensor
    """The visual memory, (batch, hidden / 2)."""
    image_embedding: Tensor
    """M * (W v), (batch, hidden)"""
    history: NGramContext


class MindsEye(WordLevelDecoder[MindsEyeState], DualEncoder):
    config_class = MindsEyeConfig

    def __init__(
        self, config: MindsEyeConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        hidden_size = config.hidden_size
        half_size = hidden_size // 2
        self.image_projection = nn.Linear(self.feature_dim, half_size, bias=False)
        self.language_recurrence = nn.Linear(2 * hidden_size, hidden_size)
        self.memory_recurrence = nn.Linear(hidden_size + half_size, half_size)
        self.memory_recurrence.weight.data[:, hidden_size:] = torch.eye(half_size)  # U starts as identity.
        self.memory_projection = nn.Linear(half_size, hidden_size, bias=False)
        self.reconstruction_head = nn.Linear(half_size, self.feature_dim)
        self.class_head = nn.Linear(hidden_size, math.ceil(len(vocabulary) / _WORDS_PER_CLASS))
        self.ngram_features = NGramFeatures(config.max_ngrams)
        # The word counts of a sample of training captions.
        self.caption_lengths = nn.Buffer(torch.ones(_STORED_LENGTH_COUNT, dtype=torch.long))

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        super().initialize_from_data(training_data)
        self.ngram_features.fit(training_data.encode_all_captions())
        self.class_head.bias.copy_(self._group_by_class(self.lm_head.bias[None]).logsumexp(dim=2)[0])
        lengths = [count_words(text) for text in training_data.get_sample_batch().texts]
        self.caption_lengths.copy_(torch.from_numpy(np.resize(lengths, _STORED_LENGTH_COUNT)))

    def init_state(self, features: Tensor, options: Options) -> MindsEyeState:
        projected = self.image_projection(self.normalize_and_drop_features(features).pooled)
        image_embedding = nn.functional.pad(projected, (0, self.config.hidden_size - projected.shape[1]))
        return MindsEyeState(
            s=torch.zeros_like(image_embedding),
            u=torch.zeros_like(projected),
            image_embedding=image_embedding,
            history=NGramContext.create_empty(image_embedding, MAX_NGRAM_ORDER),
        )

    def decode_step(self, token_ids: Tensor, state: MindsEyeState) -> DecoderOutput[MindsEyeState]:
        word_embedding = self.dropout(self.embed_tokens(token_ids[:, 0]))
        histories, history = state.history.append_tokens(token_ids)
        rnn_input = torch.cat([word_embedding, state.s], dim=1)
        s = (self.language_recurrence(rnn_input) + state.image_embedding).tanh()
        u = self._update_visual_memory(word_embedding, state.u)
        # `compute_logits` needs the n-gram history, so its token ids are appended to the hidden state.
        hidden = torch.cat([(s + self.memory_projection(u)).float(), histories[:, 0]], dim=1)
        return DecoderOutput(
            hidden[:, None], MindsEyeState(s, u, state.image_embedding, history), {"memory": u[:, None]}
        )

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return log p(class) + log p(word | class), (batch, vocab_size)."""
        hidden, history = hidden.tensor_split([self.config.hidden_size], dim=1)
        hidden = self.dropout(hidden.to(self.token_embedding.dtype))
        word_logits = self.ngram_features(history.long(), self.lm_head(hidden))
        word_logprobs = self._group_by_class(word_logits).log_softmax(dim=2)
        class_logprobs = self.class_head(hidden).float().log_softmax(dim=1)
        logprobs: Tensor = word_logprobs + class_logprobs[..., None]
        return logprobs.flatten(1)[:, : len(self.vocabulary)]

    def _group_by_class(self, logits: Tensor) -> Tensor:
        """Return (batch, classes, words). A class is a range of token ids, which are sorted by frequency."""
        padded = nn.functional.pad(logits, (0, -logits.shape[1] % _WORDS_PER_CLASS), value=-1e4)
        return padded.view(len(logits), -1, _WORDS_PER_CLASS)

    def _update_visual_memory(self, word_embedding: Tensor, u: Tensor) -> Tensor:
        next_u: Tensor = self.memory_recurrence(torch.cat([word_embedding, u], dim=1)).tanh()
        return next_u

    def reconstruct_features(self, captions: Sequence[Sequence[int]]) -> Tensor:
        """Return the logits of the reconstructed v after each token, (captions, 1 + tokens, feature_dim)."""
        token_ids = nn.utils.rnn.pad_sequence(
            [torch.tensor([EOS_TOKEN_ID, *caption]) for caption in captions], padding_value=EOS_TOKEN_ID
        )
        u = self.token_embedding.new_zeros(len(captions), self.config.hidden_size // 2)
        memory_states = []
        for word_embedding in self.embed_tokens(token_ids):
            u = self._update_visual_memory(word_embedding, u)
            memory_states.append(u)
        logits: Tensor = self.reconstruction_head(torch.stack(memory_states, dim=1))
        return logits.float()

    def compute_reconstruction_targets(self, features: Tensor) -> Tensor:
        """Return v scaled to [0, 1], (images, feature_dim)."""
        return (2 * self.normalize_features(features).pooled.float()).sigmoid()

    def embed_images(self, features: Tensor) -> Tensor:
        """Return vectors whose dot product with `embed_texts` is -KL(v || reconstructed v).

        Ranking by BCE instead would favor images with values near 0 and 1, whatever the text.
        """
        targets = self.compute_reconstruction_targets(features)
        entropies = nn.functional.binary_cross_entropy(targets, targets, reduction="none")
        mean_entropy = entropies.mean(dim=1, keepdim=True)
        return torch.cat([targets - 0.5, torch.ones_like(mean_entropy), mean_entropy - math.log(2)], dim=1)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        captions = list(map(self.encode_caption, texts))
        logits = self.reconstruct_features(captions)[range(len(texts)), list(map(len, captions))]
        # The error against a target of 0.5 in every channel: the term that does not depend on the image.
        base_errors = _compute_reconstruction_errors(logits, logits.new_tensor(0.5))
        base_errors = base_errors[:, None] / self.feature_dim
        return torch.cat([logits / self.feature_dim, -base_errors, torch.ones_like(base_errors)], dim=1)

    def get_default_options(self, detail: bool = False) -> Options:
        return replace(super().get_default_options(detail), beam=5)

    @torch.inference_mode()
    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        """Return each image's candidates, ranked by likelihood and reconstruction error.

        With sampling, candidates are drawn as in the paper. Otherwise they come from beam search.
        """
        if options.is_sampling:
            candidates = [
                self._sample_fixed_length_captions(features[row, None], options.get_row_options(row), key)
                for row, key in enumerate(sampling_keys or range(len(features)))
            ]
        else:
            candidates = run_beam_search(self, features, options, sampling_keys)
        results = []
        for hypotheses, target in zip(candidates, self.compute_reconstruction_targets(features), strict=True):
            scores = self._compute_rerank_scores(hypotheses, target, options) if hypotheses else []
            results.append(rerank_by_score(hypotheses, scores, options))
        return results

    def _sample_fixed_length_captions(self, features: Tensor, options: Options, key: int) -> list[Hypothesis]:
        """Return samples for one image, all of one length that is drawn from `caption_lengths`."""
        seed = secrets.randbits(64) if options.seed is None else options.seed
        rng = np.random.default_rng([seed, key])
        sampled_length = self.caption_lengths[rng.integers(_STORED_LENGTH_COUNT)]
        length = int(sampled_length.clamp(options.min_length, options.max_length))
        options = replace(options, n=max(options.n, _MIN_SAMPLE_COUNT), min_length=length, max_length=length)
        return run_beam_search(self, features, options, [key])[0]

    def _compute_rerank_scores(
        self, hypotheses: Sequence[Hypothesis], target: Tensor, options: Options
    ) -> list[float]:
        """Return the negative length-normalized loss of each hypothesis.

        The reconstruction error per token is weighted as it would be in a caption of the mean length.
        """
        logits = self.reconstruct_features([hypothesis.token_ids[:-1] for hypothesis in hypotheses])
        cumulative_errors = _compute_reconstruction_errors(logits, target).cumsum(dim=1).tolist()
        mean_length = 1 + float(self.caption_lengths.float().mean())  # Including EOS.
        weight = self.config.reconstruction_weight * mean_length ** (1 - options.length_penalty)
        scores = []
        for hypothesis, errors in zip(hypotheses, cumulative_errors, strict=True):
            length = len(hypothesis.token_ids)
            penalty = weight * errors[length - 1] / length
            scores.append(hypothesis.compute_score(options.length_penalty) - penalty)
        return scores


def _compute_reconstruction_errors(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the BCE summed over the last dimension, minus the BCE of predicting 0.5."""
    return (nn.functional.softplus(logits) - targets * logits - math.log(2)).sum(dim=-1)


def build_stages(model: MindsEye, training_data: TrainingData[Recipe]) -> list[Stage]:
    def compute_reconstruction_loss(outputs: TeacherForcingOutput, batch: Batch) -> Tensor:
        image_targets = model.compute_reconstruction_targets(batch.features)
        token_targets = image_targets[batch.image_indices][outputs.caption_indices]
        logits = model.reconstruction_head(outputs.extras["memory"]).float()
        weight: float = model.config.reconstruction_weight
        return weight * _compute_reconstruction_errors(logits, token_targets).sum()

    return build_cross_entropy_stages(model, training_data, compute_reconstruction_loss)


METHOD = MethodSpec(MindsEye, Recipe(epochs=6, learning_rate=2e-3), build_stages)
