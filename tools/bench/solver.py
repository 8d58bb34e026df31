"""The solver's optimality gap and decision time compared with SLSQP, and its scaling with the number of nodes."""

import math
import os
import resource
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean

from hwctl.agents.edge.local import Local
from hwctl.agents.edge.solver.agent import Solver
from hwctl.agents.edge.threshold import Rule
from hwctl.cli.display import print_table
from hwctl.domains.edge import Cluster
from hwctl.domains.edge.queueing.plan_report import build_nominal_observation, evaluate_plan
from tools.bench.baselines.slsqp import SlsqpSolver
from tools.bench.edge_clusters import generate_cluster, generate_star_cluster, load_reference_cases
from tools.bench.timing import time_call

HELD_OUT_SEEDS = range(100, 130)
SLSQP_LABEL = "SLSQP, 8 starts"
AGENT_CLASSES = {"solver": Solver, "rule": Rule, "local": Local}


def benchmark_gaps(title: str, cases: list[tuple[Cluster, float]]) -> None:
    """Print the optimality gap and decision time of SLSQP and of each agent in `AGENT_CLASSES`.

    Each element of `cases` is a pair `(cluster, reference_latency_s)`. A method's gap is the percentage by which its
    worst-node latency exceeds the lowest of these values:

    - `reference_latency_s`.
    - The result of SLSQP from 40 starting points.
    - The result of the `solver` agent.
    """
    gaps_by_method: dict[str, list[float]] = defaultdict(list)
    times_by_method_s: dict[str, list[float]] = defaultdict(list)
    for cluster, reference_latency_s in cases:
        latencies_s = {}
        latencies_s[SLSQP_LABEL], slsqp_time_s = time_call(partial(SlsqpSolver(cluster).minimise_worst_latency_s, 8))
        times_by_method_s[SLSQP_LABEL].append(slsqp_time_s)
        for method_name, agent_class in AGENT_CLASSES.items():
            agent = agent_class(agent_class.Options(), cluster, 0)
            _, time_s = time_call(partial(agent.act, build_nominal_observation(cluster)), 9)
            times_by_method_s[method_name].append(time_s)
            latencies_s[method_name] = evaluate_plan(cluster, agent).worst_node_latency_s
        multistart_latency_s = SlsqpSolver(cluster).minimise_worst_latency_s(40, seed=1)
        best_latency_s = min(reference_latency_s, multistart_latency_s, latencies_s["solver"])
        for method_name, latency_s in latencies_s.items():
            gaps_by_method[method_name].append(latency_s / best_latency_s - 1)
    rows = [
        (
            method_name,
            f"{fmean(method_gaps):.2%}",
            f"{max(method_gaps):.2%}",
            f"{fmean(times_by_method_s[method_name]) * 1e3:.2f} ms",
        )
        for method_name, method_gaps in gaps_by_method.items()
    ]
    speedup = fmean(times_by_method_s[SLSQP_LABEL]) / fmean(times_by_method_s["solver"])
    print_table(f"{title}: solver is {speedup:.0f} times faster", ("method", "mean gap", "worst gap", "time"), rows)


def benchmark_scaling() -> None:
    """Print the solver's decision time and the process's peak memory for clusters of increasing size."""
    rows = []
    for node_count in (15, 150, 1500, 15_000):
        row = [f"{node_count:,}"]
        for cluster in (generate_cluster(node_count, 100), generate_star_cluster(node_count, 100)):
            solver = Solver(Solver.Options(), cluster, 0)
            _, time_s = time_call(partial(solver.act, build_nominal_observation(cluster)), 3)
            row.append(f"{time_s * 1e3:,.1f} ms")
        row.append(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")
        rows.append(row)
    print_table("One plan", ("nodes", "generated", "star", "peak memory of the process"), rows)


if __name__ == "__main__":
    if data_directory := os.environ.get("HWCTL_EXTRA_DATA"):
        benchmark_gaps("Stored cases", load_reference_cases(Path(data_directory)))
    held_out_cases = [(generate_cluster(15, seed), math.inf) for seed in HELD_OUT_SEEDS]
    benchmark_gaps(f"{len(held_out_cases)} held-out cases", held_out_cases)
    benchmark_scaling()
