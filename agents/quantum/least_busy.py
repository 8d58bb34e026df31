"""The least-busy scheduler, which selects a device as users of a quantum cloud service usually do."""

from typing import override

from hwctl.agents.quantum.ranking import RankingScheduler
from hwctl.domains.quantum.types import NodeView, Offer, TaskView


class LeastBusy(RankingScheduler):
    """A scheduler that selects the oldest task that can start now, and assigns it to the least busy eligible node.

    The least busy node has the fewest queued jobs. Ties go to the node with the fewest running tasks, and then to the
    node with the least remaining work per qubit.
    """

    @override
    def rank_offer(self, offer: Offer, task: TaskView, node: NodeView) -> tuple[float, ...]:
        return task.id, node.queue, node.running, node.left_qubit_s / node.qubits
