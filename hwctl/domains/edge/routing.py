"""The routing decision for one task. Daemons run it as Python, and the simulator compiles it as a kernel."""

from typing import Any

SHED = -1
"""The result of `choose_route` for a task that is rejected."""


def choose_route(
    shares: Any, targets: Any, is_reachable: Any, local_route: int, end_route: int, uniform_sample: float
) -> int:
    """Choose at random whether a node runs a task itself, forwards it to a neighbour, or rejects it.

    Args:
        shares: The probability of each route.
        targets: The index of each route's target node.
        is_reachable: Whether each node can receive tasks, by node index.
        local_route: The index of the node's first route, which runs the task locally.
        end_route: One more than the index of the node's last route.
        uniform_sample: A random number from 0 to 1.

    Returns:
        The index of the chosen route, or `local_route` if its target is unreachable. It is `SHED` if `uniform_sample`
        is not less than the sum of the node's shares.
    """
    for route_index in range(local_route, end_route):
        uniform_sample -= shares[route_index]
        if uniform_sample < 0:
            return route_index if is_reachable[targets[route_index]] else local_route
    return SHED
