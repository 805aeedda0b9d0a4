"""Phrase-based Image Captioning (Lebret, Pinheiro and Collobert, ICML 2015).

    f(c, I) = u_c . (W v)        u_c is initialized to the mean word embedding of phrase c
    loss    = sum over true c of softplus(-f(c, I)) + sum over 15 random c' of softplus(f(c', I))
    p(y)    = prod_j p(c_j | c_{j-2}, c_{j-1})

Beam search joins the image's top-scoring phrases into sentences of the form NP ((VP | PP) NP)+. The sentence
whose phrases have the highest mean f is the caption.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.decoding.nbest import filter_and_rank
from cutline.decoding.options import MAX_WORDS, Options
from cutline.decoding.search import restrict_vocabulary, run_beam_search
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.errors import CutlineError
from cutline.layers.dynamic_buffers import JsonBuffer
from cutline.layers.ngrams import KneserNey, NGramContext
from cutline.layers.state import BatchedState
from cutline.methods.base import FeatureConfig, WordLevelModel
from cutline.methods.chunking import chunk_captions
from cutline.text.chunks import Chunk
from cutline.text.vocabulary import EOS_TOKEN_ID, UNK_TOKEN_ID, Vocabulary
from cutline.training.config import Dimension, Fraction, Recipe, SmallPositiveInt
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import FitStage, OptimizationStage, Stage, StepMetrics

_SHORTLIST_SIZES = {"NP": 20, "VP": 5, "PP": 5}
_MIN_NOUN_PHRASES = 2
_MAX_NOUN_PHRASES = 4
_NEGATIVE_SAMPLE_COUNT = 15
_CONTEXT_VOCAB_SIZE = 1000
_NGRAM_ORDER = 3
_FIRST_PHRASE_ID = 2  # After `EOS_TOKEN_ID` and `UNK_TOKEN_ID`.


class PhraseConfig(FeatureConfig, frozen=True, kw_only=True):
    hidden_size: Annotated[Dimension, "Size of the phrase embeddings."] = 400
    max_phrases: Annotated[Dimension, "Maximum number of phrases. The most frequent are kept."] = 4000
    min_phrase_count: Annotated[
        SmallPositiveInt, "Minimum count of a phrase, or a thousandth of the captions if that is lower."
    ] = 10
    discount: Annotated[Fraction, "Kneser-Ney discount of the phrase trigram model. 0 uses raw counts."] = 0.0
    min_transition_probability: Annotated[Fraction, "Minimum probability of the next phrase."] = 0.01
    beam_size: Annotated[SmallPositiveInt, "Beam size."] = 40


@dataclass(frozen=True)
class PhraseDecoderState(BatchedState):
    history: NGramContext
    unused_mask: Tensor
    """(batch, phrases): True for shortlisted phrases that the sentence does not contain yet."""
    noun_phrase_count: Tensor
    """(batch, 1)"""


@dataclass(frozen=True)
class PhraseDecoder:
    """A decoder whose tokens are phrases. Its `features` are the shortlist mask (images, phrases)."""

    tokenizer: Vocabulary
    is_noun: Tensor
    language_model: KneserNey
    min_transition_probability: float
    decoder_start_token_id: int = EOS_TOKEN_ID

    def init_state(self, features: Tensor, options: Options) -> PhraseDecoderState:
        return PhraseDecoderState(
            history=NGramContext.create_empty(features, _NGRAM_ORDER),
            unused_mask=features,
            noun_phrase_count=features.new_zeros(len(features), 1, dtype=torch.long),
        )

    def decode_step(self, token_ids: Tensor, state: PhraseDecoderState) -> DecoderOutput[PhraseDecoderState]:
        token_ids = token_ids.to(self.is_noun.device)
        is_after_noun = self.is_noun[token_ids]
        histories, history = state.history.append_tokens(token_ids)
        unused_mask = state.unused_mask.scatter(1, token_ids, False)
        noun_phrase_count = state.noun_phrase_count + is_after_noun

        # Noun phrases alternate with other phrases, and the sentence ends with a noun phrase.
        allowed = unused_mask & (self.is_noun != is_after_noun) & (noun_phrase_count < _MAX_NOUN_PHRASES)
        allowed[:, EOS_TOKEN_ID] = (is_after_noun & (noun_phrase_count >= _MIN_NOUN_PHRASES))[:, 0]
        probabilities = self.language_model(histories[:, 0], len(self.is_noun)) + 1e-9
        allowed &= probabilities >= self.min_transition_probability
        logprobs = restrict_vocabulary(probabilities.log(), allowed, UNK_TOKEN_ID)
        return DecoderOutput(logprobs[:, None], PhraseDecoderState(history, unused_mask, noun_phrase_count))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return hidden


class PhraseModel(WordLevelModel):
    config_class = PhraseConfig
    supports_warm_start = False

    def __init__(self, config: PhraseConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        self.image_projection = nn.Linear(self.feature_dim, config.hidden_size)
        self.phrase_embeddings = nn.Parameter(torch.zeros(config.max_phrases, config.hidden_size))
        self.phrases = JsonBuffer()  # (type, text) for each phrase id.
        self.language_model = KneserNey()
        self.min_length = nn.Buffer(torch.tensor(1))

    def score_phrases(self, features: Tensor) -> Tensor:
        """Return f, (images, phrases)."""
        image_embeddings = self.image_projection(self.normalize_and_drop_features(features).pooled)
        scores: Tensor = image_embeddings @ self.phrase_embeddings[: len(self._phrase_types)].T
        return scores.float()

    def select_shortlist(self, phrase_scores: Tensor) -> Tensor:
        """Return a mask (images, phrases) of the top-scoring phrases of each type."""
        shortlist_mask = torch.zeros_like(phrase_scores, dtype=torch.bool)
        for phrase_type, size in _SHORTLIST_SIZES.items():
            phrase_ids = self._create_type_mask(phrase_type).nonzero()[:, 0]
            top_indices = phrase_scores[:, phrase_ids].topk(min(size, len(phrase_ids))).indices
            shortlist_mask.scatter_(1, phrase_ids[top_indices], True)
        return shortlist_mask

    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        phrase_scores = self.score_phrases(features)
        candidates = self.generate_candidates(phrase_scores, options, self.config.min_transition_probability)
        results = self.rank_candidates(candidates, phrase_scores, options)
        for row, row_scores in enumerate(phrase_scores[:, None]):
            if not results[row]:  # Retry without the threshold: an improbable caption is better than none.
                candidates = self.generate_candidates(row_scores, options, min_transition_probability=0)
                results[row] = self.rank_candidates(candidates, row_scores, options.get_row_options(row))[0]
        return results

    def generate_candidates(
        self, phrase_scores: Tensor, options: Options, min_transition_probability: float
    ) -> list[list[Hypothesis]]:
        """Return each image's finished hypotheses, from a beam search over its shortlist."""
        search_options = Options(
            beam=options.beam_size, min_length=options.min_length, max_length=MAX_WORDS, ban=options.ban
        )
        decoder = replace(self._decoder, min_transition_probability=min_transition_probability)
        return [
            [hypothesis for hypothesis in hypotheses if hypothesis.status is HypothesisStatus.FINISHED]
            for hypotheses in run_beam_search(decoder, self.select_shortlist(phrase_scores), search_options)
        ]

    def rank_candidates(
        self, candidates: list[list[Hypothesis]], phrase_scores: Tensor, options: Options
    ) -> list[list[Hypothesis]]:
        """Return each image's candidates that satisfy `options`, by descending mean phrase score."""
        results = []
        for row, (hypotheses, row_scores) in enumerate(zip(candidates, phrase_scores, strict=True)):
            scores = [row_scores[list(hypothesis.token_ids[:-1])].mean().item() for hypothesis in hypotheses]
            results.append(filter_and_rank(hypotheses, scores, options.get_row_options(row)))
        return results

    def get_default_options(self, detail: bool = False) -> Options:
        # Ranking by a mean favors short sentences, so require a length that most training captions reach.
        return replace(
            super().get_default_options(detail),
            beam=self.config.beam_size,
            min_length=int(self.min_length),
            max_length=MAX_WORDS,
        )

    def _create_type_mask(self, requested_type: str) -> Tensor:
        mask = [phrase_type == requested_type for phrase_type in self._phrase_types]
        return torch.tensor(mask, device=self.phrase_embeddings.device)

    @cached_property
    def _phrase_types(self) -> list[str]:
        return [phrase_type for phrase_type, _ in self.phrases.read_json()]

    @cached_property
    def _decoder(self) -> PhraseDecoder:
        tokenizer = Vocabulary(tuple(text for _, text in self.phrases.read_json()))
        return PhraseDecoder(
            tokenizer,
            self._create_type_mask("NP"),
            self.language_model,
            self.config.min_transition_probability,
        )


