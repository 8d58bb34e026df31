"""The abstract mesh backend: the policy handling, metrics and rewards that the simulator and live peers share."""

from abc import abstractmethod
from typing import Any, override

from msgspec.structs import asdict

from hwctl.core.config.rig import Rig
from hwctl.core.errors import ActionError
from hwctl.core.metrics import get_bucket_index
from hwctl.core.seeds import Seeds
from hwctl.core.workload import Workload
from hwctl.domains.mesh.demand import MeshWorkload
from hwctl.domains.mesh.metrics import EXTRA_COUNTERS, MeshTally
from hwctl.domains.mesh.policy.features import PRIVILEGED_FEATURE
from hwctl.domains.mesh.policy.scoring import CompiledPolicy, compile_policy, validate_policy
from hwctl.domains.mesh.types import EARLIEST_FINISH, Network, Observation, Policy
from hwctl.domains.tasks.backend import TaskBackend
from hwctl.domains.tasks.types import Outage


class Mesh(TaskBackend[Observation, Policy]):
    """The base class of mesh backends.

    A step installs the agent's policy on every device, and then runs the mesh for `period_s`. The reward is the
    negative mean latency, in seconds, of the tasks that finished during the step.

    A subclass implements `_open`, `_install`, `_run_until`, `_switch`, `_read` and `_finish`.

    Args:
        rig: A mesh rig.
        options: An instance of the backend's `Options` class.
        workload: The tasks to submit. The default, None, generates them from the rig's `[workload]` table.

    Raises:
        InputError: If `workload` is not a `TaskWorkload`.
    """

    def __init__(self, rig: Rig, options: Any, workload: Workload | None = None) -> None:
        self.network: Network = rig.system
        """The rig's devices and parameters."""
        super().__init__(rig, options, workload)

    @override
    def make_safe(self) -> None:
        """Do nothing, because every device keeps following the last policy without a controller."""

    @override
    def _create_generated_workload(self) -> MeshWorkload:
        return MeshWorkload(self.rig.workload, self.network, self.rig.faults)

    @override
    def _inject_fault(self, fault: Outage) -> None:
        super()._inject_fault(fault)
        if isinstance(self.workload, MeshWorkload):
            self.workload.outages.append(fault)

    @override
    def _start(self, seeds: Seeds) -> Observation:
        self._policy = EARLIEST_FINISH
        self._compiled_policy = compile_policy(EARLIEST_FINISH)
        self._last_observation_s = 0.0
        return super()._start(seeds)

    @override
    def _apply(self, action: Policy | None) -> Policy:
        policy = self._policy if action is None else validate_policy(action)
        if policy != self._policy:
            compiled_policy = compile_policy(policy)
            if PRIVILEGED_FEATURE in policy.weights and self.real:
                raise ActionError(f'the policy uses the feature "{PRIVILEGED_FEATURE}", which only a simulator has')
            self._policy = policy
            self._compiled_policy = compiled_policy
        self._install(self._policy, self._compiled_policy)
        return self._policy

    @override
    def _observe_period(self) -> tuple[Observation, float, MeshTally]:
        is_up = self._read()
        self._update_lost_nodes(is_up)
        elapsed_s = self.time_s - self._last_observation_s
        self._last_observation_s = self.time_s
        tally, queue_lengths = self._collect_tally(device_s=sum(is_up) * elapsed_s)
        reward = -sum(tally.latency_s) / max(sum(tally.answered), 1)
        return Observation(is_up, queue_lengths, tally.compute_node_latencies_s(), self._policy.name), reward, tally

    @override
    def _drain(self) -> MeshTally:
        self._finish()
        self.meter.extras["gossiped"] = 0  # The gossip rate excludes the time spent draining.
        tally, _ = self._collect_tally(device_s=0.0)
        return tally

    def _collect_tally(self, device_s: float) -> tuple[MeshTally, list[int]]:
        first_late_bucket = get_bucket_index(self.network.deadline_s) + 1
        late_count = self.meter.latency_buckets[first_late_bucket:].sum() + self.meter.nodes["failed"].sum()
        extra_counters: dict[str, Any] = {
            counter_name: float(self.meter.extras.pop(counter_name, 0)) for counter_name in EXTRA_COUNTERS
        }
        tally, queue_lengths = self.meter.collect_tally()
        return MeshTally(**asdict(tally), **extra_counters, late=int(late_count), device_s=device_s), queue_lengths

    @abstractmethod
    def _install(self, policy: Policy, compiled_policy: CompiledPolicy) -> None:
        """Make every device follow `policy`. Each step calls this, even if the policy has not changed.

        An implementation must use the policy for all offloading decisions until the next call.

        Args:
            policy: The scoring function that chooses a device for each task. It has already been validated.
            compiled_policy: `policy` converted to the arrays that `scoring.choose_candidate` reads.
        """
