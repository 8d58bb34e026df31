import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwctl.domains.edge import Plan
from hwctl.domains.edge.queueing.model import build_node_rates, compute_sojourn_time, predict_latencies
from hwctl.domains.edge.queueing.plan_report import build_nominal_observation
from hwctl.domains.edge.queueing.route_table import RouteTable
from tests.support.edge_rigs import make_cluster
from tests.support.queueing_theory import compute_mg1_sojourn_time_s, compute_mmc_sojourn_time_s


@given(utilisation=st.floats(0, 0.99), service_scv=st.floats(0, 5))
def test_sojourn_time_with_one_worker_matches_pollaczek_khinchine(utilisation, service_scv):
    arrival_rate = utilisation * 8
    sojourn_time_s, _, _ = compute_sojourn_time(arrival_rate, 8.0, 1.0, service_scv)
    assert sojourn_time_s == pytest.approx(compute_mg1_sojourn_time_s(arrival_rate, 8, service_scv))


@given(utilisation=st.floats(0.01, 0.98), workers=st.integers(2, 16))
def test_sojourn_time_with_several_workers_approximates_erlang_c(utilisation, workers):
    arrival_rate = utilisation * 3 * workers
    sojourn_time_s, _, _ = compute_sojourn_time(arrival_rate, 3.0, float(workers), 1.0)
    assert sojourn_time_s == pytest.approx(compute_mmc_sojourn_time_s(arrival_rate, 3, workers), rel=0.03)


@given(utilisation=st.floats(0.1, 0.9), workers=st.sampled_from([1.0, 2.0, 5.0]))
def test_sojourn_time_derivatives_match_finite_differences(utilisation, workers):
    arrival_rate = utilisation * workers
    _, first_derivative, second_derivative = compute_sojourn_time(arrival_rate, 1.0, workers, 2.0)
    lower_time_s, lower_derivative, _ = compute_sojourn_time(arrival_rate - 1e-5, 1.0, workers, 2.0)
    upper_time_s, upper_derivative, _ = compute_sojourn_time(arrival_rate + 1e-5, 1.0, workers, 2.0)
    assert first_derivative == pytest.approx((upper_time_s - lower_time_s) / 2e-5, rel=1e-4)
    assert second_derivative == pytest.approx((upper_derivative - lower_derivative) / 2e-5, rel=1e-4)


def test_node_latency_is_mean_over_its_arrivals_and_infinite_when_saturated():
    cluster = make_cluster({"a": (10, 8), "b": (10, 2), "c": (5, 6)}, [("a", "b", 0.1)])
    route_table = RouteTable(cluster)
    node_rates = build_node_rates(cluster, build_nominal_observation(cluster))
    prediction = predict_latencies(route_table.routes, node_rates, route_table.encode_plan(Plan({"a": {"b": 0.25}})))
    assert prediction.latency_s.tolist() == pytest.approx([0.75 / 4 + 0.25 * (1 / 6 + 0.1), 1 / 6, math.inf])
