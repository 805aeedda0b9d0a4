"""`cutline.compare`: score several systems on the same images, and test each against the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from cutline.data.readers import CaptionSource, read_captions
from cutline.errors import CutlineError
from cutline.metrics.corpus import align_corpus
from cutline.metrics.scores import Scores
from cutline.metrics.scoring import ScoringConfig, score_corpus
from cutline.metrics.significance import (
    DEFAULT_RESAMPLE_COUNT,
    ConfidenceInterval,
    bootstrap_scores,
    compute_p_values,
)


@dataclass(frozen=True)
class ScoreDifference:
    """A system's score minus the baseline's."""

    value: float
    interval: ConfidenceInterval
    p_value: float


@dataclass(frozen=True)
class Comparison:
    scores: dict[str, Scores]  # by system, the baseline first
    differences: dict[str, dict[str, ScoreDifference]]  # by system, then by metric; none for the baseline
    signature: str

    @property
    def baseline(self) -> Scores:
        return next(iter(self.scores.values()))


def compare(
    systems: Mapping[str, CaptionSource] | Sequence[str | PathLike[str]],
    references: CaptionSource,
    *,
    resamples: int = DEFAULT_RESAMPLE_COUNT,
    seed: int = 0,
    **options: Any,
) -> Comparison:
    """Score several systems on the images that all of them cover, and test each against the first.

    Args:
        systems: A list of paths to results files, or a dict from system name to results (see
            `cutline.score`). The first system is the baseline.
        references: The reference captions, as for `cutline.score`.
        resamples: The number of resamples for confidence intervals and p-values.
        seed: The random seed for resampling.
        **options: Keyword arguments of `cutline.score`.

    Returns:
        The `scores` of each system, and its `differences` from the baseline by score key.
    """
    named_systems = systems if isinstance(systems, Mapping) else assign_system_names(systems)
    if len(named_systems) < 2:
        raise CutlineError("A comparison needs the results of at least two systems.")
    results = [read_captions(source, "results", name=name) for name, source in named_systems.items()]
    corpus = align_corpus(results, read_captions(references))
    scores = dict(zip(named_systems, score_corpus(corpus, ScoringConfig(**options)), strict=True))

    (_, baseline), *others = scores.items()
    differences = {name: _compute_differences(baseline, other, resamples, seed) for name, other in others}
    return Comparison(scores, differences, f"{baseline.signature}|resamples:{resamples}|seed:{seed}")


def _compute_differences(
    baseline: Scores, system: Scores, resample_count: int, seed: int
) -> dict[str, ScoreDifference]:
    shared_keys = [key for key in baseline.metric_statistics if key in system.metric_statistics]
    baseline_statistics = [baseline.metric_statistics[key] for key in shared_keys]
    system_statistics = [system.metric_statistics[key] for key in shared_keys]
    baseline_samples = bootstrap_scores(baseline_statistics, resample_count, seed)
    system_samples = bootstrap_scores(system_statistics, resample_count, seed)
    p_values = compute_p_values(baseline_statistics, system_statistics, resample_count, seed)
    differences = {}
    for key, p_value in p_values.items():
        interval = ConfidenceInterval.from_samples(system_samples[key] - baseline_samples[key])
        differences[key] = ScoreDifference(system[key] - baseline[key], interval, p_value)
    return differences


def assign_system_names(paths: Sequence[str | PathLike[str]]) -> dict[str, CaptionSource]:
    """Return the paths by unique name: the file stem, else the full path, else the path with a number."""
    if isinstance(paths, str) or not all(isinstance(path, str | PathLike) for path in paths):
        raise CutlineError("`systems` must be a list of paths, or a dict from name to results.")
    for names in ([Path(path).stem for path in paths], list(map(str, paths))):
        if len(set(names)) == len(paths):
            return dict(zip(names, paths, strict=True))
    return {f"{path} ({number})": path for number, path in enumerate(paths, start=1)}
