"""A tabular SARSA agent, which learns online."""

from pathlib import Path
from random import Random
from typing import Literal, NamedTuple, override

import numpy as np

from hwctl.agents.usb.mix_builder import FrameScheduler
from hwctl.agents.usb.sarsa_mdp import PaperMdp, RuleSelectionMdp, SarsaMdp, State
from hwctl.core import options
from hwctl.core.agent import Learner
from hwctl.core.backend import Step
from hwctl.core.errors import InputError
from hwctl.core.training.array_specs import ArraySpec, Dimension
from hwctl.core.training.checkpoints import read_checkpoint, write_checkpoint
from hwctl.domains.usb.types import Bus, Mix, Observation


class QTableRow(NamedTuple):
    """The Q-values and update counts of one state, indexed by action."""

    q_values: list[float]
    update_counts: list[int]


class Sarsa(FrameScheduler, Learner[Bus, Observation, Mix]):
    """A USB scheduler that learns by tabular SARSA, during the run, which of several scheduling rules to apply.

    With `moves = "paper"`, it instead learns each endpoint's transactions per frame, as in Zhang and Jiang (2014).
    """

    class Options(options.Options, frozen=True):
        """The options of `sarsa`, which select the action space."""

        moves: Literal["rules", "paper"] = "rules"
        """The action space: `rules` selects a scheduling rule, and `paper` edits the mix one transaction at a time."""

    options: Options

    def __init__(self, options: Options, system: Bus, seed: int) -> None:
        super().__init__(options, system, seed)
        mdp_class = PaperMdp if options.moves == "paper" else RuleSelectionMdp
        self.mdp: SarsaMdp = mdp_class(self.frame_budget)
        self.q_table: dict[State, QTableRow] = {}
        self._random = Random(seed)
        self._decision_count = 0
        self._windows_until_decision = 0
        self._state: State | None = None
        self._action = 0
        self._accumulated_reward = 0.0

    @override
    def act(self, observation: Observation) -> Mix:
        if self._state is None or not self._windows_until_decision:
            next_state = self.mdp.get_state(observation)
            next_action = self._select_action(next_state)
            if self._state is not None:
                next_q_value = self.q_table[next_state].q_values[next_action]
                self._update_q_value(self.q_table[self._state], self._action, next_q_value)
            self._state = next_state
            self._action = next_action
            self._accumulated_reward = 0.0
            self._windows_until_decision = self.mdp.windows_per_decision
        self._windows_until_decision -= 1
        return self.mdp.apply_action(self._state, self._action, observation)

    @override
    def observe(self, step: Step[Observation, Mix]) -> None:
        if self._state is not None:
            self._accumulated_reward += self.mdp.compute_reward(self._state, step)
        if step.done:
            self._state = None

    @override
    def save(self, path: Path) -> None:
        q_values, update_counts = zip(*self.q_table.values(), strict=True)
        arrays = {
            "states": np.array(list(self.q_table)),
            "values": np.array(q_values),
            "tries": np.array(update_counts),
        }
        write_checkpoint(path, arrays, self._checkpoint_identity)

    @override
    def load(self, path: Path) -> None:
        checkpoint = read_checkpoint(path, self._checkpoint_identity)
        state_count = Dimension("state count")
        checkpoint.check_arrays(
            {
                "states": ArraySpec((state_count, self.mdp.state_length), np.int64),
                "values": ArraySpec((state_count, self.mdp.action_count), np.float64),
                "tries": ArraySpec((state_count, self.mdp.action_count), np.int64),
            }
        )
        arrays = checkpoint.arrays
        if (arrays["tries"] < 0).any():
            raise InputError(f'{path} is damaged: array "tries" has negative update counts')
        stored_rows = zip(arrays["states"].tolist(), arrays["values"].tolist(), arrays["tries"].tolist(), strict=True)
        self.q_table = {
            tuple(state): QTableRow(q_values, update_counts) for state, q_values, update_counts in stored_rows
        }
        self._decision_count = int(arrays["tries"].sum())

    @property
    def _checkpoint_identity(self) -> str:
        """A description of this agent's action space. A checkpoint loads only if it stores the same description."""
        checkpoint_identity = f"sarsa with {self.options.moves} moves"
        if self.options.moves == "paper":
            packet_sizes_bytes = [endpoint.packet_bytes for endpoint in self.frame_budget.endpoints]
            checkpoint_identity += f" on packets of {packet_sizes_bytes}"
        return checkpoint_identity

    def _select_action(self, state: State) -> int:
        """Select an action for `state`, add `state` to `q_table` if it is new, and count the decision.

        Returns:
            An epsilon-greedy choice among the legal actions, with ties broken at random.
        """
        mdp = self.mdp
        if state not in self.q_table:
            self.q_table[state] = QTableRow([mdp.initial_q_value] * mdp.action_count, [0] * mdp.action_count)
        q_values = self.q_table[state].q_values
        candidate_actions = mdp.get_legal_actions(state)
        if self._random.random() >= mdp.get_epsilon(self._decision_count):
            max_q_value = max(q_values[action] for action in candidate_actions)
            candidate_actions = [action for action in candidate_actions if q_values[action] == max_q_value]
        self._decision_count += 1
        return self._random.choice(candidate_actions)

    def _update_q_value(self, q_table_row: QTableRow, action: int, next_q_value: float) -> None:
        q_table_row.update_counts[action] += 1
        td_error = self._accumulated_reward + self.mdp.discount * next_q_value - q_table_row.q_values[action]
        q_table_row.q_values[action] += self.mdp.get_learning_rate(q_table_row.update_counts[action]) * td_error
