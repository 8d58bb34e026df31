"""A maximum-flow search for a routing plan that overloads no node.

The plan exceeds `max_utilisation` or sheds load only where no other plan can serve the demand.
"""

from typing import NamedTuple

import numpy as np

from hwctl.core.jit.arrays import BoolArray, FloatArray, IntArray
from hwctl.core.jit.kernel import kernel
from hwctl.domains.edge.queueing.model import NodeRates, Routes, compute_loads

UTILISATION_AFTER_SHEDDING = 0.99
"""The utilisation of an overloaded region after shedding. At 1, a queue has no steady state."""
STRICT_LIMIT_FACTOR = 1 - 1e-5
"""The fraction of a limit that a load may reach, which keeps plans strictly feasible."""

# The utilisation levels that are tried in ascending order. A region is loaded to the lowest level that serves its
# demand, so that no optimiser starts needlessly close to a constraint.
_CAP_FRACTIONS = (0.95, 0.99, 1.0)
_UTILISATIONS_ABOVE_CAP = (0.95, 0.98, 0.995, 1.0)

# The markers that the breadth-first search stores in place of a route index.
_UNVISITED = -1
_ROOT = -2
_SATURATED = -3


class FeasiblePlan(NamedTuple):
    """A routing plan that overloads no node, and the utilisation limit that each node stays strictly under."""

    shares: FloatArray
    """For each route, the fraction of the source node's arrivals that takes it."""
    utilisation_limits: FloatArray
    """The limit of each node: the utilisation cap, or 1 in a region that no plan can keep under the cap."""


def find_feasible_plan(
    routes: Routes, rates: NodeRates, max_utilisation: float, initial_shares: FloatArray | None = None
) -> FeasiblePlan:
    """Find a routing plan that keeps every node's utilisation under `max_utilisation`, if possible.

    If no such plan exists, the overloaded nodes may approach a utilisation of 1. The plan rejects (sheds) tasks only
    if even that utilisation cannot serve all arrivals.

    Args:
        routes: The cluster's routes.
        rates: The arrival and service rates of the cluster's nodes.
        max_utilisation: The limit on each node's load, as a fraction of the node's capacity.
        initial_shares: The plan to start from: for each route, the fraction of the source node's arrivals that takes
            the route. Defaults to None, which runs every task locally.

    Returns:
        The plan and each node's utilisation limit. If `initial_shares` is feasible and sheds no more than necessary,
        the plan holds that same array. Otherwise the plan differs from it only where necessary.
    """
    offered_rates = rates.arrival_rate[routes.source]
    local_shares = (routes.source == routes.target).astype(float)
    flows = offered_rates * (local_shares if initial_shares is None else initial_shares)
    capacities = rates.capacity * rates.up
    node_count = len(capacities)
    is_saturated = np.ones(node_count, bool)
    utilisation_limits = np.full(node_count, max_utilisation)
    node_utilisation_levels = np.zeros(node_count)
    utilisation_levels = {cap_fraction * max_utilisation for cap_fraction in _CAP_FRACTIONS} | set(
        _UTILISATIONS_ABOVE_CAP
    )
    for utilisation_level in sorted(utilisation_levels):
        node_utilisation_levels[is_saturated] = utilisation_level * STRICT_LIMIT_FACTOR
        # Starting from the previous flows keeps all the load that a saturated region has moved to adjacent nodes.
        flows, is_saturated = _compute_max_flow(routes, rates.arrival_rate, flows, capacities * node_utilisation_levels)
        if not is_saturated.any():
            break
        if utilisation_level == max_utilisation:
            utilisation_limits[is_saturated] = 1.0
    else:
        max_loads = capacities * np.where(is_saturated, UTILISATION_AFTER_SHEDDING, node_utilisation_levels)
        flows, _ = _compute_max_flow(routes, rates.arrival_rate, flows, max_loads)
    if initial_shares is not None:
        initial_loads = compute_loads(routes, rates.arrival_rate, initial_shares)
        if _is_feasible(initial_loads, capacities * utilisation_limits, flows.sum()):
            return FeasiblePlan(initial_shares, utilisation_limits)
    shares = np.divide(flows, offered_rates, out=local_shares, where=offered_rates > 0)
    return FeasiblePlan(shares, utilisation_limits)


def _is_feasible(loads: FloatArray, max_loads: FloatArray, served_rate: float) -> bool:
    """Return whether `loads` add up to `served_rate` without overloading any node.

    The sum has a relative tolerance of 1e-9. Node `i` is overloaded if `loads[i] >= max_loads[i]`, unless its load is
    0. That exception allows for down nodes, whose limit is 0.
    """
    is_within_limits = ((loads < max_loads) | (loads == 0)).all()
    return bool(is_within_limits and abs(loads.sum() - served_rate) <= 1e-9 * served_rate)


