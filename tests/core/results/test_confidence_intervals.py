import numpy as np
import pytest
from scipy import stats

from hwctl.core.results.confidence_intervals import ConfidenceInterval, compute_interval, compute_paired_difference


def test_paired_difference_matches_scipy_paired_t_test():
    samples, reference_samples = np.random.default_rng(0).normal(size=(2, 9)).tolist()
    interval = compute_paired_difference(samples, reference_samples)
    expected_interval = stats.ttest_rel(samples, reference_samples).confidence_interval()
    assert interval.mean - interval.ci95 == pytest.approx(expected_interval.low)
    assert interval.mean + interval.ci95 == pytest.approx(expected_interval.high)


def test_interval_with_unbounded_sample_is_none():
    assert compute_interval([1.0, None, 2.0]) == ConfidenceInterval(None, None)
