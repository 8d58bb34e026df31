"""A benchmark of the mesh agents on held-out seeds, with an ablation of GAN-RAO and the sweeps of Liu et al."""

from collections.abc import Iterable
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from joblib import Parallel, delayed

import hwctl
from hwctl.cli.display import print_table
from hwctl.core.results.confidence_intervals import compute_interval
from hwctl.core.support.formatting import format_metric

LATENCY_METRIC = "mean_latency_s"
ENERGY_METRIC = "energy_per_task_j"
TUNING_SEEDS = range(1000, 1012)
TEST_SEEDS = range(5000, 5030)
SWEEP_SEEDS = TEST_SEEDS[:10]
SWEEP_AGENTS = ["gan-rao", "expert", "dqn", "q-learning", "earliest-finish", "two-choices"]
ALL_AGENTS = [*SWEEP_AGENTS, "least-loaded", "random", "local"]
ABLATION_STEPS = 2_000_000
ABLATION_OPTIONS = {
    "cloning alone": {"cloning": 1},
    "cloning, then GAIL alone": {"latency": 0},
    "cloning, then latency alone": {"imitation": 0},
    "cloning, then both": {},
}
MetricsBySeed = list[dict[str, float]]


def evaluate_agent(
    agent: str, overrides: dict[str, Any], seeds: Iterable[int] = TEST_SEEDS, rig: str = "mesh"
) -> MetricsBySeed:
    """Return the metrics of one two-minute simulation per seed. The seed also determines the devices' CPU speeds."""
    jobs = (
        delayed(hwctl.run)(rig, agent=agent, seed=seed, duration=120, set=overrides | {"system.draw_seed": seed})
        for seed in seeds
    )
    return [run.metrics for run in Parallel(n_jobs=-1)(jobs)]


def format_mean(results: MetricsBySeed, metric: str) -> str:
    interval = compute_interval([metrics[metric] for metrics in results])
    return format_metric(metric, interval.mean, interval.ci95)


def format_paired_ratio(results: MetricsBySeed, baseline_results: MetricsBySeed, metric: str) -> str:
    ratios = [
        metrics[metric] / baseline_metrics[metric]
        for metrics, baseline_metrics in zip(results, baseline_results, strict=True)
    ]
    interval = compute_interval(ratios)
    return f"{interval.mean:.3f} ± {interval.ci95:.3f}"


def tune_earliest_finish() -> dict[str, float]:
    """Return the options of `earliest-finish` that have the lowest mean latency in a grid search."""

    def measure_latency_s(overrides: dict[str, float]) -> float:
        return fmean(metrics[LATENCY_METRIC] for metrics in evaluate_agent("earliest-finish", overrides, TUNING_SEEDS))

    override_grid = [
        {"agent.noise_s": noise_s, "agent.transfer": transfer_weight}
        for noise_s, transfer_weight in product((0, 0.003, 0.01, 0.03), (0, 0.5, 1, 2, 4))
    ]
    return min(override_grid, key=measure_latency_s)


def compare_agents(checkpoint_directory: Path) -> None:
    tuned_overrides = tune_earliest_finish()
    results_by_agent = {agent_name: evaluate_agent(agent_name, {}) for agent_name in ALL_AGENTS}
    tuned_label = f"earliest-finish, tuned to {tuple(tuned_overrides.values())}"
    results_by_agent[tuned_label] = evaluate_agent("earliest-finish", tuned_overrides)
    for ablation_index, (label, options) in enumerate(ABLATION_OPTIONS.items()):
        overrides = {f"agent.{key}": value for key, value in ({"searching": 0, "cloning": 0.15} | options).items()}
        checkpoint_path = checkpoint_directory / str(ablation_index)
        hwctl.train("mesh", agent="gan-rao", steps=ABLATION_STEPS, out=checkpoint_path, set=overrides)
        results_by_agent[label] = evaluate_agent(f"gan-rao@{checkpoint_path}", {})
    rows = []
    for label, metrics_by_seed in results_by_agent.items():
        mean_cells = [
            format_mean(metrics_by_seed, metric_name)
            for metric_name in (LATENCY_METRIC, "p99_latency_s", ENERGY_METRIC, "fairness")
        ]
        rows.append(
            [label, *mean_cells, format_paired_ratio(results_by_agent["gan-rao"], metrics_by_seed, LATENCY_METRIC)]
        )
    print_table("mesh", ("agent", "mean", "p99", "energy", "fairness", "gan-rao's mean / agent's"), rows)
    evaluate_pareto_front(results_by_agent["earliest-finish"])


