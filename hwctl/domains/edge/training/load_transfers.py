"""The state of a local search that improves a plan by moves, each of which transfers load along one link.

A move is identified by a route index, and transfers load from the route's source node to its target node. It first
returns load that the target had forwarded to the source, and then forwards the source's own tasks. A source that runs
no tasks locally diverts them from its slowest other link. No move raises the target's load above its limit.

The kernels here take `nodes` and `routes`, the two record arrays of one cluster's `FlowState`. Loads and flows are in
tasks per second.
"""

from typing import NamedTuple

import numpy as np

from hwctl.core.jit.arrays import FloatArray, RecordArray, make_record_dtype
from hwctl.core.jit.kernel import no_alloc_kernel
from hwctl.domains.edge.queueing.model import NodeRates, Routes, compute_sojourn_time
from hwctl.domains.edge.queueing.overload import STRICT_LIMIT_FACTOR, FeasiblePlan

STEP_SIZES = np.geomspace(0.3, 0.004, 7)
"""The size of the moves in each stage of a search, as a fraction of the smaller spare capacity of a link's ends."""
NORM_ORDER_FACTOR = 1.5
"""The factor in `p = NORM_ORDER_FACTOR / step_size`, the order of the p-norm that approximates the worst latency."""
MEAN_LATENCY_WEIGHT = 0.004
"""The weight of each node's log latency in `compute_smoothed_cost`. It rewards speeding up any node, however fast."""
MAX_PENALTY = 5.0
"""The bound on the negative reward of a move, which a high norm order would otherwise make extremely large."""
_MAX_SHARE_PER_STEP_SIZE = 2.0
"""One move reroutes at most the fraction `_MAX_SHARE_PER_STEP_SIZE * step_size` of a node's admitted tasks."""

_NODE_RECORD = make_record_dtype(
    # `first_route` is the node's local route, and `end_route` is one past its last route.
    "first_route end_route",
    "service_rate workers service_scv capacity max_load admitted_rate "
    # `log_sojourn_load_derivative` is the derivative of the logarithm of `sojourn_time_s` with respect to `load`.
    "load sojourn_time_s log_sojourn_load_derivative latency_s",
)
_ROUTE_RECORD = make_record_dtype("source target reverse", "delay_s flow max_net_flow")
"""The record type of a route. `max_net_flow` is the upper bound of `flow - routes[reverse].flow`."""


class FlowState(NamedTuple):
    """A cluster's routing plan as the tasks per second on each route, with each node's resulting load and latency.

    The search updates both arrays in place. In a batch, they have a leading axis with one row for each cluster.
    """

    nodes: RecordArray
    routes: RecordArray

    def compute_shares(self, rates: NodeRates) -> FloatArray:
        """Return each route's share: its `flow` divided by the arrival rate of its source node.

        A node without arrivals gets a share of 1 on its local route, and 0 on its other routes.
        """
        offered_rates = rates.arrival_rate[self.routes["source"]]
        local_shares = (self.routes["source"] == self.routes["target"]).astype(float)
        return np.asarray(np.divide(self.routes["flow"], offered_rates, out=local_shares, where=offered_rates > 0))

    def as_batch(self) -> FlowState:
        """Return a view of this state as a batch of one cluster."""
        return FlowState(self.nodes[None], self.routes[None])


def allocate_flow_states(batch_size: int, node_count: int, route_count: int) -> FlowState:
    """Return a zeroed `FlowState` for `batch_size` clusters, each with `node_count` nodes and `route_count` routes.

    A cluster with fewer routes leaves the remaining records zeroed. No load can be transferred along those.
    """
    return FlowState(
        np.zeros((batch_size, node_count), _NODE_RECORD), np.zeros((batch_size, route_count), _ROUTE_RECORD)
    )


def build_flow_state(routes: Routes, rates: NodeRates, initial_plan: FeasiblePlan) -> FlowState:
    """Return the route flows, node loads and latencies that result from `initial_plan`."""
    route_records = np.zeros(len(initial_plan.shares), _ROUTE_RECORD)
    for field_name in ("source", "target", "reverse", "delay_s"):
        route_records[field_name] = getattr(routes, field_name)
    route_records["flow"] = initial_plan.shares * rates.arrival_rate[routes.source]
    route_records["max_net_flow"] = np.inf

    node_records = np.zeros(len(rates.up), _NODE_RECORD)
    for field_name in ("service_rate", "workers", "service_scv", "capacity"):
        node_records[field_name] = getattr(rates, field_name)
    node_records["first_route"] = routes.first[:-1]
    node_records["end_route"] = routes.first[1:]
    node_records["max_load"] = initial_plan.utilisation_limits * rates.capacity * rates.up * STRICT_LIMIT_FACTOR
    node_records["admitted_rate"] = np.add.reduceat(route_records["flow"], routes.first[:-1])
    update_latencies(node_records, route_records)
    return FlowState(node_records, route_records)


