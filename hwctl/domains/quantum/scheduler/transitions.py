"""The kernels that change the states of tasks and nodes, list legal assignments and accumulate the reward terms.

An offer is a legal assignment of a task to a node. The window holds the oldest pending tasks, which are the only ones
that the agent sees and that get offers.

Every function operates on one episode. A backend calls them from Python, and the training problem calls them from
compiled code for thousands of episodes. Equation numbers refer to Liu (2026).
"""

import math

import numpy as np

from hwctl.core.jit.arrays import IntArray, RecordArray
from hwctl.core.jit.kernel import kernel, no_alloc_kernel
from hwctl.domains.quantum.scheduler.regions import find_best_region, find_largest_free_size
from hwctl.domains.quantum.scheduler.state_arrays import (
    BUSY,
    CANCELLED,
    ERROR,
    EXECUTION_FAILED,
    EXPIRED,
    FREE,
    IDLE,
    INTERRUPTED,
    LATE,
    MAINTENANCE,
    ON_TIME,
    PENDING,
    REJECTED,
    RUNNING,
    UNPLACEABLE,
    Episode,
    FleetArrays,
)

_DEADLINE_TOLERANCE_S = 1e-9


@kernel
def get_episode(episode_batch: Episode, episode_index: int) -> Episode:
    """Return a view of the episode at `episode_index` in `episode_batch`."""
    return Episode(
        episode_batch.tasks[episode_index],
        episode_batch.outages[episode_index],
        episode_batch.nodes[episode_index],
        episode_batch.qubit_owners[episode_index],
        episode_batch.window_task_ids[episode_index],
        episode_batch.running_task_ids[episode_index],
        episode_batch.ended_task_ids[episode_index],
        episode_batch.offers[episode_index],
        episode_batch.offer_regions[episode_index],
        episode_batch.progress[episode_index],
        episode_batch.totals[episode_index],
    )


@no_alloc_kernel
def reset_episode(fleet_arrays: FleetArrays, episode: Episode) -> None:
    """Reset `episode` to time zero, with all nodes idle and no task arrived. `tasks` and `outages` are unchanged."""
    episode_scalars = episode.progress[0]
    episode_scalars.time_s = 0.0
    episode_scalars.arrival_rate = 0.0
    episode_scalars.task_count = len(episode.tasks)
    episode_scalars.arrived_count = 0
    episode_scalars.admitted_count = 0
    episode_scalars.window_count = 0
    episode_scalars.running_count = 0
    episode_scalars.ended_count = 0
    episode_scalars.started_outage_count = 0
    episode_scalars.allocated_qubit_count = 0
    for qubit_index in range(len(fleet_arrays.qubits)):
        episode.qubit_owners[qubit_index] = fleet_arrays.qubits[qubit_index].owner
    for node_index in range(len(fleet_arrays.nodes)):
        node_state = episode.nodes[node_index]
        node_spec = fleet_arrays.nodes[node_index]
        node_state.free_qubit_count = node_spec.working_qubit_count
        node_state.largest_free_size = node_spec.capacity
        node_state.running_count = 0
        node_state.error_end_s = 0.0
        node_state.maintenance_end_s = 0.0
        node_state.load_s = 0.0


@no_alloc_kernel
def is_finished(episode: Episode) -> bool:
    """Return whether every task of `episode` has ended."""
    episode_scalars = episode.progress[0]
    return bool(episode_scalars.ended_count == episode_scalars.task_count)


