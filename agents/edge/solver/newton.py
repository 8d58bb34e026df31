"""The solver's inner optimiser: coordinate descent with Newton steps.

Each step moves part of a node's tasks from one of its routes to another. That node is the sender, and the targets of
the two routes are the receivers. A node's sojourn time is the time that a task spends queued and running there. A
node's latency is the mean of link delay plus sojourn time over the tasks that it sends, including those to itself.

The objective is `sum(node_weights * latency ** norm_order)`. With order 1 and the arrival rates as weights, this
minimises the mean latency. To minimise the worst latency, the order doubles in each stage. Each step divides the
latencies by the highest one that the step affects, not by the cluster's highest. A region far from the slowest node is
therefore balanced as well as if it were isolated.
"""

import numpy as np

from hwctl.core.jit.arrays import FloatArray, RecordArray, make_record_dtype
from hwctl.core.jit.kernel import kernel
from hwctl.domains.edge.queueing.model import NodeRates, Routes, compute_loads, compute_sojourn_time

RELAXATION_FACTOR = 1.7
"""The factor of successive over-relaxation. Overshooting each Newton step propagates a change along a chain faster."""
MAX_EAGER_ROUTES = 8
"""A node with more routes synchronises with its senders lazily, which keeps the cost of a sweep linear at a hub."""

STAGE_RECORD = make_record_dtype("log2_norm_order sweep_count", "barrier_weight")
"""One stage of a descent. `barrier_weight` scales the barrier that keeps each node's load under its limit."""
_ROUTE_RECORD = make_record_dtype("target reverse", "delay_s share")
"""`share` is a fraction of the source's admitted tasks."""
_NODE_RECORD = make_record_dtype(
    # `visit_count` is the number of steps that involved the node since it last synchronised with its senders.
    "first_route end_route visit_count",
    "service_rate workers service_scv max_load weight "
    # As a sender. `latency_s` is computed from the `propagated_time_s` of its receivers.
    "admitted_rate admitted_share latency_s "
    # As a receiver: the sojourn time including the barrier, and its derivatives with respect to the load.
    "barrier_scale_s load sojourn_time_s propagated_time_s first_derivative second_derivative "
    # Over its senders: the worst latency, and their gradient weights relative to it, summed by share and squared share.
    "worst_sender_latency_s weighted_share_sum weighted_squared_share_sum",
)


@kernel
def run_newton_descent(
    routes: Routes,
    rates: NodeRates,
    shares: FloatArray,
    utilisation_limits: FloatArray,
    node_weights: FloatArray,
    stages: RecordArray,
) -> FloatArray:
    """Lower a plan's latencies by Newton steps, each of which moves tasks between two routes of one node.

    Args:
        routes: The cluster's routes.
        rates: The arrival and service rates of the nodes.
        shares: The initial plan: for each route, the fraction of its source's tasks that take it.
        utilisation_limits: The upper bound on each node's utilisation, as a fraction of the node's capacity. The
            initial plan must keep every node strictly below its bound.
        node_weights: The weight of each node's term in the objective.
        stages: The stages of the descent, as `STAGE_RECORD` rows that run in order. Each row sets the number of sweeps
            over the nodes, the order of the latency norm and the weight of the barrier term.

    Returns:
        New shares, which respect the same limits and shed the same load.
    """
    nodes, route_records = _build_records(routes, rates, shares, utilisation_limits, node_weights)
    for stage in stages:
        _refresh_latencies(nodes, route_records, stage.barrier_weight)
        for _ in range(stage.sweep_count):
            _run_sweep(nodes, route_records, stage)
    improved_shares = shares.copy()
    for node in nodes:
        for route_index in range(node.first_route, node.end_route):
            if node.admitted_rate > 0:
                improved_shares[route_index] = route_records[route_index].share * node.admitted_share
    return improved_shares


