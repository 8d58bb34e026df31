"""Sample means with 95% confidence intervals."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from msgspec import Struct


class ConfidenceInterval(Struct, frozen=True):
    """A sample mean with its 95% confidence interval."""

    mean: float | None
    """The mean, or None if any sample was None because its metric was unbounded or had no data."""
    ci95: float | None
    """The half-width of the 95% Student's t interval, or None if there is only one sample or `mean` is None."""


def compute_interval(samples: Sequence[float | None]) -> ConfidenceInterval:
    """Return the mean of `samples` with its 95% Student's t interval.

    With one sample, `ci95` is None. If any sample is None, both `mean` and `ci95` are None.
    """
    from scipy.special import stdtrit  # slow to import, and most commands only read intervals that are stored

    defined_samples = [sample for sample in samples if sample is not None]
    if len(defined_samples) < len(samples):
        return ConfidenceInterval(None, None)
    if len(defined_samples) == 1:
        return ConfidenceInterval(defined_samples[0], None)
    mean = fmean(defined_samples)
    t_quantile = float(stdtrit(len(defined_samples) - 1, 0.975))
    return ConfidenceInterval(mean, t_quantile * stdev(defined_samples) / math.sqrt(len(defined_samples)))


def compute_paired_difference(samples: Sequence[float | None], reference: Sequence[float | None]) -> ConfidenceInterval:
    """Return the confidence interval of `samples - reference`. The elements are paired by index."""
    return compute_interval(subtract_samples(samples, reference))


def subtract_samples(samples: Sequence[float | None], reference: Sequence[float | None]) -> list[float | None]:
    """Return `samples` minus `reference` element by element, with None where either element is None."""
    return [
        None if sample is None or reference_sample is None else sample - reference_sample
        for sample, reference_sample in zip(samples, reference, strict=True)
    ]


def compute_crossed_interval(rows: Sequence[Sequence[float | None]]) -> ConfidenceInterval:
    """Return the mean of the table `rows`, with a 95% confidence interval for the variation between all seeds.

    The table has a row per training seed and a column per run seed. One half-width `a` is computed from the column
    means, and another half-width `b` from the row means. The result's half-width is `sqrt(a**2 + b**2)`.

    With a single row, the half-width is `a`. If any value is None, both `mean` and `ci95` are None.
    """
    run_interval = compute_interval([compute_interval(column).mean for column in zip(*rows, strict=True)])
    if len(rows) == 1 or run_interval.mean is None:
        return run_interval
    training_interval = compute_interval([compute_interval(row).mean for row in rows])
    return ConfidenceInterval(run_interval.mean, math.hypot(run_interval.ci95 or 0, training_interval.ci95 or 0))
