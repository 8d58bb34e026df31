"""The weight of each term in the reward of a quantum run.

docs/scheduling.md defines the terms, and `scheduler.transitions` accumulates them.
"""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import asdict

from hwctl.core.options import Options

RewardWeight = Annotated[float, Meta(ge=-1e6, le=1e6, description="a weight, negative for a penalty")]
_THESIS_TERMS = ("completion", "efficiency", "fairness", "deadline", "utilisation", "priority", "failure", "rejection")
_PRESET_WEIGHTS = {  # Liu (2026), tables 5.1 to 5.3, in the order of _THESIS_TERMS
    "dqn": {
        "balanced": (2.0, 1.2, 0.6, -6.0, 1.0, 1.5, -1.5, -1.5),
        "strict": (3.0, 0.5, 0.2, -10.0, 0.5, 2.5, -4.0, -4.0),
        "throughput": (1.0, 2.5, 0.2, -3.0, 2.5, 1.0, -1.0, -1.0),
        "fairness": (1.5, 1.0, 2.5, -5.0, 1.0, 0.5, -2.0, -3.0),
    },
    "a2c": {
        "balanced": (1.5, 1.2, 0.6, -3.0, 1.0, 1.5, -1.5, -2.0),
        "strict": (3.0, 0.8, 0.2, -6.0, 0.5, 2.5, -3.5, -4.0),
        "throughput": (1.0, 2.0, 0.4, -1.5, 2.5, 1.0, -1.0, -1.0),
        "fairness": (1.2, 1.0, 1.8, -3.0, 1.0, 0.8, -2.0, -3.0),
    },
    "ppo": {
        "balanced": (1.5, 1.2, 0.6, -3.0, 1.0, 1.5, -1.5, -2.0),
        "strict": (2.5, 0.8, 0.2, -5.0, 0.5, 2.0, -3.0, -4.0),
        "throughput": (1.0, 1.8, 0.4, -2.0, 2.0, 1.0, -1.0, -1.0),
        "fairness": (1.2, 0.8, 1.8, -2.5, 1.0, 0.5, -1.5, -3.0),
    },
}
_PRESET_WEIGHTS["a3c"] = _PRESET_WEIGHTS["a2c"]
_EXTRA_TERM_WEIGHTS = {
    "fidelity": 1.0,
    "duration": -0.01,
    "lateness": -0.1,
    "conflict": -1.0,
    "swap": -0.01,
    "distance": -0.05,
}
"""The weights of the terms for which the thesis gives none. They are small, so that a preset's own terms dominate."""
REWARD_TERMS = (*_THESIS_TERMS, *_EXTRA_TERM_WEIGHTS, "loss")
"""The names of all reward terms, in the order in which the kernels accumulate them."""


class RewardOptions(Options, frozen=True):
    """A rig's `[system.reward]` table, which sets the weight of each term in the reward.

    `preset` selects the default weights. A field that is named after a term overrides that term's weight.
    """

    preset: Literal["priority", "balanced", "strict", "throughput", "fairness"] = "priority"
    """The default weights: `priority` penalises only `loss` and `conflict`, and the others are from the thesis."""
    table: Literal["dqn", "a2c", "a3c", "ppo"] = "ppo"
    """The algorithm whose version of `preset` is used, since the thesis has different weights for each."""
    completion: RewardWeight | None = None
    """The weight of the number of tasks that complete on time."""
    efficiency: RewardWeight | None = None
    """The weight of each on-time task's shortest possible duration divided by its time from arrival to end."""
    fairness: RewardWeight | None = None
    """The weight of Jain's index of the nodes' load, counted once for each on-time task."""
    deadline: RewardWeight | None = None
    """The weight of the number of tasks that expire or complete late."""
    utilisation: RewardWeight | None = None
    """The weight of the allocated fraction of the fleet's qubits, counted whenever a task starts."""
    priority: RewardWeight | None = None
    """The weight of the total priority of the on-time tasks."""
    failure: RewardWeight | None = None
    """The weight of the number of tasks that fit no node or end with an error."""
    rejection: RewardWeight | None = None
    """The weight of the number of rejected tasks."""
    fidelity: RewardWeight | None = None
    """The weight of the predicted fidelity of each completed task."""
    duration: RewardWeight | None = None
    """The weight of the predicted duration of each started task, in seconds."""
    lateness: RewardWeight | None = None
    """The weight of the seconds by which completed tasks exceed their deadlines."""
    conflict: RewardWeight | None = None
    """The weight of the number of illegal actions."""
    swap: RewardWeight | None = None
    """The weight of the predicted number of SWAP gates."""
    distance: RewardWeight | None = None
    """The weight of the number of links between each started task's origin and its node."""
    loss: RewardWeight | None = None
    """The weight of the total priority of the tasks that end neither on time nor cancelled."""

    def resolve_weights(self) -> dict[str, float]:
        """Return the weight of each reward term, by name.

        A term's own field takes precedence over the preset. A term that neither sets has a weight of zero.
        """
        if self.preset == "priority":
            preset_weights = {"loss": -1.0, "conflict": _EXTRA_TERM_WEIGHTS["conflict"]}
        else:
            thesis_weights = _PRESET_WEIGHTS[self.table][self.preset]
            preset_weights = dict(zip(_THESIS_TERMS, thesis_weights, strict=True)) | _EXTRA_TERM_WEIGHTS
        weight_overrides = asdict(self)
        return {
            term_name: preset_weights.get(term_name, 0.0)
            if weight_overrides[term_name] is None
            else weight_overrides[term_name]
            for term_name in REWARD_TERMS
        }
