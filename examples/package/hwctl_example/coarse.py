"""An example backend, which subclasses the edge simulator."""

from typing import override

import numpy as np

import hwctl
from hwctl.backends.edge.sim import SimCluster


class Coarse(SimCluster):
    """A simulated cluster that rounds each forwarded fraction of tasks down to a multiple of `1 / total_weight`.

    This models a load balancer that accepts only integer weights.
    """

    class Options(hwctl.Options, frozen=True):
        total_weight: int = 10
        """The sum of the weights of each node's routes."""

    @override
    def _install(self, share: np.ndarray) -> None:
        total_weight = self.options.total_weight
        routes = self.layout.routes
        rounded_share = np.floor(share * total_weight) / total_weight
        # Each node's first route is local execution, which receives the rounding remainder.
        local_route_indices = routes.first[:-1]
        rounded_share[local_route_indices] += np.bincount(routes.source, share - rounded_share)
        super()._install(rounded_share)
