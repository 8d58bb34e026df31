"""Tests of the advantage estimator and the discriminator of the `gan-rao` agent."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.agents.learn.networks import compute_log_probs
from hwctl.agents.mesh import imitation
from hwctl.agents.mesh.heuristics import Expert, Random
from hwctl.core.budget import Budget
from hwctl.core.training.problem import Choices
from hwctl.domains.mesh.problem import OffloadingProblem


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(-5, 5), st.floats(-5, 5, width=32)), min_size=1, max_size=20))
def test_advantage_is_discounted_sum_of_same_device_td_errors(decisions):
    device_indices, rewards, value_estimates = map(np.array, zip(*decisions, strict=True))
    advantages = imitation.compute_device_advantages(
        rewards, value_estimates.astype(np.float32), device_indices, 0.9, 0.8
    )
    for device_index in set(device_indices):
        decision_indices = np.flatnonzero(device_indices == device_index)
        next_indices = [*decision_indices[1:], decision_indices[-1]]
        td_errors = (
            0.1 * rewards[decision_indices] + 0.9 * value_estimates[next_indices] - value_estimates[decision_indices]
        )
        decay_factors = 0.72 ** np.arange(len(decision_indices))  # The discount times lambda.
        expected_advantages = [
            td_errors[start_index:] @ decay_factors[: len(decision_indices) - start_index]
            for start_index in range(len(decision_indices))
        ]
        assert advantages[decision_indices] == pytest.approx(expected_advantages, abs=1e-4)


def test_discriminator_rewards_expert_choices():
    torch.set_num_threads(1)
    problem = OffloadingProblem(hwctl.load_rig("mesh"), 1, randomise_scenarios=False)
    rng = np.random.default_rng(0)
    expert_pairs, held_out_expert_pairs, random_pairs = (
        imitation.extract_state_action_pairs(problem.trace_episode(agent_class.policy, rng, 100))
        for agent_class in (Expert, Expert, Random)
    )
    learner_pairs = Choices.concatenate([random_pairs, held_out_expert_pairs.take(np.arange(0, 3000, 30))])
    discriminator = imitation.Discriminator(expert_pairs, 0)
    for _ in range(5):
        rewards = discriminator.train_and_compute_rewards(learner_pairs, rng)
    random_rewards, expert_rewards = np.split(rewards, [len(random_pairs)])
    assert random_rewards.mean() < -1
    assert expert_rewards.mean() > 0


@pytest.mark.full
@pytest.mark.parametrize("seed", range(2))
def test_gail_without_latency_reward_increases_agreement_with_expert(seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rig = hwctl.load_rig("mesh", {"system.devices": 10, "agent.latency": 0, "agent.learning_rate": 0.002})
    problem = OffloadingProblem(rig, 1, randomise_scenarios=False)
    rng = np.random.default_rng(seed)
    agent = hwctl.build_agent(rig, "gan-rao")
    expert_trace = problem.trace_episode(Expert.policy, rng, 200)
    network = agent.build_network(problem.reset(0))
    budget = Budget(steps=150_000)

    def compute_expert_action_probability():
        candidate_batch = expert_trace.choices
        probabilities = compute_log_probs(network(candidate_batch).scores, candidate_batch).exp()
        return probabilities[candidate_batch.row_offsets + expert_trace.actions].mean().item()

    initial_probability = compute_expert_action_probability()
    for step_count in imitation.train_gail(network, problem, agent.options, budget, rng):
        budget.spent_steps += step_count
    assert compute_expert_action_probability() > 1.3 * initial_probability
