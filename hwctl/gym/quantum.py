"""The Gymnasium environment `hwctl/Quantum-v0`. Its observation and action spaces follow Liu (2026)."""

from typing import override

import numpy as np
from gymnasium.spaces import Box

from hwctl.api.rigs import RigLike
from hwctl.core.config.rig import RigOverrides
from hwctl.core.jit.arrays import FeatureArray, IntArray
from hwctl.core.jit.kernel import kernel
from hwctl.core.training.problem import Choices
from hwctl.domains.quantum.problem import Scheduling
from hwctl.domains.quantum.scheduler import state_arrays, transitions
from hwctl.domains.quantum.scheduler.state_arrays import Episode, FleetArrays
from hwctl.domains.quantum.training.feature_columns import STATE_FEATURE_COUNT
from hwctl.gym.masked_env import MaskedEnv, Observation, load_domain_rig

_FEATURE_BOUND = 10.0

# The columns of an observation's `nodes`.
_NODE_IS_IDLE = 0
_NODE_HAS_ERROR = 1
_NODE_IN_MAINTENANCE = 2
_NODE_QUBITS = 3
_NODE_FREE_FRACTION = 4
_NODE_LARGEST_REGION = 5
_NODE_GATE_ERROR = 6
_NODE_SPEED = 7
_NODE_DRAIN_TIME = 8
_NODE_FEATURE_COUNT = 9

# The columns of an observation's `tasks`. The row of an empty window slot is all zeros.
_TASK_IS_PRESENT = 0
_TASK_PRIORITY = 1
_TASK_WIDTH = 2
_TASK_WORK = 3
_TASK_SLACK = 4
_TASK_IS_EXCLUSIVE = 5
_TASK_HAS_GATE_ERROR_LIMIT = 6
_TASK_COUPLING = 7
_TASK_FEATURE_COUNT = 8


class QuantumEnv(MaskedEnv):
    """A Gymnasium environment in which the agent schedules tasks on a fleet of quantum processors (nodes).

    The agent sees up to `system.window` waiting tasks, each in a numbered slot. The actions are:

    - `slot * node_count + node_index`, which assigns the slot's task to a node;
    - `system.window * node_count + slot`, which rejects the slot's task;
    - the last action, which waits.

    An observation has `nodes` (the features of each node), `tasks` (the features of each slot), `global` (the features
    of the whole fleet and its waiting tasks) and `action_mask`.

    Args:
        rig: A quantum rig, in any form that `hwctl.load_rig` accepts. The default is the built-in rig `quantum`.
        set: Overrides of the rig's values, by dotted key.
        render_mode: Ignored, since the environment does not render.

    Raises:
        InputError: The rig is invalid, too large or of another domain.
    """

    problem: Scheduling

    def __init__(self, rig: RigLike = "quantum", set: RigOverrides | None = None, render_mode: None = None) -> None:
        rig = load_domain_rig("quantum", rig, set)
        problem = Scheduling(rig, 1)
        node_count = len(rig.system.nodes)
        window_size = rig.system.window
        self._nodes_shape = (node_count, _NODE_FEATURE_COUNT)
        self._tasks_shape = (window_size, _TASK_FEATURE_COUNT)
        observation_spaces = {
            "nodes": Box(-_FEATURE_BOUND, _FEATURE_BOUND, self._nodes_shape),
            "tasks": Box(-_FEATURE_BOUND, _FEATURE_BOUND, self._tasks_shape),
            "global": Box(-_FEATURE_BOUND, _FEATURE_BOUND, (STATE_FEATURE_COUNT,)),
        }
        action_count = window_size * node_count + window_size + 1
        conflict_reward = rig.system.reward["conflict"] / problem.reward_unit
        super().__init__(problem, observation_spaces, action_count, conflict_reward)

    @override
    def encode_choices(self, choices: Choices) -> Observation:
        node_features = np.zeros(self._nodes_shape, np.float32)
        task_features = np.zeros(self._tasks_shape, np.float32)
        _fill_observation(
            self.problem.fleet_arrays, self.problem.episode_batch, node_features, task_features, self.candidate_indices
        )
        global_features = choices.states[0].clip(-_FEATURE_BOUND, _FEATURE_BOUND)
        return {"nodes": node_features, "tasks": task_features, "global": global_features}


@kernel
def _fill_observation(
    fleet_arrays: FleetArrays,
    episode_batch: Episode,
    node_features: FeatureArray,
    task_features: FeatureArray,
    candidate_indices: IntArray,
) -> None:
    """Write the current state of the only episode in `episode_batch` into `node_features` and `task_features`.

    For each legal action, also set `candidate_indices[action]` to the value that `Scheduling.step` takes for it.
    """
    episode = transitions.get_episode(episode_batch, 0)
    episode_scalars = episode.progress[0]
    node_count = len(node_features)
    first_reject_action = len(task_features) * node_count
    for node_index, feature_row in enumerate(node_features):
        node_state = episode.nodes[node_index]
        node_spec = fleet_arrays.nodes[node_index]
        feature_row[_NODE_IS_IDLE] = node_state.state == state_arrays.IDLE
        feature_row[_NODE_HAS_ERROR] = node_state.state == state_arrays.ERROR
        feature_row[_NODE_IN_MAINTENANCE] = node_state.state == state_arrays.MAINTENANCE
        feature_row[_NODE_QUBITS] = np.log1p(node_spec.working_qubit_count) - 2
        feature_row[_NODE_FREE_FRACTION] = node_state.free_qubit_count / max(node_spec.working_qubit_count, 1)
        feature_row[_NODE_LARGEST_REGION] = np.log1p(node_state.largest_free_size) - 1
        feature_row[_NODE_GATE_ERROR] = 100 * node_spec.gate_error - 1
        feature_row[_NODE_SPEED] = np.log(node_spec.speed)
        feature_row[_NODE_DRAIN_TIME] = np.log1p(node_state.max_remaining_s) - 1
    for slot_index in range(episode_scalars.window_count):
        task_id = episode.window_task_ids[slot_index]
        task = episode.tasks[task_id]
        feature_row = task_features[slot_index]
        feature_row[_TASK_IS_PRESENT] = 1
        feature_row[_TASK_PRIORITY] = np.log(task.priority)
        feature_row[_TASK_WIDTH] = np.log(task.width) - 1.3
        feature_row[_TASK_WORK] = np.log(task.work_s) - 1.6
        feature_row[_TASK_SLACK] = (
            np.log1p(max(task.deadline_s - episode_scalars.time_s - task.min_duration_s, 0)) - 1.5
        )
        feature_row[_TASK_IS_EXCLUSIVE] = task.exclusive
        feature_row[_TASK_HAS_GATE_ERROR_LIMIT] = task.max_gate_error < 1
        feature_row[_TASK_COUPLING] = task.coupling
        if task.deadline_s < np.inf:
            candidate_indices[first_reject_action + slot_index] = (
                -1 - slot_index
            )  # how `Scheduling.step` encodes a rejection
        for offer_index in range(episode_scalars.offer_count):
            offer = episode.offers[offer_index]
            if offer.task_id == task_id:
                candidate_indices[slot_index * node_count + offer.node_index] = offer_index
    if transitions.find_next_event_s(episode) < np.inf:
        candidate_indices[-1] = episode_scalars.offer_count  # the wait candidate follows the offers
    for features in (node_features, task_features):
        np.clip(features, -_FEATURE_BOUND, _FEATURE_BOUND, features)
