"""A linear programme that routes the tasks of each handler (task type) separately, since service times differ by node.

The programme minimises the mean latency. By Little's law, that is proportional to the number of tasks on links, in
service and in queues. A queue's mean length is convex in the node's utilisation, so a piecewise-linear function
approximates it.
"""

from typing import Any, NamedTuple

import numpy as np

from hwctl.agents.edge.balancer import MIN_SERVICE_RATE_FRACTION, BalancerOptions
from hwctl.core.jit.arrays import FloatArray
from hwctl.domains.edge.queueing.model import NodeRates, Routes, compute_sojourn_time
from hwctl.domains.edge.queueing.route_table import RouteTable
from hwctl.domains.edge.types import Kind, Observation, Plan

_UTILISATION_BREAKPOINTS = (0, 0.15, 0.3, 0.4, 0.5, 0.58, 0.65, 0.71, 0.76, 0.8, 0.84, 0.87, 0.9, 0.93, 0.96, 0.99)
_OVER_CAP_PENALTY = 1e4
"""The cost, in waiting tasks, of one unit of utilisation above the cap."""
_UNASSIGNED_PENALTY = 1e6
"""The cost, in waiting tasks, of unassigned demand that equals the capacity of the slowest node."""
_INITIAL_PROBE_RATE = 1.0
"""The tasks per second that are sent to a node only to measure its service time, until it has run the handler."""
_STEADY_PROBE_RATE = 1 / 60
"""The tasks per second that are sent to a node only to measure its service time, after it has run the handler."""
_MAX_PROBE_SHARE = 0.25
"""The maximum fraction of a node's tasks of one handler that are used as probes."""
_MAX_PROBE_UTILISATION = 0.05
"""The maximum utilisation that one handler's probes add to a node."""
_MAX_PROBE_DELAY_S = 1
"""No probe is sent over a link with at least this delay."""
_MAX_DRAIN_UTILISATION = 0.3
"""The maximum utilisation that is reserved to drain a node's queue."""


class _QueueLengthSegments(NamedTuple):
    """A piecewise-linear approximation of each node's mean queue length as a function of its utilisation.

    Both arrays have the shape (nodes, segments).
    """

    widths: FloatArray
    """The utilisation that is available in the segment."""
    slopes: FloatArray
    """The cost, in waiting tasks, of each unit of that utilisation."""


def needs_handler_shares(observation: Observation) -> bool:
    """Return whether the tasks of each handler (task type) must be routed separately.

    The result is True in either of these cases:

    - More than one handler receives tasks.
    - A handler receives tasks, but a running node does not have that handler.
    """
    estimates_by_handler = _get_active_handlers(observation)
    is_handler_missing = any(
        is_up and service_rate is None
        for handler_estimates in estimates_by_handler.values()
        for is_up, service_rate in zip(observation.up, handler_estimates.service_rate, strict=True)
    )
    return is_handler_missing or len(estimates_by_handler) > 1


def plan_handler_shares(
    route_table: RouteTable,
    rates: NodeRates,
    max_utilisation: float,
    observation: Observation,
    options: BalancerOptions,
) -> Plan:
    """Plan how each node forwards the tasks of each handler (task type), so as to minimise the mean latency.

    The plan sheds no load. Tasks that no node can serve stay local, and are rejected only when the queue is full.

    Args:
        route_table: The routes along which nodes can forward tasks, with their delays.
        rates: The estimated arrival and service rates of each node, for all handlers combined.
        max_utilisation: The fraction of a node's capacity above which further load is penalised. It is not a hard
            limit.
        observation: The source of each handler's rate estimates, the queue lengths and the active plan.
        options: `options.caution` is the safety margin on the rates, in standard errors. `options.drain_s` is the time
            in which each node should run its queued tasks.

    Returns:
        A plan that sets only `kinds`, the shares by handler. If the linear programme has no solution, the active plan.
    """
    estimates_by_handler = _get_active_handlers(observation)
    routes = route_table.routes
    queue_lengths = np.array(observation.queue)
    # These arrays are indexed by handler and node. A missing handler's service rate becomes NaN.
    arrival_rates = np.array(
        [handler_estimates.arrival_rate for handler_estimates in estimates_by_handler.values()], float
    )
    arrival_rate_errors = np.array(
        [handler_estimates.arrival_error for handler_estimates in estimates_by_handler.values()], float
    )
    service_rates = np.array(
        [handler_estimates.service_rate for handler_estimates in estimates_by_handler.values()], float
    )
    service_rate_errors = np.array(
        [handler_estimates.service_error for handler_estimates in estimates_by_handler.values()], float
    )
    can_serve = rates.up & ~np.isnan(service_rates)
    is_unmeasured = service_rate_errors >= service_rates
    # Until probes have measured a node it counts as the slowest, since a node mistaken for an accelerator is flooded.
    slowest_service_rates = np.nan_to_num(service_rates, nan=1e9).min(axis=1, keepdims=True)
    service_rates = np.where(is_unmeasured, slowest_service_rates, service_rates)
    service_rates = np.maximum(
        service_rates - options.caution * service_rate_errors, MIN_SERVICE_RATE_FRACTION * service_rates
    )
    service_rates = np.nan_to_num(service_rates, nan=1.0)
    demand_rates = np.where(arrival_rates > 0, arrival_rates + options.caution * arrival_rate_errors, 0) * rates.up

    route_counts = np.diff(routes.first)
    probe_rates = np.minimum(
        np.where(is_unmeasured, _INITIAL_PROBE_RATE, _STEADY_PROBE_RATE),
        _MAX_PROBE_UTILISATION * service_rates * rates.workers / route_counts,
    )
    probe_rates *= can_serve & (queue_lengths == 0)
    min_flows = np.minimum(
        probe_rates[:, routes.target], (_MAX_PROBE_SHARE * demand_rates / route_counts)[:, routes.source]
    )
    min_flows *= routes.delay_s < _MAX_PROBE_DELAY_S
    max_flows = np.where(can_serve, np.inf, 0)[:, routes.target]

    drain_utilisations = np.minimum(queue_lengths / (options.drain_s * rates.capacity), _MAX_DRAIN_UTILISATION)
    queue_length_segments = _build_queue_length_segments(rates, max_utilisation, drain_utilisations)
    flows = _solve_min_cost_flows(
        routes, demand_rates, 1 / service_rates, rates.workers, min_flows, max_flows, queue_length_segments
    )
    if flows is None:
        return observation.plan
    shares = flows / np.maximum(demand_rates, 1e-12)[:, routes.source]
    shares /= np.maximum(np.add.reduceat(shares, routes.first[:-1], axis=1), 1)[:, routes.source]
    return Plan(
        kinds={
            handler_name: route_table.decode_plan(handler_shares).shares
            for handler_name, handler_shares in zip(estimates_by_handler, shares, strict=True)
        }
    )


