"""A live peer's table of nearby devices (its view). It wraps the compiled functions that the simulator also uses."""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from hwctl.backends.mesh.links import LinkCost
from hwctl.backends.mesh.messages import GossipRecord, PeerOptions
from hwctl.core.errors import ActionError
from hwctl.core.jit.arrays import RecordArray
from hwctl.domains.mesh.policy import features, gossip, scoring
from hwctl.domains.mesh.policy.gossip import LOCAL_ENTRY, NO_ENTRY, VIEW_SIZE
from hwctl.domains.mesh.simulation import radio
from hwctl.domains.mesh.types import Policy


class PlacementConstraints(NamedTuple):
    """The per-task inputs of `PeerTable.choose_target`: excluded devices, service times and local queue state."""

    excluded_devices: Container[str] = ()
    """The ids of the devices that may not get the task."""
    service_times_s: Mapping[str, float] = {}
    """The measured service time of the task's handler, by device id. It overrides that device's `cpu_hz`."""
    is_local_queue_full: bool = False
    """Whether the local queue would reject the task. The local device is then a candidate only if no other is."""


class ReceivedGossip(NamedTuple):
    """A neighbour's gossip message, with the time of its arrival."""

    records: list[GossipRecord]
    received_s: float


class Route(NamedTuple):
    """The next hop towards a device, and the total number of hops to it."""

    next_hop: str
    hops: int


