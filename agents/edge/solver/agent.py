"""The agent `solver`, the default balancer, which minimises the latencies that queueing theory predicts."""

from typing import Literal, override

import numpy as np
from msgspec.structs import replace

from hwctl.agents.edge.balancer import WARMUP_CLUSTER, Balancer, BalancerOptions
from hwctl.agents.edge.solver import multi_handler_lp
from hwctl.agents.edge.solver.multistart import MultistartOptimiser
from hwctl.core.jit.arrays import FloatArray
from hwctl.domains.edge.queueing.model import NodeRates, Prediction, build_node_rates
from hwctl.domains.edge.queueing.overload import FeasiblePlan
from hwctl.domains.edge.queueing.plan_report import build_nominal_observation
from hwctl.domains.edge.types import Cluster, Observation, Plan


class Solver(Balancer):
    """A balancer that numerically minimises the highest node latency, then the second highest, and so on.

    With `objective = "mean"`, it minimises the mean latency instead.
    """

    class Options(BalancerOptions, frozen=True):
        """The options of `solver`: those of every balancer, plus the latency to minimise."""

        objective: Literal["worst", "mean"] = "worst"
        """The latency to minimise. A plan with separate shares for each handler always minimises the mean."""

    options: Options
    uses_warm_start = False

    def __init__(self, options: Options, system: Cluster, seed: int) -> None:
        super().__init__(options, system, seed)
        self._optimiser = MultistartOptimiser(self.route_table.routes, options.objective)
        if system is not WARMUP_CLUSTER:
            Solver(options, WARMUP_CLUSTER, seed).act(build_nominal_observation(WARMUP_CLUSTER))

    @override
    def act(self, observation: Observation) -> Plan | None:
        if multi_handler_lp.needs_handler_shares(observation):
            self.update_link_delays(observation)
            rates = build_node_rates(self.system, observation)
            return multi_handler_lp.plan_handler_shares(
                self.route_table, rates, self.system.max_utilisation, observation, self.options
            )
        plan = super().act(observation)
        if plan is None and observation.plan.kinds:
            return replace(observation.plan, kinds={})
        return plan

    @override
    def optimise_shares(self, rates: NodeRates, initial_plan: FeasiblePlan) -> FloatArray:
        return self._optimiser.optimise_shares(rates, initial_plan)

    @override
    def compute_costs(self, prediction: Prediction) -> FloatArray:
        if self.options.objective == "mean":
            return np.array([prediction.mean_latency_s])
        return super().compute_costs(prediction)