@no_alloc_kernel
def find_next_event_s(episode: Episode) -> float:
    """Return the time of the next scheduled event, or infinity if there is none. A `Wait` action ends at that time.

    These events count:

    - The next task arrives.
    - A running task ends or is cancelled. A task on a real device has no known end time.
    - A node's outage ends while tasks are pending.
    - A pending task is cancelled or expires. This counts only if none of the above is scheduled.
    - An outage starts. This counts only if one of the above is scheduled after it.
    """
    episode_scalars = episode.progress[0]
    next_event_s = math.inf
    if episode_scalars.arrived_count < episode_scalars.task_count:
        next_event_s = episode.tasks[episode_scalars.arrived_count].arrival_s
    for task_list_index in range(episode_scalars.running_count):
        task = episode.tasks[episode.running_task_ids[task_list_index]]
        next_event_s = min(next_event_s, task.end_s, task.cancel_s)
    for node_state in episode.nodes:
        recovery_s = max(node_state.error_end_s, node_state.maintenance_end_s)
        if episode_scalars.window_count and recovery_s > episode_scalars.time_s:
            next_event_s = min(next_event_s, recovery_s)
    # The end of a pending task creates no offer, so it ends a wait only if there is no other event.
    if next_event_s == math.inf:
        for task_list_index in range(episode_scalars.window_count):
            task = episode.tasks[episode.window_task_ids[task_list_index]]
            next_event_s = min(next_event_s, task.cancel_s, task.deadline_s - task.min_duration_s / 2)
    if next_event_s < math.inf and episode_scalars.started_outage_count < len(episode.outages):
        next_event_s = min(next_event_s, episode.outages[episode_scalars.started_outage_count].start_s)
    return float(next_event_s)


@no_alloc_kernel
def advance_time(fleet_arrays: FleetArrays, episode: Episode, time_s: float) -> None:
    """Advance the episode's clock to `time_s`, and process the task ends, outages and arrivals that are due.

    This also accumulates the qubit-second totals, and updates the list of visible pending tasks and the nodes' states.
    """
    episode_scalars = episode.progress[0]
    episode_totals = episode.totals[0]
    elapsed_s = time_s - episode_scalars.time_s
    episode_scalars.time_s = time_s
    episode_scalars.arrival_rate *= math.exp(-elapsed_s / episode_scalars.typical_work_s)
    episode_totals.allocated_qubit_s += elapsed_s * episode_scalars.allocated_qubit_count
    for node_spec in fleet_arrays.nodes:
        episode_totals.qubit_s += elapsed_s * node_spec.working_qubit_count

    # In reverse order, because ending a task moves the last running task into its slot.
    for running_index in range(episode_scalars.running_count - 1, -1, -1):
        task_id = episode.running_task_ids[running_index]
        task = episode.tasks[task_id]
        if min(task.end_s, task.cancel_s) <= time_s:
            completed_state = ON_TIME if task.end_s <= task.deadline_s + _DEADLINE_TOLERANCE_S else LATE
            final_state = completed_state if task.end_s <= task.cancel_s else CANCELLED
            end_task(fleet_arrays, episode, task_id, final_state)

    outages = episode.outages
    while (
        episode_scalars.started_outage_count < len(outages)
        and outages[episode_scalars.started_outage_count].start_s <= time_s
    ):
        _start_outage(fleet_arrays, episode, outages[episode_scalars.started_outage_count])
        episode_scalars.started_outage_count += 1

    while (
        episode_scalars.arrived_count < episode_scalars.task_count
        and episode.tasks[episode_scalars.arrived_count].arrival_s <= time_s
    ):
        episode_totals.arrived_count += 1
        episode_totals.arrived_priority += episode.tasks[episode_scalars.arrived_count].priority
        episode_scalars.arrival_rate += 1 / episode_scalars.typical_work_s
        episode_scalars.arrived_count += 1

    _update_window(fleet_arrays, episode)
    _update_node_states(episode)


@no_alloc_kernel
def update_offers(fleet_arrays: FleetArrays, episode: Episode) -> int:
    """Fill `episode.offers` with the legal assignments of the visible pending tasks to nodes. Return their count."""
    episode_scalars = episode.progress[0]
    episode_scalars.offer_count = 0
    for window_index in range(episode_scalars.window_count):
        task_id = episode.window_task_ids[window_index]
        task = episode.tasks[task_id]
        for node_index in range(len(fleet_arrays.nodes)):
            node_state = episode.nodes[node_index]
            node_spec = fleet_arrays.nodes[node_index]
            hop_count = fleet_arrays.hop_counts[task.origin_index, node_index]
            duration_s = _predict_duration_s(task, node_spec, hop_count * fleet_arrays.hop_s)
            if (
                node_state.state <= BUSY
                and task.width <= node_state.largest_free_size
                and not (task.exclusive and node_state.free_qubit_count < node_spec.working_qubit_count)
                and is_compatible(task, node_spec)
                and episode_scalars.time_s + duration_s <= task.deadline_s
            ):
                offer = episode.offers[episode_scalars.offer_count]
                offer.task_id = task_id
                offer.node_index = node_index
                offer.hop_count = hop_count
                offer.duration_s = duration_s
                offer.allocated_qubit_count = node_spec.working_qubit_count if task.exclusive else task.width
                episode_scalars.offer_count += 1
    return int(episode_scalars.offer_count)