@no_alloc_kernel
def update_latencies(nodes: RecordArray, routes: RecordArray) -> float:
    """Recompute the loads and latencies of `nodes` from the flows of `routes`, and return the worst latency."""
    for node in nodes:
        node.load = 0
        for route_index in range(node.first_route, node.end_route):
            node.load += routes[routes[route_index].reverse].flow
        node.sojourn_time_s, sojourn_time_derivative, _ = compute_sojourn_time(
            node.load, node.service_rate, node.workers, node.service_scv
        )
        node.log_sojourn_load_derivative = sojourn_time_derivative / node.sojourn_time_s
    worst_latency_s = 0.0
    for node in nodes:
        node.latency_s = 0
        for route in routes[node.first_route : node.end_route]:
            if route.flow > 0:
                node.latency_s += route.flow / node.admitted_rate * (nodes[route.target].sojourn_time_s + route.delay_s)
        worst_latency_s = max(worst_latency_s, node.latency_s)
    return worst_latency_s


@no_alloc_kernel
def get_transfer_capacity(node: RecordArray, is_source: bool) -> float:
    """Return the spare capacity of `node`, `node.capacity - node.load`, which limits the size of a load transfer.

    If `is_source` is true (the node gives up load), the result is at least 2% of `node.capacity`.
    """
    # The lower bound lets an almost saturated source transfer more than its spare capacity.
    spare_capacity: float = node.capacity - node.load
    return max(spare_capacity, 0.02 * node.capacity) if is_source else spare_capacity


@no_alloc_kernel
def compute_transfer(
    nodes: RecordArray, routes: RecordArray, route_index: int, step_size: float
) -> tuple[float, float]:
    """Compute how much load one move would transfer from a route's source node to its target, without applying it.

    Args:
        nodes: The `FlowState.nodes` array of one cluster.
        routes: The `FlowState.routes` array of the same cluster.
        route_index: The index in `routes` of the route along which load is transferred.
        step_size: The maximum load to transfer, as a fraction of the smaller `get_transfer_capacity` (spare capacity)
            of the route's two nodes. The move also reroutes at most the fraction `_MAX_SHARE_PER_STEP_SIZE * step_size`
            of either node's admitted tasks.

    Returns:
        Two loads in tasks per second. The first is the load that the target stops forwarding to the source. The second
        is the additional load that the source forwards to the target.
        Both are zero if the move is illegal.
    """
    route = routes[route_index]
    source_node = nodes[route.source]
    target_node = nodes[route.target]
    reverse_flow = routes[route.reverse].flow
    transfer_capacity = min(get_transfer_capacity(source_node, True), get_transfer_capacity(target_node, False))
    requested_load = min(step_size * transfer_capacity, route.max_net_flow - route.flow + reverse_flow)
    max_share = step_size * _MAX_SHARE_PER_STEP_SIZE
    requested_load = min(requested_load, reverse_flow + max_share * source_node.admitted_rate)
    max_returned_load = max_share * target_node.admitted_rate
    if reverse_flow > max_returned_load:
        requested_load = min(requested_load, max_returned_load)
    return clip_transfer(nodes, routes, route_index, requested_load)


@no_alloc_kernel
def compute_effective_step_size(node: RecordArray, is_source: bool, load: float, owned_load: float) -> float:
    """Compute the smallest `step_size` at which `node` could send or receive `load` in a single transfer.

    This inverts the limits that `compute_transfer` applies to `node`. The node at the other end is not considered.

    Args:
        node: The record of the node at one end of the link.
        is_source: Whether `node` is the source of the move.
        load: The total load to transfer, in tasks per second.
        owned_load: The part of `load` that consists of tasks that arrived at `node`.

    Returns:
        The step size, on the scale of `STEP_SIZES`.
    """
    share_step_size = owned_load / (_MAX_SHARE_PER_STEP_SIZE * node.admitted_rate) if owned_load > 0 else 0.0
    return max(load / get_transfer_capacity(node, is_source), share_step_size)


