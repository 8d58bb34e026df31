"""TDB-EC, a balancer that predicts bounds on the flows and then searches within them.

It is a baseline in Zheng et al. (2025).
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Annotated, cast, override

import numpy as np
from msgspec import Meta

from hwctl.agents.edge.learned import flow_bounds
from hwctl.agents.edge.learned.base import CHECKPOINT_DIRECTORY, DistributedBalancer, DqnOptions
from hwctl.agents.learn import numpy_inference
from hwctl.agents.learn.scorer_specs import FeatureCounts, build_scorer_specs
from hwctl.agents.learn.scoring_agent import ScoringAgent, require_learn_extra
from hwctl.agents.learn.settings import PositiveCount, PositiveFraction, SquashScale
from hwctl.core.budget import Budget
from hwctl.core.jit.arrays import FloatArray, RecordArray
from hwctl.core.jit.kernel import kernel
from hwctl.core.options import Fraction
from hwctl.core.training.checkpoints import Checkpoint
from hwctl.core.training.problem import Choices, ProblemFactory
from hwctl.domains.edge.problem import LoadTransferProblem
from hwctl.domains.edge.queueing.model import NodeRates
from hwctl.domains.edge.training import features, load_transfers
from hwctl.domains.edge.training.load_transfers import FlowState
from hwctl.domains.edge.training.random_clusters import ClusterModel
from hwctl.domains.edge.types import Cluster, Observation, Plan

_BOUND_KEY_PREFIX = "ranges."
"""The prefix of the checkpoint keys of the network that predicts the flow bounds."""
_BOUND_NETWORK_WIDTH = 96
_PROJECTION_SWEEP_COUNT = 5


class TdbEc(DistributedBalancer, ScoringAgent[Cluster, Observation, Plan]):
    """A two-stage balancer: a central network bounds each link's flow, then a DQN at each node adjusts the flows."""

    class Options(DqnOptions, frozen=True):
        """The options of `tdb-ec`: the DQN settings with defaults for load balancing, plus `coverage`."""

        episodes: PositiveCount = 64
        discount: PositiveFraction = 0.6
        batch: PositiveCount = 256
        target_every: PositiveCount = 50
        exploration: Fraction = 0.3
        squash: SquashScale = 0.05
        coverage: Annotated[float, Meta(gt=0, lt=1, description="a number between 0 and 1")] = 0.9
        """The target probability that a predicted range contains the solver's flow."""

    options: Options
    checkpoint_name = "TdbEc"
    default_checkpoint = CHECKPOINT_DIRECTORY / "tdb-ec.safetensors"
    algorithm = "dqn"
    feature_counts = FeatureCounts(state=features.LOCAL_STATE_FEATURE_COUNT, candidate=features.LOCAL_FEATURE_COUNT)

    @override
    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().check_checkpoint(checkpoint)
        checkpoint.check_arrays(build_scorer_specs(flow_bounds.FEATURE_COUNTS, _BOUND_KEY_PREFIX))

    @override
    def score_candidates(self, choices: Choices) -> FloatArray:
        return numpy_inference.compute_scores(self.weights, choices).astype(float)

    @override
    def iter_rounds(self, flow_state: FlowState, rates: NodeRates) -> Iterator[None]:
        """Predict a bound on each route's flow, then optimise `flow_state` in place, yielding after each round.

        The first round predicts the bounds from `rates` and stores them in `flow_state`. It also reduces each flow that
        exceeds its bound, as far as the nodes' load limits allow. The remaining rounds run the local search of
        `LearnedBalancer.iter_rounds`.
        """
        cluster_model = ClusterModel(self.route_table.routes, rates)
        bound_weights = {
            array_name.removeprefix(_BOUND_KEY_PREFIX): array
            for array_name, array in self.weights.items()
            if array_name.startswith(_BOUND_KEY_PREFIX)
        }
        scaled_bounds = numpy_inference.compute_scores(bound_weights, flow_bounds.build_route_features(cluster_model))
        net_flow_bounds = (scaled_bounds + flow_bounds.BOUND_MARGIN) * flow_bounds.compute_flow_scales(cluster_model)
        flow_state.routes["max_net_flow"] = np.maximum(
            net_flow_bounds, -net_flow_bounds[cluster_model.routes.reverse]
        )  # no range is empty
        _project_onto_bounds(*flow_state)
        yield
        yield from super().iter_rounds(flow_state, rates)

    @override
    def train(self, problems: ProblemFactory, budget: Budget, seed: int) -> Generator[int]:
        """Train two independent networks in alternating rounds: the flow-bound predictor and the DQN.

        Args:
            problems: A function that creates a `LocalBalancingProblem` with the given number of parallel episodes.
            budget: The training budget, which the caller updates. The learning rates decay as it is spent.
            seed: The seed of both networks and their training data.

        Yields:
            The number of environment steps of each round.
        """
        with require_learn_extra():
            from hwctl.agents.learn.networks import Scorer
            from hwctl.agents.learn.training_loop import run_training_loop

        problem = cast(LoadTransferProblem, problems(1))
        example_choices = flow_bounds.build_route_features(problem.sample_cluster(np.random.default_rng(0)))
        build_network = partial(Scorer, example_choices, _BOUND_NETWORK_WIDTH)
        quantile = (1 + self.options.coverage) / 2
        train_network = partial(
            flow_bounds.train_bound_network, problem=problem, quantile=quantile, budget=budget, seed=seed
        )
        bound_rounds = run_training_loop(self.weights, build_network, train_network, seed, _BOUND_KEY_PREFIX)
        dqn_rounds = super().train(problems, budget, seed)
        with closing(bound_rounds), closing(dqn_rounds):
            for bound_step_count, dqn_step_count in zip(bound_rounds, dqn_rounds, strict=True):
                yield bound_step_count + dqn_step_count


@kernel
def _project_onto_bounds(nodes: RecordArray, routes: RecordArray) -> None:
    """Move load between `nodes` in place, to reduce each net flow in `routes` that exceeds its `max_net_flow`.

    Some excess can remain, because the nodes' load limits restrict each transfer and the number of sweeps is fixed.
    """
    for _ in range(_PROJECTION_SWEEP_COUNT):  # one transfer can free the capacity that another needs
        for route in routes:
            excess_flow = route.flow - routes[route.reverse].flow - route.max_net_flow
            transferred_load = min(excess_flow, 0.8 * load_transfers.get_transfer_capacity(nodes[route.source], False))
            returned_load, forwarded_load = load_transfers.clip_transfer(nodes, routes, route.reverse, transferred_load)
            load_transfers.apply_transfer(nodes, routes, route.reverse, returned_load, forwarded_load)
