"""The kernels that simulate each task: the choice of its target device, transmission, queueing and execution.

A task's origin is the device that created it. `task_slot` is always an index into `sim.tasks`, and is unrelated to the
time slots of the gossip protocol.
"""

import numpy as np

from hwctl.core.jit.arrays import RecordArray
from hwctl.core.jit.kernel import kernel, no_alloc_kernel
from hwctl.domains.mesh.policy import features, gossip, scoring
from hwctl.domains.mesh.policy.gossip import LOCAL_ENTRY, NO_ENTRY
from hwctl.domains.mesh.policy.scoring import CompiledPolicy
from hwctl.domains.mesh.simulation import radio
from hwctl.domains.mesh.simulation.state import (
    NO_DEVICE,
    SimulationState,
    compute_backlog_s,
    find_earliest_worker,
    get_worker_slice,
    run_gossip_round,
)
from hwctl.domains.mesh.types import MAX_OFFLOAD_ATTEMPTS
from hwctl.domains.tasks import event_queue

# The values of a task's `stage` field. `ACCEPTED` covers both waiting for a worker and running.
UNASSIGNED, IN_TRANSIT, ACCEPTED = range(3)
NO_TASK = -1
_UNREACHABLE_FINISH_S = 1e6
_MAX_IDLE_GOSSIP_ROUNDS = 50
"""The maximum number of idle gossip rounds that are simulated before a task's event, when there is no time limit."""


@kernel
def run_policy(
    sim: SimulationState, policy: CompiledPolicy, arrivals: RecordArray, until_s: float, rng: np.random.Generator
) -> None:
    """Advance the simulation while every device follows one policy.

    Args:
        sim: The simulation to advance. Call `sim.prepare_for_arrivals(len(arrivals))` first, and pass its result.
        policy: The scoring function that chooses the device that runs each task.
        arrivals: The tasks to submit, as `ARRIVAL` records in order of time.
        until_s: The simulated time to stop at, in seconds. With infinity, the simulation stops when all tasks have
            finished.
        rng: The random generator that samples candidate devices and the noise in their scores.
    """
    while True:
        task_slot = advance_to_decision(sim, arrivals, until_s)
        if task_slot == NO_TASK:
            return
        candidate_count = build_candidates(sim, task_slot, policy.max_hops, policy.sample_size, policy.feature_set, rng)
        candidate_index = scoring.choose_candidate(policy, sim.feature_rows[:candidate_count], sim.activations, rng)
        assign_task(sim, task_slot, candidate_index)


@no_alloc_kernel
def advance_to_decision(sim: SimulationState, arrivals: RecordArray, until_s: float) -> int:
    """Advance the simulation until a new or retried task needs a target, which is the device that will run it.

    Args:
        sim: The simulation to advance. Call `sim.prepare_for_arrivals(len(arrivals))` first, and pass its result.
        arrivals: The tasks to submit, as `ARRIVAL` records in order of time.
        until_s: The simulated time to stop at, in seconds. With infinity, the simulation stops when all tasks have
            finished.

    Returns:
        The index in `sim.tasks` of the task that needs a target, or `NO_TASK` if the simulation has stopped.
    """
    scalars = sim.scalars[0]
    slot_s = sim.parameters[0].slot_s
    has_time_limit = until_s < np.inf
    while True:
        next_arrival_s = arrivals[scalars.arrival_index].time_s if scalars.arrival_index < len(arrivals) else np.inf
        next_event_s = sim.heap[0].time_s if scalars.event_count else np.inf
        next_task_event_s = min(next_arrival_s, next_event_s)
        if not has_time_limit:
            if next_task_event_s == np.inf:
                return NO_TASK
            # No metric counts this gossip, and only the latest rounds affect the views, so skip the earlier ones.
            first_required_round = int(next_task_event_s / slot_s) - _MAX_IDLE_GOSSIP_ROUNDS
            scalars.gossip_round_count = max(scalars.gossip_round_count, first_required_round)
        next_gossip_s = scalars.gossip_round_count * slot_s
        if min(next_task_event_s, next_gossip_s) >= until_s:
            scalars.now_s = until_s
            return NO_TASK
        scalars.now_s = min(next_task_event_s, next_gossip_s)
        if next_gossip_s <= next_task_event_s:
            run_gossip_round(sim)
            continue
        if next_event_s <= next_arrival_s:
            task_slot = int(sim.heap[0].slot)
            event_queue.pop_event(scalars, sim.heap)
        else:
            task_slot = _admit_task(sim, arrivals[scalars.arrival_index])
        task = sim.tasks[task_slot]
        if not sim.devices[task.origin].up:
            _finish_task(sim, task_slot, failed=True)
        elif task.stage == UNASSIGNED:
            return task_slot
        elif task.stage == IN_TRANSIT:
            _route_task(sim, task_slot)
        else:
            _complete_task(sim, task_slot)


