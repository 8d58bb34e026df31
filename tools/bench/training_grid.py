"""Reproduce the experiment of Liu (2026): train every algorithm with every reward preset and node size."""

import tempfile
from itertools import product
from pathlib import Path
from statistics import median

from joblib import Parallel, delayed

import hwctl
from hwctl.cli.display import print_table

AGENT_NAMES = ("dqn", "a2c", "a3c", "ppo")
PRESETS = ("balanced", "strict", "throughput", "fairness")
QUBIT_COUNTS = (2, 5, 10)
TRAINING_STEPS = 500_000
SEED_COUNT = 30


def train_and_evaluate(agent_name: str, preset: str, qubit_count: int) -> tuple[str, float]:
    """Train an agent on the rig `quantum-paper`, with the reward `preset` and `qubit_count` qubits per node.

    Return the trained agent's success rate as text, and the training time in seconds.
    """
    reward_options = {"preset": preset, "table": agent_name}
    rig = hwctl.load_rig("quantum-paper", {"system.reward": reward_options, "system.every_node.qubits": qubit_count})
    with tempfile.TemporaryDirectory() as directory_name:
        training_result = hwctl.train(rig, agent=agent_name, steps=TRAINING_STEPS, out=Path(directory_name, "weights"))
        [sweep_point] = hwctl.compare(
            rig, agents=[f"{agent_name}@{training_result.checkpoint}"], seeds=SEED_COUNT
        ).points
    [intervals_by_metric] = sweep_point.agents.values()
    success_interval = intervals_by_metric["success_rate"]
    return f"{100 * success_interval.mean:.1f} ± {100 * success_interval.ci95:.1f}", training_result.curve[
        -1
    ].training_s


def main() -> None:
    grid_cells = list(product(AGENT_NAMES, PRESETS, QUBIT_COUNTS))
    results = Parallel(n_jobs=-1)(delayed(train_and_evaluate)(*grid_cell) for grid_cell in grid_cells)
    success_texts, training_times_s = zip(*results, strict=True)
    success_by_cell = dict(zip(grid_cells, success_texts, strict=True))
    rows = [
        (agent_name, str(qubit_count), *(success_by_cell[agent_name, preset, qubit_count] for preset in PRESETS))
        for agent_name, qubit_count in product(AGENT_NAMES, QUBIT_COUNTS)
    ]
    print_table(f"Success in percent, after {TRAINING_STEPS:,} steps", ("agent", "qubits per node", *PRESETS), rows)
    print(f"Training a cell takes a median of {median(training_times_s):.0f} s, at most {max(training_times_s):.0f} s")


if __name__ == "__main__":
    main()
