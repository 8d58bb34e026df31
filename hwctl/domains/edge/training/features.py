"""The features from which a policy scores moves. A move transfers load along one link (see `load_transfers`).

Except for those of `build_paper_features`, all features are dimensionless and independent of the cluster's size. Most
are shifted and scaled to about -1 to 1.

A node's weight is its term in the smoothed worst latency (see `compute_norm_weight`). A route's latency fraction is the
fraction of the source node's latency that is spent at the target node.
"""

from typing import NamedTuple

import numpy as np

from hwctl.core.jit.arrays import FeatureArray, FloatArray, IntArray, RecordArray
from hwctl.core.jit.kernel import kernel, no_alloc_kernel
from hwctl.core.training.problem import Choices
from hwctl.domains.edge.training.load_transfers import (
    NORM_ORDER_FACTOR,
    FlowState,
    compute_norm_weight,
    compute_transfer,
    find_diverted_route,
    find_worst_local_latency_s,
    get_move_owner,
)

STOP_ROUTE = -1
"""The route index of the stop action, which is the last candidate of a decision. Its row is all zeros."""
FEATURE_BOUND = 6.0
"""The magnitude at which unbounded features are clipped."""

# The columns of a node in a graph state.
NODE_WEIGHT = 0
NODE_WEIGHT_SQUARE_ROOT = 1
NODE_WEIGHT_EIGHTH_ROOT = 2
NODE_LOG_WEIGHT = 3
NODE_RELATIVE_LATENCY = 4  # relative to the worst latency
NODE_HAS_TASKS = 5
NODE_LOCAL_LATENCY_FRACTION = 6
NODE_UTILISATION = 7
NODE_STEP_SIZE = 8
NODE_FEATURE_COUNT = 9

# The adjacency matrices of a graph state, each of which weights a node's neighbours differently.
UNIFORM_ADJACENCY = 0
RECEIVER_ADJACENCY = 1  # by the latency fraction of the route to the neighbour
SENDER_ADJACENCY = 2  # by the latency fraction of the route from the neighbour
ADJACENCY_COUNT = 3

# The columns of a candidate in a graph state that precede its move features.
CANDIDATE_IS_MOVE = 0  # 1 for a move, and 0 for the stop action
CANDIDATE_SOURCE_NODE = 1
CANDIDATE_TARGET_NODE = 2
MOVE_FEATURE_OFFSET = 3

# The columns of a move. The first four are relative changes, multiplied by the order of the norm.
MOVE_SOURCE_TIME_DECREASE = 0  # of the sojourn time
MOVE_TARGET_TIME_INCREASE = 1
MOVE_SOURCE_REROUTING_COST = 2  # the change in the node's latency from rerouting its tasks, at fixed sojourn times
MOVE_TARGET_REROUTING_COST = 3
MOVE_FORWARDED_SHARE = 4  # of the source's tasks
MOVE_RETURNED_SHARE = 5  # of the target's tasks
MOVE_LATENCY_FRACTION = 6
MOVE_REVERSE_LATENCY_FRACTION = 7
MOVE_SOJOURN_TIME_RATIO = 8  # the target's sojourn time over the sum of both ends'
MOVE_FEATURE_COUNT = 9

# The columns of a local state, which describes the deciding node. A node's sensitivity is the derivative of the
# summed weights with respect to its log sojourn time, divided by the order of the norm.
LOCAL_STATE_WEIGHT = 0
LOCAL_STATE_SENSITIVITY = 1
LOCAL_STATE_UTILISATION = 2
LOCAL_STATE_STEP_SIZE = 3
LOCAL_STATE_FEATURE_COUNT = 4

# The columns of a candidate in a local state that follow its move features.
LOCAL_IS_MOVE = 9
LOCAL_IS_FORWARDING = 10  # 1 if the deciding node is the source, and 0 if it is the target
LOCAL_SOURCE_WEIGHT = 11
LOCAL_TARGET_WEIGHT = 12
LOCAL_SOURCE_SENSITIVITY = 13
LOCAL_TARGET_SENSITIVITY = 14
LOCAL_SOURCE_COST_DECREASE = 15  # this and the next two are the first-order terms of the move's reward
LOCAL_TARGET_COST_INCREASE = 16
LOCAL_REROUTING_COST = 17
LOCAL_NEIGHBOUR_UTILISATION = 18
LOCAL_THIRD_PARTY_LOAD_FRACTION = 19  # the fraction of the neighbour's load that comes from neither end of the link
LOCAL_FEATURE_COUNT = 20