def _get_active_handlers(observation: Observation) -> dict[str, Kind]:
    """Return the rate estimates by handler from `observation.kinds`, omitting the handlers that receive no tasks."""
    return {
        handler_name: handler_estimates
        for handler_name, handler_estimates in observation.kinds.items()
        if sum(handler_estimates.arrival_rate) > 1e-6
    }


def _solve_min_cost_flows(
    routes: Routes,
    demand_rates: FloatArray,
    service_times_s: FloatArray,
    worker_counts: FloatArray,
    min_flows: FloatArray,
    max_flows: FloatArray,
    segments: _QueueLengthSegments,
) -> FloatArray | None:
    """Solve the linear programme that assigns `demand_rates` to routes, minimising the mean number of unfinished tasks.

    There are three groups of variables:

    - the flow of each handler on each route, between `min_flows` and `max_flows`;
    - the unassigned demand, which has a high cost;
    - the part of each node's utilisation that falls in each of its `segments`.

    For each handler and node, the outgoing flows and the unassigned demand must sum to the entry in `demand_rates`. For
    each node, the parts must sum to the utilisation that the incoming flows cause.

    Returns:
        The flows by handler and route, or None if no solution is found.
    """
    from scipy import optimize, sparse  # as slow to import as most plans are to compute

    node_count = len(worker_counts)
    utilisation_per_flow = (service_times_s / worker_counts)[:, routes.target]
    flow_count = utilisation_per_flow.size
    flow_indices = np.arange(flow_count)
    handler_indices, route_indices = np.divmod(flow_indices, len(routes.target))
    demand_indices = handler_indices * node_count + routes.source[route_indices]
    outflow_matrix = sparse.coo_array((np.ones(flow_count), (demand_indices, flow_indices)))
    utilisation_matrix = sparse.coo_array((utilisation_per_flow.ravel(), (routes.target[route_indices], flow_indices)))
    segment_sum_matrix = sparse.kron(sparse.eye_array(node_count), np.ones((1, segments.widths.shape[1])))
    equality_blocks: Any = [
        [outflow_matrix, sparse.eye_array(demand_rates.size), None],
        [utilisation_matrix, None, -segment_sum_matrix],
    ]
    flow_costs = service_times_s[:, routes.target] + routes.delay_s
    unassigned_costs = np.full(demand_rates.size, _UNASSIGNED_PENALTY * utilisation_per_flow.max())
    lower_bounds = np.concatenate([min_flows, np.zeros(demand_rates.size), np.zeros(segments.widths.size)], axis=None)
    upper_bounds = np.concatenate([max_flows, np.full(demand_rates.size, np.inf), segments.widths], axis=None)
    solution = optimize.linprog(
        np.concatenate([flow_costs, unassigned_costs, segments.slopes], axis=None),
        A_eq=sparse.block_array(equality_blocks),
        b_eq=np.append(demand_rates, np.zeros(node_count)),
        bounds=np.c_[lower_bounds, upper_bounds],
    )
    return None if solution.x is None else solution.x[:flow_count].reshape(utilisation_per_flow.shape)


def _build_queue_length_segments(
    rates: NodeRates, max_utilisation: float, reserved_utilisations: FloatArray
) -> _QueueLengthSegments:
    """Return a piecewise-linear approximation of each node's mean queue length as a function of its utilisation.

    The segments of node `i` start at the utilisation `reserved_utilisations[i]`, which reserves that fraction of the
    node's capacity. `_OVER_CAP_PENALTY` is added to the slope of each segment above `max_utilisation`.
    """
    utilisation_breakpoints = np.unique([*_UTILISATION_BREAKPOINTS, min(max_utilisation, _UTILISATION_BREAKPOINTS[-1])])
    queue_lengths = [
        [_compute_mean_queue_length(utilisation, worker_count, service_scv) for utilisation in utilisation_breakpoints]
        for worker_count, service_scv in zip(rates.workers, rates.service_scv, strict=True)
    ]
    slopes = np.diff(queue_lengths) / np.diff(utilisation_breakpoints) + _OVER_CAP_PENALTY * (
        utilisation_breakpoints[:-1] >= max_utilisation
    )
    return _QueueLengthSegments(np.diff(np.maximum(utilisation_breakpoints, reserved_utilisations[:, None])), slopes)


def _compute_mean_queue_length(utilisation: float, worker_count: float, service_scv: float) -> float:
    # Little's law, with the mean service time as the unit of time.
    offered_load = utilisation * worker_count
    sojourn_time, _, _ = compute_sojourn_time(offered_load, 1.0, worker_count, service_scv)
    return offered_load * (sojourn_time - 1)
