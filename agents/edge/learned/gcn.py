"""The graph convolutional network of DG-CBE, written once for both NumPy (inference) and torch (training)."""

from collections.abc import Callable, Sequence
from itertools import count, pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np

from hwctl.core.jit.arrays import FeatureArray, IntArray, RecordArray
from hwctl.core.jit.kernel import kernel
from hwctl.core.training.array_specs import Dimension
from hwctl.core.training.problem import Choices
from hwctl.core.training.trained_agent import Weights
from hwctl.domains.edge.training.features import (
    CANDIDATE_IS_MOVE,
    CANDIDATE_SOURCE_NODE,
    CANDIDATE_TARGET_NODE,
    MOVE_FEATURE_OFFSET,
)

# The checkpoint keys of the first MLP layer's weights for a move's source and target embeddings.
SOURCE_WEIGHT_KEY = "giver"
TARGET_WEIGHT_KEY = "taker"


class GraphFeatureCounts(NamedTuple):
    """The input sizes of the graph convolutional network: its node features, move features and adjacency matrices."""

    node: int
    """The number of features of a node."""
    move: int
    """The number of features of a move."""
    adjacency: int
    """The number of adjacency matrices."""


def compute_parameter_shapes[Width: (int, Dimension)](
    feature_counts: GraphFeatureCounts, embedding_width: Width, convolution_count: int, mlp_widths: Sequence[Width]
) -> dict[str, tuple[int | Width, ...]]:
    """Compute the shape of each weight matrix and bias vector of the graph convolutional network.

    Args:
        feature_counts: The numbers of features per node, features per move and adjacency matrices.
        embedding_width: The length of each node's embedding vector.
        convolution_count: The number of graph convolution layers.
        mlp_widths: The number of units in each hidden layer of the MLP that scores a move (a load transfer along one
            link).

    Returns:
        The shape of each weight matrix, as (inputs, outputs), and then of each bias vector, by checkpoint key.
    """
    layer_shapes: dict[str, tuple[int | Width, ...]] = {
        "embed": (feature_counts.node, embedding_width),
        "move": (feature_counts.move, mlp_widths[0]),
    }
    for layer_index in range(convolution_count):
        layer_shapes[f"convolution{layer_index}"] = (embedding_width * (1 + feature_counts.adjacency), embedding_width)
    for layer_index, shape in enumerate(pairwise(mlp_widths)):
        layer_shapes[f"hidden{layer_index}"] = shape
    layer_shapes["q"] = (mlp_widths[-1], 1)
    # These two weights belong to the layer "move", and share its bias.
    endpoint_weight_shapes = dict.fromkeys((SOURCE_WEIGHT_KEY, TARGET_WEIGHT_KEY), (embedding_width, mlp_widths[0]))
    bias_shapes = {f"{layer_name}_bias": (output_width,) for layer_name, (_, output_width) in layer_shapes.items()}
    return {**layer_shapes, **endpoint_weight_shapes, **bias_shapes}


class ArrayOperations(NamedTuple):
    """The array functions that `compute_q_values` calls, so that it can run with either NumPy or torch."""

    from_numpy: Callable[[FeatureArray], Any]
    """A function that converts a NumPy array to the library's array type."""
    apply_dense_layer: Callable[[Any, Any, Any], Any]
    """A function of `inputs`, `weight` and `bias` that returns `relu(inputs @ weight + bias)`."""
    take_rows: Callable[[Any, IntArray], Any]
    """A function of `rows` and `indices` that returns `rows[indices]`."""
    aggregate_neighbours: Callable[[Any, RecordArray], Any]
    """The library's version of the function `aggregate_neighbours`."""


def aggregate_neighbours(embeddings: FeatureArray, graphs: RecordArray) -> FeatureArray:
    """Return each node's embedding concatenated with weighted sums of its neighbours' embeddings.

    There is one sum for each set of edge weights (adjacency matrix) in `graphs`.
    """
    node_count, embedding_width = embeddings.shape
    adjacency_count = graphs["weights"].shape[2]
    aggregates = np.zeros((node_count, 1 + adjacency_count, embedding_width), np.float32)
    aggregates[:, 0] = embeddings
    propagate_messages(embeddings, aggregates, graphs["ends"], graphs["weights"], False)
    return aggregates.reshape(node_count, -1)


def _apply_dense_layer(inputs: FeatureArray, weight: FeatureArray, bias: FeatureArray) -> FeatureArray:
    outputs: FeatureArray = inputs @ weight
    outputs += bias
    np.maximum(outputs, 0, out=outputs)
    return outputs


