"""Extra inputs of the value network (the critic), which are available only during training.

They include future arrivals, so that the critic can separate the effect of an action from that of random demand.
"""

from math import log1p

from hwctl.core.jit.arrays import FeatureArray
from hwctl.core.jit.kernel import no_alloc_kernel
from hwctl.domains.quantum.scheduler.state_arrays import BUSY, Episode, FleetArrays
from hwctl.domains.quantum.scheduler.transitions import is_compatible
from hwctl.domains.quantum.training.features import get_feature_units

# Section 1: the future arrivals, summed in bins of their time from now. The bin edges are in mean interarrival times.
_ARRIVAL_BIN_EDGES = (2.0, 5.0, 10.0, 20.0, 35.0)
_BIN_PRIORITY_OFFSET = 0
_BIN_DIFFICULTY_OFFSET = 1
_BIN_WORK_OFFSET = 2
_COLUMNS_PER_BIN = 3

# Section 2: the individual nodes. Nodes whose indices are equal modulo the group count share columns.
_NODE_SECTION_START = _COLUMNS_PER_BIN * len(_ARRIVAL_BIN_EDGES)
_NODE_GROUP_COUNT = 6
_NODE_FREE_REGION_OFFSET = 0
_NODE_IDLE_OFFSET = 1
_NODE_DRAIN_TIME_OFFSET = 2
_NODE_NEXT_END_OFFSET = 3
_NODE_BACKLOG_OFFSET = 4
_COLUMNS_PER_NODE = 5

# Section 3: the priority in the window, in one column for each combination of three flags.
_WINDOW_SECTION_START = _NODE_SECTION_START + _COLUMNS_PER_NODE * _NODE_GROUP_COUNT
_HAS_OFFER_BIT = 4
_HAS_SLACK_BIT = 2
_LOW_VALUE_BIT = 1
_WINDOW_COLUMN_COUNT = 8

_REMAINING_TASKS_COLUMN = _WINDOW_SECTION_START + _WINDOW_COLUMN_COUNT
CRITIC_FEATURE_COUNT = _REMAINING_TASKS_COLUMN + 1


@no_alloc_kernel
def fill_critic_features(
    fleet_arrays: FleetArrays, episode: Episode, mean_interarrival_s: float, row: FeatureArray
) -> None:
    """Write the value network's extra features: future arrivals, each node's state, and pending tasks' priorities.

    Args:
        fleet_arrays: The fleet's nodes, qubits and couplers, from `build_fleet_arrays`.
        episode: The episode to describe. `transitions.update_offers` must have been called since it last changed.
        mean_interarrival_s: The workload's mean time between arrivals, which is the time unit of these features.
        row: The output. It must have `CRITIC_FEATURE_COUNT` elements, all zero.
    """
    episode_scalars = episode.progress[0]
    fleet_qubit_count = len(fleet_arrays.qubits)
    node_count = len(fleet_arrays.nodes)
    priority_unit, _ = get_feature_units(episode_scalars)

    bin_index = 0
    for task_id in range(episode_scalars.arrived_count, episode_scalars.task_count):
        task = episode.tasks[task_id]
        time_to_arrival_s = task.arrival_s - episode_scalars.time_s
        while (
            bin_index < len(_ARRIVAL_BIN_EDGES)
            and time_to_arrival_s > _ARRIVAL_BIN_EDGES[bin_index] * mean_interarrival_s
        ):
            bin_index += 1
        if bin_index == len(_ARRIVAL_BIN_EDGES):
            break
        normalised_priority = task.priority / priority_unit
        placement_difficulty = task.exclusive + (task.max_gate_error < 1) + 8 * task.width / fleet_qubit_count
        bin_start_column = _COLUMNS_PER_BIN * bin_index
        row[bin_start_column + _BIN_PRIORITY_OFFSET] += normalised_priority / 20
        row[bin_start_column + _BIN_DIFFICULTY_OFFSET] += normalised_priority * placement_difficulty / 30
        row[bin_start_column + _BIN_WORK_OFFSET] += (
            task.width * task.work_s / fleet_qubit_count / mean_interarrival_s / 5
        )

    node_weight = min(_NODE_GROUP_COUNT / node_count, 1)
    for node_index in range(node_count):
        node_state = episode.nodes[node_index]
        node_qubit_count = max(fleet_arrays.nodes[node_index].working_qubit_count, 1)
        is_available = node_state.state <= BUSY
        remaining_outage_s = max(node_state.error_end_s, node_state.maintenance_end_s) - episode_scalars.time_s
        normalised_drain_time = max(node_state.max_remaining_s, remaining_outage_s) / mean_interarrival_s
        normalised_backlog = node_state.remaining_qubit_s / node_qubit_count / mean_interarrival_s
        group_start_column = _NODE_SECTION_START + _COLUMNS_PER_NODE * (node_index % _NODE_GROUP_COUNT)
        row[group_start_column + _NODE_FREE_REGION_OFFSET] += (
            node_weight * node_state.largest_free_size / node_qubit_count * is_available
        )
        row[group_start_column + _NODE_IDLE_OFFSET] += node_weight * (node_state.running_count == 0)
        row[group_start_column + _NODE_DRAIN_TIME_OFFSET] += node_weight * log1p(min(normalised_drain_time, 100)) / 2
        row[group_start_column + _NODE_NEXT_END_OFFSET] += (
            node_weight * log1p(node_state.min_remaining_s / mean_interarrival_s) / 2
        )
        row[group_start_column + _NODE_BACKLOG_OFFSET] += node_weight * min(normalised_backlog / 8, 5)

    for window_index in range(episode_scalars.window_count):
        task_id = episode.window_task_ids[window_index]
        task = episode.tasks[task_id]
        has_offer = False
        for offer_index in range(episode_scalars.offer_count):
            has_offer |= episode.offers[offer_index].task_id == task_id
        # The task's slack if it waits until a compatible node has finished all its running tasks.
        max_slack_s = -1.0
        for node_index in range(node_count):
            node_spec = fleet_arrays.nodes[node_index]
            if is_compatible(task, node_spec):
                end_s = (
                    episode_scalars.time_s + episode.nodes[node_index].max_remaining_s + task.work_s / node_spec.speed
                )
                max_slack_s = max(max_slack_s, task.deadline_s - end_s)
        normalised_priority = task.priority / priority_unit
        is_low_value = normalised_priority * fleet_qubit_count * mean_interarrival_s < 2 * task.width * task.work_s
        column_offset = _HAS_OFFER_BIT * has_offer + _HAS_SLACK_BIT * (max_slack_s >= 0) + _LOW_VALUE_BIT * is_low_value
        row[_WINDOW_SECTION_START + column_offset] += normalised_priority / 5

    row[_REMAINING_TASKS_COLUMN] = min(episode_scalars.task_count - episode_scalars.arrived_count, 50) / 50
