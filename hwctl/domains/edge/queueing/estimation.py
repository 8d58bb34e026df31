"""The estimation of each node's arrival and service rates from noisy counts.

A rate is an event count divided by the time in which the events were counted (the exposure). Both decay exponentially,
which smooths the estimate while the rate is constant. Two CUSUM tests detect a rise or a fall by a factor of 1.5. When
one detects a change, the estimate restarts from the counts since the change point.
"""

import math

import numpy as np

from hwctl.core.jit.arrays import FloatArray, RecordArray, make_record_dtype
from hwctl.core.jit.kernel import kernel
from hwctl.domains.edge.types import Cluster

ARRIVAL_TIME_CONSTANT_S = 30.0
"""The forgetting time constant of an arrival rate, in elapsed time."""
SERVICE_TIME_CONSTANT_S = 120.0
"""The forgetting time constant of a service rate, in busy time."""
MIN_EFFECTIVE_EVENT_COUNT = 200.0
"""At low rates, forgetting is slowed so that an estimate averages over at least this many events."""
PRIOR_EVENT_COUNT = 60.0
"""The weight of a rate that the rig declares, as a number of observed tasks."""
_PLACEHOLDER_EVENT_COUNT = 1e-9
"""The weight of a service rate that the rig does not declare (`Node.guessed`), as a number of observed tasks."""
CUSUM_RATE_RATIO = 1.5
"""The factor by which the rate rises or falls under the alternative hypothesis of a CUSUM test."""
CUSUM_THRESHOLD = 6.0
"""The log-likelihood ratio above which a CUSUM test reports a change."""

_CUSUM_STATE = make_record_dtype(float_fields="log_likelihood_ratio event_count exposure_s")
"""A test's statistic, and the counts since the statistic was last zero."""
_RATE_STATE = np.dtype(
    [("event_count", np.float64), ("exposure_s", np.float64), ("rise_test", _CUSUM_STATE), ("fall_test", _CUSUM_STATE)]
)
_NODE_STATE = np.dtype(
    [("arrival", _RATE_STATE), ("service", _RATE_STATE), ("scv", np.float64), ("scv_event_count", np.float64)]
)

# The rows of the array of estimates, and their field names in an Observation.
_ARRIVAL_RATE = 0
_ARRIVAL_ERROR = 1
_SERVICE_RATE = 2
_SERVICE_ERROR = 3
_SERVICE_SCV = 4
_FIELD_NAMES = ("arrival_rate", "arrival_error", "service_rate", "service_error", "service_scv")


class RateEstimator:
    """An online estimator of each node's arrival and service rates. The rates that the rig declares are its prior."""

    def __init__(self, cluster: Cluster) -> None:
        self._node_states = np.zeros(len(cluster.nodes), _NODE_STATE)
        arrival_rates = np.array([node.arrival_rate for node in cluster.nodes], float)
        arrival_states = self._node_states["arrival"]
        min_arrival_rate = (
            PRIOR_EVENT_COUNT / ARRIVAL_TIME_CONSTANT_S
        )  # bounds the prior's exposure by the time constant
        arrival_states["exposure_s"] = PRIOR_EVENT_COUNT / np.maximum(arrival_rates, min_arrival_rate)
        arrival_states["event_count"] = arrival_rates * arrival_states["exposure_s"]

        service_rates = np.array([node.service_rate for node in cluster.nodes], float)
        service_states = self._node_states["service"]
        service_states["event_count"] = [
            _PLACEHOLDER_EVENT_COUNT if node.guessed else PRIOR_EVENT_COUNT for node in cluster.nodes
        ]
        service_states["exposure_s"] = service_states["event_count"] / service_rates
        self._has_unmeasured_nodes = any(node.guessed for node in cluster.nodes)

        self._node_states["scv"] = cluster.service_scv
        self._node_states["scv_event_count"] = PRIOR_EVENT_COUNT

    def update(self, node_counters: RecordArray) -> dict[str, list[float]]:
        """Update the estimates with one period's `node_counters`, and return them keyed by `Observation` field name."""
        estimates = _update_estimates(self._node_states, node_counters)
        if self._has_unmeasured_nodes:
            # Optimistic initialisation: a node that has served no task gets the highest rate, so that plans try it.
            is_unmeasured = self._node_states["service"]["event_count"] <= _PLACEHOLDER_EVENT_COUNT
            service_rates = estimates[_SERVICE_RATE]
            max_service_rate = service_rates.max() if is_unmeasured.all() else service_rates[~is_unmeasured].max()
            estimates[_SERVICE_RATE, is_unmeasured] = max_service_rate
            estimates[_SERVICE_ERROR, is_unmeasured] = max_service_rate
            self._has_unmeasured_nodes = bool(is_unmeasured.any())
        return dict(zip(_FIELD_NAMES, estimates.tolist(), strict=True))


