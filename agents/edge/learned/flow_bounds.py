"""The first stage of TDB-EC: a network that predicts an upper bound on each route's net flow from the cluster's rates.

A route is one direction of a link. Its net flow is its flow minus that of the reverse route. A negative bound thus
requires a flow in the reverse direction, and the bounds of a link's two routes define a range.
"""

from collections.abc import Generator
from typing import TYPE_CHECKING

import numpy as np

from hwctl.agents.edge.solver.multistart import MultistartOptimiser
from hwctl.agents.learn.scorer_specs import FeatureCounts
from hwctl.core.budget import Budget
from hwctl.core.jit.arrays import FloatArray
from hwctl.core.training.problem import Choices
from hwctl.domains.edge.problem import LoadTransferProblem
from hwctl.domains.edge.queueing.model import compute_loads
from hwctl.domains.edge.queueing.overload import find_feasible_plan
from hwctl.domains.edge.training.random_clusters import ClusterModel

if TYPE_CHECKING:
    from torch import nn

FEATURE_HOP_COUNTS = (0, 1, 2, 4, 8)
"""The numbers of diffusion steps after which demand and capacity become features."""
_NODE_FEATURE_COUNT = 4 + 2 * len(FEATURE_HOP_COUNTS)
FEATURE_COUNTS = FeatureCounts(state=3, candidate=2 * _NODE_FEATURE_COUNT + 3)
"""The numbers of columns that `build_route_features` returns."""
BOUND_MARGIN = 0.1
"""The slack that is added to each bound, in flow scales, so that a narrow but wrong range still allows adjustment."""
BATCH_SIZE = 16
"""The number of clusters in one gradient update."""
BUFFER_SIZE = 20_000
"""The number of solved clusters that are kept as training data."""
UPDATES_PER_CLUSTER = 2
LEARNING_RATE = 3e-3
_FEATURE_BOUND = 5


def build_route_features(model: ClusterModel) -> Choices:
    """Return the input of the network that predicts flow bounds: a `Choices` with one candidate row per route.

    A row describes the route's delay, and the demand and capacity of its two nodes and their neighbourhoods.
    """
    routes, rates = model
    mean_capacity = rates.capacity.mean()
    relative_demand = rates.arrival_rate / mean_capacity
    relative_capacity = rates.capacity * np.maximum(rates.up, 0.01) / mean_capacity
    route_counts = np.diff(routes.first)
    node_columns = [
        np.log(np.minimum(route_counts, 12)) - 1,
        np.log(rates.workers) / 2,
        np.log1p(rates.service_scv),
        np.log(relative_capacity),
    ]
    cluster_features = [
        relative_demand.sum() / relative_capacity.sum(),
        (relative_demand / relative_capacity).max(),
        np.log(relative_capacity).std(),
    ]
    unit_shares = np.ones(len(routes.source))
    for hop_count in range(FEATURE_HOP_COUNTS[-1] + 1):
        if hop_count in FEATURE_HOP_COUNTS:
            utilisation_column = 3 * relative_demand / relative_capacity - 2
            spare_capacity_column = (
                np.arcsinh(12 * (relative_capacity - relative_demand) / np.maximum(route_counts, 4)) - 1
            )
            node_columns += [utilisation_column, spare_capacity_column]
        # One diffusion step: each node divides its demand and capacity equally among its routes.
        relative_demand = compute_loads(routes, relative_demand / route_counts, unit_shares)
        relative_capacity = compute_loads(routes, relative_capacity / route_counts, unit_shares)
    node_features = np.column_stack(node_columns)
    route_features = np.column_stack(
        [
            node_features[routes.source],
            node_features[routes.target],
            np.log(0.03 + routes.delay_s * rates.service_rate[routes.source]),  # the delay in service times
            np.log(0.03 + routes.delay_s * rates.service_rate[routes.target]),
            np.log(compute_flow_scales(model) / mean_capacity),
        ]
    )
    candidate_features = route_features.clip(-_FEATURE_BOUND, _FEATURE_BOUND).astype(np.float32)
    state_features = np.array([cluster_features], np.float32).clip(-_FEATURE_BOUND, _FEATURE_BOUND)
    return Choices(
        state_features, candidate_features, np.array([len(route_features)]), critic_features=state_features[:, :0]
    )


def compute_flow_scales(model: ClusterModel) -> FloatArray:
    """Return the unit in which each route's flow bound is predicted, in tasks per second.

    The unit is a fifth of the smaller capacity of the route's two nodes.
    """
    routes, rates = model
    return np.minimum(rates.capacity[routes.source], rates.capacity[routes.target]) / 5


def train_bound_network(
    network: nn.Module, problem: LoadTransferProblem, quantile: float, budget: Budget, seed: int
) -> Generator[int]:
    """Train `network` in place to predict a quantile of each route's net flow in an optimal plan.

    The training data are the `solver` agent's plans for clusters that are sampled from `problem`.

    Args:
        network: The network, which maps the result of `build_route_features` to a score for each route.
        problem: The problem from which clusters are sampled.
        quantile: The quantile of the net flow to predict, between 0 and 1.
        budget: The training budget. The learning rate decays linearly with `budget.fraction`.
        seed: The seed of the clusters and the minibatches.

    Yields:
        0 after each gradient update, because an update takes no environment steps.
    """
    import torch

    from hwctl.agents.learn.optimizer import FlatAdam

    rng = np.random.default_rng([seed, 1])
    optimiser = FlatAdam(network, LEARNING_RATE)
    training_samples: list[tuple[Choices, FloatArray]] = []
    while True:
        cluster_model = problem.sample_cluster(rng)
        routes, rates = cluster_model
        initial_plan = find_feasible_plan(routes, rates, problem.max_utilisation)
        shares = MultistartOptimiser(routes, "worst").optimise_shares(rates, initial_plan)
        flows = shares * rates.arrival_rate[routes.source]
        net_flows = flows - flows[routes.reverse]
        training_samples.append((build_route_features(cluster_model), net_flows / compute_flow_scales(cluster_model)))
        del training_samples[:-BUFFER_SIZE]
        for _ in range(UPDATES_PER_CLUSTER):
            minibatch = [
                training_samples[sample_index] for sample_index in rng.integers(len(training_samples), size=BATCH_SIZE)
            ]
            batch_inputs, batch_targets = zip(*minibatch, strict=True)
            residuals = (
                torch.from_numpy(np.concatenate(batch_targets)).float()
                - network(Choices.concatenate(batch_inputs)).scores
            )
            pinball_loss = torch.maximum(quantile * residuals, (quantile - 1) * residuals).mean()
            optimiser.step(pinball_loss, budget.fraction)
            yield 0
