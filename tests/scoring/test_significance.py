import numpy as np
import pytest

import cutline
from cutline.metrics.significance import ConfidenceInterval, bootstrap_scores, compute_p_values
from cutline.metrics.statistics import MetricStatistics


def create_mean_statistics(values):
    return [MetricStatistics.from_ratio("mean", values)]


def test_bootstrap_interval_of_mean_is_about_two_standard_errors():
    values = np.random.default_rng(0).normal(size=2500)
    low, high = ConfidenceInterval.from_samples(
        bootstrap_scores(create_mean_statistics(values), 2000, seed=0)["mean"]
    )
    margin = 1.96 * values.std() / 50
    assert (low, high) == pytest.approx((values.mean() - margin, values.mean() + margin), abs=0.1 * margin)


def test_p_value_of_five_wins_matches_sign_test():
    assert compute_p_values(
        create_mean_statistics(np.zeros(5)), create_mean_statistics(np.ones(5)), 20_000, seed=0
    )["mean"] == pytest.approx(2 / 32, abs=0.005)


def test_p_value_has_five_percent_false_positive_rate():
    trials = np.random.default_rng(0).random((400, 2, 30))
    p_values = [
        compute_p_values(create_mean_statistics(first), create_mean_statistics(second), 199, seed)["mean"]
        for seed, (first, second) in enumerate(trials)
    ]
    assert 0.02 < np.mean(np.array(p_values) <= 0.05) < 0.08


def test_compare_detects_small_gain_despite_overlapping_intervals():
    words = [f"w{index}" for index in range(40)]
    correct_word_counts = np.random.default_rng(0).integers(2, 38, size=30)
    systems = {
        name: [" ".join(words[: count + gain]) for count in correct_word_counts]
        for name, gain in (("old", 0), ("new", 1))
    }
    comparison = cutline.compare(
        systems | {"same": systems["old"]}, [" ".join(words)] * 30, metrics=["rouge"]
    )

    old, new, _ = (scores.intervals()["ROUGE_L"] for scores in comparison.scores.values())
    assert new.low < old.high
    gain, no_difference = comparison.differences["new"]["ROUGE_L"], comparison.differences["same"]["ROUGE_L"]
    assert 0 < gain.interval.low < gain.value < gain.interval.high
    assert gain.p_value < 0.002
    assert (no_difference.value, no_difference.interval, no_difference.p_value) == (0, (0, 0), 1)


def test_compare_uses_images_shared_by_all_systems():
    references = {1: "a fox", 2: "an owl", 3: "a hen"}
    comparison = cutline.compare({"full": references, "part": {3: "a hen", 1: "a fox"}}, references)
    assert comparison.scores["full"] == comparison.scores["part"]
    assert comparison.baseline.images == ["1", "3"]
    assert comparison.baseline.notes[0].startswith("part: No caption for 1 of")