@kernel
def _compute_max_flow(
    routes: Routes, arrival_rates: FloatArray, initial_flows: FloatArray, max_loads: FloatArray
) -> tuple[FloatArray, BoolArray]:
    """Compute the route flows that serve as many arrivals as `max_loads` allows.

    Starting from `initial_flows`, breadth-first searches add augmenting paths. If a search finds no path, the nodes
    that it visited are all full. They are marked as a saturated region, which later searches skip.

    Returns:
        The flow on each route, and whether each node is in a saturated region. Only such nodes have unserved arrivals.
    """
    node_count = len(max_loads)
    flows, residual_capacities, excess_rates = _build_initial_flows(routes, arrival_rates, initial_flows, max_loads)
    # For each node, the route by which the search reached it as a receiver, and as a sender.
    receiver_routes = np.full(node_count, _UNVISITED)
    sender_routes = np.full(node_count, _UNVISITED)
    visited_receivers = np.empty(node_count, np.int64)
    sender_queue = np.empty(node_count, np.int64)
    for root_node_index in range(node_count):
        while (
            excess_rates[root_node_index] > 1e-12 * arrival_rates[root_node_index]
            and sender_routes[root_node_index] != _SATURATED
        ):
            sender_queue[0] = root_node_index
            sender_routes[root_node_index] = _ROOT
            queue_head = 0
            sender_count = 1
            receiver_count = 0
            sink_node_index = -1
            while queue_head < sender_count and sink_node_index < 0:
                sender_node_index = sender_queue[queue_head]
                queue_head += 1
                for route_index in range(routes.first[sender_node_index], routes.first[sender_node_index + 1]):
                    receiver_node_index = routes.target[route_index]
                    if receiver_routes[receiver_node_index] != _UNVISITED:
                        continue
                    receiver_routes[receiver_node_index] = route_index
                    visited_receivers[receiver_count] = receiver_node_index
                    receiver_count += 1
                    if residual_capacities[receiver_node_index] > 0:
                        sink_node_index = receiver_node_index
                        break
                    # The receiver is full, so continue from the senders whose flow to it could be rerouted.
                    for outgoing_route_index in range(
                        routes.first[receiver_node_index], routes.first[receiver_node_index + 1]
                    ):
                        next_sender_index = routes.target[outgoing_route_index]
                        incoming_route_index = routes.reverse[outgoing_route_index]
                        if flows[incoming_route_index] > 0 and sender_routes[next_sender_index] == _UNVISITED:
                            sender_routes[next_sender_index] = incoming_route_index
                            sender_queue[sender_count] = next_sender_index
                            sender_count += 1
            search_marker = _SATURATED
            if sink_node_index >= 0:
                max_flow = min(excess_rates[root_node_index], residual_capacities[sink_node_index])
                pushed_flow = _push_flow(routes, flows, receiver_routes, sender_routes, sink_node_index, max_flow)
                excess_rates[root_node_index] -= pushed_flow
                residual_capacities[sink_node_index] -= pushed_flow
                search_marker = _UNVISITED
            for visit_index in range(receiver_count):
                receiver_routes[visited_receivers[visit_index]] = search_marker
            for visit_index in range(sender_count):
                sender_routes[sender_queue[visit_index]] = search_marker
    return flows, receiver_routes == _SATURATED


@kernel
def _build_initial_flows(
    routes: Routes, arrival_rates: FloatArray, requested_flows: FloatArray, max_loads: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Build the starting flows of the maximum-flow search, by clipping `requested_flows` to fit `max_loads`.

    Each node accepts the requested flow of its own tasks first, and then the flows from its neighbours. It then uses
    any remaining capacity for its own unserved arrivals.

    Returns:
        The flow on each route, the residual capacity of each node, and the unserved arrival rate of each node.
    """
    flows = np.zeros(len(routes.target))
    residual_capacities = max_loads.copy()
    excess_rates = arrival_rates.copy()
    for node_index in range(len(max_loads)):
        for route_index in range(routes.first[node_index], routes.first[node_index + 1]):
            incoming_route_index = routes.reverse[route_index]
            flows[incoming_route_index] = min(requested_flows[incoming_route_index], residual_capacities[node_index])
            residual_capacities[node_index] -= flows[incoming_route_index]
            excess_rates[routes.target[route_index]] -= flows[incoming_route_index]
    for node_index in range(len(max_loads)):
        local_flow = max(min(excess_rates[node_index], residual_capacities[node_index]), 0)
        flows[routes.first[node_index]] += local_flow
        residual_capacities[node_index] -= local_flow
        excess_rates[node_index] -= local_flow
    return flows, residual_capacities, excess_rates


@kernel
def _push_flow(
    routes: Routes,
    flows: FloatArray,
    receiver_routes: IntArray,
    sender_routes: IntArray,
    sink_node_index: int,
    max_flow: float,
) -> float:
    """Push flow along the augmenting path that ends at the node `sink_node_index`, updating `flows` in place.

    The path alternates between routes that gain flow and routes that lose it. `receiver_routes[i]` is the route to node
    `i` that gains flow. `sender_routes[i]` is the route from node `i` that loses flow, or `_ROOT` if the path starts at
    node `i`.

    Returns:
        The pushed flow: the minimum of `max_flow` and the flows of the routes that lose flow.
    """
    pushed_flow = max_flow
    backward_route_index = sender_routes[routes.source[receiver_routes[sink_node_index]]]
    while backward_route_index != _ROOT:
        pushed_flow = min(pushed_flow, flows[backward_route_index])
        backward_route_index = sender_routes[routes.source[receiver_routes[routes.target[backward_route_index]]]]
    forward_route_index = receiver_routes[sink_node_index]
    while True:
        flows[forward_route_index] += pushed_flow
        backward_route_index = sender_routes[routes.source[forward_route_index]]
        if backward_route_index == _ROOT:
            return pushed_flow
        flows[backward_route_index] -= pushed_flow
        forward_route_index = receiver_routes[routes.target[backward_route_index]]
