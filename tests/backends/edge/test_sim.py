"""Tests that compare the edge simulator with queueing theory and an independent SimPy model."""

from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.domains.edge import Plan
from hwctl.domains.tasks.workloads import Task, Tasks
from tests.support.edge_rigs import draw_cluster, make_cluster, make_constant_agent, make_edge_rig
from tests.support.queueing_theory import compute_mg1_sojourn_time_s, compute_mmc_sojourn_time_s
from tools.bench.baselines.simpy_cluster import simulate_cluster


def measure_steady_state(cluster, plan=None):
    rig = make_edge_rig(cluster, {"system.period_s": 1000})
    return hwctl.run(rig, agent=make_constant_agent(plan), steps=200).metrics


@pytest.mark.parametrize("service_scv", [0, 1, 3])
def test_single_worker_latency_matches_pollaczek_khinchine(service_scv):
    metrics = measure_steady_state(make_cluster({"a": (10, 7)}, service_scv=service_scv))
    assert metrics["mean_latency_s"] == pytest.approx(compute_mg1_sojourn_time_s(7, 10, service_scv), rel=0.02)


def test_multiple_worker_latency_matches_erlang_c():
    metrics = measure_steady_state(make_cluster({"a": (3, 9, 4)}))
    assert metrics["mean_latency_s"] == pytest.approx(compute_mmc_sojourn_time_s(9, 3, 4), rel=0.02)


def test_p99_latency_matches_exponential_sojourn_time():
    metrics = measure_steady_state(make_cluster({"a": (10, 6)}))
    # The 99th percentile is ln(100) / (service rate - arrival rate).
    assert metrics["p99_latency_s"] == pytest.approx(4.605 / 4, rel=0.02)


def test_network_without_closed_form_matches_simpy():
    cluster = make_cluster({"a": (10, 12), "b": (4, 2, 3)}, [("a", "b", 0.2)], service_scv=0.3)
    plan = Plan({"a": {"b": 0.5}, "b": {"a": 0.1}})
    metrics = measure_steady_state(cluster, plan)
    simpy_latencies_s = simulate_cluster(cluster, plan, 6000, seed=0)
    assert metrics["worst_node_latency_s"] == pytest.approx(max(map(fmean, simpy_latencies_s.values())), rel=0.02)
    assert metrics["forwarded"] / metrics["tasks"] == pytest.approx(6.2 / 14, rel=0.01)


@given(draw_cluster(), st.sampled_from(["solver", "rule", "local"]), st.floats(0, 9), st.none() | st.floats(0.1, 5))
def test_every_task_finishes_once_under_any_fault(cluster, agent, at_s, for_s):
    rig = make_edge_rig(cluster, {"faults": [{"node": "n0", "at_s": at_s, "for_s": for_s}], "system.max_wait_s": 2})
    metrics = hwctl.run(rig, agent=agent, steps=6).metrics
    assert metrics["tasks"] == metrics["completed"] + metrics["failed"]
    assert metrics["unfinished"] == 0


def test_mean_latency_under_overload_includes_shed_and_queued_tasks():
    rig = make_edge_rig(make_cluster({"a": (10, 20)}))
    metrics_with_shedding = hwctl.run(rig, agent=make_constant_agent(Plan({}, {"a": 0.9})), steps=10).metrics
    assert metrics_with_shedding["completed_latency_s"] < 0.2
    assert metrics_with_shedding["mean_latency_s"] > 25
    metrics_without_shedding = hwctl.run(rig, agent=make_constant_agent(None), steps=10).metrics
    assert metrics_without_shedding["completed"] == metrics_without_shedding["tasks"]
    assert metrics_without_shedding["mean_latency_s"] == pytest.approx(10, rel=0.25)


def test_crashed_node_tasks_are_retried_elsewhere_and_node_restarts_empty():
    cluster = make_cluster({"a": (1, 0), "b": (1, 0)}, [("a", "b", 0.1)])
    rig = make_edge_rig(cluster, {"faults": [{"node": "b", "at_s": 0.5, "for_s": 3}]})
    expected_latencies_s = {
        Task("a", 0): 1.5,  # It is running on b at the crash.
        Task("b", 1): 1.5,  # It arrives at b during the outage.
        Task("a", 1): 2.5,  # It cannot be forwarded during the outage.
        Task("a", 6.5): 1.1,  # It is forwarded after the restart.
    }
    task_workload = Tasks(expected_latencies_s)
    hwctl.run(rig, agent=make_constant_agent(Plan({"a": {"b": 1}})), workload=task_workload)
    assert not any(result.failed for result in task_workload.results)
    assert [round(result.latency_s, 6) for result in task_workload.results] == list(expected_latencies_s.values())


def test_seed_determines_run_and_demand_is_independent_of_agent():
    metrics = hwctl.run("edge", seed=3, steps=5).metrics
    assert hwctl.run("edge", seed=3, steps=5).metrics == metrics
    assert hwctl.run("edge", seed=4, steps=5).metrics != metrics
    assert hwctl.run("edge", agent="local", seed=3, steps=5).metrics["tasks"] == metrics["tasks"]
