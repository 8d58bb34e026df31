"""Synchronous execution of one circuit on one device, for many rows of parameter values at a time."""

import logging
from contextlib import suppress
from math import inf
from typing import Any

import numpy as np
from qiskit import QuantumCircuit

from hwctl.core.errors import BackendError, InputError
from hwctl.core.jit.arrays import BoolArray, FloatArray
from hwctl.domains.quantum.rewards import REWARD_TERMS
from hwctl.domains.quantum.scheduler.fleet_arrays import build_fleet_arrays
from hwctl.domains.quantum.scheduler.regions import find_best_region
from hwctl.domains.quantum.scheduler.state_arrays import TASK_DTYPE
from hwctl.domains.quantum.types import Fleet
from hwctl.qpu.device import Device
from hwctl.qpu.device_lookup import is_simulated, is_snapshot
from hwctl.qpu.errors import wrap_qiskit_errors
from hwctl.qpu.jobs.aer import check_simulable, simulate_with_noise
from hwctl.qpu.jobs.job_queue import JobCircuit, JobQueue, get_max_rows_per_job
from hwctl.qpu.jobs.providers import CircuitRun, Provider, create_provider
from hwctl.qpu.transpile.timing import QubitIndices

_MAX_POLL_INTERVAL_S = 20.0
_AER_SEED_STRIDE = 2113
"""The difference between the seeds of consecutive circuits in an Aer job.

Each noisy shot uses the next seed, so circuits with more shots than this would share seeds.
"""
_logger = logging.getLogger("hwctl")


def run_on_simulator(provider: Provider, circuit_run: CircuitRun, rng: np.random.Generator) -> BoolArray:
    """Run a circuit on the provider's simulator, and return samples of shape (parameter rows, shots, bits)."""
    executable, parameter_values, shot_count = circuit_run
    if is_snapshot(provider.device):
        return simulate_with_noise(provider.device, executable, parameter_values, shot_count, rng)
    noise_model = getattr(provider.backend.options, "noise_model", None)
    if noise_model and shot_count > _AER_SEED_STRIDE and len(parameter_values) > 1:
        single_row_runs = [
            CircuitRun(executable, parameter_row, shot_count) for parameter_row in parameter_values[:, None]
        ]
        return np.concatenate([run_on_simulator(provider, single_row_run, rng) for single_row_run in single_row_runs])
    with wrap_qiskit_errors(f"cannot be run on {provider.device.name}"):
        job_result = provider.submit_job([circuit_run], tag="", seed=int(rng.integers(2**31))).result()
        return provider.extract_samples(job_result, [circuit_run.sample_shape])[0]


