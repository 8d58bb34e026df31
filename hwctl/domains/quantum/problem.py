"""The training problem of the quantum domain, in which each step assigns one task to a node or waits."""

import math
from typing import override

import numpy as np

from hwctl.core.config.rig import Rig
from hwctl.core.errors import InputError
from hwctl.core.jit.arrays import BoolArray, FeatureArray, FloatArray, IntArray
from hwctl.core.jit.kernel import kernel, no_alloc_kernel
from hwctl.core.training.problem import Choices, Problem, Transition
from hwctl.domains.quantum.demand import build_outage_table, draw_outages, draw_tasks
from hwctl.domains.quantum.rewards import REWARD_TERMS
from hwctl.domains.quantum.scheduler import state_arrays, transitions
from hwctl.domains.quantum.scheduler.fleet_arrays import build_fleet_arrays
from hwctl.domains.quantum.scheduler.state_arrays import Episode, FleetArrays
from hwctl.domains.quantum.training.critic_features import CRITIC_FEATURE_COUNT, fill_critic_features
from hwctl.domains.quantum.training.feature_columns import CANDIDATE_FEATURE_COUNT, STATE_FEATURE_COUNT
from hwctl.domains.quantum.training.features import fill_features, is_wait_allowed

MAX_EPISODE_TASKS = 500
MAX_OFFERS = 3_000_000
"""The limit on the offers of all episodes together, which bounds memory."""
_QUBITS_PER_OFFER = 30
"""The node size above which an offer counts as proportionally more than one towards `MAX_OFFERS`."""
_SAMPLE_TASK_COUNT = 2000
_MAX_RESET_ATTEMPTS = 1000


