"""Hierarchical paragraph generation (Krause, Johnson, Krishna and Fei-Fei, CVPR 2017).

    pooled = max_k W a_k, per channel
    loss   = 5 * binary cross-entropy of the stop decision + XE

At each step, a sentence LSTM reads pooled, and predicts a stop probability and, through a two-layer MLP, a
topic vector. A two-layer word LSTM generates one sentence from each topic.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.options import Options
from cutline.decoding.search import search_nbest
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.lstm import LSTMCell, LSTMState
from cutline.layers.state import BatchedState
from cutline.methods.base import WordDecoderConfig, WordLevelModel
from cutline.methods.recurrent.show_tell import ImageInitializedLSTM
from cutline.models.teacher_forcing import run_teacher_forcing
from cutline.text.sentences import split_sentences
from cutline.text.vocabulary import Vocabulary, normalize_caption
from cutline.training.config import Dimension, Recipe
from cutline.training.cross_entropy import compute_cross_entropy
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import OptimizationStage, Stage, StepMetrics

_MAX_SENTENCES = 6
_MAX_SENTENCE_WORDS = 50
_STOP_LOSS_WEIGHT = 5


class ParagraphConfig(WordDecoderConfig, frozen=True, kw_only=True):
    hidden_size: Annotated[Dimension, "LSTM hidden size. The pooled and topic vectors are twice this."] = 320


@dataclass(frozen=True)
class WordLSTMState(BatchedState):
    lower_state: LSTMState
    upper_state: LSTMState


class WordLSTM(ImageInitializedLSTM[WordLSTMState]):
    """Its `features` are topic vectors, `(sentences, 2 * hidden)`."""

    def __init__(
        self, config: ParagraphConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        self.image_projection = nn.Linear(2 * config.hidden_size, config.hidden_size)
        self.upper_lstm = LSTMCell(config.hidden_size, config.hidden_size)

    def init_state(self, features: Tensor, options: Options) -> WordLSTMState:
        lower_state = self.init_state_from_image(features)
        upper_state = self.upper_lstm([lower_state.h], self.upper_lstm.create_zero_state(len(features)))
        return WordLSTMState(lower_state, upper_state)

    def decode_step(self, token_ids: Tensor, state: WordLSTMState) -> DecoderOutput[WordLSTMState]:
        lower_state = self.lstm([self.dropout(self.embed_tokens(token_ids[:, 0]))], state.lower_state)
        upper_state = self.upper_lstm([lower_state.h], state.upper_state)
        hidden = lower_state.h + upper_state.h
        return DecoderOutput(hidden[:, None], WordLSTMState(lower_state, upper_state))


class HierarchicalRNN(WordLevelModel):
    config_class = ParagraphConfig

    def __init__(
        self, config: ParagraphConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        hidden_size = config.hidden_size
        topic_size = 2 * hidden_size
        self.global_projection = nn.Linear(self.feature_dim, topic_size)
        self.region_projection = nn.Linear(self.feature_dim, topic_size)
        self.sentence_lstm = LSTMCell(topic_size, hidden_size)
        self.stop_head = nn.Linear(hidden_size, 1)
        self.topic_mlp = nn.Sequential(
            nn.Linear(hidden_size, topic_size), nn.ReLU(), nn.Linear(topic_size, topic_size)
        )
        self.word_decoder = WordLSTM(config, vocabulary, encoder)

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        super().initialize_from_data(training_data)
        self.word_decoder.initialize_from_data(training_data)

    def predict_topics(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return topics `(images, sentences, 2 * hidden)`, and the logit that each sentence is the last."""
        image_features = self.normalize_and_drop_features(features)
        regions = self.region_projection(image_features.regions)
        regions = regions.masked_fill(~image_features.region_mask[..., None], -torch.inf)
        # The whole image is pooled as one more region.
        pooled = regions.amax(dim=1).maximum(self.global_projection(image_features.pooled))
        pooled = nn.functional.layer_norm(pooled, pooled.shape[1:])
        lstm_state = self.sentence_lstm.create_zero_state(len(pooled))
        hidden_states = []
        for _ in range(_MAX_SENTENCES):
            lstm_state = self.sentence_lstm([pooled], lstm_state)
            hidden_states.append(lstm_state.h)
        hidden = torch.stack(hidden_states, dim=1)
        return self.topic_mlp(hidden) + pooled[:, None], self.stop_head(hidden)[..., 0].float()

    @torch.inference_mode()
    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        topics, stop_logits = self.predict_topics(features)
        # A paragraph ends with the first sentence whose stop logit is positive.
        sentence_counts = 1 + (stop_logits <= 0).cumprod(dim=1).sum(dim=1)
        sentence_counts = sentence_counts.clamp(max=min(options.sentences or _MAX_SENTENCES, _MAX_SENTENCES))
        rows = zip(sentence_counts.tolist(), sampling_keys or range(len(topics)), strict=True)
        return [
            self.generate_paragraph(topics[row, :sentence_count], options.get_row_options(row), sampling_key)
            for row, (sentence_count, sampling_key) in enumerate(rows)
        ]

    def generate_paragraph(self, topics: Tensor, options: Options, sampling_key: int = 0) -> list[Hypothesis]:
        """Return one hypothesis with a sentence per topic, or none if the first sentence has no result.

        `options` apply to each sentence, except `opening` and `keyword`, which apply only to the first.
        """
        first_options = replace(options, n=options.beam_size, sentences=0)
        later_options = replace(first_options, opening=(), keyword=())
        sentence_options = (first_options,) + (later_options,) * (len(topics) - 1)
        nbest_lists = search_nbest(
            self.word_decoder,
            topics,
            replace(first_options, per_image_options=sentence_options),
            [sampling_key + index for index in range(len(topics))],
        )
        if not nbest_lists[0]:
            return []
        # Each topic gives its best sentence that is not a repeat. If all are repeats, it is skipped.
        sentences_by_text: dict[str, Hypothesis] = {}
        for nbest in nbest_lists:
            for hypothesis in nbest:
                if hypothesis.normalized_text not in sentences_by_text:
                    sentences_by_text[hypothesis.normalized_text] = hypothesis
                    break
        sentences = list(sentences_by_text.values())
        # The last sentence gets its end punctuation when the caller formats the paragraph.
        texts = [self.format_caption(sentence, options) for sentence in sentences[:-1]]
        text = normalize_caption(" ".join([*texts, sentences[-1].text]))
        token_ids = tuple(token_id for sentence in sentences for token_id in sentence.token_ids)
        logprob = sum(sentence.logprob for sentence in sentences)
        return [Hypothesis(0, token_ids, text, logprob, sentences[-1].status)]

    def get_default_options(self, detail: bool = False) -> Options:
        return replace(super().get_default_options(detail), max_length=_MAX_SENTENCE_WORDS)


