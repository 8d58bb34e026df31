"""The sources of tasks for the edge and mesh domains: generated from a rig's demand, or listed by the user.

Tasks and their outcomes are passed as NumPy record arrays, which kernels read directly.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple, override

import numpy as np
from msgspec import Struct

from hwctl.core.errors import InputError
from hwctl.core.jit.arrays import FloatArray, RecordArray, make_record_dtype
from hwctl.core.jit.kernel import kernel
from hwctl.core.workload import Workload
from hwctl.domains.tasks.node_ids import NodeIds

EMULATED_HANDLER = "emulated"
"""The name of the built-in handler that emulates real work by sleeping for the task's service time."""
MAX_TASKS_PER_PERIOD = 20_000_000
"""The limit on the number of tasks that a generated workload may produce in one period."""

ARRIVAL = make_record_dtype("id node", "time_s work size")
"""The record type of a task's arrival at the node with index `node`.

`work` is the task's service time, as a multiple of the mean at the node that runs it. `size` is a multiple of the mean
task size.
"""
OUTCOME = make_record_dtype("id node failed", "latency_s")
"""The record type of a finished task. `id` and `node` are those of its `ARRIVAL` record."""


class Outcomes(NamedTuple):
    """The results of a batch of finished tasks: each task's latency, whether it failed, and its handler's result."""

    rows: RecordArray
    """An `OUTCOME` record for each task."""
    answers: list[Any] | None = None
    """The handler's return value or the exception, for each task. None (the default) on a simulator."""


class TaskWorkload(Workload, ABC):
    """The base class of edge and mesh workloads, which supply a run's tasks and receive their outcomes."""

    ids: list[str]
    """The node ids. The backend sets them before it calls `reset`."""

    @abstractmethod
    def take(self, until_s: float) -> RecordArray:
        """Remove and return the tasks that arrive before `until_s`.

        One long call must return the same tasks as several shorter calls that cover the same time.

        Args:
            until_s: The exclusive upper bound on the arrival time, in seconds since the start of the run.

        Returns:
            The `ARRIVAL` records that no earlier call has returned, in order of time.
        """

    def deliver(self, results: Outcomes) -> None:
        """Receive the outcomes of finished tasks.

        The default discards them. A subclass overrides this method to store or process them.

        Args:
            results: The latency, failure flag and handler result of each task that finished since the previous call.
        """

    def get_handler_and_payload(self, task_id: int) -> tuple[str, Any]:
        """Return the name of the handler that runs a task on a real node, and the argument to pass to that handler.

        The default returns `(EMULATED_HANDLER, None)`, for which the backend builds the payload itself. A subclass
        overrides this method to run its own handlers.

        Args:
            task_id: The `id` field of the task's `ARRIVAL` record.

        Returns:
            The pair `(handler_name, payload)`.
        """
        return EMULATED_HANDLER, None


class GeneratedWorkload(TaskWorkload):
    """The base class of workloads of random tasks. A subclass generates the tasks of one time interval at a time.

    The intervals do not depend on when `take` is called, so all backends get the same tasks from the same seed.
    """

    @override
    def reset(self, seed: int) -> None:
        self._pending_arrivals = np.empty(0, ARRIVAL)
        self._generated_count = 0
        self._generated_until_s = 0.0

    @override
    def take(self, until_s: float) -> RecordArray:
        if self._generated_until_s < until_s:
            self._generate_until(until_s)
        due_count = _count_arrivals_before(self._pending_arrivals, until_s)
        due_arrivals = self._pending_arrivals[:due_count]
        self._pending_arrivals = self._pending_arrivals[due_count:]
        return due_arrivals

    def _generate_until(self, until_s: float) -> None:
        arrival_blocks = [self._pending_arrivals]
        initial_task_count = self._generated_count
        while self._generated_until_s < until_s:
            arrival_block, self._generated_until_s = self.generate_block(self._generated_until_s)
            arrival_block["id"] = np.arange(self._generated_count, self._generated_count + len(arrival_block))
            arrival_blocks.append(arrival_block)
            self._generated_count += len(arrival_block)
            if self._generated_count - initial_task_count > MAX_TASKS_PER_PERIOD:
                raise InputError(f"a period holds over {MAX_TASKS_PER_PERIOD:,} tasks; shorten system.period_s")
        # Concatenate as bytes, because NumPy copies structured arrays field by field, which is many times slower.
        self._pending_arrivals = np.concatenate(
            [arrival_block.view(np.uint8) for arrival_block in arrival_blocks]
        ).view(ARRIVAL)

    @abstractmethod
    def generate_block(self, from_s: float) -> tuple[RecordArray, float]:
        """Generate the tasks that arrive in the next block of time, whose length the subclass chooses.

        Args:
            from_s: The start of the block, in seconds since the start of the run.

        Returns:
            The `ARRIVAL` records in order of time, with `id` unset, and the time at which the block ends.
        """


