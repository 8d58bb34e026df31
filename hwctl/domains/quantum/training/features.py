"""The input features of the trained schedulers. Their number does not depend on the number of nodes or tasks."""

import math
from math import log, log1p

import numpy as np

from hwctl.core.jit.arrays import FeatureArray, FloatArray, IntArray, RecordArray
from hwctl.core.jit.kernel import kernel, no_alloc_kernel
from hwctl.core.training.problem import Choices
from hwctl.domains.quantum.scheduler import state_arrays
from hwctl.domains.quantum.scheduler.schedule import NODE_STATE_NAMES
from hwctl.domains.quantum.scheduler.transitions import is_compatible
from hwctl.domains.quantum.training import feature_columns as columns
from hwctl.domains.quantum.types import Observation

_MAX_NORMALISED_TIME = 60.0
"""The cap on times, in the unit from `get_feature_units`. A longer slack is indistinguishable from no deadline."""
_FEATURE_BOUND = 3.0

# An offer matrix has one row for each window slot. It has one column for each node, which is 1 if the task has an offer
# there, followed by these two columns.
_OFFER_COUNT_COLUMN = -2
_COMPATIBLE_COUNT_COLUMN = -1


def build_choices(observation: Observation) -> Choices:
    """Return a policy network's input for `observation`: the state features, and a row for each possible action.

    The actions are `observation.offers` in order, followed by waiting if that is allowed.
    """
    node_specs, node_states = _convert_nodes(observation)
    tasks = _convert_tasks(observation)
    offers = _convert_offers(observation)
    [episode_scalars] = np.zeros(1, state_arrays.PROGRESS_DTYPE)
    episode_scalars["time_s"] = observation.time_s
    episode_scalars["arrival_rate"] = observation.arrival_rate
    episode_scalars["typical_priority"] = observation.typical_priority
    episode_scalars["typical_work_s"] = observation.typical_work_s
    episode_scalars["window_count"] = observation.pending  # read only as a term of the pending count

    has_wait_candidate = observation.can_wait and is_wait_allowed(node_states, tasks, offers)
    candidate_features = np.zeros((len(offers) + has_wait_candidate, columns.CANDIDATE_FEATURE_COUNT), np.float32)
    state_features = np.zeros((1, columns.STATE_FEATURE_COUNT), np.float32)
    fill_features(
        node_specs,
        node_states,
        tasks,
        np.arange(len(tasks)),
        offers,
        episode_scalars,
        candidate_features,
        state_features[0],
    )
    return Choices(
        state_features, candidate_features, np.array([len(candidate_features)]), np.zeros((1, 0), np.float32)
    )


def _convert_nodes(observation: Observation) -> tuple[RecordArray, RecordArray]:
    """Return the nodes of `observation` as a `NODE_SPEC_DTYPE` array and a `NODE_STATE_DTYPE` array."""
    node_views = observation.nodes
    node_specs = np.zeros(len(node_views), state_arrays.NODE_SPEC_DTYPE)
    node_specs["working_qubit_count"] = [node_view.qubits for node_view in node_views]
    node_specs["capacity"] = [node_view.capacity for node_view in node_views]
    node_specs["speed"] = [node_view.speed for node_view in node_views]
    node_specs["gate_error"] = [node_view.gate_error for node_view in node_views]
    node_states = np.zeros(len(node_views), state_arrays.NODE_STATE_DTYPE)
    node_states["state"] = [NODE_STATE_NAMES.index(node_view.state) for node_view in node_views]
    node_states["free_qubit_count"] = [node_view.free for node_view in node_views]
    node_states["largest_free_size"] = [node_view.largest_free for node_view in node_views]
    node_states["running_count"] = [node_view.running for node_view in node_views]
    node_states["remaining_qubit_s"] = [node_view.left_qubit_s for node_view in node_views]
    node_states["max_remaining_s"] = [node_view.longest_left_s for node_view in node_views]
    node_states["min_remaining_s"] = [node_view.soonest_left_s for node_view in node_views]
    return node_specs, node_states


