"""The graph convolutional network as a torch module, which the algorithms in `hwctl.agents.learn` can train."""

from typing import Any, override

import torch
from torch import Tensor, from_numpy, nn

from hwctl.agents.edge.learned import gcn
from hwctl.agents.learn.networks import NetworkOutput
from hwctl.core.jit.arrays import RecordArray
from hwctl.core.training.problem import Choices
from hwctl.domains.edge.training.features import MOVE_FEATURE_OFFSET


class _AggregateNeighbours(torch.autograd.Function):
    """The differentiable version of `gcn.aggregate_neighbours`."""

    @staticmethod
    @override
    def forward(context: Any, embeddings: Tensor, graphs: RecordArray) -> Tensor:
        context.graphs = graphs
        context.embedding_width = embeddings.shape[1]
        return from_numpy(gcn.aggregate_neighbours(embeddings.detach().numpy(), graphs))

    @staticmethod
    @override
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor, None]:
        [output_gradient] = output_gradients
        aggregate_shape = (len(output_gradient), -1, context.embedding_width)
        aggregate_gradient = output_gradient.contiguous().numpy().reshape(aggregate_shape)
        embedding_gradient = aggregate_gradient[:, 0].copy()
        graphs = context.graphs
        gcn.propagate_messages(embedding_gradient, aggregate_gradient, graphs["ends"], graphs["weights"], True)
        return from_numpy(embedding_gradient), None


_TORCH_OPERATIONS = gcn.ArrayOperations(
    from_numpy=from_numpy,
    apply_dense_layer=lambda inputs, weight, bias: torch.addmm(bias, inputs, weight).relu_(),
    take_rows=lambda rows, indices: rows.index_select(0, from_numpy(indices)),
    aggregate_neighbours=_AggregateNeighbours.apply,
)


class GraphNetwork(nn.Module):
    """A graph convolutional Q network. It has no state-value head, so it cannot be used for dueling DQN.

    Args:
        example_choices: Choices with graph states, which give the numbers of input features.
        embedding_width: The length of each node's embedding vector.
        convolution_count: The number of graph convolution layers.
        mlp_widths: The number of units in each hidden layer of the MLP that scores a move (a load transfer along one
            link).
    """

    def __init__(
        self, example_choices: Choices, embedding_width: int, convolution_count: int, mlp_widths: list[int]
    ) -> None:
        super().__init__()
        graphs: RecordArray = example_choices.states
        feature_counts = gcn.GraphFeatureCounts(
            node=graphs["nodes"].shape[2],
            move=example_choices.candidates.shape[1] - MOVE_FEATURE_OFFSET,
            adjacency=graphs["weights"].shape[2],
        )
        parameter_shapes = gcn.compute_parameter_shapes(feature_counts, embedding_width, convolution_count, mlp_widths)
        for parameter_name, shape in parameter_shapes.items():
            is_bias = len(shape) == 1
            initial_values = torch.zeros(shape) if is_bias else torch.randn(shape) / max(shape[0], 1) ** 0.5
            self.register_parameter(parameter_name, nn.Parameter(initial_values))

    @override
    def forward(self, choices: Choices) -> NetworkOutput:
        """Return the Q value of each candidate of `choices`, and zero as the value of each state."""
        q_values = gcn.compute_q_values(dict(self.named_parameters()), choices, _TORCH_OPERATIONS)
        return NetworkOutput(q_values, torch.zeros(len(choices)))
