"""Simulation of circuits on Aer, with a noise model that contains only the gates that a circuit uses."""

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np
import psutil
from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, Instruction
from qiskit.transpiler import Target
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel
from qiskit_aer.noise.device import basic_device_gate_errors, basic_device_readout_errors

from hwctl.core.jit.arrays import BoolArray, FloatArray
from hwctl.qpu.calibration import get_decay_times_s
from hwctl.qpu.device import Device, Executable
from hwctl.qpu.errors import CircuitError, wrap_qiskit_errors
from hwctl.qpu.jobs.samples import Distribution, expand_counts, parse_outcome
from hwctl.qpu.transpile.timing import IDLE_INSTRUCTIONS, QubitIndices, Timeline, iter_operations

MAX_AMPLITUDE_UPDATES = 2e12
"""The limit on the updates of an amplitude by a gate in one simulation. This many take about an hour."""
_MAX_UPDATES_PER_CALL = 1e9
"""Ctrl-C cannot interrupt a call to Aer, so a long simulation is split into calls of a few seconds."""
_MAX_NOISELESS_UPDATES = 2e8
_NOISELESS_SHOTS = 8192
_BYTES_PER_AMPLITUDE = 16


def check_simulable(circuit: QuantumCircuit, shots: int, row_count: int) -> None:
    """Check that there is enough memory and time to simulate `circuit` with noise.

    The simulation runs `shots` shots for each of `row_count` sets of parameter values.

    Raises:
        CircuitError: If the simulation would need too much memory or time.
    """
    qubit_count = circuit.num_qubits
    amplitude_count = 2**qubit_count
    if _BYTES_PER_AMPLITUDE * amplitude_count > psutil.virtual_memory().available / 2:
        required_memory_text = f"{2 ** (qubit_count - 26):,} GB" if qubit_count < 50 else f"2^{qubit_count + 4} bytes"
        raise CircuitError(f"it would exhaust memory: {qubit_count} qubits take {required_memory_text} to simulate")
    if row_count * min(shots, amplitude_count) * amplitude_count * circuit.size() > MAX_AMPLITUDE_UPDATES:
        raise CircuitError(
            f"it would take hours to simulate: {qubit_count} noisy qubits, with {row_count * shots:,} shots"
        )


def sample_ideal_distribution(circuit: QuantumCircuit) -> Distribution | None:
    """Estimate the outcome distribution of `circuit` from noiseless shots.

    Returns:
        The distribution, or None if the circuit has a `while_loop` or needs more than `_MAX_NOISELESS_UPDATES`
        amplitude updates.
    """
    if _needs_per_shot_simulation(circuit):
        total_shot_count = _NOISELESS_SHOTS // 4
        simulation_count = total_shot_count
    else:
        total_shot_count = _NOISELESS_SHOTS
        simulation_count = 1
    if 2**circuit.num_qubits * circuit.size() * simulation_count > _MAX_NOISELESS_UPDATES:
        return None
    if any(
        operation_name == "while_loop" for operation_name, *_ in iter_operations(circuit)
    ):  # Without noise, it might never terminate.
        return None
    [counts] = _run_circuits([circuit], shots=total_shot_count, seed_simulator=0, method="statevector")
    return {parse_outcome(outcome_key): shot_count / total_shot_count for outcome_key, shot_count in counts.items()}


