from itertools import islice

import numpy as np
import pytest

from hwctl.domains.edge.demand import Demand, iter_rate_intervals
from tests.support.edge_rigs import make_cluster

TWO_NODE_CLUSTER = make_cluster({"a": (10, 30), "b": (10, 10)}, service_scv=0.5)


def sample_first_node_rates(demand, interval_count=60_000):
    rate_intervals = iter_rate_intervals(demand, TWO_NODE_CLUSTER, np.random.default_rng(0))
    return np.array([arrival_rates[0] for _, arrival_rates in islice(rate_intervals, interval_count)])


def test_drift_has_configured_mean_spread_and_correlation_time():
    arrival_rates = sample_first_node_rates(Demand("drift", drift_spread=0.3, drift_s=10))
    log_rates = np.log(arrival_rates)
    assert arrival_rates.mean() == pytest.approx(30, rel=0.03)
    assert log_rates.std() == pytest.approx(0.3, rel=0.03)
    assert np.corrcoef(log_rates[10:], log_rates[:-10])[0, 1] == pytest.approx(np.exp(-1), abs=0.04)


def test_bursts_have_configured_rate_and_duty_cycle():
    arrival_rates = sample_first_node_rates(Demand("bursts", burst_factor=3, burst_s=5, calm_s=20))
    assert set(arrival_rates) == {30, 90}
    assert (arrival_rates == 90).mean() == pytest.approx(0.2, abs=0.02)
