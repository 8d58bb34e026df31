"""Tests of the edge solver's plans for a cluster with several task handlers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.optimize import minimize_scalar

from hwctl.agents.edge.solver.agent import Solver
from hwctl.domains.edge import Kind
from hwctl.domains.edge.queueing.plan_report import build_nominal_observation
from hwctl.domains.edge.queueing.route_table import RouteTable
from tests.support.edge_rigs import draw_cluster, make_cluster

TWO_NODE_CLUSTER = make_cluster({"pi": (10, 0), "tpu": (10, 0)}, [("pi", "tpu", 0.01)])


def make_exact_estimates(arrival_rates, service_rates):
    node_count = len(arrival_rates)
    return Kind(arrival_rates, [0.0] * node_count, service_rates, [0.0] * node_count)


def compute_plan(cluster, **observation_fields):
    return Solver(Solver.Options(), cluster, 0).act(replace(build_nominal_observation(cluster), **observation_fields))


def test_accelerator_is_reserved_for_handler_with_largest_speedup():
    # The same shares for both handlers would overload a node, and so would running `detect` locally.
    estimates_by_handler = {
        "detect": make_exact_estimates([30, 0], [2, 40]),
        "resize": make_exact_estimates([0, 7], [10, 12]),
    }
    plan = compute_plan(TWO_NODE_CLUSTER, kinds=estimates_by_handler)
    assert plan.kinds["detect"]["pi"]["tpu"] > 0.97
    assert plan.kinds["resize"]["tpu"]["pi"] > 0.8


def test_handlers_with_equal_service_rates_reach_optimal_mean_latency():
    def compute_mean_latency_s(forwarded_rate):
        local_rate = 12 - forwarded_rate
        return local_rate / (10 - local_rate) / 12 + forwarded_rate * (1 / (15 - forwarded_rate) + 0.01) / 12

    arrival_rates = {"first": 5, "second": 7}
    estimates_by_handler = {
        handler_name: make_exact_estimates([arrival_rate, 0], [10, 15])
        for handler_name, arrival_rate in arrival_rates.items()
    }
    plan = compute_plan(TWO_NODE_CLUSTER, kinds=estimates_by_handler)
    forwarded_rate = sum(
        arrival_rate * plan.kinds[handler_name].get("pi", {}).get("tpu", 0)
        for handler_name, arrival_rate in arrival_rates.items()
    )
    optimal_latency_s = minimize_scalar(compute_mean_latency_s, bounds=(2.1, 12)).fun
    assert compute_mean_latency_s(forwarded_rate) == pytest.approx(optimal_latency_s, rel=0.02)


def test_unmeasured_node_gets_only_probe_traffic():
    cluster = make_cluster(dict.fromkeys(["pi", "new", "tpu"], (10, 0)), [("pi", "new", 0.001), ("pi", "tpu", 0.01)])
    estimates_by_handler = {
        "detect": Kind([6, 0, 0], [0, 0, 0], service_rate=[2.5, 50, 50], service_error=[0, 50, 0]),
        "other": make_exact_estimates([1, 0, 0], [10, 10, 10]),
    }
    shares = compute_plan(cluster, kinds=estimates_by_handler).kinds["detect"]["pi"]
    assert 0 < shares["new"] < 0.1
    assert shares["tpu"] > 0.85


def test_slow_node_is_probed_unless_link_is_down():
    estimates_by_handler = {
        "first": make_exact_estimates([2, 0], [50, 1]),
        "second": make_exact_estimates([2, 0], [50, 1]),
    }
    assert 0 < compute_plan(TWO_NODE_CLUSTER, kinds=estimates_by_handler).kinds["first"]["pi"]["tpu"] < 0.01
    assert compute_plan(TWO_NODE_CLUSTER, kinds=estimates_by_handler, delay_s=[30.0]).kinds["first"] == {}


def test_single_handler_plan_avoids_down_link():
    cluster = make_cluster({"pi": (10, 8), "tpu": (10, 0)}, [("pi", "tpu", 0.01)])
    assert compute_plan(cluster).shares
    assert compute_plan(cluster, delay_s=[30.0]) is None


@given(draw_cluster(), st.integers(0, 10**6))
def test_plan_is_valid_and_targets_only_running_nodes_with_handler(cluster, seed):
    rng = np.random.default_rng(seed)
    node_count = len(cluster.nodes)
    is_up = (rng.random(node_count) < 0.8).tolist()
    service_rates_by_handler = {
        handler_name: [
            service_rate if service_rate > 5 else None for service_rate in rng.uniform(0, 30, node_count).tolist()
        ]
        for handler_name in ("a", "b")
    }
    estimates_by_handler = {
        handler_name: make_exact_estimates(rng.uniform(0.1, 20, node_count).tolist(), node_service_rates)
        for handler_name, node_service_rates in service_rates_by_handler.items()
    }
    handler_shares = RouteTable(cluster).validate_handler_shares(
        compute_plan(cluster, kinds=estimates_by_handler, up=is_up)
    )
    assert handler_shares.keys() == estimates_by_handler.keys()
    for handler_name, shares in handler_shares.items():
        target_indices = [
            cluster.ids.index(target) for neighbour_shares in shares.values() for target in neighbour_shares
        ]
        assert all(is_up[target] for target in target_indices)
        assert all(service_rates_by_handler[handler_name][target] for target in target_indices)
