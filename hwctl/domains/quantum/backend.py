"""The abstract quantum backend: the decision loop, outcomes and rewards, shared by the simulator and by devices."""

import math
from typing import Any, override

import numpy as np

from hwctl.core.backend import Backend
from hwctl.core.config.rig import Rig
from hwctl.core.errors import ActionError, InputError, check_known
from hwctl.core.seeds import Seeds
from hwctl.core.workload import Workload
from hwctl.domains.quantum.demand import build_outage_table, draw_outages
from hwctl.domains.quantum.metrics import QuantumTally
from hwctl.domains.quantum.scheduler import state_arrays, transitions
from hwctl.domains.quantum.scheduler.fleet_arrays import build_fleet_arrays
from hwctl.domains.quantum.scheduler.schedule import NODE_STATE_NAMES, Schedule
from hwctl.domains.quantum.types import (
    FINAL_ENDED_TASKS_EVENT,
    OUTAGE_EVENT,
    Decision,
    EndedTask,
    Fault,
    Fleet,
    Observation,
    Offer,
    Reject,
    TaskView,
    Wait,
)
from hwctl.domains.quantum.validation import validate_decision
from hwctl.domains.quantum.workloads import GeneratedQuantumWorkload, QuantumWorkload, TaskOutcome

_ERROR_MESSAGES = {
    state_arrays.EXPIRED: "it could no longer end by its deadline",
    state_arrays.UNPLACEABLE: "no working node can take it",
    state_arrays.INTERRUPTED: "its node had an error while it ran",
    state_arrays.REJECTED: "the agent rejected it",
    state_arrays.CANCELLED: "it was cancelled",
}


