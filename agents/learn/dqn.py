"""Deep Q-learning (Mnih et al., 2015).

It supports double Q-learning (van Hasselt et al., 2016) and dueling networks (Wang et al., 2016).
"""

from collections.abc import Generator
from copy import deepcopy
from itertools import count

import numpy as np
import torch
from torch import Tensor, from_numpy, nn

from hwctl.agents.learn.networks import sum_by_episode
from hwctl.agents.learn.optimizer import FlatAdam
from hwctl.agents.learn.replay_buffer import ReplayBuffer, TransitionBatch
from hwctl.agents.learn.settings import Dqn
from hwctl.core.budget import Budget
from hwctl.core.jit.arrays import IntArray
from hwctl.core.training.problem import Choices, ProblemFactory

_MAX_SQUASHED_Q = 20
"""The bound on a squashed Q-value before `sinh` inverts the squashing, which prevents overflow."""


def dqn(network: nn.Module, problems: ProblemFactory, settings: Dqn, budget: Budget, seed: int) -> Generator[int]:
    """Train `network` in place with epsilon-greedy deep Q-learning, until the caller stops iterating.

    Args:
        network: A module that maps `Choices` to a `NetworkOutput`.
        problems: A function that creates a `Problem` with the given number of parallel episodes.
        settings: The hyperparameters.
        budget: The training budget, which the caller updates. The learning rate and epsilon decay linearly with
            `budget.fraction`.
        seed: The seed of the episodes, of exploration and of sampling from the replay buffer.

    Yields:
        The number of environment steps in each iteration, which is `settings.episodes`.

    Raises:
        FloatingPointError: The gradient is not finite.
    """
    rng = np.random.default_rng(seed)
    problem = problems(settings.episodes)
    target_network = deepcopy(network)
    optimizer = FlatAdam(network, settings.learning_rate)
    candidate_batch = problem.reset(int(rng.integers(2**63)))
    replay_buffer = ReplayBuffer(candidate_batch, settings.memory, settings.lookahead)
    for iteration_number in count(1):
        epsilon = max(1 - budget.fraction / settings.exploring, settings.exploration)
        is_exploring = rng.random(len(candidate_batch)) < epsilon
        random_actions = rng.integers(candidate_batch.counts)
        actions = np.where(is_exploring, random_actions, _select_greedy_actions(network, candidate_batch))
        transition = problem.step(actions)
        discounts = settings.discount**transition.elapsed * ~transition.ended
        replay_buffer.add(candidate_batch, actions, transition.rewards, discounts)
        candidate_batch = transition.choices
        if replay_buffer.can_sample:
            transition_batch = replay_buffer.sample(settings.batch, rng)
            td_targets = _compute_td_targets(network, target_network, transition_batch, settings)
            td_errors = (
                _compute_q_values(network, transition_batch.choices, transition_batch.actions, settings) - td_targets
            )
            optimizer.step(td_errors.square().mean(), budget.fraction)
        if iteration_number % settings.target_every == 0:
            target_network.load_state_dict(network.state_dict())
        yield len(actions)


def _select_greedy_actions(network: nn.Module, candidate_batch: Choices) -> IntArray:
    with torch.no_grad():
        return candidate_batch.best(network(candidate_batch).scores.numpy())


def _compute_td_targets(
    network: nn.Module, target_network: nn.Module, transition_batch: TransitionBatch, settings: Dqn
) -> Tensor:
    """Return the TD target of each transition in `transition_batch`: `reward + discount * Q(next state, next action)`.

    - `target_network` always computes the Q-value.
    - If `settings.double` is true, `network` selects the next action greedily. Otherwise, `target_network` selects it.
    - If `settings.squash` is nonzero, each target is returned as `asinh(target / settings.squash)`.
    """
    selecting_network = network if settings.double else target_network
    next_actions = _select_greedy_actions(selecting_network, transition_batch.next_choices)
    with torch.no_grad():
        next_q_values = _compute_q_values(target_network, transition_batch.next_choices, next_actions, settings).numpy()
    if settings.squash:
        next_q_values = np.sinh(next_q_values.clip(-_MAX_SQUASHED_Q, _MAX_SQUASHED_Q))
        return from_numpy(
            np.arcsinh(transition_batch.rewards / settings.squash + transition_batch.discounts * next_q_values)
        ).float()
    return from_numpy(transition_batch.rewards + transition_batch.discounts * next_q_values).float()


def _compute_q_values(network: nn.Module, candidate_batch: Choices, actions: IntArray, settings: Dqn) -> Tensor:
    """Return the Q-value that `network` predicts for each of `actions`.

    If `settings.dueling` is false, the Q-value is the action's score. If it is true, the Q-value is
    `state value + action's score - mean score of the state's candidates` (Wang et al., 2016, equation 9).
    """
    advantages, state_values = network(candidate_batch)
    baselines = (
        sum_by_episode(advantages, candidate_batch) / from_numpy(candidate_batch.counts)
        if settings.dueling
        else state_values
    )
    action_row_indices = from_numpy(candidate_batch.row_offsets + actions)
    q_values: Tensor = state_values + advantages.index_select(0, action_row_indices) - baselines
    return q_values
