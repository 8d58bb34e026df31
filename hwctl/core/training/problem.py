"""The interface of a vectorised training environment, in which the number of legal actions varies per step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwctl.core.jit.arrays import BoolArray, FeatureArray, FloatArray, IntArray, RecordArray


@dataclass(frozen=True)
class Choices:
    """A batch of pending decisions, one per episode. Each consists of a state and its candidate actions.

    `candidates` lists only legal actions, so no action mask is needed. `len()` returns the number of episodes.
    """

    states: FeatureArray | RecordArray
    """One feature row per episode, or one record if a state has parts of different shapes, as a graph does."""
    candidates: FeatureArray
    """One feature row per candidate: the rows of the first episode, then those of the second, and so on."""
    counts: IntArray
    """The number of candidates in each episode, which is at least 1."""
    critic_features: FeatureArray
    """One row per episode of data known only in training, such as future tasks. Only value estimates may use it."""

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def row_offsets(self) -> IntArray:
        """The index in `candidates` of each episode's first row."""
        return np.asarray(self.counts.cumsum() - self.counts)

    @cached_property
    def owners(self) -> IntArray:
        """The episode index of each row of `candidates`."""
        return np.repeat(np.arange(len(self)), self.counts)

    def best(self, scores: FeatureArray | FloatArray) -> IntArray:
        """Select the candidate with the highest score in each episode. The first candidate wins a tie.

        Args:
            scores: One score per row of `candidates`.

        Returns:
            The index of the selected candidate within each episode, as `Problem.step` expects.
        """
        max_scores = np.maximum.reduceat(scores, self.row_offsets)
        local_indices = np.arange(len(scores)) - self.row_offsets[self.owners]
        # An out-of-range index excludes the candidates below their episode's maximum.
        masked_local_indices = np.where(scores < max_scores[self.owners], len(scores), local_indices)
        return np.asarray(np.minimum.reduceat(masked_local_indices, self.row_offsets))

    def take(self, episodes: IntArray, row_offsets: IntArray | None = None) -> Choices:
        """Return a new `Choices` with copies of the selected episodes' states and candidates.

        Args:
            episodes: The indices of the episodes to copy.
            row_offsets: The index in `candidates` of each selected episode's first row. Pass it if `candidates` is a
                ring buffer. The default is `self.row_offsets[episodes]`.

        Returns:
            A batch with one episode per element of `episodes`.
        """
        candidate_counts = self.counts[episodes]
        if row_offsets is None:
            row_offsets = self.row_offsets[episodes]
        candidate_indices = np.repeat(
            row_offsets - candidate_counts.cumsum() + candidate_counts, candidate_counts
        ) + np.arange(candidate_counts.sum())
        return Choices(
            states=self.states.take(episodes, axis=0),
            candidates=self.candidates.take(candidate_indices, axis=0, mode="wrap"),
            counts=candidate_counts,
            critic_features=self.critic_features.take(episodes, axis=0),
        )

    @staticmethod
    def concatenate(batches: Sequence[Choices]) -> Choices:
        """Join several batches into one.

        Args:
            batches: One or more batches with the same feature shapes.

        Returns:
            A batch with the episodes of all `batches`, in order.
        """
        return Choices(
            states=np.concatenate([batch.states for batch in batches]),
            candidates=np.concatenate([batch.candidates for batch in batches]),
            counts=np.concatenate([batch.counts for batch in batches]),
            critic_features=np.concatenate([batch.critic_features for batch in batches]),
        )


@dataclass(frozen=True)
class Transition:
    """The result of `Problem.step`: the rewards and the next decisions. Each array has one element per episode."""

    choices: Choices
    """The next decision of each episode. If an episode ended, its entry is the first decision of a new episode."""
    rewards: FloatArray
    """The rewards, scaled to the order of 1."""
    elapsed: FloatArray
    """The duration of the step in discount periods: later rewards are multiplied by `discount ** elapsed`."""
    ended: BoolArray
    """Whether the episode ended in this step."""
    scores: FloatArray
    """The value of the problem's objective, which is valid only where `ended` is true."""


class Problem(ABC):
    """A vectorised training environment, which steps a fixed number of episodes at once and resets those that end."""

    objective = "return"
    """The name of the metric in `Transition.scores`."""
    evaluation_episodes = 100
    """The number of episodes for each point of a learning curve."""

    @abstractmethod
    def reset(self, seed: int) -> Choices:
        """Start all episodes.

        Args:
            seed: The random seed for the initial episodes, and for every episode that `step` starts later.

        Returns:
            The first decision of each episode.
        """

    @abstractmethod
    def step(self, chosen: IntArray) -> Transition:
        """Advance each episode by taking the candidate action that `chosen` selects for it.

        Args:
            chosen: One candidate index per episode. `chosen[i]` is in `range(choices.counts[i])`, where `choices` is
                the latest `Choices` from `reset` or `step`.

        Returns:
            The rewards and the next decisions.
        """


ProblemFactory = Callable[[int], Problem]
"""A function that creates a `Problem` with the given number of episodes."""


def evaluate_policy(problem: Problem, choose: Callable[[Choices], IntArray], seed: int) -> FloatArray:
    """Evaluate the policy `choose` by running one complete episode in each parallel environment of `problem`.

    Args:
        problem: The vectorised environment.
        choose: The policy, which returns the index of the selected candidate in each episode.
        seed: The seed for `problem.reset`.

    Returns:
        The final score of each environment's first episode.
    """
    candidate_batch = problem.reset(seed)
    final_scores = np.full(len(candidate_batch), np.nan)
    while (is_unfinished := np.isnan(final_scores)).any():
        transition = problem.step(choose(candidate_batch))
        is_newly_finished = is_unfinished & transition.ended
        final_scores[is_newly_finished] = transition.scores[is_newly_finished]
        candidate_batch = transition.choices
    return final_scores
