"""A benchmark of the schedulers whose network contains a variational circuit.

Each is compared with its classical counterpart, and with a version whose circuit outputs are constant. `vqc-ppo` is
also measured with shot noise and device noise.
"""

from functools import cache
from statistics import mean

import numpy as np

import hwctl
from hwctl.agents.quantum import hybrid
from hwctl.cli.display import print_table
from hwctl.core.loop import run_loop
from hwctl.core.results.confidence_intervals import ConfidenceInterval, compute_interval
from hwctl.core.training.problem import Choices, evaluate_policy
from hwctl.domains.quantum.problem import Scheduling

ALGORITHMS = ("ppo", "dqn", "a2c", "a3c")
SEED_COUNT = 300
METRIC = "weighted_success_rate"
AER_CASES = [
    *(({"agent.shots": shots}, 30) for shots in (4, 16, 64, 1024)),
    *(({"agent.device": device}, 4) for device in ("fake_fez", "fake_guadalupe")),
]
"""The rig overrides and seed count of each case. Cases with device noise have few seeds: a run takes two minutes."""


@cache
def collect_choices(agent_name: str) -> Choices:
    """Run an agent on the rig `quantum`, and return the states and candidate actions of all its decisions.

    The episodes use different seeds from those on which the benchmark scores the agents.
    """
    agent = hwctl.build_agent("quantum", agent_name)
    recorded_batches = []

    def record_and_choose(candidate_batch: Choices):
        recorded_batches.append(candidate_batch)
        return agent.choose(candidate_batch)

    evaluate_policy(Scheduling(hwctl.load_rig("quantum"), 20), record_and_choose, 2**62)
    return Choices.concatenate(recorded_batches)


def make_ablated_class(agent_class: type) -> type:
    """Return a subclass of `agent_class` whose circuit outputs are constant, to measure what the circuit contributes.

    Each output is fixed at its mean over the states from `collect_choices`.
    """
    agent_name = f"vqc-{agent_class.algorithm}"
    agent = hwctl.build_agent("quantum", agent_name)
    mean_outputs = agent.encode_states(collect_choices(agent_name).states).mean(axis=0)

    def encode_states(self, states):
        return np.tile(mean_outputs, (len(states), 1))

    return type(f"{agent_name} ablated", (agent_class,), {"encode_states": encode_states})


def format_interval(interval: ConfidenceInterval, sign: str = "") -> str:
    return f"{interval.mean:{sign}.3f} ± {interval.ci95:.3f}"


def measure_costs(agent_name: str) -> list[str]:
    """Return table cells with the parameter count, training time and median decision time of `agent_name`."""
    agent = hwctl.build_agent("quantum", agent_name)
    decision_times_s = []
    for seed in range(10):
        step_records = run_loop(hwctl.open_backend("quantum"), agent, seed, hwctl.Horizon())
        decision_times_s += [record.decision_s for record in step_records]
    parameter_count = sum(array.size for array in agent.weights.values() if array.ndim)
    training_s = agent.learning_curve[-1].training_s
    return [f"{parameter_count:,}", f"{training_s:.0f} s", f"{1e6 * np.median(decision_times_s):.0f} µs"]


def compare_with_classical(algorithm: str) -> list[list[str]]:
    """Compare the hybrid agent `vqc-<algorithm>` with the classical agent `<algorithm>`. Return a table row for each.

    Also print the score difference between the hybrid agent and each of these agents:

    - The classical agent.
    - The `value-density` heuristic.
    - The hybrid agent with constant circuit outputs, from `make_ablated_class`.
    """
    ablated_class = make_ablated_class(getattr(hybrid, f"Vqc{algorithm.capitalize()}"))
    hybrid_name = f"vqc-{algorithm}"
    agent_names = hybrid_name, algorithm
    [sweep_point] = hwctl.compare(
        "quantum", agents=[*agent_names, "value-density", ablated_class], seeds=SEED_COUNT
    ).points
    [paper_sweep_point] = hwctl.compare("quantum-paper", agents=agent_names, seeds=100).points
    difference_texts = {
        agent_name: format_interval(intervals[METRIC], "+") for agent_name, intervals in sweep_point.differences.items()
    }
    print(f"Difference from {hybrid_name}:", difference_texts)
    columns = (
        (sweep_point, METRIC),
        (sweep_point, "mean_wait_s"),
        (paper_sweep_point, "success_rate"),
        (paper_sweep_point, "mean_wait_s"),
    )
    rows = []
    for agent_name in agent_names:
        metric_cells = [
            format_interval(column_point.agents[agent_name][metric_name]) for column_point, metric_name in columns
        ]
        rows.append([agent_name, *metric_cells, *measure_costs(agent_name)])
    return rows


def measure_scores(overrides: dict[str, object], seed_count: int) -> list[float]:
    """Run `vqc-ppo` once per seed in `range(seed_count)`, and return each run's weighted success rate.

    The runs use the rig `quantum` with `overrides` applied.
    """
    rig = hwctl.load_rig("quantum", overrides)
    return [
        hwctl.compare(rig, agents="vqc-ppo", seeds=[seed]).points[0].agents["vqc-ppo"][METRIC].mean
        for seed in range(seed_count)
    ]


def compare_aer_with_exact(overrides: dict[str, object], seed_count: int) -> list[str]:
    """Return a table row that compares the scores and actions of `vqc-ppo` on Aer and on the exact executor."""
    overrides = overrides | {"agent.executor": "qiskit"}
    candidate_batch = collect_choices("vqc-ppo")
    nontrivial_indices = np.flatnonzero(candidate_batch.counts > 1)
    sampled_batch = candidate_batch.take(np.random.default_rng(0).choice(nontrivial_indices, 50 * min(seed_count, 40)))
    exact_actions = hwctl.build_agent(hwctl.load_rig("quantum", {}), "vqc-ppo").choose(sampled_batch)
    aer_actions = hwctl.build_agent(hwctl.load_rig("quantum", overrides), "vqc-ppo").choose(sampled_batch)
    aer_scores = measure_scores(overrides, seed_count)
    difference_interval = compute_interval(np.subtract(aer_scores, measure_scores({}, seed_count)).tolist())
    return [
        str(overrides),
        str(seed_count),
        f"{mean(aer_scores):.3f}",
        format_interval(difference_interval, "+"),
        f"{np.mean(exact_actions == aer_actions):.1%} of {len(sampled_batch)}",
    ]


def main() -> None:
    rows = [row for algorithm in ALGORITHMS for row in compare_with_classical(algorithm)]
    print_table("", ("agent", "quantum", "wait", "quantum-paper", "wait", "parameters", "training", "decision"), rows)
    rows = [compare_aer_with_exact(overrides, seed_count) for overrides, seed_count in AER_CASES]
    print_table("vqc-ppo on Aer", ("settings", "seeds", METRIC, "against exact", "same choice"), rows)


if __name__ == "__main__":
    main()
