"""The queueing model, which predicts the latencies of a routing plan at given arrival and service rates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hwctl.core.jit.arrays import BoolArray, FloatArray, IntArray
from hwctl.core.jit.kernel import kernel
from hwctl.domains.edge.types import Cluster, Observation


class Routes(NamedTuple):
    """The routes that a task can take, in compressed sparse row form.

    A route leads from the node where a task arrives (the source) to the node that runs it (the target). Node `i` is the
    source of the routes in `range(first[i], first[i + 1])`. The first of these is its local route, whose target is the
    node itself. The others lead to its neighbours.

    In array form, a plan holds the fraction (share) of the source's tasks that takes each route. If a node's shares sum
    to less than 1, the node rejects the remaining tasks.
    """

    first: IntArray
    """The index of each node's local route, followed by the number of routes."""
    source: IntArray
    """The index of the node at which each route's tasks arrive."""
    target: IntArray
    """The index of the node that serves each route's tasks."""
    reverse: IntArray
    """For each route, the index of the route in the opposite direction. A local route is its own reverse."""
    delay_s: FloatArray
    """The round-trip delay of each route in seconds, which is 0 for a local route."""


class NodeRates(NamedTuple):
    """The queueing parameters of each node, with rates in tasks per second."""

    arrival_rate: FloatArray
    service_rate: FloatArray
    """The service rate of one worker."""
    workers: FloatArray
    service_scv: FloatArray
    """The squared coefficient of variation of service times."""
    up: BoolArray

    @property
    def capacity(self) -> FloatArray:
        """The total service rate of each node's workers."""
        return self.service_rate * self.workers


class Prediction(NamedTuple):
    """The predicted steady-state latency, utilisation and admitted task rate of each node under a routing plan."""

    latency_s: FloatArray
    """The mean latency of the node's admitted tasks: 0 if it has none, and infinite if any go to a saturated node."""
    utilisation: FloatArray
    """The node's load divided by its capacity."""
    admitted_rate: FloatArray
    """The tasks per second that arrive at the node and are not shed."""

    @property
    def worst_latency_s(self) -> float:
        """The highest mean latency of any node."""
        return float(self.latency_s.max())

    @property
    def mean_latency_s(self) -> float:
        """The mean latency of all admitted tasks, or 0 if there are none."""
        total_admitted_rate = self.admitted_rate.sum()
        return float(self.latency_s @ self.admitted_rate / total_admitted_rate) if total_admitted_rate else 0.0


def build_routes(cluster: Cluster, measured_delays_s: Sequence[float] = ()) -> Routes:
    """Return the routes of `cluster`: one from each node to itself, and one in each direction of each link.

    If `measured_delays_s` is not empty, it replaces the link delays that `cluster` declares.
    """
    node_indices = {node_id: node_index for node_index, node_id in enumerate(cluster.ids)}
    node_count = len(node_indices)
    all_node_indices = np.arange(node_count)
    link_ends = [(node_indices[link.a], node_indices[link.b]) for link in cluster.links]
    link_end_indices = np.array(link_ends, np.int64).reshape(-1, 2)
    link_delays_s = measured_delays_s or [link.delay_s for link in cluster.links]
    # Before sorting, the local routes come first, followed by the two directions of each link as adjacent pairs.
    source_indices = np.append(all_node_indices, link_end_indices)
    target_indices = np.append(all_node_indices, link_end_indices[:, ::-1])
    route_delays_s = np.append(np.zeros(node_count), np.repeat(link_delays_s, 2))
    reverse_route_indices = np.append(all_node_indices, node_count + (np.arange(link_end_indices.size) ^ 1))
    sort_order = np.argsort(source_indices, kind="stable")
    first_route_indices = np.searchsorted(source_indices[sort_order], np.arange(node_count + 1))
    return Routes(
        first_route_indices,
        source_indices[sort_order],
        target_indices[sort_order],
        np.argsort(sort_order)[reverse_route_indices[sort_order]],
        route_delays_s[sort_order],
    )


