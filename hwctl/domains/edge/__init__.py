"""The edge domain: a cluster whose nodes may each forward a share of their arriving tasks to their neighbours."""

from hwctl.domains.edge.types import Cluster, Kind, Link, Node, Observation, Plan
from hwctl.domains.tasks.types import Outage

__all__ = ["Cluster", "Kind", "Link", "Node", "Observation", "Outage", "Plan"]
