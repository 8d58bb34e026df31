"""Comparison of a recorded decision with another agent's, for replays and shadow agents."""

from typing import override

from hwctl.core.results.action_diff import ActionComparator, ActionDifference
from hwctl.domains.quantum.types import Assign, Decision, Observation, Reject, Wait
from hwctl.domains.quantum.validation import validate_decision


class QuantumActionComparator(ActionComparator[Observation, Decision]):
    """A comparator of two scheduling decisions. Their difference is 0 if they are equal, and 1 otherwise."""

    @override
    def compare(self, observation: Observation, recorded: Decision, proposed: Decision | None) -> ActionDifference:
        if proposed is None:
            proposed = Wait()
        validate_decision(observation, proposed)
        if proposed == recorded:
            return ActionDifference(0.0)
        return ActionDifference(1.0, _format_decision(recorded), _format_decision(proposed))


def _format_decision(decision: Decision) -> str:
    if isinstance(decision, Assign):
        return f"task {decision.task} to {decision.node}"
    if isinstance(decision, Reject):
        return f"reject task {decision.task}"
    return "wait"