@no_alloc_kernel
def build_candidates(
    sim: SimulationState, task_slot: int, max_hops: int, sample_size: int, feature_set: int, rng: np.random.Generator
) -> int:
    """List the devices that could run a task in `sim.candidate_entries`, and their features in `sim.feature_rows`.

    After `MAX_OFFLOAD_ATTEMPTS` failed attempts, only the device that created the task is listed.

    Args:
        sim: The simulation that holds the task and the two output arrays.
        task_slot: The task's index in `sim.tasks`.
        max_hops: The maximum number of links between the device that created the task and a listed device.
        sample_size: The maximum number of devices to list, or 0 for no limit. If more qualify, a random sample is
            listed.
        feature_set: The feature columns to write. `RAW_FEATURES_ONLY` selects `RAW_FEATURES`, and `ALL_FEATURES`
            selects every column. Any other value selects all columns except `PRIVILEGED_FEATURE`.
        rng: The random generator that samples the devices.

    Returns:
        The number of devices listed.
    """
    task = sim.tasks[task_slot]
    view = sim.views[task.origin]
    view_state = sim.view_states[task.origin]
    hop_limit = max_hops if task.attempt_count < MAX_OFFLOAD_ATTEMPTS else 0
    candidate_count = features.select_candidates(view, view_state, hop_limit, sample_size, rng, sim.candidate_entries)
    candidate_entries = sim.candidate_entries[:candidate_count]
    include_scaled = feature_set != scoring.RAW_FEATURES_ONLY
    features.compute_features(
        view,
        view_state,
        sim.parameters,
        candidate_entries,
        sim.feature_rows,
        include_scaled,
        compute_backlog_s(sim, task.origin),
        task.cycles,
        task.size_bytes,
        sim.scalars[0].now_s,
    )
    if feature_set == scoring.ALL_FEATURES:
        for candidate_index in range(candidate_count):
            target_index = view[candidate_entries[candidate_index]].device
            sim.feature_rows[candidate_index, features.TRUE_FINISH_S] = _compute_true_finish_s(sim, task, target_index)
    return candidate_count


@no_alloc_kernel
def assign_task(sim: SimulationState, task_slot: int, candidate: int) -> None:
    """Send a task to the device chosen to run it. `candidate` is that device's index in `sim.candidate_entries`."""
    task = sim.tasks[task_slot]
    entry_index = sim.candidate_entries[candidate]
    view = sim.views[task.origin]
    gossip.record_assignment(view, entry_index, task.cycles)
    task.current_device = task.origin
    task.target = view[entry_index].device
    task.hops = 0
    task.second_last_sender = NO_DEVICE
    task.last_sender = NO_DEVICE
    task.stage = IN_TRANSIT
    if entry_index != LOCAL_ENTRY and task.attempt_count == 0:
        sim.node_counters[task.origin].forwarded += 1
    sim.devices[task.target].inbound_work_s += _compute_service_s(sim, task, task.target)
    _route_task(sim, task_slot)


