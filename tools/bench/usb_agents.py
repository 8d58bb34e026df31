"""A comparison of the six USB schedulers on ten workloads, with fixed options and held-out seeds."""

from collections.abc import Collection, Mapping
from itertools import product
from statistics import fmean
from typing import Any, override

import msgspec
from joblib import Parallel, delayed

import hwctl
from hwctl.agents.usb.sarsa import Sarsa
from hwctl.cli.display import print_table
from hwctl.core.results.confidence_intervals import compute_interval, compute_paired_difference
from hwctl.core.support.formatting import format_metric

SEEDS = range(5)
DURATION_S = 600
LATE_METRIC = "late_fraction"
THROUGHPUT_METRIC = "throughput_bytes_per_s"
PAPER_OPTIMUM_BYTES = 1232
"""The maximum payload of a frame in the rig `usb-paper`."""


class RandomRuleAgent(Sarsa):
    """A `Sarsa` agent that selects its scheduling rule uniformly at random. It is the baseline without learning."""

    @override
    def _select_action(self, state: tuple[int, ...]) -> int:
        super()._select_action(state)  # This creates the state's row in the Q-table.
        return self._random.randrange(self.mdp.action_count)


def make_overrides(
    weights: tuple[float, ...] = (4, 2, 1, 1),
    burst_scale: float = 1,
    rate_scale: float = 1,
    endpoint_options: Mapping[str, Any] | None = None,
    **system_options: Any,
) -> dict[str, Any]:
    """Build the overrides for a variant of the built-in rig `usb`.

    Args:
        weights: The scheduling weight of each of the rig's endpoints, in the rig's order.
        burst_scale: The multiplier for each endpoint's mean burst duration, `burst_s`.
        rate_scale: The multiplier for each endpoint's `rate_bytes_per_s` and `buffer_bytes`.
        endpoint_options: Rig keys and values to set in every endpoint's table.
        **system_options: Rig keys and values to set in the `[system]` table.

    Returns:
        The rig overrides, to pass as the `set` argument of `hwctl.run`.
    """
    rig = hwctl.load_rig("usb")
    [device_table] = msgspec.to_builtins(rig.system.devices)
    workload_tables = msgspec.to_builtins(rig.workload)
    for endpoint_table, weight in zip(device_table["endpoints"], weights, strict=True):
        endpoint_table.update(
            endpoint_options or {}, weight=weight, buffer_bytes=int(rate_scale * endpoint_table["buffer_bytes"])
        )
        endpoint_table["rate_bytes_per_s"] *= rate_scale
        workload_tables[endpoint_table["name"]]["burst_s"] *= burst_scale
    return {"system": {"devices": [device_table], **system_options}, "workload": workload_tables}


ALTERNATIVE_WEIGHTS = (1, 1, 4, 2)
TUNING_WORKLOADS = {
    "A (usb)": make_overrides(),
    "A, wasted": make_overrides(hand_on=False),
    "B": make_overrides(ALTERNATIVE_WEIGHTS),
    "B, wasted": make_overrides(ALTERNATIVE_WEIGHTS, hand_on=False),
    "C": make_overrides(ALTERNATIVE_WEIGHTS, burst_scale=0.25),
    "C, wasted": make_overrides(ALTERNATIVE_WEIGHTS, burst_scale=0.25, hand_on=False),
}
HELD_OUT_WORKLOADS = {
    "NAKs": make_overrides(rate_scale=0.8, endpoint_options={"when_empty": "nak"}),
    "high speed": make_overrides((2, 4, 1, 3), rate_scale=48, endpoint_options={"packet_bytes": 512}, speed="high"),
    "40% reserved": make_overrides((1, 3, 2, 1), rate_scale=0.55, reserved=0.4),
    "equal weights": make_overrides((1, 1, 1, 1), burst_scale=2),
}
AGENTS = {name: name for name in hwctl.load_rig("usb").domain.agents} | {"random moves": RandomRuleAgent}
BASELINE_NAMES = [name for name in AGENTS if name not in ("sarsa", "random moves")]


def run_trial(overrides: dict[str, Any], agent: Any, seed: int) -> dict[str, Any]:
    """Run an agent once on the rig `usb`, and return the metrics."""
    return hwctl.run("usb", agent=agent, seed=seed, duration=DURATION_S, set=overrides).metrics


