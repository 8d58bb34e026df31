"""The DQN baseline of Liu et al., which is trained centrally to imitate the `expert` agent."""

from typing import override

from hwctl.agents.learn import settings
from hwctl.agents.learn.scoring_agent import ScoringAgent
from hwctl.agents.learn.settings import PositiveCount, PositiveFraction
from hwctl.agents.mesh.trained_policy import CHECKPOINT_DIRECTORY, TrainedPolicyAgent, export_perceptron
from hwctl.core.options import Fraction
from hwctl.domains.mesh.types import Network, Observation, PerceptronWidth, Policy


class Dqn(TrainedPolicyAgent, ScoringAgent[Network, Observation, Policy]):
    """An offloading agent that trains one deep Q-network to imitate the `expert` agent.

    Each device runs its own copy of the network, using only the information that is available to that device.
    """

    class Options(settings.Dqn, frozen=True):
        """The DQN settings, with defaults for the mesh."""

        width: PerceptronWidth = 32
        episodes: PositiveCount = 64
        discount: PositiveFraction = 0.5
        batch: PositiveCount = 256
        exploration: Fraction = 0.1

    algorithm = "dqn"
    default_checkpoint = CHECKPOINT_DIRECTORY / "dqn.safetensors"

    @override
    def build_policy(self) -> Policy:
        return Policy("dqn", perceptron=export_perceptron(self.weights))
