from typing import override

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hwctl
from hwctl.domains.quantum import Assign, Wait
from hwctl.domains.quantum.problem import Scheduling
from hwctl.domains.quantum.training.features import build_choices
from hwctl.domains.quantum.workloads import QuantumWorkload


class TaskTableWorkload(QuantumWorkload):
    """A workload that replays the tasks in `task_table`.

    Agents normalise task priorities and durations by the result of `get_typical_scales`. This class returns the same
    scales as the built-in rig `quantum`.
    """

    def __init__(self, task_table):
        self._task_table = task_table.copy()

    @override
    def create_tasks(self, fleet, horizon):
        return self._task_table

    @override
    def get_typical_scales(self, tasks):
        return 2.5, 5.0


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from(["priority", "strict"]))
def test_problem_features_and_rewards_match_backend(seed, preset):
    overrides = {
        "system.every_node": {},
        "faults": [
            {"at_s": 9, "node": "clean", "for_s": 5},
            {"at_s": 15, "node": "fast", "state": "maintenance", "for_s": 9},
        ],
        "workload.tasks": 40,
        "workload.deadline_share": 0.8,
        "system.reward.preset": preset,
    }
    rig = hwctl.load_rig("quantum", overrides)
    rng = np.random.default_rng(seed)
    problem = Scheduling(rig, 1)
    candidate_batch = problem.reset(seed)
    backend = hwctl.open_backend(rig, workload=TaskTableWorkload(problem.episode_batch.tasks[0]))
    observation = backend.reset()
    total_metrics = None
    while True:
        backend_candidate_batch = build_choices(observation)
        assert np.allclose(backend_candidate_batch.candidates, candidate_batch.candidates, atol=1e-5)
        assert np.allclose(backend_candidate_batch.states, candidate_batch.states, atol=1e-5)

        [candidate_index] = rng.integers(candidate_batch.counts)
        action = Wait()
        if candidate_index < len(observation.offers):
            offer = observation.offers[candidate_index]
            action = Assign(offer.task, offer.node)
        step_result = backend.step(action)
        transition = problem.step(np.array([candidate_index]))

        if total_metrics is None:  # only the backend's first reward includes the events before the first decision
            total_metrics = step_result.metrics
        else:
            assert step_result.reward == pytest.approx(transition.rewards[0] * problem.reward_unit)
            total_metrics += step_result.metrics
        assert step_result.done == transition.ended[0]
        if step_result.done:
            break
        observation = step_result.observation
        candidate_batch = transition.choices
    assert transition.scores[0] == pytest.approx(total_metrics.summary()["weighted_success_rate"])


def test_reset_without_assignable_task_raises():
    with pytest.raises(hwctl.InputError, match="nothing to learn"):
        Scheduling(hwctl.load_rig("quantum-paper", {"system.every_node.qubits": 1}), 1).reset(0)


def test_step_with_out_of_range_index_raises():
    problem = Scheduling(hwctl.load_rig("quantum"), 3)
    with pytest.raises(hwctl.InputError, match="not among"):
        problem.step(problem.reset(0).counts)