def sample_work(scv: float, count: int, rng: np.random.Generator) -> FloatArray:
    """Sample relative service times from a gamma distribution with a mean of 1.

    Args:
        scv: The squared coefficient of variation of the samples, `variance / mean**2`. With 0, every sample is 1.
        count: The number of samples.
        rng: The random number generator.

    Returns:
        An array of `count` samples.
    """
    return rng.gamma(1 / scv, scv, count) if scv > 1e-9 else np.ones(count)


class Task(Struct, frozen=True):
    """A user-defined task: where and when it arrives, and what it runs. Pass a list of these to `Tasks`."""

    node: str
    """The id of the node at which the task arrives."""
    at_s: float = 0.0
    """The arrival time, in seconds since the start of the run. The default is 0."""
    handler: str = EMULATED_HANDLER
    """The name of the handler that a real backend calls. The default, "emulated", sleeps for the service time."""
    payload: Any = None
    """The argument that a real backend passes to the handler. The default is None."""
    work: float = 1.0
    """The simulated or emulated service time, as a multiple of the mean. The default is 1."""
    size: float = 1.0
    """The simulated or emulated size in a mesh, as a multiple of the mean task size. The default is 1."""


class TaskResult(Struct, frozen=True):
    """The outcome of one task of a `Tasks` workload."""

    latency_s: float
    """The time from the task's arrival to its completion or failure, in seconds."""
    failed: bool
    """Whether the task failed."""
    answer: Any
    """The handler's return value, or the exception if the task failed. None on a simulator, which runs no handlers."""


class Tasks(TaskWorkload):
    """A finite workload of the user's own tasks. A run lasts until all of them have finished.

    The run raises `InputError` at its start if a task names an unknown node, or if its `at_s`, `work` or `size` is
    negative or not finite.

    Args:
        tasks: The tasks, in any order of arrival time.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self.tasks = list(tasks)
        """The tasks, in the order in which they were given."""
        self.results: list[TaskResult | None] = []
        """The result of each of `tasks`, or None until that task finishes. The list is empty before the first run."""

    @override
    def reset(self, seed: int) -> None:
        node_indices = {node_id: node_index for node_index, node_id in enumerate(self.ids)}
        node_ids = NodeIds(self.ids)
        arrival_rows = []
        for task_id, task in enumerate(self.tasks):
            node_id = node_ids.resolve(f"task {task_id}", str(task.node))
            if not all(0 <= value < np.inf for value in (task.at_s, task.work, task.size)):
                raise InputError(f"task {task_id}: at_s, work and size must be finite, and zero or more")
            arrival_rows.append((task_id, node_indices[node_id], task.at_s, task.work, task.size))
        arrivals = np.array(arrival_rows, ARRIVAL)
        self._pending_arrivals = arrivals[np.argsort(arrivals["time_s"], kind="stable")]
        self.results = [None] * len(self.tasks)

    @override
    def take(self, until_s: float) -> RecordArray:
        due_count = _count_arrivals_before(self._pending_arrivals, until_s)
        due_arrivals, self._pending_arrivals = np.split(self._pending_arrivals, [due_count])
        return due_arrivals

    @override
    def get_handler_and_payload(self, task_id: int) -> tuple[str, Any]:
        task = self.tasks[task_id]
        return task.handler, task.payload

    @override
    def deliver(self, results: Outcomes) -> None:
        handler_results = results.answers or [None] * len(results.rows)
        for (task_id, _, has_failed, latency_s), handler_result in zip(
            results.rows.tolist(), handler_results, strict=True
        ):
            self.results[task_id] = TaskResult(latency_s, bool(has_failed), handler_result)

    @property
    @override
    def finite(self) -> bool:
        return True

    @property
    @override
    def exhausted(self) -> bool:
        return len(self._pending_arrivals) == 0


@kernel
def _count_arrivals_before(arrivals: RecordArray, time_s: float) -> int:
    arrival_count = 0
    while arrival_count < len(arrivals) and arrivals[arrival_count].time_s < time_s:
        arrival_count += 1
    return arrival_count
