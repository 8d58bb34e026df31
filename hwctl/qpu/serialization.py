"""QPY serialization of circuits. The units of delays are stored separately, because QPY discards them."""

import io
from collections.abc import Callable

from qiskit import QuantumCircuit, qpy
from qiskit.circuit import CircuitInstruction, Delay, Gate

from hwctl.qpu.errors import wrap_qiskit_errors


def serialize_circuit(circuit: QuantumCircuit) -> tuple[bytes, list[str]]:
    """Return the QPY bytes of `circuit`, and a list with the time unit of each of its delays.

    The units are returned separately because the QPY format does not store them.
    """
    delay_units: list[str] = []

    def record_unit(instruction: CircuitInstruction) -> Delay:
        delay_units.append(instruction.operation.unit)
        return instruction.operation

    qpy_buffer = io.BytesIO()
    with wrap_qiskit_errors("cannot be saved as QPY"):
        _map_delays(circuit, record_unit)
        qpy.dump(circuit, qpy_buffer)
    return qpy_buffer.getvalue(), delay_units


def deserialize_circuit(qpy_bytes: bytes, delay_units: list[str]) -> QuantumCircuit:
    """Rebuild a circuit from the `qpy_bytes` and `delay_units` that `serialize_circuit` returned."""
    [circuit] = qpy.load(io.BytesIO(qpy_bytes))
    remaining_units = iter(delay_units)

    def restore_unit(instruction: CircuitInstruction) -> Delay:
        delay_unit = next(remaining_units)
        # The duration is read from `params`, because `operation` cannot be constructed for a value such as 1.5 dt.
        return instruction.operation if delay_unit == "expr" else Delay(instruction.params[0], delay_unit)

    return _map_delays(circuit, restore_unit) if delay_units else circuit


def _map_delays(circuit: QuantumCircuit, transform: Callable[[CircuitInstruction], Delay]) -> QuantumCircuit:
    """Return `circuit` with each delay instruction replaced by the result of calling `transform` on it.

    This recurses into control-flow blocks, and into the definitions of custom instructions other than gates.
    """
    if all(
        instruction.is_standard_gate() or instruction.name in ("measure", "barrier") for instruction in circuit.data
    ):
        return circuit
    mapped_circuit = circuit.copy_empty_like()
    for instruction in circuit.data:
        operation = transform(instruction) if instruction.name == "delay" else instruction.operation
        if instruction.is_control_flow():
            operation = operation.replace_blocks([_map_delays(block, transform) for block in operation.blocks])
        elif not isinstance(operation, Gate) and getattr(operation, "definition", None) is not None:
            operation = operation.to_mutable()
            operation.definition = _map_delays(operation.definition, transform)
        mapped_circuit.append(instruction.replace(operation=operation), copy=False)
    return mapped_circuit
