"""Device-independent validation of a circuit, and the counting of its operations."""

from typing import NamedTuple

from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction

from hwctl.qpu.errors import CircuitError, wrap_qiskit_errors
from hwctl.qpu.transpile.qubit_mapping import find_active_qubits

MAX_OPERATIONS = 1_000_000

_OperationCounts = tuple[int, int, int]
"""The numbers of operations, two-qubit gates and measurements."""
_DefinitionCache = dict[tuple[str, int], _OperationCounts]
"""The counts of each custom instruction, by its name and number of qubits."""


class CircuitSize(NamedTuple):
    """A circuit's number of active qubits and its operation counts, with custom gates and `for` loops unrolled."""

    width: int
    operation_count: int
    two_qubit_gate_count: int


def validate_circuit(circuit: QuantumCircuit) -> CircuitSize:
    """Check that a device could run a circuit. The check is fast even if the unrolled circuit is exponentially large.

    Args:
        circuit: The circuit to check, before transpilation.

    Returns:
        The number of active qubits in `circuit`, and its numbers of operations and two-qubit gates.

    Raises:
        CircuitError: If `circuit` is invalid, exceeds `MAX_OPERATIONS`, has no measurement or has input variables.
    """
    with wrap_qiskit_errors("not a valid circuit"):
        operation_count, two_qubit_gate_count, measurement_count = _count_operations(circuit, {})
    if not measurement_count:
        raise CircuitError("has no measurement, so it would give no result")
    if circuit.num_input_vars:
        input_names_text = ", ".join(variable.name for variable in circuit.iter_input_vars())
        raise CircuitError(f"has unbound inputs: {input_names_text}")
    return CircuitSize(len(find_active_qubits(circuit)), operation_count, two_qubit_gate_count)


def _count_operations(circuit: QuantumCircuit, definition_cache: _DefinitionCache) -> _OperationCounts:
    """Return the numbers of operations, two-qubit gates and measurements in `circuit`.

    - A custom instruction is counted through its definition, if it has one.
    - The body of a `for` loop is counted once per iteration.
    - The blocks of other control flow, such as `if` and `while`, are each counted once.
    - Any other gate on two or more qubits counts as one two-qubit gate.

    Raises:
        CircuitError: If the circuit has more than `MAX_OPERATIONS` operations.
    """
    operation_count = two_qubit_gate_count = measurement_count = 0
    for instruction in circuit.data:
        repetition_count = 1
        if instruction.is_control_flow():
            if instruction.name == "for_loop":
                index_set, *_ = instruction.params
                repetition_count = len(index_set)
            block_counts = [_count_operations(block, definition_cache) for block in instruction.operation.blocks]
        else:
            block_counts = [_count_instruction(instruction, definition_cache)]
        for block_operation_count, block_two_qubit_gate_count, block_measurement_count in block_counts:
            operation_count += repetition_count * max(block_operation_count, 1)
            two_qubit_gate_count += repetition_count * block_two_qubit_gate_count
            measurement_count += repetition_count * block_measurement_count
        if operation_count > MAX_OPERATIONS:
            raise CircuitError(f"has more than the limit of {MAX_OPERATIONS:,} operations")
    return operation_count, two_qubit_gate_count, measurement_count


def _count_instruction(instruction: CircuitInstruction, definition_cache: _DefinitionCache) -> _OperationCounts:
    is_two_qubit_gate = len(instruction.qubits) > 1 and not instruction.is_directive()
    operation_counts = 1, int(is_two_qubit_gate), int(instruction.name == "measure")
    if instruction.is_standard_gate() or instruction.name in ("measure", "reset", "barrier", "delay"):
        return operation_counts
    cache_key = instruction.name, len(instruction.qubits)
    # Two instructions with the same name can differ in whether they measure, so those with clbits are recounted.
    if cache_key not in definition_cache or instruction.clbits:
        definition = getattr(instruction.operation, "definition", None)
        definition_cache[cache_key] = (
            operation_counts if definition is None else _count_operations(definition, definition_cache)
        )
    return definition_cache[cache_key]