_PAPER_MEAN_CAPACITY = 15
"""The mean capacity of a node in the paper's scenario, in tasks per second."""


class CandidateMoves(NamedTuple):
    """The possible actions of a batch of decisions: their features, and the route along which each transfers load."""

    choices: Choices
    route_indices: IntArray
    """The route index of each row of `choices.candidates`, or `STOP_ROUTE`."""


def build_global_features(flow_states: FlowState, step_sizes: FloatArray, previous_routes: IntArray) -> CandidateMoves:
    """Build the graph network's input for each cluster of a batch, for a policy that sees the entire cluster.

    The input has node features, edge weights, and a row for each legal load transfer (move) and for the stop action.

    Args:
        flow_states: The current flows, loads and latencies, with one row for each cluster.
        step_sizes: For each cluster, the `step_size` of `compute_transfer`: the maximum load of a move, as a fraction
            of the smaller spare capacity of the route's two nodes.
        previous_routes: The route index of each cluster's previous move. A candidate move must share a node with that
            route. The value `STOP_ROUTE` lifts this restriction.

    Returns:
        One decision for each cluster.
    """
    graphs = _allocate_graph_states(flow_states, NODE_FEATURE_COUNT, ADJACENCY_COUNT)
    candidate_rows, route_indices, candidate_counts = _compute_global_features(
        *flow_states, step_sizes, previous_routes, graphs["nodes"], graphs["weights"]
    )
    critic_features = np.empty((len(step_sizes), 0), np.float32)
    return CandidateMoves(Choices(graphs, candidate_rows, candidate_counts, critic_features), route_indices)


def build_local_features(
    flow_states: FlowState, step_sizes: FloatArray, cluster_indices: IntArray, node_indices: IntArray
) -> CandidateMoves:
    """Build the policy's input for a batch of decisions, in each of which one node chooses how to reroute its tasks.

    A decision's features use only the state of that node and of its neighbours.

    Args:
        flow_states: The current flows, loads and latencies, with one row for each cluster.
        step_sizes: For each cluster, the `step_size` of `compute_transfer`: the maximum load of a move, as a fraction
            of the smaller spare capacity of the route's two nodes.
        cluster_indices: For each decision, the index of its cluster in the batch.
        node_indices: For each decision, the index of the deciding node.

    Returns:
        The decisions, whose candidates are the legal moves of the node's own tasks and the stop action.
    """
    state_rows, candidate_rows, route_indices, candidate_counts = _compute_local_features(
        *flow_states, step_sizes, cluster_indices, node_indices
    )
    return CandidateMoves(
        Choices(state_rows, candidate_rows, candidate_counts, critic_features=state_rows[:, :0]), route_indices
    )