@kernel
def _update_estimates(node_states: RecordArray, node_counters: RecordArray) -> FloatArray:
    """Update `node_states` with one period's counters. Return the estimates as an array indexed by [field, node]."""
    estimates = np.empty((len(_FIELD_NAMES), len(node_states)))
    for node_index in range(len(node_states)):
        node_state = node_states[node_index]
        counters = node_counters[node_index]
        arrival_state = node_state.arrival
        service_state = node_state.service
        if counters.watched_s > 0:
            _update_rate(arrival_state, counters.arrivals, counters.watched_s, ARRIVAL_TIME_CONSTANT_S, 1.0)
        if counters.served > 0 and counters.busy_s > 0:
            _update_rate(
                service_state, counters.served, counters.busy_s, SERVICE_TIME_CONSTANT_S, max(node_state.scv, 1.0)
            )
            # The sum of the service times' squared deviations from the mean, divided by the mean's square.
            service_rate = service_state.event_count / service_state.exposure_s
            relative_squared_deviation_sum = (
                counters.busy_squares * service_rate**2 - 2 * counters.busy_s * service_rate + counters.served
            )
            node_state.scv_event_count = (
                min(node_state.scv_event_count, 10 * MIN_EFFECTIVE_EVENT_COUNT) + counters.served
            )
            node_state.scv += (
                max(relative_squared_deviation_sum, 0.0) - counters.served * node_state.scv
            ) / node_state.scv_event_count
        estimates[_ARRIVAL_RATE, node_index] = arrival_state.event_count / arrival_state.exposure_s
        estimates[_ARRIVAL_ERROR, node_index] = (
            math.sqrt(max(arrival_state.event_count, 1.0)) / arrival_state.exposure_s
        )
        estimates[_SERVICE_RATE, node_index] = service_state.event_count / service_state.exposure_s
        estimates[_SERVICE_ERROR, node_index] = (
            math.sqrt(service_state.event_count * node_state.scv) / service_state.exposure_s
        )
        estimates[_SERVICE_SCV, node_index] = node_state.scv
    return estimates


@kernel
def _update_rate(
    rate_state: RecordArray, event_count: float, exposure_s: float, time_constant_s: float, dispersion: float
) -> None:
    """Update `rate_state`, an exponentially weighted estimate of an event rate, with one period's event count.

    If a CUSUM test detects that the rate has changed, the counts from before the change are discarded.

    Args:
        rate_state: The `_RATE_STATE` record to update.
        event_count: The number of events in the period.
        exposure_s: The time during which those events were counted.
        time_constant_s: The time constant with which old counts decay. At low rates the decay is slower, so that the
            estimate averages over `MIN_EFFECTIVE_EVENT_COUNT` events.
        dispersion: The ratio of the count's variance to its mean, which is 1 for a Poisson process.
    """
    expected_event_count = rate_state.event_count / rate_state.exposure_s * exposure_s
    decay_factor = math.exp(
        -min(exposure_s / time_constant_s, max(expected_event_count, event_count) / MIN_EFFECTIVE_EVENT_COUNT)
    )
    rate_state.event_count = decay_factor * rate_state.event_count + event_count
    rate_state.exposure_s = decay_factor * rate_state.exposure_s + exposure_s
    for cusum_test, rate_ratio in (
        (rate_state.rise_test, CUSUM_RATE_RATIO),
        (rate_state.fall_test, 1 / CUSUM_RATE_RATIO),
    ):
        if cusum_test.log_likelihood_ratio == 0:
            cusum_test.event_count = cusum_test.exposure_s = 0.0
        log_likelihood_increment = (
            event_count * math.log(rate_ratio) - (rate_ratio - 1) * expected_event_count
        ) / dispersion
        cusum_test.log_likelihood_ratio = max(cusum_test.log_likelihood_ratio + log_likelihood_increment, 0.0)
        cusum_test.event_count += event_count
        cusum_test.exposure_s += exposure_s
        if cusum_test.log_likelihood_ratio > CUSUM_THRESHOLD:
            rate_state.event_count = cusum_test.event_count
            rate_state.exposure_s = cusum_test.exposure_s
            rate_state.rise_test.log_likelihood_ratio = rate_state.fall_test.log_likelihood_ratio = 0.0
            return
