"""SemStyle (Mathews, Xie and He, CVPR 2018): separate networks for content and for style.

The term generator, a GRU, maps the image to terms: the lemmas of a caption's content words. The language
generator has no image input. It maps the terms and a corpus token to a sentence in that corpus's style:

    m_j = [forward; backward] GRU states over the terms and the corpus token    h_t = GRU(e_{t-1})
    z_t = sum_j softmax_j(m_j' W h_t) m_j                                       p_t = softmax(W [z_t; h_t])

Corpus 0 is the factual captions, and corpus 1 + i is the text of style i.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.options import Options
from cutline.decoding.search import search_nbest
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.layers.attention import AttentionMemory
from cutline.layers.state import BatchedState, RowGrouping
from cutline.methods.base import WordDecoderConfig, WordLevelDecoder
from cutline.methods.chunking import require_english
from cutline.methods.concepts.concept_base import group_content_words
from cutline.metrics.meteor.stemmer import stem_word
from cutline.models.teacher_forcing import run_teacher_forcing, run_teacher_forcing_from_state
from cutline.text.chunks import get_part_of_speech
from cutline.text.vocabulary import EOS_TOKEN_ID, Vocabulary
from cutline.training.config import DropoutRate, Fraction, PositiveFloat, Recipe, StyleNames
from cutline.training.cross_entropy import compute_cross_entropy
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import OptimizationStage, Stage, StepMetrics

_TERM_SEARCH_OPTIONS = Options(max_length=16, no_repeat=1)
# A word is a style word, not a term, if its rate in a style exceeds this multiple of its factual rate.
_MAX_STYLE_FREQUENCY_RATIO = 2


class SemStyleConfig(WordDecoderConfig, frozen=True, kw_only=True):
    word_dropout: Annotated[DropoutRate, "Fraction of input words replaced by the unknown token."] = 0.1
    styles: StyleNames = msgspec.field(default_factory=list)


@dataclass(frozen=True)
class GRUState(BatchedState):
    h: Tensor


class TermGenerator(WordLevelDecoder[GRUState]):
    """Generates an image's terms. A term's id is the token id of its most frequent word form."""

    def __init__(
        self, config: SemStyleConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        hidden_size = 2 * config.hidden_size
        # `apply_overrides` takes public names, and "width" is that of `hidden_size`.
        super().__init__(config.apply_overrides({"width": hidden_size}), vocabulary, encoder)
        self.image_projection = nn.Linear(self.feature_dim, hidden_size)
        self.gru = nn.GRUCell(hidden_size, hidden_size)
        # Units with a high update gate bias retain the image over the whole sequence.
        self.gru.bias_hh.data[hidden_size : 2 * hidden_size] = torch.linspace(-1, 6, hidden_size)

    def init_state(self, features: Tensor, options: Options) -> GRUState:
        return GRUState(self.image_projection(self.normalize_and_drop_features(features).pooled).tanh())

    def decode_step(self, token_ids: Tensor, state: GRUState) -> DecoderOutput[GRUState]:
        h = self.gru(self.dropout(self.embed_tokens(token_ids[:, 0])), state.h)
        return DecoderOutput(h[:, None], GRUState(h))


@dataclass(frozen=True)
class SemStyleState(BatchedState):
    h: Tensor
    term_memory: AttentionMemory


class SemStyle(WordLevelDecoder[SemStyleState]):
    """The language generator. `init_state` runs `term_generator` to get its input."""

    config_class = SemStyleConfig

    def __init__(
        self, config: SemStyleConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        hidden_size = config.hidden_size
        self.styles = config.styles
        # Each token's term id, or EOS_TOKEN_ID for a token that is not a term.
        self.token_to_term = nn.Buffer(torch.full((len(vocabulary),), EOS_TOKEN_ID))
        self.term_generator = TermGenerator(config, vocabulary, encoder)
        self.corpus_embedding = nn.Parameter(0.3 * torch.randn(1 + len(self.styles), hidden_size))
        self.term_encoder = nn.GRU(hidden_size, hidden_size, bidirectional=True, batch_first=True)
        self.init_state_projection = nn.Linear(2 * hidden_size, hidden_size)
        self.key_projection = nn.Linear(2 * hidden_size, hidden_size)
        self.output_projection = nn.Linear(3 * hidden_size, hidden_size)
        self.gru = nn.GRUCell(hidden_size, hidden_size)

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        require_english(training_data, "semstyle")
        super().initialize_from_data(training_data)
        self.term_generator.initialize_from_data(training_data)
        self.update_from_data(training_data)

    def update_from_data(self, training_data: TrainingData[Any]) -> None:
        factual_token_ids = set(chain.from_iterable(training_data.encode_all_captions()))
        word_groups = group_content_words(
            self.vocabulary, key=lambda word: (stem_word(word), get_part_of_speech(word)[:2])
        )
        for token_ids in word_groups:
            if factual_token_ids.intersection(token_ids):
                self.token_to_term[token_ids] = token_ids[0]

    def get_pretrained_modules(self) -> list[nn.Module]:
        return [self.term_generator]

    def extract_terms(self, token_ids: Sequence[int]) -> list[int]:
        """Return the distinct term ids of `token_ids`, in order of first occurrence."""
        terms = self.token_to_term[list(token_ids)].tolist()
        return list(dict.fromkeys(term for term in terms if term != EOS_TOKEN_ID))

    def init_state(self, features: Tensor, options: Options) -> SemStyleState:
        nbest_lists = search_nbest(self.term_generator, features, _TERM_SEARCH_OPTIONS)
        terms = [self.extract_terms(nbest[0].token_ids if nbest else ()) for nbest in nbest_lists]
        corpus_index = 1 + self.styles.index(options.style) if options.style else 0
        return self.encode_terms(terms, [corpus_index] * len(terms))

    def encode_terms(self, terms: Sequence[Sequence[int]], corpus_indices: Sequence[int]) -> SemStyleState:
        """Return the initial decoder state, with a row for each term sequence and its corpus index."""
        # The ids of the corpus tokens follow those of the vocabulary.
        input_ids = [
            self.token_to_term.new_tensor([*row_terms, len(self.token_embedding) + corpus_index])
            for row_terms, corpus_index in zip(terms, corpus_indices, strict=True)
        ]
        packed_ids = nn.utils.rnn.pack_sequence(input_ids, enforce_sorted=False)
        embedding_table = torch.cat([self.token_embedding, self.corpus_embedding])
        embeddings = self.dropout(nn.functional.embedding(packed_ids.data, embedding_table))
        # cuDNN needs contiguous weights, and a change of dtype reallocates them.
        self.term_encoder.flatten_parameters()
        packed_states, final_states = self.term_encoder(packed_ids._replace(data=embeddings))
        states, lengths = nn.utils.rnn.pad_packed_sequence(packed_states, batch_first=True)
        term_mask = (torch.arange(states.shape[1]) < lengths[:, None]).to(states.device)
        memory = AttentionMemory(
            self.key_projection(states), states, term_mask, RowGrouping.create_identity(states)
        )
        h = self.init_state_projection(final_states.transpose(0, 1).flatten(1)).tanh()
        return SemStyleState(h, memory)

    def decode_step(self, token_ids: Tensor, state: SemStyleState) -> DecoderOutput[SemStyleState]:
        h = self.gru(self.dropout(self.embed_tokens(token_ids[:, 0])), state.h)
        memory = state.term_memory
        image_indices = memory.row_to_image.group_indices
        scores = (memory.keys[image_indices] * h[:, None]).sum(dim=2).float() / h.shape[1] ** 0.25
        weights = scores.where(memory.region_mask[image_indices], -torch.inf).softmax(dim=1)
        hidden = self.output_projection(torch.cat([memory.compute_context(weights), h], dim=1))
        return DecoderOutput(hidden[:, None], replace(state, h=h))


class SemStyleRecipe(Recipe, frozen=True, kw_only=True):
    term_epochs: Annotated[PositiveFloat, "Training epochs of the term generator."] = 5.0
    term_dropout: Annotated[Fraction, "Fraction of terms dropped from the language generator's input."] = 0.1


def build_stages(model: SemStyle, training_data: TrainingData[SemStyleRecipe]) -> list[Stage]:
    recipe = training_data.recipe
    corpora = [[caption for example in training_data.examples for caption in example.captions]]
    corpora += [training_data.styles[style].sentences for style in model.styles]
    sentence_to_corpus = [index for index, sentences in enumerate(corpora) for _ in sentences]
    token_counts = [
        Counter(token_id for sentence in sentences for token_id in model.encode_caption(sentence))
        for sentences in corpora
    ]

    def is_style_word(token_id: int, corpus_index: int) -> bool:
        # Compares occurrences per sentence, cross-multiplied to stay in integers.
        style_frequency = token_counts[corpus_index][token_id] * len(corpora[0])
        factual_frequency = token_counts[0][token_id] * len(corpora[corpus_index])
        return style_frequency > _MAX_STYLE_FREQUENCY_RATIO * factual_frequency

    def sample_input_terms(token_ids: Sequence[int], corpus_index: int) -> list[int]:
        keep_mask = (torch.rand(len(token_ids)) >= recipe.term_dropout).tolist()
        kept_token_ids = [
            token_id
            for token_id, keep in zip(token_ids, keep_mask, strict=True)
            if keep and not is_style_word(token_id, corpus_index)
        ]
        return model.extract_terms(kept_token_ids)

    def compute_term_loss(batch: Batch) -> StepMetrics:
        targets = [[*model.extract_terms(token_ids), EOS_TOKEN_ID] for token_ids in batch.caption_token_ids]
        outputs = run_teacher_forcing(model.term_generator, batch.features, targets, batch.image_indices)
        return {"loss": compute_cross_entropy(outputs, recipe)}

    def compute_language_loss(batch: Batch) -> StepMetrics:
        corpus_indices = [sentence_to_corpus[index] for index in batch.example_indices]
        terms = [
            sample_input_terms(token_ids, corpus_index)
            for token_ids, corpus_index in zip(batch.caption_token_ids, corpus_indices, strict=True)
        ]
        state = model.encode_terms(terms, corpus_indices)
        outputs = run_teacher_forcing_from_state(model, state, batch.caption_token_ids, batch.image_indices)
        return {"loss": compute_cross_entropy(outputs, recipe)}

    return [
        OptimizationStage(
            "terms",
            compute_term_loss,
            list(model.term_generator.parameters()),
            training_data.replace_recipe_fields(epochs=recipe.term_epochs),
            is_pretraining=True,
        ),
        OptimizationStage(
            "language",
            compute_language_loss,
            model.get_decoder_parameters(),
            training_data.create_text_only_data(list(chain(*corpora)), batch_size_multiplier=4),
        ),
    ]


METHOD = MethodSpec(
    SemStyle,
    SemStyleRecipe(epochs=4, patience=0, max_validation_images=100),
    build_stages,
    style_data_type="unpaired",
)
