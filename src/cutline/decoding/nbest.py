"""Rank and deduplicate finished hypotheses into an n-best list."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from cutline.decoding.constraints import Constraint, create_constraints, create_keyword_constraint
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.decoding.options import Options
from cutline.text.sentences import count_words, split_sentences

# The weight of the mean log-probability per token in the MBR score. The similarity has weight 1.
_FLUENCY_WEIGHT = 0.05


def select_nbest(hypotheses: Iterable[Hypothesis], options: Options) -> list[Hypothesis]:
    """Return up to `options.n` distinct hypotheses, best first, with finished ones before truncated ones."""
    ranked = sorted(
        hypotheses,
        key=lambda hypothesis: (
            hypothesis.status is HypothesisStatus.TRUNCATED,
            -hypothesis.compute_score(options.length_penalty),
        ),
    )
    best_by_text: dict[str, Hypothesis] = {}
    for hypothesis in ranked:
        best_by_text.setdefault(hypothesis.normalized_text, hypothesis)
    return list(best_by_text.values())[: options.n]


def rerank_by_score(
    hypotheses: Sequence[Hypothesis], rerank_scores: Iterable[float], options: Options
) -> list[Hypothesis]:
    """Return the n-best list by `rerank_scores`, which has a score for each of `hypotheses`."""
    return select_nbest(_assign_scores(hypotheses, rerank_scores), options)


def rerank_by_mbr(
    hypotheses: Sequence[Hypothesis], samples: Sequence[Hypothesis], options: Options
) -> list[Hypothesis]:
    """Return the n-best list by mean n-gram similarity to `samples` from the model.

    This is minimum Bayes risk (MBR) decoding (Kumar and Byrne, 2004). An outlier matches few samples.
    """
    mean_weights: defaultdict[tuple[int, ...], float] = defaultdict(float)
    for sample in samples:
        for ngram, weight in _compute_ngram_weights(sample.token_ids):
            mean_weights[ngram] += weight / len(samples)
    scores = []
    for hypothesis in hypotheses:
        ngram_weights = _compute_ngram_weights(hypothesis.token_ids)
        similarity = sum(weight * mean_weights[ngram] for ngram, weight in ngram_weights)
        scores.append(similarity + _FLUENCY_WEIGHT * hypothesis.compute_score(length_penalty=1))
    return rerank_by_score(hypotheses, scores, options)


def _compute_ngram_weights(token_ids: Sequence[int]) -> Iterator[tuple[tuple[int, ...], float]]:
    """Yield each distinct unigram and bigram with its weight. The weights form a unit vector.

    The log of the token id approximates IDF, since vocabularies give rarer tokens higher ids.
    """
    for ngrams in (zip(token_ids), pairwise(token_ids)):
        weights = {ngram: math.log(2 + max(ngram)) for ngram in ngrams}
        norm = math.sqrt(2) * math.hypot(*weights.values())
        for ngram, weight in weights.items():
            yield ngram, weight / norm


def filter_and_rank(
    hypotheses: Sequence[Hypothesis], rerank_scores: Iterable[float], options: Options
) -> list[Hypothesis]:
    """Return the n-best list by `rerank_scores`, of the `hypotheses` that satisfy `options`.

    This is for captions that did not come from the search, so no constraint has been applied to them.
    """
    constraints: list[Constraint] = [
        *create_constraints(options),
        create_keyword_constraint(options.keyword_groups),
        lambda caption: count_words(caption.text) <= options.max_length,
        lambda caption: not options.sentences or len(split_sentences(caption.text)) <= options.sentences,
    ]
    allowed_hypotheses = [
        hypothesis
        for hypothesis in _assign_scores(hypotheses, rerank_scores)
        if all(is_allowed(hypothesis) for is_allowed in constraints)
    ]
    return select_nbest(allowed_hypotheses, options)


def _assign_scores(hypotheses: Sequence[Hypothesis], rerank_scores: Iterable[float]) -> list[Hypothesis]:
    return [
        hypothesis._replace(rerank_score=score)
        for hypothesis, score in zip(hypotheses, rerank_scores, strict=True)
    ]


def create_text_hypothesis(text: str) -> Hypothesis:
    """Return a finished hypothesis with no tokens and a NaN `logprob`, for text from no language model."""
    return Hypothesis(0, (), text, math.nan, HypothesisStatus.FINISHED)