def build_paper_features(flow_states: FlowState) -> CandidateMoves:
    """Build the graph network's input for each cluster of a batch, as in equations 8 and 11 of Zheng et al. (2025).

    A node's features are its capacity, load and latency.

    Args:
        flow_states: The current flows, loads and latencies, with one row for each cluster.

    Returns:
        One decision for each cluster. Every link is a candidate, legal or not, directed away from the end with the
        higher latency. A cluster without links gets one illegal candidate.
    """
    nodes, routes = flow_states
    cluster_indices = np.arange(len(nodes))[:, None]
    source_indices = routes["source"]
    target_indices = routes["target"]
    node_columns = [nodes["capacity"] / _PAPER_MEAN_CAPACITY, nodes["load"] / _PAPER_MEAN_CAPACITY, nodes["latency_s"]]
    graphs = _allocate_graph_states(flow_states, len(node_columns), adjacency_count=1)
    graphs["nodes"] = np.stack(node_columns, axis=2)
    degrees = np.maximum(nodes["end_route"] - nodes["first_route"] - 1, 1)
    graphs["weights"][..., 0] = (source_indices != target_indices) / np.sqrt(
        degrees[cluster_indices, source_indices] * degrees[cluster_indices, target_indices]
    )

    latency_differences_s = (
        nodes["latency_s"][cluster_indices, source_indices] - nodes["latency_s"][cluster_indices, target_indices]
    )
    is_candidate = (latency_differences_s > 0) | ((latency_differences_s == 0) & (source_indices < target_indices))
    # A decision needs a candidate, so a cluster without links gets the illegal move along its first local route.
    is_candidate[:, 0] = ~is_candidate.any(axis=1)
    candidate_rows = np.ones((is_candidate.sum(), MOVE_FEATURE_OFFSET), np.float32)
    candidate_rows[:, CANDIDATE_SOURCE_NODE] = source_indices[is_candidate]
    candidate_rows[:, CANDIDATE_TARGET_NODE] = target_indices[is_candidate]
    _, route_indices = is_candidate.nonzero()
    critic_features = np.empty((len(nodes), 0), np.float32)
    return CandidateMoves(Choices(graphs, candidate_rows, is_candidate.sum(axis=1), critic_features), route_indices)


def _allocate_graph_states(flow_states: FlowState, node_feature_count: int, adjacency_count: int) -> RecordArray:
    """Allocate one graph record for each cluster of `flow_states`, with an edge for each route.

    Returns:
        Records with zeroed features in `nodes`, the source and target of each edge in `ends`, and `adjacency_count`
        zeroed `weights` for each edge. A message passes from an edge's target to its source.
    """
    batch_size, node_count = flow_states.nodes.shape
    route_count = flow_states.routes.shape[1]
    graph_fields = [
        ("nodes", np.float32, (node_count, node_feature_count)),
        ("ends", np.int32, (route_count, 2)),
        ("weights", np.float32, (route_count, adjacency_count)),
    ]
    graphs = np.zeros(batch_size, graph_fields)
    graphs["ends"][..., 0] = flow_states.routes["source"]
    graphs["ends"][..., 1] = flow_states.routes["target"]
    return graphs


@kernel
def _compute_global_features(
    batch_nodes: RecordArray,
    batch_routes: RecordArray,
    step_sizes: FloatArray,
    previous_routes: IntArray,
    node_rows: FeatureArray,
    edge_weights: FeatureArray,
) -> tuple[FeatureArray, IntArray, IntArray]:
    """Write each cluster's graph features to `node_rows` and `edge_weights`, and compute its candidates' features.

    A candidate is a possible action: a legal load transfer, or the stop action. In cluster `i`, a transfer must share
    a node with the route `previous_routes[i]`. The value `STOP_ROUTE` lifts that restriction.

    Returns:
        The feature row of each candidate, the route index of each candidate, and the candidate count of each cluster.
    """
    candidate_rows = np.zeros(
        (batch_routes.size + len(step_sizes), MOVE_FEATURE_OFFSET + MOVE_FEATURE_COUNT), np.float32
    )
    route_indices = np.full(len(candidate_rows), STOP_ROUTE)
    candidate_counts = np.zeros(len(step_sizes), np.int64)
    sender_normalisers = np.empty(batch_nodes.shape[1])
    row_count = 0
    for cluster_index, step_size in enumerate(step_sizes):
        nodes = batch_nodes[cluster_index]
        routes = batch_routes[cluster_index]
        first_row_index = row_count
        _write_node_features(
            nodes, routes, step_size, sender_normalisers, node_rows[cluster_index], edge_weights[cluster_index]
        )
        previous_route = routes[previous_routes[cluster_index]]
        previous_ends = (previous_route.source, previous_route.target)
        for route_index, route in enumerate(routes):
            is_adjacent = route.source in previous_ends or route.target in previous_ends
            if not is_adjacent and previous_routes[cluster_index] != STOP_ROUTE:
                continue
            move_row = candidate_rows[row_count, MOVE_FEATURE_OFFSET:]
            if not _write_move_features(nodes, routes, route_index, step_size, move_row):
                continue
            candidate_rows[row_count, CANDIDATE_IS_MOVE] = 1
            candidate_rows[row_count, CANDIDATE_SOURCE_NODE] = route.source
            candidate_rows[row_count, CANDIDATE_TARGET_NODE] = route.target
            # Undo the normalisation of the sender adjacency, so that all the senders of a hub count.
            source_time_decrease = move_row[MOVE_SOURCE_TIME_DECREASE] * sender_normalisers[route.source]
            target_time_increase = move_row[MOVE_TARGET_TIME_INCREASE] * sender_normalisers[route.target]
            move_row[MOVE_SOURCE_TIME_DECREASE] = min(source_time_decrease, FEATURE_BOUND)
            move_row[MOVE_TARGET_TIME_INCREASE] = min(target_time_increase, FEATURE_BOUND)
            route_indices[row_count] = route_index
            row_count += 1
        row_count += 1  # the stop action
        candidate_counts[cluster_index] = row_count - first_row_index
    return candidate_rows[:row_count], route_indices[:row_count], candidate_counts


