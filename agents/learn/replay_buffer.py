"""The replay buffer from which DQN samples n-step transitions."""

from collections import deque
from typing import NamedTuple

import numpy as np

from hwctl.core.jit.arrays import FloatArray, IntArray
from hwctl.core.training.problem import Choices

# The number of candidates can grow far beyond that of the first step, and the newest n-step transitions must still
# fit. So the buffer reserves this many candidate rows for each of their steps, up to a limit on the total.
_RESERVED_ROWS_PER_STEP = 500
_MAX_RESERVED_ROWS = 2_000_000


class TransitionBatch(NamedTuple):
    """A training batch sampled from a `ReplayBuffer`. Each transition spans n consecutive steps of one episode."""

    choices: Choices
    """The state and the candidates at the start of each transition."""
    actions: IntArray
    """The index of the selected candidate, within its episode."""
    rewards: FloatArray
    """The discounted sum of the rewards between `choices` and `next_choices`."""
    discounts: FloatArray
    """The discount factor for the value of `next_choices`, or zero if the episode ended before it."""
    next_choices: Choices
    """The state and the candidates n steps later."""


class ReplayBuffer:
    """A ring buffer that stores the most recent transitions of all parallel episodes, for DQN to sample.

    The features of the candidate actions are stored in a second ring buffer, because the number of candidates varies
    between steps. If the second buffer fills first, fewer than `capacity` transitions are retained.

    Args:
        example_choices: Any `Choices` of the problem, which gives the array shapes and the number of episodes.
        capacity: The maximum number of transitions to store, over all episodes. It is rounded down to a multiple of the
            episode count, and is at least `lookahead + 2` times the episode count.
        lookahead: The number of consecutive steps that one sampled transition spans (the n of n-step Q-learning).
    """

    def __init__(self, example_choices: Choices, capacity: int, lookahead: int) -> None:
        episode_count = len(example_choices)
        min_step_count = lookahead + 2
        self._episode_count = episode_count
        self._lookahead = lookahead
        self._capacity = capacity = max(capacity // episode_count, min_step_count) * episode_count

        states = example_choices.states
        candidates = example_choices.candidates
        critic_features = example_choices.critic_features
        expected_row_count = capacity * (2 + len(candidates) // episode_count)
        reserved_row_count = min(_RESERVED_ROWS_PER_STEP * min_step_count * episode_count, _MAX_RESERVED_ROWS)
        self._stored_choices = Choices(
            states=np.zeros((capacity, *states.shape[1:]), states.dtype),
            candidates=np.zeros((max(expected_row_count, reserved_row_count), *candidates.shape[1:]), np.float32),
            counts=np.zeros(capacity, np.int64),
            critic_features=np.zeros((capacity, *critic_features.shape[1:]), critic_features.dtype),
        )
        self._row_offsets = np.zeros(capacity, np.int64)
        self._actions = np.zeros(capacity, np.int64)
        self._rewards = np.zeros(capacity)
        self._discounts = np.zeros(capacity)
        self._added_transition_count = 0
        self._added_row_count = 0
        self._retained_row_offsets: deque[int] = deque(maxlen=capacity // episode_count)
        """The unwrapped index of the first candidate row of each step that has not been partly overwritten."""

    @property
    def can_sample(self) -> bool:
        """Whether the buffer holds at least one complete n-step transition for each episode."""
        return len(self._retained_row_offsets) > self._lookahead

    def add(self, choices: Choices, actions: IntArray, rewards: FloatArray, discounts: FloatArray) -> None:
        """Store one step of every episode, overwriting the oldest steps if the buffer is full."""
        stored_choices = self._stored_choices
        row_capacity = len(stored_choices.candidates)
        first_slot_index = self._added_transition_count % self._capacity
        slot_slice = slice(first_slot_index, first_slot_index + len(choices))
        stored_choices.states[slot_slice] = choices.states
        stored_choices.critic_features[slot_slice] = choices.critic_features
        stored_choices.counts[slot_slice] = choices.counts
        self._row_offsets[slot_slice] = (self._added_row_count + choices.row_offsets) % row_capacity
        self._actions[slot_slice] = actions
        self._rewards[slot_slice] = rewards
        self._discounts[slot_slice] = discounts
        row_indices = (self._added_row_count + np.arange(len(choices.candidates))) % row_capacity
        stored_choices.candidates[row_indices] = choices.candidates

        self._retained_row_offsets.append(self._added_row_count)
        self._added_transition_count += len(choices)
        self._added_row_count += len(choices.candidates)
        oldest_valid_row_index = self._added_row_count - row_capacity
        while self._retained_row_offsets and self._retained_row_offsets[0] < oldest_valid_row_index:
            self._retained_row_offsets.popleft()

    def sample(self, batch_size: int, rng: np.random.Generator) -> TransitionBatch:
        """Sample `batch_size` n-step transitions uniformly, with replacement."""
        start_index = self._added_transition_count - len(self._retained_row_offsets) * self._episode_count
        stop_index = self._added_transition_count - self._lookahead * self._episode_count
        slot_indices = rng.integers(start_index, stop_index, batch_size) % self._capacity
        next_slot_indices = slot_indices
        rewards = np.zeros(batch_size)
        discounts = np.ones(batch_size)
        for _ in range(self._lookahead):
            rewards += discounts * self._rewards[next_slot_indices]
            discounts *= self._discounts[next_slot_indices]
            next_slot_indices = (next_slot_indices + self._episode_count) % self._capacity
        return TransitionBatch(
            choices=self._stored_choices.take(slot_indices, self._row_offsets[slot_indices]),
            actions=self._actions[slot_indices],
            rewards=rewards,
            discounts=discounts,
            next_choices=self._stored_choices.take(next_slot_indices, self._row_offsets[next_slot_indices]),
        )
