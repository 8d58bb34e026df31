import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.agents.edge.local import Local
from hwctl.agents.edge.solver import multistart
from hwctl.agents.edge.solver.agent import Solver
from hwctl.domains.edge import Cluster, Node
from hwctl.domains.edge.queueing.plan_report import evaluate_plan
from tests.support.edge_rigs import draw_cluster, make_cluster, make_edge_rig
from tools.bench.baselines.slsqp import SlsqpSolver
from tools.bench.edge_clusters import generate_cluster, generate_skewed_cluster, generate_star_cluster

OBJECTIVE_METRICS = {"worst": "worst_node_latency_s", "mean": "mean_latency_s"}


def solve_cluster(cluster, **options):
    return evaluate_plan(cluster, Solver(Solver.Options(**options), cluster, 0))


def compute_capped_sojourn_times_s(loads):
    """Return the mean sojourn time of an M/M/1 queue for each arrival rate in `loads`.

    The service rate is 10 tasks per second. An arrival rate above 9 gets a penalty value of 1e9 instead.
    """
    return np.where(loads <= 9, 1 / (10 - np.minimum(loads, 9)), 1e9)


@pytest.mark.parametrize("objective", ["worst", "mean"])
@given(arrival_rate_a=st.floats(1, 14), arrival_rate_b=st.floats(0.5, 3), delay_s=st.floats(0, 0.3))
def test_two_node_plan_matches_grid_search(objective, arrival_rate_a, arrival_rate_b, delay_s):
    share_grid = np.linspace(0, 1, 301)
    share_a_to_b, share_b_to_a = np.meshgrid(share_grid, share_grid)
    load_a = arrival_rate_a * (1 - share_a_to_b) + arrival_rate_b * share_b_to_a
    sojourn_time_a_s = compute_capped_sojourn_times_s(load_a)
    sojourn_time_b_s = compute_capped_sojourn_times_s(arrival_rate_a + arrival_rate_b - load_a)
    latency_a_s = (1 - share_a_to_b) * sojourn_time_a_s + share_a_to_b * (sojourn_time_b_s + delay_s)
    latency_b_s = (1 - share_b_to_a) * sojourn_time_b_s + share_b_to_a * (sojourn_time_a_s + delay_s)
    if objective == "worst":
        objective_latencies_s = np.maximum(latency_a_s, latency_b_s)
    else:
        objective_latencies_s = (arrival_rate_a * latency_a_s + arrival_rate_b * latency_b_s) / (
            arrival_rate_a + arrival_rate_b
        )
    cluster = make_cluster({"a": (10, arrival_rate_a), "b": (10, arrival_rate_b)}, [("a", "b", delay_s)])
    plan_report = solve_cluster(cluster, objective=objective)
    assert getattr(plan_report, OBJECTIVE_METRICS[objective]) == pytest.approx(objective_latencies_s.min(), rel=0.01)


@pytest.mark.full
def test_solver_matches_slsqp_despite_local_minima():
    # With the last two seeds, a single descent ends in a local minimum.
    clusters = [generate_cluster(15, seed) for seed in (*range(200, 210), 1166, 1348)]
    relative_latency_gaps = [
        solve_cluster(cluster).worst_node_latency_s / SlsqpSolver(cluster).minimise_worst_latency_s(8) - 1
        for cluster in clusters
    ]
    assert np.mean(relative_latency_gaps) < 0.005
    assert max(relative_latency_gaps) < 0.03


@given(draw_cluster(), st.sampled_from(["worst", "mean"]))
def test_plan_is_stable_and_no_worse_than_local(cluster, objective):
    plan_report = solve_cluster(cluster, objective=objective)
    local_report = evaluate_plan(cluster, Local(None, cluster, 0))
    assert plan_report.peak_utilisation < 1
    assert math.isfinite(plan_report.worst_node_latency_s)
    assert sum(shed_load.rate for shed_load in plan_report.shed) == pytest.approx(plan_report.least_shed_rate, abs=1e-6)
    if local_report.peak_utilisation < 0.89:
        metric_name = OBJECTIVE_METRICS[objective]
        assert getattr(plan_report, metric_name) <= getattr(local_report, metric_name) * 1.005


