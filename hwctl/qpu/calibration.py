"""Conversion of a Qiskit `Target` into a scheduler `Node`, tolerating missing and unphysical calibration values."""

from collections import defaultdict
from statistics import median
from typing import Any

from qiskit.circuit import Gate
from qiskit.transpiler import Target

from hwctl.domains.quantum.scheduler.topology import build_edges
from hwctl.domains.quantum.types import Node

_MAX_COHERENCE_S = 1e9
"""The coherence time that represents a qubit that does not decay."""
_MAX_ALL_TO_ALL_QUBITS = 64
"""The number of qubits used on an all-to-all simulator that reports more qubits, or no qubit count."""
_DEFAULT_FREQUENCY_HZ = 5e9


def get_decay_times_s(target: Target, qubit: int) -> tuple[float, float]:
    """Return a qubit's T1 and T2 in seconds.

    A missing T1 is replaced by `_MAX_COHERENCE_S`. A T2 that is missing or above the physical limit, `2 * T1`, is
    replaced by that limit.
    """
    qubit_properties = target.qubit_properties[qubit] if target.qubit_properties else None
    t1_s = getattr(qubit_properties, "t1", None) or _MAX_COHERENCE_S
    t2_s = getattr(qubit_properties, "t2", None) or 2 * t1_s
    return t1_s, min(t2_s, 2 * t1_s)


def build_node(target: Target, node_id: str) -> Node:
    """Return the scheduler's `Node` for a device, with the couplers, error rates and coherence times in `target`.

    A qubit that cannot be measured gets a readout error of 1.
    """
    gate_errors, two_qubit_durations_s = _collect_gate_properties(target)
    couplers = sorted((qubits[0], qubits[1]) for qubits in gate_errors if len(qubits) == 2)
    qubit_count = target.num_qubits or _MAX_ALL_TO_ALL_QUBITS
    if not couplers:
        coupling_map = target.build_coupling_map()
        if coupling_map:
            couplers = sorted({(min(qubit_pair), max(qubit_pair)) for qubit_pair in coupling_map})
        elif coupling_map is None:
            qubit_count = min(qubit_count, _MAX_ALL_TO_ALL_QUBITS)
            couplers = build_edges("full", qubit_count)
    qubit_properties = target.qubit_properties or [None] * qubit_count
    frequencies_hz = [
        getattr(single_qubit_properties, "frequency", None) for single_qubit_properties in qubit_properties
    ]
    return Node(
        id=node_id,
        qubits=qubit_count,
        coupling=couplers,
        gate_error=[min(gate_errors[qubit_pair], default=0.0) for qubit_pair in couplers],
        single_gate_error=[max(gate_errors[qubit,], default=0.0) for qubit in range(qubit_count)],
        readout_error=[_get_readout_error(target, qubit) for qubit in range(qubit_count)],
        coherence_s=[_compute_coherence_s(target, qubit) for qubit in range(qubit_count)],
        frequency_hz=[frequency_hz or _DEFAULT_FREQUENCY_HZ for frequency_hz in frequencies_hz[:qubit_count]],
        gate_s=median(two_qubit_durations_s or [0.0]),
    )


def _collect_gate_properties(target: Target) -> tuple[dict[tuple[int, ...], list[float]], list[float]]:
    """Return the error rates and the two-qubit durations of the gates in `target`.

    The first result maps each sorted tuple of qubits to the error rates of its gates. The second lists the known
    durations of two-qubit gates, in seconds. The identity gate is skipped, as are gates without specific qubits.
    """
    gate_errors: dict[tuple[int, ...], list[float]] = defaultdict(list)
    two_qubit_durations_s = []
    for operation_name in target.operation_names:
        if not isinstance(target.operation_from_name(operation_name), Gate) or operation_name == "id":
            continue
        for qubits, gate_properties in target[operation_name].items():
            if not qubits:
                continue
            gate_errors[tuple(sorted(qubits))].append(_get_error_rate(gate_properties))
            if len(qubits) == 2 and gate_properties and gate_properties.duration:
                two_qubit_durations_s.append(gate_properties.duration)
    return gate_errors, two_qubit_durations_s


def _get_readout_error(target: Target, qubit: int) -> float:
    measure_properties = target.get("measure") or {}
    if (qubit,) in measure_properties:
        return _get_error_rate(measure_properties[qubit,])
    # The key None marks an ideal instruction that is available on every qubit.
    return 0.0 if None in measure_properties else 1.0


def _compute_coherence_s(target: Target, qubit: int) -> float:
    """Return a qubit's combined coherence time, `3 / (1 / T1 + 2 / T2)`, at most `_MAX_COHERENCE_S`.

    With this definition, a qubit that is idle for a short time `t` has an average error of `t / (2 * coherence time)`.
    """
    t1_s, t2_s = get_decay_times_s(target, qubit)
    return min(3 / (1 / t1_s + 2 / t2_s), _MAX_COHERENCE_S)


def _get_error_rate(instruction_properties: Any) -> float:
    return (
        min(float(instruction_properties.error), 1.0)
        if instruction_properties and instruction_properties.error
        else 0.0
    )
