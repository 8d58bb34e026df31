"""The edge domain's entry in the registry."""

from pathlib import Path

from hwctl.core.domain import Domain
from hwctl.domains.edge import scenario
from hwctl.domains.edge.demand import Demand
from hwctl.domains.edge.types import Cluster, Observation, Plan
from hwctl.domains.tasks.metrics import TaskTally
from hwctl.domains.tasks.types import Outage

EDGE = Domain(
    name="edge",
    read=scenario.read_scenario,
    system=Cluster,
    workload=Demand,
    fault=Outage,
    observation=Observation,
    action=Plan,
    tally=TaskTally,
    rigs=Path(__file__).with_name("rigs"),
    agents=("solver", "rule", "local"),
    headline=("worst_node_latency_s", "mean_latency_s", "p99_latency_s", "failed"),
    live_backend="zmq",
    live_demo_arguments={"set": {"system.nodes": 6, "system.period_s": 1}},
    problem="hwctl.domains.edge.problem:GlobalBalancingProblem",
    fit="hwctl.domains.edge.fitting:fit_rig",
    action_comparator="hwctl.domains.edge.action_diff:PlanComparator",
    plotter="hwctl.domains.edge.plots:EdgePlotter",
)
