"""The imitation stages of GAN-RAO: behavioural cloning, then multi-agent GAIL (Song et al., 2018) with PPO.

GAIL is generative adversarial imitation learning. All devices share one policy, which sees only what the deciding
device knows from gossip. The critic also sees the true state.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, from_numpy, nn
from torch.nn.functional import softplus

from hwctl.agents.learn.advantages import compute_advantages
from hwctl.agents.learn.networks import Scorer, compute_log_probs
from hwctl.agents.learn.optimizer import FlatAdam
from hwctl.agents.learn.ppo import train_on_rollouts
from hwctl.agents.learn.rollouts import Rollout, build_rollout
from hwctl.agents.mesh.heuristics import Expert
from hwctl.agents.mesh.trained_policy import export_perceptron
from hwctl.core.budget import Budget
from hwctl.core.jit.arrays import FeatureArray, FloatArray, IntArray
from hwctl.core.training.problem import Choices
from hwctl.domains.mesh.problem import EpisodeTrace, OffloadingProblem
from hwctl.domains.mesh.types import Policy

if TYPE_CHECKING:
    from hwctl.agents.mesh.gan_rao import GanRao

_LATENCY_SOFT_LIMIT = 8.0
"""The latency, in mean service times, above which the cost grows logarithmically.

Otherwise one isolated, overloaded device would dominate the gradient.
"""
_CLONING_BATCH_SIZE = 512
_CLONING_LEARNING_RATE = 3e-3
_DISCRIMINATOR_WIDTH = 64
_DISCRIMINATOR_LEARNING_RATE = 1e-3
_DISCRIMINATOR_UPDATE_COUNT = 20
_DISCRIMINATOR_BATCH_SIZE = 512
_DEMONSTRATION_ROUNDS = 5
"""The number of rounds of expert episodes from which the discriminator samples."""


def clone_expert(
    network: nn.Module, problem: OffloadingProblem, options: GanRao.Options, budget: Budget, rng: np.random.Generator
) -> Generator[int]:
    """Train `network` in place by behavioural cloning: minimise the cross-entropy of the `expert` agent's choices.

    Args:
        network: The scoring network to train.
        problem: The mesh problem whose episodes are simulated to record the expert's decisions.
        options: The agent's options, which set the number and length of the episodes in a round.
        budget: The budget for cloning. Training stops when it is spent.
        rng: The random number generator that seeds the episodes and samples the minibatches.

    Yields:
        The number of decisions in each round.
    """
    optimizer = FlatAdam(network, _CLONING_LEARNING_RATE)
    while budget.fraction < 1:
        demonstrations = _collect_episodes(problem, Expert.policy, options, rng)
        decision_count = len(demonstrations.actions)
        batch_count = max(decision_count // _CLONING_BATCH_SIZE, 1)
        for decision_indices in np.array_split(rng.permutation(decision_count), batch_count):
            candidate_batch = demonstrations.choices.take(decision_indices)
            log_probs = compute_log_probs(network(candidate_batch).scores, candidate_batch)
            expert_row_indices = from_numpy(candidate_batch.row_offsets + demonstrations.actions[decision_indices])
            optimizer.step(-log_probs[expert_row_indices].mean(), budget.fraction)
        yield decision_count


def train_gail(
    network: nn.Module, problem: OffloadingProblem, options: GanRao.Options, budget: Budget, rng: np.random.Generator
) -> Generator[int]:
    """Train `network` in place by generative adversarial imitation learning (GAIL) with PPO.

    A decision's reward has two terms. The first is a `Discriminator`'s score of how much the decision resembles those
    of the `expert` agent. The second is a penalty for the task's latency.

    Args:
        network: The scoring network to train.
        problem: The mesh problem whose episodes are simulated to record the expert's and the network's decisions.
        options: The agent's options, which set the reward's weights and the PPO settings.
        budget: The budget for GAIL. Training stops when it is spent.
        rng: The random number generator that seeds the episodes and samples the minibatches.

    Yields:
        The number of decisions in each round.
    """
    rollouts = _generate_rollouts(network, problem, options, budget, rng)
    yield from train_on_rollouts(network, rollouts, options, budget, rng)


class Discriminator:
    """A classifier that distinguishes the expert's state-action pairs from the learner's (Ho and Ermon, 2016).

    Args:
        expert_pairs: The expert's pairs, from `extract_state_action_pairs`.
        seed: The seed for the classifier's initial weights.
    """

    def __init__(self, expert_pairs: Choices, seed: int) -> None:
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self._network = Scorer(expert_pairs, _DISCRIMINATOR_WIDTH)
        self._expert_pairs = expert_pairs
        self._optimizer = FlatAdam(self._network, _DISCRIMINATOR_LEARNING_RATE)

    def train_and_compute_rewards(self, learner_pairs: Choices, rng: np.random.Generator) -> FeatureArray:
        """Train the classifier on the expert's pairs and `learner_pairs`, then score `learner_pairs`.

        Returns:
            The reward of each state-action pair: the classifier's log-odds that the pair came from the expert.
        """
        for _ in range(_DISCRIMINATOR_UPDATE_COUNT):
            expert_logits = self._compute_logits(_sample_batch(self._expert_pairs, rng))
            learner_logits = self._compute_logits(_sample_batch(learner_pairs, rng))
            loss = softplus(-expert_logits).mean() + softplus(learner_logits).mean()
            self._optimizer.step(loss, budget_fraction=0)  # The learning rate does not decay.
        with torch.no_grad():
            return self._compute_logits(learner_pairs).numpy()

    def _compute_logits(self, pairs: Choices) -> Tensor:
        logits: Tensor = self._network(pairs).scores
        return logits


def _sample_batch(pairs: Choices, rng: np.random.Generator) -> Choices:
    return pairs.take(rng.integers(len(pairs), size=_DISCRIMINATOR_BATCH_SIZE))


def extract_state_action_pairs(trace: EpisodeTrace) -> Choices:
    """Return the discriminator's inputs: the state and the chosen candidate of each decision in `trace`."""
    candidate_batch = trace.choices
    chosen_candidates = candidate_batch.candidates[candidate_batch.row_offsets + trace.actions]
    no_critic_features = candidate_batch.states[:, :0]
    return Choices(
        candidate_batch.states, chosen_candidates, np.ones(len(candidate_batch), np.int64), no_critic_features
    )


