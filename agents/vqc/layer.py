"""The variational circuit as a torch layer."""

from typing import Any, override

import torch
from torch import Tensor, nn

from hwctl.agents.vqc.circuit import ROTATIONS_PER_QUBIT, CircuitConfig, Encoding, Executor, ExecutorName, RealArray
from hwctl.agents.vqc.executors.registry import create_executor
from hwctl.core.errors import InputError
from hwctl.core.options import convert

_INITIAL_WEIGHT_STD = 0.3
"""The standard deviation in radians. With uniform angles, a wide circuit's outputs and gradients would vanish."""


class VQC(nn.Module):
    """A variational quantum circuit as a torch layer.

    The layer maps inputs of shape (..., n_qubits) to the expectation value of Z on each qubit. The circuit equals
    PennyLane's `AngleEmbedding(rotation="Y")` followed by `StronglyEntanglingLayers(weights)`. The layer supports only
    first derivatives, with respect to its inputs and weights.

    Args:
        n_qubits: The number of qubits, and thus of inputs and outputs, from 1 to 1,000.
        n_layers: The number of entangling layers, from 1 to 100,000.
        encoding: "y" (the default) encodes each input as an RY rotation; "yz" adds an RZ by the same angle.
        executor: "native" (the default) simulates exactly, with adjoint gradients. "qiskit" and "pennylane" run on a
            device, with parameter-shift gradients.
        device: For "qiskit", a device name or `BackendV2`; the default is Aer without noise. For "pennylane", a
            PennyLane device or its name; the default is `default.qubit`.
        shots: The number of shots per circuit, from 1 to 1,000,000. The default is 1,024 on Qiskit's devices. Other
            PennyLane devices use their own setting, which is normally exact.
        seed: The seed of the simulated shots, for "qiskit" and for PennyLane's own simulators given by name. The
            default is a random seed.
        max_qpu_s: The budget of "qiskit" on a real device, in seconds, shared by all copies of the layer in this
            process. The default is 60.

    Raises:
        InputError: If an argument is invalid, `device` or `shots` is given with "native", the executor's package is
            not installed, or the circuit does not fit the device or the available memory.
        BackendError: If a real device cannot be reached.
    """

    def __init__(
        self,
        n_qubits: int,
        n_layers: int,
        encoding: Encoding = "y",
        executor: ExecutorName = "native",
        *,
        device: Any = None,
        shots: int | None = None,
        seed: int | None = None,
        max_qpu_s: float = 60.0,
    ) -> None:
        super().__init__()
        config_arguments = {
            "n_qubits": n_qubits,
            "n_layers": n_layers,
            "encoding": encoding,
            "executor": executor,
            "device": device,
            "shots": shots,
            "seed": seed,
            "max_qpu_s": max_qpu_s,
        }
        self.executor = create_executor(convert(config_arguments, CircuitConfig, "VQC"))
        """The executor that evaluates and differentiates the circuit."""
        self.weights = nn.Parameter(_INITIAL_WEIGHT_STD * torch.randn(n_layers, n_qubits, ROTATIONS_PER_QUBIT))
        """The trainable angles in radians, of shape (n_layers, n_qubits, 3)."""

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        """Run the circuit on a batch of inputs.

        The circuit is computed in float64 if `inputs` or `weights` is float64. Otherwise, it is computed in float32.

        Args:
            inputs: The angles to encode in radians, as a real tensor of shape (..., n_qubits).

        Returns:
            The expectation value of Z on each qubit, with the shape and torch device of `inputs`.

        Raises:
            InputError: If `inputs` or `weights` has the wrong type or shape, a value sent to a device is not finite,
                or the run would exceed the limit on memory, simulation time or `max_qpu_s`.
            BackendError: If a job on a real device fails.
        """
        config = self.executor.config
        weights = self.weights
        if not isinstance(inputs, Tensor) or inputs.is_complex():
            raise InputError(f"VQC takes a real tensor, not {getattr(inputs, 'dtype', '')} {type(inputs).__name__}")
        if inputs.shape[-1:] != (config.n_qubits,):
            raise InputError(f"VQC takes inputs of shape (batch, {config.n_qubits}), not {tuple(inputs.shape)}")
        expected_shape = (config.n_layers, config.n_qubits, ROTATIONS_PER_QUBIT)
        if weights.shape != expected_shape:
            raise InputError(f"VQC's weights have the shape {tuple(weights.shape)}; expected {expected_shape}")
        output_dtype = torch.promote_types(inputs.dtype, weights.dtype)
        compute_dtype = torch.promote_types(output_dtype, torch.float32)
        flat_inputs = inputs.reshape(-1, config.n_qubits).to("cpu", compute_dtype)
        outputs: Tensor = _CircuitFunction.apply(flat_inputs, weights.to("cpu", compute_dtype), self.executor)
        return outputs.view(inputs.shape).to(inputs.device, output_dtype)

    @override
    def extra_repr(self) -> str:
        """Describe the layer for `repr`.

        Returns:
            The shape, encoding and executor of the circuit.
        """
        config = self.executor.config
        return f"{config.n_qubits}, {config.n_layers}, encoding={config.encoding!r}, executor={config.executor!r}"


class _CircuitFunction(torch.autograd.Function):
    """The autograd function that delegates the forward and backward passes to an `Executor`."""

    @staticmethod
    @override
    def forward(context: Any, inputs: Tensor, weights: Tensor, executor: Executor) -> Tensor:
        executor.max_threads = torch.get_num_threads()
        context.executor = executor
        context.save_for_backward(inputs, weights)
        return torch.from_numpy(executor.compute_outputs(_to_numpy(inputs), _to_numpy(weights)))

    @staticmethod
    @override
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        if torch.is_grad_enabled():  # With torch's `once_differentiable`, some second derivatives would be zero.
            raise NotImplementedError("VQC has first derivatives only, so it cannot be used with create_graph=True")
        inputs, weights = context.saved_tensors
        input_gradient, weight_gradient = context.executor.compute_gradients(
            _to_numpy(inputs), _to_numpy(weights), _to_numpy(output_gradient), context.needs_input_grad[:2]
        )
        return torch.from_numpy(input_gradient), torch.from_numpy(weight_gradient), None


def _to_numpy(tensor: Tensor) -> RealArray:
    return tensor.contiguous().numpy(force=True)
