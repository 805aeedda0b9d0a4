"""The context-dependent bilateral LSTM (Zhang et al., ICME 2017): generate left and right from a keyword w.

    backward:  given the image vector v and w, generates the left context, from right to left
    forward:   given v, the left context in reading order and w, generates the rest
    loss = XE_backward + XE_forward

The context transfer embeds each left word y as E (onehot(y) + p_b - stopgrad(p_b)), where p_b is the backward
LSTM's prediction. With this straight-through estimator, the forward loss also trains the backward LSTM.
With `independent=True`, the forward LSTM is given only v and w.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from cutline.decoding.constraints import get_allowed_prefixes
from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.decoding.lexical_constraints import LexicalConstraints, can_generate_phrase
from cutline.decoding.nbest import filter_and_rank
from cutline.decoding.options import Options
from cutline.decoding.search import search_nbest
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.errors import CutlineError
from cutline.layers.lstm import LSTMState
from cutline.layers.state import BatchedState
from cutline.methods.concepts.concept_base import (
    ConceptConfig,
    ConceptDetectorMixin,
    ConceptRecipe,
    build_detector_pretraining_stage,
    group_content_words,
)
from cutline.methods.recurrent.show_tell import ImageInitializedLSTM, ShowTell
from cutline.models.teacher_forcing import (
    TeacherForcingOutput,
    run_teacher_forcing,
    run_teacher_forcing_from_state,
)
from cutline.text.sentences import count_words
from cutline.text.vocabulary import EOS_TOKEN_ID, Vocabulary
from cutline.training.config import Dimension, DropoutRate
from cutline.training.cross_entropy import compute_cross_entropy
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import OptimizationStage, Stage, StepMetrics


class CDBLSTMConfig(ConceptConfig, frozen=True, kw_only=True):
    hidden_size: Annotated[Dimension, "Size of the word embeddings and of each LSTM."] = 384
    word_dropout: Annotated[DropoutRate, "Fraction of input words replaced by the unknown token."] = 0.15
    independent: Annotated[bool, "Ablation: do not condition the forward LSTM on the left context."] = False


@dataclass(frozen=True)
class ForwardLSTMState(BatchedState):
    lstm_state: LSTMState
    context_transfer: Tensor
    """(batch, steps, hidden): added to the next word embeddings. It is zero, and only carries a gradient."""


class ForwardLSTM(ImageInitializedLSTM[ForwardLSTMState]):
    def init_state(self, features: Tensor, options: Options) -> ForwardLSTMState:
        lstm_state = self.init_state_from_image(self.normalize_and_drop_features(features).pooled)
        empty_transfer = lstm_state.h[:, None][:, :0]  # (batch, 0, hidden)
        return ForwardLSTMState(lstm_state, empty_transfer)

    def decode_step(self, token_ids: Tensor, state: ForwardLSTMState) -> DecoderOutput[ForwardLSTMState]:
        # The sum is over one step, or over none when `context_transfer` is exhausted.
        word_embedding = self.embed_tokens(token_ids[:, 0]) + state.context_transfer[:, :1].sum(dim=1)
        lstm_state = self.lstm([self.dropout(word_embedding)], state.lstm_state)
        next_state = ForwardLSTMState(lstm_state, state.context_transfer[:, 1:])
        return DecoderOutput(lstm_state.h[:, None], next_state)


class LeftContext(NamedTuple):
    image_index: int
    left_token_ids: tuple[int, ...]
    """The tokens before the keyword, in reading order."""
    keyword_token_ids: tuple[int, ...]


class CDBLSTM(ConceptDetectorMixin):
    """Without `options.keyword`, the keyword is the concept detector's most probable word."""

    config_class = CDBLSTMConfig

    def __init__(
        self, config: CDBLSTMConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        self.backward_decoder = ShowTell(config, vocabulary, encoder)
        self.forward_decoder = ForwardLSTM(config, vocabulary, encoder)

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        super().initialize_from_data(training_data)
        self.backward_decoder.initialize_from_data(training_data)
        self.forward_decoder.initialize_from_data(training_data)

    def run_bidirectional_teacher_forcing(
        self,
        features: Tensor,
        captions: Sequence[Sequence[int]],
        image_indices: Sequence[int],
        keyword_positions: Sequence[int],
    ) -> tuple[TeacherForcingOutput, TeacherForcingOutput]:
        """Return the backward outputs for the tokens before each keyword, and the forward outputs after it.

        `keyword_positions` has the index of the keyword in each of `captions`.
        """
        features = features[:, :2]  # Neither decoder uses the regions, so keep only one.
        captions_and_positions = list(zip(captions, keyword_positions, strict=True))
        reversed_prefixes = [
            [*caption[position::-1], EOS_TOKEN_ID] for caption, position in captions_and_positions
        ]
        backward = run_teacher_forcing(self.backward_decoder, features, reversed_prefixes, image_indices)

        state = self.forward_decoder.init_state(features, Options()).select_rows(torch.tensor(image_indices))
        rows = range(len(captions))
        if self.config.independent:
            suffixes = [caption[position:] for caption, position in captions_and_positions]
            forward = run_teacher_forcing_from_state(self.forward_decoder, state, suffixes, rows)
            is_after_keyword = forward.positions > 0
        else:
            if torch.is_grad_enabled():
                context_transfer = self._compute_context_transfer(backward, keyword_positions)
                state = replace(state, context_transfer=context_transfer)
            forward = run_teacher_forcing_from_state(self.forward_decoder, state, captions, rows)
            positions = forward.positions.new_tensor(keyword_positions)
            is_after_keyword = forward.positions > positions[forward.caption_indices]
        # Position 0 of the backward sequence is the keyword, which is an input.
        return backward.select_tokens(backward.positions > 0), forward.select_tokens(is_after_keyword)

    def _compute_context_transfer(
        self, backward: TeacherForcingOutput, keyword_positions: Sequence[int]
    ) -> Tensor:
        """Return E (p_b - stopgrad(p_b)) for each left token, at the forward step whose input it is."""
        positions = backward.positions.new_tensor(keyword_positions)
        is_left_token = (backward.positions > 0) & (backward.positions <= positions[backward.caption_indices])
        left = backward.select_tokens(is_left_token)
        soft_embeddings = left.logits.softmax(dim=1) @ self.forward_decoder.token_embedding.detach()
        forward_steps = positions[left.caption_indices] - left.positions + 1
        transfer = soft_embeddings.new_zeros(
            len(keyword_positions), 1 + max(keyword_positions), soft_embeddings.shape[1]
        )
        return transfer.index_put(
            (left.caption_indices, forward_steps), soft_embeddings - soft_embeddings.detach()
        )

    @torch.inference_mode()
    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        if options.opening:
            raise CutlineError(
                "cdb-lstm does not support `opening`: it generates the start of a caption from right to left."
            )
        left_contexts = list(self._generate_left_contexts(features, options))
        completions = list(self._generate_completions(features, left_contexts, options))

        # Rescore each complete caption with both decoders.
        hypotheses_by_image: list[list[Hypothesis]] = [[] for _ in features]
        if completions:
            backward, forward = self.run_bidirectional_teacher_forcing(
                features,
                captions=[hypothesis.token_ids for _, hypothesis in completions],
                image_indices=[context.image_index for context, _ in completions],
                keyword_positions=[len(context.left_token_ids) for context, _ in completions],
            )
            backward_logprobs = backward.sum_by_caption(backward.compute_logprobs())
            forward_logprobs = forward.sum_by_caption(forward.compute_logprobs())
            logprobs = (backward_logprobs + forward_logprobs).tolist()
            for (context, hypothesis), logprob in zip(completions, logprobs, strict=True):
                hypotheses_by_image[context.image_index].append(hypothesis._replace(logprob=logprob))

        results = []
        for row, hypotheses in enumerate(hypotheses_by_image):
            scores = [hypothesis.compute_score(options.length_penalty) for hypothesis in hypotheses]
            results.append(filter_and_rank(hypotheses, scores, options.get_row_options(row)))
        return results

    def _generate_left_contexts(self, features: Tensor, options: Options) -> Iterator[LeftContext]:
        """Yield the backward decoder's n-best list for each seed keyword of each image."""
        seeds = [
            (row, keyword_ids)
            for row in range(len(features))
            for keyword_ids in self._select_seed_keywords(features[row, None], options.get_row_options(row))
        ]
        backward_options = Options(
            n=options.beam_size,
            length_penalty=options.length_penalty,
            max_length=max(1, options.max_length - 2),
            ban=options.ban,
        )
        if not seeds:
            return
        per_image_options = tuple(
            replace(backward_options, opening=self.vocabulary.decode(keyword_ids[:1]))
            for _, keyword_ids in seeds
        )
        results = search_nbest(
            self.backward_decoder,
            features[[row for row, _ in seeds]],
            replace(backward_options, per_image_options=per_image_options),
        )
        for (row, keyword_ids), hypotheses in zip(seeds, results, strict=True):
            for hypothesis in hypotheses:
                # Remove the keyword and the final token, and restore the reading order.
                yield LeftContext(row, hypothesis.token_ids[1:-1][::-1], keyword_ids)

    def _select_seed_keywords(self, features: Tensor, options: Options) -> list[tuple[int, ...]]:
        """Return the token ids of each keyword to start from, for one image."""
        if options.keyword:
            # Start from every group, because any of them may come first in the best caption.
            groups = LexicalConstraints(self.vocabulary, options).groups
            return [seed for group in groups for seed in list(group.values())[: options.beam_size]]
        probabilities = self.predict_concept_probabilities(self.normalize_and_drop_features(features))[0]
        for token_id in self.detector.concept_token_ids[probabilities.argsort(descending=True)].tolist():
            if token_id == EOS_TOKEN_ID:  # An unused concept slot.
                continue
            if can_generate_phrase(self.vocabulary.decode([token_id]), self.vocabulary, options):
                return [(token_id,)]
        return []

    def _generate_completions(
        self, features: Tensor, left_contexts: list[LeftContext], options: Options
    ) -> Iterator[tuple[LeftContext, Hypothesis]]:
        """Yield each left context with each complete caption that the forward decoder generates from it."""
        valid_contexts = []
        per_image_options = []
        for context in left_contexts:
            row_options = self._create_forward_options(context, options.get_row_options(context.image_index))
            if row_options:
                valid_contexts.append(context)
                per_image_options.append(row_options)
        if not valid_contexts:
            return
        results = search_nbest(
            self.forward_decoder,
            features[[context.image_index for context in valid_contexts]],
            replace(per_image_options[0], per_image_options=tuple(per_image_options)),
        )
        for context, hypotheses in zip(valid_contexts, results, strict=True):
            # Unless the decoders are independent, each hypothesis already starts with the left context.
            prefix_ids = context.left_token_ids if self.config.independent else ()
            for hypothesis in hypotheses:
                token_ids = (*prefix_ids, *hypothesis.token_ids)
                is_truncated = hypothesis.status is HypothesisStatus.TRUNCATED
                text = self.vocabulary.decode(token_ids[:-1] if is_truncated else token_ids)
                yield context, hypothesis._replace(token_ids=token_ids, text=text)

    def _create_forward_options(self, left_context: LeftContext, options: Options) -> Options | None:
        """Return the forward search's options, or None if `left_context` already violates a constraint."""
        prefix_ids = left_context.left_token_ids + left_context.keyword_token_ids
        forced_ids = left_context.keyword_token_ids if self.config.independent else prefix_ids
        prefix_text = self.vocabulary.decode(prefix_ids)
        forced_text = self.vocabulary.decode(forced_ids)
        omitted_word_count = count_words(prefix_text) - count_words(forced_text)
        missing_groups = LexicalConstraints(self.vocabulary, options).find_missing_groups(prefix_text)
        # `Options` and `LexicalConstraints` raise `CutlineError` for constraints that cannot be satisfied.
        with suppress(CutlineError):
            forward_options = replace(
                options,
                n=options.beam_size,
                opening=forced_text,
                keyword=[options.keyword[group] for group in sorted(missing_groups)],
                min_length=max(1, options.min_length - omitted_word_count),
                max_length=options.max_length - omitted_word_count,
            )
            if (
                get_allowed_prefixes(forward_options)
                and tuple(self.vocabulary.encode(forced_text)) == forced_ids
                and LexicalConstraints(self.vocabulary, forward_options)
            ):
                return forward_options
        return None

    @property
    def max_decoder_rows(self) -> int:
        return super().max_decoder_rows // 3


def build_stages(model: CDBLSTM, training_data: TrainingData[ConceptRecipe]) -> list[Stage]:
    content_word_ids = {group[0] for group in group_content_words(model.vocabulary, key=str.lower)}

    def sample_keyword_positions(captions: Sequence[Sequence[int]]) -> list[int]:
        """Return the index of a random content word in each caption, or 0 if it has none."""
        positions = []
        for caption, uniform in zip(captions, torch.rand(len(captions)).tolist(), strict=True):
            candidates = [index for index, token_id in enumerate(caption) if token_id in content_word_ids]
            positions.append(candidates[int(uniform * len(candidates))] if candidates else 0)
        return positions

    def compute_loss(batch: Batch) -> StepMetrics:
        keyword_positions = sample_keyword_positions(batch.caption_token_ids)
        backward, forward = model.run_bidirectional_teacher_forcing(
            batch.features, batch.caption_token_ids, batch.image_indices, keyword_positions
        )
        backward_loss = compute_cross_entropy(backward, training_data.recipe)
        forward_loss = compute_cross_entropy(forward, training_data.recipe)
        return {"loss": backward_loss + forward_loss, "backward": backward_loss, "forward": forward_loss}

    parameters = [*model.backward_decoder.parameters(), *model.forward_decoder.parameters()]
    return [
        build_detector_pretraining_stage(model, training_data),
        OptimizationStage("both directions", compute_loss, parameters, training_data),
    ]


METHOD = MethodSpec(CDBLSTM, ConceptRecipe(epochs=7, max_validation_images=150, patience=0), build_stages)