class CircuitRunner:
    """A runner that transpiles one parameterized circuit once, without ancilla qubits, and runs it repeatedly.

    Args:
        circuit: The circuit to run. Its parameters must form one `ParameterVector`, and its classical bits must form
            one register named `r0`.
        device: The device on which to run.
        shots: The number of shots that `run` samples for each row of its `parameter_values`.
        max_qpu_s: The limit on the total seconds that all calls of `run` spend on a real device.
        seed: The seed for simulated shots, or None for a random seed.

    Raises:
        InputError: If `device` cannot run `circuit` with `shots` shots, or is real and `max_qpu_s` is zero.
    """

    def __init__(self, circuit: QuantumCircuit, device: Device, shots: int, max_qpu_s: float, seed: int | None) -> None:
        if circuit.num_qubits > device.max_circuit_width:
            raise InputError(
                f"the circuit has {circuit.num_qubits} qubits, but {device.name} has only {device.max_circuit_width} "
                "connected working qubits"
            )
        if shots > device.max_shots:
            raise InputError(f"shots is {shots:,}, but {device.name} allows at most {device.max_shots:,}")
        if is_snapshot(device):
            check_simulable(circuit, shots, 1)
        elif not is_simulated(device) and not max_qpu_s:
            raise InputError(f"{device.name} is a real device; set max_qpu_s to the number of seconds to spend on it")
        with wrap_qiskit_errors(f"cannot be transpiled for {device.name}"):
            self.executable = device.compile_circuit(circuit, _select_region(circuit, device))
        self._parameter_columns = [parameter.index for parameter in self.executable.circuit.parameters]
        self._device = device
        self._provider = create_provider(device)
        self._shots = shots
        self._rng = np.random.default_rng(seed)
        self._job_queue = JobQueue({device.name: self._provider}, _log_event, max_qpu_s, _MAX_POLL_INTERVAL_S)

    def run(self, parameter_values: FloatArray) -> BoolArray:
        """Run the circuit for each row of `parameter_values`, and return samples of shape (rows, shots, bits)."""
        used_parameter_values = parameter_values[:, self._parameter_columns].astype(float)
        circuit_run = CircuitRun(self.executable, used_parameter_values, self._shots)
        if is_snapshot(self._device):
            check_simulable(self.executable.circuit, self._shots, len(parameter_values))
        if is_simulated(self._device):
            return run_on_simulator(self._provider, circuit_run, self._rng)
        return self._run_on_hardware(circuit_run)

    def _run_on_hardware(self, circuit_run: CircuitRun) -> BoolArray:
        """Run a circuit on the real device, and wait for its samples.

        The rows of parameter values are split over several jobs if they exceed the device's limit for one job.

        Returns:
            The samples, of shape (rows, shots, bits).

        Raises:
            BackendError: If a job fails.
        """
        executable, parameter_values, shot_count = circuit_run
        rows_per_job = get_max_rows_per_job(self._provider, shot_count)
        chunk_runs = [
            CircuitRun(executable, parameter_values[start_row_index : start_row_index + rows_per_job], shot_count)
            for start_row_index in range(0, len(parameter_values), rows_per_job)
        ]
        samples_by_chunk: dict[int, BoolArray] = {}
        try:
            for chunk_index, chunk_run in enumerate(chunk_runs):
                job_circuit = JobCircuit(
                    chunk_index, list(executable.qubits), executable.success_probability, chunk_run.sample_shape
                )
                self._job_queue.add_circuit(self._device.name, job_circuit, chunk_run)
            self._job_queue.submit_circuits(seed=0)
            while len(samples_by_chunk) < len(chunk_runs):
                for job_result in self._job_queue.wait_for_results(inf):
                    if job_result.samples is None:
                        raise BackendError(f"{self._device.name}: {job_result.error}")
                    samples_by_chunk[job_result.circuit.circuit_index] = job_result.samples
        finally:
            self._cancel_remaining_jobs()
        return np.concatenate([samples_by_chunk[chunk_index] for chunk_index in range(len(chunk_runs))])

    def _cancel_remaining_jobs(self) -> None:
        """Discard the unsent circuits and cancel the active jobs, so that an interrupted run uses no more QPU time."""
        self._job_queue.unsent_circuits.clear()
        while self._job_queue.active_jobs:
            _, (_, job) = self._job_queue.active_jobs.popitem()
            with suppress(Exception):
                job.cancel()


def _select_region(circuit: QuantumCircuit, device: Device) -> QubitIndices:
    """Return a connected set of low-error qubits of `device` for `circuit`, assuming that all qubits are free."""
    fleet = Fleet(
        nodes=[device.node], links=[], hop_s=0.0, window=1, packing=0.0, reward=dict.fromkeys(REWARD_TERMS, 0.0)
    )
    fleet_arrays = build_fleet_arrays(fleet)
    [task] = np.zeros(1, TASK_DTYPE)
    task["width"] = circuit.num_qubits
    task["gates"] = circuit.size()
    task["coupling"] = 0.5
    task["two_qubit_gates"] = circuit.num_nonlocal_gates()
    region_qubits = np.empty(circuit.num_qubits, np.int64)
    find_best_region(fleet_arrays, fleet_arrays.qubits["owner"].copy(), 0, task, region_qubits)
    return tuple(region_qubits.tolist())


def _log_event(event_type: str, **details: Any) -> None:
    log_level = logging.WARNING if "failed" in event_type else logging.INFO
    _logger.log(log_level, "%s: %s", event_type, details)
