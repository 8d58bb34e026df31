"""The first-in, first-out scheduler."""

from typing import override

from hwctl.agents.quantum.ranking import RankingScheduler
from hwctl.domains.quantum.types import NodeView, Offer, TaskView


class Fifo(RankingScheduler):
    """A scheduler that assigns the oldest task that can start now to the first node that can run it."""

    @override
    def rank_offer(self, offer: Offer, task: TaskView, node: NodeView) -> tuple[float, ...]:
        return (task.id,)
