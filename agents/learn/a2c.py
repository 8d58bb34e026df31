"""Advantage actor-critic (Mnih et al., 2016), with all episodes stepped synchronously."""

from collections.abc import Generator

import numpy as np
from torch import Tensor, nn

from hwctl.agents.learn.optimizer import FlatAdam
from hwctl.agents.learn.rollouts import VALUE_LOSS_WEIGHT, collect_rollouts, evaluate_rollout
from hwctl.agents.learn.settings import A2c
from hwctl.core.budget import Budget
from hwctl.core.training.problem import ProblemFactory


def a2c(
    network: nn.Module,
    problems: ProblemFactory,
    settings: A2c,
    budget: Budget,
    seed: int,
    shared_state: Tensor | None = None,
) -> Generator[int]:
    """Train `network` in place with advantage actor-critic, until the caller stops iterating.

    Args:
        network: A module that maps `Choices` to a `NetworkOutput`.
        problems: A function that creates a `Problem` with the given number of parallel episodes.
        settings: The hyperparameters.
        budget: The training budget, which the caller updates. The learning rate and the entropy bonus decay linearly
            with `budget.fraction`.
        seed: The seed of the episodes and of action sampling.
        shared_state: The weights and Adam moments that A3C's workers share; see `FlatAdam`. With the default, None,
            the optimiser state is private.

    Yields:
        The number of environment steps in each rollout, after its gradient update.

    Raises:
        FloatingPointError: The gradient is not finite.
    """
    optimizer = FlatAdam(network, settings.learning_rate, shared_state)
    problem = problems(settings.episodes)
    for rollout in collect_rollouts(network, problem, settings, np.random.default_rng(seed)):
        loss_terms = evaluate_rollout(network, rollout)
        policy_objective = (loss_terms.log_probs * rollout.advantages).mean()
        entropy_bonus = settings.entropy * (1 - budget.fraction) * loss_terms.entropy
        loss = VALUE_LOSS_WEIGHT * loss_terms.value_loss - policy_objective - entropy_bonus
        optimizer.step(loss, budget.fraction)
        yield len(rollout.actions)
