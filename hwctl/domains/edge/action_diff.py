"""The distance between two routing plans, for replays and shadow runs."""

from typing import override

import numpy as np

from hwctl.core.jit.arrays import FloatArray
from hwctl.core.results.action_diff import NEGLIGIBLE_DIFFERENCE, ActionComparator, ActionDifference
from hwctl.domains.edge.queueing.route_table import RouteTable, remove_nodes
from hwctl.domains.edge.types import Cluster, Observation, Plan

_MIN_DISPLAYED_SHARE = 0.005
"""The smallest share that a plan's description lists. A smaller one would be formatted as 0%."""


class PlanComparator(ActionComparator[Observation, Plan]):
    """A comparator that measures the fraction of arriving tasks that two plans route differently.

    If `Observation.kinds` has rates for each handler (type of task), each handler is compared separately. The largest
    fraction is reported.
    """

    def __init__(self, system: Cluster) -> None:
        self._route_table = RouteTable(system)

    @override
    def compare(self, observation: Observation, recorded: Plan, proposed: Plan | None) -> ActionDifference:
        if proposed is None:
            proposed = observation.plan
        # These two calls raise ActionError for a plan that the backend would have rejected.
        self._route_table.encode_plan(proposed)
        self._route_table.validate_handler_shares(proposed)
        down_node_ids = {
            node_id for node_id, is_up in zip(self._route_table.ids, observation.up, strict=True) if not is_up
        }
        proposed = remove_nodes(proposed, down_node_ids)
        if not observation.kinds:
            return self._compute_difference(np.array(observation.arrival_rate), recorded, proposed, label_prefix="")
        return max(
            self._compute_difference(
                np.array(handler_estimates.arrival_rate),
                _get_handler_plan(recorded, handler_name),
                _get_handler_plan(proposed, handler_name),
                label_prefix=f"{handler_name} at ",
            )
            for handler_name, handler_estimates in observation.kinds.items()
        )

    def _compute_difference(
        self, arrival_rates: FloatArray, recorded_plan: Plan, proposed_plan: Plan, label_prefix: str
    ) -> ActionDifference:
        """Return the fraction of all arriving tasks that `recorded_plan` and `proposed_plan` route differently.

        The fraction is the mean total variation distance between the plans' routing probabilities at each node,
        weighted by `arrival_rates`. It is reported as 0 if it is at most `NEGLIGIBLE_DIFFERENCE`.

        Otherwise the result also describes both plans at the node with the most rerouted tasks. Each description
        starts with `label_prefix`.
        """
        share_differences = self._route_table.encode_plan(recorded_plan) - self._route_table.encode_plan(proposed_plan)
        local_route_indices = self._route_table.routes.first[:-1]
        route_differences = np.add.reduceat(np.abs(share_differences), local_route_indices)
        shed_differences = np.abs(np.add.reduceat(share_differences, local_route_indices))
        rerouted_rates = arrival_rates * (route_differences + shed_differences) / 2
        rerouted_fraction = float(rerouted_rates.sum() / (arrival_rates.sum() or 1))
        if rerouted_fraction <= NEGLIGIBLE_DIFFERENCE:
            return ActionDifference(0.0)
        node_id = self._route_table.ids[rerouted_rates.argmax()]
        return ActionDifference(
            rerouted_fraction,
            f"{label_prefix}{node_id}: {_format_node_shares(recorded_plan, node_id)}",
            f"{label_prefix}{node_id}: {_format_node_shares(proposed_plan, node_id)}",
        )


def _get_handler_plan(plan: Plan, handler_name: str) -> Plan:
    return Plan(plan.kinds[handler_name]) if handler_name in plan.kinds else plan


def _format_node_shares(plan: Plan, node_id: str) -> str:
    """Describe how `plan` routes the tasks of `node_id`, as in "50% here, 50% to b"."""
    shares_by_label = {f"to {neighbour_id}": share for neighbour_id, share in plan.shares.get(node_id, {}).items()}
    shares_by_label["shed"] = plan.shed.get(node_id, 0)
    shares_by_label = {"here": 1 - sum(shares_by_label.values())} | shares_by_label
    return ", ".join(
        f"{share:.0%} {label}" for label, share in shares_by_label.items() if share >= _MIN_DISPLAYED_SHARE
    )
