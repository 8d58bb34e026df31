"""PSO-GA (Yao et al., 2021): particle swarm optimisation with a genetic algorithm's crossover and mutation."""

from typing import Annotated, NamedTuple, override

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from hwctl.agents.edge.balancer import WARMUP_CLUSTER, Balancer, BalancerOptions
from hwctl.core.budget import Budget
from hwctl.core.jit.arrays import FloatArray, IntArray, RecordArray
from hwctl.core.jit.kernel import kernel, no_alloc_kernel
from hwctl.core.options import Fraction, PositiveSeconds
from hwctl.domains.edge.queueing.model import NodeRates
from hwctl.domains.edge.queueing.overload import FeasiblePlan
from hwctl.domains.edge.queueing.plan_report import build_nominal_observation
from hwctl.domains.edge.training import load_transfers
from hwctl.domains.edge.training.load_transfers import NORM_ORDER_FACTOR, STEP_SIZES
from hwctl.domains.edge.types import Cluster

PAPER_ITERATIONS = 10_000
CROSSOVER_PROBABILITY = 0.2
"""The probability that a particle copies a range of links from the best position of another particle."""
_UPDATES_PER_CLOCK_CHECK = 100_000
"""The product of links, particles and iterations that is computed between two checks of the time budget."""
_INFEASIBLE_COST = 1e6
AccelerationCoefficient = Annotated[float, Meta(ge=0, le=4, description="a number from 0 to 4")]


class Swarm(NamedTuple):
    """The state of a particle swarm. Each array is indexed by particle.

    A particle's position is a candidate plan: a vector with the net flow along each link, in tasks per second.
    """

    positions: FloatArray
    velocities: FloatArray
    best_positions: FloatArray
    best_costs: FloatArray


class SwarmParameters(NamedTuple):
    """The PSO-GA options that control a particle's update, as a named tuple that can be passed to numba code."""

    inertia: float
    cognitive_coefficient: float
    social_coefficient: float
    mutation_probability: float


