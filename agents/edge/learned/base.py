"""The base classes of the learned balancers, which run a local search guided by a trained model.

A move transfers load along one link, and the step size sets how much. In each round, the model scores the possible
moves. A move's advantage is its score minus that of the stop action, which changes nothing. The search has several
stages, each with a smaller step size than the one before.
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import ClassVar, override

import numpy as np
from threadpoolctl import ThreadpoolController

from hwctl.agents.edge.balancer import WARMUP_CLUSTER, Balancer, BalancerOptions, StandardErrors
from hwctl.agents.learn import settings
from hwctl.core.config.rig import Rig
from hwctl.core.jit.arrays import FloatArray, IntArray, RecordArray
from hwctl.core.jit.kernel import kernel
from hwctl.core.options import PositiveSeconds
from hwctl.core.training.problem import Choices, ProblemFactory
from hwctl.core.training.trained_agent import Trained
from hwctl.domains.edge.problem import ClusterSource, LoadTransferProblem, LocalBalancingProblem
from hwctl.domains.edge.queueing.model import NodeRates
from hwctl.domains.edge.queueing.overload import FeasiblePlan
from hwctl.domains.edge.queueing.plan_report import build_nominal_observation
from hwctl.domains.edge.training import features, load_transfers
from hwctl.domains.edge.training.load_transfers import STEP_SIZES, FlowState
from hwctl.domains.edge.types import Cluster, Observation, Plan

CHECKPOINT_DIRECTORY = Path(__file__).with_name("checkpoints")
MAX_ROUNDS_PER_STAGE = 40
_BALANCER_DEFAULTS = BalancerOptions()


class DqnOptions(settings.Dqn, frozen=True):
    """The DQN settings plus the fields of `BalancerOptions`.

    Those fields are repeated here because a msgspec struct can inherit fields from only one base class.
    """

    caution: StandardErrors = _BALANCER_DEFAULTS.caution
    patience: StandardErrors = _BALANCER_DEFAULTS.patience
    drain_s: PositiveSeconds = _BALANCER_DEFAULTS.drain_s
    clusters: ClusterSource = "random"
    """Whether to train on random clusters or on the rig's cluster."""


class LearnedBalancer(Balancer, Trained[Cluster, Observation, Plan]):
    """A balancer that improves a plan by repeatedly applying the load transfers that a trained model scores highest.

    A transfer can make the plan worse, so the search returns the best plan that it visited.
    """

    problem_class: ClassVar[type[LoadTransferProblem]]
    """The problem on which the model is trained."""

    @abstractmethod
    def score_candidates(self, choices: Choices) -> FloatArray:
        """Score the candidate actions with the trained model. Every subclass must implement this method.

        Args:
            choices: A batch of states, each with its candidate actions.

        Returns:
            One score per row of `choices.candidates`. A higher score is better.
        """

    @abstractmethod
    def score_moves(self, flow_state: FlowState, step_size: float) -> tuple[IntArray, FloatArray]:
        """Propose and score the moves (load transfers along one link) for the next round of the search.

        Args:
            flow_state: The current plan, as a load for each node and a flow for each route.
            step_size: The maximum load of one move, as a fraction of the smaller spare capacity of the link's two
                nodes.

        Returns:
            The route index of each move, and the move's predicted advantage over changing nothing.
        """

    @override
    def choose(self, choices: Choices) -> IntArray:
        return choices.best(self.score_candidates(choices))

    @property
    @override
    def checkpoint_agent_name(self) -> str:
        """The agent name stored in checkpoints. Subclasses inherit the name, so they can load the built-in weights."""
        return self.checkpoint_name

    @property
    def _built_in_class(self) -> type[LearnedBalancer]:
        """This agent's class or, for a user-defined subclass, its nearest base class in this package."""
        return next(cls for cls in type(self).__mro__ if cls.__module__.startswith(f"{__package__}."))

    @override
    def create_problem_factory(self, rig: Rig) -> ProblemFactory:
        return partial(self.problem_class, rig, clusters=self.options.clusters)

    @override
    def load(self, path: Path) -> None:
        super().load(path)
        self._thread_controller = ThreadpoolController()
        # Planning once loads the kernels, so that the first decision is not delayed.
        warmup_agent = self._built_in_class(self.options, WARMUP_CLUSTER, self.seed)
        warmup_agent.weights = self.weights
        warmup_agent._thread_controller = self._thread_controller
        warmup_agent.act(build_nominal_observation(WARMUP_CLUSTER))

    @override
    def optimise_shares(self, rates: NodeRates, initial_plan: FeasiblePlan) -> FloatArray:
        flow_state = load_transfers.build_flow_state(self.route_table.routes, rates, initial_plan)
        initial_latency_s = load_transfers.update_latencies(*flow_state)
        best_cost = load_transfers.compute_plan_cost(flow_state.nodes, initial_latency_s)
        best_state = FlowState(flow_state.nodes, flow_state.routes.copy())
        with self._thread_controller.limit(limits=1):  # BLAS threads only contend on matrices this narrow
            for _ in self.iter_rounds(flow_state, rates):
                worst_latency_s = load_transfers.update_latencies(*flow_state)
                if worst_latency_s <= initial_latency_s:
                    plan_cost = load_transfers.compute_plan_cost(flow_state.nodes, worst_latency_s)
                    if plan_cost < best_cost:
                        best_cost = plan_cost
                        best_state.routes["flow"] = flow_state.routes["flow"]
        return best_state.compute_shares(rates)

    def iter_rounds(self, flow_state: FlowState, rates: NodeRates) -> Iterator[None]:
        """Modify the flows in `flow_state` by local search, yielding after each round that changes them.

        By default, each round applies load transfers that `score_moves` predicts to be better than changing nothing.
        The search moves to the next smaller step size when a round applies no transfer, or after `MAX_ROUNDS_PER_STAGE`
        rounds. The search runs twice from the initial flows. The first run uses all of `STEP_SIZES`, and the second
        skips the two largest.

        An override must also modify `flow_state` in place, and yield whenever `optimise_shares` should evaluate it.

        Args:
            flow_state: The plan to improve, as a load for each node and a flow for each route.
            rates: The arrival and service rates of each node, in tasks per second. The default does not use them.
        """
        initial_flows = flow_state.routes["flow"].copy()
        # The second descent skips the two largest step sizes, and may avoid a local minimum of the first.
        for step_sizes in (STEP_SIZES, STEP_SIZES[2:]):
            flow_state.routes["flow"] = initial_flows
            load_transfers.update_latencies(*flow_state)
            for step_size in step_sizes:
                for _ in range(MAX_ROUNDS_PER_STAGE):
                    route_indices, advantages = self.score_moves(flow_state, step_size)
                    if not _apply_moves(*flow_state, route_indices, advantages, step_size):
                        break
                    yield