@no_alloc_kernel
def _write_node_features(
    nodes: RecordArray,
    routes: RecordArray,
    step_size: float,
    sender_normalisers: FloatArray,
    node_rows: FeatureArray,
    edge_weights: FeatureArray,
) -> None:
    """Write one cluster's node features to `node_rows`, and its routes' adjacency weights to `edge_weights`.

    If a node's `SENDER_ADJACENCY` weights sum to more than 1, they are divided by that sum. Each node's divisor is
    written to `sender_normalisers`.
    """
    worst_latency_s = 1e-300
    for node in nodes:
        worst_latency_s = max(worst_latency_s, node.latency_s)
    for node_index, node in enumerate(nodes):
        degree = node.end_route - node.first_route - 1
        sender_weight_sum = 0.0
        for route_index in range(node.first_route, node.end_route):
            route = routes[route_index]
            edge_weights[route_index, UNIFORM_ADJACENCY] = 1 / degree if route_index > node.first_route else 0
            edge_weights[route_index, RECEIVER_ADJACENCY] = _compute_latency_fraction(nodes, route)
            edge_weights[route_index, SENDER_ADJACENCY] = _compute_latency_fraction(nodes, routes[route.reverse])
            sender_weight_sum += edge_weights[route_index, SENDER_ADJACENCY]
        sender_normalisers[node_index] = max(sender_weight_sum, 1)
        for route_index in range(node.first_route, node.end_route):
            edge_weights[route_index, SENDER_ADJACENCY] /= sender_normalisers[node_index]

        feature_row = node_rows[node_index]
        norm_weight = compute_norm_weight(node, worst_latency_s, step_size)
        feature_row[NODE_WEIGHT] = 2 * norm_weight
        feature_row[NODE_WEIGHT_SQUARE_ROOT] = 2 * np.sqrt(norm_weight)
        feature_row[NODE_WEIGHT_EIGHTH_ROOT] = 2 * norm_weight**0.125 - 1
        feature_row[NODE_LOG_WEIGHT] = np.log(norm_weight + 0.002) / 3 + 1
        feature_row[NODE_RELATIVE_LATENCY] = 2 * node.latency_s / worst_latency_s - 1
        feature_row[NODE_HAS_TASKS] = node.latency_s > 0
        feature_row[NODE_LOCAL_LATENCY_FRACTION] = 2 * _compute_latency_fraction(nodes, routes[node.first_route]) - 1
        feature_row[NODE_UTILISATION] = 3 * node.load / node.capacity - 2
        feature_row[NODE_STEP_SIZE] = _encode_step_size(step_size)


