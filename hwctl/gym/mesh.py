"""The PettingZoo environment `hwctl/Mesh-v0`, in which a device acts whenever it creates a task."""

from typing import Any, override

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv

from hwctl.api.rigs import RigLike
from hwctl.core.config.rig import RigOverrides
from hwctl.core.errors import ActionError
from hwctl.core.training.problem import Choices
from hwctl.domains.mesh.policy.features import SCALED_FEATURE_COUNT
from hwctl.domains.mesh.policy.gossip import VIEW_SIZE
from hwctl.domains.mesh.problem import OffloadingProblem
from hwctl.gym.masked_env import Observation, load_domain_rig

_FEATURE_BOUND = 4
_LOCAL_EXECUTION = 0
"""The action that runs a task on the device that created it."""


class MeshEnv(AECEnv):  # type: ignore[misc]
    """A PettingZoo environment in which each device of a mesh is an agent that decides where its tasks run.

    An observation has one row for each candidate device, starting with the acting device itself. An action is a row
    index. When a task ends, the device that created it receives the reward `-latency_s`.

    Args:
        rig: A mesh rig, in any form that `hwctl.load_rig` accepts. The default is the built-in rig `mesh`.
        set: Overrides of the rig's values, by dotted key.
        render_mode: Ignored, since the environment does not render.

    Raises:
        InputError: The rig is invalid, of another domain, or generates no tasks.
    """

    metadata = {"name": "hwctl/Mesh-v0", "render_modes": [], "is_parallelizable": False}

    def __init__(self, rig: RigLike = "mesh", set: RigOverrides | None = None, render_mode: None = None) -> None:
        super().__init__()
        rig = load_domain_rig("mesh", rig, set)
        self.problem = OffloadingProblem(rig, 1, randomise_scenarios=False)
        self.possible_agents = rig.system.ids
        self._action_count = min(len(self.possible_agents), VIEW_SIZE)
        self._rng = np.random.default_rng()
        self.action_spaces = {agent_id: Discrete(self._action_count) for agent_id in self.possible_agents}
        self.observation_spaces = {
            agent_id: Dict(
                observation=Box(-_FEATURE_BOUND, _FEATURE_BOUND, (self._action_count, SCALED_FEATURE_COUNT)),
                action_mask=Box(0, 1, (self._action_count,), np.int8),
            )
            for agent_id in self.possible_agents
        }

    @override
    def observation_space(self, agent: str) -> Dict:
        return self.observation_spaces[agent]

    @override
    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    @override
    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Start a new episode, and set `agent_selection` to the device that creates the first task.

        Args:
            seed: The seed of the random number generator from which this episode and later episodes draw their seeds.
                With the default, None, that generator is not reseeded.
            options: Ignored.
        """
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[str, dict[str, float]] = {agent_id: {} for agent_id in self.agents}
        self._select_agent(self.problem.reset(int(self._rng.integers(2**63))))

    @override
    def observe(self, agent: str) -> Observation:
        """Return the features of the candidate devices to which `agent` can send its pending task.

        Args:
            agent: The device's id.

        Returns:
            The candidates' features under `observation`, and the `action_mask`. Both are all zeros unless the device
            has a task to assign.
        """
        features = np.zeros((self._action_count, SCALED_FEATURE_COUNT), np.float32)
        action_mask = np.zeros(self._action_count, np.int8)
        if agent == self.agent_selection and not self.truncations[agent]:
            choices = self._choices
            [candidate_count] = choices.counts
            features[:candidate_count] = np.hstack([choices.states[choices.owners], choices.candidates])
            action_mask[:candidate_count] = 1
        return {"observation": features, "action_mask": action_mask}

    @override
    def step(self, action: int | None) -> None:
        """Send the pending task of `agent_selection` to the device that `action` selects.

        The simulation then advances until another task needs a device. At the end of the episode, every agent is
        truncated.

        Args:
            action: The row index of the candidate that runs the task. A masked action runs it locally. After the
                episode is truncated, the action must be None.

        Raises:
            ActionError: `action` is outside the action space.
        """
        if self.truncations[self.agent_selection]:
            self._was_dead_step(action)
            return
        if action is None or not 0 <= action < self._action_count:
            raise ActionError(f"the action is {action}; expected 0 to {self._action_count - 1}")
        if action >= self._choices.counts[0]:
            action = _LOCAL_EXECUTION
        [episode] = self.problem.episodes  # read before the step, which replaces an episode that ends
        self._cumulative_rewards[self.agent_selection] = 0.0
        transition = self.problem.step(np.array([action], np.int64))
        self._clear_rewards()
        for _, device_index, _, latency_s in episode.take_new_outcomes().tolist():
            self.rewards[self.possible_agents[device_index]] -= latency_s
        self._accumulate_rewards()
        if transition.ended[0]:
            self.truncations = dict.fromkeys(self.agents, True)
            self.infos = {agent_id: {self.problem.objective: float(transition.scores[0])} for agent_id in self.agents}
        else:
            self._select_agent(transition.choices)

    @override
    def render(self) -> None:
        """Do nothing, since the environment has no render mode."""

    @override
    def close(self) -> None:
        """Do nothing, since the environment holds no resources."""

    def _select_agent(self, choices: Choices) -> None:
        """Store `choices`, and set `agent_selection` to the device that decides next."""
        self._choices = choices
        self.agent_selection = self.possible_agents[self.problem.decisions["device"][0]]
