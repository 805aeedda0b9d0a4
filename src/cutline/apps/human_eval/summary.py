"""Summary statistics of ratings. The bootstrap resamples images, since one image's ratings are correlated."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from cutline.apps.human_eval.agreement import compute_agreement_statistics
from cutline.apps.human_eval.flickr8k_annotations import read_expert_annotations
from cutline.apps.human_eval.questions import QUESTIONS, Question, RatedCaption
from cutline.apps.human_eval.store import Ratings, is_database, read_study
from cutline.metrics.arrays import FloatArray
from cutline.metrics.significance import (
    DEFAULT_RESAMPLE_COUNT,
    ConfidenceInterval,
    bootstrap_scores,
    compute_p_values,
)
from cutline.metrics.statistics import MetricStatistics

RatingsByImage = dict[str, list[RatedCaption]]


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None  # The 95% confidence interval, or None if there is only one image.
    high: float | None = None

    @classmethod
    def from_samples(cls, value: float, samples: FloatArray) -> "Estimate":
        finite_samples = samples[np.isfinite(samples)]
        if len(finite_samples) == 0:
            return cls(value)
        return cls(value, *ConfidenceInterval.from_samples(finite_samples))


@dataclass(frozen=True)
class SystemSummary:
    """The field names of this and the other summaries are the keys of the JSON report."""

    name: str
    captions: int
    ratings: int
    mean: Estimate
    difference: Estimate | None
    """The difference from the first system's mean, on the images that both have."""
    p: float | None
    """The p-value of `difference`."""
    at_least: list[tuple[float, float]] | None
    """Pairs of a threshold and the fraction of captions whose mean score is at least that threshold."""


@dataclass(frozen=True)
class Agreement:
    captions: int
    """The number of captions that have at least two answers."""
    same: float
    """The fraction of answer pairs that are equal."""
    alpha: Estimate | None


@dataclass(frozen=True)
class QuestionSummary:
    name: str
    systems: list[SystemSummary]
    agreement: Agreement | None


def read_ratings(path: Path) -> Ratings:
    return read_study(path) if is_database(path) else read_expert_annotations(path)


def summarize_ratings(ratings: Ratings) -> list[QuestionSummary]:
    """Return a summary of each question that has answers."""
    summaries = []
    for question in reversed(QUESTIONS.values()):
        captions = [caption for caption in ratings.rated_captions if caption.question is question]
        if not captions:
            continue
        ratings_by_system = {
            name: _group_by_image(caption for caption in captions if name in caption.systems)
            for name in ratings.systems
        }
        # Flickr8k, which names no raters, has groups of captions instead of systems to compare.
        baseline_ratings = ratings_by_system[ratings.systems[0]] if ratings.answer_counts_by_rater else {}
        systems = [
            _summarize_system(name, system_ratings, baseline_ratings, question)
            for name, system_ratings in ratings_by_system.items()
            if system_ratings
        ]
        summaries.append(QuestionSummary(question.name, systems, _compute_agreement(captions, question)))
    return summaries


def _summarize_system(
    name: str, system_ratings: RatingsByImage, baseline_ratings: RatingsByImage, question: Question
) -> SystemSummary:
    captions = [caption for image_captions in system_ratings.values() for caption in image_captions]
    difference, p_value = _compare_with_baseline(system_ratings, baseline_ratings)
    at_least = None
    if question.min_positive_answer is None:
        scores = np.array([_compute_caption_score(caption) for caption in captions])
        thresholds = np.union1d(scores, list(question.choices)).tolist()
        at_least = [(threshold, float(np.mean(scores >= threshold))) for threshold in thresholds]
    statistics = _compute_mean_statistics(list(system_ratings.values()))
    return SystemSummary(
        name=name,
        captions=len(captions),
        ratings=sum(len(caption.answers) for caption in captions),
        mean=Estimate.from_samples(*_bootstrap_metric(statistics, "mean")),
        difference=difference,
        p=p_value,
        at_least=at_least,
    )


def _compare_with_baseline(
    system_ratings: RatingsByImage, baseline_ratings: RatingsByImage
) -> tuple[Estimate | None, float | None]:
    """Return the paired difference of the means and its p-value. Both need two images in common."""
    common_images = [image for image in system_ratings if image in baseline_ratings]
    if system_ratings is baseline_ratings or len(common_images) < 2:
        return None, None
    baseline_statistics = _compute_mean_statistics([baseline_ratings[image] for image in common_images])
    system_statistics = _compute_mean_statistics([system_ratings[image] for image in common_images])
    baseline_mean, baseline_samples = _bootstrap_metric(baseline_statistics, "mean")
    system_mean, system_samples = _bootstrap_metric(system_statistics, "mean")
    difference = Estimate.from_samples(system_mean - baseline_mean, system_samples - baseline_samples)
    p_values = compute_p_values([baseline_statistics], [system_statistics], DEFAULT_RESAMPLE_COUNT, seed=0)
    return difference, p_values["mean"]


def _compute_agreement(rated_captions: Sequence[RatedCaption], question: Question) -> Agreement | None:
    """Return None if no caption has two answers."""
    captions = [caption for caption in rated_captions if len(caption.answers) > 1]
    if not captions:
        return None
    answers_by_image = (
        [caption.answers for caption in image_captions]
        for image_captions in _group_by_image(captions).values()
    )
    statistics = compute_agreement_statistics(answers_by_image, len(question.choices))
    alpha = Estimate.from_samples(*_bootstrap_metric(statistics, "alpha"))
    return Agreement(
        captions=len(captions),
        same=statistics.compute_corpus_scores()["same"],
        alpha=None if math.isnan(alpha.value) else alpha,
    )


def _compute_caption_score(rated_caption: RatedCaption) -> float:
    """Return the mean answer, or the fraction of positive answers, so that every caption has equal weight."""
    threshold = rated_caption.question.min_positive_answer
    if threshold is None:
        return fmean(rated_caption.answers)
    return fmean(answer >= threshold for answer in rated_caption.answers)


def _compute_mean_statistics(ratings_by_image: Sequence[Sequence[RatedCaption]]) -> MetricStatistics:
    return MetricStatistics.from_ratio(
        "mean",
        [sum(map(_compute_caption_score, image)) for image in ratings_by_image],
        list(map(len, ratings_by_image)),
    )


def _bootstrap_metric(statistics: MetricStatistics, metric_name: str) -> tuple[float, FloatArray]:
    """Return the score and its bootstrap samples, which are empty for a single image.

    The seed is fixed, so the samples of two systems on the same images are paired.
    """
    samples = np.empty(0)
    if len(statistics.values) > 1:
        samples = bootstrap_scores([statistics], DEFAULT_RESAMPLE_COUNT, seed=0)[metric_name]
    return statistics.compute_corpus_scores()[metric_name], samples


def _group_by_image(rated_captions: Iterable[RatedCaption]) -> RatingsByImage:
    ratings_by_image: RatingsByImage = {}
    for caption in rated_captions:
        ratings_by_image.setdefault(caption.image, []).append(caption)
    return ratings_by_image
