"""Tests that compare the mesh simulator with closed-form results and an independent SimPy model."""

import math
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hwctl
from hwctl.domains.mesh import Policy
from hwctl.domains.tasks.workloads import Task, Tasks
from tests.support.edge_rigs import make_constant_agent
from tests.support.mesh_rigs import CPU_HZ, LINE_SPACING_M, TASK_BYTES, TASK_CYCLES, make_line_mesh
from tools.bench.mesh_speed import prepare_simpy_run

MAX_HOPS_AGENT = make_constant_agent(Policy("max-hops", {"hops": 1.0}))
LINK_SNR_DB = 10 - 40 - 30 * math.log10(LINE_SPACING_M) + 102
"""The signal-to-noise ratio between adjacent devices: the transmit power minus the path loss and the noise power."""
AIRTIME_S = 8 * TASK_BYTES / (10e6 * math.log2(1 + 10 ** (LINK_SNR_DB / 10)))


def get_latencies_s(tasks):
    return [result.latency_s for result in tasks.results]


def test_single_device_latency_matches_pollaczek_khinchine():
    overrides = {
        "workload.calm_load": 0.7,
        "workload.burst_load": 0.7,
        "workload.cycles": [0.2e9, 1.8e9],
        "system.period_s": 1000,
    }
    metrics = hwctl.run(make_line_mesh(1, overrides), agent="local", duration=40_000).metrics
    assert metrics["tasks"] == pytest.approx(7 * 40_000, rel=0.01)
    assert metrics["mean_latency_s"] == pytest.approx(0.1 + 7 * (0.1**2 + 0.16**2 / 12) / (2 * 0.3), rel=0.03)
    assert metrics["energy_per_task_j"] == pytest.approx(5e-30 * CPU_HZ**2 * TASK_CYCLES, rel=0.01)


def test_task_count_matches_time_average_of_calm_and_burst_loads():
    rig = hwctl.load_rig("mesh")
    capacity_tasks_per_s = sum(device.cpu_hz for device in rig.system.devices) / 0.6e9
    task_count = hwctl.run(rig, agent="random", duration=1000).metrics["tasks"]
    assert task_count == pytest.approx(1000 * capacity_tasks_per_s * (0.8 * 0.25 + 0.2 * 2), rel=0.04)


def test_relayed_tasks_cross_links_in_order_at_shannon_rate():
    task_workload = Tasks([Task("a", at_s=1, work=0), Task("a", at_s=1, work=0), Task("a", at_s=1.5)])
    metrics = hwctl.run(
        make_line_mesh(4, {"system.deadline_s": 0.1}), agent=MAX_HOPS_AGENT, workload=task_workload
    ).metrics
    assert get_latencies_s(task_workload) == pytest.approx([2 * AIRTIME_S, 3 * AIRTIME_S, 2 * AIRTIME_S + 0.1])
    assert metrics["energy_per_task_j"] == pytest.approx(2 * 0.55 * AIRTIME_S + 0.5 / 3)
    assert metrics["late_fraction"] == pytest.approx(1 / 3)


def test_links_have_independent_queues():
    task_workload = Tasks([Task("b", at_s=1, work=1e-6)] * 2)
    agent = make_constant_agent(Policy("spread", {"remote": 1.0, "unseen_s": -1e6}))
    hwctl.run(make_line_mesh(3), agent=agent, workload=task_workload)
    assert get_latencies_s(task_workload) == pytest.approx([AIRTIME_S] * 2, rel=1e-3)


def test_fairness_is_jain_index_of_device_latencies():
    metrics = hwctl.run(make_line_mesh(3), agent="local", workload=Tasks([Task("a"), Task("b", work=3)])).metrics
    assert metrics["fairness"] == pytest.approx(4**2 / (2 * (1 + 9)))


def test_workers_run_concurrently():
    task_workload = Tasks([Task("a")] * 3)
    rig = make_line_mesh(1, {"system.devices": [{"id": "a", "cpu_hz": CPU_HZ, "workers": 2}]})
    hwctl.run(rig, agent="local", workload=task_workload)
    assert get_latencies_s(task_workload) == pytest.approx([0.1, 0.1, 0.2])


