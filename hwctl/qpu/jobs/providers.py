"""The calls that send a job to a device and fetch its results: IBM's runtime, or any backend's own `run`."""

import re
import warnings
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple, override

import numpy as np
from qiskit.circuit import Parameter
from qiskit.circuit.library import RZGate
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime import IBMBackend, IBMInputValueError, RuntimeJobNotFound, Sampler

from hwctl.core.jit.arrays import BoolArray, FloatArray
from hwctl.qpu.device import Device, Executable
from hwctl.qpu.device_lookup import is_simulated
from hwctl.qpu.jobs.samples import expand_counts
from hwctl.qpu.transpile.qubit_mapping import expand_circuit

_PLACEHOLDER_ROTATION = RZGate(Parameter("unused"))


class SampleShape(NamedTuple):
    """Of one circuit's samples."""

    row_count: int
    bit_count: int


class CircuitRun(NamedTuple):
    executable: Executable
    parameter_values: FloatArray
    """A row for each run, with a column for each of the executable's parameters."""
    shots: int

    @property
    def sample_shape(self) -> SampleShape:
        return SampleShape(len(self.parameter_values), self.executable.circuit.num_clbits)


class DeviceStatus(NamedTuple):
    is_operational: bool
    pending_job_count: int


class Provider:
    """Through `BackendV2.run`, which cannot label a job. A job whose id never came back cannot be found."""

    supports_job_tags = False
    instance: str | None = None

    def __init__(self, device: Device) -> None:
        self.device = device
        self.backend = device.backend

    @property
    def can_fetch_jobs(self) -> bool:
        """Whether another process could collect a job by its id."""
        return hasattr(self.backend, "retrieve_job")

    def fetch_status(self) -> DeviceStatus:
        """Whether the device works, and how many jobs are in its queue."""
        status = self.backend.status() if hasattr(self.backend, "status") else None
        return DeviceStatus(bool(getattr(status, "operational", True)), int(getattr(status, "pending_jobs", 0) or 0))

    def fetch_remaining_quota_s(self) -> float | None:
        """The device time that the account has left, if it has a limit."""
        return None

    def submit_job(self, circuit_runs: Sequence[CircuitRun], tag: str, seed: int) -> Any:
        circuits = []
        for circuit_run in circuit_runs:
            circuit = self._expand_to_device_width(circuit_run.executable)
            circuits += [circuit.assign_parameters(parameter_row) for parameter_row in circuit_run.parameter_values]
        seed_options = {"seed_simulator": seed} if is_simulated(self.device) else {}
        return self.backend.run(circuits, shots=circuit_runs[0].shots, **seed_options)

    def is_rejection(self, error: Exception) -> bool:
        """Whether a submission failed for what it held, so that it would fail again."""
        return False

    def find_jobs_by_tag(self, tag: str, instance: str | None) -> list[Any]:
        """The jobs with this tag, the oldest first."""
        return []

    def fetch_job(self, job_id: str) -> Any:
        """None if there is no such job."""
        return self.backend.retrieve_job(job_id) if self.can_fetch_jobs else None

    def extract_samples(self, result: Any, shapes: Sequence[SampleShape]) -> list[BoolArray]:
        rng = np.random.default_rng(0)
        experiment_count = sum(sample_shape.row_count for sample_shape in shapes)
        all_counts = (self._get_counts(result, experiment_index) for experiment_index in range(experiment_count))
        return [
            np.stack([expand_counts(counts, bit_count, rng) for counts in islice(all_counts, row_count)])
            for row_count, bit_count in shapes
        ]

    def _get_counts(self, result: Any, experiment_index: int) -> dict[str, int]:
        return dict(result.get_counts(experiment_index))

    def _expand_to_device_width(self, executable: Executable) -> Any:
        device_qubit_count = self.device.target.num_qubits or max(executable.qubits) + 1
        return expand_circuit(executable.circuit, executable.qubits, device_qubit_count)


