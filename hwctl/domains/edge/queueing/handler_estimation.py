"""Rate estimation for each handler (a type of task), because a node may be fast at one handler and lack another."""

from collections.abc import Container, Mapping, Sequence

from msgspec.structs import replace

from hwctl.core.jit.arrays import RecordArray
from hwctl.domains.edge.queueing.estimation import RateEstimator
from hwctl.domains.edge.types import Cluster, Kind


class HandlerRateEstimator:
    """An estimator of each node's arrival and service rates, separately for each handler (type of task).

    Unlike `RateEstimator`, it does not use the rates that the rig declares as a prior.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._estimators: dict[str, RateEstimator] = {}

    def update(
        self,
        handler_counters: Mapping[str, RecordArray],
        observed_s: RecordArray,
        available_handlers: Sequence[Container[str]],
    ) -> dict[str, Kind]:
        """Update the estimates with one period's `handler_counters`, and zero those counters in place.

        Args:
            handler_counters: For each handler name, an array with one record of task counters per node.
            observed_s: For each node, the seconds of the period that its counters cover.
            available_handlers: For each node, the names of the handlers that it can run. The node's service rate for
                any other handler is reported as None.

        Returns:
            The estimates, by handler name.
        """
        estimates_by_handler = {}
        for handler_name, node_counters in handler_counters.items():
            if handler_name not in self._estimators:
                unmeasured_nodes = [replace(node, arrival_rate=0, guessed=True) for node in self._cluster.nodes]
                self._estimators[handler_name] = RateEstimator(replace(self._cluster, nodes=unmeasured_nodes))
            node_counters["watched_s"] = observed_s
            estimates = self._estimators[handler_name].update(node_counters)
            node_counters.fill(0)
            service_rates = [
                service_rate if handler_name in node_handlers else None
                for service_rate, node_handlers in zip(estimates["service_rate"], available_handlers, strict=True)
            ]
            estimates_by_handler[handler_name] = Kind(
                estimates["arrival_rate"], estimates["arrival_error"], service_rates, estimates["service_error"]
            )
        return estimates_by_handler