@no_alloc_kernel
def clip_transfer(nodes: RecordArray, routes: RecordArray, route_index: int, load: float) -> tuple[float, float]:
    """Limit a requested load transfer to what the route's target can accept and its source can give up.

    Args:
        nodes: The `FlowState.nodes` array of one cluster.
        routes: The `FlowState.routes` array of the same cluster.
        route_index: The index in `routes` of the route along which load is transferred.
        load: The requested load to transfer, in tasks per second.

    Returns:
        Two loads in tasks per second. The first is the load that the target stops forwarding to the source. The second
        is the additional load that the source forwards to the target.
        Both are zero for a local route, or if their sum would be negligible.
    """
    route = routes[route_index]
    source_node = nodes[route.source]
    target_node = nodes[route.target]
    load = min(load, target_node.max_load - target_node.load)
    returned_load = min(load, routes[route.reverse].flow)
    forwarded_load = min(load - returned_load, routes[find_diverted_route(nodes, routes, route_index)].flow)
    if route.source == route.target or returned_load + forwarded_load <= 1e-9 * min(
        source_node.capacity, target_node.capacity
    ):
        return 0.0, 0.0
    return returned_load, forwarded_load


@no_alloc_kernel
def find_diverted_route(nodes: RecordArray, routes: RecordArray, route_index: int) -> int:
    """Find the route that loses flow when a node forwards more of its own tasks along the route `route_index`.

    Args:
        nodes: The `FlowState.nodes` array of one cluster.
        routes: The `FlowState.routes` array of the same cluster.
        route_index: The index in `routes` of the route along which load is transferred.

    Returns:
        The index of the source's local route if that has flow. Otherwise it is the index of the source's slowest route
        that has flow, excluding `route_index`. If there is no such route, it is again the local route.
    """
    source_node = nodes[routes[route_index].source]
    diverted_route_index = int(source_node.first_route)
    if routes[source_node.first_route].flow == 0:
        max_latency_s = 0.0
        for other_route_index in range(source_node.first_route + 1, source_node.end_route):
            other_route = routes[other_route_index]
            route_latency_s = nodes[other_route.target].sojourn_time_s + other_route.delay_s
            if other_route_index != route_index and other_route.flow > 0 and route_latency_s > max_latency_s:
                diverted_route_index = other_route_index
                max_latency_s = route_latency_s
    return diverted_route_index


@no_alloc_kernel
def apply_transfer(
    nodes: RecordArray, routes: RecordArray, route_index: int, returned_load: float, forwarded_load: float
) -> None:
    """Transfer load to a route's target node, by updating the flows in `routes` and the loads in `nodes`.

    The latencies are stale until `update_latencies` is called.

    Args:
        nodes: The `FlowState.nodes` array of one cluster.
        routes: The `FlowState.routes` array of the same cluster.
        route_index: The index in `routes` of the route along which load is transferred.
        returned_load: The tasks per second that the target stops forwarding to the source, and runs locally instead.
        forwarded_load: The additional tasks per second that the source forwards to the target. This load is subtracted
            from the route that `find_diverted_route` selects.
    """
    route = routes[route_index]
    source_node = nodes[route.source]
    target_node = nodes[route.target]
    diverted_route = routes[find_diverted_route(nodes, routes, route_index)]
    routes[route.reverse].flow -= returned_load
    routes[target_node.first_route].flow += returned_load
    diverted_route.flow -= forwarded_load
    route.flow += forwarded_load
    source_node.load -= returned_load
    nodes[diverted_route.target].load -= forwarded_load
    target_node.load += returned_load + forwarded_load


@no_alloc_kernel
def get_move_owner(routes: RecordArray, route_index: int) -> int:
    """Return the index of the node whose own tasks a load transfer along `routes[route_index]` would reroute first.

    This is the route's target node if the reverse route has flow, because a transfer first cancels that flow.
    Otherwise it is the route's source node.
    """
    route = routes[route_index]
    node_index: int = route.target if routes[route.reverse].flow > 0 else route.source
    return node_index


@no_alloc_kernel
def compute_norm_weight(node: RecordArray, worst_latency_s: float, step_size: float) -> float:
    """Return `(node.latency_s / worst_latency_s) ** p`, where `p = NORM_ORDER_FACTOR / step_size`.

    This is the node's term in a p-norm of all latencies, which is a smooth approximation of their maximum.
    """
    return (node.latency_s / worst_latency_s) ** (NORM_ORDER_FACTOR / step_size) if node.latency_s > 0 else 0.0