def report_comparison(title: str, workloads: dict[str, dict[str, Any]]) -> None:
    """Run every agent on each of `workloads`, and print the fraction of data that each agent delivers late.

    `workloads` maps a name to rig overrides. The table also compares the late fraction and the throughput of `sarsa`
    with the best of `BASELINE_NAMES`.
    """
    trial_keys = list(product(workloads, AGENTS, SEEDS))
    trial_metrics = Parallel(n_jobs=-1)(
        delayed(run_trial)(workloads[workload_name], AGENTS[agent_name], seed)
        for workload_name, agent_name, seed in trial_keys
    )
    metrics_by_trial = dict(zip(trial_keys, trial_metrics, strict=True))

    def get_samples(metric_name: str, agent_name: str, workload_names: Collection[str]) -> list[float]:
        """Return one value per seed: the agent's metric `metric_name`, averaged over `workload_names`."""
        return [
            fmean(metrics_by_trial[name, agent_name, seed][metric_name] for name in workload_names) for seed in SEEDS
        ]

    def build_row(label: str, workload_names: Collection[str]) -> list[str]:
        late_fraction_intervals = {
            name: compute_interval(get_samples(LATE_METRIC, name, workload_names)) for name in AGENTS
        }
        throughput_by_agent = {name: fmean(get_samples(THROUGHPUT_METRIC, name, workload_names)) for name in AGENTS}
        late_ratio = late_fraction_intervals["sarsa"].mean / min(
            late_fraction_intervals[name].mean for name in BASELINE_NAMES
        )
        throughput_ratio = throughput_by_agent["sarsa"] / max(throughput_by_agent[name] for name in BASELINE_NAMES)
        cells = (
            format_metric(LATE_METRIC, interval.mean, interval.ci95) for interval in late_fraction_intervals.values()
        )
        return [label, *cells, f"{late_ratio:.2f}", f"{throughput_ratio - 1:+.1%}"]

    rows = [build_row(name, [name]) for name in workloads]
    rows.append(build_row("average", workloads))
    sarsa_samples = get_samples(LATE_METRIC, "sarsa", workloads)
    difference_cells = []
    for agent_name in AGENTS:
        difference_interval = compute_paired_difference(get_samples(LATE_METRIC, agent_name, workloads), sarsa_samples)
        difference_cells.append(
            format_metric(LATE_METRIC, difference_interval.mean, difference_interval.ci95, signed=True)
        )
    rows.append(["minus sarsa", *difference_cells, "", ""])
    print_table(title, ("late data", *AGENTS, "sarsa / best", "throughput"), rows)


def measure_convergence_step(seed: int) -> int:
    """Run SARSA on `usb-paper` for 5,000 steps, and return the step from which its throughput stays optimal.

    Steps count from 1. The result is 5,001 if the last step is suboptimal.
    """
    agent = hwctl.build_agent("usb-paper", seed=seed)
    last_suboptimal_step = 0
    with hwctl.open_backend("usb-paper") as host:
        observation = host.reset(seed)
        for step_number in range(1, 5001):
            step = host.step(agent.act(observation))
            agent.observe(step)
            observation = step.observation
            if sum(observation.moved_bytes) != PAPER_OPTIMUM_BYTES:
                last_suboptimal_step = step_number
    return last_suboptimal_step + 1


def report_paper_scenario() -> None:
    """Print the results of three agents on the rig `usb-paper`.

    For `fcfs` and `urgent-first`, print the bus utilisation. For `sarsa`, print the minimum and maximum result of
    `measure_convergence_step` over 20 seeds.
    """
    convergence_steps = [measure_convergence_step(seed) for seed in range(20)]
    for agent_name in ("fcfs", "urgent-first"):
        utilisation = hwctl.run("usb-paper", agent=agent_name).metrics["utilisation"]
        print(f"usb-paper: {agent_name} has a utilisation of {utilisation:.1%}")
    print(
        f"usb-paper: sarsa converges to {PAPER_OPTIMUM_BYTES:,} bytes per frame "
        f"between steps {min(convergence_steps)} and {max(convergence_steps)}\n"
    )


if __name__ == "__main__":
    report_paper_scenario()
    report_comparison("Workloads that the agents were tuned on, with other seeds", TUNING_WORKLOADS)
    report_comparison("Held-out workloads", HELD_OUT_WORKLOADS)
