"""The workload that turns a user's circuits into scheduler tasks."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from qiskit import QuantumCircuit
from qiskit.primitives import BindingsArray

from hwctl.core.errors import InputError
from hwctl.core.horizon import Horizon
from hwctl.core.jit.arrays import FloatArray, RecordArray
from hwctl.domains.quantum.scheduler.state_arrays import create_task_table
from hwctl.domains.quantum.types import Fleet
from hwctl.domains.quantum.workloads import QuantumWorkload, TaskOutcome
from hwctl.qpu.device import DEFAULT_REP_DELAY_S
from hwctl.qpu.errors import CircuitError, wrap_qiskit_errors
from hwctl.qpu.transpile.program import ProgramCache
from hwctl.qpu.transpile.validation import validate_circuit

DEFAULT_SHOTS = 1024
MAX_SHOTS = 10_000_000
MAX_SAMPLE_BYTES = 1_000_000_000
"""The limit on the memory for one circuit's samples, which take one byte per measured bit."""


@dataclass(frozen=True)
class Submission:
    """A circuit with its shot count, parameter values and scheduling constraints.

    Args:
        circuit: The circuit to run. It need not be transpiled.
        shots: The number of shots for each set of parameter values, from 1 to 10,000,000. The default is 1,024.
        values: The values of the circuit's parameters: a mapping from parameter to value, or an array in the order of
            `circuit.parameters`. A two-dimensional array runs the circuit once per row. The default, None, is valid
            only for a circuit without parameters.
        priority: The circuit's importance relative to other circuits, as a positive number. Priority-aware agents and
            the weighted metrics use it as the circuit's weight. The default is 1.
        arrival_s: The earliest start time, in seconds from the start of the run. The default is 0.
        deadline_s: The latest completion time, in seconds from the start of the run. By default there is none.
        exclusive: If True, no other circuit runs on the same device at the same time. The default is False.

    Raises:
        InputError: If `circuit` is not a `QuantumCircuit`, or `shots`, `priority`, `arrival_s` or `deadline_s` is out
            of range.
    """

    circuit: QuantumCircuit
    """The circuit to run."""
    shots: int = DEFAULT_SHOTS
    """The number of shots for each set of parameter values."""
    values: Any = None
    """The parameter values, as a mapping or in the order of `circuit.parameters`, with one row per execution."""
    priority: float = 1.0
    """The weight of the circuit in scheduling and in the metrics."""
    arrival_s: float = 0.0
    """The earliest start time, in seconds from the start of the run."""
    deadline_s: float | None = None
    """The latest completion time, in seconds from the start of the run, or None for no deadline."""
    exclusive: bool = False
    """Whether no other circuit may use the device at the same time."""

    def __post_init__(self) -> None:
        if not isinstance(self.circuit, QuantumCircuit):
            raise InputError(f"circuit has type {type(self.circuit).__name__}; expected a QuantumCircuit")
        if not hasattr(self.shots, "__index__") or not 1 <= self.shots <= MAX_SHOTS:
            raise InputError(f"shots is {self.shots}; expected an integer from 1 to {MAX_SHOTS:,}")
        if not (0 < self.priority < math.inf and 0 <= self.arrival_s < math.inf and (self.deadline_s or 1) > 0):
            raise InputError(
                "priority and deadline_s must be positive, and arrival_s non-negative; got "
                f"priority={self.priority}, deadline_s={self.deadline_s}, arrival_s={self.arrival_s}"
            )

    def get_parameter_values(self) -> FloatArray:
        """Validate `values` and return them as an array.

        Returns:
            An array with one row per execution and one column per element of `circuit.parameters`. A circuit without
            parameters has one empty row.

        Raises:
            CircuitError: If `values` is missing, is not numeric and finite, or has the wrong shape.
        """
        parameters = self.circuit.parameters
        if self.values is None and parameters:
            parameter_names_text = ", ".join(parameter.name for parameter in parameters[:8])
            raise CircuitError(f"has unbound parameters: {parameter_names_text}")
        parameter_values = [] if self.values is None else self.values
        with wrap_qiskit_errors("has non-numeric parameter values"):
            if isinstance(parameter_values, Mapping):
                parameter_values = BindingsArray.coerce(parameter_values).as_array(parameters)
            parameter_rows = np.atleast_2d(np.asarray(parameter_values, float))
        if (
            parameter_rows.ndim != 2
            or parameter_rows.shape[1] != len(parameters)
            or not len(parameter_rows)
            or not np.isfinite(parameter_rows).all()
        ):
            raise CircuitError(
                f"needs rows of {len(parameters)} finite parameter values, but got shape {parameter_rows.shape}"
            )
        return parameter_rows


