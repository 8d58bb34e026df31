"""The base class of the trained mesh agents, and the export of their networks to policies."""

from abc import abstractmethod
from pathlib import Path
from typing import ClassVar, override

import numpy as np

from hwctl.agents.learn.scorer_specs import FeatureCounts
from hwctl.core.errors import ActionError, InputError
from hwctl.core.training.trained_agent import Trained, Weights
from hwctl.domains.mesh.decision_log import CRITIC_FEATURE_COUNT
from hwctl.domains.mesh.policy.features import CANDIDATE_FEATURES, STATE_FEATURES
from hwctl.domains.mesh.policy.scoring import compile_policy
from hwctl.domains.mesh.types import Network, Observation, Perceptron, Policy

CHECKPOINT_DIRECTORY = Path(__file__).with_name("checkpoints")


class TrainedPolicyAgent(Trained[Network, Observation, Policy]):
    """The base class of the trained mesh agents. `act` ignores the observation, and returns `build_policy()`."""

    feature_counts: ClassVar[FeatureCounts | None] = FeatureCounts(
        state=len(STATE_FEATURES), candidate=len(CANDIDATE_FEATURES), critic=CRITIC_FEATURE_COUNT
    )
    """The numbers of feature columns in the `OffloadingProblem`."""

    @abstractmethod
    def build_policy(self) -> Policy:
        """Convert `self.weights` to the `Policy` with which devices decide where to run their tasks."""

    @override
    def load(self, path: Path) -> None:
        super().load(path)
        try:
            compile_policy(self.build_policy())
        except ActionError as error:
            raise InputError(f"{path} is damaged: {error}") from None

    @override
    def act(self, observation: Observation) -> Policy:
        return self.build_policy()


def export_perceptron(weights: Weights) -> Perceptron:
    """Convert the weights of a trained `Scorer` to the `Perceptron` that devices run. The value MLP is omitted."""
    weight_rows = np.vstack(
        [
            weights["state.weight"].T,
            weights["candidate.weight"].T,
            weights["state.bias"],
            weights["hidden.weight"].T,
            weights["hidden.bias"],
            weights["score.weight"],
        ]
    )
    return Perceptron(width=weight_rows.shape[1], weights=weight_rows.astype("<f4").tobytes())