class DistributedBalancer(LearnedBalancer):
    """A learned balancer in which each node uses only local features to select at most one load transfer per round."""

    problem_class = LocalBalancingProblem

    @override
    def score_moves(self, flow_state: FlowState, step_size: float) -> tuple[IntArray, FloatArray]:
        node_indices = np.arange(len(flow_state.nodes))
        candidate_batch, route_indices = features.build_local_features(
            flow_state.as_batch(), np.array([step_size]), np.zeros_like(node_indices), node_indices
        )
        scores = self.score_candidates(candidate_batch)
        best_row_indices = candidate_batch.row_offsets + candidate_batch.best(scores)
        stop_row_indices = candidate_batch.row_offsets + candidate_batch.counts - 1
        return route_indices[best_row_indices], scores[best_row_indices] - scores[stop_row_indices]


@kernel
def _apply_moves(
    nodes: RecordArray, routes: RecordArray, route_indices: IntArray, advantages: FloatArray, step_size: float
) -> bool:
    """Apply one round of load transfers to `nodes` and `routes` in place, in descending order of `advantages`.

    Transfer `i` is along route `route_indices[i]`, and `advantages[i]` is its predicted gain over changing nothing.
    A transfer is skipped in any of these cases:

    - Its advantage is not positive.
    - It moves no load.
    - It would raise the sum of this round's step sizes at its source or target node above `1.001 * step_size`.

    Returns:
        Whether any transfer was applied.
    """
    used_step_sizes = np.zeros(len(nodes))
    positive_move_indices = np.flatnonzero(advantages > 0)
    has_changed = False
    for route_index in route_indices[positive_move_indices[np.argsort(-advantages[positive_move_indices])]]:
        source_index = routes[route_index].source
        target_index = routes[route_index].target
        returned_load, forwarded_load = load_transfers.compute_transfer(nodes, routes, route_index, step_size)
        transferred_load = returned_load + forwarded_load
        source_step_size = load_transfers.compute_effective_step_size(
            nodes[source_index], True, transferred_load, forwarded_load
        )
        target_step_size = load_transfers.compute_effective_step_size(
            nodes[target_index], False, transferred_load, returned_load
        )
        source_step_total = used_step_sizes[source_index] + source_step_size
        target_step_total = used_step_sizes[target_index] + target_step_size
        if source_step_size > 0 and max(source_step_total, target_step_total) <= 1.001 * step_size:
            load_transfers.apply_transfer(nodes, routes, route_index, returned_load, forwarded_load)
            used_step_sizes[source_index] = source_step_total
            used_step_sizes[target_index] = target_step_total
            has_changed = True
    return has_changed
