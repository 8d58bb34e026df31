import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwctl.core.metrics import Histogram, get_bucket_index


@given(st.lists(st.floats(1e-5, 1e4), min_size=1), st.sampled_from([0.5, 0.99]))
def test_merged_histogram_quantile_matches_numpy_within_one_bucket(values, fraction):
    merged_histogram = sum((Histogram(get_bucket_index(value), [1]) for value in values), Histogram())
    expected_quantile = np.quantile(values, fraction, method="inverted_cdf")
    assert merged_histogram.compute_quantile(fraction) == pytest.approx(expected_quantile, rel=0.045)
