"""The agent `local`, a baseline without load balancing."""

from typing import override

from hwctl.core.agent import Agent
from hwctl.domains.edge.types import Cluster, Observation, Plan


class Local(Agent[Cluster, Observation, Plan]):
    """A baseline that runs every task on the node where it arrives."""

    @override
    def act(self, observation: Observation) -> Plan | None:
        return Plan() if observation.plan.shares or observation.plan.shed else None
