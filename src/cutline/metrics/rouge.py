"""ROUGE-L (Lin, 2004) as in coco-caption: precision and recall are each maximized over the references."""

from collections.abc import Sequence

from cutline.metrics.pairs import CandidateReferencePairs
from cutline.metrics.statistics import MetricStatistics

_BETA_SQUARED = 1.2**2


def compute_rouge_l(pairs: CandidateReferencePairs) -> MetricStatistics:
    images = zip(pairs.candidates, pairs.image_indices.tolist(), strict=True)
    return MetricStatistics.from_ratio(
        "ROUGE_L", [_score_candidate(line, pairs.references[image]) for line, image in images]
    )


def _score_candidate(candidate: str, references: Sequence[str]) -> float:
    # Only in ROUGE-L does coco-caption treat a token with a no-break space, such as "2 1/2", as one word.
    words = candidate.split(" ")
    position_masks: dict[str, int] = {}
    for position, word in enumerate(words):
        position_masks[word] = position_masks.get(word, 0) | 1 << position
    full_mask = (1 << len(words)) - 1

    max_lcs_length = 0
    recall = 0.0
    for reference in references:
        reference_words = reference.split(" ")
        # The bit-parallel LCS of Crochemore et al. (2001): a 0 bit marks each increment in the DP row.
        row = full_mask
        for mask in filter(None, map(position_masks.get, reference_words)):
            hits = row & mask
            row = (row + hits) | (row - hits)
        lcs_length = len(words) - (row & full_mask).bit_count()
        max_lcs_length = max(max_lcs_length, lcs_length)
        recall = max(recall, lcs_length / len(reference_words))

    if not max_lcs_length:
        return 0.0
    precision = max_lcs_length / len(words)
    return (1 + _BETA_SQUARED) * precision * recall / (recall + _BETA_SQUARED * precision)
