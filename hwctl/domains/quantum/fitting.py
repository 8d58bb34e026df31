"""Calibration of a quantum rig from a recorded run: each node's error rates, noise and speed, and the workload."""

import dataclasses
from collections import Counter
from statistics import fmean
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy.optimize import brentq

from hwctl.core.errors import InputError
from hwctl.core.options import convert
from hwctl.core.results.fitting import FitResult, RecordedRun, SimulateFunction, round_significant
from hwctl.core.seeds import split_seed
from hwctl.domains.quantum.demand import Demand, draw_tasks
from hwctl.domains.quantum.task_history import TaskExecution, extract_executions
from hwctl.domains.quantum.types import CALIBRATED_FIELDS, CALIBRATION_EVENT, DEAD_ERROR_RATE, Fleet, Node, TaskView

_MIN_NOISE_FACTOR = 0.01
_MAX_NOISE_FACTOR = 100.0
_MIN_INTERARRIVAL_S = 1e-6
_MIN_WORK_S = 1e-6
_PER_QUBIT_FIELDS = ("single_gate_error", "readout_error", "coherence_s", "frequency_hz")


def fit_rig(recorded_run: RecordedRun, simulate: SimulateFunction) -> FitResult:
    """Fit a quantum rig's error rates, node speeds and workload to the measurements of a recorded run.

    Args:
        recorded_run: The run's rig, steps and events.
        simulate: Unused, because this domain's estimates need no correction by simulation.

    Returns:
        The fitted rig, with a note for each node on which no fidelity was measured.

    Raises:
        InputError: The run has neither a completed task nor a calibration event.
    """
    rig = recorded_run.rig
    fleet: Fleet = rig.system
    executions = extract_executions(recorded_run.step_records, recorded_run.events)
    completed_executions = [execution for execution in executions if execution.result and execution.result.completed]
    calibrations_by_node_id = {
        event.details.get("node"): event.details for event in recorded_run.events if event.kind == CALIBRATION_EVENT
    }
    if not completed_executions and not calibrations_by_node_id:
        raise InputError("no task was completed in this run, so there is nothing to fit; record a longer run")

    fitted_nodes = []
    notes = []
    for node in fleet.nodes:
        node_executions = [execution for execution in completed_executions if execution.offer.node == node.id]
        if node.id in calibrations_by_node_id:
            node = _apply_calibration(node, calibrations_by_node_id[node.id])
        noise_factor = _fit_noise_factor(node_executions)
        fitted_speed = _fit_speed(node, node_executions, fleet.hop_s)
        fitted_nodes.append(
            replace(node, speed=fitted_speed, noise=round_significant(node.noise * (noise_factor or 1)))
        )
        if noise_factor is None:
            error_rate_source = "its device's calibration" if node.id in calibrations_by_node_id else "the rig"
            notes.append(
                f'No fidelity was measured on "{node.id}", so its error rates are taken from {error_rate_source}.'
            )

    tasks_by_id = {task.id: task for record in recorded_run.step_records for task in record.observation.tasks}
    tasks = sorted(tasks_by_id.values(), key=lambda task: task.id)
    reproduces_demand = _matches_rig_workload(tasks, recorded_run)
    demand = rig.workload if reproduces_demand else _fit_demand(tasks)
    fitted_rig = dataclasses.replace(rig, system=replace(fleet, nodes=fitted_nodes), workload=demand)
    return FitResult(fitted_rig, notes, reproduces_demand)


def _apply_calibration(node: Node, event_details: dict[str, Any]) -> Node:
    """Return a copy of `node` with the couplers and qubit properties that a device reported in a calibration event.

    The copy's `noise` multiplier is reset to 1. If the event and `node` have different qubit counts, the qubits that
    the event marks as unusable are omitted, and the others are renumbered.
    """
    calibrated_fields = {
        field_name: value for field_name, value in event_details.items() if field_name in CALIBRATED_FIELDS
    }
    device_node: Any = convert(calibrated_fields | {"id": node.id}, Node, "the run's calibration event")
    kept_qubit_indices = list(range(device_node.qubits))
    if device_node.qubits != node.qubits:
        kept_qubit_indices = [
            qubit_index
            for qubit_index in kept_qubit_indices
            if device_node.readout_error[qubit_index] < DEAD_ERROR_RATE
        ]
    new_indices = {qubit_index: new_index for new_index, qubit_index in enumerate(kept_qubit_indices)}
    coupler_errors = {
        (new_indices[first_qubit], new_indices[second_qubit]): error_rate
        for (first_qubit, second_qubit), error_rate in zip(device_node.coupling, device_node.gate_error, strict=True)
        if first_qubit in new_indices and second_qubit in new_indices
    }
    qubit_properties = {
        field_name: [
            round_significant(getattr(device_node, field_name)[qubit_index]) for qubit_index in kept_qubit_indices
        ]
        for field_name in _PER_QUBIT_FIELDS
    }
    return replace(
        node,
        qubits=len(kept_qubit_indices),
        coupling=list(coupler_errors),
        gate_error=[round_significant(error_rate) for error_rate in coupler_errors.values()],
        gate_s=round_significant(device_node.gate_s),
        noise=1.0,
        **qubit_properties,
    )