def simulate_with_noise(
    device: Device, executable: Executable, parameter_values: FloatArray, shots: int, rng: np.random.Generator
) -> BoolArray:
    """Simulate an executable with the gate errors, readout errors and idle decay of its qubits.

    Args:
        device: The device whose calibration defines the noise.
        executable: The circuit, compiled for `device`.
        parameter_values: The values to bind to the circuit's parameters, of shape (rows, parameters). The circuit is
            simulated for each row.
        shots: The number of shots to sample for each row of `parameter_values`.
        rng: The random number generator that seeds Aer and shuffles the shots.

    Returns:
        The samples, of shape (rows, shots, classical bits).

    Raises:
        CircuitError: If Aer cannot simulate the circuit.
    """
    with wrap_qiskit_errors("cannot be simulated"):
        circuits = _bind_circuits(device, executable, parameter_values)
        noise_model = _SerializedNoiseModel(device, executable)
        amplitude_count = 2**executable.circuit.num_qubits
        gate_count = max(executable.circuit.size(), 1)

        def sample_circuits(
            call_circuits: list[QuantumCircuit], call_shot_count: int, simulation_method: str
        ) -> BoolArray:
            seed = int(rng.integers(2**62))
            all_counts = _run_circuits(
                call_circuits,
                shots=call_shot_count,
                method=simulation_method,
                noise_model=noise_model,
                seed_simulator=seed,
            )
            return np.stack([expand_counts(counts, executable.circuit.num_clbits, rng) for counts in all_counts])

        sample_batches = []
        density_matrix_updates = amplitude_count**2 * gate_count
        if (
            not _needs_per_shot_simulation(executable.circuit)
            and amplitude_count <= 4 * shots
            and density_matrix_updates <= 10 * _MAX_UPDATES_PER_CALL
        ):
            circuits_per_call = max(int(_MAX_UPDATES_PER_CALL / density_matrix_updates), 1)
            for start_index in range(0, len(circuits), circuits_per_call):
                call_circuits = circuits[start_index : start_index + circuits_per_call]
                sample_batches.append(sample_circuits(call_circuits, shots, "density_matrix"))
        else:
            shots_per_call = max(int(_MAX_UPDATES_PER_CALL / (max(amplitude_count, 1000) * gate_count)), 2)
            shot_counts = [min(shots_per_call, shots - start_index) for start_index in range(0, shots, shots_per_call)]
            # Each call has one circuit. Aer seeds shot k with seed + k, and the seeds of the circuits in one call are
            # so close that those circuits would share shots.
            for circuit in circuits:
                sample_chunks = [sample_circuits([circuit], shot_count, "statevector") for shot_count in shot_counts]
                sample_batches.append(np.hstack(sample_chunks))
        return np.concatenate(sample_batches)


class _SerializedNoiseModel(NoiseModel):  # type: ignore[misc]
    """An Aer noise model with the errors of only the operations that `executable` uses.

    `to_dict` returns errors that were serialized in advance and cached. Aer otherwise serializes the model for every
    job, which takes longer than simulating a small circuit.
    """

    def __init__(self, device: Device, executable: Executable) -> None:
        super().__init__()
        operations = iter_operations(executable.circuit, executable.qubits)
        unique_operations = dict.fromkeys(
            (operation_name, qubits) for operation_name, qubits, shot_fraction in operations if shot_fraction
        )
        self._serialized_errors = [
            noise_error | {"gate_qubits": [[executable.qubits.index(qubit) for qubit in qubits]]}
            for operation_name, qubits in unique_operations
            for noise_error in _serialize_operation_errors(device, operation_name, qubits)
        ]

    def to_dict(self, serializable: bool = False) -> dict[str, Any]:
        return {"errors": self._serialized_errors}


@lru_cache(20_000)
def _serialize_operation_errors(device: Device, operation_name: str, qubits: QubitIndices) -> list[dict[str, Any]]:
    """Return the gate or readout errors that Aer derives for `operation_name` on the physical `qubits`.

    Each error is a dict in the format of `NoiseModel.to_dict`, in which the qubits are renumbered from zero. The list
    is empty for a barrier, a delay, or an operation that the device lacks.
    """
    if operation_name not in device.target or operation_name in IDLE_INSTRUCTIONS:
        return []
    qubit_properties = [device.target.qubit_properties[qubit] for qubit in qubits]
    target = Target(num_qubits=len(qubits), qubit_properties=qubit_properties)
    # This lookup raises for a gate that the device lacks on these qubits, which Aer would run without noise.
    instruction_properties = device.target[operation_name][qubits]
    target.add_instruction(
        device.target.operation_from_name(operation_name), {(0, 1)[: len(qubits)]: instruction_properties}
    )
    noise_model = NoiseModel()
    for error_qubits, noise_error in basic_device_readout_errors(target=target):
        noise_model.add_readout_error(noise_error, error_qubits)
    for gate_name, error_qubits, noise_error in basic_device_gate_errors(target=target):
        noise_model.add_quantum_error(noise_error, gate_name, error_qubits)
    return list(noise_model.to_dict(serializable=True)["errors"])


