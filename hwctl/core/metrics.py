"""Additive measurements, which let the steps of a run be merged without loss."""

import math
from itertools import accumulate, zip_longest
from typing import Any, Self

from msgspec import Struct, structs

MetricSummary = dict[str, float | None]
"""Metric values by name. A value is None if it is unbounded or there were no samples."""

HISTOGRAM_MIN_VALUE = 1e-6
"""The lower edge of bucket 0, which also counts all smaller values."""
BUCKETS_PER_OCTAVE = 16
"""The number of histogram buckets between a value and its double."""
BUCKET_COUNT = 50 * BUCKETS_PER_OCTAVE
"""The number of histogram buckets. The last one also counts all larger values."""


def get_bucket_index(value: float) -> int:
    """Find the index of the `Histogram` bucket that contains `value`. The simulators also compile this with numba.

    Args:
        value: A measurement, such as a latency in seconds.

    Returns:
        An index from 0 to `BUCKET_COUNT - 1`.
    """
    return min(int(math.log2(max(value / HISTOGRAM_MIN_VALUE, 1.0)) * BUCKETS_PER_OCTAVE), BUCKET_COUNT - 1)


class Histogram(Struct, frozen=True):
    """A histogram with logarithmic buckets: each edge is 4.4% above the previous one. `+` merges two histograms."""

    first: int = 0
    """The index of the bucket that `counts[0]` belongs to."""
    counts: list[int] = []
    """The number of samples in each consecutive bucket."""

    def __add__(self, other: Histogram) -> Histogram:
        if not self.counts:
            return other
        if not other.counts:
            return self
        lower_histogram, upper_histogram = (self, other) if self.first <= other.first else (other, self)
        aligned_counts = [0] * (upper_histogram.first - lower_histogram.first) + upper_histogram.counts
        return Histogram(lower_histogram.first, _add_values(lower_histogram.counts, aligned_counts))

    def compute_quantile(self, fraction: float) -> float | None:
        """Estimate a quantile of the samples, by interpolating within the bucket that contains the quantile.

        Args:
            fraction: The quantile from 0 to 1, such as 0.99 for the 99th percentile.

        Returns:
            The estimate in the unit of the samples, or None if the histogram is empty.
        """
        target_rank = fraction * sum(self.counts)
        for bucket_offset, (sample_count, cumulative_count) in enumerate(
            zip(self.counts, accumulate(self.counts), strict=True)
        ):
            if sample_count and cumulative_count >= target_rank:
                fractional_bucket_index = (
                    self.first + bucket_offset + 1 - (cumulative_count - target_rank) / sample_count
                )
                return HISTOGRAM_MIN_VALUE * math.pow(2, fractional_bucket_index / BUCKETS_PER_OCTAVE)
        return None


class Tally(Struct, frozen=True):
    """The base class for the raw counters of one or more steps, from which `summary` derives the metrics.

    A domain's subclass declares the fields and defines `summary`. `+` adds two tallies field by field, so each field
    must be a number, a `Histogram`, a list of numbers or a dictionary of numbers.
    """

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(_add_values, structs.astuple(self), structs.astuple(other), strict=True))

    def summary(self) -> MetricSummary:
        """Compute the metrics that users see, such as means and percentiles, from this tally's counters.

        Every subclass must override this method. The default raises `NotImplementedError`.

        Returns:
            The metric values by name. A value is None if it is unbounded or there were no samples.
        """
        raise NotImplementedError


def _add_values(left: Any, right: Any) -> Any:
    """Return the sum of two values of the same `Tally` field.

    Dicts are added key by key. Lists are added element by element, and the shorter list is padded with zeros.
    """
    if type(left) is dict:
        return {key: value + right[key] for key, value in left.items()}
    if type(left) is list:
        return [left_item + right_item for left_item, right_item in zip_longest(left, right, fillvalue=0)]
    return left + right
