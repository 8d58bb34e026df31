"""The arrays on which the scheduler's kernels operate: the static `FleetArrays` and the mutable `Episode`."""

from typing import Any, NamedTuple

import numpy as np

from hwctl.core.jit.arrays import FloatArray, IntArray, RecordArray, make_record_dtype
from hwctl.domains.quantum.rewards import REWARD_TERMS

# The owner of a qubit is a task id, or one of these values.
FREE = -1
DEAD = -2

# Node states. A node accepts tasks in the states up to BUSY.
IDLE, BUSY, ERROR, MAINTENANCE = range(4)

# Task states. A task has completed if it is ON_TIME or LATE, and has failed in the states from EXPIRED to REJECTED.
PENDING, RUNNING, ON_TIME, LATE, EXPIRED, UNPLACEABLE, INTERRUPTED, EXECUTION_FAILED, REJECTED, CANCELLED = range(10)

NODE_SPEC_DTYPE = make_record_dtype(
    int_fields="qubit_start qubit_stop working_qubit_count capacity",
    float_fields="speed gate_error gate_s",
)
"""The static properties of a node.

Its qubits are `FleetArrays.qubits[qubit_start:qubit_stop]`. `capacity` is the size of the largest connected set of
working qubits, and `gate_error` is the median over the working couplers.
"""
QUBIT_DTYPE = make_record_dtype(
    int_fields="coupler_start coupler_stop owner",
    float_fields="readout_cost single_gate_cost decay_rate",
)
"""The static properties of a qubit.

Its couplers are `FleetArrays.couplers[coupler_start:coupler_stop]`, and `owner` is `FREE` or `DEAD`. A cost is the
negative logarithm of a success probability, and `decay_rate` is the cost of one idle second.
"""
COUPLER_DTYPE = make_record_dtype(int_fields="target_qubit", float_fields="cost")
"""One direction of a coupler, with the cost of a two-qubit gate on it."""

TASK_DTYPE = make_record_dtype(
    int_fields="width gates two_qubit_gates exclusive origin_index state node_index allocated_qubit_count",
    float_fields="priority arrival_s deadline_s cancel_s work_s coupling max_gate_error "
    "min_duration_s start_s predicted_end_s end_s fidelity",
)
"""The requirements and the state of a task. A field that `TaskView` also has means the same there.

`min_duration_s` is the duration on the fastest compatible node. `end_s` is the actual end time, which is infinite until
a real device returns the result. `deadline_s` and `cancel_s` are infinite if they do not apply.
"""
OUTAGE_DTYPE = make_record_dtype(int_fields="node_index state", float_fields="start_s end_s")
"""An interval in which a node is in the state `ERROR` or `MAINTENANCE`."""
NODE_STATE_DTYPE = make_record_dtype(
    int_fields="state free_qubit_count largest_free_size running_count queue",
    float_fields="remaining_qubit_s max_remaining_s min_remaining_s error_end_s maintenance_end_s load_s",
)
"""The current state of a node.

`largest_free_size` is the size of the largest connected set of free qubits, and `queue` is the length of a real
device's queue. The `remaining` fields are predictions for the running tasks. `load_s` is the total of the qubit-seconds
assigned to the node, divided by its number of working qubits.
"""
OFFER_DTYPE = make_record_dtype(
    int_fields="task_id node_index allocated_qubit_count hop_count",
    float_fields="duration_s fidelity swap_count",
)
"""A legal assignment, with its predicted results."""
PROGRESS_DTYPE = make_record_dtype(
    int_fields="task_count arrived_count admitted_count window_count running_count ended_count offer_count "
    "started_outage_count allocated_qubit_count",
    float_fields="time_s arrival_rate typical_priority typical_work_s",
)
"""The scalar state of an episode: its clock, the workload's scales and the used length of each of its arrays.

`admitted_count` is the number of tasks that have entered the window so far, and `window_count` the number now in it.
"""
_METRIC_COUNTERS = (
    "arrived_count",
    "arrived_priority",
    "late_count",
    "cancelled_count",
    "cancelled_priority",
    "started_count",
    "wait_s",
    "allocated_qubit_s",
    "qubit_s",
)
TOTALS_DTYPE = make_record_dtype(float_fields=" ".join(REWARD_TERMS + _METRIC_COUNTERS))
"""The accumulated reward terms, followed by the counters that only the metrics use."""