@no_alloc_kernel
def select_offer_regions(fleet_arrays: FleetArrays, episode: Episode) -> None:
    """Choose the qubits for each assignment in `episode.offers`, and write them to `episode.offer_regions`.

    This also sets each offer's predicted `fidelity` and `swap_count`.
    """
    for offer_index in range(episode.progress[0].offer_count):
        offer = episode.offers[offer_index]
        task = episode.tasks[offer.task_id]
        region_qubits = episode.offer_regions[offer_index]
        offer.fidelity, offer.swap_count = find_best_region(
            fleet_arrays, episode.qubit_owners, offer.node_index, task, region_qubits
        )


@no_alloc_kernel
def assign_task(fleet_arrays: FleetArrays, episode: Episode, offer: RecordArray, region: IntArray) -> None:
    """Start the task that `offer` names on the offer's node, and update the reward terms.

    `region` holds the task's qubits, as indices into `fleet_arrays.qubits`.
    """
    episode_scalars = episode.progress[0]
    episode_totals = episode.totals[0]
    task = episode.tasks[offer.task_id]
    node_state = episode.nodes[offer.node_index]
    node_spec = fleet_arrays.nodes[offer.node_index]

    task.state = RUNNING
    task.node_index = offer.node_index
    task.fidelity = offer.fidelity
    task.start_s = episode_scalars.time_s
    task.predicted_end_s = episode_scalars.time_s + offer.duration_s
    if fleet_arrays.has_device_queues:
        task.end_s = math.inf
        task.allocated_qubit_count = 0
    else:
        task.end_s = task.predicted_end_s
        task.allocated_qubit_count = offer.allocated_qubit_count

    if task.allocated_qubit_count:
        for qubit_index in region:
            episode.qubit_owners[qubit_index] = offer.task_id
        node_state.free_qubit_count -= task.allocated_qubit_count
        if node_state.free_qubit_count:
            node_state.largest_free_size = find_largest_free_size(fleet_arrays, episode.qubit_owners, offer.node_index)
        else:
            node_state.largest_free_size = 0
    node_state.running_count += 1
    node_state.load_s += offer.allocated_qubit_count * offer.duration_s / node_spec.working_qubit_count
    episode.running_task_ids[episode_scalars.running_count] = offer.task_id
    episode_scalars.running_count += 1
    episode_scalars.allocated_qubit_count += task.allocated_qubit_count

    episode_totals.started_count += 1
    episode_totals.wait_s += episode_scalars.time_s - task.arrival_s
    episode_totals.utilisation += episode_scalars.allocated_qubit_count / len(fleet_arrays.qubits)
    episode_totals.duration += offer.duration_s  # equation 3.4
    episode_totals.swap += offer.swap_count  # equation 3.7
    episode_totals.distance += offer.hop_count


@no_alloc_kernel
def end_task(fleet_arrays: FleetArrays, episode: Episode, task_id: int, final_state: int) -> None:
    """Move a pending or running task to `final_state`, free its qubits, and update the reward terms."""
    episode_scalars = episode.progress[0]
    episode_totals = episode.totals[0]
    task = episode.tasks[task_id]
    if task.state == RUNNING:
        _release_task(fleet_arrays, episode, task_id)
    task.state = final_state
    episode.ended_task_ids[episode_scalars.ended_count] = task_id
    episode_scalars.ended_count += 1
    if final_state == ON_TIME:
        episode_totals.completion += 1
        episode_totals.priority += task.priority
        episode_totals.efficiency += min(task.min_duration_s / (task.end_s - task.arrival_s), 1)
        episode_totals.fairness += _compute_jain_index(episode.nodes)
    elif final_state == CANCELLED:
        episode_totals.cancelled_count += 1
        episode_totals.cancelled_priority += task.priority
    else:
        episode_totals.loss += task.priority
        episode_totals.rejection += final_state == REJECTED
        episode_totals.deadline += final_state in (LATE, EXPIRED)
        episode_totals.failure += UNPLACEABLE <= final_state <= EXECUTION_FAILED
    if final_state == LATE:
        episode_totals.late_count += 1
        episode_totals.lateness += task.end_s - task.deadline_s  # equation 3.5
    if final_state <= LATE:
        episode_totals.fidelity += task.fidelity


