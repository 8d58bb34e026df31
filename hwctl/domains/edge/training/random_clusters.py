"""The distributions of random clusters on which agents are trained."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from hwctl.domains.edge import topology
from hwctl.domains.edge.queueing.model import NodeRates, Routes, build_node_rates, build_routes
from hwctl.domains.edge.queueing.plan_report import build_nominal_observation
from hwctl.domains.edge.types import Cluster, Link

NODE_COUNT = 15
MAX_LINK_COUNT = 30
_VARIATION_PROBABILITY = 0.3
"""The probability with which `sample_cluster` applies each of its variations."""


class ClusterModel(NamedTuple):
    """A cluster's routes and node rates as arrays, which are the inputs of the queueing model."""

    routes: Routes
    rates: NodeRates


def build_cluster_model(cluster: Cluster, demand_scale: float = 1.0) -> ClusterModel:
    """Convert `cluster` to arrays of routes and rates, with its arrival rates multiplied by `demand_scale`."""
    node_rates = build_node_rates(cluster, build_nominal_observation(cluster))
    return ClusterModel(build_routes(cluster), node_rates._replace(arrival_rate=demand_scale * node_rates.arrival_rate))


def sample_paper_cluster(rng: np.random.Generator) -> Cluster:
    """Return `NODE_COUNT` nodes with random positions and rates, linked by distance, as in Zheng et al. (2025)."""
    nodes = topology.sample_missing_rates(topology.sample_sites(NODE_COUNT, rng), rng)
    return Cluster(nodes, topology.derive_links(nodes, delay_range_s=(0.1, 0.2)))


def sample_cluster(rng: np.random.Generator) -> ClusterModel:
    """Sample a cluster as `sample_paper_cluster` does, then randomly vary its links, delays, capacities and demand."""

    def should_vary() -> bool:
        return rng.random() < _VARIATION_PROBABILITY

    cluster = sample_paper_cluster(rng)
    if should_vary():
        cluster = Cluster(cluster.nodes, _sample_links(cluster.ids, rng))
    routes, node_rates = build_cluster_model(cluster)
    arrival_rates = node_rates.arrival_rate
    worker_counts = node_rates.workers
    service_scv = node_rates.service_scv
    if should_vary():
        routes = routes._replace(delay_s=routes.delay_s * np.exp(rng.uniform(-8, 1.5)))
    hub_factors = np.maximum(np.diff(routes.first) / 4, 1) ** rng.uniform(0, 2)  # capacity grows with the degree
    capacities = node_rates.capacity * hub_factors
    if should_vary():
        size_factors = rng.lognormal(0, rng.uniform(0.3, 2), NODE_COUNT)
        arrival_rates = arrival_rates * size_factors
        capacities = capacities * size_factors
    if should_vary():
        worker_counts = np.exp2(rng.integers(0, rng.integers(2, 7), NODE_COUNT), dtype=float)
        service_scv = service_scv * rng.uniform(0, 3)
        arrival_rates = arrival_rates * worker_counts.mean()
        capacities = capacities * worker_counts.mean()
    if should_vary():
        demand_factors = rng.lognormal(0, rng.uniform(0, 0.8), NODE_COUNT)
        is_idle = rng.random(NODE_COUNT) <= 0.1
        demand_factors[is_idle] = 0
        arrival_rates = arrival_rates * demand_factors * rng.uniform(0.5, 1.4)
    return ClusterModel(
        routes, NodeRates(arrival_rates, capacities / worker_counts, worker_counts, service_scv, node_rates.up)
    )


def perturb_demand(model: ClusterModel, rng: np.random.Generator) -> ClusterModel:
    """Return `model` with lognormal noise on its arrival rates: one factor for the cluster, and one for each node."""
    demand_factors = rng.lognormal(0, 0.15) * rng.lognormal(0, 0.25, len(model.rates.up))
    return ClusterModel(model.routes, model.rates._replace(arrival_rate=model.rates.arrival_rate * demand_factors))


def _sample_links(node_ids: list[str], rng: np.random.Generator) -> list[Link]:
    """Return the links of a random graph, whose shape ranges from almost uniform to a star.

    Each node gets a lognormal weight. A pair's chance of being linked grows with the product of its two weights.
    """
    node_index_pairs = list(combinations(range(NODE_COUNT), 2))
    attachment_weights = rng.lognormal(0, rng.uniform(0, 3), NODE_COUNT)
    pair_weights = attachment_weights[np.array(node_index_pairs)].prod(axis=1)
    link_count = rng.integers(NODE_COUNT - 3, MAX_LINK_COUNT + 1)
    pair_indices = rng.choice(len(node_index_pairs), link_count, replace=False, p=pair_weights / pair_weights.sum())
    linked_pairs = [node_index_pairs[pair_index] for pair_index in pair_indices]
    return [
        Link(node_ids[first_index], node_ids[second_index], rng.uniform(0.02, 0.2))
        for first_index, second_index in linked_pairs
    ]
