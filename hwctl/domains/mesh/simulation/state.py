"""The state of a simulated mesh as arrays, and the kernels that move its devices and exchange their gossip."""

from typing import NamedTuple

import numpy as np

from hwctl.core.jit.arrays import FeatureArray, FloatArray, IntArray, RecordArray, make_record_dtype
from hwctl.core.jit.kernel import kernel, no_alloc_kernel
from hwctl.domains.mesh.demand import Demand
from hwctl.domains.mesh.policy import gossip
from hwctl.domains.mesh.policy.features import FEATURES
from hwctl.domains.mesh.policy.gossip import LOCAL_ENTRY, MAX_NEIGHBOURS, NO_ENTRY, VIEW_SIZE
from hwctl.domains.mesh.policy.scoring import ACTIVATIONS_SHAPE
from hwctl.domains.mesh.simulation import radio
from hwctl.domains.mesh.types import Network
from hwctl.domains.tasks import event_queue
from hwctl.domains.tasks.metrics import NODE_COUNTERS

NO_DEVICE = -1

_SCALARS = make_record_dtype(
    f"{event_queue.COUNTER_FIELDS} gossip_round_count arrival_index retry_count gossip_record_count",
    "now_s energy_j mean_cycles mean_bytes",
)
"""The record type of the simulation's scalar state. `arrival_index` is the next arrival of the current batch."""
_DEVICE = make_record_dtype("up first_worker message_length task_count next_in_cell", "inbound_work_s")
"""The record type of a device.

`first_worker` is an index into `worker_free_s`. `message_length` is the number of records in its last gossip message.
`task_count` is the number of tasks that are queued or running on it, and `inbound_work_s` is the service time of those
in transit to it. `next_in_cell` links the devices of one grid cell.
"""
_TASK = make_record_dtype(
    "id origin current_device target second_last_sender last_sender hops attempt_count stage next_slot",
    "arrival_s cycles size_bytes",
)
"""The record type of a task in progress. The two senders are the last devices that transmitted it, or `NO_DEVICE`."""
_LINK = make_record_dtype("device", "s_per_byte")


class SimulationState(NamedTuple):
    """All state of a simulated mesh, as arrays that kernels update in place."""

    scalars: RecordArray
    """An array of one `_SCALARS` record."""
    parameters: RecordArray
    """The array from `radio.pack_parameters`."""
    trajectories: RecordArray
    """A `TRAJECTORY` record for each device."""
    devices: RecordArray
    """A `_DEVICE` record for each device."""
    worker_free_s: FloatArray
    """The time at which each worker of each device finishes all tasks that are assigned to it."""
    view_states: RecordArray
    """A `VIEW_STATE` record for each device."""
    views: RecordArray
    """A row of `VIEW_ENTRY` records for each device."""
    messages: RecordArray
    """A row of `GOSSIP_RECORD` records for each device, which holds its last broadcast."""
    node_counters: RecordArray
    """A `NODE_COUNTERS` record for each device."""
    tasks: RecordArray
    """The pool of `_TASK` records."""
    heap: RecordArray
    """The event heap."""
    outcomes: RecordArray
    """The buffer of `OUTCOME` records."""

    # The remaining fields are work arrays, which let the kernels run without allocating.
    cell_heads: IntArray
    """The first device in each cell of the spatial grid, or `NO_DEVICE`."""
    neighbour_links: RecordArray
    """The links of the device whose neighbours were last searched for."""
    entry_indices: IntArray
    """The gossip kernels' map from a device's index to its index in the view that is being updated."""
    candidate_entries: IntArray
    """The view index of each candidate of the current decision."""
    feature_rows: FeatureArray
    """The features of each candidate of the current decision."""
    activations: FeatureArray
    """The activations of the hidden layers of the policy's perceptron."""

    def prepare_for_arrivals(self, arrival_count: int) -> SimulationState:
        """Empty `outcomes`, reset the index of the next arrival to 0, and make room for `arrival_count` more tasks.

        Returns:
            `self` if it has enough room, and otherwise a state with larger `tasks`, `heap` and `outcomes` arrays.
        """
        self.scalars["arrival_index"] = 0
        tasks, heap, outcomes = event_queue.ensure_capacity(
            self.scalars, self.tasks, self.heap, self.outcomes, arrival_count
        )
        return self if tasks is self.tasks else self._replace(tasks=tasks, heap=heap, outcomes=outcomes)


