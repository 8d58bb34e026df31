"""The quantum backend that runs the scheduler's tasks as circuits on Qiskit devices."""

from time import monotonic
from typing import Annotated, Any, override

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from hwctl.backends.quantum.circuit_sources import CircuitSource, MirrorCircuitSource, UserCircuitSource
from hwctl.backends.quantum.rig_template import format_fleet_rig
from hwctl.core import options
from hwctl.core.config.rig import Rig
from hwctl.core.diagnostics import Diagnostic
from hwctl.core.errors import BackendError, InputError, check_known, collect_errors
from hwctl.core.workload import Workload
from hwctl.domains.quantum.backend import QuantumBackend
from hwctl.domains.quantum.scheduler.fleet_arrays import build_fleet_arrays
from hwctl.domains.quantum.scheduler.state_arrays import UNPLACEABLE, FleetArrays
from hwctl.domains.quantum.types import CALIBRATED_FIELDS, CALIBRATION_EVENT, Offer
from hwctl.domains.quantum.workloads import TaskOutcome
from hwctl.qpu.device import Device
from hwctl.qpu.device_lookup import check_ibm_account, find_device_for_node, is_simulated, is_snapshot
from hwctl.qpu.errors import CircuitError
from hwctl.qpu.jobs.job_queue import JobCircuit, JobCircuitResult, JobQueue
from hwctl.qpu.jobs.providers import DeviceStatus, create_provider
from hwctl.qpu.jobs.runner import run_on_simulator
from hwctl.qpu.jobs.samples import Distribution, compute_hellinger_fidelity
from hwctl.qpu.workload import MAX_SHOTS, Circuits


