"""The report of `hwctl edge plan`: an agent's plan for known rates, with the queueing model's predictions."""

import math
from time import perf_counter
from typing import Any

from msgspec import Struct, field

from hwctl.core.agent import Agent
from hwctl.core.loop import call_agent
from hwctl.domains.edge.queueing.model import build_node_rates, predict_latencies
from hwctl.domains.edge.queueing.overload import find_feasible_plan
from hwctl.domains.edge.queueing.route_table import RouteTable
from hwctl.domains.edge.types import Cluster, Observation, Plan


class Flow(Struct, frozen=True):
    """The rate at which a plan forwards tasks from one node to a neighbour."""

    source: str = field(name="from")
    """The id of the node that forwards the tasks. Its JSON key is `from`."""
    target: str = field(name="to")
    """The id of the node that serves them. Its JSON key is `to`."""
    rate: float
    """The forwarded tasks per second."""


class ShedLoad(Struct, frozen=True):
    """The rate at which a plan makes one node reject its arriving tasks."""

    node: str
    """The node's id."""
    rate: float
    """The rejected tasks per second."""


class NodeReport(Struct, frozen=True):
    """One node's arrival rate and capacity, with its predicted utilisation and latency under a plan."""

    id: str
    """The node's id."""
    arrival_rate: float
    """The tasks per second that arrive at the node."""
    capacity: float
    """The tasks per second that its workers can complete together."""
    utilisation: float
    """The load that the plan assigns to the node, divided by `capacity`."""
    latency_s: float | None
    """The mean latency of its admitted tasks in seconds: 0 if it has none, and None if the latency is unbounded."""


class PlanReport(Struct, frozen=True):
    """A plan's flows, its shed load, and the predicted latencies of the admitted tasks."""

    worst_node_latency_s: float | None
    """The highest mean latency of any node in seconds, or None if a queue grows without bound."""
    mean_latency_s: float | None
    """The mean latency of all admitted tasks in seconds, or None if a queue grows without bound."""
    peak_utilisation: float
    """The highest utilisation of any node."""
    flows: list[Flow]
    """The tasks that the plan forwards."""
    shed: list[ShedLoad]
    """The tasks that the plan rejects."""
    decision_s: float
    """The time in seconds that the agent took to compute the plan."""
    max_utilisation: float
    """The cluster's utilisation cap."""
    least_shed_rate: float
    """The minimum tasks per second that a stable plan must shed, whether or not this plan does."""
    nodes: list[NodeReport]
    """The predictions for each node, in the order of the cluster's nodes."""


def build_nominal_observation(cluster: Cluster) -> Observation:
    """Return an observation of the rates that `cluster` declares, with every node up, no queues and no forwarding."""
    node_count = len(cluster.nodes)
    return Observation(
        up=[True] * node_count,
        arrival_rate=[node.arrival_rate for node in cluster.nodes],
        arrival_error=[0.0] * node_count,
        service_rate=[node.service_rate for node in cluster.nodes],
        service_error=[0.0] * node_count,
        service_scv=[cluster.service_scv] * node_count,
        queue=[0] * node_count,
        latency_s=[None] * node_count,
        plan=Plan(),
    )


def evaluate_plan(cluster: Cluster, agent: Agent[Any, Observation, Plan]) -> PlanReport:
    """Ask `agent` for one plan for the rates that `cluster` declares, and report the plan's predicted latencies."""
    observation = build_nominal_observation(cluster)
    route_table = RouteTable(cluster)
    start_time_s = perf_counter()
    action = call_agent(agent.act, observation, 1)
    decision_s = perf_counter() - start_time_s

    route_shares = route_table.encode_plan(Plan() if action is None else action)
    plan = route_table.decode_plan(route_shares)
    node_rates = build_node_rates(cluster, observation)
    prediction = predict_latencies(route_table.routes, node_rates, route_shares)
    feasible_plan = find_feasible_plan(route_table.routes, node_rates, cluster.max_utilisation)
    min_shed_shares = route_table.decode_plan(feasible_plan.shares).shed
    arrival_rates = dict(zip(route_table.ids, observation.arrival_rate, strict=True))
    flows = [
        Flow(node_id, neighbour_id, share * arrival_rates[node_id])
        for node_id, neighbour_shares in plan.shares.items()
        for neighbour_id, share in neighbour_shares.items()
    ]
    node_report_fields = zip(
        route_table.ids,
        observation.arrival_rate,
        node_rates.capacity.tolist(),
        prediction.utilisation.tolist(),
        map(_replace_non_finite, prediction.latency_s.tolist()),
        strict=True,
    )
    return PlanReport(
        worst_node_latency_s=_replace_non_finite(prediction.worst_latency_s),
        mean_latency_s=_replace_non_finite(prediction.mean_latency_s),
        peak_utilisation=float(prediction.utilisation.max()),
        flows=flows,
        shed=[ShedLoad(node_id, share * arrival_rates[node_id]) for node_id, share in plan.shed.items()],
        decision_s=decision_s,
        max_utilisation=cluster.max_utilisation,
        least_shed_rate=math.fsum(share * arrival_rates[node_id] for node_id, share in min_shed_shares.items()),
        nodes=[NodeReport(*report_fields) for report_fields in node_report_fields],
    )


def _replace_non_finite(latency_s: float) -> float | None:
    return latency_s if math.isfinite(latency_s) else None