def build_node_rates(cluster: Cluster, observation: Observation) -> NodeRates:
    """Return each node's queueing parameters: its rates from `observation`, and its worker count from `cluster`.

    A node that is down gets an arrival rate of 0.
    """
    is_up = np.array(observation.up)
    return NodeRates(
        arrival_rate=np.array(observation.arrival_rate, float) * is_up,
        service_rate=np.array(observation.service_rate, float),
        workers=np.array([node.workers for node in cluster.nodes], float),
        service_scv=np.array(observation.service_scv, float),
        up=is_up,
    )


@kernel
def compute_sojourn_time(
    load: float, service_rate: float, workers: float, service_scv: float
) -> tuple[float, float, float]:
    """Compute the mean sojourn time (waiting plus service) of an M/G/c queue by Sakasegawa's approximation.

    The formula is exact for one worker. For an M/M/1 queue, it reduces to `1 / (service_rate - load)`.

    Args:
        load: The tasks per second that the node serves.
        service_rate: The tasks per second that one worker completes.
        workers: The number of workers.
        service_scv: The squared coefficient of variation of service times.

    Returns:
        The sojourn time in seconds, and its first and second derivatives with respect to `load`. All three are
        infinite if the node is saturated.
    """
    capacity = service_rate * workers
    if load >= capacity:
        return np.inf, np.inf, np.inf
    utilisation = max(load / capacity, 1e-12)
    idle_fraction = 1 - utilisation
    exponent = np.sqrt(2 * (workers + 1)) - 1
    utilisation_term = utilisation if workers == 1 else utilisation**exponent
    wait_s = (1 + service_scv) / (2 * capacity) * utilisation_term / idle_fraction
    # These two are derivatives with respect to the utilisation.
    first_derivative = wait_s * (exponent / utilisation + 1 / idle_fraction)
    second_derivative = wait_s * (
        exponent * (exponent - 1) / utilisation**2 + 2 * exponent / (utilisation * idle_fraction) + 2 / idle_fraction**2
    )
    return 1 / service_rate + wait_s, first_derivative / capacity, second_derivative / capacity**2


@kernel
def compute_loads(routes: Routes, arrival_rates: FloatArray, shares: FloatArray) -> FloatArray:
    """Return the tasks per second that each node serves under a routing plan.

    `shares` holds, for each route, the fraction of the source node's arrivals that takes the route.
    """
    loads = np.zeros(len(arrival_rates))
    for route_index in range(len(shares)):
        loads[routes.target[route_index]] += arrival_rates[routes.source[route_index]] * shares[route_index]
    return loads


@kernel
def predict_latencies(routes: Routes, rates: NodeRates, shares: FloatArray) -> Prediction:
    """Return each node's predicted steady-state latency and utilisation under a routing plan.

    `shares` holds, for each route, the fraction of the source node's arrivals that takes the route.
    """
    loads = compute_loads(routes, rates.arrival_rate, shares)
    node_count = len(loads)
    sojourn_times_s = np.empty(node_count)
    utilisations = np.empty(node_count)
    for node_index in range(node_count):
        service_rate = rates.service_rate[node_index]
        worker_count = rates.workers[node_index]
        sojourn_times_s[node_index], _, _ = compute_sojourn_time(
            loads[node_index], service_rate, worker_count, rates.service_scv[node_index]
        )
        utilisations[node_index] = loads[node_index] / (service_rate * worker_count)
    latencies_s = np.zeros(node_count)
    admitted_rates = np.zeros(node_count)
    for node_index in range(node_count):
        for route_index in range(routes.first[node_index], routes.first[node_index + 1]):
            flow_rate = rates.arrival_rate[node_index] * shares[route_index]
            if flow_rate > 0:
                admitted_rates[node_index] += flow_rate
                latencies_s[node_index] += flow_rate * (
                    sojourn_times_s[routes.target[route_index]] + routes.delay_s[route_index]
                )
        if admitted_rates[node_index] > 0:
            latencies_s[node_index] /= admitted_rates[node_index]
    return Prediction(latencies_s, utilisations, admitted_rates)
