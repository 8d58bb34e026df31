"""The sources of circuits for the Qiskit backend: generated mirror circuits, or a user's circuits.

A source also lists the offers, which are the currently possible assignments of a task to a node.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import NamedTuple, override

import numpy as np
from msgspec.structs import replace

from hwctl.domains.quantum.scheduler.schedule import Schedule
from hwctl.domains.quantum.types import Offer
from hwctl.qpu.device import Device
from hwctl.qpu.device_lookup import is_snapshot
from hwctl.qpu.errors import CircuitError, wrap_qiskit_errors
from hwctl.qpu.jobs.aer import check_simulable
from hwctl.qpu.jobs.job_queue import MAX_JOB_SHOTS
from hwctl.qpu.jobs.providers import CircuitRun
from hwctl.qpu.jobs.samples import Distribution, predict_fidelity
from hwctl.qpu.transpile.mirror import build_mirror_circuit
from hwctl.qpu.transpile.placement import Placements
from hwctl.qpu.transpile.program import Program
from hwctl.qpu.workload import Circuits, Submission


class CompiledTask(NamedTuple):
    """A task's transpiled circuit, with its assignment to a node and its noiseless outcome distribution."""

    offer: Offer
    """The accepted offer, with its predictions updated from the transpiled circuit."""
    circuit_run: CircuitRun
    ideal_distribution: Distribution | None
    """The noiseless outcome distribution, or None if it is unknown."""


class CircuitSource(ABC):
    """The interface through which the Qiskit backend gets each task's circuit, and the nodes that can run it now."""

    schedule: Schedule

    def get_circuit_index(self, task_id: int) -> int:
        """Return the index of a task's circuit in the workload.

        The default returns `task_id`. A subclass overrides this if its circuits are numbered differently from tasks.

        Args:
            task_id: The scheduler's id of the task.
        """
        return task_id

    def compute_best_fidelity(self, task_id: int) -> float:
        """Return the highest fidelity predicted for a task on any device, assuming that all qubits are free.

        The default returns the prediction of `schedule`. An override predicts the fidelity from the task's circuit, and
        raises `CircuitError` if no device can run that circuit.

        Args:
            task_id: The scheduler's id of the task.
        """
        return self.schedule.compute_best_fidelity(task_id)

    def list_offers(self) -> list[Offer]:
        """Return an `Offer` for each assignment of a waiting task to a node that is currently possible.

        The default returns the offers of `schedule`. A subclass overrides this to choose each task's qubits itself.
        """
        return self.schedule.list_offers()

    @abstractmethod
    def compile_task(self, offer: Offer) -> CompiledTask:
        """Transpile a task's circuit, and return it as a `CompiledTask`.

        A subclass must implement this, and raise `CircuitError` if the circuit cannot be transpiled.

        Args:
            offer: The chosen assignment, which identifies the task and the node to transpile for.
        """

    def release_task(self, task_id: int) -> None:
        """Release the resources of a finished task.

        The default does nothing. An override discards the data that it has cached for the task.

        Args:
            task_id: The scheduler's id of the finished task.
        """


class MirrorCircuitSource(CircuitSource):
    """A circuit source that creates a mirror circuit (random gates, then their inverse) for each generated task.

    A mirror circuit's ideal outcome is a single known bitstring. Tasks can be assigned to the same nodes and qubits as
    in the `sim` backend.

    Args:
        seed: The workload's seed, from which each task's circuit is derived.
        schedule: The scheduler's state, which has the waiting tasks and each node's free qubits.
        devices: The devices, by node id.
        shots: The number of times that each circuit is executed and measured.
    """

    def __init__(self, seed: int, schedule: Schedule, devices: dict[str, Device], shots: int) -> None:
        self.schedule = schedule
        self._seed = seed
        self._devices = devices
        self._shots = shots

    @override
    def compile_task(self, offer: Offer) -> CompiledTask:
        device = self._devices[offer.node]
        rng = np.random.default_rng([self._seed, offer.task])
        circuit, ideal_outcome = build_mirror_circuit(self.schedule.tasks[offer.task], rng)
        if is_snapshot(device):
            check_simulable(circuit, self._shots, 1)
        with wrap_qiskit_errors("cannot be transpiled"):
            executable = device.compile_circuit(circuit, offer.qubits)
        predicted_fidelity = predict_fidelity(executable.success_probability, 0.5**circuit.num_clbits)
        circuit_run = CircuitRun(executable, np.empty((1, 0)), self._shots)
        return CompiledTask(replace(offer, fidelity=predicted_fidelity), circuit_run, {ideal_outcome: 1.0})


