"""An example agent for the edge domain."""

from typing import override

import hwctl
from hwctl.domains.edge import Observation, Plan


class Spill(hwctl.Agent):
    """A balancer that forwards a fixed share of a node's tasks to the neighbour with the shortest queue.

    A node forwards nothing unless that queue is shorter than its own.
    """

    class Options(hwctl.Options, frozen=True):
        share: float = 0.3
        """The fraction of its arrivals that a node forwards, if a neighbour's queue is shorter than its own."""

    @override
    def act(self, observation: Observation) -> Plan:
        queue_lengths = dict(zip(self.system.ids, observation.queue, strict=True))
        target_by_node: dict[str, str] = {}
        for link in self.system.links:
            for node_id, neighbour_id in ((link.a, link.b), (link.b, link.a)):
                if queue_lengths[neighbour_id] < queue_lengths[target_by_node.get(node_id, node_id)]:
                    target_by_node[node_id] = neighbour_id
        return Plan({node_id: {target_id: self.options.share} for node_id, target_id in target_by_node.items()})