@kernel
def set_device_up(sim: SimulationState, device: int, is_up: bool) -> None:
    """Make a device leave or join the mesh. In both cases, it forgets its peers and its queue is emptied.

    When a device leaves, the tasks that it created fail. A task from another device is retried if the leaving device
    was queueing, running or relaying it, or had relayed it earlier.

    Args:
        sim: The simulation to update.
        device: The device's index in `sim.devices`.
        is_up: True if the device joins, and False if it leaves.
    """
    scalars = sim.scalars[0]
    local_entry = sim.views[device, LOCAL_ENTRY]
    sim.devices[device].up = is_up
    sim.devices[device].message_length = 0
    sim.worker_free_s[get_worker_slice(sim, device)] = 0
    gossip.reset_view(sim.views[device], sim.view_states[device], device, local_entry.cpu_hz, local_entry.workers)
    # Rebuild the heap, replacing the events of the affected tasks by retries.
    pending_events = sim.heap[: scalars.event_count].copy()
    scalars.event_count = 0
    for event in pending_events:
        task = sim.tasks[event.slot]
        path_devices = (task.origin, task.current_device, task.second_last_sender, task.last_sender)
        if task.stage != UNASSIGNED and device in path_devices:
            if task.stage == ACCEPTED:
                sim.devices[task.current_device].task_count -= 1
            _retry_task(sim, event.slot)
        else:
            event_queue.push_event(scalars, sim.heap, event.time_s, event.slot)


@no_alloc_kernel
def _admit_task(sim: SimulationState, arrival: RecordArray) -> int:
    """Create a task for `arrival`, add it to its origin's counters and load, and return its index in `sim.tasks`."""
    scalars = sim.scalars[0]
    task_slot = event_queue.allocate_slot(scalars, sim.tasks, arrival)
    task = sim.tasks[task_slot]
    task.stage = UNASSIGNED
    task.attempt_count = 0
    task.cycles = arrival.work * scalars.mean_cycles
    task.size_bytes = arrival.size * scalars.mean_bytes
    scalars.arrival_index += 1
    sim.node_counters[task.origin].arrivals += 1
    slot_s = sim.parameters[0].slot_s
    gossip.record_local_task(sim.views[task.origin], sim.view_states[task.origin], slot_s, task.cycles)
    return task_slot


@no_alloc_kernel
def _route_task(sim: SimulationState, task_slot: int) -> None:
    """Transmit a task one hop towards the device that will run it, or enqueue the task if it has arrived there.

    The task instead returns to the device that created it, for a new decision, in any of these cases:

    - There is no route that keeps the task within `max_hops` hops.
    - The next device on the route is down.
    - Waiting for the link and transmitting would take longer than `max_wait_s`.
    """
    scalars = sim.scalars[0]
    parameters = sim.parameters[0]
    task = sim.tasks[task_slot]
    if task.current_device == task.target:
        _enqueue_task(sim, task_slot)
        return
    view = sim.views[task.current_device]
    entry_count = sim.view_states[task.current_device].entry_count
    target_entry_index = gossip.find_entry(view, entry_count, task.target)
    if target_entry_index == NO_ENTRY or task.hops + view[target_entry_index].hops > parameters.max_hops:
        _retry_task(sim, task_slot)
        return
    next_hop_entry_index = view[target_entry_index].next_hop_entry
    next_hop = view[next_hop_entry_index]
    s_per_byte = radio.compute_s_per_byte(sim.parameters, sim.trajectories, task.current_device, next_hop.device)
    airtime_s = task.size_bytes * s_per_byte
    link_wait_s = max(next_hop.link_free_s - scalars.now_s, 0.0)
    if not sim.devices[next_hop.device].up or link_wait_s + airtime_s > parameters.max_wait_s:
        gossip.remove_device(view, entry_count, next_hop.device)
        _retry_task(sim, task_slot)
        return
    task.second_last_sender = task.last_sender
    task.last_sender = task.current_device
    task.current_device = next_hop.device
    task.hops += 1
    scalars.energy_j += parameters.radio_w * airtime_s
    delivery_time_s = gossip.reserve_link(view, next_hop_entry_index, airtime_s, scalars.now_s)
    event_queue.push_event(scalars, sim.heap, delivery_time_s, task_slot)