class FleetArrays(NamedTuple):
    """A fleet's unchanging properties as arrays. Qubits are numbered consecutively across all nodes."""

    nodes: RecordArray
    """One `NODE_SPEC_DTYPE` record for each node."""
    qubits: RecordArray
    """One `QUBIT_DTYPE` record for each qubit."""
    couplers: RecordArray
    """Two `COUPLER_DTYPE` records for each working coupler, sorted by source qubit."""
    hop_counts: IntArray
    """The number of links on the shortest path between each pair of nodes."""
    reward_weights: FloatArray
    """The weight of each of `REWARD_TERMS`."""
    scratch_indices: IntArray
    """Two rows of scratch space for the region searches, with one element for each qubit."""
    scratch_costs: FloatArray
    """Scratch space for the region searches: a cost for each qubit."""
    hop_s: float
    """The time that each link adds to a task's duration."""
    packing: float
    """The weight of the fragmentation penalty in region selection."""
    has_device_queues: bool
    """Whether assigned tasks wait in the queues of real devices, in which case they are allocated no qubits."""


class Episode(NamedTuple):
    """The mutable state of one scheduling run: its tasks, nodes, qubit allocations, clock and reward totals.

    The same type holds a batch of runs. Every array then has an additional first axis, indexed by run.
    """

    tasks: RecordArray
    """The `TASK_DTYPE` records in order of arrival. A task's id is its index."""
    outages: RecordArray
    """The `OUTAGE_DTYPE` records in order of start time."""
    nodes: RecordArray
    """One `NODE_STATE_DTYPE` record for each node."""
    qubit_owners: IntArray
    """For each qubit, the id of the task that runs on it, or `FREE` or `DEAD`."""
    window_task_ids: IntArray
    """The oldest pending tasks, in order of arrival."""
    running_task_ids: IntArray
    """The running tasks, in no particular order."""
    ended_task_ids: IntArray
    """The ended tasks, in the order in which they ended."""
    offers: RecordArray
    """The `OFFER_DTYPE` records, ordered by task and then by node."""
    offer_regions: IntArray
    """One row of global qubit indices for each offer."""
    progress: RecordArray
    """A single `PROGRESS_DTYPE` record."""
    totals: RecordArray
    """A single `TOTALS_DTYPE` record, which accumulates until its reader clears it."""


def allocate_episodes(
    fleet_arrays: FleetArrays,
    window_size: int,
    tasks: RecordArray,
    outages: RecordArray,
    typical_scales: tuple[float, float],
) -> Episode:
    """Allocate the state of one episode or of a batch of episodes.

    Args:
        fleet_arrays: The fleet's nodes, qubits and couplers, from `build_fleet_arrays`.
        window_size: The maximum number of pending tasks that the agent can see and assign at one time.
        tasks: The `TASK_DTYPE` records, which are not copied. The shape is (tasks,) for one episode, and (episodes,
            tasks) for a batch.
        outages: The `OUTAGE_DTYPE` records, with the same number of axes as `tasks`.
        typical_scales: The priority and the duration in seconds of a typical task, by which features are normalised.

    Returns:
        The state, which `transitions.reset_episode` must initialise before use.
    """
    *batch_shape, task_count = tasks.shape
    max_offer_count = window_size * len(fleet_arrays.nodes)

    def allocate_zeros(dtype: Any, *shape: int) -> Any:
        return np.zeros((*batch_shape, *shape), dtype)

    episode_scalars = allocate_zeros(PROGRESS_DTYPE, 1)
    episode_scalars["typical_priority"], episode_scalars["typical_work_s"] = typical_scales
    return Episode(
        tasks=tasks,
        outages=outages,
        nodes=allocate_zeros(NODE_STATE_DTYPE, len(fleet_arrays.nodes)),
        qubit_owners=allocate_zeros(np.int64, len(fleet_arrays.qubits)),
        window_task_ids=allocate_zeros(np.int64, window_size),
        running_task_ids=allocate_zeros(np.int64, task_count),
        ended_task_ids=allocate_zeros(np.int64, task_count),
        offers=allocate_zeros(OFFER_DTYPE, max_offer_count),
        offer_regions=allocate_zeros(np.int64, max_offer_count, fleet_arrays.nodes["capacity"].max()),
        progress=episode_scalars,
        totals=allocate_zeros(TOTALS_DTYPE, 1),
    )


def create_task_table(task_count: int) -> RecordArray:
    """Return a new `TASK_DTYPE` array. Each task has priority 1, and no deadline, cancellation or gate error limit."""
    tasks = np.zeros(task_count, TASK_DTYPE)
    tasks["priority"] = 1
    tasks["max_gate_error"] = 1
    tasks["deadline_s"] = np.inf
    tasks["cancel_s"] = np.inf
    return tasks