class QiskitBackend(QuantumBackend):
    """The `qiskit` backend, which transpiles each task's circuit and runs it on a Qiskit device.

    A device is either any `BackendV2` or a snapshot. A snapshot is the recorded calibration of a real device, whose
    noise Aer simulates.

    Args:
        rig: The rig, whose nodes are mapped to devices.
        options: The options in the rig's `backend.qiskit` table.
        workload: A `Circuits` workload. By default, the rig's generated tasks run as mirror circuits.

    Raises:
        InputError: If a device is unknown or too small for its node, or generated circuits would run on a real device
            without `options.generate`.
        BackendError: If a real device cannot be reached.
    """

    class Options(options.Options, frozen=True):
        devices: dict[str, Any] = {}
        """The device of each node, by node id. Any other node gets the smallest default snapshot that fits it."""
        shots: Annotated[int, Meta(ge=1, le=MAX_SHOTS, description=f"an integer from 1 to {MAX_SHOTS:,}")] = 256
        """The number of shots for each generated circuit."""
        generate: bool = False
        """Whether generated circuits may be submitted to a real device."""
        max_qpu_s: options.Seconds = 60.0
        """The budget of estimated time on real devices, in seconds."""
        poll_s: options.PositiveSeconds = 20.0
        """The maximum interval between two polls of a job's status, in seconds."""
        local_runtime: bool = False
        """Whether to treat snapshots as real devices, through the local mode of IBM's runtime."""

    options: Options
    required_packages = ("qiskit", "qiskit-aer", "qiskit-ibm-runtime")

    def __init__(self, rig: Rig, options: Options, workload: Workload | None = None) -> None:
        super().__init__(rig, options, workload)
        self.devices = self._find_devices(rig, options)
        local_runtime_node_ids = {
            node_id for node_id, device in self.devices.items() if options.local_runtime and is_snapshot(device)
        }
        self.paid_nodes = [node_id for node_id, device in self.devices.items() if not is_simulated(device)]
        """The ids of the nodes whose devices are real."""
        self.providers = {
            node_id: create_provider(device, node_id in local_runtime_node_ids)
            for node_id, device in self.devices.items()
        }
        self.remote_nodes = local_runtime_node_ids.union(self.paid_nodes)
        """The ids of the nodes whose circuits go through the job queue."""
        self.real = bool(self.remote_nodes)
        self.costs_money = bool(self.paid_nodes)
        if self.paid_nodes and not isinstance(self.workload, Circuits) and not options.generate:
            raise InputError(
                f"{self.devices[self.paid_nodes[0]].name} is a real device; to run generated circuits on it, "
                "set backend.qiskit.generate = true"
            )

    @classmethod
    def generate_rig_text(cls, device: str) -> str:
        """Return the TOML text of a rig for `hwctl init`, with one node for each device that `device` names.

        `device` is a comma-separated list of device names.
        """
        return format_fleet_rig(device)

    @classmethod
    def check_environment(cls) -> list[Diagnostic]:
        """Return a diagnostic for `hwctl doctor` that states whether an IBM account is saved on this machine."""
        return [check_ibm_account()]

    @override
    def diagnose(self) -> list[str]:
        error_messages: list[str] = []
        for node_id, device in self.devices.items():
            with collect_errors(error_messages):
                if not self._fetch_device_status(node_id).is_operational:
                    error_messages.append(
                        f"{device.name} is not operational, so it gets no tasks; retry later, or use another device"
                    )
        return error_messages

    @override
    def _build_fleet_arrays(self) -> FleetArrays:
        """Fetch and store each device's status, emit a calibration event per node, and build the scheduler's arrays.

        Every qubit of an offline device gets a readout error of 1, so that the device receives no tasks.

        Returns:
            The arrays of node and qubit properties, from the devices' calibration data.
        """
        self._device_statuses = {node_id: self._fetch_device_status(node_id) for node_id in self.devices}
        self._offline_nodes = {
            node_id for node_id, status in self._device_statuses.items() if not status.is_operational
        }
        nodes = []
        for rig_node in self.fleet.nodes:
            node = replace(self.devices[rig_node.id].node, id=rig_node.id, speed=rig_node.speed)
            calibration = {field_name: getattr(node, field_name) for field_name in CALIBRATED_FIELDS}
            self.emit_event(0.0, CALIBRATION_EVENT, node=node.id, **calibration)
            if node.id in self._offline_nodes:
                node = replace(node, readout_error=[1.0] * node.qubits)
            nodes.append(node)
        return build_fleet_arrays(replace(self.fleet, nodes=nodes), has_device_queues=self.real)

    @override
    def _prepare_run(self, seed: int) -> None:
        self.schedule.episode.nodes["queue"] = [status.pending_job_count for status in self._device_statuses.values()]
        self._sampling_seed = seed
        self._job_seed_rng = np.random.default_rng(seed)
        self._clock_origin_s = monotonic()
        self._ideal_distributions: dict[int, Distribution | None] = {}
        self._queued_task_ids: dict[int, int] = {}
        """The task id of each circuit in the job queue, by circuit index."""
        budget_s = self.options.max_qpu_s * self.context.budget_fraction
        self._job_queue = JobQueue(self.providers, self._emit_job_event, budget_s, self.options.poll_s)
        self._circuit_source: CircuitSource
        if isinstance(self.workload, Circuits):
            self._circuit_source = UserCircuitSource(
                self.workload, self.schedule, self.devices, self.remote_nodes, self._offline_nodes
            )
        else:
            self._circuit_source = MirrorCircuitSource(
                self.workload.seed, self.schedule, self.devices, self.options.shots
            )

    @override
    def _read_clock_s(self) -> float:
        return monotonic() - self._clock_origin_s if self.real else self.time_s

    @override
    def _wait_until(self, until_s: float) -> float:
        if not self.real:
            return until_s
        self._job_queue.submit_circuits(int(self._job_seed_rng.integers(2**31)))
        if self.context.detach and self._job_queue.active_jobs:
            for result in self._job_queue.pop_rejected_results():
                self._handle_job_result(result)
            self.workload.is_done = True
        else:
            for result in self._job_queue.wait_for_results(self._clock_origin_s + until_s):
                self._handle_job_result(result)
        return self._read_clock_s()

    @override
    def _compute_best_fidelity(self, task_id: int) -> float:
        try:
            return self._circuit_source.compute_best_fidelity(task_id)
        except CircuitError as error:
            self.fail_task(task_id, str(error))
            return 0.0

    @override
    def _list_offers(self) -> list[Offer]:
        return self._circuit_source.list_offers()

    @override
    def _launch_task(self, offer: Offer) -> None:
        outcome = self.outcomes[offer.task]
        try:
            offer, circuit_run, ideal_distribution = self._circuit_source.compile_task(offer)
            self._ideal_distributions[offer.task] = ideal_distribution
            outcome.qubits = list(circuit_run.executable.qubits)
            outcome.predicted_fidelity = offer.fidelity
            circuit_index = self._circuit_source.get_circuit_index(offer.task)
            if offer.node in self.remote_nodes:
                job_circuit = JobCircuit(circuit_index, outcome.qubits, offer.fidelity, circuit_run.sample_shape)
                self._job_queue.add_circuit(offer.node, job_circuit, circuit_run)
                self._queued_task_ids[circuit_index] = offer.task
            else:
                # Each circuit has its own random stream, so its samples do not depend on the order of execution.
                rng = np.random.default_rng([self._sampling_seed, circuit_index])
                outcome.samples = run_on_simulator(self.providers[offer.node], circuit_run, rng)
        except CircuitError as error:
            self.fail_task(offer.task, str(error))
            return
        self.schedule.assign_task(offer)
        if self.real and offer.node not in self.remote_nodes:
            self.schedule.tasks["end_s"][offer.task] = self._read_clock_s()

    @override
    def _finish_task(self, task_id: int, outcome: TaskOutcome) -> None:
        circuit_index = self._circuit_source.get_circuit_index(task_id)
        self._queued_task_ids.pop(circuit_index, None)
        self._job_queue.unsent_circuits.pop(circuit_index, None)
        if self.schedule.tasks["state"][task_id] == UNPLACEABLE and isinstance(self.workload, Circuits):
            try:
                self._circuit_source.compute_best_fidelity(task_id)
            except CircuitError as error:  # Its message gives the reason for each device.
                outcome.error = str(error)
        self._circuit_source.release_task(task_id)
        outcome.is_retryable = outcome.node is None and bool(self._offline_nodes)
        ideal_distribution = self._ideal_distributions.pop(task_id, None)
        if ideal_distribution and outcome.samples is not None:
            outcome.measured_fidelity = compute_hellinger_fidelity(outcome.samples[0], ideal_distribution)
        super()._finish_task(task_id, outcome)

    def _find_devices(self, rig: Rig, options: Options) -> dict[str, Device]:
        """Return each node's device, by node id. All invalid `options.devices` entries are reported in one error."""
        node_ids = [node.id for node in self.fleet.nodes]
        error_messages: list[str] = []
        for node_id in options.devices:
            with collect_errors(error_messages):
                check_known(f"{rig.path}: backend.qiskit.devices", "node", node_id, node_ids)
        devices = {}
        for node in self.fleet.nodes:
            try:
                devices[node.id] = find_device_for_node(node, options.devices.get(node.id), rig.path.parent)
            except InputError as error:
                error_messages.append(str(error))
            except BackendError as error:
                raise BackendError("\n".join([*error_messages, str(error)])) from error
        if error_messages:
            raise InputError("\n".join(error_messages))
        return devices

    def _handle_job_result(self, result: JobCircuitResult) -> None:
        task_id = self._queued_task_ids.get(result.circuit.circuit_index)
        if task_id is None:
            return
        outcome = self.outcomes[task_id]
        outcome.job = result.job_record.job_id
        outcome.samples = result.samples
        if result.error:
            self.fail_task(task_id, result.error)
        else:
            self.schedule.tasks["end_s"][task_id] = self._read_clock_s()

    def _fetch_device_status(self, node_id: str) -> DeviceStatus:
        try:
            return self.providers[node_id].fetch_status()
        except Exception as error:
            raise BackendError(f"cannot reach {self.devices[node_id].name}: {error}") from error

    def _emit_job_event(self, event_type: str, **details: Any) -> None:
        self.emit_event(self._read_clock_s(), event_type, **details)