@kernel
def _build_records(
    routes: Routes, rates: NodeRates, shares: FloatArray, utilisation_limits: FloatArray, node_weights: FloatArray
) -> tuple[RecordArray, RecordArray]:
    """Pack the inputs of `run_newton_descent` into an array of node records and an array of route records."""
    nodes: RecordArray = np.zeros(len(utilisation_limits), _NODE_RECORD)
    route_records: RecordArray = np.zeros(len(shares), _ROUTE_RECORD)
    loads = compute_loads(routes, rates.arrival_rate, shares)
    for node_index, node in enumerate(nodes):
        node.first_route = routes.first[node_index]
        node.end_route = routes.first[node_index + 1]
        node.admitted_share = shares[node.first_route : node.end_route].sum()
        node.admitted_rate = rates.arrival_rate[node_index] * node.admitted_share
        node.load = loads[node_index]
        node.service_rate = rates.service_rate[node_index]
        node.workers = rates.workers[node_index]
        node.service_scv = rates.service_scv[node_index]
        node.weight = node_weights[node_index]
        node.max_load = utilisation_limits[node_index] * node.service_rate * node.workers * rates.up[node_index]
        for route_index in range(node.first_route, node.end_route):
            route = route_records[route_index]
            route.target = routes.target[route_index]
            route.reverse = routes.reverse[route_index]
            route.delay_s = routes.delay_s[route_index]
            route.share = shares[route_index] / node.admitted_share if node.admitted_rate > 0 else 0.0
            # The barrier is scaled to the senders' mean service time. Otherwise a fast hub would fill so close to its
            # limit that no sender's share could be exchanged for another's.
            node.barrier_scale_s += 1 / rates.service_rate[route.target] / (node.end_route - node.first_route)
    return nodes, route_records


@kernel
def _refresh_latencies(nodes: RecordArray, routes: RecordArray, barrier_weight: float) -> None:
    """Recompute the `sojourn_time_s` (queueing plus service time) and `latency_s` of `nodes` in place.

    A node whose `max_load` is zero keeps its sojourn time. Each sojourn time includes a penalty for approaching
    `max_load`, which `barrier_weight` scales. Call this function whenever `barrier_weight` changes.
    """
    for node in nodes:
        if node.max_load > 0:
            _add_load(node, 0.0, barrier_weight)
        node.propagated_time_s = node.sojourn_time_s
        node.visit_count = len(routes)  # forces a synchronisation at the next visit
    for node in nodes:
        node.latency_s = 0
        for route_index in range(node.first_route, node.end_route):
            route = routes[route_index]
            node.latency_s += route.share * (nodes[route.target].sojourn_time_s + route.delay_s)


@kernel
def _run_sweep(nodes: RecordArray, routes: RecordArray, stage: RecordArray) -> None:
    """Run one pass of coordinate descent, updating the shares in `routes` and the loads and latencies in `nodes`.

    The pass visits each node that admits tasks. It pairs the node's most used route with each of its other routes, and
    moves tasks within each pair by one Newton step. It skips routes to nodes whose `max_load` is zero. `stage` is a
    `STAGE_RECORD`, which holds the parameters of the objective.
    """
    for sender in nodes:
        if sender.admitted_rate == 0:
            continue
        busiest_route_index = sender.first_route
        for route_index in range(sender.first_route + 1, sender.end_route):
            if routes[route_index].share > routes[busiest_route_index].share:
                busiest_route_index = route_index
        for route_index in range(sender.first_route, sender.end_route):
            old_route = routes[busiest_route_index]
            new_route = routes[route_index]
            old_receiver = nodes[old_route.target]
            new_receiver = nodes[new_route.target]
            if route_index == busiest_route_index or new_receiver.max_load == 0:
                continue
            for receiver in (old_receiver, new_receiver):
                receiver.visit_count += 1
                if receiver.visit_count * MAX_EAGER_ROUTES >= receiver.end_route - receiver.first_route:
                    _propagate_sojourn_time(receiver, nodes, routes)
                    _aggregate_sender_weights(receiver, nodes, routes, stage.log2_norm_order)
            moved_share = _compute_newton_step(
                sender, old_route, new_route, old_receiver, new_receiver, stage.log2_norm_order
            )
            if moved_share == 0:
                continue
            old_route.share -= moved_share
            new_route.share += moved_share
            sender.latency_s += moved_share * (
                new_receiver.propagated_time_s + new_route.delay_s - old_receiver.propagated_time_s - old_route.delay_s
            )
            moved_load = moved_share * sender.admitted_rate
            for receiver, load_change in ((old_receiver, -moved_load), (new_receiver, moved_load)):
                _add_load(receiver, load_change, stage.barrier_weight)
                if receiver.end_route - receiver.first_route <= MAX_EAGER_ROUTES:
                    _propagate_sojourn_time(receiver, nodes, routes)


