import pytest

import hwctl
from hwctl.domains.quantum import Assign, Observation, Offer, Reject, Wait
from hwctl.domains.quantum.types import NodeView, TaskView

BUSY_NODE = NodeView(
    id="big",
    state="busy",
    qubits=9,
    capacity=9,
    free=6,
    largest_free=6,
    running=1,
    queue=0,
    speed=1,
    gate_error=0.01,
    left_qubit_s=3,
    longest_left_s=1,
    soonest_left_s=1,
)
IDLE_NODE = NodeView(
    id="small",
    state="idle",
    qubits=3,
    capacity=3,
    free=3,
    largest_free=3,
    running=0,
    queue=0,
    speed=1,
    gate_error=0.01,
    left_qubit_s=0,
    longest_left_s=0,
    soonest_left_s=0,
)
FIDELITY_BY_NODE = {"big": 0.8, "small": 0.7}
TASK_DEFAULTS = {
    "width": 2,
    "gates": 10,
    "priority": 1,
    "arrival_s": 0,
    "deadline_s": None,
    "work_s": 1,
    "coupling": 0,
    "exclusive": False,
    "max_gate_error": 1,
    "origin": "big",
    "best_fidelity": 0.9,
}


def make_task(task_id, **fields):
    return TaskView(task_id, **TASK_DEFAULTS | fields)


def get_decision(agent_name, *tasks):
    """Return the named agent's action for an observation in which `tasks` are waiting.

    Each task can run on either `BUSY_NODE` or `IDLE_NODE`.
    """
    offers = [
        Offer(task.id, node_id, qubits=(0, 1), held=2, hops=0, duration_s=1, fidelity=fidelity, swaps=0)
        for task in tasks
        for node_id, fidelity in FIDELITY_BY_NODE.items()
    ]
    observation = Observation(
        time_s=0,
        nodes=[BUSY_NODE, IDLE_NODE],
        tasks=list(tasks),
        offers=offers,
        can_wait=True,
        pending=len(tasks),
        arrival_rate=1,
        typical_priority=1,
        typical_work_s=1,
    )
    return hwctl.build_agent("quantum", agent_name).act(observation)


@pytest.mark.parametrize(
    ("agent_name", "expected_decision"),
    [
        ("fifo", Assign(0, "big")),
        ("least-busy", Assign(0, "small")),
        ("edf", Assign(1, "small")),
        ("value-density", Assign(2, "small")),
    ],
)
def test_heuristic_selects_expected_offer(agent_name, expected_decision):
    tasks = [make_task(0, deadline_s=9), make_task(1, deadline_s=5), make_task(2, priority=3)]
    assert get_decision(agent_name, *tasks) == expected_decision


def test_value_density_rejects_only_tasks_with_deadline():
    assert get_decision("value-density", make_task(0, work_s=99, deadline_s=999)) == Reject(0)
    assert get_decision("value-density", make_task(0, work_s=99)) == Assign(0, "small")


def test_best_fidelity_waits_for_best_qubits_while_deadline_allows():
    assert get_decision("best-fidelity", make_task(0), make_task(1, deadline_s=60)) == Wait()
    assert get_decision("best-fidelity", make_task(0), make_task(1, deadline_s=2)) == Assign(1, "big")
    assert get_decision("best-fidelity", make_task(0), make_task(1, best_fidelity=0.8)) == Assign(1, "big")


@pytest.mark.parametrize("agent_name", ["value-density", "ppo"])
def test_agent_is_invariant_to_time_and_priority_units(agent_name):
    base_overrides = {"system.every_node": {}, "system.hop_s": 0}
    rescaling_overrides = {
        "workload.rate": 0.005,
        "workload.burst_rate": 0.02,
        "workload.burst_s": 2000,
        "workload.calm_s": 4000,
        "workload.work_s": 500,
        "workload.work_range_s": [100, 4000],
        "workload.priorities": [0.01, 0.03, 0.1],
    }
    base_metrics = hwctl.run("quantum", agent=agent_name, set=base_overrides).metrics
    rescaled_metrics = hwctl.run("quantum", agent=agent_name, set=base_overrides | rescaling_overrides).metrics
    assert rescaled_metrics["weighted_success_rate"] == pytest.approx(base_metrics["weighted_success_rate"])


def test_trained_scheduler_does_not_wait_on_idle_fleet():
    low_load_overrides = {
        "workload.deadline_share": 0,
        "workload.rate": 0.02,
        "workload.burst_rate": 0.02,
        "workload.tasks": 50,
    }
    assert hwctl.run("quantum", agent="ppo", set=low_load_overrides).metrics["mean_wait_s"] < 5


def test_edf_under_contention_ranks_between_value_density_and_fifo():
    [sweep_point] = hwctl.compare("quantum", agents="edf,value-density,fifo", seeds=20).points
    value_density_difference_interval = sweep_point.differences["value-density"]["weighted_success_rate"]
    fifo_difference_interval = sweep_point.differences["fifo"]["weighted_success_rate"]
    assert value_density_difference_interval.mean - value_density_difference_interval.ci95 > 0
    assert fifo_difference_interval.mean + fifo_difference_interval.ci95 < 0


@pytest.mark.parametrize(("qubit_count", "expected_success_rate"), [(2, 0.35), (5, 0.995), (10, 0.995)])
def test_random_agent_on_paper_rig_matches_thesis_success_rate(qubit_count, expected_success_rate):
    overrides = {"system.every_node.qubits": qubit_count}
    [sweep_point] = hwctl.compare("quantum-paper", agents="random", seeds=30, set=overrides).points
    assert sweep_point.agents["random"]["success_rate"].mean == pytest.approx(expected_success_rate, abs=0.02)