@no_alloc_kernel
def fail_unplaceable_tasks(fleet_arrays: FleetArrays, episode: Episode) -> None:
    """End every pending task in `episode.window_task_ids`, with the final state `UNPLACEABLE`.

    Call this when those tasks can never start: none can be assigned, no task is running, and no event is scheduled.
    """
    for window_index in range(episode.progress[0].window_count):
        end_task(fleet_arrays, episode, episode.window_task_ids[window_index], UNPLACEABLE)


@kernel
def compute_best_fidelity(fleet_arrays: FleetArrays, qubit_owners: IntArray, task: RecordArray) -> float:
    """Return the task's highest predicted fidelity on any node's free qubits, or 0 if no node is compatible."""
    best_fidelity = 0.0
    region_qubits = np.empty(task.width, np.int64)
    for node_index in range(len(fleet_arrays.nodes)):
        if is_compatible(task, fleet_arrays.nodes[node_index]):
            fidelity, _ = find_best_region(fleet_arrays, qubit_owners, node_index, task, region_qubits)
            best_fidelity = max(best_fidelity, fidelity)
    return best_fidelity


@no_alloc_kernel
def is_compatible(task: RecordArray, node_spec: RecordArray) -> bool:
    """Return whether a node could run `task` if the node were idle.

    The node needs `task.width` connected working qubits, and a `gate_error` of at most `task.max_gate_error`.
    """
    return bool(task.width <= node_spec.capacity and node_spec.gate_error <= task.max_gate_error)


@no_alloc_kernel
def _predict_duration_s(task: RecordArray, node_spec: RecordArray, transfer_s: float) -> float:
    return float(task.work_s / node_spec.speed + transfer_s)


@no_alloc_kernel
def _release_task(fleet_arrays: FleetArrays, episode: Episode, task_id: int) -> None:
    """Remove `task_id` from the running tasks of `episode`, and free its qubits."""
    episode_scalars = episode.progress[0]
    task = episode.tasks[task_id]
    node_state = episode.nodes[task.node_index]
    node_spec = fleet_arrays.nodes[task.node_index]
    episode_scalars.running_count -= 1
    running_index = episode_scalars.running_count
    while episode.running_task_ids[running_index] != task_id:
        running_index -= 1
    episode.running_task_ids[running_index] = episode.running_task_ids[episode_scalars.running_count]
    for qubit_index in range(node_spec.qubit_start, node_spec.qubit_stop):
        if episode.qubit_owners[qubit_index] == task_id:
            episode.qubit_owners[qubit_index] = FREE
    episode_scalars.allocated_qubit_count -= task.allocated_qubit_count
    node_state.running_count -= 1
    node_state.free_qubit_count += task.allocated_qubit_count
    if node_state.free_qubit_count == node_spec.working_qubit_count:
        node_state.largest_free_size = node_spec.capacity
    else:
        node_state.largest_free_size = find_largest_free_size(fleet_arrays, episode.qubit_owners, task.node_index)


@no_alloc_kernel
def _start_outage(fleet_arrays: FleetArrays, episode: Episode, outage: RecordArray) -> None:
    """Make the node of `outage` unavailable until `outage.end_s`.

    If `outage.state` is `ERROR`, the node's running tasks fail. If it is `MAINTENANCE`, they continue.
    """
    node_state = episode.nodes[outage.node_index]
    if outage.state == MAINTENANCE:
        node_state.maintenance_end_s = max(node_state.maintenance_end_s, outage.end_s)
        return
    node_state.error_end_s = max(node_state.error_end_s, outage.end_s)
    for running_index in range(episode.progress[0].running_count - 1, -1, -1):
        task_id = episode.running_task_ids[running_index]
        if episode.tasks[task_id].node_index == outage.node_index:
            end_task(fleet_arrays, episode, task_id, INTERRUPTED)


