"""Small circuits with known outcomes, and helpers that compile them and read their counts."""

from pathlib import Path

from qiskit import QuantumCircuit, qasm2

from hwctl.qpu.device_lookup import find_device
from hwctl.qpu.transpile.program import Program


def make_ghz_circuit(width):
    circuit = QuantumCircuit(width)
    circuit.h(0)
    for qubit_index in range(1, width):
        circuit.cx(qubit_index - 1, qubit_index)
    circuit.measure_all()
    return circuit


def make_bitstring_circuit(bitstring):
    """Return a circuit that has a CNOT on each pair of adjacent qubits, and whose ideal outcome is `bitstring`."""
    circuit = QuantumCircuit(len(bitstring))
    previous_bit = "0"
    for qubit_index, bit in enumerate(reversed(bitstring)):
        if qubit_index > 0:
            circuit.cx(qubit_index - 1, qubit_index)
        if bit != previous_bit:
            circuit.x(qubit_index)
        previous_bit = bit
    circuit.measure_all()
    return circuit


def write_bitstring_circuits(*bitstrings):
    """Write an OpenQASM 2 file for each of `bitstrings` to the working directory, and return the file names."""
    file_names = [f"{bitstring}.qasm" for bitstring in bitstrings]
    for file_name, bitstring in zip(file_names, bitstrings, strict=True):
        Path(file_name).write_text(qasm2.dumps(make_bitstring_circuit(bitstring)))
    return file_names


def compile_for_best_placement(circuit, device_name):
    """Transpile `circuit` for the top-ranked physical qubits of the named device. Return (device, executable)."""
    device = find_device(device_name)
    program = Program(circuit)
    best_qubits = tuple(program.get_placements(device).qubits[0].tolist())
    return device, program.get_executable(device, best_qubits)


def get_most_frequent_outcome(counts):
    return max(counts, key=counts.get)