def evaluate_pareto_front(earliest_finish_results: MetricsBySeed) -> None:
    rows = []
    for pareto_point in hwctl.build_agent("mesh", "gan-rao").front[::2]:
        metrics_by_seed = evaluate_agent("gan-rao", {"agent.max_energy_j": pareto_point.energy_j})
        ratio_cells = [
            format_paired_ratio(metrics_by_seed, earliest_finish_results, metric_name)
            for metric_name in (LATENCY_METRIC, ENERGY_METRIC)
        ]
        rows.append(
            [
                format_metric(LATENCY_METRIC, pareto_point.latency_s),
                format_metric(ENERGY_METRIC, pareto_point.energy_j),
                *ratio_cells,
            ]
        )
    print_table(
        "Every second point of the Pareto front, as stored and relative to earliest-finish",
        ("latency", "energy", "latency ratio", "energy ratio"),
        rows,
    )


def run_parameter_sweeps() -> None:
    scenarios: dict[str, dict[str, Any]] = {}
    for device_count in (10, 20, 30, 40, 50):
        scenarios[f"{device_count} devices"] = {"system.devices": device_count, "system.side_m": 250}
    for cpu_ghz in (8, 10, 12):
        # The arrival rates stay those of 10 GHz, so that a faster device has a lower load.
        scenarios[f"{cpu_ghz} GHz"] = {
            "system.cpu_hz": [cpu_ghz * 1e9] * 2,
            "workload.calm_load": 0.25 * 10 / cpu_ghz,
            "workload.burst_load": 2 * 10 / cpu_ghz,
        }
    for max_size_kb in (100, 500, 2000, 10_000):
        scenarios[f"up to {max_size_kb:,} kB"] = {"workload.size_bytes": [50e3, max_size_kb * 1e3]}
    results_by_scenario = {
        label: [evaluate_agent(agent_name, overrides, SWEEP_SEEDS) for agent_name in SWEEP_AGENTS]
        for label, overrides in scenarios.items()
    }
    results_by_scenario["mesh-paper"] = [
        evaluate_agent(agent_name, {}, SWEEP_SEEDS, "mesh-paper") for agent_name in SWEEP_AGENTS
    ]
    for metric_name in (LATENCY_METRIC, ENERGY_METRIC):
        rows = [
            [label, *(format_mean(metrics_by_seed, metric_name) for metrics_by_seed in agent_results)]
            for label, agent_results in results_by_scenario.items()
        ]
        print_table(metric_name, ("", *SWEEP_AGENTS), rows)


def compare_training_times(checkpoint_directory: Path) -> None:
    checkpoint_path = checkpoint_directory / "short"
    rows = []
    for device_count, agent_name in product((10, 30, 50), ("gan-rao", "dqn", "q-learning")):
        rig_overrides = {"system.devices": device_count, "system.side_m": 250}
        agent_overrides = {"agent.searching": 0, "agent.cloning": 0.3} if agent_name == "gan-rao" else {}
        overrides = rig_overrides | agent_overrides
        row = [str(device_count), agent_name]
        for training_s in (3, 12):
            hwctl.train(
                "mesh", agent=agent_name, minutes=training_s / 60, out=checkpoint_path, set=overrides, force=True
            )
            row.append(
                format_mean(
                    evaluate_agent(f"{agent_name}@{checkpoint_path}", rig_overrides, SWEEP_SEEDS), LATENCY_METRIC
                )
            )
        rows.append(row)
    print_table("Mean latency after a short training", ("devices", "agent", "3 s", "12 s"), rows, text_column_count=2)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        compare_agents(Path(temporary_directory))
        run_parameter_sweeps()
        compare_training_times(Path(temporary_directory))
