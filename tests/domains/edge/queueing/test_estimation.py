import numpy as np
import pytest

import hwctl
from tests.support.edge_rigs import make_cluster, make_edge_rig


def collect_observations(cluster, step_count, overrides=None):
    with hwctl.open_backend(make_edge_rig(cluster, overrides)) as backend:
        backend.reset()
        return [backend.step().observation for _ in range(step_count)]


def test_estimates_under_steady_demand_are_unbiased_and_smooth():
    observations = collect_observations(make_cluster({"a": (8, 10, 2)}, service_scv=0.4), 2000)
    arrival_rates = np.array([observation.arrival_rate[0] for observation in observations])
    mean_arrival_error = np.mean([observation.arrival_error[0] for observation in observations])
    single_period_standard_error = np.sqrt(10 / 2)
    assert arrival_rates.mean() == pytest.approx(10, rel=0.02)
    assert arrival_rates.std() < single_period_standard_error / 3
    assert arrival_rates.std() == pytest.approx(mean_arrival_error, rel=0.4)
    assert np.mean([observation.service_rate[0] for observation in observations]) == pytest.approx(8, rel=0.02)
    assert np.mean([observation.service_scv[0] for observation in observations]) == pytest.approx(0.4, rel=0.1)


@pytest.mark.parametrize("new_rate", [0, 3, 25])
def test_estimate_tracks_rate_change_within_three_periods(new_rate):
    rate_trace_rows = [{"time_s": 100, "node": "a", "arrival_rate": new_rate}]
    observations = collect_observations(make_cluster({"a": (50, 10)}), 53, {"workload": {"trace": rate_trace_rows}})
    assert observations[-1].arrival_rate[0] == pytest.approx(new_rate, abs=0.25 * abs(new_rate - 10))


def test_estimate_starts_from_nominal_rate_not_true_rate():
    with hwctl.open_backend(make_edge_rig(make_cluster({"a": (50, 10)}), {"workload.scale": 3})) as backend:
        assert backend.reset().arrival_rate == pytest.approx([10])
        assert 20 < backend.step().observation.arrival_rate[0] < 40