def _fit_speed(node: Node, executions: list[TaskExecution], hop_s: float) -> float:
    """Return the `Node.speed` that makes the predicted run times of `executions` add up to their measured run times.

    Run times exclude the transfer time, which is `hop_s` per link. The fitted speed is rounded, and limited to the
    range 1e-6 to 1e6. If the predicted or the measured total is not positive, `node.speed` is returned unchanged.
    """
    transfer_s = hop_s * sum(execution.offer.hops for execution in executions)
    predicted_s = sum(execution.offer.duration_s for execution in executions) - transfer_s
    measured_s = sum(execution.end_s - execution.start_s for execution in executions) - transfer_s
    if min(predicted_s, measured_s) > 0:
        return round_significant(np.clip(node.speed * predicted_s / measured_s, 1e-6, 1e6))
    return node.speed


def _fit_noise_factor(executions: list[TaskExecution]) -> float | None:
    """Return the multiplier of `Node.noise` that makes the mean predicted fidelity equal the mean measured one.

    A multiplier `k` changes each task's predicted success probability from `p` to `p**k`. The result is limited to the
    range `_MIN_NOISE_FACTOR` to `_MAX_NOISE_FACTOR`. It is None if no task has a measured fidelity.
    """
    measured_executions = []
    measured_fidelities = []
    for execution in executions:
        if execution.result and execution.result.measured_fidelity is not None:
            measured_executions.append(execution)
            measured_fidelities.append(execution.result.measured_fidelity)
    if not measured_executions:
        return None
    # The predicted fidelity is p + (1 - p) * F, where p is the success probability and F the fidelity of random bits.
    random_fidelities = np.array([0.5**execution.task.width for execution in measured_executions])
    predicted_fidelities = np.array([execution.offer.fidelity for execution in measured_executions])
    success_probabilities = np.clip((predicted_fidelities - random_fidelities) / (1 - random_fidelities), 0, 1)

    def compute_residual(noise_factor: float) -> float:
        fidelities = random_fidelities + (1 - random_fidelities) * success_probabilities**noise_factor
        return fmean(fidelities) - fmean(measured_fidelities)

    if compute_residual(_MIN_NOISE_FACTOR) <= 0:
        return _MIN_NOISE_FACTOR
    if compute_residual(_MAX_NOISE_FACTOR) >= 0:
        return _MAX_NOISE_FACTOR
    return float(brentq(compute_residual, _MIN_NOISE_FACTOR, _MAX_NOISE_FACTOR))


def _matches_rig_workload(tasks: list[TaskView], recorded_run: RecordedRun) -> bool:
    """Return whether `tasks` were generated from the run's rig and seed, as opposed to being a user's circuits.

    Only the first task's `work_s` and `width` are compared. The result is True if `tasks` is empty.
    """
    rig = recorded_run.rig
    rng = np.random.default_rng(split_seed(recorded_run.seed).workload)
    if not tasks:
        return True
    first_task = tasks[0]
    regenerated_task = draw_tasks(rig.workload, first_task.id + 1, len(rig.system.nodes), rng)[-1]
    has_same_work = np.isclose(regenerated_task["work_s"], first_task.work_s)
    return bool(has_same_work and regenerated_task["width"] == first_task.width)


def _fit_demand(tasks: list[TaskView]) -> Demand:
    width_counts = dict(sorted(Counter(task.width for task in tasks).items()))
    priority_counts = dict(sorted(Counter(task.priority for task in tasks).items()))
    log_work_times = np.log([max(task.work_s, _MIN_WORK_S) for task in tasks])
    gate_counts = np.clip([task.gates for task in tasks], 1, 100_000)
    coupling_densities = [task.coupling for task in tasks]
    mean_interarrival_s = (tasks[-1].arrival_s - tasks[0].arrival_s) / len(tasks)
    deadline_ratios = [
        (task.deadline_s - task.arrival_s) / max(task.work_s, _MIN_WORK_S)
        for task in tasks
        if task.deadline_s is not None
    ]
    deadline_ratio_range = Demand().deadline_works
    if deadline_ratios:
        deadline_ratio_range = (round_significant(min(deadline_ratios)), round_significant(max(deadline_ratios)))
    return Demand(
        tasks=len(tasks),
        rate=round_significant(1 / max(mean_interarrival_s, _MIN_INTERARRIVAL_S)),
        widths=tuple(width_counts),
        width_shares=tuple(width_counts.values()),
        gates=(int(gate_counts.min()), int(gate_counts.max())),
        coupling=(round_significant(min(coupling_densities)), round_significant(max(coupling_densities))),
        work_s=round_significant(np.exp(log_work_times.mean())),
        work_spread=round_significant(min(log_work_times.std(), 10)),
        deadline_works=deadline_ratio_range,
        deadline_share=round_significant(len(deadline_ratios) / len(tasks)),
        priorities=tuple(priority_counts),
        priority_shares=tuple(priority_counts.values()),
        exclusive_share=round_significant(fmean(task.exclusive for task in tasks)),
    )
