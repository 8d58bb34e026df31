"""An example of a custom trained agent: a linear policy, optimised by the cross-entropy method without torch."""

from typing import override

import numpy as np

import hwctl
from hwctl.agents.quantum.learned import TrainedScheduler
from hwctl.core.training.array_specs import ArraySpec


class Evolved(TrainedScheduler):
    """A scheduler that scores each candidate action with a linear function, trained by the cross-entropy method."""

    class Options(hwctl.Options, frozen=True):
        population: int = 32
        """The number of weight vectors that each generation samples."""
        elite: int = 6
        """The number of best weight vectors to which the next generation's distribution is fitted."""
        trials: int = 8
        """The number of parallel episodes that evaluate each weight vector."""
        steps: int = 150
        """The number of steps of each episode in one generation."""

    @override
    def check_checkpoint(self, checkpoint):
        vector_spec = ArraySpec((self.feature_counts.candidate,), np.float64)
        checkpoint.check_arrays({"mean": vector_spec, "spread": vector_spec})

    @override
    def choose(self, choices):
        return choices.best(choices.candidates @ self.weights["mean"])

    @override
    def train(self, problems, budget, seed):
        rng = np.random.default_rng(seed)
        options = self.options
        problem = problems(options.population * options.trials)
        candidate_batch = problem.reset(seed)
        feature_count = candidate_batch.candidates.shape[1]
        if not self.weights:  # a resumed training already has weights
            self.weights = {"mean": np.zeros(feature_count), "spread": np.ones(feature_count)}
        while True:
            population_weights = rng.normal(
                self.weights["mean"], self.weights["spread"], (options.population, feature_count)
            )
            episode_rewards = np.zeros(len(candidate_batch))
            episode_durations = np.zeros(len(candidate_batch))
            for _ in range(options.steps):
                # `owners` is the episode index of each candidate, and `trials` consecutive episodes share a vector.
                candidate_weights = population_weights[candidate_batch.owners // options.trials]
                scores = (candidate_batch.candidates * candidate_weights).sum(axis=1)
                transition = problem.step(candidate_batch.best(scores))
                candidate_batch = transition.choices
                episode_rewards += transition.rewards
                episode_durations += transition.elapsed
            total_rewards = episode_rewards.reshape(options.population, -1).sum(axis=1)
            total_durations = episode_durations.reshape(options.population, -1).sum(axis=1)
            elite_weights = population_weights[np.argsort(total_rewards / total_durations)[-options.elite :]]
            exploration_noise = 0.3 * (1 - budget.fraction)
            self.weights = {"mean": elite_weights.mean(axis=0), "spread": elite_weights.std(axis=0) + exploration_noise}
            yield options.steps * len(candidate_batch)
