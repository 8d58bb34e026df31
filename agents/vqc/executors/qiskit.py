"""The executor for Qiskit backends, whose outputs have shot noise and the backend's errors."""

from typing import override

import numpy as np
from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister
from qiskit.circuit import ParameterVector
from qiskit_aer import AerSimulator

from hwctl.agents.vqc.circuit import ROTATIONS_PER_QUBIT, CircuitConfig
from hwctl.agents.vqc.executors.parameter_shift import DEFAULT_SHOTS, ParameterShiftExecutor
from hwctl.core.jit.arrays import FloatArray
from hwctl.qpu.device_lookup import find_device
from hwctl.qpu.jobs.runner import CircuitRunner


class QiskitExecutor(ParameterShiftExecutor):
    """An executor that runs the circuit on a Qiskit device.

    The last layer's CNOTs only permute the measurement outcomes. They are therefore applied classically, as XORs of the
    measured bits, which avoids their gate errors.
    """

    def __init__(self, config: CircuitConfig) -> None:
        super().__init__(config)
        device = find_device(AerSimulator if config.device is None else config.device)
        shot_count = config.shots or DEFAULT_SHOTS
        self.runner = CircuitRunner(_build_circuit(config), device, shot_count, config.max_qpu_s, config.seed)
        self.values_per_row = shot_count * config.n_qubits // 8

    @override
    def compute_expectations(self, angles: FloatArray) -> FloatArray:
        # The axes of `measured_bits` are qubit, row and shot.
        measured_bits = np.ascontiguousarray(self.runner.run(angles).transpose(2, 0, 1))
        for control_qubit, target_qubit in self.config.list_cnots(self.config.n_layers - 1):
            measured_bits[target_qubit] ^= measured_bits[control_qubit]
        return np.asarray(1 - 2 * measured_bits.mean(axis=2).T)


def _build_circuit(config: CircuitConfig) -> QuantumCircuit:
    """Return the Qiskit circuit that `config` describes, with a parameter for each angle.

    The last layer's CNOTs are omitted, because `QiskitExecutor` applies them to the measured bits.
    """
    qubit_indices = range(config.n_qubits)
    circuit = QuantumCircuit(QuantumRegister(config.n_qubits), ClassicalRegister(config.n_qubits, "r0"))
    angles_per_qubit = len(config.encoding) + ROTATIONS_PER_QUBIT * config.n_layers
    angle_parameters = iter(ParameterVector("angles", config.n_qubits * angles_per_qubit))
    for qubit_index in qubit_indices:
        circuit.ry(next(angle_parameters), qubit_index)
    if config.encoding == "yz":
        for qubit_index in qubit_indices:
            circuit.rz(next(angle_parameters), qubit_index)
    for layer_index in range(config.n_layers):
        if layer_index > 0:
            for control_qubit, target_qubit in config.list_cnots(layer_index - 1):
                circuit.cx(control_qubit, target_qubit)
        for qubit_index in qubit_indices:
            circuit.rz(next(angle_parameters), qubit_index)
            circuit.ry(next(angle_parameters), qubit_index)
            circuit.rz(next(angle_parameters), qubit_index)
    circuit.measure(qubit_indices, qubit_indices)
    return circuit
