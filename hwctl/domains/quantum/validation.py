"""Validation of an agent's decision against the actions that an observation allows."""

from hwctl.core.errors import ActionError
from hwctl.domains.quantum.types import Assign, Observation, Offer, Reject, Wait


def validate_decision(observation: Observation, action: object) -> Offer | None:
    """Check that `action` is legal. If it is an `Assign`, return the matching element of `observation.offers`.

    Args:
        observation: The observation on which the agent decided.
        action: The value that the agent returned.

    Returns:
        The accepted offer for an `Assign`, or None for a `Reject` or a `Wait`.

    Raises:
        ActionError: `action` is not a decision, or is not legal in `observation`.
    """
    if isinstance(action, Wait):
        if observation.offers and not observation.can_wait:
            raise ActionError("no task is running and no event is due, so a wait would never end")
        return None
    if not isinstance(action, Assign | Reject):
        raise ActionError(f"the action is a {type(action).__name__}; expected an Assign, a Reject or a Wait")
    if isinstance(action, Assign):
        for offer in observation.offers:
            if Assign(offer.task, offer.node) == action:
                return offer
    task = next((task for task in observation.tasks if task.id == action.task), None)
    if task is None:
        raise ActionError(f"task {action.task!r} is not among the observation's tasks")
    if isinstance(action, Reject):
        if task.deadline_s is None:
            raise ActionError(f"task {task.id} has no deadline, so it cannot be rejected")
        return None
    offered_nodes_text = ", ".join(offer.node for offer in observation.offers if offer.task == task.id) or "no node"
    raise ActionError(
        f"task {task.id} cannot be assigned to {action.node!r} now; it has offers from {offered_nodes_text}"
    )
