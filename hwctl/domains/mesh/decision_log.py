"""Kernels that record offloading decisions as training data.

Each device that could run a task is a candidate. The log holds each candidate's features, and the time that the task
would really take there.
"""

from typing import NamedTuple

import numpy as np

from hwctl.core.jit.arrays import FeatureArray, RecordArray, make_record_dtype
from hwctl.core.jit.kernel import kernel, no_alloc_kernel
from hwctl.core.training.problem import Choices
from hwctl.domains.mesh.policy import features, scoring
from hwctl.domains.mesh.policy.features import SCALED_FEATURE_COUNT, STATE_FEATURE_COUNT, TRUE_FINISH_S, squash_value
from hwctl.domains.mesh.policy.scoring import ALL_FEATURES, CompiledPolicy
from hwctl.domains.mesh.simulation import events
from hwctl.domains.mesh.simulation.events import NO_TASK
from hwctl.domains.mesh.simulation.state import SimulationState
from hwctl.domains.mesh.types import MAX_HOPS, MAX_OFFLOAD_ATTEMPTS

MAX_DECISIONS_PER_TASK = MAX_OFFLOAD_ATTEMPTS + 1

_LOG_SIZES = make_record_dtype("decision_count candidate_count")
_DECISION = make_record_dtype("task_id device candidate_count action", "mean_service_s")
_LOCAL_CANDIDATE = 0
_NO_SAMPLING = 0

# The columns of the critic's features: three squashed true finish times, then the means of `_AVERAGED_COLUMNS`.
_MIN_FINISH_TIME_COLUMN, _LOCAL_FINISH, _MEAN_FINISH, _FIRST_AVERAGE = range(4)
_AVERAGED_COLUMNS = (features.LOAD, features.INFLOW, features.CROWDING, features.QUEUE)
CRITIC_FEATURE_COUNT = _FIRST_AVERAGE + len(_AVERAGED_COLUMNS)


class DecisionLog(NamedTuple):
    """Preallocated buffers that record offloading decisions as training data.

    A decision chooses the device that runs one task. Its candidates are the devices that could be chosen.
    """

    sizes: RecordArray
    """One record that holds the numbers of decisions and of candidates in the buffers."""
    decisions: RecordArray
    """A `_DECISION` record for each decision."""
    states: FeatureArray
    """A row of the `STATE_FEATURES` for each decision."""
    critic_features: FeatureArray
    """A row for each decision that summarises the true state, which only the critic may see."""
    candidates: FeatureArray
    """A row of the `CANDIDATE_FEATURES` for each candidate of each decision."""
    regrets: FeatureArray
    """Each candidate's true finish time minus the best candidate's, in units of the decision's `mean_service_s`."""

    def take_decisions(self) -> tuple[Choices, RecordArray, FeatureArray]:
        """Empty the log, and return copies of its contents.

        Returns:
            A tuple `(choices, decisions, regrets)`. `choices` holds the features of the decisions and their candidates.
            `decisions` has a `_DECISION` record for each decision. `regrets` holds how much later the task would finish
            on each candidate than on the best one, in mean service times.
        """
        [(decision_count, candidate_count)] = self.sizes.tolist()
        self.sizes[:] = 0
        decisions = self.decisions[:decision_count].copy()
        choices = Choices(
            self.states[:decision_count].copy(),
            self.candidates[:candidate_count].copy(),
            decisions["candidate_count"].copy(),
            self.critic_features[:decision_count].copy(),
        )
        return choices, decisions, self.regrets[:candidate_count].copy()


def create_decision_log(max_decisions: int, max_candidates: int) -> DecisionLog:
    """Return an empty log that can hold `max_decisions` decisions of up to `max_candidates` candidates each."""
    max_candidate_rows = max_decisions * max_candidates
    return DecisionLog(
        sizes=np.zeros(1, _LOG_SIZES),
        decisions=np.empty(max_decisions, _DECISION),
        states=np.empty((max_decisions, STATE_FEATURE_COUNT), np.float32),
        critic_features=np.empty((max_decisions, CRITIC_FEATURE_COUNT), np.float32),
        candidates=np.empty((max_candidate_rows, SCALED_FEATURE_COUNT - STATE_FEATURE_COUNT), np.float32),
        regrets=np.empty(max_candidate_rows, np.float32),
    )


