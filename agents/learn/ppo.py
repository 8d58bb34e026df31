"""Proximal policy optimisation (Schulman et al., 2017, algorithm 1)."""

from collections.abc import Generator, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from hwctl.agents.learn.optimizer import FlatAdam
from hwctl.agents.learn.rollouts import VALUE_LOSS_WEIGHT, Rollout, collect_rollouts, evaluate_rollout
from hwctl.agents.learn.settings import Ppo
from hwctl.core.budget import Budget
from hwctl.core.training.problem import ProblemFactory


def ppo(network: nn.Module, problems: ProblemFactory, settings: Ppo, budget: Budget, seed: int) -> Generator[int]:
    """Train `network` in place with proximal policy optimisation, until the caller stops iterating.

    Args:
        network: A module that maps `Choices` to a `NetworkOutput`.
        problems: A function that creates a `Problem` with the given number of parallel episodes.
        settings: The hyperparameters.
        budget: The training budget, which the caller updates. The learning rate and the entropy bonus decay linearly
            with `budget.fraction`.
        seed: The seed of the episodes, of action sampling and of the minibatches.

    Yields:
        The number of environment steps in each rollout, after all its gradient updates.

    Raises:
        FloatingPointError: The gradient is not finite.
    """
    rng = np.random.default_rng(seed)
    rollouts = collect_rollouts(network, problems(settings.episodes), settings, rng)
    yield from train_on_rollouts(network, rollouts, settings, budget, rng)


def train_on_rollouts(
    network: nn.Module, rollouts: Iterable[Rollout], settings: Ppo, budget: Budget, rng: np.random.Generator
) -> Generator[int]:
    """Apply the PPO update for each rollout, for a caller that collects its own rollouts.

    Args:
        network: A module that maps `Choices` to a `NetworkOutput`. It is updated in place.
        rollouts: Rollouts of the network's current policy, generated one at a time.
        settings: The hyperparameters.
        budget: The training budget. The learning rate and the entropy bonus decay linearly with `budget.fraction`.
        rng: The generator that shuffles the minibatches.

    Yields:
        The number of environment steps in each rollout, after all its gradient updates.

    Raises:
        FloatingPointError: The gradient is not finite.
    """
    optimizer = FlatAdam(network, settings.learning_rate)
    for rollout in rollouts:
        step_count = len(rollout.actions)
        minibatch_count = max(step_count // settings.batch, 1)
        for _ in range(settings.epochs):
            for step_indices in np.array_split(rng.permutation(step_count), minibatch_count):
                loss = _compute_loss(network, rollout.select_steps(step_indices), settings, budget.fraction)
                optimizer.step(loss, budget.fraction)
        yield step_count


def _compute_loss(network: nn.Module, minibatch: Rollout, settings: Ppo, budget_fraction: float) -> Tensor:
    loss_terms = evaluate_rollout(network, minibatch)
    probability_ratio = (loss_terms.log_probs - minibatch.log_probs).exp()
    clipped_ratio = probability_ratio.clamp(1 - settings.clip, 1 + settings.clip)
    surrogate_objective = torch.min(
        probability_ratio * minibatch.advantages, clipped_ratio * minibatch.advantages
    ).mean()  # equation 7
    entropy_bonus = settings.entropy * (1 - budget_fraction) * loss_terms.entropy
    return VALUE_LOSS_WEIGHT * loss_terms.value_loss - surrogate_objective - entropy_bonus  # equation 9
