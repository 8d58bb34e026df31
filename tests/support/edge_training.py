"""Helpers for the tests of the edge training problems and learned agents."""

from hwctl.domains.edge.queueing.overload import find_feasible_plan
from hwctl.domains.edge.training.load_transfers import build_flow_state
from hwctl.domains.edge.training.random_clusters import build_cluster_model


def make_flow_state(cluster):
    """Find an initial plan for `cluster` with `find_feasible_plan`, and return its task flows as a `FlowState`."""
    cluster_model = build_cluster_model(cluster)
    return build_flow_state(*cluster_model, find_feasible_plan(*cluster_model, cluster.max_utilisation))


def load_default_agent(agent_class, cluster):
    """Build an agent with its default options, and load its default checkpoint."""
    agent = agent_class(agent_class.Options(), cluster, 0)
    agent.load(agent_class.default_checkpoint)
    return agent