def create_simulation_state(
    network: Network, demand: Demand, rng: np.random.Generator, node_counters: RecordArray | None = None
) -> SimulationState:
    """Create the state of an idle mesh at time zero.

    Args:
        network: The mesh's devices, and its radio, mobility and gossip settings.
        demand: The rig's `[workload]` table. A task needs `arrival.work * demand.mean_cycles` CPU cycles, and has
            `arrival.size * demand.mean_bytes` bytes.
        rng: The generator for the devices' trajectories.
        node_counters: One `NODE_COUNTERS` record per device, to which the simulation adds its measurements. By default,
            zeroed records are allocated.

    Returns:
        The state, with an empty task pool. Call its `prepare_for_arrivals` before simulating tasks.
    """
    device_count = len(network.devices)
    worker_counts = np.array([device.workers for device in network.devices])
    view_shape = (device_count, min(device_count, VIEW_SIZE))
    # Cells are at least `range_m` wide, so a device's neighbours are in its own cell or an adjacent one.
    cells_per_side = int(max(min(network.side_m / max(network.range_m, 1e-9), device_count**0.5), 1))
    tasks, heap, outcomes = event_queue.allocate_arrays(_TASK)
    sim = SimulationState(
        scalars=np.zeros(1, _SCALARS),
        parameters=radio.pack_parameters(network),
        trajectories=radio.sample_trajectories(network, network.devices, rng),
        devices=np.zeros(device_count, _DEVICE),
        worker_free_s=np.zeros(worker_counts.sum()),
        view_states=np.zeros(device_count, gossip.VIEW_STATE),
        views=np.zeros(view_shape, gossip.VIEW_ENTRY),
        messages=np.zeros(view_shape, gossip.GOSSIP_RECORD),
        node_counters=np.zeros(device_count, NODE_COUNTERS) if node_counters is None else node_counters,
        tasks=tasks,
        heap=heap,
        outcomes=outcomes,
        cell_heads=np.zeros((cells_per_side, cells_per_side), np.int64),
        neighbour_links=np.zeros(MAX_NEIGHBOURS, _LINK),
        entry_indices=np.full(device_count, NO_ENTRY),
        candidate_entries=np.zeros(VIEW_SIZE, np.int64),
        feature_rows=np.zeros((VIEW_SIZE, len(FEATURES)), np.float32),
        activations=np.zeros(ACTIVATIONS_SHAPE, np.float32),
    )
    sim.scalars["mean_cycles"] = demand.mean_cycles
    sim.scalars["mean_bytes"] = demand.mean_bytes
    sim.devices["up"] = 1
    sim.devices["first_worker"] = worker_counts.cumsum() - worker_counts
    _reset_views(sim, np.array([device.cpu_hz for device in network.devices], float), worker_counts)
    return sim


@kernel
def _reset_views(sim: SimulationState, speeds_hz: FloatArray, worker_counts: IntArray) -> None:
    for device_index in range(len(worker_counts)):
        gossip.reset_view(
            sim.views[device_index],
            sim.view_states[device_index],
            device_index,
            speeds_hz[device_index],
            worker_counts[device_index],
        )


@no_alloc_kernel
def get_worker_slice(sim: SimulationState, device: int) -> slice:
    """Return the slice of `sim.worker_free_s` that belongs to `device`."""
    first_worker_index = sim.devices[device].first_worker
    return slice(first_worker_index, first_worker_index + sim.views[device, LOCAL_ENTRY].workers)


@no_alloc_kernel
def find_earliest_worker(sim: SimulationState, device: int) -> int:
    """Return the index in `sim.worker_free_s` of the worker of `device` that becomes idle first."""
    worker_slice = get_worker_slice(sim, device)
    earliest_worker_index: int = worker_slice.start
    for worker_index in range(worker_slice.start + 1, worker_slice.stop):
        if sim.worker_free_s[worker_index] < sim.worker_free_s[earliest_worker_index]:
            earliest_worker_index = worker_index
    return earliest_worker_index


@no_alloc_kernel
def compute_backlog_s(sim: SimulationState, device: int) -> float:
    """Return the remaining service time of the device's tasks, divided by its number of workers."""
    busy_until_times_s = sim.worker_free_s[get_worker_slice(sim, device)]
    total_backlog_s = 0.0
    for free_time_s in busy_until_times_s:
        total_backlog_s += max(free_time_s - sim.scalars[0].now_s, 0.0)
    return total_backlog_s / len(busy_until_times_s)


