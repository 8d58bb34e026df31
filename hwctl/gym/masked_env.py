"""An adapter that presents a single-episode `Problem` as a Gymnasium environment with an action mask."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, override

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary, Space

from hwctl.api.rigs import RigLike, load_rig
from hwctl.core.config.rig import Rig, RigOverrides
from hwctl.core.errors import ActionError, InputError
from hwctl.core.jit.arrays import BoolArray
from hwctl.core.training.problem import Choices, Problem

Observation = dict[str, Any]
_MASKED_ACTION = np.iinfo(np.int64).min
_MAX_MASKED_ACTION_COUNT = 1000


def load_domain_rig(domain_name: str, rig: RigLike, overrides: RigOverrides | None) -> Rig:
    """Return `load_rig(rig, overrides)`. Raise `InputError` if the rig's domain is not `domain_name`."""
    rig = load_rig(rig, overrides)
    if rig.domain.name != domain_name:
        raise InputError(f"{rig.path} is a rig of the domain {rig.domain.name}; expected the domain {domain_name}")
    return rig


class MaskedEnv(gymnasium.Env[Observation, np.int64]):
    """The base class of the Gymnasium environments that wrap a training `Problem`.

    Actions are discrete, and each observation's `action_mask` says which are legal. A subclass implements
    `encode_choices`.

    Args:
        problem: The training problem to wrap. It must have been created with an episode count of 1.
        spaces: The Gymnasium space of each observation entry, by key. This class adds the entry `action_mask`.
        action_count: The number of discrete actions, which are numbered from 0.
        conflict_reward: The reward that `step` returns for an illegal action, one whose `action_mask` entry is 0.
    """

    def __init__(
        self, problem: Problem, spaces: Mapping[str, Space[Any]], action_count: int, conflict_reward: float
    ) -> None:
        self.problem = problem
        """The problem that the environment steps."""
        self.candidate_indices = np.empty(action_count, np.int64)
        """For each legal action, the value to pass to `problem.step`."""
        self._conflict_reward = conflict_reward
        self.action_space = Discrete(action_count)
        self.observation_space = Dict({**spaces, "action_mask": MultiBinary(action_count)})

    @abstractmethod
    def encode_choices(self, choices: Choices) -> Observation:
        """Convert `choices` to an observation, and record which actions are legal.

        An implementation marks an action as legal by setting `candidate_indices[action]`. When the agent takes that
        action, the stored value is passed to `problem.step`. All other actions stay masked.

        Args:
            choices: The episode's current state and the candidates that the agent can choose from, as `problem` returns
                them.

        Returns:
            The observation without its `action_mask`.
        """

    @override
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start a new episode.

        Args:
            seed: The seed of `np_random`, from which this episode and later episodes draw their seeds. With the
                default, None, `np_random` is not reseeded.
            options: Ignored.

        Returns:
            The first observation, and an empty info dictionary.
        """
        super().reset(seed=seed)
        self._masked_action_count = 0
        choices = self.problem.reset(int(self.np_random.integers(2**63)))
        return self._build_observation(choices), {}

    @override
    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Apply `action`, and advance the episode to its next decision.

        Args:
            action: An action index in `range(action_space.n)`. An action whose `action_mask` entry is 0 earns
                `conflict_reward`, and does not advance the episode.

        Returns:
            The observation, the reward, `terminated`, `truncated` and an info dictionary. The episode is truncated
            after 1,000 masked actions. On termination, `info[problem.objective]` is the episode's score, and the
            observation already belongs to the next episode.

        Raises:
            ActionError: `action` is outside the action space.
        """
        action_count = len(self.candidate_indices)
        if not 0 <= action < action_count:
            raise ActionError(f"the action is {action}; expected 0 to {action_count - 1}")
        if self.candidate_indices[action] == _MASKED_ACTION:
            self._masked_action_count += 1
            truncated = self._masked_action_count >= _MAX_MASKED_ACTION_COUNT
            return self._build_observation(self._choices), self._conflict_reward, False, truncated, {}
        transition = self.problem.step(np.array([self.candidate_indices[action]]))
        terminated = bool(transition.ended[0])
        info = {self.problem.objective: float(transition.scores[0])} if terminated else {}
        return self._build_observation(transition.choices), float(transition.rewards[0]), terminated, False, info

    def action_masks(self) -> BoolArray:
        """Return the current action mask, under the method name that sb3-contrib's `MaskablePPO` requires.

        Returns:
            For each action, whether it is legal.
        """
        return np.not_equal(self.candidate_indices, _MASKED_ACTION)

    def _build_observation(self, choices: Choices) -> Observation:
        self._choices = choices
        self.candidate_indices[:] = _MASKED_ACTION
        observation = self.encode_choices(choices)
        return observation | {"action_mask": self.action_masks().view(np.int8)}
