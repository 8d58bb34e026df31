"""Tests of the performance and training of the mesh agents, through the public API."""

from itertools import pairwise

import numpy as np
import pytest

import hwctl
from hwctl.domains.tasks.workloads import Task, Tasks
from tests.support.mesh_rigs import make_static_mesh

LATENCY_METRIC = "mean_latency_s"
ENERGY_METRIC = "energy_per_task_j"


def measure_mean_metrics(agents, settings=None, rig="mesh", seed_count=6):
    """Simulate each agent for 40 s with each of `seed_count` seeds, and return its metrics averaged over the seeds.

    `settings` holds rig overrides. The result has the form `{agent_name: {metric_name: mean}}`.
    """
    [sweep_point] = hwctl.compare(rig, agents=agents, seeds=seed_count, duration=40, set=settings).points
    return {
        agent_name: {metric_name: interval.mean for metric_name, interval in intervals.items()}
        for agent_name, intervals in sweep_point.agents.items()
    }


def measure_latencies_s(agents, settings=None, **options):
    return {
        agent_name: metrics[LATENCY_METRIC]
        for agent_name, metrics in measure_mean_metrics(agents, settings, **options).items()
    }


def test_agents_with_more_information_have_lower_latency():
    expected_order = ["expert", "gan-rao", "earliest-finish", "two-choices", "least-loaded", "random", "local"]
    latencies_s = measure_latencies_s([*expected_order, "dqn", "q-learning"])
    assert sorted(expected_order, key=latencies_s.get) == expected_order
    assert latencies_s["gan-rao"] < 0.85 * latencies_s["earliest-finish"]
    assert latencies_s["gan-rao"] < 0.7 * latencies_s["two-choices"]
    assert latencies_s["gan-rao"] < 1.3 * latencies_s["expert"]
    assert latencies_s["dqn"] < latencies_s["two-choices"]
    assert latencies_s["q-learning"] < latencies_s["two-choices"]


@pytest.mark.parametrize("device_count", [8, 200])
def test_gan_rao_generalises_to_other_device_counts(device_count):
    latencies_s = measure_latencies_s(["gan-rao", "earliest-finish"], {"system.devices": device_count}, seed_count=2)
    assert latencies_s["gan-rao"] < latencies_s["earliest-finish"]


@pytest.mark.parametrize(
    "fast_device", [{"cpu_hz": 1e10, "workers": 16}, {"cpu_hz": 5e10}], ids=["many_workers", "high_frequency"]
)
def test_gan_rao_uses_one_fast_device_among_slow_ones(fast_device):
    device_tables = [{"id": f"d{index}", "cpu_hz": 2e9} for index in range(9)] + [{"id": "big"} | fast_device]
    overrides = {"system.devices": device_tables, "system.side_m": 60, "workload.burst_load": 0.7}
    latencies_s = measure_latencies_s(["gan-rao", "earliest-finish"], overrides)
    assert latencies_s["gan-rao"] < 1.2 * latencies_s["earliest-finish"]


def test_gan_rao_splits_a_batch_nearly_as_well_as_earliest_finish():
    rig = make_static_mesh({"a": (0, 0), "b": (5, 0)})
    task_workload = Tasks([Task("a", 1, work=0.2, size=0.01)] * 100)
    gan_rao_latency_s = hwctl.run(rig, agent="gan-rao", workload=task_workload).metrics[LATENCY_METRIC]
    earliest_finish_latency_s = hwctl.run(rig, agent="earliest-finish", workload=task_workload).metrics[LATENCY_METRIC]
    assert gan_rao_latency_s < 1.15 * earliest_finish_latency_s


def test_gan_rao_on_paper_rig_matches_local_execution():
    latencies_s = measure_latencies_s(["gan-rao", "local"], rig="mesh-paper")
    assert latencies_s["gan-rao"] < 1.02 * latencies_s["local"]


def test_two_choices_and_random_sample_without_replacement():
    def count_served_tasks(agent_name):
        rig = make_static_mesh({"a": (0, 0), "b": (1, 0), "c": (2, 0)})
        task_workload = Tasks(Task("a", 1 + index, work=0.1) for index in range(600))
        run = hwctl.run(rig, agent=agent_name, workload=task_workload, out=agent_name)
        return np.sum([step_record.metrics.served for step_record in run.turns()], axis=0)

    # All queues are empty, so the local device wins whenever it is in the sample.
    assert count_served_tasks("two-choices") == pytest.approx([400, 100, 100], abs=35)
    assert count_served_tasks("random") == pytest.approx([200, 200, 200], abs=40)


def test_pareto_front_trades_latency_for_energy():
    pareto_front = hwctl.build_agent("mesh", "gan-rao").front
    assert len(pareto_front) >= 5
    assert pareto_front[0].policy.weights["energy_ratio"] == 0
    for faster_point, slower_point in pairwise(pareto_front):
        assert faster_point.latency_s < slower_point.latency_s
        assert faster_point.energy_j > slower_point.energy_j


def test_gan_rao_energy_limit_reduces_measured_energy():
    baseline_energy_j = measure_mean_metrics(["earliest-finish"])["earliest-finish"][ENERGY_METRIC]
    limited_energy_j = measure_mean_metrics(["gan-rao"], {"agent.max_energy_j": 0.89 * baseline_energy_j})["gan-rao"][
        ENERGY_METRIC
    ]
    assert limited_energy_j < 0.9 * baseline_energy_j


def test_gan_rao_limits_select_point_of_pareto_front():
    def build_policy(overrides):
        return hwctl.build_agent(hwctl.load_rig("mesh", overrides)).build_policy()

    pareto_front = hwctl.build_agent("mesh", "gan-rao").front
    assert build_policy({"agent.max_energy_j": pareto_front[2].energy_j}) == pareto_front[2].policy
    assert build_policy({"agent.max_latency_s": pareto_front[3].latency_s}) == pareto_front[3].policy


def test_gan_rao_infeasible_limit_raises_input_error():
    with pytest.raises(hwctl.InputError, match=r"no point of the front.*it has 0\."):
        hwctl.run("mesh", set={"agent.max_energy_j": 0.01})


@pytest.mark.full
@pytest.mark.parametrize(
    ("agent", "steps", "agent_settings"),
    [
        ("gan-rao", 200_000, {"agent.episodes": 3, "agent.cloning": 0.5, "agent.searching": 0}),
        ("dqn", 60_000, {"agent.episodes": 16}),
        ("q-learning", 100_000, {"agent.episodes": 16}),
    ],
    ids=["gan-rao", "dqn", "q-learning"],
)
def test_short_training_beats_random_agent(agent, steps, agent_settings):
    hwctl.train("mesh", agent=agent, steps=steps, out="trained", set={"system.devices": 10} | agent_settings)
    latencies_s = measure_latencies_s([f"{agent}@trained", "random"])
    assert latencies_s[f"{agent}@trained"] < 0.7 * latencies_s["random"]


@pytest.mark.full
def test_gan_rao_training_gives_reproducible_front_and_resumes():
    def train_front(checkpoint_path, resume):
        overrides = {"system.devices": 4, "agent.episodes": 2}
        hwctl.train("mesh", agent="gan-rao", steps=300_000, out=checkpoint_path, set=overrides, resume=resume)
        return hwctl.build_agent("mesh", f"gan-rao@{checkpoint_path}").front

    first_front = train_front("first", resume=False)
    assert first_front
    assert train_front("second", resume=False) == first_front
    resumed_front = train_front("second", resume=True)
    assert resumed_front
    assert resumed_front != first_front
