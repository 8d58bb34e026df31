"""The agent DG-CBE (Zheng et al., 2025) and two variants: the paper's exact setup, and C-DQN (no convolutions)."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Literal, override

import numpy as np

from hwctl.agents.edge.learned import gcn
from hwctl.agents.edge.learned.base import CHECKPOINT_DIRECTORY, DqnOptions, LearnedBalancer
from hwctl.agents.learn.scoring_agent import ScoringAgent
from hwctl.agents.learn.settings import BufferSize, LayerWidth, PositiveCount, PositiveFraction, SquashScale
from hwctl.core.errors import InputError
from hwctl.core.jit.arrays import FloatArray, IntArray
from hwctl.core.options import Fraction
from hwctl.core.training.array_specs import ArraySpec, Dimension
from hwctl.core.training.checkpoints import Checkpoint
from hwctl.core.training.problem import Choices
from hwctl.domains.edge.problem import (
    PAPER_EPISODE_STEPS,
    PAPER_ILLEGAL_REWARD,
    GlobalBalancingProblem,
    LoadTransferProblem,
    PaperBalancingProblem,
    apply_paper_move,
)
from hwctl.domains.edge.queueing.model import NodeRates
from hwctl.domains.edge.training import features, random_clusters
from hwctl.domains.edge.training.load_transfers import FlowState
from hwctl.domains.edge.types import Cluster, Observation, Plan

if TYPE_CHECKING:
    from torch import nn


class DgCbe(LearnedBalancer, ScoringAgent[Cluster, Observation, Plan]):
    """A balancer that selects load transfers along links with a graph convolutional network, trained by Q-learning."""

    class Options(DqnOptions, frozen=True):
        """The options of `dg-cbe`, which are the DQN settings with defaults for load balancing."""

        width: LayerWidth = 32
        episodes: PositiveCount = 64
        discount: PositiveFraction = 0.3
        batch: PositiveCount = 96
        memory: BufferSize = 60_000
        target_every: PositiveCount = 50
        exploration: Fraction = 0.4
        dueling: Literal[False] = False
        squash: SquashScale = 0.02

    checkpoint_name = "DgCbe"
    default_checkpoint = CHECKPOINT_DIRECTORY / "dg-cbe.safetensors"
    algorithm = "dqn"
    problem_class: ClassVar[type[LoadTransferProblem]] = GlobalBalancingProblem
    convolution_count: ClassVar[int] = 2
    """The number of graph convolution layers."""
    mlp_width_factors: ClassVar[tuple[int, ...]] = (1, 1)
    """The width of each layer of the MLP that scores a move, as a multiple of the embedding width."""
    graph_feature_counts: ClassVar[gcn.GraphFeatureCounts] = gcn.GraphFeatureCounts(
        node=features.NODE_FEATURE_COUNT, move=features.MOVE_FEATURE_COUNT, adjacency=features.ADJACENCY_COUNT
    )
    """The input sizes that `problem_class` provides."""

    @override
    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        embedding_width = Dimension("embedding width")
        mlp_widths = [embedding_width * width_factor for width_factor in self.mlp_width_factors]
        parameter_shapes = gcn.compute_parameter_shapes(
            self.graph_feature_counts, embedding_width, self.convolution_count, mlp_widths
        )
        convolution_names = gcn.list_layer_names(checkpoint.arrays, "convolution")
        hidden_names = gcn.list_layer_names(checkpoint.arrays, "hidden")
        expected_names = gcn.list_layer_names(parameter_shapes, "convolution") + gcn.list_layer_names(
            parameter_shapes, "hidden"
        )
        if differing_names := {*convolution_names, *hidden_names} ^ set(expected_names):
            array_name = min(differing_names)
            raise InputError(
                f"{checkpoint.path} has {len(convolution_names)} convolution and {len(hidden_names) + 1} MLP layers, "
                f"but {type(self).__name__} has {self.convolution_count} and {len(mlp_widths)}: "
                f'array "{array_name}" is {"missing" if array_name in parameter_shapes else "unexpected"}; '
                "train a new checkpoint"
            )
        checkpoint.check_arrays({array_name: ArraySpec(shape) for array_name, shape in parameter_shapes.items()})

    @override
    def build_network(self, example_choices: Choices) -> nn.Module:
        from hwctl.agents.edge.learned.gcn_torch import GraphNetwork

        embedding_width = len(self.weights["embed_bias"]) if "embed_bias" in self.weights else self.options.width
        mlp_widths = [embedding_width * width_factor for width_factor in self.mlp_width_factors]
        return GraphNetwork(example_choices, embedding_width, self.convolution_count, mlp_widths)

    @override
    def score_candidates(self, choices: Choices) -> FloatArray:
        return np.asarray(gcn.compute_q_values(self.weights, choices), float)

    @override
    def score_moves(self, flow_state: FlowState, step_size: float) -> tuple[IntArray, FloatArray]:
        candidate_batch, route_indices = features.build_global_features(
            flow_state.as_batch(), np.array([step_size]), previous_routes=np.array([features.STOP_ROUTE])
        )
        return route_indices, self.score_candidates(candidate_batch)


class CDqn(DgCbe):
    """A variant of the `DgCbe` balancer without graph convolutions, so its node embeddings ignore the neighbours."""

    class Options(DgCbe.Options, frozen=True):
        """The options of `c-dqn`, which are those of `dg-cbe` with a higher default `discount`."""

        discount: PositiveFraction = 0.6

    checkpoint_name = "CDqn"
    default_checkpoint = CHECKPOINT_DIRECTORY / "c-dqn.safetensors"
    convolution_count = 0
    mlp_width_factors = (2, 2)


class PaperDgCbe(DgCbe):
    """The DG-CBE balancer with the features, actions, reward and hyperparameters of Zheng et al. (2025)."""

    class Options(DqnOptions, frozen=True):
        """The options of `dg-cbe-paper`, which are the DQN settings with the paper's values as defaults."""

        width: LayerWidth = 32
        episodes: PositiveCount = 1
        learning_rate: PositiveFraction = 1e-3
        discount: PositiveFraction = 0.9
        batch: PositiveCount = 64
        memory: BufferSize = 20_000
        target_every: PositiveCount = 1000
        exploration: Fraction = 0.1
        exploring: PositiveFraction = 0.28
        double: bool = False
        dueling: Literal[False] = False

    checkpoint_name = "PaperDgCbe"
    default_checkpoint = CHECKPOINT_DIRECTORY / "dg-cbe-paper.safetensors"
    problem_class = PaperBalancingProblem
    mlp_width_factors = (4,)
    graph_feature_counts = gcn.GraphFeatureCounts(node=3, move=0, adjacency=1)

    @override
    def iter_rounds(self, flow_state: FlowState, rates: NodeRates) -> Iterator[None]:
        """Repeatedly apply the network's best-scoring load transfer to `flow_state`, yielding after each transfer.

        The search ends when the network selects an illegal transfer, or when it reaches the transfer limit. The limit
        is `PAPER_EPISODE_STEPS` for a cluster of up to `random_clusters.NODE_COUNT` nodes. For a larger cluster, it
        grows in proportion to the node count. `rates` is unused.
        """
        node_count = max(len(flow_state.nodes), random_clusters.NODE_COUNT)
        for _ in range(PAPER_EPISODE_STEPS * node_count // random_clusters.NODE_COUNT):
            candidate_batch, route_indices = features.build_paper_features(flow_state.as_batch())
            [candidate_index] = self.choose(candidate_batch)
            if apply_paper_move(*flow_state, route_indices[candidate_index]) == PAPER_ILLEGAL_REWARD:
                return  # an illegal move changes nothing, so the policy would select it again
            yield
