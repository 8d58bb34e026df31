"""The edge training problems. An episode improves one cluster's plan by moves, which transfer load along a link.

An episode is divided into stages, each with smaller moves than the one before. `PaperBalancingProblem` has no stages.
"""

from abc import abstractmethod
from typing import Literal, get_args, override

import numpy as np

from hwctl.core.config.rig import Rig
from hwctl.core.errors import InputError
from hwctl.core.jit.arrays import BoolArray, FloatArray, IntArray, RecordArray
from hwctl.core.jit.kernel import kernel, no_alloc_kernel
from hwctl.core.training.problem import Choices, Problem, Transition
from hwctl.domains.edge.queueing.overload import find_feasible_plan
from hwctl.domains.edge.training import features, load_transfers, random_clusters
from hwctl.domains.edge.training.features import STOP_ROUTE, CandidateMoves
from hwctl.domains.edge.training.load_transfers import STEP_SIZES
from hwctl.domains.edge.training.random_clusters import ClusterModel

ClusterSource = Literal["random", "rig"]
"""Whether episodes use random clusters or the rig's cluster."""
MAX_ROUTES = 1000
"""The limit on a rig's routes (one per node and two per link), because a replay buffer holds many copies of them."""
STAGE_STEPS_PER_NODE = 8
"""The maximum length of a stage, in steps for each node of the cluster."""
MAX_CONSECUTIVE_MOVES = 5
"""The number of moves after which the next node decides in a `LocalBalancingProblem`."""
PAPER_MOVE_FRACTION = 0.03
"""The load of a move in the paper, as a fraction of the source's capacity."""
PAPER_EPISODE_STEPS = 200
PAPER_ILLEGAL_REWARD = -1.0