NUMPY_OPERATIONS = ArrayOperations(
    from_numpy=np.asarray,
    apply_dense_layer=_apply_dense_layer,
    take_rows=lambda rows, indices: rows.take(indices, axis=0),
    aggregate_neighbours=aggregate_neighbours,
)


def compute_q_values(weights: Weights, choices: Choices, operations: ArrayOperations = NUMPY_OPERATIONS) -> Any:
    """Run the graph convolutional network on `choices`, as in equations 10 to 13 of Zheng et al. (2025).

    Args:
        weights: The network's parameters, as NumPy arrays or torch tensors.
        choices: The graph states and their candidate actions.
        operations: The array functions for the type of `weights`. Defaults to NumPy's.

    Returns:
        The Q value of each candidate. That of the stop action, which transfers no load, is zero.
    """
    graphs: RecordArray = choices.states
    candidate_features = choices.candidates
    _, node_count, node_feature_count = graphs["nodes"].shape
    node_features = operations.from_numpy(graphs["nodes"].reshape(-1, node_feature_count))
    embeddings = operations.apply_dense_layer(node_features, weights["embed"], weights["embed_bias"])
    for layer_name in list_layer_names(weights, "convolution"):
        aggregates = operations.aggregate_neighbours(embeddings, graphs)
        embeddings = operations.apply_dense_layer(aggregates, weights[layer_name], weights[f"{layer_name}_bias"])

    node_offsets = choices.owners * node_count
    source_node_indices = candidate_features[:, CANDIDATE_SOURCE_NODE].astype(np.int64) + node_offsets
    target_node_indices = candidate_features[:, CANDIDATE_TARGET_NODE].astype(np.int64) + node_offsets
    # The first MLP layer is applied once to each node, which is cheaper than applying it to both ends of every link.
    source_terms = operations.take_rows(embeddings @ weights[SOURCE_WEIGHT_KEY], source_node_indices)
    node_terms = source_terms + operations.take_rows(embeddings @ weights[TARGET_WEIGHT_KEY], target_node_indices)
    move_features = operations.from_numpy(candidate_features[:, MOVE_FEATURE_OFFSET:])
    hidden_activations = operations.apply_dense_layer(move_features, weights["move"], node_terms + weights["move_bias"])
    for layer_name in list_layer_names(weights, "hidden"):
        hidden_activations = operations.apply_dense_layer(
            hidden_activations, weights[layer_name], weights[f"{layer_name}_bias"]
        )
    q_values = (hidden_activations @ weights["q"] + weights["q_bias"])[:, 0]
    return q_values * operations.from_numpy(candidate_features[:, CANDIDATE_IS_MOVE])


def list_layer_names(weights: Weights, prefix: str) -> list[str]:
    """Return the keys `{prefix}0`, `{prefix}1` and so on, up to the first one that `weights` does not contain."""
    return list(takewhile(weights.__contains__, (f"{prefix}{layer_index}" for layer_index in count())))


@kernel
def propagate_messages(
    embeddings: FeatureArray, aggregates: FeatureArray, edge_ends: Any, edge_weights: FeatureArray, is_backward: bool
) -> None:
    """For each edge `(i, j)`, add the edge's weight times `embeddings[j]` to `aggregates[i]`, in place.

    Args:
        embeddings: The embedding vectors of all graphs' nodes, of shape (nodes, width).
        aggregates: The sums, of shape (nodes, 1 + adjacency matrices, width). Adjacency matrix `k` adds to index
            `1 + k` of the second axis.
        edge_ends: The node indices of each edge, of shape (graphs, edges, 2).
        edge_weights: The weight of each edge in each adjacency matrix, of shape (graphs, edges, adjacency matrices).
        is_backward: Whether to run the backward pass instead, which adds the edge's weight times `aggregates[i]` to
            `embeddings[j]`.
    """
    node_count = len(embeddings) // len(edge_ends)
    for graph_index in range(len(edge_ends)):
        for edge_index in range(edge_ends.shape[1]):
            receiver_index = graph_index * node_count + edge_ends[graph_index, edge_index, 0]
            sender_index = graph_index * node_count + edge_ends[graph_index, edge_index, 1]
            for adjacency_index in range(edge_weights.shape[2]):
                edge_weight = edge_weights[graph_index, edge_index, adjacency_index]
                if edge_weight != 0:
                    message = embeddings[sender_index]
                    accumulator = aggregates[receiver_index, 1 + adjacency_index]
                    if is_backward:
                        message, accumulator = accumulator, message
                    for column_index in range(len(accumulator)):
                        accumulator[column_index] += edge_weight * message[column_index]
