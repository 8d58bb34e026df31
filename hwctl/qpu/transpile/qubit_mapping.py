"""Functions that map a circuit onto a wider set of qubits, or onto only the qubits that it uses."""

from collections.abc import Sequence

from qiskit import QuantumCircuit

from hwctl.qpu.transpile.timing import IDLE_INSTRUCTIONS


def find_active_qubits(circuit: QuantumCircuit) -> list[int]:
    """Return the indices of the qubits in `circuit` that have an instruction other than a barrier or a delay."""
    active_qubits = {
        qubit
        for instruction in circuit.data
        if instruction.name not in IDLE_INSTRUCTIONS
        for qubit in instruction.qubits
    }
    return [qubit_index for qubit_index, qubit in enumerate(circuit.qubits) if qubit in active_qubits]


def expand_circuit(circuit: QuantumCircuit, qubits: Sequence[int], width: int) -> QuantumCircuit:
    """Return a copy of `circuit` that is widened to `width` qubits, with its qubit n moved to index `qubits[n]`."""
    return _create_empty_circuit(circuit, width).compose(circuit, qubits, circuit.clbits)


def remove_idle_qubits(circuit: QuantumCircuit) -> tuple[QuantumCircuit, list[int]]:
    """Return `circuit` without its idle qubits, and the original indices of the remaining qubits.

    A qubit is idle if no instruction other than a barrier or a delay acts on it.
    """
    active_indices = find_active_qubits(circuit)
    if len(active_indices) == circuit.num_qubits:
        return circuit, active_indices
    reduced_circuit = _create_empty_circuit(circuit, len(active_indices))
    for variable in circuit.iter_declared_vars():
        reduced_circuit.add_uninitialized_var(variable)
    for stretch in circuit.iter_declared_stretches():
        reduced_circuit.add_stretch(stretch)
    qubit_map = {
        circuit.qubits[qubit_index]: qubit
        for qubit_index, qubit in zip(active_indices, reduced_circuit.qubits, strict=True)
    }
    for instruction in circuit.data:
        mapped_qubits = [qubit_map[qubit] for qubit in instruction.qubits if qubit in qubit_map]
        if len(mapped_qubits) == len(instruction.qubits):
            reduced_circuit._append(
                instruction.replace(qubits=mapped_qubits)
            )  # `_append` is Qiskit's documented fast path.
        elif mapped_qubits:
            reduced_circuit.barrier(mapped_qubits)
    return reduced_circuit, active_indices


def _create_empty_circuit(template: QuantumCircuit, width: int) -> QuantumCircuit:
    """Return an empty circuit of `width` qubits, with the classical bits and registers of `template`."""
    circuit = QuantumCircuit(width)
    circuit.add_bits(template.clbits)
    for register in template.cregs:
        circuit.add_register(register)
    return circuit
