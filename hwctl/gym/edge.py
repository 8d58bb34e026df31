"""The Gymnasium environment `hwctl/Edge-v0`, in which an episode builds one load-balancing plan."""

from typing import override

import numpy as np
from gymnasium.spaces import Box

from hwctl.api.rigs import RigLike
from hwctl.core.config.rig import RigOverrides
from hwctl.core.training.problem import Choices
from hwctl.domains.edge.problem import ClusterSource, GlobalBalancingProblem
from hwctl.domains.edge.training.features import (
    FEATURE_BOUND,
    MOVE_FEATURE_COUNT,
    MOVE_FEATURE_OFFSET,
    NODE_FEATURE_COUNT,
)
from hwctl.gym.masked_env import MaskedEnv, Observation, load_domain_rig


class EdgeEnv(MaskedEnv):
    """A Gymnasium environment in which the agent balances an edge cluster, one load transfer at a time.

    Each action except the last transfers load along an arc, which is one direction of one link. An episode has several
    stages, each with smaller transfers than the one before. The last action ends the current stage.

    An observation has `nodes` (the features of each node), `moves` (the features of each arc), `ends` (the two node
    indices of each arc) and `action_mask`.

    Args:
        rig: An edge rig, in any form that `hwctl.load_rig` accepts. The default is the built-in rig `edge`.
        set: Overrides of the rig's values, by dotted key.
        clusters: "rig" (the default) for the rig's cluster under randomly perturbed demand, or "random" for a new
            random cluster in each episode.
        render_mode: Ignored, since the environment does not render.

    Raises:
        InputError: The rig is invalid, too large or of another domain, or `clusters` is invalid.
    """

    problem: GlobalBalancingProblem

    def __init__(
        self,
        rig: RigLike = "edge",
        set: RigOverrides | None = None,
        clusters: ClusterSource = "rig",
        render_mode: None = None,
    ) -> None:
        problem = GlobalBalancingProblem(load_domain_rig("edge", rig, set), 1, clusters, chain_moves=False)
        # Each node also has a route to itself, which is not an arc.
        self._arc_count = problem.flow_states.routes.size - problem.node_count
        observation_spaces: dict[str, Box] = {
            "nodes": Box(-FEATURE_BOUND, FEATURE_BOUND, (problem.node_count, NODE_FEATURE_COUNT)),
            "moves": Box(-FEATURE_BOUND, FEATURE_BOUND, (self._arc_count, MOVE_FEATURE_COUNT)),
            "ends": Box(0, problem.node_count, (self._arc_count, 2), np.int32),
        }
        super().__init__(problem, observation_spaces, self._arc_count + 1, conflict_reward=-1.0)

    @override
    def encode_choices(self, choices: Choices) -> Observation:
        [graph] = choices.states
        route_endpoints = graph["ends"]
        source_node_indices, target_node_indices = route_endpoints.T
        arc_route_indices = np.flatnonzero(source_node_indices != target_node_indices)
        arc_endpoints = np.zeros((self._arc_count, 2), np.int32)
        arc_endpoints[: len(arc_route_indices)] = route_endpoints[arc_route_indices]

        # The last candidate ends the stage, and all others are moves.
        legal_actions = np.searchsorted(arc_route_indices, self.problem.candidate_moves.route_indices[:-1])
        move_features = np.zeros((self._arc_count, MOVE_FEATURE_COUNT), np.float32)
        move_features[legal_actions] = choices.candidates[:-1, MOVE_FEATURE_OFFSET:]
        self.candidate_indices[legal_actions] = np.arange(len(legal_actions))
        self.candidate_indices[-1] = len(legal_actions)
        return {"nodes": graph["nodes"].copy(), "moves": move_features, "ends": arc_endpoints}
