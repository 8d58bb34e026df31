"""Compare the schedulers on `quantum` and `quantum-paper`, and repeat the grid search that tuned `value-density`."""

from itertools import product

import hwctl
from hwctl.cli.display import print_table
from hwctl.cli.formatters import print_comparison
from hwctl.core.support.formatting import format_metric

TUNING_SEEDS = range(1000, 1150)
SEED_COUNT = 300
AGENT_NAMES = "value-density,ppo,dqn,a2c,a3c,edf,best-fidelity,random,least-busy,fifo"
MIN_DENSITY_VALUES = (0, 0.03, 0.04, 0.05, 0.06)
SPARE_CLEAN_VALUES = (0, 20, 100, 1000)


def evaluate_value_density(min_density: float, spare_clean: float) -> float:
    overrides = {"agent.min_density": min_density, "agent.spare_clean": spare_clean}
    [sweep_point] = hwctl.compare("quantum", agents="value-density", seeds=TUNING_SEEDS, set=overrides).points
    return sweep_point.agents["value-density"]["weighted_success_rate"].mean


def tune_value_density() -> None:
    scores_by_options = {
        option_values: evaluate_value_density(*option_values)
        for option_values in product(MIN_DENSITY_VALUES, SPARE_CLEAN_VALUES)
    }
    rows = []
    for min_density in MIN_DENSITY_VALUES:
        cells = [format_metric("", scores_by_options[min_density, spare_clean]) for spare_clean in SPARE_CLEAN_VALUES]
        rows.append((str(min_density), *cells))
    print_table("value-density on the tuning seeds", ("min_density, spare_clean", *map(str, SPARE_CLEAN_VALUES)), rows)
    print("The best (min_density, spare_clean) is", max(scores_by_options, key=scores_by_options.__getitem__))


def compare_agents() -> None:
    print_comparison(hwctl.compare("quantum", agents=AGENT_NAMES, seeds=SEED_COUNT))
    for qubit_count in (2, 5, 10):
        print(f"quantum-paper, {qubit_count} qubits per node")
        overrides = {"system.every_node.qubits": qubit_count}
        print_comparison(hwctl.compare("quantum-paper", agents=AGENT_NAMES, seeds=100, set=overrides))


if __name__ == "__main__":
    tune_value_density()
    compare_agents()