class LoadTransferProblem(Problem):
    """The base class of the edge training problems, in which a learner improves a cluster's routing plan.

    Each episode starts from the plan of `find_feasible_plan`. An action is a move, which transfers load along one link.

    Args:
        rig: The rig, which gives the utilisation cap.
        episode_count: The number of episodes that are stepped in parallel.
        clusters: "random" (the default) for random clusters, or "rig" for the rig's cluster with perturbed demand.

    Raises:
        InputError: `clusters` is invalid, or the rig's cluster lacks service rates or has over `MAX_ROUTES` routes.
    """

    objective = "worst_latency_cut"
    """The score of an episode: the fraction by which its best plan reduces the initial worst latency."""

    def __init__(self, rig: Rig, episode_count: int, clusters: ClusterSource = "random") -> None:
        if clusters not in get_args(ClusterSource):
            raise InputError(f'clusters is {clusters!r}; expected "random" or "rig"')
        self.max_utilisation = rig.system.max_utilisation
        self._rig_model: ClusterModel | None = None
        if clusters == "rig":
            rig.system.check_rates("training on the rig's cluster")
            self._rig_model = random_clusters.build_cluster_model(rig.system, rig.workload.scale)
            self.node_count = len(self._rig_model.rates.up)
            route_count = len(self._rig_model.routes.source)
        else:
            self.node_count = random_clusters.NODE_COUNT
            route_count = random_clusters.NODE_COUNT + 2 * random_clusters.MAX_LINK_COUNT
        if route_count > MAX_ROUTES:
            raise InputError(
                f"{rig.path} is too large to train on: it has {route_count:,} routes (one per node and two per link), "
                f'and the limit is {MAX_ROUTES:,}; set clusters to "random", which trains a policy for any size'
            )
        self.flow_states = load_transfers.allocate_flow_states(episode_count, self.node_count, route_count)
        """The current plan of each episode."""
        self.stage_indices = np.zeros(episode_count, np.int64)
        """Each episode's index into `STEP_SIZES`."""
        self._stage_step_counts = np.zeros(episode_count, np.int64)
        self._initial_latencies_s = np.zeros(episode_count)
        self._best_latencies_s = np.zeros(episode_count)

    @property
    def step_sizes(self) -> FloatArray:
        """Each episode's current element of `STEP_SIZES`, which scales the load that one move transfers."""
        return STEP_SIZES[self.stage_indices]

    @override
    def reset(self, seed: int) -> Choices:
        self._rng = np.random.default_rng(seed)
        return self._restart_episodes(np.ones(len(self.stage_indices), bool))

    @override
    def step(self, chosen: IntArray) -> Transition:
        self._stage_step_counts += 1
        choices, route_indices = self.candidate_moves
        rewards, elapsed_steps, has_ended = self._apply_moves(route_indices[choices.row_offsets + chosen])
        worst_latencies_s = self.flow_states.nodes["latency_s"].max(axis=1)
        self._best_latencies_s = np.minimum(self._best_latencies_s, worst_latencies_s)
        has_tasks = self._initial_latencies_s > 0
        episode_scores = 1 - np.divide(
            self._best_latencies_s, self._initial_latencies_s, out=np.ones(len(has_ended)), where=has_tasks
        )
        return Transition(self._restart_episodes(has_ended), rewards, elapsed_steps, has_ended, episode_scores)

    def sample_cluster(self, rng: np.random.Generator) -> ClusterModel:
        """Return the cluster for a new episode: a random one, or the rig's cluster with perturbed arrival rates."""
        if self._rig_model is None:
            return self._sample_random_cluster(rng)
        return random_clusters.perturb_demand(self._rig_model, rng)

    def _sample_random_cluster(self, rng: np.random.Generator) -> ClusterModel:
        return random_clusters.sample_cluster(rng)

    def _restart_episodes(self, should_restart: BoolArray) -> Choices:
        """Restart the episodes for which `should_restart` is true, and rebuild `candidate_moves` for all episodes.

        A restarted episode gets a newly sampled cluster and an initial feasible plan.

        Returns:
            The possible actions of every episode.
        """
        for episode_index in np.flatnonzero(should_restart):
            cluster_model = self.sample_cluster(self._rng)
            nodes, routes = load_transfers.build_flow_state(
                *cluster_model, find_feasible_plan(*cluster_model, self.max_utilisation)
            )
            self.flow_states.nodes[episode_index] = nodes
            self.flow_states.routes[episode_index] = 0
            self.flow_states.routes[episode_index, : len(routes)] = routes
            self._initial_latencies_s[episode_index] = self._best_latencies_s[episode_index] = nodes["latency_s"].max()
        self.stage_indices[should_restart] = 0
        self._stage_step_counts[should_restart] = 0
        self.candidate_moves = self._build_candidate_moves(should_restart)
        return self.candidate_moves.choices

    def _advance_stages(self, stage_ended: BoolArray) -> BoolArray:
        """Advance each episode for which `stage_ended` is true to its next stage, which has a smaller step size.

        Returns:
            Whether each episode has finished, which it does after the last of `STEP_SIZES`.
        """
        self.stage_indices += stage_ended
        self._stage_step_counts[stage_ended] = 0
        return np.equal(self.stage_indices, len(STEP_SIZES))

    @abstractmethod
    def _apply_moves(self, route_indices: IntArray) -> tuple[FloatArray, FloatArray, BoolArray]:
        """Transfer load along the route `route_indices[i]` in each episode `i`, unless that is `STOP_ROUTE`.

        Returns:
            The `rewards`, `elapsed` and `ended` fields of the step's `Transition`.
        """

    @abstractmethod
    def _build_candidate_moves(self, is_restarted: BoolArray) -> CandidateMoves:
        """Build the possible actions of every episode.

        First reset the subclass's own state for each episode `i` for which `is_restarted[i]` is true.

        Returns:
            The possible actions of every episode, with their features.
        """


