"""The registry entry of the quantum domain."""

from pathlib import Path

from hwctl.core.domain import Domain
from hwctl.domains.quantum.demand import Demand
from hwctl.domains.quantum.metrics import QuantumTally
from hwctl.domains.quantum.scenario import read_scenario
from hwctl.domains.quantum.types import Decision, Fault, Fleet, Observation, Wait

QUANTUM = Domain(
    name="quantum",
    read=read_scenario,
    system=Fleet,
    workload=Demand,
    fault=Fault,
    observation=Observation,
    action=Decision,
    tally=QuantumTally,
    rigs=Path(__file__).with_name("rigs"),
    agents=("ppo", "dqn", "a2c", "a3c", "value-density", "edf", "fifo", "least-busy", "best-fidelity", "random"),
    headline=("weighted_success_rate", "success_rate", "mean_fidelity"),
    live_backend="qiskit",
    live_demo_arguments={"agents": ["ppo", "fifo"], "duration": 20},
    device_backend="qiskit",
    problem="hwctl.domains.quantum.problem:Scheduling",
    idle_action=Wait(),
    fit="hwctl.domains.quantum.fitting:fit_rig",
    action_comparator="hwctl.domains.quantum.action_diff:QuantumActionComparator",
    plotter="hwctl.domains.quantum.plots:QuantumPlotter",
)