@no_alloc_kernel
def run_gossip_round(sim: SimulationState) -> None:
    """Simulate one round of gossip, after moving the devices to their current positions.

    Each device that is up merges the messages that its neighbours wrote in the previous round. It then writes its own
    message for the next round.
    """
    scalars = sim.scalars[0]
    parameters = sim.parameters[0]
    scalars.gossip_round_count += 1
    radio.update_positions(sim.trajectories, parameters.side_m, scalars.now_s)

    sim.cell_heads[:] = NO_DEVICE
    for device_index, device in enumerate(sim.devices):
        if device.up:
            cell_row, cell_column = _get_grid_cell(sim, device_index)
            device.next_in_cell = sim.cell_heads[cell_row, cell_column]
            sim.cell_heads[cell_row, cell_column] = device_index

    # A message takes one slot to arrive, so all devices merge the old messages before any writes a new one.
    for device_index, device in enumerate(sim.devices):
        if not device.up:
            continue
        view = sim.views[device_index]
        view_state = sim.view_states[device_index]
        gossip.begin_slot(view, view_state, sim.entry_indices, scalars.now_s)
        neighbour_count = _find_neighbours(sim, device_index)
        for link in sim.neighbour_links[:neighbour_count]:
            message = sim.messages[link.device, : sim.devices[link.device].message_length]
            gossip.merge_gossip(view, view_state, sim.entry_indices, message, link.s_per_byte, 0.0, parameters.slot_s)
            scalars.gossip_record_count += len(message)
        gossip.expire_entries(view, view_state, sim.entry_indices, parameters.slot_s)

    for device_index, device in enumerate(sim.devices):
        if device.up:
            device.message_length = gossip.build_gossip(
                sim.views[device_index],
                sim.view_states[device_index],
                parameters.max_hops,
                compute_backlog_s(sim, device_index),
                sim.messages[device_index],
            )


@no_alloc_kernel
def _find_neighbours(sim: SimulationState, device_index: int) -> int:
    """Fill `sim.neighbour_links` with a link to each peer that is in radio range of the device `device_index`.

    Returns:
        The number of links written. Only the `MAX_NEIGHBOURS` fastest are kept.
    """
    cell_row, cell_column = _get_grid_cell(sim, device_index)
    cells_per_side = len(sim.cell_heads)
    links = sim.neighbour_links
    link_count = 0
    for adjacent_row in range(max(cell_row - 1, 0), min(cell_row + 2, cells_per_side)):
        for adjacent_column in range(max(cell_column - 1, 0), min(cell_column + 2, cells_per_side)):
            peer_index = sim.cell_heads[adjacent_row, adjacent_column]
            while peer_index != NO_DEVICE:
                s_per_byte = np.inf
                if peer_index != device_index:
                    s_per_byte = radio.compute_s_per_byte(sim.parameters, sim.trajectories, device_index, peer_index)
                if s_per_byte < np.inf:
                    link_index = link_count if link_count < len(links) else _find_slowest_link(links)
                    if link_index == link_count or s_per_byte < links[link_index].s_per_byte:
                        links[link_index].device = peer_index
                        links[link_index].s_per_byte = s_per_byte
                        link_count = max(link_count, link_index + 1)
                peer_index = sim.devices[peer_index].next_in_cell
    return link_count


@no_alloc_kernel
def _find_slowest_link(links: RecordArray) -> int:
    slowest_index = 0
    for link_index, link in enumerate(links):
        if link.s_per_byte > links[slowest_index].s_per_byte:
            slowest_index = link_index
    return slowest_index


@no_alloc_kernel
def _get_grid_cell(sim: SimulationState, device_index: int) -> tuple[int, int]:
    """Return the row and column of the device's cell in the spatial grid that speeds up the search for neighbours."""
    trajectory = sim.trajectories[device_index]
    cells_per_side = len(sim.cell_heads)
    cells_per_m = cells_per_side / sim.parameters[0].side_m
    cell_row = min(int(trajectory.x * cells_per_m), cells_per_side - 1)
    cell_column = min(int(trajectory.y * cells_per_m), cells_per_side - 1)
    return cell_row, cell_column