class Scheduling(Problem):
    """A training problem that steps many simulated episodes of quantum task scheduling in parallel.

    The rig's `workload.tasks` sets the number of tasks in an episode, up to 500. At each step, the learner chooses one
    of the legal assignments of a task to a node. If waiting is allowed, it is an additional, last choice.

    Args:
        rig: A rig of the quantum domain.
        episodes: The number of episodes to step in parallel.

    Raises:
        InputError: `episodes` episodes of this fleet would exceed the memory limit, or the rig's bursts are too short.
    """

    objective = "weighted_success_rate"
    """The name of an episode's score: the fraction of the uncancelled tasks' priority that completed on time."""

    def __init__(self, rig: Rig, episodes: int) -> None:
        self.rig = rig
        """The rig from which the episodes are drawn."""
        self.fleet_arrays = build_fleet_arrays(rig.system)
        """The static properties of the fleet, as arrays."""
        max_offer_count = rig.system.window * len(rig.system.nodes)
        offer_memory_factor = max(self.fleet_arrays.nodes["capacity"].max() / _QUBITS_PER_OFFER, 1)
        if episodes * max_offer_count * offer_memory_factor > MAX_OFFERS:
            raise InputError(
                f"{rig.path}: {episodes:,} episodes of this fleet are too many; "
                "lower agent.episodes, system.window or the size of the fleet"
            )
        tasks = np.zeros((episodes, min(rig.workload.tasks, MAX_EPISODE_TASKS)), state_arrays.TASK_DTYPE)
        outages = np.zeros((episodes, 0), state_arrays.OUTAGE_DTYPE)
        self.episode_batch = state_arrays.allocate_episodes(
            self.fleet_arrays, rig.system.window, tasks, outages, rig.workload.get_typical_scales()
        )
        """The state of all episodes. The first axis of each array is the episode index."""
        self._candidate_buffer = np.empty((episodes * (max_offer_count + 1), CANDIDATE_FEATURE_COUNT), np.float32)

        sample_tasks = draw_tasks(rig.workload, _SAMPLE_TASK_COUNT, 1, np.random.default_rng(0))
        self._mean_interarrival_s = float(sample_tasks["arrival_s"][-1] / len(sample_tasks))
        mean_priority = sample_tasks["priority"].mean()
        term_scales = {"conflict": 0, "priority": mean_priority, "loss": mean_priority}
        total_weight = sum(
            abs(rig.system.reward[term_name]) * term_scales.get(term_name, 1) for term_name in REWARD_TERMS
        )
        self.reward_unit = 2 * total_weight or 1.0
        """The divisor that scales the rig's rewards to the order of 1."""

    @override
    def reset(self, seed: int) -> Choices:
        """Start all episodes with new tasks and outages.

        Args:
            seed: The seed for the tasks and outages of these episodes, and of the episodes that `step` starts later.

        Returns:
            The first decision of each episode.

        Raises:
            InputError: No task can ever be assigned, or the rig has too many outages.
        """
        self._rng = np.random.default_rng(seed)
        for episode_index in range(len(self.episode_batch.tasks)):
            self._reset_episode(episode_index)
        return self._build_choices()

    @override
    def step(self, chosen: IntArray) -> Transition:
        """Apply one decision in each episode, and advance each to its next decision. Ended episodes restart.

        Args:
            chosen: One candidate index per episode. `chosen[i]` is normally in `range(choices.counts[i])`, for the
                latest `Choices`. A negative value instead rejects a pending task: -1 rejects the oldest, -2 the second
                oldest, and so on. The built-in learners never reject a task.

        Returns:
            The next decisions, with rewards in units of `reward_unit` and elapsed time in mean interarrival times.

        Raises:
            InputError: `chosen` has the wrong length, or contains an index that is not a candidate.
        """
        episode_count = len(self.episode_batch.tasks)
        rewards, elapsed_s, episode_scores = np.zeros((3, episode_count))
        ended_mask = np.zeros(episode_count, bool)
        are_choices_valid = len(chosen) == episode_count and _step_episodes(
            self.fleet_arrays, self.episode_batch, chosen, rewards, elapsed_s, ended_mask, episode_scores
        )
        if not are_choices_valid:
            raise InputError("an index in `chosen` is not among its episode's candidates")
        for episode_index in np.flatnonzero(ended_mask).tolist():
            self._reset_episode(episode_index)
        elapsed_interarrivals = elapsed_s / self._mean_interarrival_s
        return Transition(
            self._build_choices(), rewards / self.reward_unit, elapsed_interarrivals, ended_mask, episode_scores
        )

    def _reset_episode(self, episode_index: int) -> None:
        """Restart one episode with new random tasks and outages, resampling them until some task can be assigned.

        Raises:
            InputError: No task could be assigned in `_MAX_RESET_ATTEMPTS` samples.
        """
        fleet = self.rig.system
        task_count = self.episode_batch.tasks.shape[1]
        for _ in range(_MAX_RESET_ATTEMPTS):
            tasks = draw_tasks(self.rig.workload, task_count, len(fleet.nodes), self._rng)
            outages = build_outage_table(fleet, self.rig.faults, draw_outages(fleet, tasks, self._rng))
            self._ensure_outage_capacity(len(outages))
            episode_batch = self.episode_batch
            episode_batch.tasks[episode_index] = tasks
            episode_batch.outages["start_s"][episode_index] = np.inf  # unused rows never start
            episode_batch.outages[episode_index, : len(outages)] = outages
            if _start_episode(self.fleet_arrays, episode_batch, episode_index):
                return
        raise InputError(f"{self.rig.path}: no task can ever be assigned, so there is nothing to learn")

    def _ensure_outage_capacity(self, outage_count: int) -> None:
        """Grow the outage array of every episode to at least `outage_count` rows."""
        outages = self.episode_batch.outages
        episode_count, outage_capacity = outages.shape
        if outage_count > outage_capacity:
            padding = np.zeros((episode_count, outage_count - outage_capacity), state_arrays.OUTAGE_DTYPE)
            padding["start_s"] = np.inf
            self.episode_batch = self.episode_batch._replace(outages=np.hstack([outages, padding]))

    def _build_choices(self) -> Choices:
        episode_count = len(self.episode_batch.tasks)
        state_features = np.zeros((episode_count, STATE_FEATURE_COUNT), np.float32)
        critic_features = np.zeros((episode_count, CRITIC_FEATURE_COUNT), np.float32)
        candidate_counts = np.empty(episode_count, np.int64)
        row_count = _fill_batch_features(
            self.fleet_arrays,
            self.episode_batch,
            self._mean_interarrival_s,
            self._candidate_buffer,
            state_features,
            candidate_counts,
            critic_features,
        )
        return Choices(state_features, self._candidate_buffer[:row_count].copy(), candidate_counts, critic_features)


@kernel
def _start_episode(fleet_arrays: FleetArrays, episode_batch: Episode, episode_index: int) -> bool:
    """Reset one episode and advance it to its first decision. Return False if it ends without any decision."""
    episode = transitions.get_episode(episode_batch, episode_index)
    transitions.reset_episode(fleet_arrays, episode)
    has_decision = _advance_to_decision(fleet_arrays, episode, 0.0)
    episode.totals.view(np.float64)[:] = 0
    return has_decision


