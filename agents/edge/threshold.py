"""The agent `rule`: the threshold rule that Zheng et al. (2025) use as a baseline."""

from typing import override

from hwctl.core import options
from hwctl.core.agent import Agent
from hwctl.core.jit.arrays import FloatArray
from hwctl.core.jit.kernel import kernel
from hwctl.domains.edge.queueing.model import NodeRates, Routes, build_node_rates, compute_loads
from hwctl.domains.edge.queueing.plan_report import build_nominal_observation
from hwctl.domains.edge.queueing.route_table import RouteTable
from hwctl.domains.edge.types import Cluster, Observation, Plan

MAX_SWEEPS = 200


class Rule(Agent[Cluster, Observation, Plan]):
    """A threshold rule: a busy node forwards to its least loaded neighbour, and an idle node takes its tasks back."""

    class Options(options.Options, frozen=True):
        """The options of `rule`: the two utilisation thresholds, and the load that each transfer moves."""

        busy: options.Fraction = 0.7
        """The utilisation at or above which a node forwards tasks to its least loaded neighbour."""
        idle: options.Fraction = 0.3
        """The utilisation below which a node takes its tasks back from its most loaded neighbour."""
        move: options.Fraction = 0.03
        """The load of one move, as a fraction of the deciding node's capacity."""

    options: Options

    def __init__(self, options: Options, system: Cluster, seed: int) -> None:
        super().__init__(options, system, seed)
        self._route_table = RouteTable(system)
        self.act(build_nominal_observation(system))  # loads the kernel, so that a live cluster does not wait for that

    @override
    def act(self, observation: Observation) -> Plan:
        shares = self._route_table.encode_plan(observation.plan)
        _apply_threshold_rule(
            self._route_table.routes,
            build_node_rates(self.system, observation),
            shares,
            float(self.options.move),
            float(self.options.busy),
            float(self.options.idle),
            float(self.system.max_utilisation),
        )
        return self._route_table.decode_plan(shares)


@kernel
def _apply_threshold_rule(
    routes: Routes,
    rates: NodeRates,
    shares: FloatArray,
    move_fraction: float,
    busy_threshold: float,
    idle_threshold: float,
    max_utilisation: float,
) -> None:
    """Update `shares` in place, so that busy nodes forward more tasks and idle nodes forward fewer.

    Each sweep applies these rules to every node that has arrivals:

    - If the node's utilisation is at least `busy_threshold`, it moves load to its least utilised running neighbour.
      That neighbour's utilisation must be lower than the node's.
    - If the node's utilisation is below `idle_threshold`, it takes back load that it forwards. It takes that load from
      the most utilised of the receiving neighbours.

    A transfer is at most `move_fraction` of the node's capacity. It is skipped if its receiver would exceed
    `max_utilisation`. The function stops after a sweep that changes nothing, or after `MAX_SWEEPS` sweeps.
    """
    capacities = rates.service_rate * rates.workers
    utilisations = compute_loads(routes, rates.arrival_rate, shares) / capacities
    for _ in range(MAX_SWEEPS):
        has_changed = False
        for node_index in range(len(capacities)):
            is_busy = utilisations[node_index] >= busy_threshold
            if rates.arrival_rate[node_index] == 0 or not (is_busy or utilisations[node_index] < idle_threshold):
                continue
            local_route_index = best_route_index = routes.first[node_index]
            for route_index in range(local_route_index + 1, routes.first[node_index + 1]):
                utilisation_difference = (
                    utilisations[routes.target[route_index]] - utilisations[routes.target[best_route_index]]
                )
                if is_busy and rates.up[routes.target[route_index]] and utilisation_difference < 0:
                    best_route_index = route_index
                if (
                    not is_busy
                    and shares[route_index] > 0
                    and (best_route_index == local_route_index or utilisation_difference > 0)
                ):
                    best_route_index = route_index
            old_route_index = local_route_index if is_busy else best_route_index
            new_route_index = best_route_index if is_busy else local_route_index
            source_index = routes.target[old_route_index]
            target_index = routes.target[new_route_index]
            moved_share = min(
                move_fraction * capacities[node_index] / rates.arrival_rate[node_index], shares[old_route_index]
            )
            moved_load = moved_share * rates.arrival_rate[node_index]
            exceeds_max_utilisation = (
                utilisations[target_index] + moved_load / capacities[target_index] > max_utilisation
            )
            if best_route_index == local_route_index or moved_share <= 0 or exceeds_max_utilisation:
                continue
            if is_busy and shares[routes.reverse[best_route_index]] > 0:
                # Tasks never cross a link in both directions, so the neighbour's forwarded tasks are returned first.
                old_route_index = routes.reverse[best_route_index]
                new_route_index = routes.first[target_index]
                moved_share = min(moved_load / max(rates.arrival_rate[target_index], 1e-12), shares[old_route_index])
                moved_load = moved_share * rates.arrival_rate[target_index]
            shares[old_route_index] -= moved_share
            shares[new_route_index] += moved_share
            utilisations[source_index] -= moved_load / capacities[source_index]
            utilisations[target_index] += moved_load / capacities[target_index]
            has_changed = True
        if not has_changed:
            return