@no_alloc_kernel
def _update_window(fleet_arrays: FleetArrays, episode: Episode) -> None:
    """Update `episode.window_task_ids`, the oldest pending tasks, which are the only ones that the agent sees.

    Tasks that have started or ended are removed, and newer arrivals replace them. A task is ended here if it fits no
    node, has been cancelled, or can no longer meet its deadline. Tasks outside the window are not examined, so a long
    queue does not slow this down.
    """
    episode_scalars = episode.progress[0]
    window_task_ids = episode.window_task_ids
    previous_window_count = episode_scalars.window_count
    episode_scalars.window_count = 0
    read_index = 0
    while read_index < previous_window_count or (
        episode_scalars.window_count < len(window_task_ids)
        and episode_scalars.admitted_count < episode_scalars.arrived_count
    ):
        is_new_task = read_index >= previous_window_count
        task_id = episode_scalars.admitted_count if is_new_task else window_task_ids[read_index]
        task = episode.tasks[task_id]
        if is_new_task:
            episode_scalars.admitted_count += 1
            task.state = PENDING
            task.min_duration_s = math.inf
            for node_index in range(len(fleet_arrays.nodes)):
                node_spec = fleet_arrays.nodes[node_index]
                if is_compatible(task, node_spec):
                    transfer_s = fleet_arrays.hop_counts[task.origin_index, node_index] * fleet_arrays.hop_s
                    task.min_duration_s = min(task.min_duration_s, _predict_duration_s(task, node_spec, transfer_s))
        read_index += 1
        if task.state != PENDING:
            continue
        if task.min_duration_s == math.inf:
            end_task(fleet_arrays, episode, task_id, UNPLACEABLE)
        elif task.cancel_s <= min(episode_scalars.time_s, task.deadline_s - task.min_duration_s):
            end_task(fleet_arrays, episode, task_id, CANCELLED)
        elif episode_scalars.time_s + task.min_duration_s > task.deadline_s:
            end_task(fleet_arrays, episode, task_id, EXPIRED)
        else:
            window_task_ids[episode_scalars.window_count] = task_id
            episode_scalars.window_count += 1


@no_alloc_kernel
def _update_node_states(episode: Episode) -> None:
    """Recompute each node's `state` (such as `IDLE` or `ERROR`) and the predicted remaining times of its tasks."""
    episode_scalars = episode.progress[0]
    for node_state in episode.nodes:
        node_state.remaining_qubit_s = 0.0
        node_state.max_remaining_s = 0.0
        node_state.min_remaining_s = math.inf if node_state.running_count else 0.0
        if node_state.error_end_s > episode_scalars.time_s:
            node_state.state = ERROR
        elif node_state.maintenance_end_s > episode_scalars.time_s:
            node_state.state = MAINTENANCE
        else:
            node_state.state = BUSY if node_state.running_count else IDLE
    for running_index in range(episode_scalars.running_count):
        task = episode.tasks[episode.running_task_ids[running_index]]
        node_state = episode.nodes[task.node_index]
        remaining_s = max(task.predicted_end_s - episode_scalars.time_s, 0.0)
        node_state.remaining_qubit_s += task.allocated_qubit_count * remaining_s
        node_state.max_remaining_s = max(node_state.max_remaining_s, remaining_s)
        node_state.min_remaining_s = min(node_state.min_remaining_s, remaining_s)


@no_alloc_kernel
def _compute_jain_index(node_states: RecordArray) -> float:
    """Return Jain's fairness index of the nodes' loads, which is 1 if all loads are equal."""
    load_sum = squared_load_sum = 0.0
    for node_state in node_states:
        load_sum += node_state.load_s
        squared_load_sum += node_state.load_s**2
    return load_sum**2 / (len(node_states) * squared_load_sum)
