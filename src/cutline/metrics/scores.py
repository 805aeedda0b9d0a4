"""The result of scoring one system."""

from functools import cached_property
from typing import Any

from cutline.metrics.significance import DEFAULT_RESAMPLE_COUNT, ConfidenceInterval, bootstrap_scores
from cutline.metrics.statistics import MetricStatistics


class Scores(dict[str, float]):
    """Corpus scores with coco-caption's keys and scale, plus the per-image statistics behind them."""

    def __init__(self, images: list[str], captions: list[str], failed: list[str], notes: list[str]) -> None:
        super().__init__()
        self.images = images
        self.captions = captions
        self.failed = failed  # images with an error instead of a caption
        self.missing: list[str] = []  # references that have no result
        self.notes = notes  # warnings about skipped images and metrics
        self.signature = ""
        self.metric_statistics: dict[str, MetricStatistics] = {}  # by each metric's first score key
        self.invented_objects: list[list[str]] | None = None

    def add_statistics(self, *metric_statistics: MetricStatistics) -> None:
        for statistics in metric_statistics:
            values = statistics.compute_corpus_scores()
            self.metric_statistics[next(iter(values))] = statistics
            self.update(values)

    @cached_property
    def per_image(self) -> dict[str, dict[str, Any]]:
        """Each image's caption and scores, by its id or file name."""
        columns: dict[str, list[Any]] = {"caption": self.captions}
        for statistics in self.metric_statistics.values():
            columns |= {name: values.tolist() for name, values in statistics.compute_image_scores().items()}
        if self.invented_objects is not None:
            columns["invented_objects"] = self.invented_objects
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return dict(zip(self.images, rows, strict=True))

    def intervals(
        self, resamples: int = DEFAULT_RESAMPLE_COUNT, seed: int = 0
    ) -> dict[str, ConfidenceInterval]:
        """Return 95% bootstrap confidence intervals by score key.

        CIDEr keeps the document frequencies of the whole corpus.

        Args:
            resamples: The number of bootstrap resamples.
            seed: The random seed for resampling.
        """
        samples = bootstrap_scores(list(self.metric_statistics.values()), resamples, seed)
        return {name: ConfidenceInterval.from_samples(values) for name, values in samples.items()}