def _convert_tasks(observation: Observation) -> RecordArray:
    task_views = observation.tasks
    tasks = np.zeros(len(task_views), state_arrays.TASK_DTYPE)
    tasks["width"] = [task_view.width for task_view in task_views]
    tasks["exclusive"] = [task_view.exclusive for task_view in task_views]
    tasks["priority"] = [task_view.priority for task_view in task_views]
    tasks["work_s"] = [task_view.work_s for task_view in task_views]
    tasks["max_gate_error"] = [task_view.max_gate_error for task_view in task_views]
    tasks["deadline_s"] = [
        math.inf if task_view.deadline_s is None else task_view.deadline_s for task_view in task_views
    ]
    return tasks


def _convert_offers(observation: Observation) -> RecordArray:
    """Return the offers as an `OFFER_DTYPE` array. Task and node ids become indices into the observation's lists."""
    task_indices = {task.id: task_index for task_index, task in enumerate(observation.tasks)}
    node_indices = {node.id: node_index for node_index, node in enumerate(observation.nodes)}
    offers = np.zeros(len(observation.offers), state_arrays.OFFER_DTYPE)
    offers["task_id"] = [task_indices[offer.task] for offer in observation.offers]
    offers["node_index"] = [node_indices[offer.node] for offer in observation.offers]
    offers["allocated_qubit_count"] = [offer.held for offer in observation.offers]
    offers["hop_count"] = [offer.hops for offer in observation.offers]
    offers["duration_s"] = [offer.duration_s for offer in observation.offers]
    offers["fidelity"] = [offer.fidelity for offer in observation.offers]
    return offers


@no_alloc_kernel
def is_wait_allowed(nodes: RecordArray, tasks: RecordArray, offers: RecordArray) -> bool:
    """Return whether the policy may wait instead of starting a task.

    Waiting is forbidden only if no task is running and a task without a deadline could start. No reward term penalises
    delaying such a task, so a trained policy might otherwise never start it.
    """
    has_running_task = False
    for node_state in nodes:
        has_running_task |= node_state.running_count > 0
    has_offer_without_deadline = False
    for offer in offers:
        has_offer_without_deadline |= tasks[offer.task_id].deadline_s == math.inf
    return has_running_task or not has_offer_without_deadline


@no_alloc_kernel
def get_feature_units(progress: RecordArray) -> tuple[float, float]:
    """Return the divisors that normalise priorities and times, as `(priority_unit, time_unit_s)`.

    After the division, the workload's typical task has a priority of 2.5 and a duration of 5.
    """
    return progress.typical_priority / 2.5, progress.typical_work_s / 5


