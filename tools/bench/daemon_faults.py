"""Benchmarks of deployed daemons under faults and overload, and of the protocol under random fault schedules.

These are longer versions of the test scenarios, and the daemons run in network namespaces.
`python -m tools.bench.daemon_faults NAME...` runs only the named benchmarks: `faults`, `overload` or `protocol`.
"""

import os
import sys
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from joblib import Parallel, delayed

from hwctl.cli.display import print_table
from tests.support.fault_scenarios import NODES, generate_load, run_fault_scenario, start_cluster
from tests.support.network_simulator import check_delivery_rules

DOMAINS = ("edge", "mesh")
SCHEDULE_COUNT = 10_000
OVERLOAD_SERVICE_S = 0.15
OVERLOAD_DURATION_S = 60
SLOW_LINK_MBIT_PER_S = 40


def benchmark_faults(domain: str) -> None:
    """Run `run_fault_scenario` on live daemons, and print the maximum task latency and recovery time of each fault."""
    scenario_result = run_fault_scenario(domain, fault_duration_s=3, load_s=20)
    correct_count = sum(
        [response.task_index for response in task.responses] == [task_index]
        for task_index, task in enumerate(scenario_result.tasks)
    )
    repeated_count = sum(execution_count > 1 for execution_count in scenario_result.execution_counts.values())
    rows = []
    for fault_name, fault_result in scenario_result.fault_results.items():
        max_latency_s = max(task.responses[0].received_s - task.sent_s for task in fault_result.tasks)
        rows.append((fault_name, f"{max_latency_s:.2f} s", f"{fault_result.recovery_s:.1f} s"))
    title = (
        f"{domain}: {correct_count:,} of {len(scenario_result.tasks):,} tasks got the correct result exactly once, "
        f"and {repeated_count} were executed again"
    )
    print_table(title, ("fault", "slowest task", "recovery time"), rows)


def benchmark_overload(domain: str) -> None:
    """Run `measure_overload` twice: with the client choosing the nodes, and with all tasks sent to the first node."""
    for entry_node in (None, NODES[0]):
        with TemporaryDirectory() as directory, chdir(directory):
            measure_overload(domain, entry_node)


def measure_overload(domain: str, entry_node: str | None) -> None:
    """Submit tasks at ten times the cluster's capacity, and print the throughput, rejection latency and memory use.

    The link of node "a" is limited to `SLOW_LINK_MBIT_PER_S`. All tasks are submitted to `entry_node`. If it is None,
    the client chooses a node for each task.
    """
    capacity_per_s = len(NODES) / OVERLOAD_SERVICE_S
    max_rss_samples_mb = []
    with start_cluster(domain, run_s=OVERLOAD_SERVICE_S) as cluster:
        cluster.network.limit_bandwidth("a", SLOW_LINK_MBIT_PER_S)
        daemons = [psutil.Process(cluster.processes[node_id].pid) for node_id in NODES]
        with generate_load(10 * capacity_per_s, entry_nodes=[entry_node], block=False) as load_generator:
            for _ in range(OVERLOAD_DURATION_S):
                time.sleep(1)
                max_rss_samples_mb.append(max(daemon.memory_info().rss for daemon in daemons) / 1e6)

    start_s = load_generator.tasks[0].sent_s
    end_s = load_generator.tasks[-1].sent_s
    outcome_counts = Counter[str]()
    completed_count = 0
    rejection_latencies_s = []
    for task in load_generator.tasks:
        for response in task.responses:
            if response.error is not None:
                outcome_counts[type(response.error).__name__] += 1
                rejection_latencies_s.append(response.received_s - task.sent_s)
                continue
            outcome_counts["Result"] += 1
            if response.received_s <= end_s:
                completed_count += 1
    print(f"{domain}, entry node {entry_node}: of {len(load_generator.tasks):,} tasks,", dict(outcome_counts))
    print(f"  completed during the overload: {completed_count / capacity_per_s / (end_s - start_s):.1%} of capacity")
    print("  rejection latency in s (p50, p99, max):", np.percentile(rejection_latencies_s, [50, 99, 100]).round(4))
    print("  maximum daemon RSS in MB, by quarter:", np.reshape(max_rss_samples_mb, (4, -1)).max(axis=1).round())


def benchmark_protocol(domain: str) -> None:
    """Simulate `SCHEDULE_COUNT` random sequences of faults, and print how often each type of event occurred.

    Each simulation asserts the task protocol's delivery guarantees, such as exactly one response per task.
    """
    event_counts_by_seed = Parallel(n_jobs=-1)(
        delayed(check_delivery_rules)(domain, seed) for seed in range(SCHEDULE_COUNT)
    )
    event_counts = sum(event_counts_by_seed, Counter())
    print(f"{domain}: {SCHEDULE_COUNT:,} schedules satisfied every delivery rule:", dict(sorted(event_counts.items())))


def main() -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    benchmarks = {"faults": benchmark_faults, "overload": benchmark_overload, "protocol": benchmark_protocol}
    selected_names = sys.argv[1:] or list(benchmarks)
    for benchmark_name, benchmark in benchmarks.items():
        if benchmark_name not in selected_names:
            continue
        for domain in DOMAINS:
            with TemporaryDirectory() as directory, chdir(directory):
                benchmark(domain)


if __name__ == "__main__":
    main()