@no_alloc_kernel
def _enqueue_task(sim: SimulationState, task_slot: int) -> None:
    """Queue a task for the earliest free worker of the device that it has reached, and schedule its completion.

    The device rejects a task that would wait longer than `max_wait_s`. A rejected task is retried if it came from
    another device, and fails otherwise.
    """
    scalars = sim.scalars[0]
    parameters = sim.parameters[0]
    task = sim.tasks[task_slot]
    device_index = task.current_device
    worker_index = find_earliest_worker(sim, device_index)
    service_s = _compute_service_s(sim, task, device_index)
    is_remote = device_index != task.origin
    is_rejected = sim.worker_free_s[worker_index] - scalars.now_s > parameters.max_wait_s
    if is_rejected and is_remote:
        _retry_task(sim, task_slot)
        return
    sim.devices[device_index].inbound_work_s -= service_s
    if is_rejected:
        _finish_task(sim, task_slot, failed=True)
        return
    if is_remote:
        gossip.record_remote_task(sim.views[device_index], parameters.slot_s, task.cycles)
    sim.worker_free_s[worker_index] = max(sim.worker_free_s[worker_index], scalars.now_s) + service_s
    sim.devices[device_index].task_count += 1
    task.stage = ACCEPTED
    event_queue.push_event(scalars, sim.heap, sim.worker_free_s[worker_index], task_slot)


@no_alloc_kernel
def _complete_task(sim: SimulationState, task_slot: int) -> None:
    """Record a task's success, service time and energy use, and free its slot. Returning the result takes no time."""
    task = sim.tasks[task_slot]
    device_index = task.current_device
    service_s = _compute_service_s(sim, task, device_index)
    counters = sim.node_counters[device_index]
    counters.served += 1
    counters.busy_s += service_s
    counters.busy_squares += service_s**2
    sim.devices[device_index].task_count -= 1
    cpu_hz = sim.views[device_index, LOCAL_ENTRY].cpu_hz
    sim.scalars[0].energy_j += radio.compute_cpu_energy_j(sim.parameters, cpu_hz, task.cycles)
    _finish_task(sim, task_slot, failed=False)


@no_alloc_kernel
def _retry_task(sim: SimulationState, task_slot: int) -> None:
    """Send a task back to the device that created it, for an immediate new decision after a failed attempt.

    That device also removes the failed target from its table of known devices.
    """
    scalars = sim.scalars[0]
    task = sim.tasks[task_slot]
    if task.stage == IN_TRANSIT:
        sim.devices[task.target].inbound_work_s -= _compute_service_s(sim, task, task.target)
    gossip.remove_device(sim.views[task.origin], sim.view_states[task.origin].entry_count, task.target)
    task.stage = UNASSIGNED
    task.attempt_count += 1
    if sim.devices[task.origin].up:
        scalars.retry_count += 1
    event_queue.push_event(scalars, sim.heap, scalars.now_s, task_slot)


@no_alloc_kernel
def _finish_task(sim: SimulationState, task_slot: int, failed: bool) -> None:
    scalars = sim.scalars[0]
    event_queue.record_outcome(scalars, sim.outcomes, sim.tasks[task_slot], failed, scalars.now_s)
    event_queue.release_slot(scalars, sim.tasks, task_slot)


@no_alloc_kernel
def _compute_service_s(sim: SimulationState, task: RecordArray, device_index: int) -> float:
    return float(task.cycles / sim.views[device_index, LOCAL_ENTRY].cpu_hz)


@no_alloc_kernel
def _compute_true_finish_s(sim: SimulationState, task: RecordArray, target_index: int) -> float:
    """Return how long `task` would take to finish on the device `target_index`, using the actual queues, not gossip.

    The result is `_UNREACHABLE_FINISH_S` if that device is down, or cannot be reached within `max_hops` hops.
    """
    now_s = sim.scalars[0].now_s
    device_index = task.origin
    delivery_time_s = now_s
    for _ in range(sim.parameters[0].max_hops):
        view = sim.views[device_index]
        target_entry_index = gossip.find_entry(view, sim.view_states[device_index].entry_count, target_index)
        if device_index == target_index or target_entry_index == NO_ENTRY:
            break
        next_hop = view[view[target_entry_index].next_hop_entry]
        device_index = next_hop.device
        delivery_time_s = max(delivery_time_s, next_hop.link_free_s) + task.size_bytes * next_hop.s_per_byte
    if device_index != target_index or not sim.devices[target_index].up:
        return _UNREACHABLE_FINISH_S
    start_time_s = max(sim.worker_free_s[find_earliest_worker(sim, target_index)], now_s)
    start_time_s += sim.devices[target_index].inbound_work_s / sim.views[target_index, LOCAL_ENTRY].workers
    return float(max(delivery_time_s, start_time_s) + _compute_service_s(sim, task, target_index) - now_s)