@kernel
def fill_features(
    node_specs: RecordArray,
    nodes: RecordArray,
    tasks: RecordArray,
    window_task_ids: IntArray,
    offers: RecordArray,
    progress: RecordArray,
    candidates: FeatureArray,
    state: FeatureArray,
) -> None:
    """Write the policy's inputs for one decision to `candidates` and `state`. `feature_columns` lists the columns.

    Args:
        node_specs: A `NODE_SPEC_DTYPE` record for each node, with its unchanging properties.
        nodes: A `NODE_STATE_DTYPE` record for each node, with its current state.
        tasks: The `TASK_DTYPE` records to which `window_task_ids` and `offers` refer.
        window_task_ids: The indices in `tasks` of the pending tasks that the agent can see.
        offers: An `OFFER_DTYPE` record for each legal assignment, grouped by task in the order of `window_task_ids`.
        progress: The episode's `PROGRESS_DTYPE` record, which holds its clock, task counts and arrival rate.
        candidates: The output for the actions' features, with a row for each offer. If waiting is allowed, the caller
            supplies one more row, which is set to zero.
        state: The output for the `STATE_FEATURE_COUNT` features that describe the fleet and the queue.
    """
    _, time_unit_s = get_feature_units(progress)
    fleet_qubit_count = mean_gate_error = 0.0
    for node_spec in node_specs:
        fleet_qubit_count += node_spec.working_qubit_count
        mean_gate_error += node_spec.gate_error / len(node_specs) + 1e-12

    offer_matrix = np.zeros((len(window_task_ids), len(nodes) + 2))
    window_index = 0
    for offer in offers:
        while window_task_ids[window_index] != offer.task_id:
            window_index += 1
        offer_matrix[window_index, offer.node_index] = 1
        offer_matrix[window_index, _OFFER_COUNT_COLUMN] += 1
    for window_index in range(len(window_task_ids)):
        for node_spec in node_specs:
            offer_matrix[window_index, _COMPATIBLE_COUNT_COLUMN] += is_compatible(
                tasks[window_task_ids[window_index]], node_spec
            )

    _fill_fleet_features(node_specs, nodes, fleet_qubit_count, mean_gate_error, time_unit_s, state)
    _fill_queue_features(tasks, window_task_ids, offer_matrix, progress, fleet_qubit_count, state)
    pending_count = progress.window_count + progress.arrived_count - progress.admitted_count
    state[columns.ARRIVAL_RATE] = log1p(43 * progress.arrival_rate * time_unit_s / fleet_qubit_count) * 2 - 1.5
    state[columns.PENDING_PER_NODE] = min(log1p(pending_count / len(nodes)), 2)

    candidates[len(offers) :] = 0
    _fill_offer_features(
        node_specs, nodes, tasks, window_task_ids, offers, progress, offer_matrix, mean_gate_error, candidates
    )