class UserCircuitSource(CircuitSource):
    """A circuit source that supplies a user's own circuits.

    A placement is a choice of physical qubits for a circuit. The source makes at most one offer for each pair of a
    waiting circuit and a compatible node. That offer uses the free placement with the highest predicted success
    probability. The pair gets no offer if no placement is free, or if the circuit would miss its deadline.

    Args:
        workload: The user's circuits.
        schedule: The scheduler's state, which has the waiting tasks and each node's free qubits.
        devices: The devices, by node id.
        remote_nodes: The ids of the nodes whose circuits are submitted as jobs.
        offline_nodes: The ids of the nodes whose devices are not operational.
    """

    def __init__(
        self,
        workload: Circuits,
        schedule: Schedule,
        devices: dict[str, Device],
        remote_nodes: set[str],
        offline_nodes: set[str],
    ) -> None:
        self.schedule = schedule
        self._workload = workload
        self._devices = devices
        self._remote_nodes = remote_nodes
        self._offline_nodes = offline_nodes
        self._programs: dict[int, Program] = {}
        self._compatible_nodes: dict[int, set[str]] = {}
        """The ids of the nodes that can run each task, by task id."""

    @override
    def get_circuit_index(self, task_id: int) -> int:
        return self._workload.circuit_indices[task_id]

    @override
    def compute_best_fidelity(self, task_id: int) -> float:
        submission = self._get_submission(task_id)
        program = self._workload.program_cache.get_program(submission.circuit)
        self._programs[task_id] = program
        circuit_width = int(self.schedule.tasks["width"][task_id])
        if any(circuit_width <= device.max_circuit_width for device in self._devices.values()):
            # Transpile first, so that an error in the circuit itself is not attributed to each device.
            _ = program.profile
        placements_by_node = {}
        node_ids_by_error_message = defaultdict(list)
        for node_id in self._devices:
            try:
                placements_by_node[node_id] = self._find_placements(program, submission, circuit_width, node_id)
            except CircuitError as error:
                node_ids_by_error_message[str(error)].append(node_id)
        if not placements_by_node:
            rejection_summary = "; ".join(
                f"on {', '.join(node_ids)}, {reason}" for reason, node_ids in node_ids_by_error_message.items()
            )
            raise CircuitError(f"fits no device: {rejection_summary}")
        self._compatible_nodes[task_id] = set(placements_by_node)
        best_success_probability = max(
            placements.success_probabilities[0] for placements in placements_by_node.values()
        )
        return self._predict_fidelity(program, best_success_probability)

    @override
    def list_offers(self) -> list[Offer]:
        schedule = self.schedule
        free_qubit_masks = {node_id: schedule.get_free_qubit_mask(node_id) for node_id in self._devices}
        offers = []
        for offer in schedule.list_offers(with_regions=False):
            program = self._programs[offer.task]
            device = self._devices[offer.node]
            if offer.node not in self._compatible_nodes[offer.task] or program.pinned_device not in (None, device):
                continue
            placements = program.get_placements(device)
            placement_index = placements.find_first_free(free_qubit_masks[offer.node])
            if placement_index is None:
                continue
            duration_s = self._predict_duration_s(offer, placements.profile.duration_s + device.rep_delay_s)
            if schedule.progress["time_s"] + duration_s <= schedule.tasks[offer.task]["deadline_s"]:
                qubit_indices = tuple(placements.qubits[placement_index].tolist())
                placed_offer = replace(
                    offer,
                    qubits=qubit_indices,
                    held=max(offer.held, len(qubit_indices)),
                    duration_s=duration_s,
                    fidelity=self._predict_fidelity(program, placements.success_probabilities[placement_index]),
                    swaps=placements.swap_count,
                )
                offers.append(placed_offer)
        return offers

    @override
    def compile_task(self, offer: Offer) -> CompiledTask:
        program = self._programs[offer.task]
        submission = self._get_submission(offer.task)
        device = self._devices[offer.node]
        executable = program.get_executable(device, offer.qubits)
        # The transpiler removes parameters that have no effect.
        column_by_parameter = {
            parameter: column_index for column_index, parameter in enumerate(submission.circuit.parameters)
        }
        used_column_indices = [column_by_parameter[parameter] for parameter in executable.circuit.parameters]
        parameter_values = submission.get_parameter_values()[:, used_column_indices]
        executable = device.update_shot_duration(executable, parameter_values)
        offer = replace(
            offer,
            duration_s=self._predict_duration_s(offer, executable.shot_duration_s),
            fidelity=self._predict_fidelity(program, executable.success_probability),
        )
        ideal_distribution = program.ideal_distribution if self._workload.assess else None
        return CompiledTask(offer, CircuitRun(executable, parameter_values, int(submission.shots)), ideal_distribution)

    @override
    def release_task(self, task_id: int) -> None:
        self._programs.pop(task_id, None)
        self._compatible_nodes.pop(task_id, None)

    def _get_submission(self, task_id: int) -> Submission:
        return self._workload.submissions[self.get_circuit_index(task_id)]

    def _find_placements(
        self, program: Program, submission: Submission, circuit_width: int, node_id: str
    ) -> Placements:
        device = self._devices[node_id]
        shot_count = submission.shots
        parameter_set_count = len(submission.get_parameter_values())
        if node_id in self._offline_nodes:
            raise CircuitError("the device is not operational")
        if circuit_width > device.max_circuit_width:
            raise CircuitError(
                f"it needs {circuit_width} connected qubits, but the device has {device.max_circuit_width}"
            )
        if node_id in self._remote_nodes and (
            shot_count > device.max_shots or parameter_set_count * shot_count > MAX_JOB_SHOTS
        ):
            max_shots = min(device.max_shots, MAX_JOB_SHOTS // parameter_set_count)
            raise CircuitError(f"it needs {shot_count:,} shots, but a job allows {max_shots:,}")
        if is_snapshot(device):
            check_simulable(program.profile.circuit, shot_count, parameter_set_count)
        placements = program.get_placements(device)
        if is_snapshot(device):  # Routing may have added qubits.
            check_simulable(placements.profile.circuit, shot_count, parameter_set_count)
        return placements

    def _predict_duration_s(self, offer: Offer, shot_duration_s: float) -> float:
        fleet_arrays = self.schedule.fleet_arrays
        node_speed_factor = fleet_arrays.nodes["speed"][self.schedule.node_indices[offer.node]]
        shot_count = self._workload.total_shots[offer.task]
        return float(shot_count * shot_duration_s / node_speed_factor + offer.hops * fleet_arrays.hop_s)

    def _predict_fidelity(self, program: Program, success_probability: float) -> float:
        return predict_fidelity(success_probability, program.uniform_fidelity if self._workload.assess else 0.0)