class AerProvider(Provider):
    """Aer binds the values itself, which spares making and assembling a circuit for each row."""

    @override
    def submit_job(self, circuit_runs: Sequence[CircuitRun], tag: str, seed: int) -> Any:
        executable, parameter_values, shot_count = circuit_runs[0]
        circuit = executable.circuit
        is_bindable = all(
            instruction.is_standard_gate() for instruction in circuit.data if instruction.is_parameterized()
        )
        if len(circuit_runs) > 1 or not parameter_values.size or not is_bindable or circuit.has_control_flow_op():
            return super().submit_job(circuit_runs, tag, seed)
        return self.backend.run(
            self._expand_to_device_width(executable),
            parameter_binds=[dict(zip(circuit.parameters, parameter_values.T.tolist(), strict=True))],
            shots=shot_count,
            seed_simulator=seed,
            max_parallel_experiments=0,
        )

    @override
    def _get_counts(self, result: Any, experiment_index: int) -> dict[str, int]:
        return dict(result.results[experiment_index].data.counts)


class RuntimeProvider(Provider):
    """Through the Sampler of IBM's runtime, which runs a snapshot in its local mode."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.supports_job_tags = isinstance(self.backend, IBMBackend)
        # An account may have several instances, and lists the jobs of one at a time.
        self.instance = self.backend._instance if self.supports_job_tags else None

    @property
    @override
    def can_fetch_jobs(self) -> bool:
        return self.supports_job_tags

    @override
    def fetch_remaining_quota_s(self) -> float | None:
        if not self.supports_job_tags:
            return None
        self.find_jobs_by_tag("hwctl-none", self.instance)  # makes the instance the one that `usage` reports on
        usage = self.backend.service.usage()
        return 0.0 if usage.get("usage_limit_reached") else usage.get("usage_remaining_seconds")

    @override
    def submit_job(self, circuit_runs: Sequence[CircuitRun], tag: str, seed: int) -> Any:
        sampler = Sampler(self.backend)
        sampler.options.environment.job_tags = ["hwctl", tag]
        if not self.supports_job_tags:
            sampler.options.simulator.seed_simulator = seed
        pubs = []
        for executable, parameter_values, _ in circuit_runs:
            circuit = self._expand_to_device_width(executable)
            # without a parameter, it would run once and not for each row
            if len(parameter_values) > 1 and not parameter_values.size:
                circuit = circuit.compose(_PLACEHOLDER_ROTATION, executable.qubits[:1], front=True)
                parameter_values = np.zeros((len(parameter_values), 1))
            pubs.append((circuit, parameter_values if parameter_values.size else None))
        with warnings.catch_warnings(action="ignore"):
            return sampler.run(pubs, shots=circuit_runs[0].shots)

    @override
    def is_rejection(self, error: Exception) -> bool:
        return isinstance(error, IBMInputValueError) or bool(re.search(r"\b(400|413|422) Client Error", str(error)))

    @override
    def find_jobs_by_tag(self, tag: str, instance: str | None) -> list[Any]:
        if not self.supports_job_tags:
            return []
        return list(self.backend.service.jobs(job_tags=[tag], instance=instance, descending=False))

    @override
    def fetch_job(self, job_id: str) -> Any:
        try:
            return self.backend.service.job(job_id) if self.can_fetch_jobs else None
        except RuntimeJobNotFound:
            return None

    @override
    def extract_samples(self, result: Any, shapes: Sequence[SampleShape]) -> list[BoolArray]:
        """From the registers r0, r1 and so on, which are all that an executable has."""
        samples = []
        for pub_result, (row_count, bit_count) in zip(result, shapes, strict=True):
            register_names = sorted(
                (register_name for register_name in pub_result.data if register_name[0] == "r"),
                key=lambda register_name: int(register_name[1:]),
            )
            register_bits = [
                pub_result.data[register_name].to_bool_array(order="little") for register_name in register_names
            ]
            bits = np.concatenate(register_bits, axis=-1)
            shot_count = bits.shape[-2]
            samples.append(bits.reshape(row_count, shot_count, bit_count))
        return samples


def create_provider(device: Device, local_runtime: bool = False) -> Provider:
    if isinstance(device.backend, IBMBackend) or local_runtime:
        return RuntimeProvider(device)
    return AerProvider(device) if isinstance(device.backend, AerSimulator) else Provider(device)