@no_alloc_kernel
def _fill_offer_features(
    node_specs: RecordArray,
    node_states: RecordArray,
    tasks: RecordArray,
    window_task_ids: IntArray,
    offers: RecordArray,
    episode_scalars: RecordArray,
    offer_matrix: FloatArray,
    mean_gate_error: float,
    candidate_features: FeatureArray,
) -> None:
    """Write a feature row to `candidate_features` for each legal assignment in `offers`.

    A row describes the task and the node. It also holds the total priority of other pending tasks that might miss
    their deadlines because of the assignment.
    """
    time_s = episode_scalars.time_s
    priority_unit, time_unit_s = get_feature_units(episode_scalars)
    window_index = 0
    for offer_index, offer in enumerate(offers):
        while window_task_ids[window_index] != offer.task_id:
            window_index += 1
        task = tasks[offer.task_id]
        node_state = node_states[offer.node_index]
        node_spec = node_specs[offer.node_index]
        node_qubit_count = node_spec.working_qubit_count
        allocated_qubit_count = offer.allocated_qubit_count
        leftover_region_size = node_state.largest_free_size - allocated_qubit_count
        normalised_priority = task.priority / priority_unit
        normalised_duration = offer.duration_s / time_unit_s
        normalised_drain_time = node_state.max_remaining_s / time_unit_s
        normalised_slack = (task.deadline_s - time_s - offer.duration_s) / time_unit_s

        feature_row = candidate_features[offer_index]
        feature_row[columns.IS_OFFER] = 1
        feature_row[columns.TASK_PRIORITY] = _clip_feature(log(normalised_priority))
        feature_row[columns.ALLOCATED_QUBITS] = _clip_feature(log(allocated_qubit_count) - 1.3)
        feature_row[columns.TASK_DURATION] = _clip_feature(log(normalised_duration) - 1.6)
        feature_row[columns.VALUE_DENSITY] = _clip_feature(
            log(normalised_priority / (allocated_qubit_count * normalised_duration)) + 2.5
        )
        feature_row[columns.DEADLINE_SLACK] = log1p(min(normalised_slack, _MAX_NORMALISED_TIME)) - 1.5
        feature_row[columns.IS_EXCLUSIVE] = task.exclusive
        feature_row[columns.HAS_GATE_ERROR_LIMIT] = task.max_gate_error < 1
        feature_row[columns.COMPATIBLE_NODE_FRACTION] = offer_matrix[window_index, _COMPATIBLE_COUNT_COLUMN] / len(
            node_states
        )
        feature_row[columns.INVERSE_OFFER_COUNT] = 1 / offer_matrix[window_index, _OFFER_COUNT_COLUMN]
        feature_row[columns.NODE_QUBITS] = _clip_feature(log(node_qubit_count) - 2)
        feature_row[columns.NODE_GATE_ERROR] = _clip_feature(2 * (node_spec.gate_error / mean_gate_error - 1))
        feature_row[columns.NODE_SPEED] = _clip_feature(3 * log(node_spec.speed))
        feature_row[columns.IS_NODE_IDLE] = node_state.running_count == 0
        feature_row[columns.LEFTOVER_REGION_SIZE] = _clip_feature(log1p(max(leftover_region_size, 0)) - 1)
        feature_row[columns.LEFTOVER_FREE_FRACTION] = (
            node_state.free_qubit_count - allocated_qubit_count
        ) / node_qubit_count
        feature_row[columns.HAS_LEFTOVER_PAIR] = leftover_region_size >= 2
        feature_row[columns.NODE_DRAIN_TIME] = _clip_feature(log1p(normalised_drain_time) - 1)
        feature_row[columns.ADDED_DRAIN_TIME] = _clip_feature(
            log1p(max(normalised_duration - normalised_drain_time, 0)) - 1
        )
        feature_row[columns.NODE_BACKLOG] = _clip_feature(
            log1p(node_state.remaining_qubit_s / time_unit_s / node_qubit_count)
        )
        feature_row[columns.PREDICTED_FIDELITY] = 4 * (offer.fidelity - 0.8)
        feature_row[columns.HOP_COUNT] = min(offer.hop_count, 4) / 2

        # Sum the priority of the other tasks that this offer would block on its node until they miss their deadlines.
        displaced_priority = delayed_priority = 0.0
        for other_window_index in range(len(window_task_ids)):
            other_task = tasks[window_task_ids[other_window_index]]
            slack_s = other_task.deadline_s - time_s - other_task.work_s / node_spec.speed
            if (
                other_window_index == window_index
                or not is_compatible(other_task, node_spec)
                or not 0 <= slack_s < offer.duration_s
            ):
                continue
            other_offer_count = offer_matrix[other_window_index, _OFFER_COUNT_COLUMN]
            if offer_matrix[other_window_index, offer.node_index]:
                if other_task.exclusive or other_task.width > leftover_region_size:
                    displaced_priority += other_task.priority / other_offer_count
            elif not other_offer_count and slack_s > node_state.min_remaining_s:
                required_qubit_count = node_qubit_count if other_task.exclusive else other_task.width
                contention = min((required_qubit_count + allocated_qubit_count) / node_qubit_count, 1)
                compatible_node_count = offer_matrix[other_window_index, _COMPATIBLE_COUNT_COLUMN]
                delayed_priority += other_task.priority / compatible_node_count * contention
        feature_row[columns.DISPLACED_PRIORITY] = _clip_feature(log1p(displaced_priority / priority_unit))
        feature_row[columns.DELAYED_PRIORITY] = _clip_feature(log1p(delayed_priority / priority_unit))