class QuantumBackend(Backend[Observation, Decision]):
    """The base class of quantum backends, which schedule tasks on a fleet of quantum processors.

    A step applies one decision, then advances time until another task can be assigned or every task has ended.

    By default, the methods simulate the fleet. A backend for real devices overrides them to supply its own calibration
    data, clock, legal assignments and task execution.

    Args:
        rig: The rig, whose system is a `Fleet`.
        options: An instance of the subclass's `Options`.
        workload: The source of tasks. With the default, None, tasks are drawn from the rig's `[workload]`.

    Raises:
        InputError: `workload` is not a `QuantumWorkload`.
    """

    workload: QuantumWorkload
    _observation: Observation
    _next_event_s: float

    def __init__(self, rig: Rig, options: Any, workload: Workload | None = None) -> None:
        if workload is not None and not isinstance(workload, QuantumWorkload):
            raise InputError(
                f"the workload is a {type(workload).__name__}; expected a QuantumWorkload, such as hwctl.Circuits"
            )
        is_workload_finite = not (rig.horizon.steps or rig.horizon.duration_s)
        super().__init__(rig, options, workload or GeneratedQuantumWorkload(rig.workload, is_workload_finite))
        self.fleet: Fleet = rig.system

    @property
    @override
    def fraction_done(self) -> float:
        return float(self.schedule.progress["ended_count"] / max(len(self.schedule.tasks), 1))

    @override
    def make_safe(self) -> None:
        """Do nothing: no task starts without a decision, so a fleet without an agent is already safe."""

    @override
    def _start(self, seeds: Seeds) -> Observation:
        tasks = self.workload.create_tasks(self.fleet, self.horizon)
        random_outages = [] if self.real else draw_outages(self.fleet, tasks, np.random.default_rng(seeds.system))
        outages = build_outage_table(self.fleet, self.rig.faults, random_outages)
        typical_scales = self.workload.get_typical_scales(tasks)
        self._typical_priority, self._typical_work_s = typical_scales
        self.schedule = Schedule(self.fleet, self._build_fleet_arrays(), tasks, outages, typical_scales)
        self.outcomes: dict[int, TaskOutcome] = {}
        """The outcome so far of each task that has been assigned or failed but not yet reported, by task id."""
        self._task_views: dict[int, TaskView] = {}
        self._measured_fidelities: list[float] = []
        self._newly_ended_tasks: list[EndedTask] = []
        self._reported_task_count = 0
        self._reported_outage_count = 0
        self._prepare_run(seeds.system)
        return self._advance_to_decision(wait_requested=False)

    @override
    def _apply(self, action: Decision | None) -> Decision:
        if action is None:
            action = Wait()
        try:
            offer = validate_decision(self._observation, action)
        except ActionError:
            self.schedule.episode.totals["conflict"] += 1  # Liu (2026), equation 3.6
            raise
        if offer:
            self.outcomes[offer.task] = TaskOutcome("pending", offer.node, list(offer.qubits), offer.fidelity)
            self._launch_task(offer)
        elif isinstance(action, Reject):
            self.schedule.end_task(int(action.task), state_arrays.REJECTED)
        self._wait_requested = isinstance(action, Wait)
        return action

    @override
    def _advance(self) -> tuple[Observation, float, QuantumTally]:
        observation = self._advance_to_decision(self._wait_requested)
        reward, tally = self._collect_metrics()
        return observation, reward, tally

    @override
    def _drain(self) -> QuantumTally:
        self.schedule.stop_arrivals()
        while self.schedule.progress["running_count"] and not self.workload.is_done:
            self._advance_time(self._wait_until(transitions.find_next_event_s(self.schedule.episode)))
        unobserved_tasks = self._observation.ended + self._newly_ended_tasks
        if unobserved_tasks:
            self.emit_event(self.time_s, FINAL_ENDED_TASKS_EVENT, ended=unobserved_tasks)
        _, tally = self._collect_metrics()
        return tally

    def fail_task(self, task_id: int, reason: str) -> None:
        """Mark the pending or running task `task_id` as failed, with `reason` as its error message."""
        self.outcomes.setdefault(task_id, TaskOutcome()).error = reason
        self.schedule.end_task(task_id, state_arrays.EXECUTION_FAILED)

    @override
    def _check_fault(self, fault: Fault) -> None:
        check_known("inject()", "node", fault.node, [node.id for node in self.fleet.nodes])

    @override
    def _inject_fault(self, fault: Fault) -> None:
        self.schedule.add_outage(build_outage_table(self.fleet, [fault], []))
        self._advance_time(self.time_s)
        self._next_event_s = min(self._next_event_s, fault.at_s + (fault.for_s or math.inf))

    def _build_fleet_arrays(self) -> state_arrays.FleetArrays:
        """Return the nodes' qubits, couplers and error rates as arrays. This is called once at the start of each run.

        The default converts the rig's nodes. A backend for real devices uses the devices' calibration data instead.
        """
        return build_fleet_arrays(self.fleet)

    def _prepare_run(self, seed: int) -> None:
        """Initialise the subclass's state for a new run. This is called after `self.schedule` has been created.

        The default does nothing. An override creates what it needs for one run, such as a job queue.

        Args:
            seed: The seed for the backend's own randomness, such as measurement samples. The workload has another seed.
        """

    def _read_clock_s(self) -> float:
        """Return the current time, in seconds from the start of the run.

        The default returns the simulated time, `self.time_s`. A backend for real devices returns the elapsed real time.
        """
        return self.time_s

    def _wait_until(self, until_s: float) -> float:
        """Wait until the run's clock reaches `until_s`.

        The default returns `until_s` immediately, because simulated time needs no wait. A backend for real devices
        blocks, and must return early if a device delivers a result.

        Args:
            until_s: The time of the next scheduled event, in seconds from the start of the run. It is infinite if no
                event is scheduled.

        Returns:
            The time at which the wait ended, in seconds from the start of the run.
        """
        return until_s

    def _compute_best_fidelity(self, task_id: int) -> float:
        """Predict the highest fidelity that a task could have if the fleet were idle.

        This is called once for each task, when the task first becomes visible to the agent. The default uses the
        scheduler's error model. An override may use its own prediction, and may call `fail_task` if the task cannot
        run.

        Args:
            task_id: The task's row index in `schedule.tasks`.

        Returns:
            The predicted fidelity, from 0 to 1.
        """
        return self.schedule.compute_best_fidelity(task_id)

    def _list_offers(self) -> list[Offer]:
        """Return an `Offer` for each assignment of a pending task to a node that is legal now.

        The default returns `schedule.list_offers()`. An override may omit offers, or replace their qubits and
        predictions.
        """
        return self.schedule.list_offers()

    def _launch_task(self, offer: Offer) -> None:
        """Start a task on the node that the agent chose for it.

        The default records the assignment with `schedule.assign_task`. A backend for real devices also submits the task
        to the device. An override must either record the assignment or call `fail_task`.

        Args:
            offer: The assignment that the agent chose. `offer.task` is the task's id, and `offer.node` is the node's
                id.
        """
        self.schedule.assign_task(offer)

    def _finish_task(self, task_id: int, outcome: TaskOutcome) -> None:
        """Report the outcome of a task that has completed, failed or been cancelled.

        The default passes `outcome` to `workload.finish_task`. An override may set fields such as
        `outcome.measured_fidelity`, and must then call the default.

        Args:
            task_id: The task's row index in `schedule.tasks`.
            outcome: The task's result, whose `status` is already final.
        """
        self.workload.finish_task(task_id, outcome)

    def _advance_to_decision(self, wait_requested: bool) -> Observation:
        """Advance the clock until a task can be assigned or every task has ended, and store the new observation.

        If `wait_requested` is true and `_can_wait` allows it, the clock first advances to the next event.

        The visible pending tasks fail if no task can be assigned, no task is running and no event is scheduled.

        Returns:
            The new observation.
        """
        schedule = self.schedule
        next_event_s = self._next_event_s if wait_requested else math.inf
        should_wait = wait_requested and self._can_wait(next_event_s)
        while True:
            self._advance_time(self._wait_until(next_event_s) if should_wait else self._read_clock_s())
            offers = [] if self.workload.is_done else self._list_offers()
            self._next_event_s = next_event_s = transitions.find_next_event_s(schedule.episode)
            should_wait = can_wait = self._can_wait(next_event_s)
            if offers or self.workload.is_done:
                break
            if not can_wait:
                transitions.fail_unplaceable_tasks(schedule.fleet_arrays, schedule.episode)
        self._observation = Observation(
            time_s=self.time_s,
            nodes=schedule.build_node_views(),
            tasks=[self._task_views[task_id] for task_id in schedule.window_task_ids],
            offers=offers,
            can_wait=can_wait,
            pending=schedule.pending_count,
            arrival_rate=float(schedule.progress["arrival_rate"]),
            typical_priority=self._typical_priority,
            typical_work_s=self._typical_work_s,
            ended=self._newly_ended_tasks,
        )
        self._newly_ended_tasks = []
        return self._observation

    def _can_wait(self, next_event_s: float) -> bool:
        """Return whether the agent may wait, which requires a running task or a finite `next_event_s`."""
        return bool(next_event_s < math.inf or self.schedule.progress["running_count"])

    def _advance_time(self, time_s: float) -> None:
        """Advance the clock to `time_s`, and report the outages that start and the tasks that end by then.

        Also cache a `TaskView` for each task that becomes visible to the agent, and set `workload.is_done` once every
        task has ended.
        """
        schedule = self.schedule
        self.time_s = time_s
        while True:
            transitions.advance_time(schedule.fleet_arrays, schedule.episode, time_s)
            self._report_outages()
            self._report_ended_tasks()
            for task_id in schedule.window_task_ids:
                if task_id not in self._task_views:
                    self._task_views[task_id] = schedule.build_task_view(task_id, self._compute_best_fidelity(task_id))
            # `_compute_best_fidelity` may have failed a task, which lets another enter the window.
            if schedule.progress["ended_count"] == self._reported_task_count:
                break
        if self._reported_task_count == len(schedule.tasks):
            self.workload.is_done = True

    def _report_outages(self) -> None:
        """Emit an event for each outage that has started since the previous call."""
        schedule = self.schedule
        started_outage_count = int(schedule.progress["started_outage_count"])
        new_outages = schedule.episode.outages[self._reported_outage_count : started_outage_count]
        for node_index, node_state, start_s, end_s in new_outages.tolist():
            event_details: dict[str, Any] = {
                "node": schedule.node_ids[node_index],
                "state": NODE_STATE_NAMES[node_state],
            }
            if end_s < math.inf:
                event_details["for_s"] = round(end_s - start_s, 9)
            self.emit_event(start_s, OUTAGE_EVENT, **event_details)
        self._reported_outage_count = started_outage_count

    def _report_ended_tasks(self) -> None:
        """Pass the outcome of each task that has ended since the previous call to the workload.

        Tasks that were assigned to a node are also saved for the next observation's `ended` list.
        """
        schedule = self.schedule
        ended_count = int(schedule.progress["ended_count"])
        for task_id in schedule.episode.ended_task_ids[self._reported_task_count : ended_count].tolist():
            final_state = int(schedule.tasks["state"][task_id])
            outcome = self.outcomes.pop(task_id, None) or TaskOutcome()
            if final_state <= state_arrays.LATE:
                outcome.status = "completed"
            else:
                outcome.status = "cancelled" if final_state == state_arrays.CANCELLED else "failed"
                outcome.samples = None
                outcome.error = outcome.error or _ERROR_MESSAGES[final_state]
            self._task_views.pop(task_id, None)
            self._finish_task(task_id, outcome)
            if outcome.measured_fidelity is not None:
                self._measured_fidelities.append(outcome.measured_fidelity)
            if outcome.node is not None:
                end_s = min(float(schedule.tasks["end_s"][task_id]), self.time_s)
                is_completed = outcome.status == "completed"
                self._newly_ended_tasks.append(EndedTask(task_id, end_s, is_completed, outcome.measured_fidelity))
        self._reported_task_count = ended_count

    def _collect_metrics(self) -> tuple[float, QuantumTally]:
        """Reset the reward and metric accumulators, and return the values that they held."""
        measured_fidelities = self._measured_fidelities
        self._measured_fidelities = []
        return self.schedule.collect_metrics(measured_fidelities)
