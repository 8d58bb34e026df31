"""Comparison of a run's recorded actions with the actions that another agent proposes for the same observations."""

from typing import Any, NamedTuple

from msgspec import Struct

from hwctl.core.support import codec
from hwctl.core.support.formatting import format_metric

NEGLIGIBLE_DIFFERENCE = 1e-6
"""The largest difference between actions that is treated as rounding error."""
_MAX_DESCRIPTION_LENGTH = 80


class ActionDifference(NamedTuple):
    """The distance between a recorded action and a proposed one, with a short description of each."""

    size: float
    """The distance, from 0 for identical actions to 1 for actions with nothing in common."""
    recorded: str = ""
    proposed: str = ""


class ActionComparator[Observation, Action]:
    """The base class for measuring how much two actions differ, in replays and shadow runs.

    This class reports a distance of 0 for equal actions and 1 for different ones. A proposed action of None counts as
    equal. A domain's subclass can report distances between 0 and 1.

    Args:
        system: The rig's parsed `[system]` table.
    """

    def __init__(self, system: Any) -> None:
        self.system = system

    def compare(self, observation: Observation, recorded: Action, proposed: Action | None) -> ActionDifference:
        """Measure the distance between a recorded action and a proposed one.

        The default returns the distance 0 if `proposed` is None or has the same JSON encoding as `recorded`, and 1
        otherwise. An override must return a distance from 0 (identical) to 1 (nothing in common).

        Args:
            observation: The observation that both actions respond to.
            recorded: The action that the backend applied.
            proposed: The result of the replayed or shadow agent's `act` method, which may be None.

        Returns:
            The distance, with a description of each action.

        Raises:
            ActionError: An override raises this if the backend would have rejected `proposed`.
        """
        recorded_json = codec.encode(recorded).decode()
        proposed_json = codec.encode(proposed).decode()
        actions_differ = proposed is not None and recorded_json != proposed_json
        return ActionDifference(
            float(actions_differ), recorded_json[:_MAX_DESCRIPTION_LENGTH], proposed_json[:_MAX_DESCRIPTION_LENGTH]
        )


class Disagreement(Struct, frozen=True):
    """A step at which a replayed or shadow agent proposed an action other than the recorded one."""

    step: int
    """The step number, counted from 1."""
    time_s: float
    """The time of the step in seconds, on the backend's clock."""
    size: float
    """The distance between the actions, from 0 to 1."""
    done: str
    """A description of the recorded action."""
    proposed: str
    """A description of the proposed action, or of the reason that it is invalid."""


class ReplayResult(Struct, frozen=True):
    """The differences between a run's recorded actions and those of a replayed or shadow agent."""

    agent: str
    """The name of the replayed or shadow agent."""
    steps: int = 0
    """The number of recorded observations that the agent processed."""
    disagreements: int = 0
    """The number of steps at which the agent's action differed from the recorded one."""
    refused: int = 0
    """The number of those disagreements in which the backend would have rejected the agent's action."""
    mean_difference: float = 0.0
    """The mean distance between the actions over all `steps`, from 0 to 1."""
    decision_s: float = 0.0
    """The agent's mean time per decision, in seconds."""
    largest: list[Disagreement] = []
    """The disagreements with the largest distances."""
    error: str | None = None
    """The reason that a shadow stopped before the end of the run, if it did."""

    @property
    def summary_text(self) -> str:
        """A one-line summary to print after the agent's name, such as "disagreed at 3 of 100 steps..."."""
        summary = f"disagreed at {self.disagreements:,} of {self.steps:,} steps"
        if self.disagreements:
            summary += f", by {self.mean_difference:.1%} of an action on average"
        if self.refused:
            summary += f"; {self.refused:,} of its actions would have been refused"
        summary += "."
        if self.steps:
            summary += f" It took {format_metric('decision_s', self.decision_s)} per decision."
        if self.error:
            summary += f" Then it stopped: {self.error}"
        return summary