def test_static_mesh_matches_simpy():
    rig = hwctl.load_rig("mesh", {"system.speed_m_per_s": [0, 0]})
    metrics = hwctl.run(rig, agent="earliest-finish", duration=30, seed=1).metrics
    run_simpy = prepare_simpy_run(rig, 30, 1)
    latencies_s, energy_j = run_simpy()
    assert metrics["completed"] == len(latencies_s)
    assert metrics["mean_latency_s"] == pytest.approx(fmean(latencies_s), rel=0.03)
    assert metrics["energy_per_task_j"] == pytest.approx(energy_j / len(latencies_s), rel=0.01)


@pytest.mark.parametrize("failed_device", ["b", "c"], ids=["relay", "target"])
def test_device_outage_causes_retry_without_failure(failed_device):
    task_workload = Tasks([Task("a", at_s=1, work=5)])
    rig = make_line_mesh(3, {"faults": [{"node": failed_device, "at_s": 1.2}]})
    metrics = hwctl.run(rig, agent=MAX_HOPS_AGENT, workload=task_workload).metrics
    assert metrics["completed"] == 1
    assert metrics["failed"] == 0
    assert metrics["retries"] >= 1
    assert 0.7 <= task_workload.results[0].latency_s < 0.8


def test_late_device_is_idle_before_joining_and_serves_after():
    rig = make_line_mesh(2, {"faults": [{"node": "b", "at_s": 0, "for_s": 10}]})
    late_device_index = rig.system.ids.index("b")
    run = hwctl.run(rig, agent="random", duration=20, out="run")
    metrics_by_step = [record.metrics for record in run.turns()]
    assert [event.kind for event in run.events()] == ["fault", "lost", "restored", "found"]
    for step_metrics in metrics_by_step[:5]:
        assert step_metrics.arrivals[late_device_index] == 0
        assert step_metrics.served[late_device_index] == 0
    assert metrics_by_step[-1].served[late_device_index] > 0
    assert run.metrics["failed"] == 0


@settings(max_examples=25)
@given(
    seed=st.integers(0, 99),
    agent=st.sampled_from(["expert", "earliest-finish", "random", "two-choices"]),
    max_hops=st.integers(1, 3),
    load=st.sampled_from([0.3, 3]),
    outages=st.dictionaries(st.integers(1, 8), st.tuples(st.floats(0, 5), st.none() | st.floats(0.01, 3))),
)
def test_every_task_finishes_once_under_any_churn_and_load(seed, agent, max_hops, load, outages):
    overrides = {
        "system.devices": 8,
        "system.speed_m_per_s": [0, 60],
        "system.max_hops": max_hops,
        "system.max_wait_s": 1,
        "workload.calm_load": load,
        "faults": [
            {"node": f"d{device_number}", "at_s": at_s, "for_s": for_s}
            for device_number, (at_s, for_s) in outages.items()
        ],
    }
    with hwctl.open_backend("mesh", set=overrides) as backend:
        policy = hwctl.build_agent(backend.rig, agent).act(backend.reset(seed, hwctl.Horizon(steps=3)))
        total_tally = backend.step(policy).metrics + backend.step().metrics + backend.step().metrics
    assert total_tally.tasks == sum(total_tally.answered)
    assert total_tally.tasks == sum(total_tally.served) + total_tally.failed
    assert not backend.sim.devices["task_count"].any()
    assert backend.sim.devices["inbound_work_s"] == pytest.approx(0, abs=1e-9)


def test_slow_link_is_unused_and_very_long_task_terminates():
    task_workload = Tasks([Task("a", at_s=1), Task("b", at_s=1, work=1e10)])
    hwctl.run(make_line_mesh(2, {"system.loss_exponent": 10}), agent=MAX_HOPS_AGENT, workload=task_workload)
    assert get_latencies_s(task_workload) == pytest.approx([0.1, 1e9])


def test_metrics_are_independent_of_period():
    short_period_metrics, long_period_metrics = (
        hwctl.run("mesh", agent="random", duration=6, set={"system.period_s": period_s}).metrics
        for period_s in (0.25, 3)
    )
    assert short_period_metrics == pytest.approx(long_period_metrics)
