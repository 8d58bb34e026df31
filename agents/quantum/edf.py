"""The earliest-deadline-first scheduler."""

import math
from typing import override

from hwctl.agents.quantum.ranking import RankingScheduler
from hwctl.domains.quantum.types import NodeView, Offer, TaskView


class Edf(RankingScheduler):
    """A scheduler that selects the earliest-deadline task among those that fit on a node.

    The task goes to the node that would have the fewest free qubits left.
    """

    @override
    def rank_offer(self, offer: Offer, task: TaskView, node: NodeView) -> tuple[float, ...]:
        return task.deadline_s or math.inf, task.id, node.free - offer.held
