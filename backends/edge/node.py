"""The edge-specific part of a daemon, which routes tasks according to the controller's plan."""

import logging
import random
from typing import Annotated, NamedTuple, override

import msgspec
from msgspec import Meta, Struct

from hwctl.backends.net.config import DaemonConfig
from hwctl.backends.net.daemon.node_metrics import InstrumentedNode, NodeReport, ReportRequest
from hwctl.backends.net.daemon.task_queue import Job
from hwctl.backends.net.protocol.errors import Overloaded
from hwctl.domains.edge.routing import SHED, choose_route

log = logging.getLogger(__name__)
Share = Annotated[float, Meta(ge=0, le=1.001)]
_PLAN_LOG_INTERVAL_S = 60.0
_MIN_DISPLAYED_SHARE = 0.005
_LOCAL_ROUTE = 0


class SetPlan(Struct, tag=True, frozen=True):
    """A command that sets how one node routes its arriving tasks.

    It gives the fraction to forward to each peer, and the fraction to reject. The node runs the remainder itself.
    """

    shares: dict[str, Share]
    """The fraction of the node's arrivals to forward to each peer."""
    shed: Share
    """The fraction of the node's arrivals to reject."""
    shed_for_s: float
    """The duration for which `shed` applies, so that a dead controller cannot leave an idle node rejecting tasks."""
    handler_shares: dict[str, dict[str, Share]] = msgspec.field(default_factory=dict, name="kinds")
    """The shares that replace `shares` for particular handlers, by handler name. Their tasks are never shed."""


class _Routes(NamedTuple):
    """A node's routing table, in which `shares[i]` is the fraction of arriving tasks to send to `targets[i]`.

    The first target is the node itself. If the shares sum to less than 1, the remaining fraction is rejected.
    """

    shares: list[float]
    targets: list[str]

    @override
    def __str__(self) -> str:
        labels = ["here", *(f"to {peer_id}" for peer_id in self.targets[1:]), "shed"]
        shares = [*self.shares, 1 - sum(self.shares)]
        return ", ".join(
            f"{share:.0%} {label}" for share, label in zip(shares, labels, strict=True) if share > _MIN_DISPLAYED_SHARE
        )


_decode_command = msgspec.msgpack.Decoder(SetPlan | ReportRequest).decode


class EdgeNode(InstrumentedNode):
    """The state machine of an edge daemon, which runs, forwards or rejects tasks in the proportions of a `SetPlan`.

    Until the first plan arrives, it runs tasks locally whenever it can.

    Args:
        config: The daemon's configuration.
        now_s: The current monotonic time.
    """

    def __init__(self, config: DaemonConfig, now_s: float) -> None:
        super().__init__(config, now_s)
        self.random = random.Random()
        self._next_log_s = now_s
        # `choose_route` may pick any peer, because `_try_forward` checks availability afterwards.
        self._is_reachable_by_node_id = dict.fromkeys([config.id, *config.peers], True)
        self._set_plan(SetPlan({}, 0.0, 0.0), now_s)
        self._logged_policy = self.active_policy

    @override
    def route_task(self, job: Job, now_s: float) -> None:
        shares, target_ids = self._handler_routes.get(job.task.handler, self._default_routes)
        route_index = choose_route(
            shares, target_ids, self._is_reachable_by_node_id, _LOCAL_ROUTE, len(shares), self.random.random()
        )
        if route_index == SHED and now_s < self._shed_until_s:
            self.fail_task(job, Overloaded, "the cluster is overloaded, and the plan sheds this task", now_s)
        elif route_index in (SHED, _LOCAL_ROUTE) or not self._try_forward(job, target_ids[route_index], now_s):
            self.route_to_fallback(job, now_s)

    @override
    def handle_command(self, payload: bytes, now_s: float) -> NodeReport | None:
        command = _decode_command(payload)
        if isinstance(command, ReportRequest):
            return self.build_report(now_s)
        self._set_plan(command, now_s)
        if self.active_policy != self._logged_policy and now_s >= self._next_log_s:
            self._logged_policy = self.active_policy
            self._next_log_s = now_s + _PLAN_LOG_INTERVAL_S
            log.info("the plan is now: %s", self.active_policy)
        return None

    def _try_forward(self, job: Job, peer_id: str, now_s: float) -> bool:
        return self.peers[peer_id].can_serve(job.task.handler) and self.forward_to_peer(job, peer_id, now_s)

    def _set_plan(self, plan: SetPlan, now_s: float) -> None:
        self._default_routes = self._build_routes(plan.shares, plan.shed)
        self._handler_routes = {
            handler_name: self._build_routes(shares, 0.0) for handler_name, shares in plan.handler_shares.items()
        }
        self._shed_until_s = now_s + plan.shed_for_s if plan.shed else 0.0
        route_descriptions = [f"{handler_name}: {routes}" for handler_name, routes in self._handler_routes.items()]
        if plan.shares or plan.shed or not route_descriptions:
            route_descriptions.append(str(self._default_routes))
        self.active_policy = "; ".join(route_descriptions)

    def _build_routes(self, shares: dict[str, float], shed_fraction: float) -> _Routes:
        peer_shares = {peer_id: share for peer_id, share in shares.items() if peer_id in self.peers}
        local_share = 1 - shed_fraction - sum(peer_shares.values())
        return _Routes([local_share, *peer_shares.values()], [self.config.id, *peer_shares])
