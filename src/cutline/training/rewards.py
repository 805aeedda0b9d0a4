"""Caption metrics, used as rewards and as validation scores."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from cutline.data.dataset import Example
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.errors import CutlineError
from cutline.metrics.bleu import compute_bleu
from cutline.metrics.cider import CiderReward, compute_cider
from cutline.metrics.meteor import compute_meteor
from cutline.metrics.pairs import CandidateReferencePairs
from cutline.metrics.rouge import compute_rouge_l
from cutline.metrics.statistics import MetricStatistics, MetricUnavailableError
from cutline.text.ptb import tokenize_lines
from cutline.training.dataloader import Batch

METRICS: dict[str, tuple[Callable[[CandidateReferencePairs], MetricStatistics], str]] = {
    "cider": (compute_cider, "CIDEr"),
    "bleu": (compute_bleu, "Bleu_4"),
    "rouge": (compute_rouge_l, "ROUGE_L"),
    "meteor": (compute_meteor, "METEOR"),
}
"""Maps a metric's name to its function and to the key of its main score."""


def compute_metric(metric: str, pairs: CandidateReferencePairs) -> MetricStatistics:
    try:
        return METRICS[metric][0](pairs)
    except MetricUnavailableError as error:
        raise CutlineError(f"{metric} cannot be computed: {error}.") from error


def tokenize_references(examples: Sequence[Example]) -> list[list[str]]:
    lines = iter(tokenize_lines(caption for example in examples for caption in example.captions))
    return [list(islice(lines, len(example.captions))) for example in examples]


class MetricReward:
    """A `RewardFunction` that scores captions against their references. CIDEr-D counts EOS as a word."""

    def __init__(self, examples: Sequence[Example], metric: str) -> None:
        self._metric = metric
        self._references = tokenize_references(examples)
        self._cider = CiderReward(self._references) if metric == "cider" else None

    def __call__(self, captions: Sequence[Hypothesis], image_indices: Sequence[int], batch: Batch) -> Tensor:
        candidates = tokenize_lines(caption.text for caption in captions)
        if self._cider:
            example_indices = np.array(batch.example_indices)[np.array(image_indices)]
            finished = [caption.status is HypothesisStatus.FINISHED for caption in captions]
            return torch.tensor(self._cider(candidates, example_indices, finished)).float()
        references = [self._references[index] for index in batch.example_indices]
        pairs = CandidateReferencePairs(candidates, references, np.array(image_indices))
        _, score_key = METRICS[self._metric]
        return torch.tensor(compute_metric(self._metric, pairs).compute_image_scores()[score_key]).float()
