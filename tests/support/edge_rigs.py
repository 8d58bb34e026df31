"""Builders and a Hypothesis strategy for edge clusters and rigs."""

from itertools import combinations

from hypothesis import strategies as st

import hwctl
from hwctl.domains.edge import Cluster, Link, Node


def make_cluster(nodes, links=(), **settings):
    """Build a `Cluster`, passing `settings` to its constructor.

    `nodes` maps each id to `(service_rate, arrival_rate[, workers])`. `links` is a list of `(a, b, delay_s)`.
    """
    return Cluster(
        [Node(node_id, *node_fields) for node_id, node_fields in nodes.items()],
        [Link(*link_fields) for link_fields in links],
        **settings,
    )


def make_edge_rig(system, settings=None):
    """Build a rig for the cluster `system` with steady demand, and apply the overrides in `settings`."""
    system_overrides = {f"system.{field_name}": getattr(system, field_name) for field_name in system.__struct_fields__}
    return hwctl.load_rig("edge", system_overrides | {"workload.pattern": "steady"} | (settings or {}))


def make_constant_agent(action):
    """Return an agent class that returns `action` at every step."""

    class ConstantAgent(hwctl.Agent):
        def act(self, observation):
            return action

    return ConstantAgent


@st.composite
def draw_cluster(draw):
    """Generate a Hypothesis example: a cluster of one to seven nodes, which may be overloaded, idle or disconnected."""
    node_fields_strategy = st.tuples(st.floats(0.5, 30), st.just(0.0) | st.floats(0.1, 40), st.integers(1, 3))
    fields_by_node_id = {
        f"n{index}": node_fields
        for index, node_fields in enumerate(draw(st.lists(node_fields_strategy, min_size=1, max_size=7)))
    }
    link_tuples = [
        (first_node_id, second_node_id, draw(st.floats(0, 0.3)))
        for first_node_id, second_node_id in combinations(fields_by_node_id, 2)
        if draw(st.booleans())
    ]
    return make_cluster(fields_by_node_id, link_tuples, service_scv=draw(st.sampled_from([0.0, 1.0, 3.0])))
