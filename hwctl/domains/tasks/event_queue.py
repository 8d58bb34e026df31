"""Kernels for a simulator's tasks in progress: a pool of task slots, a min-heap of events, and an outcome buffer.

In every function, `state` is a record that has the `COUNTER_FIELDS`. A task is a record that has at least the fields
`id`, `origin`, `arrival_s` and `next_slot`.
"""

import numpy as np

from hwctl.core.jit.arrays import RecordArray, make_record_dtype
from hwctl.core.jit.kernel import no_alloc_kernel
from hwctl.domains.tasks.workloads import OUTCOME

COUNTER_FIELDS = "first_free_slot task_count event_count outcome_count"
"""The fields for the first free slot's index, and the used lengths of the task pool, event heap and outcome buffer."""
_EVENT = make_record_dtype("slot", "time_s")


def allocate_arrays(task_dtype: np.dtype[np.void], capacity: int = 0) -> tuple[RecordArray, RecordArray, RecordArray]:
    """Return three zeroed arrays of length `capacity`: a pool of task records, an event heap and an outcome buffer."""
    return np.zeros(capacity, task_dtype), np.zeros(capacity, _EVENT), np.zeros(capacity, OUTCOME)


def ensure_capacity(
    state_array: RecordArray, tasks: RecordArray, heap: RecordArray, outcomes: RecordArray, arrival_count: int
) -> tuple[RecordArray, RecordArray, RecordArray]:
    """Make room for `arrival_count` more tasks, by growing the arrays if necessary. Also empty the outcome buffer.

    Args:
        state_array: An array of one record that has the `COUNTER_FIELDS`. It is updated in place.
        tasks: The pool of task records, in which each task in progress occupies one slot.
        heap: The min-heap of scheduled events, with the same length as `tasks`.
        outcomes: The buffer of finished tasks' `OUTCOME` records, with the same length as `tasks`.
        arrival_count: The number of new tasks for which `tasks` must have free slots.

    Returns:
        `tasks`, `heap` and `outcomes`, or larger arrays that replace them.
    """
    state_array["outcome_count"] = 0
    old_capacity = len(tasks)
    required_capacity = int(state_array["task_count"][0]) + arrival_count
    if required_capacity <= old_capacity:
        return tasks, heap, outcomes
    new_capacity = required_capacity + required_capacity // 2
    new_tasks, new_heap, new_outcomes = allocate_arrays(tasks.dtype, new_capacity)
    new_tasks[:old_capacity] = tasks
    new_heap[:old_capacity] = heap
    # Link the new slots together, in front of the existing free list.
    next_slots = np.append(np.arange(old_capacity + 1, new_capacity), state_array["first_free_slot"])
    new_tasks["next_slot"][old_capacity:] = next_slots
    state_array["first_free_slot"] = old_capacity
    return new_tasks, new_heap, new_outcomes


@no_alloc_kernel
def allocate_slot(state: RecordArray, tasks: RecordArray, arrival: RecordArray) -> int:
    """Store a newly arrived task in a free slot of the pool `tasks`, and return the slot's index."""
    slot_index = int(state.first_free_slot)
    task = tasks[slot_index]
    state.first_free_slot = task.next_slot
    state.task_count += 1
    task.id = arrival.id
    task.origin = arrival.node
    task.arrival_s = arrival.time_s
    return slot_index


@no_alloc_kernel
def release_slot(state: RecordArray, tasks: RecordArray, slot: int) -> None:
    """Mark `tasks[slot]` as free, so that `allocate_slot` can reuse it."""
    tasks[slot].next_slot = state.first_free_slot
    state.first_free_slot = slot
    state.task_count -= 1


@no_alloc_kernel
def record_outcome(state: RecordArray, outcomes: RecordArray, task: RecordArray, failed: bool, now_s: float) -> None:
    """Append a finished task's outcome to `outcomes`, with a latency of `now_s - task.arrival_s`."""
    outcome = outcomes[state.outcome_count]
    outcome.id = task.id
    outcome.node = task.origin
    outcome.latency_s = now_s - task.arrival_s
    outcome.failed = failed
    state.outcome_count += 1


@no_alloc_kernel
def push_event(state: RecordArray, heap: RecordArray, time_s: float, slot: int) -> None:
    """Push an event at `time_s` onto the min-heap `heap`, for the task at index `slot` of the task pool."""
    heap_index = state.event_count
    state.event_count += 1
    while heap_index:
        parent_index = (heap_index - 1) >> 1
        if not heap[parent_index].time_s > time_s:
            break
        heap[heap_index] = heap[parent_index]
        heap_index = parent_index
    heap[heap_index].time_s = time_s
    heap[heap_index].slot = slot


@no_alloc_kernel
def pop_event(state: RecordArray, heap: RecordArray) -> None:
    """Remove the earliest event from the heap. Nothing is returned, so read `heap[0]` first."""
    state.event_count -= 1
    last_index = state.event_count
    heap_index = 0
    child_index = 1
    while child_index < last_index:
        is_right_child_earlier = (
            child_index + 1 < last_index and heap[child_index + 1].time_s < heap[child_index].time_s
        )
        child_index += is_right_child_earlier  # An addition avoids an unpredictable branch.
        if heap[last_index].time_s <= heap[child_index].time_s:
            break
        heap[heap_index] = heap[child_index]
        heap_index = child_index
        child_index = 2 * child_index + 1
    heap[heap_index] = heap[last_index]