def _bind_circuits(device: Device, executable: Executable, parameter_values: FloatArray) -> list[QuantumCircuit]:
    """Return one bound circuit for each row of `parameter_values`, with thermal relaxation added to idle periods."""
    circuit = executable.circuit
    qubits = executable.qubits
    if any(instruction.is_parameterized() for instruction in circuit.get_instructions("delay")):
        bound_circuits = [circuit.assign_parameters(parameter_row) for parameter_row in parameter_values]
        return [
            _insert_relaxation(bound_circuit, device, qubits, device.schedule_circuit(bound_circuit, qubits))
            for bound_circuit in bound_circuits
        ]
    noisy_circuit = _insert_relaxation(circuit, device, qubits, executable.timeline)
    return [
        noisy_circuit.assign_parameters(parameter_row) if len(parameter_row) else noisy_circuit
        for parameter_row in parameter_values
    ]


def _insert_relaxation(
    circuit: QuantumCircuit, device: Device, qubits: QubitIndices, timeline: Timeline
) -> QuantumCircuit:
    """Return a copy of `circuit` with a thermal relaxation channel in each idle period, and no delays or barriers."""
    noisy_circuit = circuit.copy_empty_like()
    circuit_qubits = dict(zip(qubits, circuit.qubits, strict=True))
    for instruction_index, instruction in enumerate(circuit.data):
        if instruction.name not in IDLE_INSTRUCTIONS:
            noisy_circuit._append(instruction)
        for qubit, idle_s in timeline.idle_periods.get(instruction_index, ()):
            t1_s, t2_s = get_decay_times_s(device.target, qubit)
            relaxation_channel = _build_relaxation_channel(t1_s, t2_s, idle_s)
            noisy_circuit._append(CircuitInstruction(relaxation_channel, [circuit_qubits[qubit]]))
    return noisy_circuit


def _build_relaxation_channel(t1_s: float, t2_s: float, idle_s: float) -> Instruction:
    """Return a Kraus instruction for the thermal relaxation of a qubit that is idle for `idle_s` seconds."""
    # This is 50 times faster than Aer's thermal_relaxation_error.
    population_factor = math.exp(-idle_s / t1_s)
    coherence_factor = math.exp(-idle_s / t2_s)
    kraus_operators = np.zeros((3, 2, 2), complex)
    no_jump, amplitude_damping, dephasing = kraus_operators
    no_jump[0, 0] = 1
    no_jump[1, 1] = coherence_factor
    amplitude_damping[0, 1] = math.sqrt(1 - population_factor)
    dephasing[1, 1] = math.sqrt(max(population_factor - coherence_factor**2, 0))
    return Instruction("kraus", 1, 0, [no_jump, amplitude_damping, dephasing])


def _needs_per_shot_simulation(circuit: QuantumCircuit) -> bool:
    """Return whether Aer must simulate each shot separately, instead of sampling all shots from one final state.

    This is the case if any of these holds:

    - `circuit` has control flow.
    - It assigns a classical variable.
    - It operates on a qubit after measuring it. Further measurements, barriers and delays do not count.
    """
    measured_qubits: set[Any] = set()
    for instruction in circuit.data:
        if instruction.name == "measure":
            measured_qubits.update(instruction.qubits)
            continue
        if instruction.is_control_flow() or instruction.name == "store":
            return True
        if instruction.name not in IDLE_INSTRUCTIONS and not measured_qubits.isdisjoint(instruction.qubits):
            return True
    return False


def _run_circuits(circuits: list[QuantumCircuit], **options: Any) -> list[dict[str, int]]:
    aer_result = _get_simulator().run(circuits, **options).result()
    if not aer_result.success:
        raise CircuitError(f"cannot be simulated: {aer_result.status}")
    return [experiment.data.counts for experiment in aer_result.results]


@cache
def _get_simulator() -> AerSimulator:
    return AerSimulator()
