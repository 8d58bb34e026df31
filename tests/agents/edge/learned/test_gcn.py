import numpy as np
import pytest
import torch

import hwctl
from hwctl.agents.edge.learned import gcn
from hwctl.agents.edge.learned.gcn_torch import GraphNetwork
from hwctl.domains.edge.problem import GlobalBalancingProblem, PaperBalancingProblem
from hwctl.domains.edge.training.features import (
    CANDIDATE_IS_MOVE,
    CANDIDATE_SOURCE_NODE,
    CANDIDATE_TARGET_NODE,
    MOVE_FEATURE_OFFSET,
)


def compute_dense_q_values(weights, choices):
    """Return the Q-value of each candidate in `choices`, as a reference for the graph convolutional network.

    The reference uses the same `weights`, but dense adjacency matrices and ordinary torch operations.
    """
    q_values = []
    for graph, candidate_features in zip(
        choices.states, np.split(choices.candidates, choices.row_offsets[1:]), strict=True
    ):
        node_count = len(graph["nodes"])
        adjacency_matrices = np.zeros((node_count, node_count, graph["weights"].shape[1]), np.float32)
        np.add.at(adjacency_matrices, tuple(graph["ends"].T), graph["weights"])
        embeddings = (torch.tensor(graph["nodes"]) @ weights["embed"] + weights["embed_bias"]).relu()
        for layer_name in ("convolution0", "convolution1"):
            neighbour_sums = [adjacency @ embeddings for adjacency in torch.tensor(adjacency_matrices).unbind(2)]
            embeddings = (
                torch.cat([embeddings, *neighbour_sums], 1) @ weights[layer_name] + weights[f"{layer_name}_bias"]
            ).relu()
        source_embeddings = embeddings[candidate_features[:, CANDIDATE_SOURCE_NODE].astype(int)]
        target_embeddings = embeddings[candidate_features[:, CANDIDATE_TARGET_NODE].astype(int)]
        move_features = torch.tensor(candidate_features[:, MOVE_FEATURE_OFFSET:])
        mlp_inputs = torch.cat([source_embeddings, target_embeddings, move_features], 1)
        mlp_weight = torch.cat([weights[gcn.SOURCE_WEIGHT_KEY], weights[gcn.TARGET_WEIGHT_KEY], weights["move"]])
        hidden_activations = (mlp_inputs @ mlp_weight + weights["move_bias"]).relu()
        is_move = torch.tensor(candidate_features[:, CANDIDATE_IS_MOVE])
        q_values.append((hidden_activations @ weights["q"] + weights["q_bias"])[:, 0] * is_move)
    return torch.cat(q_values)


@pytest.mark.parametrize("problem_class", [GlobalBalancingProblem, PaperBalancingProblem])
def test_q_values_and_gradient_match_dense_reference(problem_class):
    torch.manual_seed(0)
    candidate_batch = problem_class(hwctl.load_rig("edge"), 5).reset(0)
    network = GraphNetwork(candidate_batch, embedding_width=8, convolution_count=2, mlp_widths=[12])
    weights = dict(network.named_parameters())
    expected_q_values = compute_dense_q_values(weights, candidate_batch)
    torch_q_values = network(candidate_batch).scores
    numpy_q_values = gcn.compute_q_values(
        {name: weight.detach().numpy() for name, weight in weights.items()}, candidate_batch
    )
    torch.testing.assert_close(torch_q_values, expected_q_values)
    torch.testing.assert_close(torch.tensor(numpy_q_values), expected_q_values)
    embedding_gradient = torch.autograd.grad(torch_q_values.sum(), weights["embed"])
    expected_gradient = torch.autograd.grad(expected_q_values.sum(), weights["embed"])
    torch.testing.assert_close(embedding_gradient, expected_gradient, rtol=1e-4, atol=1e-4)
