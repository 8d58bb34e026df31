"""The validation of plans, and their conversion to and from the queueing model's arrays of route shares."""

from collections.abc import Collection, Mapping
from numbers import Real

import numpy as np

from hwctl.core.errors import ActionError
from hwctl.core.jit.arrays import FloatArray
from hwctl.domains.edge.queueing.model import build_routes
from hwctl.domains.edge.types import Cluster, Plan

_MIN_SHARE = 1e-9
"""A share of at most this size is rounding error, and is treated as zero."""
_MAX_SHARE = 1 + 1e-6
"""The upper bound of a share, and of the sum of a node's shares, with a tolerance for rounding."""


class RouteTable:
    """A converter between a `Plan`, which uses node ids, and the array form that the queueing model uses.

    The array has one element (a share) for each route: the fraction of the source node's tasks that takes the route.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.ids = cluster.ids
        """The id of each node."""
        self.node_indices = {node_id: node_index for node_index, node_id in enumerate(self.ids)}
        """The index of each node, by id."""
        self.routes = build_routes(cluster)
        """The routes, which give the order of an array of shares."""
        index_pairs = zip(self.routes.source.tolist(), self.routes.target.tolist(), strict=True)
        self._route_ends = [
            (self.ids[source_index], self.ids[target_index]) for source_index, target_index in index_pairs
        ]
        self._route_indices = {end_ids: route_index for route_index, end_ids in enumerate(self._route_ends)}

    def get_neighbours(self, node: str) -> set[str]:
        """Return the ids of the nodes that have a link to the node whose id is `node`."""
        node_index = self.node_indices[node]
        local_route_index = self.routes.first[node_index]
        end_route_index = self.routes.first[node_index + 1]
        return {target_id for _, target_id in self._route_ends[local_route_index + 1 : end_route_index]}

    def encode_plan(self, plan: Plan) -> FloatArray:
        """Validate `plan`, and convert it to an array of the fraction of tasks (the share) that takes each route.

        Args:
            plan: The plan. Its `kinds` are ignored.

        Returns:
            The share of each route. If a node's shares sum to less than 1, it sheds the remainder.

        Raises:
            ActionError: `plan` is malformed, names an unknown node or link, has a share outside 0 to 1, or forwards
                and sheds more than all of a node's tasks.
        """
        if not isinstance(plan, Plan) or not isinstance(plan.shares, Mapping) or not isinstance(plan.shed, Mapping):
            raise ActionError(f"an edge action is a Plan of dictionaries, or None; got {str(plan)[:80]}")
        shares = np.zeros(len(self._route_ends))
        shares[self.routes.first[:-1]] = 1
        for node_id in dict.fromkeys([*plan.shares, *plan.shed]):
            if node_id not in self.node_indices:
                raise ActionError(f"the plan names {node_id!r}, which is not a node's id")
            neighbour_shares = plan.shares.get(node_id, {})
            if not isinstance(neighbour_shares, Mapping):
                raise ActionError(f'the plan\'s shares of "{node_id}" must map neighbour ids to numbers')
            non_local_share = _validate_share(plan.shed.get(node_id, 0.0), node_id)
            for neighbour_id, share in neighbour_shares.items():
                if neighbour_id == node_id or (node_id, neighbour_id) not in self._route_indices:
                    raise ActionError(
                        f'the plan forwards from "{node_id}" to {neighbour_id!r}, which is not its neighbour'
                    )
                non_local_share += _validate_share(share, node_id)
                shares[self._route_indices[node_id, neighbour_id]] = share
            if non_local_share > _MAX_SHARE:
                raise ActionError(
                    f'the plan forwards or sheds {non_local_share:.1%} of the tasks of "{node_id}"; '
                    "expected at most 100%"
                )
            shares[self._route_indices[node_id, node_id]] = (
                1 - non_local_share if non_local_share < 1 - _MIN_SHARE else 0
            )
        return shares

    def validate_handler_shares(self, plan: Plan) -> dict[str, dict[str, dict[str, float]]]:
        """Return a validated copy of `plan.kinds`, the forwarding fractions for each handler (type of task).

        Fractions of at most `_MIN_SHARE` are omitted.

        Raises:
            ActionError: `plan.kinds` is malformed, names an unknown node or link, or has an invalid fraction.
        """
        if not isinstance(plan.kinds, Mapping) or not all(isinstance(handler_name, str) for handler_name in plan.kinds):
            raise ActionError("the plan's kinds must map handler names to shares")
        return {
            handler_name: self.decode_plan(self.encode_plan(Plan(shares))).shares
            for handler_name, shares in plan.kinds.items()
        }

    def decode_plan(self, shares: FloatArray) -> Plan:
        """Convert `shares`, an array with one fraction per route, to a `Plan`. This is the inverse of `encode_plan`.

        Returns:
            The plan, without fractions of at most `_MIN_SHARE`. If a node's fractions sum to less than 1, the remainder
            is in `Plan.shed`.
        """
        forwarded_shares: dict[str, dict[str, float]] = {}
        for (source_id, target_id), share in zip(self._route_ends, shares.tolist(), strict=True):
            if share > _MIN_SHARE and source_id != target_id:
                forwarded_shares.setdefault(source_id, {})[target_id] = min(share, 1.0)
        unrouted_shares = (1 - np.add.reduceat(shares, self.routes.first[:-1])).tolist()
        shed_shares = {
            node_id: share for node_id, share in zip(self.ids, unrouted_shares, strict=True) if share > _MIN_SHARE
        }
        return Plan(forwarded_shares, shed_shares)


def remove_nodes(plan: Plan, node_ids: Collection[str]) -> Plan:
    """Return `plan` without the nodes in `node_ids`. Tasks that were forwarded to those nodes run locally instead."""
    remaining_shares = {
        node_id: {
            neighbour_id: share for neighbour_id, share in neighbour_shares.items() if neighbour_id not in node_ids
        }
        for node_id, neighbour_shares in plan.shares.items()
        if node_id not in node_ids
    }
    return Plan(
        shares={
            node_id: neighbour_shares for node_id, neighbour_shares in remaining_shares.items() if neighbour_shares
        },
        shed={node_id: share for node_id, share in plan.shed.items() if node_id not in node_ids},
        kinds={
            handler_name: remove_nodes(Plan(handler_shares), node_ids).shares
            for handler_name, handler_shares in plan.kinds.items()
        },
    )


def _validate_share(share: float, node_id: str) -> float:
    is_number = type(share) is float or isinstance(share, Real)  # the exact type check is the fast path
    if not is_number or not 0 <= share <= _MAX_SHARE:
        raise ActionError(f'the plan gives "{node_id}" a share of {share!r}; expected a number from 0 to 1')
    return share
