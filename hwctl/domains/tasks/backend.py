"""The abstract backend for nodes that run tasks: control periods, fault injection and the workload."""

from abc import abstractmethod
from collections import Counter, deque
from typing import Any, NamedTuple, override

from hwctl.core.backend import Backend
from hwctl.core.config.rig import Rig
from hwctl.core.errors import InputError, check_known
from hwctl.core.seeds import Seeds
from hwctl.core.workload import Workload
from hwctl.domains.tasks.metrics import MetricsCollector, TaskTally
from hwctl.domains.tasks.types import Outage
from hwctl.domains.tasks.workloads import GeneratedWorkload, Outcomes, TaskWorkload


class NodeTransition(NamedTuple):
    """A scheduled crash or restart of one node. Transitions sort by time."""

    time_s: float
    node: str
    is_recovery: bool


class TaskBackend[Observation, Action](Backend[Observation, Action]):
    """The base class of the edge and mesh backends, whose nodes queue and run tasks.

    Each step lasts one control period, `rig.system.period_s`. During a step, this class kills and restarts nodes as the
    rig's faults specify.

    Args:
        rig: The rig. Its `system` must have the attributes `ids`, `period_s` and `max_wait_s`.
        options: An instance of the backend's `Options` class.
        workload: The tasks to submit. The default, None, generates them from the rig's `[workload]` table.

    Raises:
        InputError: If `workload` is not a `TaskWorkload`.
    """

    workload: TaskWorkload | None
    """The source of tasks, or None if they all come from external clients."""
    meter: MetricsCollector
    """The collector of the current period's measurements. `reset` creates it before it calls `_open`."""

    def __init__(self, rig: Rig, options: Any, workload: Workload | None = None) -> None:
        if workload is not None and not isinstance(workload, TaskWorkload):
            raise InputError(
                "the workload of this domain must be a TaskWorkload, such as hwctl.domains.tasks.workloads.Tasks"
            )
        super().__init__(rig, options, workload)
        self.ids: list[str] = rig.system.ids
        """The node ids, in the order of the rig."""
        self.node_indices = {node_id: node_index for node_index, node_id in enumerate(self.ids)}
        """The index of each node, by id."""
        if workload is None and self._should_generate_load():
            self.workload = self._create_generated_workload()
        if self.workload is not None:
            self.workload.ids = self.ids

    @property
    @override
    def last_scheduled_change_s(self) -> float:
        return max((fault.at_s + (fault.for_s or 0) for fault in self.rig.faults), default=0.0)

    @override
    def _start(self, seeds: Seeds) -> Observation:
        self.meter = MetricsCollector(len(self.ids), self.rig.system.max_wait_s)
        self._lost_node_ids: set[str] = set()
        transitions = [transition for fault in self.rig.faults for transition in _list_transitions(fault)]
        self._pending_transitions = deque(sorted(transitions))
        self._active_outage_counts = Counter[str]()
        """The number of outages in progress at each node. An injected outage may overlap a scheduled one."""
        self._open(seeds.system)
        observation, _, initial_tally = self._observe_period()
        # External clients' tasks that are already in progress complete during the run, so they count in it.
        self.meter.tasks = initial_tally.tasks
        return observation

    @override
    def _advance(self) -> tuple[Observation, float, TaskTally]:
        end_s = self.step_count * self.rig.system.period_s
        while self._pending_transitions and self._pending_transitions[0].time_s < end_s:
            transition = self._pending_transitions.popleft()
            self._run_until(transition.time_s)
            self._apply_transition(transition)
        self._run_until(end_s)
        self.time_s = end_s
        return self._observe_period()

    def _apply_transition(self, transition: NodeTransition) -> None:
        """Kill or restart a node, and emit a `fault` or `restored` event.

        Outages of one node may overlap. A node that is already down is not killed again, and it restarts only when all
        of its outages have ended.
        """
        time_s, node_id, is_recovery = transition
        self._active_outage_counts[node_id] += -1 if is_recovery else 1
        if self._active_outage_counts[node_id] == (0 if is_recovery else 1):
            self._switch(self.node_indices[node_id], is_recovery)
            self.emit_event(time_s, "restored" if is_recovery else "fault", node=node_id)

    @override
    def _check_fault(self, fault: Outage) -> None:
        check_known("inject()", "node", fault.node, self.node_indices)

    @override
    def _inject_fault(self, fault: Outage) -> None:
        self._pending_transitions = deque(sorted([*self._pending_transitions, *_list_transitions(fault)]))

    def _update_lost_nodes(self, up_flags: list[bool]) -> None:
        """Emit a `lost` event for each node that went down since the last call, and `found` for each that came back.

        `up_flags` holds whether each node is up now. `_lost_node_ids` is updated to match.
        """
        if not self._lost_node_ids and all(up_flags):
            return
        lost_node_ids = {node_id for node_id, is_up in zip(self.ids, up_flags, strict=True) if not is_up}
        for node_id in sorted(lost_node_ids ^ self._lost_node_ids):
            self.emit_event(self.time_s, "lost" if node_id in lost_node_ids else "found", node=node_id)
        self._lost_node_ids = lost_node_ids

    def _deliver(self, outcomes: Outcomes) -> None:
        """Record finished tasks in `meter`, and pass their outcomes to the workload.

        Args:
            outcomes: The latency and failure flag of each task of the workload that has finished since the last call.
        """
        assert self.workload is not None
        self.meter.record_outcomes(outcomes.rows)
        self.workload.deliver(outcomes)

    def _should_generate_load(self) -> bool:
        """Return whether to generate tasks from the rig's `[workload]` table when the caller supplies no workload.

        The default returns True. An override returns False if all tasks come from external clients.
        """
        return True

    @abstractmethod
    def _create_generated_workload(self) -> GeneratedWorkload:
        """Create the default workload, which is used when the caller supplies none.

        Returns:
            A workload that generates tasks from the rig's `[workload]` table.
        """

    @abstractmethod
    def _observe_period(self) -> tuple[Observation, float, TaskTally]:
        """Collect this control period's observation, reward and metrics.

        An implementation first calls `_read`, which fills `meter.nodes`.

        Returns:
            The agent's next observation, the period's reward, and a `TaskTally` of the period's task counts and times.
        """

    @abstractmethod
    def _open(self, seed: int) -> None:
        """Start all nodes with empty queues, and set the clock to zero.

        Args:
            seed: The seed for the system's own randomness, such as routing. The workload is seeded separately.
        """

    @abstractmethod
    def _run_until(self, time_s: float) -> None:
        """Submit the workload's tasks that arrive before `time_s`, and let the nodes run until that time.

        An implementation gets the tasks from `workload.take`, adds their count to `meter.tasks`, and passes the
        outcomes of finished tasks to `_deliver`.

        Args:
            time_s: The time to stop at, in seconds since the start of the run.
        """

    @abstractmethod
    def _switch(self, node: int, on: bool) -> None:
        """Kill a node or restart it.

        Args:
            node: The node's index in `ids`.
            on: True to restart the node, and False to kill it.
        """

    @abstractmethod
    def _read(self) -> list[bool]:
        """Write the nodes' measurements for the current period to `meter.nodes`.

        Returns:
            For each node, in the order of `ids`, whether it is up.
        """

    @abstractmethod
    def _finish(self) -> None:
        """Stop submitting tasks, wait for those in progress, and pass their outcomes to `_deliver`."""


def _list_transitions(fault: Outage) -> list[NodeTransition]:
    transitions = [NodeTransition(fault.at_s, fault.node, is_recovery=False)]
    if fault.for_s:
        transitions.append(NodeTransition(fault.at_s + fault.for_s, fault.node, is_recovery=True))
    return transitions