class PeerTable:
    """One device's table of nearby devices (its view), and the policy that chooses a device for each task.

    Args:
        options: The peer's options, including its initial policy.
        local_id: The id of this device.
        worker_count: The number of this device's workers.
        peers: The ids of the devices to which this device has a direct connection.

    Raises:
        ActionError: If `set_policy` rejects the initial policy.
    """

    def __init__(self, options: PeerOptions, local_id: str, worker_count: int, peers: Iterable[str]) -> None:
        self._device_ids = list(dict.fromkeys([local_id, *peers, *options.devices]))
        self.device_indices = {device_id: index for index, device_id in enumerate(self._device_ids)}
        """The index by which the kernels identify each known device, by id."""
        self.parameters = radio.pack_parameters(options.system)
        """The mesh's parameters, packed for the kernels."""
        self._slot_s = float(options.system.slot_s)
        self._max_hops = options.system.max_hops
        self._random = np.random.default_rng()
        self._view = np.zeros(VIEW_SIZE, gossip.VIEW_ENTRY)
        [self._view_state] = np.zeros(1, gossip.VIEW_STATE)
        self._outgoing_message = np.zeros(VIEW_SIZE, gossip.GOSSIP_RECORD)
        self._entry_indices = np.full(len(self._device_ids), NO_ENTRY)
        self._candidate_entries = np.zeros(VIEW_SIZE, np.int64)
        self._feature_rows = np.zeros((VIEW_SIZE, len(features.FEATURES)), np.float32)
        self._activations = np.zeros(scoring.ACTIVATIONS_SHAPE, np.float32)
        local_index = self.device_indices[local_id]
        gossip.reset_view(self._view, self._view_state, local_index, float(options.cpu_hz), worker_count)
        self.set_policy(options.policy)

    def set_policy(self, policy: Policy) -> None:
        """Set the policy that `choose_target` uses.

        Raises:
            ActionError: If `policy` is invalid, or needs the devices' true state, which only a simulator has.
        """
        compiled_policy = scoring.compile_policy(policy)
        if compiled_policy.feature_set == scoring.ALL_FEATURES:
            raise ActionError(f'the policy "{policy.name}" needs the true state, which only a simulator has')
        self.policy = policy
        self._compiled_policy = compiled_policy

    def run_gossip_round(
        self, messages: Iterable[tuple[ReceivedGossip, LinkCost]], backlog_s: float, now_s: float
    ) -> list[GossipRecord]:
        """Merge the neighbours' gossip into the table, expire stale entries, and build this device's own gossip.

        Call this once at the start of each time slot.

        Args:
            messages: Each neighbour's latest message, with the cost of the link to that neighbour.
            backlog_s: The expected remaining service time of this device's tasks in seconds, divided by its number of
                workers.
            now_s: The current monotonic time.

        Returns:
            The message to broadcast.
        """
        view = self._view
        view_state = self._view_state
        gossip.begin_slot(view, view_state, self._entry_indices, now_s)
        for message, link_cost in messages:
            records = self._pack_records(message)
            gossip.merge_gossip(
                view, view_state, self._entry_indices, records, link_cost.s_per_byte, link_cost.delay_s, self._slot_s
            )
        gossip.expire_entries(view, view_state, self._entry_indices, self._slot_s)
        record_count = gossip.build_gossip(view, view_state, self._max_hops, backlog_s, self._outgoing_message)
        return [
            GossipRecord(
                self._device_ids[device_index], hop_count, worker_count, max(now_s - timestamp_s, 0), *state_values
            )
            for device_index, hop_count, worker_count, timestamp_s, *state_values in self._outgoing_message[
                :record_count
            ].tolist()
        ]

    def _pack_records(self, message: ReceivedGossip) -> RecordArray:
        """Convert the records of `message` to a `GOSSIP_RECORD` array.

        Returns:
            The records whose device is in `device_indices` and whose `hops` is less than the mesh's `max_hops`.
        """
        record_tuples = []
        for record in message.records:
            if record.device in self.device_indices and record.hops < self._max_hops:
                device_index = self.device_indices[record.device]
                timestamp_s = message.received_s - record.age_s
                record_tuples.append((device_index, record.hops, record.workers, timestamp_s, *record.state_values))
        return np.array(record_tuples, gossip.GOSSIP_RECORD)

    def record_local_task(self, cycles: float) -> None:
        """Add a task that this device created, which needs `cycles`, to its averages `load` and `mean_service_s`."""
        gossip.record_local_task(self._view, self._view_state, self._slot_s, cycles)

    def record_remote_task(self, cycles: float) -> None:
        """Add a task's CPU `cycles` to this device's `inflow`, the moving average of the work from other devices."""
        gossip.record_remote_task(self._view, self._slot_s, cycles)

    def choose_target(
        self, cycles: float, size_bytes: float, backlog_s: float, now_s: float, constraints: PlacementConstraints
    ) -> str | None:
        """Choose a device for a task with the active policy, and add the task's work to that device's table entry.

        Args:
            cycles: The CPU cycles that the task needs.
            size_bytes: The task's data size, which determines its predicted transmission time.
            backlog_s: The expected remaining service time of this device's tasks in seconds, divided by its number of
                workers.
            now_s: The current monotonic time.
            constraints: The devices to exclude, the handler's measured service time on each device, and whether the
                local queue is full.

        Returns:
            The id of the candidate with the highest score, or None if there is no candidate. If the policy has a
            `sample_size`, only a random sample of the candidates is scored.
        """
        view = self._view
        policy = self._compiled_policy
        # Sampling must follow the exclusions, so the kernel is asked for all reachable devices.
        reachable_count = features.select_candidates(
            view, self._view_state, policy.max_hops, 0, self._random, self._candidate_entries
        )
        reachable_entry_indices = self._candidate_entries[:reachable_count]
        reachable_device_ids = [self._device_ids[device] for device in view["device"][reachable_entry_indices].tolist()]
        candidate_entry_indices = reachable_entry_indices[
            [device not in constraints.excluded_devices for device in reachable_device_ids]
        ]
        if constraints.is_local_queue_full and len(candidate_entry_indices) > 1:
            candidate_entry_indices = candidate_entry_indices[candidate_entry_indices != LOCAL_ENTRY]
        if policy.sample_size:
            candidate_entry_indices = self._random.permutation(candidate_entry_indices)[: policy.sample_size]
        if len(candidate_entry_indices) == 0:
            return None

        # Substitute the speeds that the measured service times imply, for this decision only.
        reported_speeds_hz = view["cpu_hz"].copy()
        for entry_index, device in zip(reachable_entry_indices.tolist(), reachable_device_ids, strict=True):
            if device in constraints.service_times_s:
                view["cpu_hz"][entry_index] = cycles / constraints.service_times_s[device]
        feature_rows = self._feature_rows[: len(candidate_entry_indices)]
        features.compute_features(
            view,
            self._view_state,
            self.parameters,
            candidate_entry_indices,
            feature_rows,
            True,
            backlog_s,
            cycles,
            size_bytes,
            now_s,
        )
        target_entry_index = candidate_entry_indices[
            scoring.choose_candidate(policy, feature_rows, self._activations, self._random)
        ]
        gossip.record_assignment(view, target_entry_index, cycles)
        view["cpu_hz"] = reported_speeds_hz
        return self._device_ids[int(view["device"][target_entry_index])]

    def find_route(self, target: str) -> Route | None:
        """Return the route to a device, or None if that device is not in the table."""
        target_entry_index = self._find_entry(target)
        if target_entry_index == NO_ENTRY:
            return None
        next_hop_entry_index = self._view["next_hop_entry"][target_entry_index]
        return Route(
            self._device_ids[self._view["device"][next_hop_entry_index]], int(self._view["hops"][target_entry_index])
        )

    def reserve_link(self, peer: str, airtime_s: float, now_s: float) -> float:
        """Reserve the link to a neighbour for `airtime_s` seconds, after any earlier transfers. Return the end time."""
        return gossip.reserve_link(self._view, self._find_entry(peer), airtime_s, now_s)

    def get_link_wait_s(self, peer: str, now_s: float) -> float:
        """Return the seconds until the link to `peer` is idle, or 0 if `peer` is not in the table."""
        entry_index = self._find_entry(peer)
        if entry_index == NO_ENTRY:
            return 0.0
        return max(float(self._view["link_free_s"][entry_index]) - now_s, 0.0)

    def remove_device(self, device: str) -> None:
        """Remove `device` from the table, with every device reached through it. Later gossip can add them again."""
        if device in self.device_indices:
            gossip.remove_device(self._view, self._view_state["entry_count"], self.device_indices[device])

    def _find_entry(self, device_id: str) -> int:
        return gossip.find_entry(self._view, self._view_state["entry_count"], self.device_indices[device_id])


def warm_up_kernels() -> None:
    """Call the numba functions that a peer uses, so that JIT compilation does not delay the first tasks."""
    peer_table = PeerTable(PeerOptions(), "local", 1, ["remote"])
    idle_record = GossipRecord("remote", 0, 1, 0.0, 1e9, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    peer_table.run_gossip_round([(ReceivedGossip([idle_record], 0.0), LinkCost(1e-8, 0.0))], 0.0, 0.0)
    peer_table.record_local_task(1.0)
    peer_table.record_remote_task(1.0)
    peer_table.choose_target(1.0, 1.0, 0.0, 0.0, PlacementConstraints())
    peer_table.reserve_link("remote", 0.0, 0.0)
    peer_table.remove_device("remote")
    trajectories = np.zeros(2, radio.TRAJECTORY)
    radio.compute_cpu_energy_j(peer_table.parameters, 1.0, 1.0)
    radio.update_positions(trajectories, 1.0, 0.0)
    radio.compute_s_per_byte(peer_table.parameters, trajectories, 0, 1)
