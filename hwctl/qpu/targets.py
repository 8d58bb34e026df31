"""Builders of the Qiskit `Target` objects against which circuits are transpiled."""

from collections.abc import Sequence
from typing import Any

from qiskit.circuit import Gate
from qiskit.circuit.controlflow import get_control_flow_name_mapping
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.transpiler import InstructionProperties, Target

from hwctl.domains.quantum.types import DEAD_ERROR_RATE

BASIS_GATES = ("rz", "sx", "x", "cx")
"""The gates that every device has, or can synthesize without additional two-qubit gates."""
DYNAMIC_INSTRUCTIONS = ("reset", "delay", *get_control_flow_name_mapping())
"""The instructions other than gates and measurements that a circuit can contain and a device may not support."""


def build_region_target(target: Target, qubits: Sequence[int]) -> Target:
    """Build a target that contains only some of a device's qubits.

    This keeps routing within those qubits, which an initial layout alone would not do.

    Args:
        target: The Qiskit `Target` of the entire device, which lists its instructions and their error rates.
        qubits: The indices of the physical qubits to keep. `qubits[n]` becomes qubit n of the result.

    Returns:
        A target with the device's gates, `measure` and `DYNAMIC_INSTRUCTIONS`. An instruction is omitted on the qubits
        for which it is faulty. `rzz` is omitted entirely if the device has `cz`.
    """
    new_indices = {qubit: new_index for new_index, qubit in enumerate(qubits)}
    qubit_properties = [target.qubit_properties[qubit] for qubit in qubits] if target.qubit_properties else None
    restricted_target = Target(num_qubits=len(qubits), dt=target.dt, qubit_properties=qubit_properties)
    for operation_name in sorted(target.operation_names):
        operation = target.operation_from_name(operation_name)
        if not isinstance(operation, Gate) and operation_name not in ("measure", *DYNAMIC_INSTRUCTIONS):
            continue
        # IBM's rzz accepts only a range of angles, which a parameter's value can exceed.
        if operation_name == "rzz" and "cz" in target:
            continue
        if isinstance(operation, type):
            restricted_target.add_instruction(operation, name=operation_name)
        elif None in target[operation_name]:
            if operation.num_qubits <= len(qubits):
                restricted_target.add_instruction(operation, name=operation_name)
        else:
            usable_properties = {
                tuple(new_indices[qubit] for qubit in operand_qubits): instruction_properties
                for operand_qubits, instruction_properties in target[operation_name].items()
                if all(qubit in new_indices for qubit in operand_qubits) and not _is_faulty(instruction_properties)
            }
            if usable_properties:
                restricted_target.add_instruction(operation, usable_properties, name=operation_name)
    return restricted_target


def build_routing_target(gate_errors: dict[tuple[int, int], float], readout_errors: Sequence[float]) -> Target:
    """Return a generic target for layout and routing, with the given coupler and readout error rates.

    It supports `BASIS_GATES`, `measure` and `DYNAMIC_INSTRUCTIONS`, and every coupler works in both directions.
    """
    target = Target(num_qubits=len(readout_errors))
    standard_gates = get_standard_gate_name_mapping()
    for operation_name in ("rz", "sx", "x", "reset", "delay", "measure"):
        error_rates = readout_errors if operation_name == "measure" else [0.0] * len(readout_errors)
        instruction_properties = {
            (qubit,): InstructionProperties(error=error_rate) for qubit, error_rate in enumerate(error_rates)
        }
        target.add_instruction(standard_gates[operation_name], instruction_properties)
    reversed_errors = {
        (second_qubit, first_qubit): error_rate for (first_qubit, second_qubit), error_rate in gate_errors.items()
    }
    cx_properties = {
        qubit_pair: InstructionProperties(error=error_rate)
        for qubit_pair, error_rate in (gate_errors | reversed_errors).items()
    }
    target.add_instruction(standard_gates["cx"], cx_properties)
    for operation_name, operation_class in get_control_flow_name_mapping().items():
        target.add_instruction(operation_class, name=operation_name)
    return target


def _is_faulty(instruction_properties: Any) -> bool:
    return bool(instruction_properties and (instruction_properties.error or 0) >= DEAD_ERROR_RATE)
