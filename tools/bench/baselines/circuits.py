"""Implementations of the VQC layer's circuit in hwctl and other libraries, for timing.

`python -m tools.bench.baselines.circuits NAME QUBITS BATCH_SIZE` times one implementation, and prints the seconds per
call followed by the flattened result.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tools.bench.timing import time_call

LAYER_COUNT = 3
SHOTS = 1024
JIT_IMPLEMENTATIONS = ("native", "TensorCircuit-NG")

type Benchmark = Callable[[], Any]


def generate_angles(qubit_count: int, batch_size: int) -> tuple[Any, Any]:
    """Return random rotation angles for the benchmarked circuit, as `(inputs, weights)`. The seed is always 0."""
    rng = np.random.default_rng(0)
    inputs = 0.4 * rng.standard_normal((batch_size, qubit_count), np.float32)
    weights = 0.4 * rng.standard_normal((LAYER_COUNT, qubit_count, 3), np.float32)
    return inputs, weights


def _build_qnode(device: Any, qubit_count: int, **qnode_options: Any) -> Any:
    import pennylane as qml

    @qml.qnode(device, **qnode_options)
    def run_circuit(inputs: Any, weights: Any) -> Any:
        qml.AngleEmbedding(inputs, range(qubit_count), rotation="Y")
        qml.StronglyEntanglingLayers(weights, range(qubit_count))
        return [qml.expval(qml.Z(wire)) for wire in range(qubit_count)]

    return run_circuit


def _build_gradient_benchmark(forward: Callable[[Any, Any], Any], inputs: Any, weights: Any) -> Benchmark:
    """Return a function that runs one forward and backward pass. The loss is the sum of the squared outputs."""
    import torch

    inputs = torch.as_tensor(inputs).requires_grad_()
    weights = torch.as_tensor(weights).requires_grad_()

    def compute_weight_gradient() -> Any:
        _, weight_gradient = torch.autograd.grad(forward(inputs, weights).square().sum(), (inputs, weights))
        return weight_gradient

    return compute_weight_gradient


def build_native_benchmark(inputs: Any, weights: Any) -> Benchmark:
    import torch

    from hwctl.agents.vqc import VQC

    layer = VQC(inputs.shape[1], LAYER_COUNT)
    layer.load_state_dict({"weights": torch.tensor(weights)})
    return _build_gradient_benchmark(lambda inputs, _: layer(inputs), inputs, layer.weights)


def _build_pennylane_benchmark(
    device_name: str, inputs: Any, weights: Any, device_options: dict[str, Any], **qnode_options: Any
) -> Benchmark:
    import pennylane as qml
    import torch

    qubit_count = inputs.shape[1]
    device = qml.device(device_name, wires=qubit_count, **device_options)
    qnode = _build_qnode(device, qubit_count, interface="torch", **qnode_options)
    return _build_gradient_benchmark(lambda inputs, weights: torch.stack(qnode(inputs, weights)), inputs, weights)


def build_default_qubit_benchmark(inputs: Any, weights: Any) -> Benchmark:
    return _build_pennylane_benchmark("default.qubit", inputs, weights, {}, diff_method="backprop")


def build_lightning_benchmark(inputs: Any, weights: Any) -> Benchmark:
    """Return a function that computes the weight gradient on PennyLane's `lightning.qubit`, for timing.

    The device uses single precision, and one adjoint pass for all outputs.
    """
    return _build_pennylane_benchmark(
        "lightning.qubit", inputs, weights, {"c_dtype": np.complex64}, diff_method="adjoint", device_vjp=True
    )


def build_tensorcircuit_benchmark(inputs: Any, weights: Any) -> Benchmark:
    """Return a function that computes the weight gradient with TensorCircuit-NG and JAX's jit and vmap, for timing.

    Each qubit's rotations in a layer are fused into one gate.
    """
    import jax
    import jax.numpy as jnp
    import tensorcircuit as tc

    tc.set_backend("jax")
    tc.set_contractor("plain")
    qubit_count = inputs.shape[1]
    basis_bits = np.arange(2**qubit_count)[:, None] >> np.arange(qubit_count)[::-1] & 1
    z_eigenvalues = (1 - 2 * basis_bits).astype(np.float32)

    def build_rotation(first_rz_angle: Any, ry_angle: Any, last_rz_angle: Any) -> Any:
        diagonal = jnp.exp(-0.5j * (first_rz_angle + last_rz_angle)) * jnp.cos(ry_angle / 2)
        off_diagonal = jnp.exp(-0.5j * (first_rz_angle - last_rz_angle)) * jnp.sin(ry_angle / 2)
        return jnp.array([[diagonal, -off_diagonal.conj()], [off_diagonal, diagonal.conj()]])

    def compute_outputs(input_angles: Any, weights: Any) -> Any:
        circuit = tc.Circuit(qubit_count)
        for layer_index in range(LAYER_COUNT):
            for qubit_index in range(qubit_count):
                gate_matrix = build_rotation(*weights[layer_index, qubit_index])
                if layer_index == 0:
                    gate_matrix = gate_matrix @ build_rotation(0.0, input_angles[qubit_index], 0.0)
                circuit.any(qubit_index, unitary=gate_matrix)
            for qubit_index in range(qubit_count):
                circuit.cnot(qubit_index, (qubit_index + layer_index % (qubit_count - 1) + 1) % qubit_count)
        return circuit.probability() @ z_eigenvalues

    def compute_loss(inputs: Any, weights: Any) -> Any:
        return jnp.square(jax.vmap(compute_outputs, (0, None))(inputs, weights)).sum()

    compute_gradients = jax.jit(jax.grad(compute_loss, (0, 1)))

    def compute_weight_gradient() -> Any:
        _, weight_gradient = jax.block_until_ready(compute_gradients(inputs, weights))
        return weight_gradient

    return compute_weight_gradient


def build_qiskit_benchmark(inputs: Any, weights: Any, device: str | None) -> Benchmark:
    import torch

    from hwctl.agents.vqc import VQC

    layer = VQC(inputs.shape[1], LAYER_COUNT, executor="qiskit", device=device, shots=SHOTS).requires_grad_(False)
    layer.load_state_dict({"weights": torch.tensor(weights)})
    return lambda: layer(torch.tensor(inputs))


def build_pennylane_qiskit_benchmark(inputs: Any, weights: Any, is_noisy: bool) -> Benchmark:
    import pennylane as qml
    from qiskit_ibm_runtime.fake_provider import FakeGuadalupeV2

    qubit_count = inputs.shape[1]
    if is_noisy:  # `qiskit.aer` does not route circuits, so a device's noise requires `qiskit.remote`.
        device = qml.device("qiskit.remote", 16, backend=FakeGuadalupeV2())
    else:
        device = qml.device("qiskit.aer", qubit_count)
    qnode = _build_qnode(device, qubit_count, shots=SHOTS, diff_method=None)
    return lambda: np.transpose(qnode(inputs.astype(float), weights.astype(float)))


BENCHMARK_BUILDERS: dict[str, Callable[[Any, Any], Benchmark]] = {
    "native": build_native_benchmark,
    "default.qubit": build_default_qubit_benchmark,
    "lightning.qubit": build_lightning_benchmark,
    "TensorCircuit-NG": build_tensorcircuit_benchmark,
    "qiskit": partial(build_qiskit_benchmark, device=None),
    "qiskit, noisy": partial(build_qiskit_benchmark, device="fake_guadalupe"),
    "pennylane-qiskit": partial(build_pennylane_qiskit_benchmark, is_noisy=False),
    "pennylane-qiskit, noisy": partial(build_pennylane_qiskit_benchmark, is_noisy=True),
}


def main() -> None:
    implementation_name, qubit_count_text, batch_size_text = sys.argv[1:]
    benchmark = BENCHMARK_BUILDERS[implementation_name](*generate_angles(int(qubit_count_text), int(batch_size_text)))
    result, call_s = time_call(benchmark)
    # The first call has cold caches and includes any JIT compilation, so it is repeated unless it is slow.
    if call_s < 8 or implementation_name in JIT_IMPLEMENTATIONS:
        _, warm_call_s = time_call(benchmark)
        repeat_count = max(min(int(1 / warm_call_s), 500), 1)
        _, call_s = time_call(benchmark, repeat_count)
    print(call_s, *np.asarray(result).ravel())


if __name__ == "__main__":
    main()
