"""Caption held-out images and score them, from cached features."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from torch import Tensor

from cutline.data.dataset import Example
from cutline.decoding.options import Options
from cutline.metrics.pairs import CandidateReferencePairs
from cutline.models.caption_model import AutoregressiveModel, CaptionModel
from cutline.models.likelihood_scorer import compute_caption_logprobs
from cutline.storage.checkpoint import EvaluationRecord
from cutline.text.ptb import tokenize_lines
from cutline.training.config import Recipe
from cutline.training.distributed import DistributedContext
from cutline.training.rewards import METRICS, compute_metric, tokenize_references

MIN_ROWS_PER_IMAGE = 3
"""The default beam size, so that a greedy batch holds the features of no more images than a beam search."""

_MIN_EARLY_STOPPING_IMAGES = 30
_DEFAULT_EARLY_STOPPING_PATIENCE = 4
_MIN_EFFECTIVE_CAPTION_COUNT = 3
_MAX_RELATIVE_REGRESSION = 0.5  # As a fraction of the initial score.
_MAX_LOG_PERPLEXITY = 700  # `math.exp` overflows above 709.

ReferenceLikelihood = tuple[float, int]
"""The total log-probability of an image's references, and their token count."""


@dataclass(frozen=True)
class Prediction:
    """The generated caption of one image, and the likelihood of its references."""

    caption: str
    likelihood: ReferenceLikelihood


@dataclass(frozen=True)
class ReferenceFreeMetric:
    """Scores captions without references. Higher is better."""

    name: str
    compute_score: Callable[[Sequence[Example], Sequence[str]], float]


def compute_effective_caption_count(captions: Sequence[str]) -> float:
    """Return the effective number of distinct captions: the exponential of their entropy."""
    probabilities = [count / len(captions) for count in Counter(captions).values()]
    return math.exp(-sum(probability * math.log(probability) for probability in probabilities))


