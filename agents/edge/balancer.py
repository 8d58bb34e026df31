"""The base class of the edge agents that search for an optimal plan.

The base class adds safety margins to the estimated rates, avoids insignificant plan changes, and sheds excess load.
"""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, override

import numpy as np
from msgspec import Meta

from hwctl.core import options
from hwctl.core.agent import Agent
from hwctl.core.jit.arrays import BoolArray, FloatArray
from hwctl.domains.edge.queueing.model import NodeRates, Prediction, build_node_rates, build_routes, predict_latencies
from hwctl.domains.edge.queueing.overload import FeasiblePlan, find_feasible_plan
from hwctl.domains.edge.queueing.route_table import RouteTable
from hwctl.domains.edge.types import Cluster, Link, Node, Observation, Plan

StandardErrors = Annotated[float, Meta(ge=0, le=10, description="standard errors, from 0 to 10")]
OVERLOAD_Z_SCORE = 2.5
"""An overload is significant if demand exceeds capacity by this many standard errors."""
SIGNIFICANT_OVERLOAD_QUEUE_FRACTION = 0.1
"""The fraction of `max_wait_s` that a node's queue must reach before it sheds load in a significant overload."""
UNCERTAIN_OVERLOAD_QUEUE_FRACTION = 0.35
"""The fraction of `max_wait_s` that a node's queue must reach before it sheds load in any other overload."""
MIN_SERVICE_RATE_FRACTION = 0.7
"""A safety margin leaves at least this fraction of an estimated service rate."""
WARMUP_CLUSTER = Cluster([Node("busy", 1.0, 0.8), Node("idle", 1.0, 0.0)], [Link("busy", "idle", 0.1)])
"""A cluster that an agent plans in advance to load its kernels, so that a live cluster does not wait for that."""


class BalancerOptions(options.Options, frozen=True):
    """The options that every `Balancer` has: the safety margin, the hysteresis and the time to drain a queue."""

    caution: StandardErrors = 0.5
    """The safety margin: plans assume arrival rates this many standard errors higher, and service rates lower."""
    patience: StandardErrors = 0.25
    """The hysteresis: the active plan is kept unless a new plan improves on it by this many standard errors."""
    drain_s: options.PositiveSeconds = 5.0
    """Plans reserve enough capacity to drain each queue in this time."""


