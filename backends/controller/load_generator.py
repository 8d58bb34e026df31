"""The thread that submits the tasks of a workload to live daemons on schedule, and measures their latency."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from hwctl.backends.net.client.io_thread import ClientIoThread
from hwctl.backends.net.protocol import messages
from hwctl.domains.tasks.workloads import EMULATED_HANDLER, OUTCOME, Outcomes, TaskWorkload

_LOOKAHEAD_S = 0.05


class LoadGenerator:
    """A thread that submits a workload's tasks to the daemons at their arrival times, and records their outcomes.

    Using a thread keeps tasks arriving while the agent computes an action.

    Args:
        io_thread: The I/O thread that sends the tasks to the daemons.
        workload: The source of the tasks.
        build_emulated_payload: A function that returns a generated task's payload. Its two arguments are the task's
            compute cost and data size, as multiples of the workload's means.
        started_s: The `monotonic()` time that is time 0 of the workload.
        duration_s: The number of seconds after `started_s` at which submission stops, or infinity for no limit.
    """

    def __init__(
        self,
        io_thread: ClientIoThread,
        workload: TaskWorkload,
        build_emulated_payload: Callable[[float, float], Any],
        started_s: float,
        duration_s: float,
    ) -> None:
        self._io_thread = io_thread
        self._workload = workload
        self._build_emulated_payload = build_emulated_payload
        self._started_s = started_s
        self._duration_s = duration_s
        self._submitted_count = 0
        self._reported_submitted_count = 0
        self._collected_count = 0
        self._completions: deque[tuple[tuple[int, int, bool, float], Any]] = deque()
        """The `OUTCOME` row and the result or exception of each completed task that has not been collected."""
        self._thread_error: Exception | None = None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_thread, name="hwctl-load", daemon=True)
        self._thread.start()

    def collect_outcomes(self) -> tuple[int, Outcomes]:
        """Remove and return the outcomes of the tasks that have completed since the previous call.

        If the thread that submits the tasks has failed, its exception is raised instead.

        Returns:
            The number of tasks submitted since the previous call, and the outcomes.
        """
        if self._thread_error is not None:
            raise self._thread_error
        completions = [self._completions.popleft() for _ in range(len(self._completions))]
        self._collected_count += len(completions)
        new_task_count = self._submitted_count - self._reported_submitted_count
        self._reported_submitted_count += new_task_count
        outcome_records = np.array([outcome_record for outcome_record, _ in completions], OUTCOME)
        return new_task_count, Outcomes(outcome_records, [result for _, result in completions])

    def wait_until_done(self) -> None:
        """Wait until every task has been submitted and has completed."""
        self._thread.join()
        self._io_thread.wait_until(lambda: self._collected_count + len(self._completions) >= self._submitted_count)

    def stop(self) -> None:
        """Stop submitting tasks, and wait for the thread to exit."""
        self._stop_event.set()
        self._thread.join()

    def _run_thread(self) -> None:
        try:
            self._submit_tasks()
        except Exception as error:
            self._thread_error = error

    def _submit_tasks(self) -> None:
        workload = self._workload
        interval_end_s = 0.0
        while interval_end_s < self._duration_s and not workload.exhausted:
            if not self._sleep_until(interval_end_s):
                return
            interval_end_s = min(interval_end_s + _LOOKAHEAD_S, self._duration_s)
            for task_id, node_index, arrival_s, relative_work, relative_size in workload.take(interval_end_s).tolist():
                handler_name, payload = workload.get_handler_and_payload(task_id)
                if handler_name == EMULATED_HANDLER:
                    payload = self._build_emulated_payload(relative_work, relative_size)
                encoded_payload = messages.encode_payload(payload, f"payload of task {task_id}")
                if not self._sleep_until(arrival_s):
                    return
                self._submitted_count += 1
                # Generated load is open-loop and never blocks. A user's finite list of tasks waits for flow control.
                node_id = workload.ids[node_index]
                future = self._io_thread.submit_task(node_id, handler_name, encoded_payload, block=workload.finite)
                future.add_done_callback(partial(self._on_task_done, task_id, node_index, self._started_s + arrival_s))

    def _sleep_until(self, time_s: float) -> bool:
        """Sleep until `time_s` seconds after the workload's start. Return False at once if `stop` is called."""
        return not self._stop_event.wait(max(self._started_s + time_s - monotonic(), 0))

    def _on_task_done(self, task_id: int, node_index: int, scheduled_s: float, future: Future[Any]) -> None:
        # Latency starts at the scheduled time, not the send time, so that a late generator cannot hide a slow cluster.
        error = future.exception()
        outcome_record = (task_id, node_index, error is not None, monotonic() - scheduled_s)
        self._completions.append((outcome_record, error or future.result()))