@no_alloc_kernel
def compute_smoothed_cost(nodes: RecordArray, worst_latency_s: float, step_size: float) -> float:
    """Compute a smooth substitute for the cluster's worst latency. A move's reward is the decrease in this cost.

    Args:
        nodes: The `FlowState.nodes` array of one cluster.
        worst_latency_s: The reference latency in seconds, by which each node's latency is divided.
        step_size: The step size, which sets the exponent `p = NORM_ORDER_FACTOR / step_size`.

    Returns:
        The sum of `r**p + MEAN_LATENCY_WEIGHT * p * log(r)` over the nodes with tasks, where `r` is the node's
        `latency_s / worst_latency_s`.
    """
    cost = 0.0
    for node in nodes:
        if node.latency_s > 0:
            log_latency_term = (
                MEAN_LATENCY_WEIGHT * NORM_ORDER_FACTOR / step_size * np.log(node.latency_s / worst_latency_s)
            )
            cost += compute_norm_weight(node, worst_latency_s, step_size) + log_latency_term
    return cost


@no_alloc_kernel
def compute_plan_cost(nodes: RecordArray, worst_latency_s: float) -> float:
    """Return the cost by which routing plans are ranked: `log(worst_latency_s) + 0.01 * mean(log(node.latency_s))`.

    The second term breaks ties. A node without tasks contributes 0 to the mean.
    """
    log_latency_sum = 0.0
    for node in nodes:
        if node.latency_s > 0:
            log_latency_sum += np.log(node.latency_s)
    return float(np.log(worst_latency_s) + 0.01 * log_latency_sum / len(nodes))


@no_alloc_kernel
def find_worst_local_latency_s(nodes: RecordArray, routes: RecordArray, node_index: int) -> float:
    """Return the highest latency among a node and its neighbours."""
    node = nodes[node_index]
    worst_latency_s = 0.0
    for route in routes[node.first_route : node.end_route]:
        worst_latency_s = max(worst_latency_s, nodes[route.target].latency_s)
    return worst_latency_s


@no_alloc_kernel
def apply_local_move(
    nodes: RecordArray, routes: RecordArray, route_index: int, step_size: float, node_index: int
) -> float:
    """Transfer load along a route in place, and return a reward for lowering the latencies around node `node_index`.

    Args:
        nodes: The `FlowState.nodes` array of one cluster. Its latencies must be up to date (see `update_latencies`).
        routes: The `FlowState.routes` array of the same cluster.
        route_index: The index in `routes` of the route along which load is transferred.
        step_size: The maximum load to transfer, as a fraction of the smaller `get_transfer_capacity` (spare capacity)
            of the route's two nodes. It also sets the reward's norm order, `NORM_ORDER_FACTOR / step_size`.
        node_index: The index in `nodes` of the deciding node. The reward covers this node and its neighbours.

    Returns:
        The decrease in the sum of `compute_norm_weight` over the node and its neighbours, clipped at `-MAX_PENALTY`.
    """
    node = nodes[node_index]
    outgoing_routes = routes[node.first_route : node.end_route]
    worst_latency_s = find_worst_local_latency_s(nodes, routes, node_index)
    reward = 0.0
    for route in outgoing_routes:
        reward += compute_norm_weight(nodes[route.target], worst_latency_s, step_size)
    apply_transfer(nodes, routes, route_index, *compute_transfer(nodes, routes, route_index, step_size))
    update_latencies(nodes, routes)
    for route in outgoing_routes:
        reward -= compute_norm_weight(nodes[route.target], worst_latency_s, step_size)
    return max(reward, -MAX_PENALTY)


@no_alloc_kernel
def apply_global_move(nodes: RecordArray, routes: RecordArray, route_index: int, step_size: float) -> float:
    """Transfer load along a route in place, and return a reward for lowering the latencies of the entire cluster.

    Args:
        nodes: The `FlowState.nodes` array of one cluster.
        routes: The `FlowState.routes` array of the same cluster.
        route_index: The index in `routes` of the route along which load is transferred.
        step_size: The maximum load to transfer, as a fraction of the smaller `get_transfer_capacity` (spare capacity)
            of the route's two nodes. It also sets the reward's norm order, `NORM_ORDER_FACTOR / step_size`.

    Returns:
        The decrease in `compute_smoothed_cost`. A negative reward is clipped at `-MAX_PENALTY`.
    """
    worst_latency_s = update_latencies(nodes, routes)
    cost_before = compute_smoothed_cost(nodes, worst_latency_s, step_size)
    apply_transfer(nodes, routes, route_index, *compute_transfer(nodes, routes, route_index, step_size))
    update_latencies(nodes, routes)
    return max(cost_before - compute_smoothed_cost(nodes, worst_latency_s, step_size), -MAX_PENALTY)