class PsoGa(Balancer):
    """A balancer that optimises the flows on all links by particle swarm optimisation with crossover and mutation."""

    class Options(BalancerOptions, frozen=True):
        """The options of `pso-ga`. Without `iterations` or `budget_s`, a search runs `PAPER_ITERATIONS` iterations."""

        iterations: Annotated[int, Meta(ge=1, description="an integer, 1 or more")] | None = None
        """The maximum number of iterations of one search."""
        budget_s: PositiveSeconds | None = None
        """The maximum duration of one search."""
        particles: Annotated[int, Meta(ge=2, le=10_000, description="an integer from 2 to 10,000")] = 100
        """The number of particles."""
        inertia: Fraction = 0.8
        """The fraction of its velocity that a particle keeps in each iteration."""
        own_pull: AccelerationCoefficient = 0.5
        """The cognitive coefficient c1: the acceleration towards the particle's best position."""
        swarm_pull: AccelerationCoefficient = 0.5
        """The social coefficient c2: the acceleration towards the swarm's best position."""
        mutation: Fraction = 0.05
        """The probability of a mutation, for each link of each particle in each iteration."""

    options: Options

    def __init__(self, options: Options, system: Cluster, seed: int) -> None:
        super().__init__(options, system, seed)
        self._rng = np.random.default_rng(seed)
        routes = self.route_table.routes
        self._link_route_indices = np.flatnonzero(routes.source < routes.target)
        """The index of one of the two routes of each link, which defines the link's positive direction."""
        if system is not WARMUP_CLUSTER:
            PsoGa(replace(options, iterations=1), WARMUP_CLUSTER, seed).act(build_nominal_observation(WARMUP_CLUSTER))

    @override
    def optimise_shares(self, rates: NodeRates, initial_plan: FeasiblePlan) -> FloatArray:
        flow_state = load_transfers.build_flow_state(self.route_table.routes, rates, initial_plan)
        initial_latency_s = load_transfers.update_latencies(*flow_state)
        if not len(self._link_route_indices) or initial_latency_s == 0:
            return initial_plan.shares
        link_route_records = flow_state.routes[self._link_route_indices]
        link_scales = np.minimum(
            rates.capacity[link_route_records["source"]], rates.capacity[link_route_records["target"]]
        )
        net_flows = link_route_records["flow"] - flow_state.routes["flow"][link_route_records["reverse"]]
        swarm = self._initialise_swarm(net_flows, link_scales)
        self._run_search(flow_state, link_scales, swarm)
        best_position = swarm.best_positions[swarm.best_costs.argmin()]
        is_feasible = _apply_position(*flow_state, self._link_route_indices, best_position) == 0
        if is_feasible and load_transfers.update_latencies(*flow_state) <= initial_latency_s:
            return flow_state.compute_shares(rates)
        return initial_plan.shares

    def _initialise_swarm(self, net_flows: FloatArray, link_scales: FloatArray) -> Swarm:
        """Return a swarm whose positions are `net_flows` plus Gaussian noise, with zero velocities.

        The noise's standard deviation rises from zero for the first particle to `0.3 * link_scales` for the last.
        """
        particle_count = self.options.particles
        noise_levels = np.linspace(0, 0.3, particle_count)[:, None]
        noise = self._rng.standard_normal((particle_count, len(net_flows)))
        positions = net_flows + noise_levels * link_scales * noise
        return Swarm(positions, np.zeros_like(positions), positions.copy(), np.empty(particle_count))

    def _run_search(self, flow_state: load_transfers.FlowState, link_scales: FloatArray, swarm: Swarm) -> None:
        """Run the particle swarm search, updating `swarm` in place and overwriting the flows in `flow_state`.

        The search stops after `options.iterations` iterations or `options.budget_s` seconds, whichever comes first.
        If neither option is set, it stops after `PAPER_ITERATIONS` iterations.

        A mutation of a link's flow is proportional to that link's entry in `link_scales`. Mutations become smaller as
        the search progresses.
        """
        options = self.options
        swarm_parameters = SwarmParameters(
            float(options.inertia), float(options.own_pull), float(options.swarm_pull), float(options.mutation)
        )
        default_iterations = np.inf if options.budget_s else PAPER_ITERATIONS
        max_iterations = options.iterations or default_iterations
        remaining_iteration_count = max_iterations
        time_budget = Budget(seconds=options.budget_s or np.inf)
        while remaining_iteration_count:
            progress_fraction = time_budget.fraction
            if progress_fraction >= 1:
                break
            if max_iterations < np.inf:
                progress_fraction = max(progress_fraction, 1 - remaining_iteration_count / max_iterations)
            step_size = STEP_SIZES[int(progress_fraction * len(STEP_SIZES))]
            iteration_count = int(
                min(remaining_iteration_count, max(_UPDATES_PER_CLOCK_CHECK // swarm.positions.size, 1))
            )
            _run_iterations(
                *flow_state,
                self._link_route_indices,
                link_scales,
                swarm,
                swarm_parameters,
                iteration_count,
                step_size,
                self._rng,
            )
            remaining_iteration_count -= iteration_count


@kernel
def _run_iterations(
    nodes: RecordArray,
    routes: RecordArray,
    link_route_indices: IntArray,
    link_scales: FloatArray,
    swarm: Swarm,
    swarm_parameters: SwarmParameters,
    iteration_count: int,
    step_size: float,
    rng: np.random.Generator,
) -> None:
    """Update `swarm` in place by `iteration_count` iterations of particle swarm optimisation.

    Each iteration moves every particle, applies random crossover and mutation, and records the best positions. The size
    of a mutation is proportional to `step_size`. `step_size` is also passed to the cost function, `_evaluate_position`.
    """
    positions, velocities, best_positions, best_costs = swarm
    link_count = len(link_route_indices)
    for particle_index, best_position in enumerate(best_positions):
        best_costs[particle_index] = _evaluate_position(nodes, routes, link_route_indices, best_position, step_size)
    best_particle_index = int(best_costs.argmin())
    for _ in range(iteration_count):
        for particle_index, position in enumerate(positions):
            velocity = velocities[particle_index]
            best_position = best_positions[particle_index]
            for link_index in range(link_count):
                cognitive_offset = best_position[link_index] - position[link_index]
                social_offset = best_positions[best_particle_index, link_index] - position[link_index]
                velocity[link_index] *= swarm_parameters.inertia
                velocity[link_index] += swarm_parameters.cognitive_coefficient * rng.random() * cognitive_offset
                velocity[link_index] += swarm_parameters.social_coefficient * rng.random() * social_offset
                position[link_index] += velocity[link_index]
            if rng.random() < CROSSOVER_PROBABILITY:
                parent_index = best_particle_index if rng.random() < 0.5 else int(rng.random() * len(best_positions))
                first_cut_index = int(rng.random() * link_count)
                second_cut_index = int(rng.random() * link_count)
                for link_index in range(
                    min(first_cut_index, second_cut_index), max(first_cut_index, second_cut_index) + 1
                ):
                    position[link_index] = best_positions[parent_index, link_index]
                    velocity[link_index] = 0
            for link_index in range(link_count):
                if rng.random() < swarm_parameters.mutation_probability:
                    mutation_scale = link_scales[link_index] * step_size * 0.03 ** rng.random()
                    position[link_index] += mutation_scale * rng.standard_normal()
            position_cost = _evaluate_position(nodes, routes, link_route_indices, position, step_size)
            if position_cost < best_costs[particle_index]:
                best_costs[particle_index] = position_cost
                best_position[:] = position
                if position_cost < best_costs[best_particle_index]:
                    best_particle_index = particle_index


@no_alloc_kernel
def _evaluate_position(
    nodes: RecordArray, routes: RecordArray, link_route_indices: IntArray, position: FloatArray, step_size: float
) -> float:
    """Write a particle's `position`, the net flow along each link, to `routes`, and evaluate the resulting plan.

    `position` is corrected in place, as in `_apply_position`.

    Returns:
        The plan's cost. A plan that overloads a node costs more than any feasible one. Otherwise the cost is based on a
        smooth maximum of the node latencies, which approaches the true maximum as `step_size` shrinks.
    """
    constraint_violation = _apply_position(nodes, routes, link_route_indices, position)
    if constraint_violation > 0:
        return _INFEASIBLE_COST + constraint_violation
    worst_latency_s = load_transfers.update_latencies(nodes, routes)
    weight_sum = 0.0
    for node in nodes:
        weight_sum += load_transfers.compute_norm_weight(node, worst_latency_s, step_size)
    smoothing_term = np.log(weight_sum) * step_size / NORM_ORDER_FACTOR
    return float(load_transfers.compute_plan_cost(nodes, worst_latency_s) + smoothing_term)


@no_alloc_kernel
def _apply_position(
    nodes: RecordArray, routes: RecordArray, link_route_indices: IntArray, position: FloatArray
) -> float:
    """Set the flows in `routes` from a particle's `position`, which holds the net flow along each link.

    A flow to a node whose `max_load` is zero is dropped. If a node would forward more tasks than it admits, its flows
    are scaled down. `position` is updated to match.

    Returns:
        The utilisation above each node's limit, summed over the nodes. It is 0 for a feasible plan.
    """
    for link_index, route_index in enumerate(link_route_indices):
        route = routes[route_index]
        route.flow = max(position[link_index], 0) if nodes[route.target].max_load > 0 else 0
        routes[route.reverse].flow = max(-position[link_index], 0) if nodes[route.source].max_load > 0 else 0
    for node in nodes:
        forwarded_rate = 0.0
        for route_index in range(node.first_route + 1, node.end_route):
            forwarded_rate += routes[route_index].flow
        routes[node.first_route].flow = max(node.admitted_rate - forwarded_rate, 0)
        if forwarded_rate > node.admitted_rate:
            for route_index in range(node.first_route + 1, node.end_route):
                routes[route_index].flow *= node.admitted_rate / forwarded_rate
    for link_index, route_index in enumerate(link_route_indices):
        position[link_index] = routes[route_index].flow - routes[routes[route_index].reverse].flow
    constraint_violation = 0.0
    for node in nodes:
        incoming_load = 0.0
        for route_index in range(node.first_route, node.end_route):
            incoming_load += routes[routes[route_index].reverse].flow
        constraint_violation += max(incoming_load - node.max_load * (1 + 1e-9), 0) / node.capacity
    return constraint_violation