@kernel
def _step_episodes(
    fleet_arrays: FleetArrays,
    episode_batch: Episode,
    chosen_indices: IntArray,
    rewards: FloatArray,
    elapsed_s: FloatArray,
    ended_mask: BoolArray,
    episode_scores: FloatArray,
) -> bool:
    """Apply the action `chosen_indices[i]` in each episode `i`, and advance the episode to its next decision.

    `rewards`, `elapsed_s`, `ended_mask` and `episode_scores` are zero-initialised outputs with one element for each
    episode. A score is written only for an episode that ends.

    Returns:
        True if all actions are legal. Otherwise False, and the episodes from the first illegal action on are unchanged.
    """
    for episode_index, chosen_index in enumerate(chosen_indices):
        episode = transitions.get_episode(episode_batch, episode_index)
        episode_scalars = episode.progress[0]
        start_s = resume_s = episode_scalars.time_s
        if chosen_index == episode_scalars.offer_count:  # the wait candidate
            resume_s = transitions.find_next_event_s(episode)
        elif 0 <= chosen_index < episode_scalars.offer_count:
            offer = episode.offers[chosen_index]
            region_qubits = episode.offer_regions[chosen_index, : episode.tasks[offer.task_id].width]
            transitions.assign_task(fleet_arrays, episode, offer, region_qubits)
        elif -episode_scalars.window_count <= chosen_index < 0:
            transitions.end_task(
                fleet_arrays, episode, episode.window_task_ids[-1 - chosen_index], state_arrays.REJECTED
            )
        else:
            return False
        if resume_s == math.inf:
            return False
        ended_mask[episode_index] = not _advance_to_decision(fleet_arrays, episode, resume_s)
        elapsed_s[episode_index] = episode_scalars.time_s - start_s
        flat_totals = episode.totals.view(np.float64)
        for term_index, reward_weight in enumerate(fleet_arrays.reward_weights):
            rewards[episode_index] += reward_weight * flat_totals[term_index]
        flat_totals[:] = 0
        if ended_mask[episode_index]:
            on_time_priority = eligible_priority = 0.0
            for task in episode.tasks:
                on_time_priority += task.priority * (task.state == state_arrays.ON_TIME)
                eligible_priority += task.priority * (task.state != state_arrays.CANCELLED)
            episode_scores[episode_index] = on_time_priority / eligible_priority if eligible_priority else 1.0
    return True


@no_alloc_kernel
def _advance_to_decision(fleet_arrays: FleetArrays, episode: Episode, time_s: float) -> bool:
    """Advance `episode` from `time_s` until a task can be assigned, and compute the legal assignments.

    Pending tasks fail if none can be assigned and no further event is scheduled.

    Returns:
        True if a task can be assigned, or False if all tasks ended first.
    """
    while True:
        transitions.advance_time(fleet_arrays, episode, time_s)
        if transitions.update_offers(fleet_arrays, episode):
            transitions.select_offer_regions(fleet_arrays, episode)
            return True
        if transitions.is_finished(episode):
            return False
        time_s = transitions.find_next_event_s(episode)
        if time_s == math.inf:
            transitions.fail_unplaceable_tasks(fleet_arrays, episode)
            time_s = episode.progress[0].time_s


@kernel
def _fill_batch_features(
    fleet_arrays: FleetArrays,
    episode_batch: Episode,
    mean_interarrival_s: float,
    candidate_features: FeatureArray,
    state_features: FeatureArray,
    candidate_counts: IntArray,
    critic_features: FeatureArray,
) -> int:
    """Write every episode's features to the output arrays.

    `state_features`, `critic_features` and `candidate_counts` get one entry per episode. `candidate_features` gets one
    row per candidate action, with the episodes' rows concatenated.

    Returns:
        The number of rows written to `candidate_features`.
    """
    row_count = 0
    for episode_index in range(len(candidate_counts)):
        episode = transitions.get_episode(episode_batch, episode_index)
        episode_scalars = episode.progress[0]
        offers = episode.offers[: episode_scalars.offer_count]
        has_next_event = transitions.find_next_event_s(episode) < math.inf
        has_wait_candidate = has_next_event and is_wait_allowed(episode.nodes, episode.tasks, offers)
        candidate_count = episode_scalars.offer_count + has_wait_candidate
        candidate_counts[episode_index] = candidate_count
        fill_features(
            fleet_arrays.nodes,
            episode.nodes,
            episode.tasks,
            episode.window_task_ids[: episode_scalars.window_count],
            offers,
            episode_scalars,
            candidate_features[row_count : row_count + candidate_count],
            state_features[episode_index],
        )
        row_count += candidate_count
        fill_critic_features(fleet_arrays, episode, mean_interarrival_s, critic_features[episode_index])
    return row_count
