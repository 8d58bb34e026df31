"""Scheduling analysis of a circuit: its operations, its duration and the idle periods of its qubits."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

from qiskit import QuantumCircuit
from qiskit.utils import apply_prefix

QubitIndices = tuple[int, ...]
DurationFunction = Callable[[str, QubitIndices], float]
"""A function that returns the duration in seconds of a named instruction on the given qubits."""
IDLE_INSTRUCTIONS = ("barrier", "delay")
"""The instructions that do not act on a qubit's state."""
_MIN_IDLE_S = 1e-12


class Timeline(NamedTuple):
    """A scheduled circuit's duration, its idle periods, and the instructions that cannot affect a measurement."""

    duration_s: float
    idle_periods: dict[int, list[tuple[int, float]]]
    """The (qubit, idle seconds) pairs that follow an instruction, by instruction index."""
    live_idle_s: dict[int, float]
    """The total time for which each qubit is idle while its state can still affect a measurement."""
    dead_instructions: set[int]
    """The indices of the instructions whose errors cannot affect any measurement."""


def iter_operations(
    circuit: QuantumCircuit,
    physical_qubits: Sequence[int] = (),
    dead_instructions: Container[int] = (),
    shot_fraction: float = 1,
) -> Iterator[tuple[str, QubitIndices, float]]:
    """Iterate over a circuit's operations other than barriers, including those inside control-flow blocks.

    Args:
        circuit: The circuit to traverse.
        physical_qubits: `physical_qubits[n]` is the index to yield for qubit n of `circuit`. If the sequence is empty,
            qubit n is yielded as n.
        dead_instructions: The indices in `circuit.data` of instructions that cannot affect a measurement. They are
            yielded with a shot fraction of 0. Listing a control-flow instruction has no effect on its blocks.
        shot_fraction: The fraction of shots that execute `circuit`, from 0 to 1. It scales every yielded fraction.

    Yields:
        Each operation's name, its qubits and the estimated fraction of shots that execute it. A control-flow
        instruction itself has the fraction 0, and each of its n blocks gets `shot_fraction / max(n, 2)`.
    """
    qubit_indices = dict(zip(circuit.qubits, physical_qubits or range(circuit.num_qubits), strict=True))
    for instruction_index, instruction in enumerate(circuit.data):
        operand_qubits = tuple([qubit_indices[qubit] for qubit in instruction.qubits])
        if instruction.is_control_flow():
            yield instruction.name, operand_qubits, 0
            blocks = instruction.operation.blocks
            for block in blocks:
                yield from iter_operations(block, operand_qubits, (), shot_fraction / max(len(blocks), 2))
        elif instruction.name != "barrier":
            yield instruction.name, operand_qubits, 0 if instruction_index in dead_instructions else shot_fraction


def compute_timeline(
    circuit: QuantumCircuit, get_duration_s: DurationFunction, dt_s: float, physical_qubits: Sequence[int] = ()
) -> Timeline:
    """Schedule a circuit as late as possible (ALAP), as devices do.

    Time before a qubit's first operation or after its last is not idle time, because decay has no effect there.

    Args:
        circuit: The circuit to schedule.
        get_duration_s: A function that takes an instruction's name and physical qubit indices, and returns its duration
            in seconds. It is not called for delays or control-flow instructions.
        dt_s: The length of the device's time unit `dt`, in seconds. It converts delays that are given in `dt`.
        physical_qubits: `physical_qubits[n]` is the device's index for qubit n of `circuit`. If the sequence is empty,
            qubit n has the index n.

    Returns:
        The timeline, which refers to qubits by their physical indices.
    """
    qubit_indices = dict(zip(circuit.qubits, physical_qubits or range(circuit.num_qubits), strict=True))
    # The traversal is in reverse, and times are measured backwards from the end of the circuit.
    timeline = Timeline(0.0, defaultdict(list), defaultdict(float), set())
    wire_times_s: dict[Any, float] = {}
    next_start_times_s: dict[int, float] = {}
    live_wires: set[Any] = set(circuit.clbits)
    for instruction_index, instruction in reversed(list(enumerate(circuit.data))):
        instruction_name = instruction.name
        operand_qubits = tuple([qubit_indices[qubit] for qubit in instruction.qubits])
        wires = operand_qubits + instruction.clbits
        if instruction.is_control_flow():
            blocks = instruction.operation.blocks
            duration_s = max(
                compute_timeline(block, get_duration_s, dt_s, operand_qubits).duration_s for block in blocks
            )
        elif instruction_name == "delay":
            duration_s = _get_delay_s(instruction.operation, dt_s)
        else:
            duration_s = get_duration_s(instruction_name, operand_qubits)
        reverse_end_s = max([wire_times_s.get(wire, 0.0) for wire in wires], default=0.0)
        reverse_start_s = reverse_end_s + duration_s
        wire_times_s.update(dict.fromkeys(wires, reverse_start_s))
        if instruction_name in IDLE_INSTRUCTIONS:
            continue
        for qubit in operand_qubits:
            idle_s = reverse_end_s - next_start_times_s.get(qubit, reverse_end_s)
            if idle_s > _MIN_IDLE_S:
                timeline.idle_periods[instruction_index].append((qubit, idle_s))
                timeline.live_idle_s[qubit] += idle_s if qubit in live_wires else 0.0
            next_start_times_s[qubit] = reverse_start_s
        if live_wires.isdisjoint(instruction.clbits if instruction_name == "measure" else wires):
            timeline.dead_instructions.add(instruction_index)
        else:
            live_wires.update(wires)
        if instruction_name in ("measure", "reset"):  # These overwrite their target, so its earlier value is dead.
            live_wires.difference_update(instruction.clbits or operand_qubits)
    return timeline._replace(duration_s=max(wire_times_s.values(), default=0.0))


def _get_delay_s(delay: Any, dt_s: float) -> float:
    duration_in_unit = delay.duration
    if not isinstance(duration_in_unit, Real):  # It is a stretch or an unbound parameter.
        return 0.0
    return float(duration_in_unit) * dt_s if delay.unit == "dt" else float(apply_prefix(duration_in_unit, delay.unit))
