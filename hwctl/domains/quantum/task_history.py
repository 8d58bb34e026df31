"""Reconstruction of each assigned task's execution from a run's step records."""

from collections.abc import Iterable
from typing import NamedTuple

from hwctl.core.backend import Event
from hwctl.core.loop import AnyStepRecord
from hwctl.core.options import convert
from hwctl.domains.quantum.types import FINAL_ENDED_TASKS_EVENT, EndedTask, Observation, Offer, TaskView
from hwctl.domains.quantum.validation import validate_decision


class TaskExecution(NamedTuple):
    """A task that a recorded run assigned to a node, with the assignment, its start time and its result."""

    task: TaskView
    offer: Offer
    """The offer that the agent accepted."""
    start_s: float
    result: EndedTask | None
    """The record of the task's end, or None if the step records end before the task."""

    @property
    def end_s(self) -> float:
        """The recorded end time if there is one, and otherwise the predicted end time."""
        return self.result.at_s if self.result else self.start_s + self.offer.duration_s


def extract_executions(step_records: Iterable[AnyStepRecord], events: Iterable[Event] = ()) -> list[TaskExecution]:
    """List the tasks that a run assigned, in order of assignment.

    Args:
        step_records: The run's steps, or a sample of them, in order.
        events: The run's events, which contain the results of the tasks that ended after the last decision.

    Returns:
        One execution for each `Assign` in `step_records`.
    """
    executions_by_task_id: dict[int, TaskExecution] = {}
    for step_record in step_records:
        observation: Observation = step_record.observation
        _attach_results(executions_by_task_id, observation.ended)
        if offer := validate_decision(observation, step_record.action):
            task = next(task for task in observation.tasks if task.id == offer.task)
            executions_by_task_id[task.id] = TaskExecution(task, offer, observation.time_s, None)
    final_event = next((event for event in events if event.kind == FINAL_ENDED_TASKS_EVENT), None)
    if final_event is not None:
        _attach_results(
            executions_by_task_id, convert(final_event.details.get("ended"), list[EndedTask], "the run's last event")
        )
    return list(executions_by_task_id.values())


def _attach_results(executions_by_task_id: dict[int, TaskExecution], ended_tasks: list[EndedTask]) -> None:
    for ended_task in ended_tasks:
        if ended_task.task in executions_by_task_id:
            executions_by_task_id[ended_task.task] = executions_by_task_id[ended_task.task]._replace(result=ended_task)
