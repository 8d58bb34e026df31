"""A small `Problem` with a known optimal policy, and random `Choices`, for testing the learning algorithms."""

from typing import override

import numpy as np

from hwctl.core.training.problem import Choices, Problem, Transition

CHAIN_LENGTH = 3
OPTIMAL_RETURN = 1.0
EXIT_REWARD = 0.1


class ChainProblem(Problem):
    """A toy training environment in which `CHAIN_LENGTH` consecutive forward actions earn a reward of 1.

    Each state offers one forward action and one to three exit actions. An exit gives `EXIT_REWARD` and ends the
    episode, so a policy that maximises the immediate reward is not optimal.

    Each state also contains a random sign, +1 or -1. The forward action has that sign as its feature, and the exits
    have the opposite sign, so a policy must read the state to identify the forward action.
    """

    def __init__(self, episode_count):
        self._positions = np.zeros(episode_count, np.int64)

    @override
    def reset(self, seed):
        self._rng = np.random.default_rng(seed)
        self._positions[:] = 0
        return self._build_choices()

    @override
    def step(self, chosen):
        moved_forward = chosen == self._forward_actions
        self._positions += moved_forward
        reached_goal = self._positions == CHAIN_LENGTH
        rewards = np.where(moved_forward, reached_goal, EXIT_REWARD)
        has_ended = ~moved_forward | reached_goal
        self._positions[has_ended] = 0
        return Transition(self._build_choices(), rewards, np.ones(len(chosen)), has_ended, rewards)

    def _build_choices(self):
        episode_count = len(self._positions)
        candidate_counts = self._rng.integers(2, 5, episode_count)
        signs = self._rng.choice([-1, 1], episode_count)
        self._forward_actions = self._rng.integers(candidate_counts)
        row_offsets = candidate_counts.cumsum() - candidate_counts
        candidate_signs = np.repeat(-signs, candidate_counts)
        candidate_signs[row_offsets + self._forward_actions] *= -1
        state_features = np.stack([signs, self._positions / CHAIN_LENGTH], axis=1).astype(np.float32)
        candidate_features = candidate_signs[:, None].astype(np.float32)
        return Choices(state_features, candidate_features, candidate_counts, np.zeros((episode_count, 0), np.float32))


def make_random_choices(seed, episode_count=6):
    """Return `Choices` with normally distributed features and one to five candidates in each episode."""
    rng = np.random.default_rng(seed)
    candidate_counts = rng.integers(1, 6, episode_count)
    state_features = rng.normal(size=(episode_count, 3)).astype(np.float32)
    candidate_features = rng.normal(size=(candidate_counts.sum(), 4)).astype(np.float32)
    critic_features = rng.normal(size=(episode_count, 2)).astype(np.float32)
    return Choices(state_features, candidate_features, candidate_counts, critic_features)
