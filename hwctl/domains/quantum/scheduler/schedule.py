"""A wrapper around the scheduler's arrays for one run, which converts them to and from the types that agents use."""

import math

import numpy as np

from hwctl.core.jit.arrays import RecordArray
from hwctl.domains.quantum.metrics import QuantumTally
from hwctl.domains.quantum.scheduler import state_arrays, transitions
from hwctl.domains.quantum.scheduler.state_arrays import FleetArrays
from hwctl.domains.quantum.types import Fleet, NodeState, NodeView, Offer, TaskView

NODE_STATE_NAMES: tuple[NodeState, ...] = ("idle", "busy", "error", "maintenance")
"""The name of each node state, indexed by its value in `state_arrays`."""


class Schedule:
    """The state of one run's tasks, nodes and qubits, with methods that start and end tasks.

    It wraps the arrays that `transitions` updates, and converts them to the types that agents see, such as `Offer`.

    Args:
        fleet: The fleet, which gives the node ids and the number of pending tasks that the agent can see.
        fleet_arrays: The fleet's nodes, qubits and couplers, from `build_fleet_arrays`.
        tasks: The run's `TASK_DTYPE` records, in order of arrival. They are updated in place.
        outages: The run's `OUTAGE_DTYPE` records, sorted by start time.
        typical_scales: The priority and the duration in seconds of a typical task, by which features are normalised.
    """

    def __init__(
        self,
        fleet: Fleet,
        fleet_arrays: FleetArrays,
        tasks: RecordArray,
        outages: RecordArray,
        typical_scales: tuple[float, float],
    ) -> None:
        self.fleet_arrays = fleet_arrays
        self.episode = state_arrays.allocate_episodes(fleet_arrays, fleet.window, tasks, outages, typical_scales)
        self.node_ids = [node.id for node in fleet.nodes]
        self.node_indices = {node_id: node_index for node_index, node_id in enumerate(self.node_ids)}
        self.tasks = tasks
        self.progress = self.episode.progress[0]
        """A view of the episode's `PROGRESS_DTYPE` record."""
        self._qubit_starts: list[int] = fleet_arrays.nodes["qubit_start"].tolist()
        self._node_specs = fleet_arrays.nodes[["working_qubit_count", "capacity", "speed", "gate_error"]].tolist()
        self._flat_totals = self.episode.totals.view(np.float64)
        self._idle_qubit_owners = fleet_arrays.qubits["owner"].copy()
        transitions.reset_episode(fleet_arrays, self.episode)

    @property
    def window_task_ids(self) -> list[int]:
        """The ids of the pending tasks that the agent can see: at most `Fleet.window` of them, oldest first."""
        return list(self.episode.window_task_ids[: self.progress["window_count"]].tolist())

    @property
    def pending_count(self) -> int:
        """The number of pending tasks, including those that the agent cannot see yet."""
        return int(self.progress["window_count"] + self.progress["arrived_count"] - self.progress["admitted_count"])

    def stop_arrivals(self) -> None:
        """Discard the tasks that have not yet arrived."""
        self.progress["task_count"] = self.progress["arrived_count"]

    def add_outage(self, outage: RecordArray) -> None:
        """Insert `outage`, an `OUTAGE_DTYPE` array with one record, into the outage table as the next one to start."""
        outages = np.insert(self.episode.outages, self.progress["started_outage_count"], outage)
        self.episode = self.episode._replace(outages=outages)

    def get_free_qubit_mask(self, node_id: str) -> RecordArray:
        """Return a Boolean array that is true for each free qubit of the node `node_id`."""
        node_spec = self.fleet_arrays.nodes[self.node_indices[node_id]]
        return self.episode.qubit_owners[node_spec["qubit_start"] : node_spec["qubit_stop"]] == state_arrays.FREE

    def list_offers(self, with_regions: bool = True) -> list[Offer]:
        """Return an `Offer` for each assignment of a pending task to a node that is legal now.

        Args:
            with_regions: Whether to select the qubits of each offer. If false, the caller must replace the offer's
                `qubits`, `fidelity` and `swaps`.

        Returns:
            The offers, ordered by task and then by node.
        """
        offer_count = transitions.update_offers(self.fleet_arrays, self.episode)
        if offer_count and with_regions:
            transitions.select_offer_regions(self.fleet_arrays, self.episode)
        offers = []
        for offer_index, (task_id, node_index, *predictions) in enumerate(self.episode.offers[:offer_count].tolist()):
            region_size = self.tasks["width"][task_id] if with_regions else 0
            region_qubits = self.episode.offer_regions[offer_index, :region_size].tolist()
            local_qubits = tuple([global_qubit - self._qubit_starts[node_index] for global_qubit in region_qubits])
            offers.append(Offer(task_id, self.node_ids[node_index], local_qubits, *predictions))
        return offers

    def assign_task(self, offer: Offer) -> None:
        """Start the task of `offer` on the offer's node and qubits."""
        node_index = self.node_indices[offer.node]
        offer_fields = (offer.task, node_index, offer.held, offer.hops, offer.duration_s, offer.fidelity, offer.swaps)
        offer_record = np.array([offer_fields], state_arrays.OFFER_DTYPE)[0]
        region_qubits = np.add(offer.qubits, self._qubit_starts[node_index])
        transitions.assign_task(self.fleet_arrays, self.episode, offer_record, region_qubits)

    def end_task(self, task_id: int, final_state: int) -> None:
        """End a pending or running task, and free its qubits. `final_state` is a constant such as `REJECTED`."""
        transitions.end_task(self.fleet_arrays, self.episode, task_id, final_state)

    def compute_best_fidelity(self, task_id: int) -> float:
        """Return the highest predicted fidelity that the task `task_id` could have if the fleet were idle."""
        return transitions.compute_best_fidelity(self.fleet_arrays, self._idle_qubit_owners, self.tasks[task_id])

    def build_node_views(self) -> list[NodeView]:
        """Return the current state of every node, for an observation."""
        node_views = []
        node_states = self.episode.nodes.tolist()
        for node_id, node_spec, node_state in zip(self.node_ids, self._node_specs, node_states, strict=True):
            working_qubit_count, capacity, speed, gate_error = node_spec
            (
                state_code,
                free_qubit_count,
                largest_free_size,
                running_count,
                queue_length,
                remaining_qubit_s,
                max_remaining_s,
                min_remaining_s,
                _error_end_s,
                _maintenance_end_s,
                _load_s,
            ) = node_state
            node_view = NodeView(
                node_id,
                NODE_STATE_NAMES[state_code],
                working_qubit_count,
                capacity,
                free_qubit_count,
                largest_free_size,
                running_count,
                queue_length,
                speed,
                gate_error,
                remaining_qubit_s,
                max_remaining_s,
                min_remaining_s,
            )
            node_views.append(node_view)
        return node_views

    def build_task_view(self, task_id: int, best_fidelity: float) -> TaskView:
        """Return the `TaskView` that describes a task to the agent. `best_fidelity` is copied into the result."""
        task_fields = dict(zip(self.tasks.dtype.names, self.tasks[task_id].item(), strict=True))
        return TaskView(
            id=task_id,
            width=task_fields["width"],
            gates=task_fields["gates"],
            priority=task_fields["priority"],
            arrival_s=task_fields["arrival_s"],
            deadline_s=task_fields["deadline_s"] if task_fields["deadline_s"] < math.inf else None,
            work_s=task_fields["work_s"],
            coupling=task_fields["coupling"],
            exclusive=bool(task_fields["exclusive"]),
            max_gate_error=task_fields["max_gate_error"],
            origin=self.node_ids[task_fields["origin_index"]],
            best_fidelity=best_fidelity,
        )

    def collect_metrics(self, measured_fidelities: list[float]) -> tuple[float, QuantumTally]:
        """Reset the reward and metric accumulators, and return the reward and metrics since the previous call.

        `measured_fidelities` holds the fidelities that were measured in the same interval.

        Returns:
            The weighted sum of the reward terms, and the metrics.
        """
        reward_weights = self.fleet_arrays.reward_weights
        reward = float(self._flat_totals[: len(reward_weights)] @ reward_weights)
        totals_by_name = dict(zip(self.episode.totals.dtype.names, self._flat_totals.tolist(), strict=True))
        self._flat_totals[:] = 0
        return reward, QuantumTally(
            tasks=int(totals_by_name["arrived_count"]),
            on_time=int(totals_by_name["completion"]),
            late=int(totals_by_name["late_count"]),
            expired=int(totals_by_name["deadline"] - totals_by_name["late_count"]),
            failed=int(totals_by_name["failure"]),
            rejected=int(totals_by_name["rejection"]),
            cancelled=int(totals_by_name["cancelled_count"]),
            eligible_priority=totals_by_name["arrived_priority"] - totals_by_name["cancelled_priority"],
            on_time_priority=totals_by_name["priority"],
            started=int(totals_by_name["started_count"]),
            wait_s=totals_by_name["wait_s"],
            allocated_qubit_s=totals_by_name["allocated_qubit_s"],
            qubit_s=totals_by_name["qubit_s"],
            predicted_fidelity=totals_by_name["fidelity"],
            measured_fidelity=sum(measured_fidelities),
            measured_count=len(measured_fidelities),
        )