class GlobalBalancingProblem(LoadTransferProblem):
    """A training problem in which one controller observes the entire cluster and chooses every load transfer (move).

    An episode has one stage for each of the decreasing `STEP_SIZES`. A stage ends when the controller chooses the stop
    action, or after `STAGE_STEPS_PER_NODE * node_count` steps. If `chain_moves` is true, a stop action that directly
    follows a move does not end the stage.

    Args:
        rig: The rig, which gives the utilisation cap.
        episode_count: The number of episodes that are stepped in parallel.
        clusters: "random" (the default) for random clusters, or "rig" for the rig's cluster with perturbed demand.
        chain_moves: If true (the default), moves form chains: each must share a node with the previous one, until the
            stop action ends the chain. No value is bootstrapped across a stop. A move's value therefore reflects only
            its local effect, which lets an agent apply distant moves together.

    Raises:
        InputError: `clusters` is invalid, or the rig's cluster lacks service rates or has over `MAX_ROUTES` routes.
    """

    def __init__(
        self, rig: Rig, episode_count: int, clusters: ClusterSource = "random", chain_moves: bool = True
    ) -> None:
        super().__init__(rig, episode_count, clusters)
        self._chain_moves = chain_moves
        self._previous_routes = np.full(episode_count, STOP_ROUTE)

    @override
    def _apply_moves(self, route_indices: IntArray) -> tuple[FloatArray, FloatArray, BoolArray]:
        rewards = _apply_batch_moves(*self.flow_states, route_indices, self.step_sizes, use_local_reward=False)
        is_stop = route_indices == STOP_ROUTE
        is_at_step_limit = self._stage_step_counts >= STAGE_STEPS_PER_NODE * self.node_count
        stage_ended = (is_stop & (self._previous_routes == STOP_ROUTE)) | is_at_step_limit
        if self._chain_moves:
            self._previous_routes = np.where(stage_ended, STOP_ROUTE, route_indices)
        elapsed_steps = np.where(stage_ended | is_stop, np.inf, 1)  # infinity discounts all later rewards to zero
        return rewards, elapsed_steps, self._advance_stages(stage_ended)

    @override
    def _build_candidate_moves(self, is_restarted: BoolArray) -> CandidateMoves:
        self._previous_routes[is_restarted] = STOP_ROUTE
        return features.build_global_features(self.flow_states, self.step_sizes, self._previous_routes)


class LocalBalancingProblem(LoadTransferProblem):
    """A training problem in which the nodes take turns to reroute their own tasks, each seeing only its neighbours.

    A node's reward depends only on its own latency and on its neighbours' latencies.
    """

    def __init__(self, rig: Rig, episode_count: int, clusters: ClusterSource = "random") -> None:
        super().__init__(rig, episode_count, clusters)
        self._deciding_node_indices = np.zeros(episode_count, np.int64)
        self._consecutive_move_counts = np.zeros(episode_count, np.int64)

    @override
    def _apply_moves(self, route_indices: IntArray) -> tuple[FloatArray, FloatArray, BoolArray]:
        rewards = _apply_batch_moves(*self.flow_states, route_indices, self.step_sizes, use_local_reward=True)
        stage_ended = self._stage_step_counts >= STAGE_STEPS_PER_NODE * self.node_count
        self._consecutive_move_counts += 1
        is_at_move_limit = self._consecutive_move_counts == MAX_CONSECUTIVE_MOVES
        node_finished = stage_ended | (route_indices == STOP_ROUTE) | is_at_move_limit
        self._consecutive_move_counts[node_finished] = 0
        self._deciding_node_indices = (self._deciding_node_indices + node_finished) % self.node_count
        elapsed_steps = np.where(node_finished, np.inf, 1)  # infinity discounts all later rewards to zero
        return rewards, elapsed_steps, self._advance_stages(stage_ended)

    @override
    def _build_candidate_moves(self, is_restarted: BoolArray) -> CandidateMoves:
        self._deciding_node_indices[is_restarted] = 0
        self._consecutive_move_counts[is_restarted] = 0
        cluster_indices = np.arange(len(is_restarted))
        return features.build_local_features(
            self.flow_states, self.step_sizes, cluster_indices, self._deciding_node_indices
        )


