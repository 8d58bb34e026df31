"""The edge simulator's accuracy against queueing theory, and its speed against SimPy on the same model."""

from functools import partial
from statistics import fmean, median
from typing import override

import hwctl
from hwctl.agents.edge.solver.agent import Solver
from hwctl.cli.display import print_table
from hwctl.core.config.rig import Rig
from hwctl.domains.edge import Observation, Plan
from hwctl.domains.edge.queueing.plan_report import build_nominal_observation, evaluate_plan
from tools.bench.baselines.simpy_cluster import simulate_cluster
from tools.bench.timing import time_call


class FixedPlanAgent(hwctl.Agent):
    """An agent that computes one plan with `Solver` from the rig's configured rates, and never changes that plan."""

    def __init__(self, rig: Rig) -> None:
        super().__init__(hwctl.Options(), rig.system, 0)
        self.plan = Solver(Solver.Options(), rig.system, 0).act(build_nominal_observation(rig.system))

    @override
    def act(self, observation: Observation) -> Plan | None:
        return None if observation.plan.shares else self.plan


def benchmark_cluster(node_count: int, period_s: float) -> list[str]:
    """Simulate one cluster with hwctl and with SimPy, and return a table row that compares them.

    The row has each simulator's tasks per second, and the error of its mean latency relative to queueing theory.
    """
    overrides = {"system.nodes": node_count, "system.period_s": period_s, "workload.pattern": "steady"}
    rig = hwctl.load_rig("edge", overrides)
    agent = FixedPlanAgent(rig)
    duration_s = 300_000 / node_count
    hwctl.run(rig, agent=agent, steps=1)  # This loads the kernels.
    sim_task_rates = []
    simpy_task_rates = []
    simpy_latencies_s = []
    for seed in range(3):
        run, elapsed_s = time_call(partial(hwctl.run, rig, agent=agent, duration=duration_s, seed=seed))
        sim_task_rates.append(run.metrics["tasks"] / elapsed_s)
        node_latencies_s, elapsed_s = time_call(
            partial(simulate_cluster, rig.system, agent.plan, duration_s / 20, seed)
        )
        simpy_task_rates.append(sum(map(len, node_latencies_s.values())) / elapsed_s)
        for latencies_s in node_latencies_s.values():
            simpy_latencies_s += latencies_s
    sim_tasks_per_s = median(sim_task_rates)
    simpy_tasks_per_s = median(simpy_task_rates)
    expected_latency_s = evaluate_plan(rig.system, agent).mean_latency_s
    return [
        f"{node_count} nodes, {period_s:g} s",
        f"{sim_tasks_per_s:,.0f}",
        f"{simpy_tasks_per_s:,.0f}",
        f"{sim_tasks_per_s / simpy_tasks_per_s:.0f}",
        f"{run.metrics['mean_latency_s'] / expected_latency_s - 1:+.2%}",
        f"{fmean(simpy_latencies_s) / expected_latency_s - 1:+.2%}",
    ]


if __name__ == "__main__":
    print_table(
        "Tasks per second through hwctl.run, with estimates and metrics every period; mean latency against theory",
        ("cluster, period", "sim", "SimPy", "ratio", "sim's error", "SimPy's error"),
        [benchmark_cluster(15, 2.0), benchmark_cluster(15, 60.0), benchmark_cluster(150, 2.0)],
    )
