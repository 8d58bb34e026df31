"""The comparison of Zheng et al. (2025): every edge agent's optimality gap, mean latency and decision time."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, median

import hwctl
from hwctl.cli.display import print_table
from hwctl.core.results.confidence_intervals import compute_interval, compute_paired_difference
from hwctl.core.support.formatting import format_metric
from hwctl.domains.edge import Cluster
from hwctl.domains.edge.queueing.plan_report import PlanReport
from tools.bench.baselines.slsqp import SlsqpSolver
from tools.bench.edge_closed_loop import MEAN_LATENCY, SCENARIOS, WORST_LATENCY, collect_samples
from tools.bench.edge_clusters import (
    generate_cluster,
    generate_skewed_cluster,
    generate_star_cluster,
    load_eua_cluster,
    load_reference_cases,
)

AGENTS = ["solver", "dg-cbe", "dg-cbe-paper", "c-dqn", "tdb-ec", "rf-clb", "pso-ga", "rule", "local"]
HELD_OUT_SEEDS = range(5000, 5050)
"""No agent was trained or tuned on these seeds."""
MAX_SLSQP_NODES = 15


def plan_cluster(cluster: Cluster, agent: str) -> PlanReport:
    return hwctl.plan_edge(cluster.nodes, cluster.links, agent=agent)


def benchmark_gaps(title: str, clusters: Iterable[Cluster], reference_latencies_s: Iterable[float] = ()) -> None:
    """Print each agent's optimality gap: the percentage by which its worst-node latency exceeds the best known one.

    For each cluster, the best known latency is the minimum of these values:

    - The cluster's entry in `reference_latencies_s`, if it has one.
    - The result of SLSQP from 20 starting points, if the cluster has at most `MAX_SLSQP_NODES` nodes.
    - The latency of each agent's plan. Plans that exceed `max_utilisation` count only if all plans exceed it.

    A plan that overloads a node has an infinite latency. If an agent has such plans, its row shows their number instead
    of a gap.
    """
    gap_percentages_by_agent: dict[str, list[float]] = {agent_name: [] for agent_name in AGENTS}
    reports_by_agent: dict[str, list[PlanReport]] = {agent_name: [] for agent_name in AGENTS}
    remaining_references_s = iter(reference_latencies_s)
    for cluster in clusters:
        cluster_reports = {agent_name: plan_cluster(cluster, agent_name) for agent_name in AGENTS}
        latencies_s = {
            agent_name: plan_report.worst_node_latency_s or math.inf
            for agent_name, plan_report in cluster_reports.items()
        }
        feasible_latencies_s = [
            latencies_s[agent_name]
            for agent_name, plan_report in cluster_reports.items()
            if plan_report.peak_utilisation <= cluster.max_utilisation
        ]
        best_latency_s = min(*(feasible_latencies_s or latencies_s.values()), next(remaining_references_s, math.inf))
        if len(cluster.nodes) <= MAX_SLSQP_NODES:
            best_latency_s = min(best_latency_s, SlsqpSolver(cluster).minimise_worst_latency_s(20))
        for agent_name, plan_report in cluster_reports.items():
            gap_percentages_by_agent[agent_name].append(100 * (latencies_s[agent_name] / best_latency_s - 1))
            reports_by_agent[agent_name].append(plan_report)
    rows = [
        format_agent_row(agent_name, gap_percentages_by_agent[agent_name], reports_by_agent[agent_name])
        for agent_name in AGENTS
    ]
    print_table(
        f"{title} ({len(gap_percentages_by_agent['rule'])})",
        ("agent", "gap, %", "worst gap, %", "mean latency", "time"),
        rows,
    )


def format_agent_row(agent: str, gaps: list[float], reports: list[PlanReport]) -> list[str]:
    decision_time_text = format_metric("decision_s", median(plan_report.decision_s for plan_report in reports))
    unstable_count = sum(plan_report.mean_latency_s is None for plan_report in reports)
    if unstable_count:
        return [agent, f"{unstable_count} unstable", "", "", decision_time_text]
    gap_interval = compute_interval(gaps)
    mean_latency_text = format_metric(MEAN_LATENCY, fmean(plan_report.mean_latency_s for plan_report in reports))
    return [
        agent,
        f"{gap_interval.mean:.2f} ± {gap_interval.ci95:.2f}",
        f"{max(gaps):.1f}",
        mean_latency_text,
        decision_time_text,
    ]


def benchmark_scaling() -> None:
    """Print the planning time of the `dg-cbe` agent for clusters of 15 to 15,000 nodes.

    The table also shows how much each plan's worst-node latency differs from that of the `solver` agent, in percent.
    """
    seed = HELD_OUT_SEEDS[0]
    rows = []
    for node_count in (15, 150, 1500, 15_000):
        row = [f"{node_count:,}"]
        for cluster in (generate_cluster(node_count, seed), generate_star_cluster(node_count, seed)):
            plan_report = plan_cluster(cluster, "dg-cbe")
            relative_gap = plan_report.worst_node_latency_s / plan_cluster(cluster, "solver").worst_node_latency_s - 1
            row += [format_metric("decision_s", plan_report.decision_s), f"{relative_gap:+.1%}"]
        rows.append(row)
    print_table("One plan of dg-cbe", ("nodes", "generated", "against solver", "star", "against solver"), rows)


def benchmark_closed_loop() -> None:
    """Print each agent's worst-node latency under drifting demand, averaged over one-minute runs on 12 clusters.

    Each agent runs at the normal load and at 1.3 times that load. For both loads, the table also shows the agent's
    latency minus that of the `solver` agent on the same clusters. The `pso-ga` agent is limited to 500 iterations.
    """
    rows_by_agent = {agent_name: [agent_name] for agent_name in AGENTS}
    for scenario_overrides in (SCENARIOS["drift"], SCENARIOS["drift, 1.3 times the load"]):
        latencies_s = {}
        for agent_name in AGENTS:
            agent_overrides = (
                {"agent.iterations": 500} if agent_name == "pso-ga" else {}
            )  # 5% of the paper's iterations
            latencies_s[agent_name] = collect_samples(
                agent_name, scenario_overrides | agent_overrides, HELD_OUT_SEEDS[:12], 60
            )[WORST_LATENCY]
        for agent_name, row in rows_by_agent.items():
            latency_interval = compute_interval(latencies_s[agent_name])
            difference_interval = compute_paired_difference(latencies_s[agent_name], latencies_s["solver"])
            row.append(format_metric(WORST_LATENCY, latency_interval.mean, latency_interval.ci95))
            row.append(format_metric(WORST_LATENCY, difference_interval.mean, difference_interval.ci95))
    headings = ("agent", "drift", "minus solver's", "1.3 times the load", "minus solver's")
    print_table("The worst node's latency in closed loop", headings, rows_by_agent.values())


def benchmark_external_data(data_directory: Path) -> None:
    """Print each agent's optimality gap on the reference clusters and the EUA dataset in `data_directory`."""
    clusters, reference_latencies_s = zip(*load_reference_cases(data_directory), strict=True)
    benchmark_gaps("Stored cases", clusters, reference_latencies_s)
    subset_clusters = (load_eua_cluster(data_directory, seed, 15) for seed in HELD_OUT_SEEDS[:20])
    benchmark_gaps("Real sites, 15 at a time", subset_clusters)
    benchmark_gaps("Real sites, all", (load_eua_cluster(data_directory, seed) for seed in HELD_OUT_SEEDS[:4]))


if __name__ == "__main__":
    benchmark_gaps("Generated, 15 nodes", (generate_cluster(15, seed) for seed in HELD_OUT_SEEDS))
    benchmark_gaps("Generated, 150 nodes", (generate_cluster(150, seed) for seed in HELD_OUT_SEEDS[:6]))
    benchmark_gaps("Skewed demand, 15 nodes", (generate_skewed_cluster(15, seed) for seed in HELD_OUT_SEEDS[:20]))
    if extra_data := os.environ.get("HWCTL_EXTRA_DATA"):
        benchmark_external_data(Path(extra_data))
    benchmark_scaling()
    benchmark_closed_loop()
