"""The compiled event loop of the edge simulator, which moves tasks through links, queues and workers."""

from typing import NamedTuple

from hwctl.core.jit.arrays import BoolArray, FloatArray, IntArray, RecordArray, make_record_dtype
from hwctl.core.jit.kernel import kernel
from hwctl.domains.edge.routing import SHED, choose_route
from hwctl.domains.tasks import event_queue
from hwctl.domains.tasks.admission import can_admit_task

_can_admit_task = kernel(can_admit_task)
_choose_route = kernel(choose_route)

# The values of a task's `stage` field.
FREE, IN_TRANSIT, QUEUED, RUNNING, LOST = range(5)

TASK = make_record_dtype("id origin entry_node node stage next_slot is_superseded", "arrival_s work")
"""The record type of a task in progress.

`entry_node` is where the task entered the cluster: its `origin`, unless that was down. `node` is where it runs.
`next_slot` links both a node's queue and the free list. If `is_superseded` is set, the task has been resubmitted in
another slot, and this one produces no outcome.
"""
NODE = make_record_dtype("worker_count busy_count queue_length queue_head queue_tail", "service_rate")
"""The record type of a node. `queue_head` and `queue_tail` are task slots."""
STATE = make_record_dtype(event_queue.COUNTER_FIELDS, "max_wait_s")
"""The record type of the simulation's scalar state."""
_FAILOVER_STRIDE = 7919
"""A prime that spreads consecutive task ids over the nodes."""


class RoutingArrays(NamedTuple):
    """The cluster's routes, the active plan and the nodes' availability, as arrays for numba functions."""

    route_offsets: IntArray
    """The index of each node's first route, which is its local one, followed by the total number of routes."""
    targets: IntArray
    """The index of each route's target node."""
    delays_s: FloatArray
    """The delay that each route adds to a task."""
    shares: FloatArray
    """The fraction of its source node's arrivals that each route carries."""
    up: BoolArray
    """Whether each node is up."""


@kernel
def run_events(
    state_array: RecordArray,
    routing: RoutingArrays,
    nodes: RecordArray,
    tasks: RecordArray,
    heap: RecordArray,
    node_counters: RecordArray,
    outcomes: RecordArray,
    arrivals: RecordArray,
    uniform_samples: FloatArray,
    from_s: float,
    until_s: float,
) -> int:
    """Process all arrivals and events up to `until_s`.

    Args:
        state_array: An array that holds the one `STATE` record.
        routing: The routes and the active plan.
        nodes: A `NODE` record for each node.
        tasks: The pool of `TASK` records. It must have a free slot for every arrival.
        heap: The pending events (ends of transfers and of executions), as a min-heap ordered by time.
        node_counters: A `NODE_COUNTERS` record for each node, to which the measurements are added.
        outcomes: The buffer that receives an `OUTCOME` record for each task that completes or fails. A task gets no
            record if a retry has replaced it (`is_superseded`).
        arrivals: An `ARRIVAL` record for each new task, sorted by `time_s`. A record whose `time_s` is before `from_s`
            is a retry, and is processed at `from_s`.
        uniform_samples: One random number in [0, 1) per arrival, which selects that arrival's route from the plan.
        from_s: The current simulated time, in seconds.
        until_s: The simulated time at which to stop, in seconds.

    Returns:
        The number of records written to `outcomes`.
    """
    state = state_array[0]
    state.outcome_count = 0
    arrival_index = 0
    while True:
        has_arrival = arrival_index < len(arrivals)
        next_arrival_s = max(arrivals[arrival_index].time_s, from_s) if has_arrival else until_s
        if state.event_count and heap[0].time_s < next_arrival_s:
            now_s = heap[0].time_s
            task_slot = heap[0].slot
            event_queue.pop_event(state, heap)
            task = tasks[task_slot]
        elif has_arrival:
            # Admit and route a new task.
            now_s = next_arrival_s
            task_slot = event_queue.allocate_slot(state, tasks, arrivals[arrival_index])
            task = tasks[task_slot]
            entry_node_index = task.origin if routing.up[task.origin] else _choose_failover_node(routing.up, task.id)
            task.work = arrivals[arrival_index].work
            task.stage = IN_TRANSIT
            task.is_superseded = False
            task.entry_node = entry_node_index
            task.node = entry_node_index
            local_route_index = routing.route_offsets[entry_node_index]
            end_route_index = routing.route_offsets[entry_node_index + 1]
            uniform_sample = uniform_samples[arrival_index]
            route_index = _choose_route(
                routing.shares, routing.targets, routing.up, local_route_index, end_route_index, uniform_sample
            )
            arrival_index += 1
            node_counters[entry_node_index].arrivals += routing.up[entry_node_index]
            if route_index == SHED or not routing.up[entry_node_index]:
                task.stage = LOST
            elif route_index != local_route_index:
                task.node = routing.targets[route_index]
                node_counters[entry_node_index].forwarded += 1
                event_queue.push_event(state, heap, now_s + routing.delays_s[route_index], task_slot)
                continue
        else:
            return int(state.outcome_count)

        node = nodes[task.node]
        if task.stage == IN_TRANSIT and node.busy_count < node.worker_count:
            # A worker is idle, so the task starts at once.
            node.busy_count += 1
            task.stage = RUNNING
            event_queue.push_event(state, heap, now_s + task.work / node.service_rate, task_slot)
        elif task.stage == IN_TRANSIT and _can_admit_task(
            node.queue_length, node.service_rate * node.worker_count, state.max_wait_s
        ):
            if node.queue_length:
                tasks[node.queue_tail].next_slot = task_slot
            else:
                node.queue_head = task_slot
            task.stage = QUEUED
            node.queue_tail = task_slot
            node.queue_length += 1
        else:
            # The task has completed, or it was rejected, shed or lost.
            is_completed = task.stage == RUNNING
            if is_completed:
                _record_service_time(node_counters[task.node], task.work / node.service_rate)
                if node.queue_length:
                    next_task = tasks[node.queue_head]
                    next_task.stage = RUNNING
                    event_queue.push_event(state, heap, now_s + next_task.work / node.service_rate, node.queue_head)
                    node.queue_head = next_task.next_slot
                    node.queue_length -= 1
                else:
                    node.busy_count -= 1
            if not task.is_superseded:
                event_queue.record_outcome(state, outcomes, task, not is_completed, now_s)
            _release_task(state, tasks, task_slot)