@no_alloc_kernel
def _write_move_features(
    nodes: RecordArray, routes: RecordArray, route_index: int, step_size: float, feature_row: FeatureArray
) -> bool:
    """Write the features of a load transfer along the route `route_index` to `feature_row`.

    Returns:
        True, or False if no load can be transferred along the route. In that case, nothing is written.
    """
    returned_load, forwarded_load = compute_transfer(nodes, routes, route_index, step_size)
    if returned_load + forwarded_load == 0:
        return False
    route = routes[route_index]
    source_node = nodes[route.source]
    target_node = nodes[route.target]
    diverted_route = routes[find_diverted_route(nodes, routes, route_index)]
    norm_order = NORM_ORDER_FACTOR / step_size

    source_load_decrease = returned_load
    if diverted_route.target == route.source:
        source_load_decrease += forwarded_load
    feature_row[MOVE_SOURCE_TIME_DECREASE] = norm_order * source_load_decrease * source_node.log_sojourn_load_derivative
    feature_row[MOVE_TARGET_TIME_INCREASE] = (
        norm_order * (returned_load + forwarded_load) * target_node.log_sojourn_load_derivative
    )

    forwarded_share = source_rerouting_cost = 0.0
    if forwarded_load > 0:
        forwarded_share = forwarded_load / source_node.admitted_rate
        new_time_s = target_node.sojourn_time_s + route.delay_s
        time_change_s = new_time_s - nodes[diverted_route.target].sojourn_time_s - diverted_route.delay_s
        source_rerouting_cost = norm_order * forwarded_share * time_change_s / source_node.latency_s
    returned_share = target_rerouting_cost = 0.0
    if returned_load > 0:
        returned_share = returned_load / target_node.admitted_rate
        time_change_s = target_node.sojourn_time_s - source_node.sojourn_time_s - route.delay_s
        target_rerouting_cost = norm_order * returned_share * time_change_s / target_node.latency_s
    feature_row[MOVE_SOURCE_REROUTING_COST] = source_rerouting_cost
    feature_row[MOVE_TARGET_REROUTING_COST] = target_rerouting_cost
    for column_index in range(MOVE_SOURCE_TIME_DECREASE, MOVE_TARGET_REROUTING_COST + 1):
        feature_row[column_index] = max(min(feature_row[column_index], FEATURE_BOUND), -FEATURE_BOUND)

    feature_row[MOVE_FORWARDED_SHARE] = 3 * forwarded_share
    feature_row[MOVE_RETURNED_SHARE] = 3 * returned_share
    feature_row[MOVE_LATENCY_FRACTION] = 2 * _compute_latency_fraction(nodes, route)
    feature_row[MOVE_REVERSE_LATENCY_FRACTION] = 2 * _compute_latency_fraction(nodes, routes[route.reverse])
    feature_row[MOVE_SOJOURN_TIME_RATIO] = (
        2 * target_node.sojourn_time_s / (target_node.sojourn_time_s + source_node.sojourn_time_s) - 1
    )
    return True


