"""Quantum workloads, which supply a run's tasks and receive their outcomes."""

from abc import ABC, abstractmethod
from typing import Literal, override

import numpy as np
from msgspec import Struct

from hwctl.core.errors import InputError
from hwctl.core.horizon import Horizon
from hwctl.core.jit.arrays import BoolArray, RecordArray
from hwctl.core.workload import Workload
from hwctl.domains.quantum.demand import MAX_TASKS, Demand, draw_tasks
from hwctl.domains.quantum.types import Fleet


class TaskOutcome(Struct):
    """The result of one quantum task: its status, where it ran, its fidelity, and its samples or error."""

    status: Literal["pending", "completed", "failed", "cancelled"] = "pending"
    """The task's final state, or `pending` if it has not ended."""
    node: str | None = None
    """The id of the node to which the task was assigned, if any."""
    qubits: list[int] = []
    """The indices, within the node, of the qubits on which the task ran."""
    predicted_fidelity: float | None = None
    """The fidelity that was predicted when the task was assigned."""
    measured_fidelity: float | None = None
    """The fidelity of the samples with respect to the noiseless distribution, if both are known."""
    samples: BoolArray | None = None
    """The measured bits, with the shape (parameter rows, shots, classical bits), if a circuit ran to completion."""
    job: str | None = None
    """The provider's job id, if the task was sent to a real device."""
    error: str | None = None
    """The reason why the task did not complete."""
    is_retryable: bool = False
    """Whether the task failed before its assignment while a device was not operational, so a retry may succeed."""


class QuantumWorkload(Workload, ABC):
    """The base class of quantum workloads, which supply a run's tasks and receive their outcomes.

    A subclass implements `create_tasks`.
    """

    is_done = False
    """Whether no task remains to schedule or to wait for. The backend sets it."""

    @override
    def reset(self, seed: int) -> None:
        self.seed = seed
        self.is_done = False

    @property
    @override
    def finite(self) -> bool:
        return True

    @property
    @override
    def exhausted(self) -> bool:
        return self.is_done

    @abstractmethod
    def create_tasks(self, fleet: Fleet, horizon: Horizon) -> RecordArray:
        """Create all tasks of a run.

        Args:
            fleet: The fleet on which the tasks run.
            horizon: The run's limit on steps or duration, if it has one.

        Returns:
            A table from `state_arrays.create_task_table`, in order of arrival. A task's id is its row index.
        """

    def get_typical_scales(self, tasks: RecordArray) -> tuple[float, float]:
        """Return the typical priority and duration of a task, by which agents normalise priorities and times.

        The default computes both from `tasks`. An override may derive them from the workload's distributions instead.

        Args:
            tasks: The table that `create_tasks` returned.

        Returns:
            By default, the mean `priority` and the median `work_s` in seconds, or (1.0, 1.0) if `tasks` is empty.
        """
        if len(tasks) == 0:
            return 1.0, 1.0
        return float(tasks["priority"].mean()), float(np.median(tasks["work_s"]))

    def finish_task(self, task_id: int, outcome: TaskOutcome) -> None:
        """Receive the outcome of a task that has completed, failed or been cancelled.

        The default discards the outcome. Override this method to store or process results.

        Args:
            task_id: The task's row index in the table from `create_tasks`.
            outcome: The task's final status, its node and fidelity, and its samples or error message.
        """


class GeneratedQuantumWorkload(QuantumWorkload):
    """A workload of random tasks, sampled from `demand`.

    The number of tasks depends on the run's length:

    - With a duration, the workload has all tasks that arrive within that duration.
    - With a step count, it has more tasks than steps where `MAX_TASKS` allows, since some tasks need no decision.
    - With neither, it has `demand.tasks` tasks.

    Args:
        demand: The rig's `[workload]` table, which sets the tasks' arrival rate, sizes, priorities and deadlines.
        finite: Whether a run that has no step or duration limit ends when all tasks have ended.
    """

    def __init__(self, demand: Demand, finite: bool = True) -> None:
        self.demand = demand
        self._is_finite = finite

    @property
    @override
    def finite(self) -> bool:
        return self._is_finite

    @override
    def get_typical_scales(self, tasks: RecordArray) -> tuple[float, float]:
        return self.demand.get_typical_scales()

    @override
    def create_tasks(self, fleet: Fleet, horizon: Horizon) -> RecordArray:
        task_count = self.demand.tasks
        if horizon.steps:  # with a margin, since some tasks end without a decision
            task_count = min(6 * horizon.steps + 100, max(MAX_TASKS, horizon.steps))
        while task_count <= MAX_TASKS:
            tasks = draw_tasks(self.demand, task_count, len(fleet.nodes), np.random.default_rng(self.seed))
            if not horizon.duration_s:
                return tasks
            if tasks["arrival_s"][-1] > horizon.duration_s:
                return tasks[tasks["arrival_s"] <= horizon.duration_s].copy()
            if task_count == MAX_TASKS:
                break
            task_count = min(4 * task_count, MAX_TASKS)
        raise InputError(f"a run of this length would exceed the limit of {MAX_TASKS:,} tasks")