class Balancer(Agent[Cluster, Observation, Plan]):
    """An edge agent that searches for the forwarding plan with the lowest latencies, as queueing theory predicts them.

    A subclass implements the search in `optimise_shares`. The subclass's options must include the fields of
    `BalancerOptions`.
    """

    uses_warm_start: ClassVar[bool] = True
    """Whether a search starts from the active plan. If so, a plan that is worse at the estimated rates is discarded."""

    def __init__(self, options: Any, system: Cluster, seed: int) -> None:
        super().__init__(options, system, seed)
        self.route_table = RouteTable(system)

    @abstractmethod
    def optimise_shares(self, rates: NodeRates, initial_plan: FeasiblePlan) -> FloatArray:
        """Search for a forwarding plan with lower latencies. Every subclass must implement this method.

        A plan has one share per route. A share is the fraction of the source node's tasks that take the route.

        Args:
            rates: The arrival and service rates of each node, in tasks per second.
            initial_plan: The shares from which the search starts, and the utilisation limit of each node.

        Returns:
            One share per route. The result must be no worse than `initial_plan`, must respect the utilisation limits,
            and must shed the same load as `initial_plan`.
        """

    @override
    def act(self, observation: Observation) -> Plan | None:
        self.update_link_delays(observation)
        estimated_rates = build_node_rates(self.system, observation)
        active_shares = self.route_table.encode_plan(observation.plan)
        new_plan = self._compute_plan(estimated_rates, observation, active_shares)
        if new_plan is None or not self.uses_warm_start:
            return new_plan
        routes = self.route_table.routes
        active_latency_s = predict_latencies(routes, estimated_rates, active_shares).worst_latency_s
        new_latency_s = predict_latencies(
            routes, estimated_rates, self.route_table.encode_plan(new_plan)
        ).worst_latency_s
        if new_latency_s > active_latency_s * (1 + 1e-9):
            is_active_plan_feasible = self._find_initial_plan(estimated_rates, active_shares).shares is active_shares
            if is_active_plan_feasible:
                return None
        return new_plan

    def update_link_delays(self, observation: Observation) -> None:
        """Copy the measured link delays, `observation.delay_s`, into `route_table`. Do nothing if there are none."""
        if observation.delay_s:
            self.route_table.routes.delay_s[:] = build_routes(self.system, observation.delay_s).delay_s

    def compute_costs(self, prediction: Prediction) -> FloatArray:
        """Return the array of costs by which plans are compared lexicographically. Lower costs are better.

        The default returns the nodes' latencies in seconds, highest first. Override it to compare plans by another
        objective.

        Args:
            prediction: The queueing model's prediction for one plan.
        """
        return -np.sort(-prediction.latency_s)

    def _compute_plan(
        self, estimated_rates: NodeRates, observation: Observation, active_shares: FloatArray
    ) -> Plan | None:
        """Return a new plan, or None to keep the active plan.

        The search uses `estimated_rates` with the safety margin applied. The first matching case decides the result:

        - If the demand exceeds the capacity, `_plan_under_overload` computes the plan.
        - If the active plan sheds load or reaches a node's utilisation limit, the optimised plan is returned.
        - If the optimised plan is significantly better than the active plan, the optimised plan is returned. The option
          `patience` controls how large that improvement must be.
        - Otherwise, the result is None.
        """
        routes = self.route_table.routes
        margin_rates = self._apply_safety_margin(estimated_rates, observation, self.options.caution)
        initial_plan = self._find_initial_plan(margin_rates, active_shares)
        if self.route_table.decode_plan(initial_plan.shares).shed:
            is_overloaded = initial_plan.utilisation_limits == 1
            return self._plan_under_overload(estimated_rates, margin_rates, is_overloaded, observation, active_shares)

        new_shares = self.optimise_shares(margin_rates, initial_plan)
        active_prediction = predict_latencies(routes, margin_rates, active_shares)
        if observation.plan.shed or (active_prediction.utilisation >= initial_plan.utilisation_limits).any():
            return self.route_table.decode_plan(new_shares)
        new_costs = self.compute_costs(predict_latencies(routes, margin_rates, new_shares))
        pessimistic_z_score = self.options.caution + self.options.patience
        pessimistic_rates = self._apply_safety_margin(estimated_rates, observation, pessimistic_z_score)
        cost_noise = self.compute_costs(predict_latencies(routes, pessimistic_rates, new_shares)) - new_costs
        cost_improvements = self.compute_costs(active_prediction) - new_costs
        # The highest cost with a significant difference decides, so a node that cannot improve does not block the rest.
        significant_improvements = cost_improvements[
            np.abs(cost_improvements) > np.minimum(cost_noise, 0.2 * new_costs) + 1e-6 * new_costs
        ]
        if len(significant_improvements) and significant_improvements[0] > 0:
            return self.route_table.decode_plan(new_shares)
        return None

    def _find_initial_plan(self, rates: NodeRates, active_shares: FloatArray) -> FeasiblePlan:
        initial_shares = active_shares if self.uses_warm_start else None
        return find_feasible_plan(self.route_table.routes, rates, self.system.max_utilisation, initial_shares)

    def _apply_safety_margin(
        self, rates: NodeRates, observation: Observation, z_score: float, tolerated_queue_length: FloatArray | float = 0
    ) -> NodeRates:
        """Return a copy of `rates` with a safety margin of `z_score` standard errors.

        - Each arrival rate rises by the margin, and is clipped at zero. A node that is down gets an arrival rate of 0.
        - Each service rate falls by the margin.
        - If a node's queue is longer than `tolerated_queue_length`, its service rate falls further. This reserves the
          capacity to run the excess tasks within `options.drain_s` seconds.
        - No service rate falls below `MIN_SERVICE_RATE_FRACTION` of its original value.
        """
        excess_queue_lengths = np.maximum(np.array(observation.queue) - tolerated_queue_length, 0)
        reserved_service_rates = z_score * np.array(observation.service_error)
        reserved_service_rates += excess_queue_lengths / (self.options.drain_s * rates.workers)
        return rates._replace(
            arrival_rate=np.maximum(rates.arrival_rate + z_score * np.array(observation.arrival_error), 0) * rates.up,
            service_rate=np.maximum(
                rates.service_rate - reserved_service_rates, MIN_SERVICE_RATE_FRACTION * rates.service_rate
            ),
        )

    def _plan_under_overload(
        self,
        estimated_rates: NodeRates,
        margin_rates: NodeRates,
        is_overloaded: BoolArray,
        observation: Observation,
        active_shares: FloatArray,
    ) -> Plan:
        """Return a plan for a cluster whose demand exceeds its capacity once the safety margin is applied.

        The nodes in the mask `is_overloaded` are planned from `estimated_rates`, because the margin would make them
        shed tasks unnecessarily. The other nodes are planned from `margin_rates`, which include the margin.

        A node with an uncertain arrival rate sheds no load until its queue reaches a fraction of its maximum length.
        That fraction is `SIGNIFICANT_OVERLOAD_QUEUE_FRACTION` if the overload is statistically significant, and
        `UNCERTAIN_OVERLOAD_QUEUE_FRACTION` otherwise.
        """
        max_queue_lengths = estimated_rates.capacity * self.system.max_wait_s
        tolerated_queue_length = SIGNIFICANT_OVERLOAD_QUEUE_FRACTION * max_queue_lengths
        overload_rates = self._apply_safety_margin(estimated_rates, observation, 0, tolerated_queue_length)
        planning_rates = NodeRates._make(
            np.where(is_overloaded, overload_column, margin_column)
            for overload_column, margin_column in zip(overload_rates, margin_rates, strict=True)
        )
        initial_plan = self._find_initial_plan(planning_rates, active_shares)
        shares = self.optimise_shares(planning_rates, initial_plan)
        optimistic_rates = self._apply_safety_margin(estimated_rates, observation, -OVERLOAD_Z_SCORE, np.inf)
        optimistic_plan = self._find_initial_plan(optimistic_rates, active_shares)
        optimistic_shed_shares = self.route_table.decode_plan(optimistic_plan.shares).shed
        # An estimate alone sheds no task: the excess runs locally until the node's queue confirms the overload.
        for node_id, shed_share in self.route_table.decode_plan(initial_plan.shares).shed.items():
            node_index = self.route_table.node_indices[node_id]
            if node_id in optimistic_shed_shares:
                queue_length_threshold = max_queue_lengths[node_index] * SIGNIFICANT_OVERLOAD_QUEUE_FRACTION
            else:
                queue_length_threshold = max_queue_lengths[node_index] * UNCERTAIN_OVERLOAD_QUEUE_FRACTION
            if observation.arrival_error[node_index] > 0 and observation.queue[node_index] < queue_length_threshold:
                shares[self.route_table.routes.first[node_index]] += shed_share
        return self.route_table.decode_plan(shares)