@kernel
def _compute_local_features(
    batch_nodes: RecordArray,
    batch_routes: RecordArray,
    step_sizes: FloatArray,
    cluster_indices: IntArray,
    node_indices: IntArray,
) -> tuple[FeatureArray, FeatureArray, IntArray, IntArray]:
    """Compute the features of each node in `node_indices` and of its possible actions, for `build_local_features`.

    Returns:
        The state row of each decision, the feature row of each candidate, the route index of each candidate, and the
        candidate count of each decision.
    """
    max_row_count = 0
    for decision_index, node_index in enumerate(node_indices):
        node = batch_nodes[cluster_indices[decision_index], node_index]
        max_row_count += 2 * (node.end_route - node.first_route)
    state_rows = np.zeros((len(node_indices), LOCAL_STATE_FEATURE_COUNT), np.float32)
    candidate_rows = np.zeros((max_row_count, LOCAL_FEATURE_COUNT), np.float32)
    route_indices = np.full(max_row_count, STOP_ROUTE)
    candidate_counts = np.zeros(len(node_indices), np.int64)
    row_count = 0
    for decision_index, node_index in enumerate(node_indices):
        cluster_index = cluster_indices[decision_index]
        nodes = batch_nodes[cluster_index]
        routes = batch_routes[cluster_index]
        step_size = step_sizes[cluster_index]
        first_row_index = row_count
        node = nodes[node_index]
        worst_latency_s = find_worst_local_latency_s(nodes, routes, node_index)
        own_weight = compute_norm_weight(node, worst_latency_s, step_size)
        own_sensitivity = 0.0
        for route in routes[node.first_route : node.end_route]:
            sender_weight = compute_norm_weight(nodes[route.target], worst_latency_s, step_size)
            own_sensitivity += sender_weight * _compute_latency_fraction(nodes, routes[route.reverse])
        own_sensitivity = min(own_sensitivity, FEATURE_BOUND)
        state_rows[decision_index, LOCAL_STATE_WEIGHT] = own_weight
        state_rows[decision_index, LOCAL_STATE_SENSITIVITY] = own_sensitivity
        state_rows[decision_index, LOCAL_STATE_UTILISATION] = 3 * node.load / node.capacity - 2
        state_rows[decision_index, LOCAL_STATE_STEP_SIZE] = _encode_step_size(step_size)

        for outgoing_route_index in range(node.first_route + 1, node.end_route):
            outgoing_route = routes[outgoing_route_index]
            neighbour = nodes[outgoing_route.target]
            neighbour_local_route = routes[neighbour.first_route]
            neighbour_weight = compute_norm_weight(neighbour, worst_latency_s, step_size)
            # The deciding node observes only two senders of its neighbour: the neighbour and itself.
            neighbour_sensitivity = neighbour_weight * _compute_latency_fraction(nodes, neighbour_local_route)
            neighbour_sensitivity += own_weight * _compute_latency_fraction(nodes, outgoing_route)
            neighbour_sensitivity = min(neighbour_sensitivity, FEATURE_BOUND)
            for route_index in (outgoing_route_index, outgoing_route.reverse):
                if get_move_owner(routes, route_index) != node_index:
                    continue
                candidate_row = candidate_rows[row_count]
                if not _write_move_features(nodes, routes, route_index, step_size, candidate_row):
                    continue
                is_forwarding = route_index == outgoing_route_index
                source_weight = own_weight if is_forwarding else neighbour_weight
                target_weight = neighbour_weight if is_forwarding else own_weight
                source_sensitivity = own_sensitivity if is_forwarding else neighbour_sensitivity
                target_sensitivity = neighbour_sensitivity if is_forwarding else own_sensitivity
                observed_load = neighbour_local_route.flow + outgoing_route.flow
                candidate_row[LOCAL_IS_MOVE] = 1
                candidate_row[LOCAL_IS_FORWARDING] = is_forwarding
                candidate_row[LOCAL_SOURCE_WEIGHT] = source_weight
                candidate_row[LOCAL_TARGET_WEIGHT] = target_weight
                candidate_row[LOCAL_SOURCE_SENSITIVITY] = source_sensitivity
                candidate_row[LOCAL_TARGET_SENSITIVITY] = target_sensitivity
                candidate_row[LOCAL_SOURCE_COST_DECREASE] = (
                    source_sensitivity * candidate_row[MOVE_SOURCE_TIME_DECREASE]
                )
                candidate_row[LOCAL_TARGET_COST_INCREASE] = (
                    target_sensitivity * candidate_row[MOVE_TARGET_TIME_INCREASE]
                )
                candidate_row[LOCAL_REROUTING_COST] = (
                    source_weight * candidate_row[MOVE_SOURCE_REROUTING_COST]
                    + target_weight * candidate_row[MOVE_TARGET_REROUTING_COST]
                )
                candidate_row[LOCAL_NEIGHBOUR_UTILISATION] = 3 * neighbour.load / neighbour.capacity - 2
                candidate_row[LOCAL_THIRD_PARTY_LOAD_FRACTION] = 1 - observed_load / max(neighbour.load, 1e-300)
                route_indices[row_count] = route_index
                row_count += 1
        row_count += 1  # the stop action
        candidate_counts[decision_index] = row_count - first_row_index
    return state_rows, candidate_rows[:row_count], route_indices[:row_count], candidate_counts


@no_alloc_kernel
def _compute_latency_fraction(nodes: RecordArray, route: RecordArray) -> float:
    """Return the fraction of the source node's mean latency that is spent waiting or running at the route's target."""
    source_node = nodes[route.source]
    target_node = nodes[route.target]
    return (
        route.flow / source_node.admitted_rate * target_node.sojourn_time_s / source_node.latency_s
        if route.flow > 0
        else 0.0
    )


@no_alloc_kernel
def _encode_step_size(step_size: float) -> float:
    return float(np.sqrt(step_size) * 4 - 1)