@kernel
def kill_node(
    state_array: RecordArray, nodes: RecordArray, tasks: RecordArray, retries: RecordArray, node_index: int
) -> int:
    """Simulate the crash of a node: empty its queue and workers, and write the affected tasks to `retries`.

    A task is affected if it is queued or running on the node, is in transit to the node, or was forwarded by the node.

    Args:
        state_array: An array that holds the one `STATE` record.
        nodes: A `NODE` record for each node.
        tasks: The pool of `TASK` records.
        retries: The buffer that receives an `ARRIVAL` record for each task to retry.
        node_index: The index of the node that crashes.

    Returns:
        The number of records written to `retries`.
    """
    state = state_array[0]
    retry_count = 0
    for task_slot in range(len(tasks)):
        task = tasks[task_slot]
        if task.stage == FREE or (task.entry_node != node_index and task.node != node_index):
            continue
        if not task.is_superseded:
            task.is_superseded = True
            retry_arrival = retries[retry_count]
            retry_arrival.id = task.id
            retry_arrival.node = task.origin
            retry_arrival.time_s = task.arrival_s
            retry_arrival.work = task.work
            retry_count += 1
        if task.node == node_index and task.stage == QUEUED:
            _release_task(state, tasks, task_slot)
        elif task.node == node_index or task.stage == IN_TRANSIT:
            task.stage = LOST  # Its event is still in the heap, and releases the slot.
    nodes[node_index].busy_count = 0
    nodes[node_index].queue_length = 0
    return retry_count


@kernel
def _choose_failover_node(is_node_up: BoolArray, task_id: int) -> int:
    """Return the index of the node that receives a task whose original node is down.

    The search starts at an index derived from `task_id`, and returns the first node that is up. This approximates a
    client's round-robin failover. If every node is down, the starting index is returned.
    """
    first_node_index = task_id * _FAILOVER_STRIDE % len(is_node_up)
    for node_offset in range(len(is_node_up)):
        node_index = (first_node_index + node_offset) % len(is_node_up)
        if is_node_up[node_index]:
            return node_index
    return first_node_index


@kernel
def _release_task(state: RecordArray, tasks: RecordArray, task_slot: int) -> None:
    tasks[task_slot].stage = FREE
    event_queue.release_slot(state, tasks, task_slot)


@kernel
def _record_service_time(counters: RecordArray, service_s: float) -> None:
    counters.served += 1
    counters.busy_s += service_s
    counters.busy_squares += service_s**2
