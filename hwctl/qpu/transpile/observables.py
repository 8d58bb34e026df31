"""Estimation of observables with one circuit whose final basis rotations are parameters.

Each measurement basis is only another row of parameter values, so all bases are measured on the same qubits after one
transpilation.
"""

from collections import defaultdict
from functools import cache, lru_cache
from typing import Any

import numpy as np
from qiskit import ClassicalRegister, QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.quantum_info import PauliList

from hwctl.core.jit.arrays import BoolArray, FloatArray
from hwctl.qpu.jobs.samples import build_register_layout
from hwctl.qpu.transpile.qubit_mapping import find_active_qubits

_BASIS_ANGLES = {"I": (0.0, 0.0), "Z": (0.0, 0.0), "X": (0.0, -np.pi / 2), "Y": (-np.pi / 2, -np.pi / 2)}
"""The angles of the RZ and the subsequent RY that rotate each Pauli axis onto Z."""
_EIGENVALUES = {
    "Z": (1, -1),
    "X": (1, -1),
    "Y": (1, -1),
    "0": (1, 0),
    "+": (1, 0),
    "r": (1, 0),
    "1": (0, 1),
    "-": (0, 1),
    "l": (0, 1),
}
"""The eigenvalues for the measured bits 0 and 1, for each Pauli and projector in Qiskit's observable labels."""
_PROJECTOR_AXES = str.maketrans("01+-rl", "ZZXXYY")
_REGISTER_NAME = "hwctl_basis"

Observable = dict[str, float]
"""The coefficient of each term, by a label whose character n acts on qubit n."""


class MeasurementPlan:
    """A circuit and parameter values that measure the observables of one Qiskit `EstimatorPub`.

    A pub is a circuit with its observables and parameter values. Run the plan's `circuit` with its `parameter_values`,
    and pass the samples to `estimate_observables`.

    Args:
        pub: The `EstimatorPub` whose observables to measure. Its circuit is not modified.
        pub_values: The pub's parameter values, with one row per set of values and one column per element of
            `pub.circuit.parameters`.
    """

    def __init__(self, pub: Any, pub_values: FloatArray) -> None:
        self._shape = pub.shape
        self._observables = _broadcast_observables(pub, len(pub_values))
        pauli_labels_by_row: dict[int, set[str]] = defaultdict(set)
        for row_index, observable in self._observables:
            pauli_labels_by_row[row_index].update(label.translate(_PROJECTOR_AXES) for label in observable)
        pauli_labels = set().union(*pauli_labels_by_row.values())
        observed_qubits = {
            qubit for label in pauli_labels for qubit, pauli_axis in enumerate(label) if pauli_axis != "I"
        }

        circuit = pub.circuit.remove_final_measurements(inplace=False) if pub.circuit.num_clbits else pub.circuit.copy()
        self._measured_qubits = sorted(observed_qubits.union(find_active_qubits(circuit))) or [0]
        basis_parameters = _append_basis_measurement(circuit, self._measured_qubits)
        self.circuit = circuit
        """The pub's circuit, followed by the parameterized basis rotations and the measurements."""
        self._sample_columns = build_register_layout(circuit).columns[_REGISTER_NAME]

        self._execution_indices: dict[tuple[int, str], int] = {}
        """The row of `parameter_values` that measures a Pauli label, by row of the pub's values and label."""
        parameter_rows: list[list[float]] = []
        for row_index, row_pauli_labels in pauli_labels_by_row.items():
            for commuting_labels in _group_commuting_labels(frozenset(row_pauli_labels)):
                self._execution_indices.update({(row_index, label): len(parameter_rows) for label in commuting_labels})
                # "I" sorts before "X", "Y" and "Z", so the maximum is the axis that the group measures.
                measurement_axes = [max(label[qubit] for label in commuting_labels) for qubit in self._measured_qubits]
                basis_angles = [angle for pauli_axis in measurement_axes for angle in _BASIS_ANGLES[pauli_axis]]
                parameter_rows.append([*pub_values[row_index], *basis_angles])
        column_by_parameter = {
            parameter: column_index
            for column_index, parameter in enumerate([*pub.circuit.parameters, *basis_parameters])
        }
        self.parameter_values = np.array(parameter_rows)[
            :, [column_by_parameter[parameter] for parameter in circuit.parameters]
        ]
        """The values for `circuit`, with one row per set of the pub's values and measurement basis."""

    def estimate_observables(self, samples: BoolArray) -> tuple[FloatArray, FloatArray]:
        """Return the expectation values and their standard errors. `samples` has the shape (rows, shots, bits)."""
        expectation_values = np.zeros(len(self._observables))
        variances_of_means = np.zeros(len(self._observables))
        for observable_index, (row_index, observable) in enumerate(self._observables):
            sums_by_execution: dict[int, Any] = defaultdict(float)
            for label, coefficient in observable.items():
                execution_index = self._execution_indices[row_index, label.translate(_PROJECTOR_AXES)]
                sums_by_execution[execution_index] += self._evaluate_term(label, coefficient, samples[execution_index])
            expectation_values[observable_index] = sum(shot_values.mean() for shot_values in sums_by_execution.values())
            variances_of_means[observable_index] = sum(
                shot_values.var() / len(shot_values) for shot_values in sums_by_execution.values()
            )
        return expectation_values.reshape(self._shape), np.sqrt(variances_of_means).reshape(self._shape)

    def _evaluate_term(self, label: str, coefficient: float, samples: BoolArray) -> FloatArray:
        """Return the value of one term of an observable in each shot: its coefficient times the measured eigenvalue."""
        shot_values = np.full(len(samples), coefficient)
        for column_index, qubit in zip(self._sample_columns, self._measured_qubits, strict=True):
            if label[qubit] != "I":
                shot_values = shot_values * np.take(_EIGENVALUES[label[qubit]], samples[:, column_index])
        return shot_values