@no_alloc_kernel
def _fill_fleet_features(
    node_specs: RecordArray,
    node_states: RecordArray,
    fleet_qubit_count: float,
    mean_gate_error: float,
    time_unit_s: float,
    state_features: FeatureArray,
) -> None:
    """Zero `state_features`, then write the features that describe the nodes' free qubits and remaining work.

    Nodes with a gate error below `mean_gate_error` are aggregated separately from the others.
    """
    state_features[:] = 0
    normalised_next_end = _MAX_NORMALISED_TIME
    for node_index, node_state in enumerate(node_states):
        is_low_error = node_specs[node_index].gate_error < mean_gate_error
        group_start_column = columns.LOW_ERROR_GROUP if is_low_error else columns.HIGH_ERROR_GROUP
        if node_state.state <= state_arrays.BUSY:
            region_column = group_start_column + columns.LARGEST_REGION_OFFSET
            state_features[group_start_column + columns.FREE_QUBITS_OFFSET] += (
                3 * node_state.free_qubit_count / fleet_qubit_count
            )
            state_features[region_column] = max(state_features[region_column], min(node_state.largest_free_size / 8, 3))
            state_features[group_start_column + columns.IDLE_NODES_OFFSET] += (
                3 * (node_state.running_count == 0) / len(node_states)
            )
        state_features[group_start_column + columns.BACKLOG_OFFSET] += (
            node_state.remaining_qubit_s / time_unit_s / fleet_qubit_count
        )
        if node_state.running_count:
            normalised_next_end = min(normalised_next_end, node_state.min_remaining_s / time_unit_s)
    for group_start_column in (columns.HIGH_ERROR_GROUP, columns.LOW_ERROR_GROUP):
        backlog_column = group_start_column + columns.BACKLOG_OFFSET
        state_features[backlog_column] = _clip_feature(log1p(state_features[backlog_column]))
    state_features[columns.NEXT_TASK_END] = log1p(normalised_next_end) / 2


@no_alloc_kernel
def _fill_queue_features(
    tasks: RecordArray,
    window_task_ids: IntArray,
    offer_matrix: FloatArray,
    episode_scalars: RecordArray,
    fleet_qubit_count: float,
    state_features: FeatureArray,
) -> None:
    """Write the features that summarise the pending tasks in `window_task_ids` to `state_features`.

    The features include the tasks' priority, urgency (closeness to the deadline) and qubit-seconds of work. Priority
    and urgency are summed in two groups: the tasks that can start now, and the tasks that cannot.
    """
    priority_unit, time_unit_s = get_feature_units(episode_scalars)
    for window_index in range(len(window_task_ids)):
        task = tasks[window_task_ids[window_index]]
        normalised_priority = task.priority / priority_unit
        normalised_work = task.work_s / time_unit_s
        urgency = 1 / (1 + max(task.deadline_s - episode_scalars.time_s - task.work_s, 0) / time_unit_s)
        has_offer = offer_matrix[window_index, _OFFER_COUNT_COLUMN] > 0
        group_start_column = columns.OFFERED_TASK_GROUP if has_offer else columns.BLOCKED_TASK_GROUP
        state_features[group_start_column + columns.PRIORITY_OFFSET] += normalised_priority
        state_features[group_start_column + columns.URGENT_PRIORITY_OFFSET] += normalised_priority * urgency
        state_features[columns.WINDOW_QUBIT_SECONDS] += task.width * normalised_work / fleet_qubit_count
        if has_offer:
            value_density = 10 * normalised_priority / (task.width * normalised_work)
            state_features[columns.MAX_VALUE_DENSITY] = max(state_features[columns.MAX_VALUE_DENSITY], value_density)
        elif task.max_gate_error < 1:
            state_features[columns.BLOCKED_ERROR_LIMITED_PRIORITY] += normalised_priority
    for column_index in range(columns.OFFERED_TASK_GROUP, columns.MAX_VALUE_DENSITY + 1):
        state_features[column_index] = _clip_feature(log1p(state_features[column_index]) / 1.5)


@no_alloc_kernel
def _clip_feature(value: float) -> float:
    """Clip `value` to ±`_FEATURE_BOUND`, so that inputs unlike those in training cannot cause an extreme score."""
    return min(max(value, -_FEATURE_BOUND), _FEATURE_BOUND)
