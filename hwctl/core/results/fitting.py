"""The interface of a domain's calibration, and the estimators that the domains share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from hwctl.core.backend import Event
from hwctl.core.config.rig import Rig
from hwctl.core.jit.arrays import FloatArray
from hwctl.core.loop import AnyStepRecord

_MAX_LAG_COUNT = 60
_SIGNIFICANCE_THRESHOLD = 3.0
"""The number of standard errors by which an autocorrelation must exceed zero to be significant."""


@dataclass(frozen=True)
class RecordedRun:
    """The first steps and the events of a run, held in memory for calibration."""

    rig: Rig
    seed: int
    step_records: list[AnyStepRecord]
    """At least one record, each with a span of 1."""
    events: list[Event]

    @cached_property
    def total_metrics(self) -> Any:
        """The sum of the metrics of all steps, as the domain's `Tally`."""
        return reduce(add, (record.metrics for record in self.step_records))

    @property
    def duration_s(self) -> float:
        """The time in seconds at the end of the last step."""
        return self.step_records[-1].time_s


class FitResult(NamedTuple):
    """The result of a domain's calibration function: the fitted rig, and notes on what could not be measured."""

    rig: Rig
    """The rig with fitted parameters."""
    notes: list[str]
    """Messages about the parameters that could not be measured."""
    reproduces_demand: bool
    """Whether `rig` generates the recorded run's tasks again when it is given that run's seed."""
    unspecified_keys: frozenset[str] = frozenset()
    """The dotted keys that the original rig did not set. The calibration reports each as a change from None."""


SimulateFunction = Callable[[Rig, int], RecordedRun]
"""A function that simulates the recorded agent on a rig with a seed, for the length of the recorded run."""
FitFunction = Callable[[RecordedRun, SimulateFunction], FitResult]
"""A domain's calibration, which fits a rig's parameters to a recorded run."""


class RateFluctuation(NamedTuple):
    """The fitted parameters of a randomly fluctuating rate: its relative variance and its correlation time."""

    variance: float
    """The variance of the rate divided by its squared mean."""
    correlation_time_s: float
    """The lag in seconds over which the autocorrelation falls by a factor of e."""


def round_significant(value: float) -> float:
    """Round `value` to four significant digits."""
    return float(f"{value:.4g}")


def estimate_random_effects(declared: FloatArray, measured: FloatArray, errors: FloatArray) -> FloatArray:
    """Estimate true values from noisy measurements, with DerSimonian and Laird's random-effects model.

    Each log ratio `log(measured / declared)` is shrunk towards `m`, the weighted mean of all log ratios. The shrinkage
    is stronger for a measurement with a larger error. It is weaker if the ratios vary more than `errors` can explain.
    The estimate of a value without a measurement is `declared * exp(m)`.

    Args:
        declared: The values in the rig.
        measured: The measured values.
        errors: The relative standard errors of `measured`, which are infinite where nothing was measured.

    Returns:
        One estimate per value, or `declared` if nothing was measured.
    """
    is_measured = np.isfinite(errors)
    if not is_measured.any():
        return declared
    log_ratios = np.log(measured[is_measured] / declared[is_measured])
    measurement_variances = np.maximum(errors[is_measured], 1e-6) ** 2
    inverse_variance_weights = 1 / measurement_variances
    cochran_q = inverse_variance_weights @ (log_ratios - np.average(log_ratios, weights=inverse_variance_weights)) ** 2
    weight_scale = max(
        inverse_variance_weights.sum()
        - inverse_variance_weights @ inverse_variance_weights / inverse_variance_weights.sum(),
        1e-12,
    )
    between_value_variance = max(cochran_q - len(log_ratios) + 1, 0) / weight_scale
    log_factors = np.full(
        len(declared), np.average(log_ratios, weights=1 / (measurement_variances + between_value_variance))
    )
    reliability_ratios = between_value_variance / (between_value_variance + measurement_variances)
    log_factors[is_measured] += reliability_ratios * (log_ratios - log_factors[is_measured])
    return np.asarray(declared * np.exp(log_factors))


def fit_autocorrelation(amounts: FloatArray, window_s: float, poisson: bool) -> RateFluctuation | None:
    """Estimate the variance and correlation time of the fluctuating rate behind a time series of counts.

    The rate's autocorrelation is assumed to decay exponentially with the lag.

    Args:
        amounts: The counts, with a row per time window and a column per source.
        window_s: The length of a window in seconds.
        poisson: Whether `amounts` are Poisson counts, whose sampling noise is known. Otherwise the variance at lag 0
            carries no information about the rate, and is ignored.

    Returns:
        The fitted parameters, or None if there are too few windows or the rates show no significant variation.
    """
    source_means = amounts.mean(axis=0)
    is_source_active = source_means > 0
    normalised_deviations = (amounts - source_means)[:, is_source_active] / np.sqrt(source_means[is_source_active])
    lags = np.arange(0 if poisson else 1, min(len(amounts) // 3, _MAX_LAG_COUNT))
    if len(lags) < 3 or not normalised_deviations.size:
        return None
    covariances = np.array(
        [
            (normalised_deviations[lag:] * normalised_deviations[: len(normalised_deviations) - lag]).mean()
            for lag in lags
        ]
    )
    covariances -= lags == 0  # removes the Poisson noise, which has a variance of 1 after normalisation
    # Each row is a candidate correlation time, expressed as a decay rate per window. Its template is the covariance
    # between the rate's means over two windows, at each lag.
    decay_rates = 1 / np.geomspace(0.25, len(amounts) / 2, 200)[:, None]
    same_window_term = 2 * (decay_rates + np.expm1(-decay_rates))
    cross_window_term = np.expm1(-decay_rates) ** 2 * np.exp(-decay_rates * (lags - 1))
    covariance_templates = np.where(lags == 0, same_window_term, cross_window_term) / decay_rates**2
    template_norms = np.linalg.norm(covariance_templates, axis=1)
    projections = covariance_templates @ covariances / template_norms
    best_template_index = np.argmax(projections)
    noise_variance = 1.0 if poisson else normalised_deviations.var()
    if (
        projections[best_template_index]
        <= _SIGNIFICANCE_THRESHOLD * noise_variance * (2 / normalised_deviations.size) ** 0.5
    ):
        return None
    return RateFluctuation(
        variance=float(
            projections[best_template_index]
            / template_norms[best_template_index]
            / source_means[is_source_active].mean()
        ),
        correlation_time_s=float(window_s / decay_rates[best_template_index, 0]),
    )
