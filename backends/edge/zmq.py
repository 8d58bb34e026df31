"""The `zmq` backend of the edge domain."""

from collections.abc import Mapping
from typing import Any, override

from hwctl.backends.controller.daemon_controller import DaemonController
from hwctl.backends.controller.report_collector import REPORT_TIMEOUT_S
from hwctl.backends.edge.node import SetPlan
from hwctl.backends.net.config import DaemonConfig, HandlerConfig
from hwctl.backends.net.daemon.node_metrics import NodeReport
from hwctl.backends.net.deployment.deployment import NodeDeployment
from hwctl.core.jit.arrays import FloatArray
from hwctl.domains.edge.backend import EdgeCluster
from hwctl.domains.edge.queueing.handler_estimation import HandlerRateEstimator
from hwctl.domains.edge.types import Observation, Plan
from hwctl.domains.tasks.workloads import EMULATED_HANDLER


class ZmqCluster(DaemonController[Observation, Plan], EdgeCluster):
    """The edge domain's `zmq` backend, which sends plans to live daemons over CURVE-encrypted ZeroMQ."""

    @override
    def make_safe(self) -> None:
        super().make_safe()
        self._io_thread.wait_until(lambda: all(future.done() for future in self._plan_futures), REPORT_TIMEOUT_S)

    @override
    def _install(self, share: FloatArray) -> None:
        plan = self._plan
        shed_for_s = 3 * self.cluster.period_s + REPORT_TIMEOUT_S
        self._plan_futures = []
        for node_id in self.ids:
            handler_shares = {handler_name: shares.get(node_id, {}) for handler_name, shares in plan.kinds.items()}
            command = SetPlan(plan.shares.get(node_id, {}), plan.shed.get(node_id, 0.0), shed_for_s, handler_shares)
            self._plan_futures.append(self._io_thread.send_command(node_id, command))

    @override
    def _open(self, seed: int) -> None:
        self._handler_rate_estimator = HandlerRateEstimator(self.cluster)
        super()._open(seed)

    @override
    def _get_live_estimates(self) -> dict[str, Any]:
        reports = [self._report_accumulator.latest_reports.get(node_index) for node_index in range(len(self.ids))]
        healthy_handler_names = [
            set(report.handlers) - set(report.failing_handlers) if report else set() for report in reports
        ]
        handler_estimates = self._handler_rate_estimator.update(
            self.meter.handler_counters, self.meter.nodes["watched_s"], healthy_handler_names
        )
        has_user_handlers = bool(handler_estimates.keys() - {EMULATED_HANDLER})
        estimates: dict[str, Any] = {"kinds": handler_estimates if has_user_handlers else {}}
        if self.options.addresses:
            estimates["delay_s"] = self._estimate_link_delays_s(reports)
        return estimates

    def _estimate_link_delays_s(self, reports: list[NodeReport | None]) -> list[float]:
        """Return the delay of each link in `cluster.links`, from the nodes' `reports`.

        A link's delay is the larger of the values that its two nodes report. If either node reports no value, the link
        counts as down, and its delay is `cluster.max_wait_s`.
        """
        peer_delays_s = {
            node_id: report.peer_delays_s if report else {} for node_id, report in zip(self.ids, reports, strict=True)
        }
        delays_s = []
        for link in self.cluster.links:
            forward_delay_s = peer_delays_s[link.a].get(link.b)
            reverse_delay_s = peer_delays_s[link.b].get(link.a)
            if forward_delay_s is None or reverse_delay_s is None:
                delays_s.append(self.cluster.max_wait_s)
            else:
                # The direction that carries tasks is timed with their payloads, and the other only with pings.
                delays_s.append(max(forward_delay_s, reverse_delay_s))
        return delays_s

    @property
    @override
    def _worker_counts(self) -> list[int]:
        return [node.workers for node in self.cluster.nodes]

    @override
    def _get_required_peers(self, node_id: str) -> set[str]:
        return self.layout.get_neighbours(node_id)

    @override
    def _build_emulated_payload(self, relative_work: float, relative_size: float) -> float:
        return relative_work

    @override
    def _build_node_deployments(self, addresses: Mapping[str, str]) -> dict[str, NodeDeployment]:
        are_daemons_local = not self.options.addresses
        deployments = {}
        for node in self.cluster.nodes:
            handlers: dict[str, str | HandlerConfig] = {}
            if not node.guessed and (are_daemons_local or self.options.should_generate_load):
                timeout_s = min(60 + 2000 / node.service_rate, 1e9)
                handlers[EMULATED_HANDLER] = HandlerConfig(
                    "hwctl.backends.edge.emulated:work", timeout_s, {"service_rate": node.service_rate}
                )
            daemon_config = DaemonConfig(
                domain="edge",
                id=node.id,
                listen=addresses[node.id],
                workers=node.workers,
                max_wait_s=self.cluster.max_wait_s,
                handlers=handlers,
            )
            deployments[node.id] = NodeDeployment(daemon_config, {})
        for link in self.cluster.links:
            emulated_delay_s = link.delay_s if are_daemons_local else 0.0
            deployments[link.a].peer_delays_s[link.b] = emulated_delay_s
            deployments[link.b].peer_delays_s[link.a] = emulated_delay_s
        return deployments