def _broadcast_observables(pub: Any, row_count: int) -> list[tuple[int, Observable]]:
    """Return a flat list of (row index, observable) pairs, one for each expectation value that `pub` requests.

    The observables of the `EstimatorPub` are broadcast against its sets of parameter values. The row index selects one
    of those `row_count` sets, in flattened order.
    """
    row_indices = np.arange(row_count).reshape(pub.parameter_values.shape)
    flat_row_indices = np.broadcast_to(row_indices, pub.shape).ravel().tolist()
    observables = np.broadcast_to(np.asarray(pub.observables), pub.shape).ravel()
    # Qiskit's labels have the last qubit first.
    return [
        (row_index, {label[::-1]: coefficient for label, coefficient in observable.items()})
        for row_index, observable in zip(flat_row_indices, observables, strict=True)
    ]


def _append_basis_measurement(circuit: QuantumCircuit, qubits: list[int]) -> list[Parameter]:
    """Append parameterized RZ and RY rotations and a measurement to each given qubit. Return the new parameters."""
    register = ClassicalRegister(len(qubits), _REGISTER_NAME)
    circuit.add_register(register)
    basis_parameters = []
    for qubit in qubits:
        z_angle_parameter, y_angle_parameter = _get_basis_parameters(qubit)
        circuit.rz(z_angle_parameter, qubit)
        circuit.ry(y_angle_parameter, qubit)
        basis_parameters += [z_angle_parameter, y_angle_parameter]
    circuit.measure(qubits, register)
    return basis_parameters


@cache
def _get_basis_parameters(qubit: int) -> tuple[Parameter, Parameter]:
    """Return the `Parameter` objects for the RZ and RY angles that select a qubit's measurement basis.

    The objects are cached, so that a rebuilt circuit equals the earlier one and is found in the `ProgramCache`.
    """
    return Parameter(f"{_REGISTER_NAME}_z{qubit}"), Parameter(f"{_REGISTER_NAME}_y{qubit}")


@lru_cache(64)
def _group_commuting_labels(labels: frozenset[str]) -> list[list[str]]:
    """Partition the Pauli `labels` into qubit-wise commuting groups."""
    return [pauli_group.to_labels() for pauli_group in PauliList(sorted(labels)).group_qubit_wise_commuting()]
