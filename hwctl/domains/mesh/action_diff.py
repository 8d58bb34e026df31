"""Comparison of a recorded policy with a proposed one, for replays and shadow agents."""

from typing import override

from msgspec.structs import asdict, replace

from hwctl.core.results.action_diff import ActionComparator, ActionDifference
from hwctl.domains.mesh.policy.scoring import compile_policy, validate_policy
from hwctl.domains.mesh.types import EARLIEST_FINISH, Network, Observation, Policy


class MeshActionComparator(ActionComparator[Observation, Policy]):
    """A comparator that reports whether two policies differ in any field other than `name`.

    The policies' choices for individual tasks cannot be compared, because a run does not record their inputs.

    Args:
        system: The recorded run's network. The comparison does not depend on it.
    """

    def __init__(self, system: Network) -> None:
        self._active_policy = EARLIEST_FINISH

    @override
    def compare(self, observation: Observation, recorded: Policy, proposed: Policy | None) -> ActionDifference:
        previous_policy = self._active_policy
        self._active_policy = recorded
        proposed_policy = previous_policy if proposed is None else validate_policy(proposed)
        if replace(proposed_policy, name=recorded.name) == recorded:
            return ActionDifference(0.0)
        compile_policy(proposed_policy)  # Raises ActionError if the backend would reject the policy.
        changed_fields = [
            field_name
            for field_name, value in asdict(proposed_policy).items()
            if field_name != "name" and value != getattr(recorded, field_name)
        ]
        return ActionDifference(
            1.0, recorded.name, f"{proposed_policy.name}, with different {', '.join(changed_fields)}"
        )
