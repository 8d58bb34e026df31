"""The algorithms' hyperparameters. They have their own module so that an agent can run without importing torch."""

from typing import Annotated

from msgspec import Meta

from hwctl.core.options import Fraction, Options

PositiveCount = Annotated[int, Meta(ge=1, le=100_000, description="an integer from 1 to 100,000")]
PositiveFraction = Annotated[float, Meta(gt=0, le=1, description="a number above 0, up to 1")]
LayerWidth = Annotated[int, Meta(ge=1, le=4096, description="an integer from 1 to 4,096")]
BufferSize = Annotated[int, Meta(ge=1, le=10**7, description="an integer from 1 to 10 million")]
SquashScale = Annotated[float, Meta(ge=0, le=1e6, description="a reward, zero or more")]


class AlgorithmSettings(Options, frozen=True):
    """The hyperparameters that PPO, DQN, A2C and A3C have in common."""

    width: LayerWidth = 48
    """The number of units in each hidden layer of the default scoring network."""
    episodes: PositiveCount = 256
    """The number of episodes that are stepped in parallel."""
    learning_rate: PositiveFraction = 5e-3
    """Adam's initial learning rate, which decays linearly to zero over the budget."""
    discount: PositiveFraction = 0.98
    """The discount factor for each unit of a transition's `elapsed`."""


class ActorCriticSettings(AlgorithmSettings, frozen=True):
    """The hyperparameters that A2C, A3C and PPO have in common."""

    rollout: PositiveCount = 16
    """The number of steps of each episode between updates."""
    trace: Fraction = 0.9
    """The lambda of generalised advantage estimation. At 1, the advantages are n-step estimates."""
    entropy: Fraction = 0.03
    """The initial weight of the entropy bonus, which decays linearly to zero over the budget."""


class A2c(ActorCriticSettings, frozen=True):
    """The hyperparameters of advantage actor-critic."""

    episodes: PositiveCount = 128
    """The number of episodes that are stepped in parallel; in A3C, by each worker."""


class A3c(A2c, frozen=True):
    """The hyperparameters of asynchronous advantage actor-critic."""

    workers: Annotated[int, Meta(ge=1, le=256, description="an integer from 1 to 256")] = 2
    """The number of worker processes."""


class Ppo(ActorCriticSettings, frozen=True):
    """The hyperparameters of proximal policy optimisation."""

    rollout: PositiveCount = 64
    """The number of steps of each episode between updates."""
    epochs: PositiveCount = 2
    """The number of passes over each rollout."""
    batch: PositiveCount = 2048
    """The minibatch size, in steps. A rollout is split evenly, so a minibatch can be larger."""
    clip: PositiveFraction = 0.2
    """The clip range: the surrogate objective limits the probability ratio to `1 ± clip`."""


class Dqn(AlgorithmSettings, frozen=True):
    """The hyperparameters of deep Q-learning."""

    learning_rate: PositiveFraction = 3e-3
    """Adam's initial learning rate, which decays linearly to zero over the budget."""
    batch: PositiveCount = 512
    """The number of transitions that each update samples from the replay buffer."""
    memory: BufferSize = 250_000
    """The capacity of the replay buffer, in transitions."""
    lookahead: Annotated[int, Meta(ge=1, le=100, description="an integer from 1 to 100")] = 1
    """The n of n-step returns: the number of observed rewards in each TD target."""
    target_every: PositiveCount = 10
    """The number of updates between copies of the weights to the target network."""
    exploration: Fraction = 0.03
    """The final epsilon, the probability of a random action. Epsilon decays linearly from 1 to this value."""
    exploring: PositiveFraction = 0.1
    """The fraction of the budget over which epsilon would decay from 1 to zero."""
    double: bool = True
    """Whether the online network selects the next action in a TD target (double Q-learning)."""
    dueling: bool = True
    """Whether a Q-value is the state value plus the candidate's mean-centred advantage."""
    squash: SquashScale = 0
    """If above zero, the network predicts `asinh(Q / squash)`, which resolves small values (Pohlen et al., 2018)."""