class PaperBalancingProblem(LoadTransferProblem):
    """The training problem as Zheng et al. (2025) define it, with their features, rewards and random clusters.

    Each action transfers a fixed fraction of a node's capacity along one link (see `apply_paper_move`). An episode
    lasts `PAPER_EPISODE_STEPS` steps.
    """

    @override
    def _sample_random_cluster(self, rng: np.random.Generator) -> ClusterModel:
        return random_clusters.build_cluster_model(random_clusters.sample_paper_cluster(rng))

    @override
    def _apply_moves(self, route_indices: IntArray) -> tuple[FloatArray, FloatArray, BoolArray]:
        rewards = list(map(apply_paper_move, *self.flow_states, route_indices, strict=True))
        return np.array(rewards), np.ones(len(route_indices)), self._stage_step_counts == PAPER_EPISODE_STEPS

    @override
    def _build_candidate_moves(self, is_restarted: BoolArray) -> CandidateMoves:
        return features.build_paper_features(self.flow_states)


@no_alloc_kernel
def apply_paper_move(nodes: RecordArray, routes: RecordArray, route_index: int) -> float:
    """Transfer load from a route's source node to its target node, updating `nodes` and `routes` in place.

    The requested load is `PAPER_MOVE_FRACTION` of the source's capacity. Less is transferred if the source has less to
    give. The move is illegal if the requested load would overload the target, or if the source has no load to give.

    Args:
        nodes: The node records of a `FlowState`.
        routes: The route records of the same `FlowState`.
        route_index: The index in `routes` of the route along which load is transferred.

    Returns:
        The reward of equation 7 of Zheng et al. (2025): the decrease in the worst latency in seconds, or
        `PAPER_ILLEGAL_REWARD` for an illegal move, which changes nothing.
    """
    source_node = nodes[routes[route_index].source]
    target_node = nodes[routes[route_index].target]
    requested_load = PAPER_MOVE_FRACTION * source_node.capacity
    returned_load, forwarded_load = load_transfers.clip_transfer(nodes, routes, route_index, requested_load)
    if routes[source_node.first_route].flow <= 0:  # the paper's moves never divert tasks from another link
        forwarded_load = 0.0
    if returned_load + forwarded_load == 0 or target_node.load + requested_load > target_node.max_load:
        return PAPER_ILLEGAL_REWARD
    latency_before_s = load_transfers.update_latencies(nodes, routes)
    load_transfers.apply_transfer(nodes, routes, route_index, returned_load, forwarded_load)
    return latency_before_s - load_transfers.update_latencies(nodes, routes)


@kernel
def _apply_batch_moves(
    batch_nodes: RecordArray,
    batch_routes: RecordArray,
    route_indices: IntArray,
    step_sizes: FloatArray,
    use_local_reward: bool,
) -> FloatArray:
    """Transfer load along each episode's route in `route_indices`, updating `batch_nodes` and `batch_routes`.

    Returns:
        Each episode's reward, from `apply_local_move` if `use_local_reward` is true, and otherwise from
        `apply_global_move`. An episode whose route index is `STOP_ROUTE` is unchanged, and gets a reward of 0.
    """
    rewards = np.zeros(len(route_indices))
    for episode_index, route_index in enumerate(route_indices):
        if route_index == STOP_ROUTE:
            continue
        nodes = batch_nodes[episode_index]
        routes = batch_routes[episode_index]
        if use_local_reward:
            owner_index = load_transfers.get_move_owner(routes, route_index)
            rewards[episode_index] = load_transfers.apply_local_move(
                nodes, routes, route_index, step_sizes[episode_index], owner_index
            )
        else:
            rewards[episode_index] = load_transfers.apply_global_move(
                nodes, routes, route_index, step_sizes[episode_index]
            )
    return rewards