class Circuits(QuantumWorkload):
    """A workload of Qiskit circuits, for `hwctl.run` on a quantum rig.

    An invalid circuit gets a failed outcome and does not stop the others.

    Args:
        circuits: The circuits to run, as an iterable of `QuantumCircuit` or `Submission` objects, or as a dict from
            integers to `Submission` objects. A circuit's index in `outcomes` is its position in the iterable, or its
            key in the dict.
        on_outcome: A callback that is called as `on_outcome(index, outcome)` as soon as a circuit finishes or fails.
            The default does nothing.
        library: A cache of transpiled circuits to share between runs. By default each run has a new cache.
        assess: Whether to also simulate each circuit without noise, in order to measure its fidelity. The default is
            True.

    Raises:
        InputError: If an element of `circuits` is neither a `QuantumCircuit` nor a `Submission`.
    """

    def __init__(
        self,
        circuits: Iterable[QuantumCircuit | Submission] | dict[int, Submission],
        on_outcome: Callable[[int, TaskOutcome], None] = lambda index, outcome: None,
        library: ProgramCache | None = None,
        assess: bool = True,
    ) -> None:
        indexed_circuits = circuits.items() if isinstance(circuits, dict) else enumerate(circuits)
        self.submissions = {
            index: circuit if isinstance(circuit, Submission) else Submission(circuit)
            for index, circuit in indexed_circuits
        }
        """The submissions, by circuit index."""
        self.on_outcome = on_outcome
        """The callback that receives the index and outcome of each finished circuit."""
        self.assess = assess
        """Whether circuits are also simulated without noise, to measure their fidelity."""
        self.outcomes: dict[int, TaskOutcome] = {}
        """The outcome of each circuit in the latest run, by circuit index."""
        self.circuit_indices: list[int] = []
        """The circuit index of each task, by task id."""
        self.total_shots: list[int] = []
        """The shots of each task, summed over its sets of parameter values, by task id."""
        self._shared_program_cache = library

    @override
    def create_tasks(self, fleet: Fleet, horizon: Horizon) -> RecordArray:
        self.outcomes = {circuit_index: TaskOutcome() for circuit_index in self.submissions}
        self.circuit_indices = []
        self.total_shots = []
        self.program_cache = self._shared_program_cache or ProgramCache()
        """The cache of transpiled circuits for the current run."""
        tasks = create_task_table(len(self.submissions))
        for circuit_index, submission in sorted(self.submissions.items(), key=lambda item: item[1].arrival_s):
            try:
                total_shot_count = _fill_task(tasks[len(self.circuit_indices)], submission)
            except CircuitError as error:
                self._record_outcome(circuit_index, TaskOutcome("failed", error=str(error)))
            else:
                self.total_shots.append(total_shot_count)
                self.circuit_indices.append(circuit_index)
        return tasks[: len(self.circuit_indices)]

    @override
    def finish_task(self, task_id: int, outcome: TaskOutcome) -> None:
        self._record_outcome(self.circuit_indices[task_id], outcome)

    def _record_outcome(self, circuit_index: int, outcome: TaskOutcome) -> None:
        self.outcomes[circuit_index] = outcome
        self.on_outcome(circuit_index, outcome)


def _fill_task(task: RecordArray, submission: Submission) -> int:
    """Write a submission's circuit size, estimated run time and scheduling constraints into the record `task`.

    Returns:
        The total number of shots over all sets of parameter values.

    Raises:
        CircuitError: If the circuit or its parameter values are invalid, or its samples would need too much memory.
    """
    circuit = submission.circuit
    total_shot_count = len(submission.get_parameter_values()) * submission.shots
    circuit_size = validate_circuit(circuit)
    task["width"] = circuit_size.width
    task["gates"] = circuit_size.operation_count
    task["two_qubit_gates"] = circuit_size.two_qubit_gate_count
    if total_shot_count * circuit.num_clbits > MAX_SAMPLE_BYTES:
        raise CircuitError(f"would exhaust memory: its shots contain more than {MAX_SAMPLE_BYTES:,} bits")
    # The coupling density is 0 if the interacting pairs form a tree, and 1 if all pairs interact.
    interacting_qubit_pairs = {
        frozenset(instruction.qubits) for instruction in circuit.data if len(instruction.qubits) == 2
    }
    max_extra_pair_count = (task["width"] - 1) * (task["width"] - 2) / 2
    task["coupling"] = np.clip((len(interacting_qubit_pairs) - task["width"] + 1) / max(max_extra_pair_count, 1), 0, 1)
    task["work_s"] = total_shot_count * DEFAULT_REP_DELAY_S
    task["priority"] = submission.priority
    task["exclusive"] = submission.exclusive
    task["arrival_s"] = submission.arrival_s
    task["deadline_s"] = math.inf if submission.deadline_s is None else submission.deadline_s
    return total_shot_count