def predict_examples(
    model: CaptionModel,
    examples: Sequence[Example],
    read_features: Callable[[Sequence[Example]], Tensor],
    options: Options,
) -> Iterator[Prediction]:
    batch_size = max(1, model.max_decoder_rows // max(options.rows_per_image, MIN_ROWS_PER_IMAGE))
    for start in range(0, len(examples), batch_size):
        batch = examples[start : start + batch_size]
        features = read_features(batch)
        sampling_keys = [int.from_bytes(example.digest[:4]) for example in batch]
        with model.device_config.acquire_compute_lock():
            nbest_lists = model.generate(features, options, sampling_keys)
            likelihoods = compute_likelihoods(model, batch, features)
        for hypotheses, likelihood in zip(nbest_lists, likelihoods, strict=True):
            yield Prediction(model.format_caption(hypotheses[0], options) if hypotheses else "", likelihood)


def compute_perplexity(likelihoods: Sequence[ReferenceLikelihood]) -> dict[str, float]:
    """Return {"perplexity": value} per token, counting EOS, or {} if `likelihoods` has no tokens."""
    total_logprob = sum(logprob for logprob, _ in likelihoods)
    token_count = sum(count for _, count in likelihoods)
    if not token_count:
        return {}
    return {"perplexity": math.exp(min(-total_logprob / token_count, _MAX_LOG_PERPLEXITY))}


def compute_likelihoods(
    model: CaptionModel, examples: Sequence[Example], features: Tensor
) -> list[ReferenceLikelihood]:
    """Return the likelihood of each example's references, or zeros if `model` is not autoregressive."""
    if not (isinstance(model, AutoregressiveModel) and any(example.captions for example in examples)):
        return [(0.0, 0)] * len(examples)
    references_per_image = [
        [[*model.encode_caption(text), model.tokenizer.eos_token_id] for text in example.captions]
        for example in examples
    ]
    token_ids = [reference for references in references_per_image for reference in references]
    image_indices = [index for index, references in enumerate(references_per_image) for _ in references]
    logprobs = iter(compute_caption_logprobs(model, features, token_ids, image_indices).tolist())
    return [
        (sum(islice(logprobs, len(references))), sum(map(len, references)))
        for references in references_per_image
    ]


class Validator:
    """Scores a model on held-out examples, and selects the best record. It decodes greedily, for speed."""

    def __init__(
        self,
        model: CaptionModel,
        examples: Sequence[Example],
        read_features: Callable[[Sequence[Example]], Tensor],
        recipe: Recipe,
        distributed: DistributedContext,
        reference_free_metric: ReferenceFreeMetric | None = None,
    ) -> None:
        examples = [example for example in examples if reference_free_metric or example.captions]
        self.examples = sorted(examples, key=lambda example: example.digest)[: recipe.max_validation_images]
        self._references = tokenize_references(self.examples)
        self._model = model
        self._read_features = read_features
        self._distributed = distributed
        self._reference_free_metric = reference_free_metric

        self._metric_names_by_key = {
            METRICS[name][1]: name for name in ("cider", "bleu", recipe.metric) if name in METRICS
        }
        if reference_free_metric:
            self.metric_keys = [reference_free_metric.name, "variety"]
            self._selection_key = reference_free_metric.name
        else:
            self.metric_keys = [*self._metric_names_by_key, "perplexity"]
            self._selection_key = METRICS[recipe.metric][1] if recipe.metric in METRICS else "perplexity"

        if self.examples and recipe.patience is not None:
            self.early_stopping_patience = recipe.patience
        elif len(self.examples) >= _MIN_EARLY_STOPPING_IMAGES:
            self.early_stopping_patience = _DEFAULT_EARLY_STOPPING_PATIENCE
        else:  # On so few images, the differences between scores are noise.
            self.early_stopping_patience = 0
        self._regression_tolerance = _MAX_RELATIVE_REGRESSION if recipe.patience == 0 else 0

    def evaluate_model(self, max_examples: int | None = None) -> tuple[dict[str, float], list[str]]:
        """Return the scores and the captions of the first `max_examples` examples, or of all."""
        examples = self.examples[:max_examples]
        if not examples:
            return {}, []
        options = self._model.get_default_options().apply_overrides(
            beam=1 if isinstance(self._model, AutoregressiveModel) else None
        )
        local_examples = self._distributed.get_local_shard(examples)
        if self._reference_free_metric:
            local_examples = [replace(example, captions=[]) for example in local_examples]
        local_predictions = predict_examples(
            self._model, local_examples, self._read_features, replace(options, lookahead=0)
        )
        predictions = self._distributed.all_gather_objects(list(local_predictions))
        captions = [prediction.caption for prediction in predictions]

        if self._reference_free_metric:
            metric = self._reference_free_metric
            scores = {
                metric.name: metric.compute_score(examples, captions),
                "variety": compute_effective_caption_count(captions),
            }
        else:
            pairs = CandidateReferencePairs(tokenize_lines(captions), self._references[:max_examples])
            scores = {
                key: compute_metric(name, pairs).compute_corpus_scores()[key]
                for key, name in self._metric_names_by_key.items()
            }
            scores |= compute_perplexity([prediction.likelihood for prediction in predictions])
        return scores, captions

    def has_collapsed(self, record: EvaluationRecord) -> bool:
        """Return whether nearly all images got the same few captions (mode collapse)."""
        threshold = min(_MIN_EFFECTIVE_CAPTION_COUNT, len(self.examples) / 4)
        return record.metrics.get("variety", math.inf) < threshold

    def select_best_record(self, records: Sequence[EvaluationRecord]) -> EvaluationRecord:
        """Return the record whose weights to keep. Collapsed records count only if there are no others.

        With early stopping, it is the record with the best score, and the later one in a tie. Without, it
        is the last record, unless that has regressed from the record of step 0.
        """
        records = [record for record in records if not self.has_collapsed(record)] or records
        if len(records) == 1:
            return records[-1]
        if self.early_stopping_patience:
            return max(
                reversed(records), key=lambda record: _get_selection_score(record, self._selection_key)
            )
        # Even a few images are enough to detect that training has degraded the initial model.
        if records[0].step == 0 and self._has_regressed(records[0], records[-1]):
            return records[0]
        return records[-1]

    def _has_regressed(self, initial: EvaluationRecord, current: EvaluationRecord) -> bool:
        """Return whether both the selection metric and the perplexity are worse, beyond the tolerance."""
        keys = {self._selection_key, "perplexity"} & initial.metrics.keys()
        score_pairs = [
            (_get_selection_score(initial, key), _get_selection_score(current, key)) for key in keys
        ]
        return bool(score_pairs) and all(
            initial_score - current_score > self._regression_tolerance * abs(initial_score)
            for initial_score, current_score in score_pairs
        )


def _get_selection_score(record: EvaluationRecord, key: str) -> float:
    return -record.metrics[key] if key == "perplexity" else record.metrics[key]