@kernel
def _compute_newton_step(
    sender: RecordArray,
    old_route: RecordArray,
    new_route: RecordArray,
    old_receiver: RecordArray,
    new_receiver: RecordArray,
    log2_norm_order: int,
) -> float:
    """Return the fraction of `sender`'s tasks to move from `old_route` to `new_route`, by Newton's method.

    A negative result moves tasks in the opposite direction. Two limits apply to the step:

    - The node that gains tasks must stay below its `max_load`.
    - The highest latency among the affected nodes may rise by an estimated fraction of at most `2**-log2_norm_order`.
    """
    norm_order = 1 << log2_norm_order
    admitted_rate = sender.admitted_rate
    old_worst_latency_s = _estimate_worst_sender_latency_s(old_receiver)
    new_worst_latency_s = _estimate_worst_sender_latency_s(new_receiver)
    reference_latency_s = max(old_worst_latency_s, new_worst_latency_s, sender.latency_s)
    sender_weight = sender.weight * _compute_gradient_weight(sender.latency_s / reference_latency_s, log2_norm_order)
    old_weight = _compute_gradient_weight(old_worst_latency_s / reference_latency_s, log2_norm_order)
    new_weight = _compute_gradient_weight(new_worst_latency_s / reference_latency_s, log2_norm_order)

    # The changes in each receiver's sojourn time per unit of moved share, and the objective's sensitivity to them.
    old_decrease_s = admitted_rate * old_receiver.first_derivative
    new_increase_s = admitted_rate * new_receiver.first_derivative
    old_sensitivity = old_weight * old_receiver.weighted_share_sum
    new_sensitivity = new_weight * new_receiver.weighted_share_sum
    route_difference_s = (
        new_receiver.sojourn_time_s + new_route.delay_s - old_receiver.sojourn_time_s - old_route.delay_s
    )
    gradient = sender_weight * route_difference_s + new_sensitivity * new_increase_s - old_sensitivity * old_decrease_s
    if gradient >= 0 and new_route.share == 0:
        return 0.0

    sender_derivative_s = route_difference_s + new_route.share * new_increase_s - old_route.share * old_decrease_s
    # The squared-share sums of each receiver's other senders.
    old_other_senders_sum = max(
        old_weight * old_receiver.weighted_squared_share_sum - sender_weight * old_route.share**2, 0
    )
    new_other_senders_sum = max(
        new_weight * new_receiver.weighted_squared_share_sum - sender_weight * new_route.share**2, 0
    )
    squared_derivative_sum = (
        sender_weight * sender_derivative_s**2
        + old_other_senders_sum * old_decrease_s**2
        + new_other_senders_sum * new_increase_s**2
    )
    receiver_curvature = (
        old_sensitivity * old_receiver.second_derivative + new_sensitivity * new_receiver.second_derivative
    )
    curvature = (
        (norm_order - 1) / reference_latency_s * squared_derivative_sum
        + 2 * sender_weight * (old_decrease_s + new_increase_s)
        + admitted_rate**2 * receiver_curvature
    )
    share_step = RELAXATION_FACTOR * abs(gradient) / (curvature + 1e-300)

    # A trust region: Newton's method ignores a latency of negligible weight, so none may rise far above the reference.
    max_latency_s = reference_latency_s * (1 + 1 / norm_order)
    # The sender's latency is quadratic in the share, so it can rise even where its derivative is negative.
    slope_s = -sender_derivative_s * np.sign(gradient)
    slack_s = max_latency_s - sender.latency_s
    discriminant = slope_s**2 + 4 * (old_decrease_s + new_increase_s) * slack_s
    share_step = min(share_step, 2 * slack_s / (slope_s + np.sqrt(discriminant) + 1e-300))
    if gradient < 0:
        max_load_increase = _compute_max_load_increase(new_receiver, max_latency_s - new_worst_latency_s)
        return float(min(share_step, old_route.share, max_load_increase / admitted_rate))
    max_load_increase = _compute_max_load_increase(old_receiver, max_latency_s - old_worst_latency_s)
    return -float(min(share_step, new_route.share, max_load_increase / admitted_rate))


@kernel
def _compute_max_load_increase(node: RecordArray, slack_s: float) -> float:
    """Return the largest load, in tasks per second, that one Newton step may add to `node`.

    The result is the smaller of two limits:

    - The load that would raise `node.sojourn_time_s` by about `slack_s`, according to a second-order estimate.
    - Half of the node's spare capacity, `node.max_load - node.load`.
    """
    curvature_term = slack_s * node.second_derivative / (2 * node.first_derivative + 1e-300)
    latency_limited_load = slack_s / (node.first_derivative + curvature_term + 1e-300)
    capacity_limited_load = max(node.max_load * (1 - 1e-7) - node.load, 0.0) / 2
    return float(min(latency_limited_load, capacity_limited_load))


