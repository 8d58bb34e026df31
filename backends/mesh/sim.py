"""The `sim` backend of the mesh domain."""

import math
from typing import override

import numpy as np

from hwctl.core.jit.arrays import RecordArray
from hwctl.domains.mesh.backend import Mesh
from hwctl.domains.mesh.policy.gossip import LOCAL_ENTRY
from hwctl.domains.mesh.policy.scoring import CompiledPolicy
from hwctl.domains.mesh.simulation import events
from hwctl.domains.mesh.simulation.state import create_simulation_state
from hwctl.domains.mesh.types import Policy
from hwctl.domains.tasks.workloads import ARRIVAL, Outcomes

_EXTRA_COUNTER_FIELDS = {"energy_j": "energy_j", "retries": "retry_count", "gossiped": "gossip_record_count"}
"""The field of `SimulationState.scalars` that accumulates each of the tally's extra counters."""


class SimMesh(Mesh):
    """The mesh domain's `sim` backend: a discrete-event simulation of every task, link and gossip round."""

    @override
    def _open(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self.sim = create_simulation_state(self.network, self.rig.workload, self._rng, self.meter.nodes)
        """The state of the simulation."""

    @override
    def _install(self, policy: Policy, compiled_policy: CompiledPolicy) -> None:
        """Do nothing, because `_simulate_arrivals` reads the active policy on every call."""

    @override
    def _run_until(self, time_s: float) -> None:
        assert self.workload is not None
        self._simulate_arrivals(self.workload.take(time_s), time_s)

    @override
    def _switch(self, node: int, on: bool) -> None:
        events.set_device_up(self.sim, node, on)

    @override
    def _read(self) -> list[bool]:
        worker_counts = self.sim.views["workers"][:, LOCAL_ENTRY]
        self.meter.nodes["queue"] = np.maximum(self.sim.devices["task_count"] - worker_counts, 0)
        is_device_up: list[bool] = self.sim.devices["up"].astype(bool).tolist()
        return is_device_up

    @override
    def _finish(self) -> None:
        self._simulate_arrivals(np.empty(0, ARRIVAL), math.inf)

    def _simulate_arrivals(self, arrivals: RecordArray, until_s: float) -> None:
        self.sim = self.sim.prepare_for_arrivals(len(arrivals))
        events.run_policy(self.sim, self._compiled_policy, arrivals, float(until_s), self._rng)
        [scalars] = self.sim.scalars
        self.meter.tasks += len(arrivals)
        self._deliver(Outcomes(self.sim.outcomes[: scalars["outcome_count"]]))
        for counter_name, field_name in _EXTRA_COUNTER_FIELDS.items():
            self.meter.extras[counter_name] += scalars[field_name]
            scalars[field_name] = 0
