"""The tabular Q-learning baseline of Liu et al., which is trained to imitate the `expert` agent."""

from collections.abc import Generator
from typing import override

import numpy as np

from hwctl.agents.learn.settings import PositiveCount, PositiveFraction
from hwctl.agents.mesh.trained_policy import CHECKPOINT_DIRECTORY, TrainedPolicyAgent
from hwctl.core import options
from hwctl.core.budget import Budget
from hwctl.core.jit.arrays import IntArray
from hwctl.core.training.array_specs import ArraySpec
from hwctl.core.training.checkpoints import Checkpoint
from hwctl.core.training.problem import Choices, ProblemFactory
from hwctl.domains.mesh.policy import scoring
from hwctl.domains.mesh.problem import MAX_REGRET
from hwctl.domains.mesh.types import Policy, Table

BIN_BOUNDARIES = {
    "finish": [0.5, 0.65, 0.8, 0.95, 1.1, 1.3, 1.5, 1.8, 2.2, 2.6, 3.0, 3.4],
    "work": [0.6, 0.8, 1.0],
    "transfer": [0.01, 0.4, 0.7, 1.1, 2.0],
    "load": [0.6, 1.4],
    "inflow": [0.2, 0.8],
}
"""The discretisation of the scaled features that index the Q-table."""
_COMPILED_CUTS = scoring.compile_cuts(BIN_BOUNDARIES)
_CELL_COUNT = scoring.count_cells(BIN_BOUNDARIES)


class QLearning(TrainedPolicyAgent):
    """An offloading agent that learns to imitate the `expert` agent by tabular Q-learning.

    A candidate device's Q-value is looked up by five features, which `BIN_BOUNDARIES` discretises.
    """

    class Options(options.Options, frozen=True):
        """The options of `q-learning`: the training hyperparameters, and the policy's tie-breaking noise."""

        episodes: PositiveCount = 64
        """The number of episodes that are stepped together."""
        learning_rate: PositiveFraction = 0.002
        """The minimum step size. A cell's step size starts at 1, and falls as the reciprocal of its visit count."""
        discount: PositiveFraction = 0.1
        """The discount factor between consecutive decisions."""
        exploration: options.Fraction = 0.3
        """The probability of a uniformly random choice during training."""
        noise: options.Fraction = 0.05
        """The scale of the policy's noise, in mean service times. It breaks ties between candidates in one cell."""

    options: Options
    checkpoint_name = "QLearning"
    default_checkpoint = CHECKPOINT_DIRECTORY / "q-learning.safetensors"

    @override
    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoint.check_arrays(dict.fromkeys(("q", "visits"), ArraySpec((_CELL_COUNT,), np.float64)))

    @override
    def build_policy(self) -> Policy:
        q_table = Table(BIN_BOUNDARIES, self.weights["q"].round(4).tolist())
        return Policy("q-learning", table=q_table, noise=self.options.noise)

    @override
    def choose(self, choices: Choices) -> IntArray:
        return choices.best(self.weights["q"][_compute_cells(choices)])

    @override
    def train(self, problems: ProblemFactory, budget: Budget, seed: int) -> Generator[int]:
        """Update the Q-table in `self.weights` by Q-learning (Watkins, 1989), until the caller stops iterating.

        All devices share the table. `budget` is unused.

        Yields:
            The number of environment steps in each iteration, which is `options.episodes`.
        """
        options = self.options
        rng = np.random.default_rng(seed)
        problem = problems(options.episodes)
        if not self.weights:
            self.weights = {"q": np.full(_CELL_COUNT, -MAX_REGRET), "visits": np.zeros(_CELL_COUNT)}
        q_values = self.weights["q"]
        visit_counts = self.weights["visits"]
        candidate_batch = problem.reset(int(rng.integers(2**63)))
        cell_indices = _compute_cells(candidate_batch)
        while True:
            greedy_actions = candidate_batch.best(
                q_values[cell_indices] + options.noise * rng.gumbel(size=len(cell_indices))
            )
            is_exploring = rng.random(len(candidate_batch)) < options.exploration
            actions = np.where(is_exploring, rng.integers(candidate_batch.counts), greedy_actions)
            visited_cell_indices = cell_indices[candidate_batch.row_offsets + actions]

            transition = problem.step(actions)
            candidate_batch = transition.choices
            cell_indices = _compute_cells(candidate_batch)
            max_next_q_values = np.maximum.reduceat(q_values[cell_indices], candidate_batch.row_offsets)
            td_targets = transition.rewards + options.discount * ~transition.ended * max_next_q_values
            np.add.at(visit_counts, visited_cell_indices, 1)
            step_sizes = np.maximum(1 / visit_counts[visited_cell_indices], options.learning_rate)
            np.add.at(q_values, visited_cell_indices, step_sizes * (td_targets - q_values[visited_cell_indices]))
            yield len(actions)


def _compute_cells(candidate_batch: Choices) -> IntArray:
    """Return the Q-table index of each candidate in `candidate_batch`, from its discretised features."""
    cell_indices = np.empty(len(candidate_batch.candidates), np.int64)
    feature_rows = np.hstack([candidate_batch.states[candidate_batch.owners], candidate_batch.candidates])
    scoring.compute_cell_indices(_COMPILED_CUTS, feature_rows, cell_indices)
    return cell_indices
