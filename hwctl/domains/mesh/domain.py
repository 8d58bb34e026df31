"""The `Domain` record that registers the mesh domain."""

from pathlib import Path

from hwctl.core.domain import Domain
from hwctl.domains.mesh import scenario
from hwctl.domains.mesh.demand import Demand
from hwctl.domains.mesh.metrics import MeshTally
from hwctl.domains.mesh.types import Network, Observation, Policy
from hwctl.domains.tasks.types import Outage

MESH = Domain(
    name="mesh",
    read=scenario.read_scenario,
    system=Network,
    workload=Demand,
    fault=Outage,
    observation=Observation,
    action=Policy,
    tally=MeshTally,
    rigs=Path(__file__).with_name("rigs"),
    agents=("gan-rao", "earliest-finish", "two-choices", "least-loaded", "random", "local"),
    headline=("mean_latency_s", "p99_latency_s", "energy_per_task_j", "fairness"),
    live_backend="zmq",
    live_demo_arguments={
        "agents": ["gan-rao", "two-choices"],
        "set": {"system.devices": 4, "system.side_m": 70, "system.period_s": 1},
    },
    problem="hwctl.domains.mesh.problem:OffloadingProblem",
    fit="hwctl.domains.mesh.fitting:fit_rig",
    action_comparator="hwctl.domains.mesh.action_diff:MeshActionComparator",
    plotter="hwctl.domains.mesh.plots:MeshPlotter",
)
