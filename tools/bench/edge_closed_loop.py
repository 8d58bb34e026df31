"""A benchmark of the edge agents in full runs on held-out clusters and demand.

It also compares the simulator's latency with that of live daemons.
"""

from itertools import product
from statistics import fmean
from typing import Any

from joblib import Parallel, delayed

import hwctl
from hwctl.cli.display import print_table
from hwctl.core.results.confidence_intervals import compute_interval, compute_paired_difference
from hwctl.core.support.formatting import format_metric

TUNING_SEEDS = range(1000, 1048)
TEST_SEEDS = range(30)
SCENARIOS = {
    "steady": {"workload.pattern": "steady"},
    "drift": {},
    "bursts": {"workload.pattern": "bursts"},
    "drift, 1.3 times the load": {"workload.scale": 1.3},
    "drift, twice the load": {"workload.scale": 2.0},
}
RULE_OPTION_GRID = [
    {"agent.busy": busy, "agent.idle": idle, "agent.move": move}
    for busy, idle, move in product((0.5, 0.6, 0.7, 0.8, 0.9), (0.3, 0.5, 0.6, 0.7, 0.8, 0.9), (0.01, 0.03, 0.08))
    if idle <= busy
]
WORST_LATENCY = "worst_node_latency_s"
MEAN_LATENCY = "mean_latency_s"


def collect_samples(
    agent: str, overrides: dict[str, Any], seeds: range, duration_s: float = 300
) -> dict[str, list[float]]:
    """Run an agent once per seed, each time on a different 15-node cluster.

    Return the per-seed values of three metrics: worst-node latency, mean latency, and the percentage of failed tasks.
    """
    run_metrics = [
        hwctl.run(
            "edge", agent=agent, seed=seed, duration=duration_s, set=overrides | {"system.draw_seed": seed}
        ).metrics
        for seed in seeds
    ]
    return {
        WORST_LATENCY: [metrics[WORST_LATENCY] for metrics in run_metrics],
        MEAN_LATENCY: [metrics[MEAN_LATENCY] for metrics in run_metrics],
        "failed": [100 * metrics["failed"] / metrics["tasks"] for metrics in run_metrics],
    }


def tune_rule(scenario: dict[str, Any]) -> dict[str, Any]:
    """Return the entry of `RULE_OPTION_GRID` that gives the `rule` agent the lowest worst-node latency.

    The latency is averaged over `TUNING_SEEDS`. `scenario` holds the rig overrides that set the workload.
    """
    grid_samples = Parallel(n_jobs=-1)(
        delayed(collect_samples)("rule", scenario | agent_overrides, TUNING_SEEDS)
        for agent_overrides in RULE_OPTION_GRID
    )
    latencies_s = [fmean(samples[WORST_LATENCY]) for samples in grid_samples]
    return RULE_OPTION_GRID[latencies_s.index(min(latencies_s))]


def compare_agents(title: str, scenario: dict[str, Any]) -> None:
    """Print a table of the latencies and failure rates of five agent configurations.

    The agents `solver`, `rule` and `local` run with their default options. `solver` also runs with `objective="mean"`,
    and `rule` also runs with the options from `tune_rule`. `scenario` holds the rig overrides that set the workload.
    """
    rule_overrides = tune_rule(scenario)
    agent_configs = {
        "solver": ("solver", {}),
        "solver, mean": ("solver", {"agent.objective": "mean"}),
        f"rule, tuned to {tuple(rule_overrides.values())}": ("rule", rule_overrides),
        "rule": ("rule", {}),
        "local": ("local", {}),
    }
    samples_by_label = {
        label: collect_samples(agent_name, scenario | agent_overrides, TEST_SEEDS)
        for label, (agent_name, agent_overrides) in agent_configs.items()
    }
    solver_latencies_s = samples_by_label["solver"][WORST_LATENCY]
    rows = []
    for label, samples in samples_by_label.items():
        intervals = [(metric_name, compute_interval(values)) for metric_name, values in samples.items()]
        intervals.append((WORST_LATENCY, compute_paired_difference(samples[WORST_LATENCY], solver_latencies_s)))
        rows.append(
            [label, *(format_metric(metric_name, interval.mean, interval.ci95) for metric_name, interval in intervals)]
        )
    print_table(title, ("agent", "worst node", "mean", "failed, %", "worst node minus solver's"), rows)


def compare_backends() -> None:
    """Print the mean latency of the built-in rig on the simulator and on live daemons."""
    rows = []
    for seed in range(3):
        simulated_metrics = hwctl.run("edge", backend="sim", seed=seed).metrics
        live_metrics = hwctl.run("edge", backend="zmq", seed=seed).metrics
        rows.append(
            [
                str(seed),
                f"{live_metrics['completed']} of {live_metrics['tasks']}",
                format_metric(MEAN_LATENCY, simulated_metrics[MEAN_LATENCY]),
                format_metric(MEAN_LATENCY, live_metrics[MEAN_LATENCY]),
                f"{live_metrics[MEAN_LATENCY] / simulated_metrics[MEAN_LATENCY] - 1:+.1%}",
            ]
        )
    print_table("Mean latency on the built-in rig", ("seed", "completed live", "sim", "zmq", "gap"), rows)


if __name__ == "__main__":
    for scenario_name, scenario_overrides in SCENARIOS.items():
        compare_agents(scenario_name, scenario_overrides)
    compare_backends()