def _generate_rollouts(
    network: nn.Module, problem: OffloadingProblem, options: GanRao.Options, budget: Budget, rng: np.random.Generator
) -> Iterator[Rollout]:
    """Generate PPO rollouts by simulating episodes with the latest weights of `network`, until `budget` is spent.

    Each decision's reward includes a latency penalty, which `options.latency` scales. If `options.imitation` is
    nonzero, the reward also includes an imitation term. That term is proportional to a `Discriminator`'s log-odds that
    the expert made the decision. The discriminator is trained further on each rollout.

    Yields:
        A PPO rollout of `options.episodes` episodes.
    """
    expert_pairs = [
        extract_state_action_pairs(_collect_episodes(problem, Expert.policy, options, rng))
        for _ in range(_DEMONSTRATION_ROUNDS)
    ]
    discriminator = Discriminator(Choices.concatenate(expert_pairs), int(rng.integers(2**63)))
    while budget.fraction < 1:
        weights = {parameter_name: tensor.numpy() for parameter_name, tensor in network.state_dict().items()}
        stochastic_policy = Policy("learner", perceptron=export_perceptron(weights), noise=1.0)
        trace = _collect_episodes(problem, stochastic_policy, options, rng)
        rewards = -options.latency * _LATENCY_SOFT_LIMIT * np.log1p(trace.latencies / _LATENCY_SOFT_LIMIT)
        if options.imitation:
            # The discriminator's weight decays linearly to zero, unless its reward is the only one.
            decay_factor = 1 - budget.fraction if options.latency else 1
            imitation_rewards = discriminator.train_and_compute_rewards(extract_state_action_pairs(trace), rng)
            rewards += options.imitation * decay_factor * imitation_rewards
        with torch.no_grad():
            network_output = network(trace.choices)
        advantages = compute_device_advantages(
            rewards, network_output.values.numpy(), trace.devices, float(options.discount), float(options.trace)
        )
        yield build_rollout(trace.choices, trace.actions, network_output, advantages)


def _collect_episodes(
    problem: OffloadingProblem, policy: Policy, options: GanRao.Options, rng: np.random.Generator
) -> EpisodeTrace:
    """Simulate `options.episodes` episodes of `policy`.

    Returns:
        Their concatenated trace, with the devices renumbered so that no two episodes share a device index.
    """
    traces = [problem.trace_episode(policy, rng, options.rollout) for _ in range(options.episodes)]
    return EpisodeTrace(
        choices=Choices.concatenate([trace.choices for trace in traces]),
        actions=np.concatenate([trace.actions for trace in traces]),
        devices=np.concatenate(
            [trace.devices * len(traces) + episode_index for episode_index, trace in enumerate(traces)]
        ),
        latencies=np.concatenate([trace.latencies for trace in traces]),
    )


def compute_device_advantages(
    rewards: FloatArray, values: FeatureArray, devices: IntArray, discount: float, gae_lambda: float
) -> FeatureArray:
    """Apply generalised advantage estimation separately to each device's sequence of decisions.

    Args:
        rewards: The reward of each decision, in order of time.
        values: The critic's value of each decision: the discounted mean of the future rewards, not their sum.
        devices: The index of the device that made each decision.
        discount: The discount factor between a device's consecutive decisions.
        gae_lambda: The weight decay of later temporal-difference errors, from 0 to 1. With 0, an advantage is the
            one-step error. Higher values reduce bias and increase variance.

    Returns:
        The advantage of each decision. A device's last decision bootstraps from its own value.
    """
    device_sort_order = devices.argsort(kind="stable")
    has_successor = devices[device_sort_order[:-1]] == devices[device_sort_order[1:]]
    next_indices = np.arange(len(devices))
    next_indices[device_sort_order[:-1][has_successor]] = device_sort_order[1:][has_successor]
    discounts = np.full(len(rewards), discount)
    return compute_advantages((1 - discount) * rewards, discounts, values, next_indices, gae_lambda)