@kernel
def record_episode(
    sim: SimulationState, policy: CompiledPolicy, arrivals: RecordArray, log: DecisionLog, rng: np.random.Generator
) -> None:
    """Run a policy until all tasks have finished, and record every decision.

    Args:
        sim: The simulation to advance.
        policy: The policy that every device follows.
        arrivals: The tasks to submit, as `ARRIVAL` records in order of time.
        log: The log that receives the features of each decision. It must have enough free rows.
        rng: The random generator that samples candidate devices and the noise in their scores.
    """
    while True:
        task_slot = events.advance_to_decision(sim, arrivals, np.inf)
        if task_slot == NO_TASK:
            return
        candidate_count = events.build_candidates(
            sim, task_slot, policy.max_hops, policy.sample_size, ALL_FEATURES, rng
        )
        chosen_index = scoring.choose_candidate(policy, sim.feature_rows[:candidate_count], sim.activations, rng)
        decision = _append_decision(sim, task_slot, candidate_count, log)
        decision.action = chosen_index
        events.assign_task(sim, task_slot, chosen_index)


@kernel
def step_episode(
    sim: SimulationState, arrivals: RecordArray, log: DecisionLog, task_slot: int, action: int, rng: np.random.Generator
) -> int:
    """Assign the waiting task to the chosen device, then simulate until another task needs a device.

    The features of that next decision are appended to `log`.

    Args:
        sim: The simulation to advance.
        arrivals: The tasks to submit, as `ARRIVAL` records in order of time.
        log: The log that receives the features of each decision. It must have enough free rows.
        task_slot: The index in `sim.tasks` of the waiting task, or `NO_TASK` at the start of the episode.
        action: The chosen device's index among the waiting task's candidates. It is ignored if `task_slot` is
            `NO_TASK`.
        rng: A random generator that `build_candidates` requires. No random numbers are drawn from it.

    Returns:
        The index in `sim.tasks` of the next task that needs a device, or `NO_TASK` if the episode has ended.
    """
    if task_slot != NO_TASK:
        events.assign_task(sim, task_slot, action)
    next_task_slot = events.advance_to_decision(sim, arrivals, np.inf)
    if next_task_slot != NO_TASK:
        candidate_count = events.build_candidates(sim, next_task_slot, MAX_HOPS, _NO_SAMPLING, ALL_FEATURES, rng)
        _append_decision(sim, next_task_slot, candidate_count, log)
    return next_task_slot


@no_alloc_kernel
def _append_decision(sim: SimulationState, task_slot: int, candidate_count: int, log: DecisionLog) -> RecordArray:
    """Append one task's offloading decision to `log`, with the features in `sim.feature_rows`.

    Call `build_candidates` first to fill those rows.

    Returns:
        The new record in `log.decisions`, whose `action` is not set.
    """
    log_sizes = log.sizes[0]
    task = sim.tasks[task_slot]
    feature_rows = sim.feature_rows
    mean_service_s = sim.view_states[task.origin].mean_service_s
    best_candidate_index = 0
    for candidate_index in range(candidate_count):
        if feature_rows[candidate_index, TRUE_FINISH_S] < feature_rows[best_candidate_index, TRUE_FINISH_S]:
            best_candidate_index = candidate_index
    best_finish_s = feature_rows[best_candidate_index, TRUE_FINISH_S]

    decision = log.decisions[log_sizes.decision_count]
    decision.task_id = task.id
    decision.device = task.origin
    decision.candidate_count = candidate_count
    decision.mean_service_s = mean_service_s
    for column_index in range(STATE_FEATURE_COUNT):
        log.states[log_sizes.decision_count, column_index] = feature_rows[0, column_index]

    critic_row = log.critic_features[log_sizes.decision_count]
    critic_row[:] = 0
    critic_row[_MIN_FINISH_TIME_COLUMN] = squash_value(best_finish_s, mean_service_s)
    critic_row[_LOCAL_FINISH] = squash_value(feature_rows[_LOCAL_CANDIDATE, TRUE_FINISH_S], mean_service_s)
    for feature_row in feature_rows[:candidate_count]:
        for column_index in range(STATE_FEATURE_COUNT, SCALED_FEATURE_COUNT):
            log.candidates[log_sizes.candidate_count, column_index - STATE_FEATURE_COUNT] = feature_row[column_index]
        log.regrets[log_sizes.candidate_count] = (feature_row[TRUE_FINISH_S] - best_finish_s) / mean_service_s
        log_sizes.candidate_count += 1
        critic_row[_MEAN_FINISH] += squash_value(feature_row[TRUE_FINISH_S], mean_service_s) / candidate_count
        for column_offset, column_index in enumerate(_AVERAGED_COLUMNS):
            critic_row[_FIRST_AVERAGE + column_offset] += feature_row[column_index] / candidate_count
    log_sizes.decision_count += 1
    return decision
