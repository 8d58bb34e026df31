"""On-policy rollouts with generalised advantage estimation (GAE), on which A2C, A3C and PPO train."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, from_numpy, nn

from hwctl.agents.learn.advantages import compute_advantages
from hwctl.agents.learn.networks import NetworkOutput, compute_log_probs
from hwctl.agents.learn.settings import ActorCriticSettings
from hwctl.core.jit.arrays import FeatureArray, IntArray
from hwctl.core.training.problem import Choices, Problem, Transition

VALUE_LOSS_WEIGHT = 0.5


class Rollout(NamedTuple):
    """The training data that one policy collected, with one entry for each step of each parallel episode."""

    choices: Choices
    """The state and the candidates of each step."""
    actions: IntArray
    """The index of the selected candidate, within its step."""
    log_probs: Tensor
    """The log-probability of each action under the policy that selected it."""
    advantages: Tensor
    """The advantage estimates, standardised over the rollout."""
    returns: Tensor
    """The targets of the value network."""

    def select_steps(self, step_indices: IntArray) -> Rollout:
        """Return a rollout of only the steps at `step_indices`."""
        index_tensor = from_numpy(step_indices)
        return Rollout(
            choices=self.choices.take(step_indices),
            actions=self.actions[step_indices],
            log_probs=self.log_probs[index_tensor],
            advantages=self.advantages[index_tensor],
            returns=self.returns[index_tensor],
        )


class LossTerms(NamedTuple):
    """The differentiable terms of an actor-critic loss, under the network's current weights."""

    log_probs: Tensor
    """The log-probability of each action of the rollout."""
    entropy: Tensor
    """The mean entropy of the policy."""
    value_loss: Tensor
    """The mean squared error between the state values and the returns."""


def collect_rollouts(
    network: nn.Module, problem: Problem, settings: ActorCriticSettings, rng: np.random.Generator
) -> Iterator[Rollout]:
    """Step the episodes of `problem` indefinitely, sampling actions from `network` with its latest weights.

    Args:
        network: The module whose scores are the policy's logits.
        problem: The episodes to step. They are reset once, and continue from one rollout to the next.
        settings: The rollout length, the discount factor and GAE's lambda.
        rng: The random number generator that seeds the episodes and samples the actions.

    Yields:
        A rollout of `settings.rollout` steps of every episode.
    """
    candidate_batch = problem.reset(int(rng.integers(2**63)))
    while True:
        candidate_batches = []
        actions = []
        scores = []
        state_values = []
        transitions = []
        with torch.no_grad():
            for _ in range(settings.rollout):
                step_output = network(candidate_batch)
                step_actions = _sample_actions(step_output.scores, candidate_batch, rng)
                transition = problem.step(step_actions)
                candidate_batches.append(candidate_batch)
                actions.append(step_actions)
                scores.append(step_output.scores)
                state_values.append(step_output.values.numpy())
                transitions.append(transition)
                candidate_batch = transition.choices
            bootstrap_values = network(candidate_batch).values.numpy()
        advantages = _estimate_advantages(transitions, [*state_values, bootstrap_values], settings)
        network_output = NetworkOutput(torch.cat(scores), from_numpy(np.concatenate(state_values)))
        yield build_rollout(Choices.concatenate(candidate_batches), np.concatenate(actions), network_output, advantages)


def build_rollout(
    choices: Choices, actions: IntArray, network_output: NetworkOutput, advantages: FeatureArray
) -> Rollout:
    """Return a `Rollout` of the given steps, with `advantages` standardised to zero mean and unit variance.

    The actions' log-probabilities come from `network_output.scores`. The value targets are
    `advantages + network_output.values`, before standardisation.
    """
    action_row_indices = from_numpy(choices.row_offsets + actions)
    raw_advantages = from_numpy(advantages)
    return Rollout(
        choices=choices,
        actions=actions,
        log_probs=compute_log_probs(network_output.scores, choices)[action_row_indices],
        advantages=(raw_advantages - raw_advantages.mean()) / (raw_advantages.std(correction=0) + 1e-8),
        returns=raw_advantages + network_output.values,
    )


def evaluate_rollout(network: nn.Module, rollout: Rollout) -> LossTerms:
    """Run `network` on `rollout`, and return the actions' log-probabilities, the policy entropy and the value loss."""
    scores, state_values = network(rollout.choices)
    log_probs = compute_log_probs(scores, rollout.choices)
    action_row_indices = from_numpy(rollout.choices.row_offsets + rollout.actions)
    return LossTerms(
        log_probs=log_probs.index_select(0, action_row_indices),
        entropy=-(log_probs.exp() @ log_probs) / len(state_values),
        value_loss=(state_values - rollout.returns).square().mean(),
    )


def _sample_actions(scores: Tensor, candidate_batch: Choices, rng: np.random.Generator) -> IntArray:
    # The argmax of the scores plus Gumbel noise is a sample from their softmax.
    gumbel_noise = -np.log(rng.standard_exponential(len(scores), np.float32) + 1e-30)
    return candidate_batch.best(scores.numpy() + gumbel_noise)


def _estimate_advantages(
    transitions: list[Transition], state_values: list[FeatureArray], settings: ActorCriticSettings
) -> FeatureArray:
    """Return the generalised advantage estimates of `transitions` as one flat array, ordered by step, then by episode.

    `state_values[i]` holds each episode's state value before `transitions[i]`. One extra element at the end holds the
    state values after the last transition.
    """
    rewards = np.concatenate([transition.rewards for transition in transitions], dtype=float)
    discounts = np.concatenate(
        [settings.discount**transition.elapsed * ~transition.ended for transition in transitions], dtype=float
    )
    episode_count = len(state_values[0])
    next_indices = np.arange(len(rewards)) + episode_count
    flat_values = np.concatenate(state_values, dtype=np.float32)
    return compute_advantages(rewards, discounts, flat_values, next_indices, float(settings.trace))