def build_stages(model: HierarchicalRNN, training_data: TrainingData[Recipe]) -> list[Stage]:
    def compute_loss(batch: Batch) -> StepMetrics:
        topics, stop_logits = model.predict_topics(batch.features)
        image_indices = []
        sentence_indices = []
        targets = []
        stop_labels = []
        for image_index, text in zip(batch.image_indices, batch.texts, strict=True):
            sentences = split_sentences(text)[:_MAX_SENTENCES]
            for sentence_index, sentence in enumerate(sentences):
                image_indices.append(image_index)
                sentence_indices.append(sentence_index)
                targets.append(training_data.encode_target(sentence))
                stop_labels.append(sentence_index + 1 == len(sentences))
        outputs = run_teacher_forcing(
            model.word_decoder, topics[image_indices, sentence_indices], targets, range(len(targets))
        )
        word_loss = compute_cross_entropy(outputs, training_data.recipe)
        stop_loss = nn.functional.binary_cross_entropy_with_logits(
            stop_logits[image_indices, sentence_indices], stop_logits.new_tensor(stop_labels)
        )
        # `stop_loss` is a mean over sentences. Rescale it to be per token, as `word_loss` is.
        sentences_per_token = len(targets) / sum(map(len, targets))
        loss = word_loss + _STOP_LOSS_WEIGHT * sentences_per_token * stop_loss
        return {"loss": loss, "words": word_loss, "stopping": stop_loss}

    return [OptimizationStage("paragraphs", compute_loss, list(model.parameters()), training_data)]


METHOD = MethodSpec(HierarchicalRNN, Recipe(metric="rouge", max_validation_images=100), build_stages)
