"""The scoring network with a variational circuit as its state encoder."""

from math import pi
from typing import override

import torch
from torch import Tensor, nn

from hwctl.agents.learn.networks import Scorer
from hwctl.agents.vqc.layer import VQC
from hwctl.core.training.problem import Choices


class HybridScorer(Scorer):
    """A `Scorer` that encodes the state features with a variational quantum circuit before its two MLPs read them.

    Args:
        example_choices: Any `Choices` of the problem. Only its numbers of feature columns are used.
        hidden_width: The number of units in each hidden layer of the MLP that scores the candidate actions.
        circuit: The layer that maps one rotation angle per qubit to one expectation value per qubit.
    """

    def __init__(self, example_choices: Choices, hidden_width: int, circuit: VQC) -> None:
        qubit_count = circuit.executor.config.n_qubits
        super().__init__(example_choices, hidden_width, qubit_count)
        self.angles = nn.Linear(example_choices.states.shape[1], qubit_count)
        self.circuit = circuit

    @override
    def encode_states(self, states: Tensor) -> Tensor:
        expectation_values: Tensor = self.circuit(pi / 2 * torch.tanh(self.angles(states)))
        return expectation_values
