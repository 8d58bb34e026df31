from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwctl.agents.learn.replay_buffer import ReplayBuffer
from tests.support.toy_env import make_random_choices

STEP_COUNT = 40
EPISODE_COUNT = 6


def get_candidates(choices, episode_index):
    return choices.candidates[choices.owners == episode_index]


@given(st.integers(0, 10**6), st.integers(1, 4))
def test_sample_after_wraparound_returns_stored_transitions(seed, lookahead):
    rng = np.random.default_rng(seed)
    candidate_batches = [make_random_choices(seed + step_index, EPISODE_COUNT) for step_index in range(STEP_COUNT)]
    rewards, discounts = rng.random((2, STEP_COUNT, EPISODE_COUNT))
    replay_buffer = ReplayBuffer(candidate_batches[0], 60, lookahead)
    # Shrink the candidates' ring buffer, so that it wraps around too.
    stored_choices = replay_buffer._stored_choices
    replay_buffer._stored_choices = replace(stored_choices, candidates=stored_choices.candidates[:170])
    for step_index, candidate_batch in enumerate(candidate_batches):
        unique_actions = np.arange(EPISODE_COUNT) + EPISODE_COUNT * step_index  # these identify the transition
        replay_buffer.add(candidate_batch, unique_actions, rewards[step_index], discounts[step_index])

    sampled_batch = replay_buffer.sample(20, rng)
    for batch_index, action_index in enumerate(sampled_batch.actions):
        step_index, episode_index = divmod(action_index, EPISODE_COUNT)
        next_step_index = step_index + lookahead
        expected_candidates = get_candidates(candidate_batches[step_index], episode_index)
        expected_next_candidates = get_candidates(candidate_batches[next_step_index], episode_index)
        assert np.array_equal(get_candidates(sampled_batch.choices, batch_index), expected_candidates)
        assert np.array_equal(get_candidates(sampled_batch.next_choices, batch_index), expected_next_candidates)
        cumulative_discounts = np.cumprod([1, *discounts[step_index:next_step_index, episode_index]])
        expected_reward = cumulative_discounts[:-1] @ rewards[step_index:next_step_index, episode_index]
        assert sampled_batch.rewards[batch_index] == pytest.approx(expected_reward)
        assert sampled_batch.discounts[batch_index] == pytest.approx(cumulative_discounts[-1])