def compute_word_embeddings(captions: Sequence[Sequence[int]], vocab_size: int, embedding_dim: int) -> Tensor:
    """Return (vocab_size, embedding_dim): Hellinger PCA of co-occurrences (Lebret and Collobert, 2014)."""
    cooccurrences = torch.zeros(vocab_size, min(vocab_size, _CONTEXT_VOCAB_SIZE))
    for start in range(0, len(captions), 1024):
        batch = captions[start : start + 1024]
        rows = [row for row, caption in enumerate(batch) for _ in caption]
        occurrences = torch.zeros(len(batch), vocab_size)
        occurrences[rows, list(chain.from_iterable(batch))] = 1
        cooccurrences += occurrences.T @ occurrences[:, :_CONTEXT_VOCAB_SIZE]
    sqrt_probabilities = nn.functional.normalize(cooccurrences, p=1).sqrt()
    centered = sqrt_probabilities - sqrt_probabilities.mean(dim=0)
    u, singular_values, _ = torch.linalg.svd(centered, full_matrices=False)
    return nn.functional.pad(u * singular_values, (0, embedding_dim - len(singular_values)))


def build_stages(model: PhraseModel, training_data: TrainingData[Recipe]) -> list[Stage]:
    config = model.config
    vocabulary = model.vocabulary
    sentences_by_image = chunk_captions(training_data, "phrase")
    sentences = list(chain.from_iterable(sentences_by_image))
    phrase_keys = _select_phrases(sentences, config)
    phrase_ids = {key: phrase_id for phrase_id, key in enumerate(phrase_keys, start=_FIRST_PHRASE_ID)}

    def encode_sentence(sentence: list[Chunk]) -> list[int]:
        return [phrase_ids.get(_get_phrase_key(chunk), UNK_TOKEN_ID) for chunk in sentence]

    sequences_by_image = [list(map(encode_sentence, captions)) for captions in sentences_by_image]

    def fit_language_model() -> None:
        """Store the phrases, fit the trigram model and `min_length`, and initialize the phrase embeddings."""
        phrases = [
            (phrase_type, "".join(map(vocabulary.get_surface_form, tokens)))
            for phrase_type, tokens in phrase_keys
        ]
        model.phrases.write_json([("", "")] * _FIRST_PHRASE_ID + phrases)
        sequences = [[*sequence, EOS_TOKEN_ID] for sequence in chain.from_iterable(sequences_by_image)]
        model.language_model.fit(sequences, _NGRAM_ORDER, config.discount)

        lengths = sorted(
            sum(len(chunk.tokens) for chunk in sentence if chunk.chunk_type) for sentence in sentences
        )
        lower_quartile = lengths[len(lengths) // 4]
        model.min_length.fill_(min(max(1, lower_quartile), 3 * _MAX_NOUN_PHRASES))

        word_embeddings = compute_word_embeddings(
            training_data.encode_all_captions(), len(vocabulary), config.hidden_size
        )
        for phrase_id, (_, text) in enumerate(phrases, start=_FIRST_PHRASE_ID):
            token_ids = vocabulary.encode_with_unknown(text)
            model.phrase_embeddings[phrase_id] = word_embeddings[token_ids].mean(dim=0)

    def compute_negative_sampling_loss(batch: Batch) -> StepMetrics:
        scores = model.score_phrases(batch.features)
        is_positive = torch.zeros_like(scores, dtype=torch.bool)
        for row, example_index in enumerate(batch.example_indices):
            is_positive[row, list(chain.from_iterable(sequences_by_image[example_index]))] = True
        is_positive[:, UNK_TOKEN_ID] = False
        rows = is_positive.nonzero()[:, :1]  # (positives, 1)
        negative_ids = torch.randint(
            _FIRST_PHRASE_ID, scores.shape[1], (len(rows), _NEGATIVE_SAMPLE_COUNT), device=rows.device
        )
        negative_scores = scores[rows, negative_ids]
        positive_loss = nn.functional.softplus(-scores[is_positive]).sum()
        negative_loss = nn.functional.softplus(negative_scores).sum()
        return {"loss": (positive_loss + negative_loss) / max(len(rows), 1)}

    parameters = list(model.parameters())
    return [
        FitStage("sentence model", fit_language_model),
        OptimizationStage(
            "phrases", compute_negative_sampling_loss, parameters, training_data, is_pretraining=True
        ),
    ]


def _select_phrases(sentences: list[list[Chunk]], config: PhraseConfig) -> list[tuple[Any, ...]]:
    """Return the keys of the phrase vocabulary, most frequent first."""
    counts = Counter(_get_phrase_key(chunk) for chunk in chain.from_iterable(sentences) if chunk.chunk_type)
    min_count = min(config.min_phrase_count, math.ceil(len(sentences) / 1000))
    most_common = counts.most_common(max(0, config.max_phrases - _FIRST_PHRASE_ID))
    phrase_keys = [key for key, count in most_common if count >= min_count]
    noun_phrase_count = sum(phrase_type == "NP" for phrase_type, _ in phrase_keys)
    if not _MIN_NOUN_PHRASES <= noun_phrase_count < len(phrase_keys):
        raise CutlineError(
            f"phrase needs sentences: the captions must have at least {_MIN_NOUN_PHRASES} distinct noun "
            "phrases, and a verb or prepositional phrase to link them."
        )
    return phrase_keys


def _get_phrase_key(chunk: Chunk) -> tuple[Any, ...]:
    return chunk.chunk_type, chunk.tokens


METHOD = MethodSpec(PhraseModel, Recipe(epochs=6, optimizer="adamw", learning_rate=1e-3), build_stages)