@pytest.mark.parametrize("isolated_node", [Node("slow", 0.02, 0.01), Node("overloaded", 1, 5), Node("idle", 1, 0)])
def test_isolated_node_does_not_prevent_balancing(isolated_node):
    cluster = generate_cluster(15, 0)
    plan_report = solve_cluster(Cluster([*cluster.nodes, isolated_node], cluster.links))
    expected_latency_s = solve_cluster(cluster).worst_node_latency_s
    assert max(node.latency_s for node in plan_report.nodes[:-1]) == pytest.approx(expected_latency_s, rel=0.03)


@pytest.mark.parametrize(
    "cluster",
    [
        pytest.param(generate_cluster(150, 5004), id="sender with negligible weight"),
        pytest.param(generate_star_cluster(1500, 5000), id="saturated hub"),
        pytest.param(generate_skewed_cluster(15, 1142), id="chain at the cap"),
        pytest.param(generate_skewed_cluster(15, 1137), id="many nodes at the cap"),
    ],
)
def test_solver_matches_dg_cbe_on_ill_conditioned_clusters(cluster):
    dg_cbe_report = hwctl.plan_edge(cluster.nodes, cluster.links, agent="dg-cbe")
    assert solve_cluster(cluster).worst_node_latency_s < 1.01 * dg_cbe_report.worst_node_latency_s


def test_cap_is_relaxed_before_load_is_shed():
    links = [("a", "b", 0.1)]
    over_cap_report = solve_cluster(make_cluster({"a": (10, 15), "b": (10, 4)}, links))
    assert over_cap_report.shed == []
    assert over_cap_report.peak_utilisation == pytest.approx(0.95, abs=0.01)
    overloaded_report = solve_cluster(make_cluster({"a": (10, 20), "b": (10, 4)}, links))
    assert sum(shed_load.rate for shed_load in overloaded_report.shed) == pytest.approx(24 - 19.8)


def test_node_reordering_preserves_latency(monkeypatch):
    cluster = generate_cluster(60, 0)
    expected_latency_s = solve_cluster(cluster, objective="mean").mean_latency_s
    monkeypatch.setattr(multistart, "REORDER_NODE_THRESHOLD", 10)
    assert solve_cluster(cluster, objective="mean").mean_latency_s == pytest.approx(expected_latency_s, rel=1e-3)


def test_estimation_noise_rarely_changes_plan_and_never_sheds():
    rig = make_edge_rig(make_cluster({"a": (12, 11), "b": (20, 4)}, [("a", "b", 0.05)]))
    plans = [step.action for step in hwctl.run(rig, steps=200, out="run").turns()]
    assert sum(previous_plan != next_plan for previous_plan, next_plan in pairwise(plans)) < 100
    assert not any(plan.shed for plan in plans)


@pytest.mark.parametrize("arrival_rate", [8.5, 9.0, 9.3])
def test_stable_cluster_with_long_queues_fails_no_task(arrival_rate):
    rig = make_edge_rig(make_cluster({"a": (10, arrival_rate), "b": (10, arrival_rate)}, [("a", "b", 0.05)]))
    assert [hwctl.run(rig, duration=600, seed=seed).metrics["failed"] for seed in range(3)] == [0, 0, 0]


def test_sustained_overload_keeps_throughput_high_and_queues_short():
    rig = make_edge_rig(make_cluster({"a": (10, 25), "b": (10, 5)}, [("a", "b", 0.1)]))
    metrics = hwctl.run(rig, duration=1000).metrics
    assert metrics["completed"] > 0.97 * 20 * 1000
    assert metrics["completed_latency_s"] < 6


@pytest.mark.parametrize("pattern", ["steady", "drift", "bursts"])
def test_solver_outperforms_baselines_in_closed_loop(pattern):
    [sweep_point] = hwctl.compare("edge", seeds=8, duration=120, set={"workload.pattern": pattern}).points
    for baseline_name in ("rule", "local"):
        latency_difference_interval = sweep_point.differences[baseline_name]["worst_node_latency_s"]
        assert latency_difference_interval.mean > latency_difference_interval.ci95
