"""The configuration of the variational circuit, and the interface of the executors that run it."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from hwctl.core.options import Options, Seconds

ROTATIONS_PER_QUBIT = 3
"""The number of trainable rotations of each qubit in a layer: RZ, RY and RZ."""

RealArray = NDArray[np.floating[Any]]
GradientMask = tuple[bool, bool]
"""Whether the gradient is required with respect to the inputs, and with respect to the weights."""
Encoding = Literal["y", "yz"]
ExecutorName = Literal["native", "qiskit", "pennylane"]
QubitCount = Annotated[int, Meta(ge=1, le=1000, description="an integer from 1 to 1,000")]
LayerCount = Annotated[int, Meta(ge=1, le=100_000, description="an integer from 1 to 100,000")]
ShotCount = Annotated[int, Meta(ge=1, le=10**6, description="an integer from 1 to 1,000,000")]
Seed = Annotated[int, Meta(ge=0, description="a non-negative integer")]


class CircuitConfig(Options, frozen=True):
    """The shape and execution options of a variational circuit. The fields are the arguments of `VQC`.

    The circuit encodes each input as an RY rotation, followed by an RZ if the encoding is "yz". It then applies
    strongly entangling layers (Schuld et al., 2020, figure 4). Each layer rotates every qubit, and ends with a CNOT
    ring: one CNOT from each qubit to the qubit a fixed distance further on.
    """

    n_qubits: QubitCount
    n_layers: LayerCount
    encoding: Encoding = "y"
    executor: ExecutorName = "native"
    device: Any = None
    shots: ShotCount | None = None
    seed: Seed | None = None
    max_qpu_s: Seconds = 0

    def __post_init__(self) -> None:
        if self.executor == "native" and (self.device is not None or self.shots):
            raise ValueError('device and shots need the executor "qiskit" or "pennylane", since "native" is exact')

    @property
    def ring_count(self) -> int:
        """The number of distinct CNOT patterns, called rings. Layer `i` ends with ring `i % ring_count`."""
        return min(self.n_layers, max(self.n_qubits - 1, 1))

    def list_cnots(self, layer: int) -> list[tuple[int, int]]:
        """Return the (control, target) pairs of the CNOTs at the end of layer `layer`.

        The list is empty if `n_qubits` is 1.
        """
        if self.n_qubits == 1:
            return []
        target_offset = layer % self.ring_count + 1
        return [(qubit_index, (qubit_index + target_offset) % self.n_qubits) for qubit_index in range(self.n_qubits)]


class Executor(ABC):
    """The interface for evaluating and differentiating the circuit that `config` describes.

    Inputs and outputs have the shape (samples, qubits). Weights have the shape (layers, qubits, 3).
    """

    max_threads = 1
    """The maximum number of threads that the executor may use."""

    def __init__(self, config: CircuitConfig) -> None:
        self.config = config

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the configuration, so that lookup tables and device connections are rebuilt on loading."""
        return type(self), (self.config,)

    def __deepcopy__(self, _: object) -> Executor:
        """Return `self`, so that deep copies of a `VQC` layer share one device and one `max_qpu_s` budget."""
        return self

    @abstractmethod
    def compute_outputs(self, inputs: RealArray, weights: RealArray) -> RealArray:
        """Run the circuit once for each row of `inputs`. Every subclass must implement this method.

        Args:
            inputs: The angles to encode, in radians, of shape (samples, qubits).
            weights: The trainable angles, in radians, of shape (layers, qubits, 3).

        Returns:
            The expectation value of Z on each qubit, of shape (samples, qubits).
        """

    @abstractmethod
    def compute_gradients(
        self, inputs: RealArray, weights: RealArray, output_gradient: RealArray, needs_gradient: GradientMask
    ) -> tuple[RealArray, RealArray]:
        """Backpropagate the gradient of a loss through the circuit.

        Args:
            inputs: The angles to encode, in radians, of shape (samples, qubits).
            weights: The trainable angles, in radians, of shape (layers, qubits, 3).
            output_gradient: The gradient of the loss with respect to the circuit's outputs, of shape (samples, qubits).
            needs_gradient: Two flags: whether the gradient for `inputs` is required, and whether the gradient for
                `weights` is required. An implementation may return zeros for a gradient that is not required.

        Returns:
            The gradients of the loss with respect to `inputs` and `weights`.
        """
