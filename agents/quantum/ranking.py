"""The base class of the heuristic schedulers."""

from abc import abstractmethod
from typing import override

from hwctl.core.agent import Agent
from hwctl.domains.quantum.types import Assign, Decision, Fleet, NodeView, Observation, Offer, TaskView

Scheduler = Agent[Fleet, Observation, Decision]


class RankingScheduler(Scheduler):
    """A scheduler that selects the offer (a legal task-to-node assignment) with the lowest sort key.

    It waits if there is no offer.
    """

    @override
    def act(self, observation: Observation) -> Decision | None:
        if not observation.offers:
            return None
        tasks_by_id = {task.id: task for task in observation.tasks}
        nodes_by_id = {node.id: node for node in observation.nodes}
        best_offer = min(
            observation.offers,
            key=lambda offer: self.rank_offer(offer, tasks_by_id[offer.task], nodes_by_id[offer.node]),
        )
        return Assign(best_offer.task, best_offer.node)

    @abstractmethod
    def rank_offer(self, offer: Offer, task: TaskView, node: NodeView) -> tuple[float, ...]:
        """Compute the sort key by which `act` selects among the legal task-to-node assignments.

        Args:
            offer: A legal assignment of one task to one node.
            task: The state of the task whose ID is `offer.task`.
            node: The state of the node whose ID is `offer.node`.

        Returns:
            The sort key. The offer with the lowest key is selected. Ties go to the oldest task, then to the first node.
        """
