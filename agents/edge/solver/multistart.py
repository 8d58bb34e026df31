"""The solver's outer search, which runs `run_newton_descent` several times to avoid local minima."""

from typing import Literal

import numpy as np

from hwctl.agents.edge.solver.newton import STAGE_RECORD, run_newton_descent
from hwctl.core.jit.arrays import FloatArray, IntArray, RecordArray
from hwctl.domains.edge.queueing.model import NodeRates, Routes, predict_latencies
from hwctl.domains.edge.queueing.overload import FeasiblePlan

BASE_SWEEP_COUNT = 14
"""The number of sweeps in each stage, for a mean degree of up to 3."""
ROUTE_PENALTY_FACTOR = 3.0
"""The delay that is added to disable a route, as a multiple of the latency of the route's source."""
REORDER_NODE_THRESHOLD = 2000
"""A cluster with more nodes is reordered for cache locality, which makes a search up to four times faster."""


class MultistartOptimiser:
    """An optimiser for the fraction of each node's tasks that takes each route.

    If `objective` is "mean", one Newton descent minimises the mean latency. If it is "worst", several descents minimise
    the highest node latency, and the best result is kept.
    """

    def __init__(self, routes: Routes, objective: Literal["worst", "mean"]) -> None:
        self._routes, self._node_order, self._route_order = _reorder_routes(routes)
        self._unordered_delays_s = routes.delay_s
        self._minimise_objective = self._minimise_mean_latency if objective == "mean" else self._minimise_worst_latency
        mean_degree = len(routes.target) / (len(routes.first) - 1) - 1
        sweep_count = round(BASE_SWEEP_COUNT * min(max(mean_degree / 3, 1), 8))  # a denser graph converges more slowly
        self._mean_latency_stages: RecordArray = np.array(
            [(0, 2 * sweep_count, 0.01 / 4**stage_index) for stage_index in range(7)], STAGE_RECORD
        )
        self._worst_latency_stages: RecordArray = np.array(
            [(stage_index, sweep_count, 0.01 / 4 ** min(stage_index, 6)) for stage_index in range(11)], STAGE_RECORD
        )

    def optimise_shares(self, rates: NodeRates, initial_plan: FeasiblePlan) -> FloatArray:
        """Search from `initial_plan`, and return the shares with the lowest latency found.

        Returns:
            For each route, the fraction of its source node's tasks that take it.
        """
        # The caller updates the delays in place when they are measured.
        self._routes.delay_s[:] = self._unordered_delays_s[self._route_order]
        reordered_rates = NodeRates._make(node_values[self._node_order] for node_values in rates)
        reordered_plan = FeasiblePlan(
            initial_plan.shares[self._route_order], initial_plan.utilisation_limits[self._node_order]
        )
        shares = np.empty_like(initial_plan.shares)
        shares[self._route_order] = self._minimise_objective(reordered_rates, reordered_plan)
        return shares

    def _minimise_mean_latency(self, rates: NodeRates, initial_plan: FeasiblePlan) -> FloatArray:
        # The mean latency is convex, so one descent finds its minimum.
        return run_newton_descent(self._routes, rates, *initial_plan, rates.arrival_rate, self._mean_latency_stages)

    def _minimise_worst_latency(self, rates: NodeRates, initial_plan: FeasiblePlan) -> FloatArray:
        # The worst latency has local minima. Take the best of two descents that start at different norm orders, and of
        # a third that starts from a perturbation of the better one.
        stages = self._worst_latency_stages
        node_weights = np.ones(len(rates.up))

        def run_stages(shares: FloatArray, selected_stages: RecordArray, routes: Routes = self._routes) -> FloatArray:
            utilisation_limits = initial_plan.utilisation_limits
            return run_newton_descent(routes, rates, shares, utilisation_limits, node_weights, selected_stages)

        def compute_worst_latency_s(shares: FloatArray) -> float:
            return predict_latencies(self._routes, rates, shares).worst_latency_s

        # The intermediate plan is a candidate too: at the highest norm orders, a saturated hub with thousands of links
        # does not converge.
        intermediate_shares = run_stages(initial_plan.shares, stages[:5])
        low_order_shares = run_stages(intermediate_shares, stages[5:])
        high_order_shares = run_stages(initial_plan.shares, stages[4:])
        best_shares = min(low_order_shares, high_order_shares, intermediate_shares, key=compute_worst_latency_s)
        perturbed_shares = run_stages(best_shares, stages[3:6], self._disable_dominant_route(rates, best_shares))
        return min(best_shares, run_stages(perturbed_shares, stages[6:]), key=compute_worst_latency_s)

    def _disable_dominant_route(self, rates: NodeRates, shares: FloatArray) -> Routes:
        """Return a copy of the routes with a large delay added to one route, so that the search avoids that route.

        The route's source is the node with the highest latency among the nodes that forward tasks. Of that node's
        routes to its neighbours, the one with the largest entry in `shares` is selected. The added delay is
        `ROUTE_PENALTY_FACTOR` times the node's latency. This perturbation lets the search escape a local minimum.
        """
        routes = self._routes
        source_latencies_s = predict_latencies(routes, rates, shares).latency_s[routes.source]
        forwarded_shares = shares * (routes.source != routes.target)
        dominant_route_index = np.lexsort((forwarded_shares, source_latencies_s * (forwarded_shares > 0)))[-1]
        delays_s = routes.delay_s.copy()
        delays_s[dominant_route_index] += ROUTE_PENALTY_FACTOR * source_latencies_s[dominant_route_index]
        return routes._replace(delay_s=delays_s)


def _reorder_routes(routes: Routes) -> tuple[Routes, IntArray, IntArray]:
    """Return a renumbered copy of `routes`, the original index of each node, and the original index of each route.

    If there are more than `REORDER_NODE_THRESHOLD` nodes, neighbouring nodes get nearby indices, which improves cache
    locality. Otherwise, the numbering is unchanged.
    """
    node_count = len(routes.first) - 1
    node_order = np.arange(node_count)
    if node_count > REORDER_NODE_THRESHOLD:
        from scipy.sparse import csgraph, csr_array  # slower to import than a small cluster is to plan

        adjacency_matrix = csr_array((np.ones(len(routes.target)), routes.target, routes.first))
        node_order[:] = csgraph.reverse_cuthill_mckee(adjacency_matrix, symmetric_mode=True)
    new_node_indices = np.argsort(node_order)
    route_order = np.argsort(new_node_indices[routes.source], kind="stable")
    source_node_indices = new_node_indices[routes.source[route_order]]
    reordered_routes = Routes(
        first=np.searchsorted(source_node_indices, np.arange(node_count + 1)),
        source=source_node_indices,
        target=new_node_indices[routes.target[route_order]],
        reverse=np.argsort(route_order)[routes.reverse[route_order]],
        delay_s=routes.delay_s[route_order],
    )
    return reordered_routes, node_order, route_order