@kernel
def _estimate_worst_sender_latency_s(node: RecordArray) -> float:
    """Return an estimate of the worst latency among the nodes that send tasks to `node`.

    The estimate is the cached `node.worst_sender_latency_s`, corrected for the change in the node's sojourn time since
    the last `_propagate_sojourn_time`.
    """
    pending_time_s = node.sojourn_time_s - node.propagated_time_s
    correction_s = pending_time_s * node.weighted_squared_share_sum / max(node.weighted_share_sum, 1e-300)
    return float(node.worst_sender_latency_s + correction_s)


@kernel
def _compute_gradient_weight(latency_ratio: float, log2_norm_order: int) -> float:
    """Return `latency_ratio ** (2**log2_norm_order - 1)`, computed by repeated squaring.

    If an intermediate factor is below 1e-60, the result is 1e-120 instead. This avoids slow subnormal numbers.
    """
    gradient_weight = 1.0
    for _ in range(log2_norm_order):
        if latency_ratio < 1e-60:  # avoids subnormal numbers, which are slow
            return 1e-120
        gradient_weight *= latency_ratio
        latency_ratio *= latency_ratio
    return gradient_weight


@kernel
def _add_load(node: RecordArray, load_change: float, barrier_weight: float) -> None:
    """Add `load_change` to `node.load`, and update the node's sojourn time and its first and second derivatives.

    The derivatives are with respect to the load. All three values include a barrier term, scaled by `barrier_weight`,
    which grows without bound as the load approaches `node.max_load`.
    """
    node.load += load_change
    sojourn_time_s, first_derivative, second_derivative = compute_sojourn_time(
        node.load, node.service_rate, node.workers, node.service_scv
    )
    inverse_slack = 1 / (node.max_load - node.load)
    barrier_s = barrier_weight * node.max_load * node.barrier_scale_s * inverse_slack
    node.sojourn_time_s = sojourn_time_s + barrier_s
    node.first_derivative = first_derivative + barrier_s * inverse_slack
    node.second_derivative = second_derivative + 2 * barrier_s * inverse_slack**2


@kernel
def _propagate_sojourn_time(receiver: RecordArray, nodes: RecordArray, routes: RecordArray) -> None:
    """Update the latencies of the nodes that send tasks to `receiver`, after its sojourn time has changed."""
    if receiver.sojourn_time_s != receiver.propagated_time_s:
        pending_time_s = receiver.sojourn_time_s - receiver.propagated_time_s
        for route_index in range(receiver.first_route, receiver.end_route):
            route = routes[route_index]
            nodes[route.target].latency_s += routes[route.reverse].share * pending_time_s
        receiver.propagated_time_s = receiver.sojourn_time_s


@kernel
def _aggregate_sender_weights(
    receiver: RecordArray, nodes: RecordArray, routes: RecordArray, log2_norm_order: int
) -> None:
    """Recompute the statistics that `receiver` caches about the nodes that send tasks to it.

    These are the senders' worst latency, `sum(weight * share)` and `sum(weight * share**2)`. Here `share` is the
    fraction of a sender's tasks that go to `receiver`, and `weight` is proportional to the objective's derivative with
    respect to that sender's latency.
    """
    receiver.visit_count = 0
    receiver.worst_sender_latency_s = 0.0
    receiver.weighted_share_sum = 0.0
    receiver.weighted_squared_share_sum = 0.0
    for route_index in range(receiver.first_route, receiver.end_route):
        route = routes[route_index]
        if routes[route.reverse].share > 0:
            receiver.worst_sender_latency_s = max(receiver.worst_sender_latency_s, nodes[route.target].latency_s)
    for route_index in range(receiver.first_route, receiver.end_route):
        route = routes[route_index]
        share = routes[route.reverse].share
        if share > 0:
            sender = nodes[route.target]
            latency_ratio = sender.latency_s / receiver.worst_sender_latency_s
            gradient_weight = sender.weight * _compute_gradient_weight(latency_ratio, log2_norm_order)
            receiver.weighted_share_sum += gradient_weight * share
            receiver.weighted_squared_share_sum += gradient_weight * share**2
