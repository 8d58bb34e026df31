"""Mirror circuits (random gates, then their inverse), whose ideal outcome is known without simulation.

Generated tasks run as these circuits.
"""

import numpy as np
from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister

from hwctl.core.jit.arrays import RecordArray


def build_mirror_circuit(task: RecordArray, rng: np.random.Generator) -> tuple[QuantumCircuit, int]:
    """Build a circuit that prepares a random basis state, applies random gates and then applies their inverse.

    Args:
        task: A row of the task table. `width` is the number of qubits. `gates` and `two_qubit_gates` set the total gate
            count and the CX count. `coupling` is the probability that a CX gate acts on an arbitrary pair of qubits
            instead of an adjacent pair.
        rng: The random number generator that draws the gates and the basis state.

    Returns:
        The circuit, and its noiseless outcome as an integer. Bit n of the integer is the measured value of qubit n.
    """
    qubit_count = int(task["width"])
    first_half = _build_random_half(task, rng)
    flipped_qubits = np.flatnonzero(rng.integers(2, size=qubit_count)).tolist()
    circuit = QuantumCircuit(QuantumRegister(qubit_count), ClassicalRegister(qubit_count, "r0"))
    for qubit in flipped_qubits:
        circuit.x(qubit)
    circuit.compose(first_half, inplace=True)
    circuit.barrier()  # Prevents the transpiler from cancelling the two halves.
    circuit.compose(first_half.inverse(), inplace=True)
    circuit.measure(range(qubit_count), range(qubit_count))
    return circuit, sum(1 << qubit for qubit in flipped_qubits)


def _build_random_half(task: RecordArray, rng: np.random.Generator) -> QuantumCircuit:
    """Return the first half of the mirror circuit for `task`: random U and CX gates in random order.

    It has `task["gates"] // 2` gates, and at least one. Of these, `task["two_qubit_gates"] // 2` are CX gates.
    """
    qubit_count = int(task["width"])
    gate_count = max(int(task["gates"]) // 2, 1)
    two_qubit_gate_count = int(task["two_qubit_gates"]) // 2
    circuit = QuantumCircuit(qubit_count)
    for is_two_qubit_gate in rng.permutation(gate_count) < two_qubit_gate_count:
        if not is_two_qubit_gate:
            circuit.u(*rng.uniform(0, 2 * np.pi, 3), int(rng.integers(qubit_count)))
            continue
        is_arbitrary_pair = rng.random() < task["coupling"]
        qubit_pair = (
            rng.choice(qubit_count, 2, replace=False)
            if is_arbitrary_pair
            else rng.integers(qubit_count - 1) + rng.permutation(2)
        )
        circuit.cx(*qubit_pair.tolist())
        # The barrier prevents the transpiler from merging gates, which would leave fewer than the task specifies.
        circuit.barrier(qubit_pair.tolist())
    return circuit
