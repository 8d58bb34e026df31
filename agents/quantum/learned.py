"""The schedulers that are trained by reinforcement learning on the `Scheduling` problem."""

from pathlib import Path
from typing import ClassVar, override

from hwctl.agents.learn import settings
from hwctl.agents.learn.scorer_specs import FeatureCounts
from hwctl.agents.learn.scoring_agent import ScoringAgent
from hwctl.core.training.trained_agent import Trained
from hwctl.domains.quantum.training import critic_features, feature_columns
from hwctl.domains.quantum.training.features import build_choices
from hwctl.domains.quantum.types import Assign, Decision, Fleet, Observation, Wait

CHECKPOINT_DIRECTORY = Path(__file__).with_name("checkpoints")


class TrainedScheduler(Trained[Fleet, Observation, Decision]):
    """The base class of trained quantum schedulers. A subclass implements `train` and `choose`.

    Args:
        options: An instance of the subclass's `Options`.
        system: The fleet to schedule.
        seed: The seed of the agent's own random draws.
    """

    feature_counts: ClassVar[FeatureCounts | None] = FeatureCounts(
        state=feature_columns.STATE_FEATURE_COUNT,
        candidate=feature_columns.CANDIDATE_FEATURE_COUNT,
        critic=critic_features.CRITIC_FEATURE_COUNT,
    )
    """The numbers of feature columns in the `Scheduling` problem."""

    @override
    def act(self, observation: Observation) -> Decision:
        """Assign a task to a node, or wait, as `choose` decides from the features of `observation`.

        Args:
            observation: The current state of the fleet. Its `offers` are the legal task-to-node assignments.

        Returns:
            An `Assign` for the selected offer, or `Wait` if `choose` selects the wait candidate or there is no offer.
        """
        offers = observation.offers
        if not offers:
            return Wait()
        candidate_index = self.choose(build_choices(observation))[0]
        if candidate_index >= len(offers):
            return Wait()
        offer = offers[candidate_index]
        return Assign(offer.task, offer.node)


class Ppo(TrainedScheduler, ScoringAgent[Fleet, Observation, Decision]):
    """A scheduler that scores each legal assignment with a network trained by proximal policy optimisation."""

    algorithm = "ppo"
    Options = settings.Ppo
    default_checkpoint = CHECKPOINT_DIRECTORY / "ppo.safetensors"


class Dqn(TrainedScheduler, ScoringAgent[Fleet, Observation, Decision]):
    """A scheduler that scores each legal assignment with a network trained by dueling double Q-learning."""

    algorithm = "dqn"
    Options = settings.Dqn
    default_checkpoint = CHECKPOINT_DIRECTORY / "dqn.safetensors"


class A2c(TrainedScheduler, ScoringAgent[Fleet, Observation, Decision]):
    """A scheduler that scores each legal assignment with a network trained by advantage actor-critic."""

    algorithm = "a2c"
    Options = settings.A2c
    default_checkpoint = CHECKPOINT_DIRECTORY / "a2c.safetensors"


class A3c(TrainedScheduler, ScoringAgent[Fleet, Observation, Decision]):
    """A scheduler that scores each legal assignment with a network trained by asynchronous advantage actor-critic."""

    algorithm = "a3c"
    Options = settings.A3c
    default_checkpoint = CHECKPOINT_DIRECTORY / "a3c.safetensors"
