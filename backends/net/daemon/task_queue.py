"""The queue of tasks for a node's local workers, with admission control, backpressure and handler statistics."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping

from msgspec import Struct

from hwctl.backends.net.config import DaemonConfig
from hwctl.backends.net.protocol.flow_control import FlowControlWindow
from hwctl.backends.net.protocol.messages import Task
from hwctl.backends.net.protocol.server_connections import Sender
from hwctl.domains.tasks.admission import can_admit_task

PAUSE_THRESHOLD_BYTES = 4_000_000
"""The size of a sender's unread responses at which its tasks are paused."""
_MIN_SAMPLE_COUNT = 8
"""The number of service time samples that a handler needs before admission control uses their mean."""
_AVERAGING_SPAN = 32
"""The number of samples that the exponential moving average of the service time spans."""
_FAILING_ERROR_COUNT = 5
"""The number of consecutive exceptions after which a handler is failing."""
_FAILING_DURATION_S = 5.0
"""The time for which a failing handler is avoided after its last task, so that fast failures do not attract tasks."""
_STATS_EXPIRY_S = 60.0
"""The idle time after which a mean service time is discarded, so that one slow period does not divert tasks forever."""


class Job(Struct, frozen=True, gc=False):
    """A task that a node has received, with its sender and its retry history."""

    sender: Sender
    task: Task
    received_s: float
    tried_nodes: tuple[str, ...] = ()
    """The nodes at which the task has failed."""
    possibly_executed: bool = False
    """Whether an earlier attempt may have executed the task."""
    non_retryable: bool = False
    """Whether the task arrived with no retries."""


class _HandlerStats(Struct, gc=False):
    job_count: int = 0
    """The number of jobs that are queued or running."""
    sample_count: int = 0
    mean_service_s: float = 0.0
    consecutive_error_count: int = 0
    last_finished_s: float = 0.0


class TaskQueue:
    """A FIFO queue of jobs for the local workers, with limits on the expected wait and on the total size.

    The limits are the config's `max_wait_s` and `max_queue_bytes`. A job counts towards them from `add_job` until
    `release_job`, so running jobs count too.
    """

    def __init__(self, config: DaemonConfig) -> None:
        self.waiting: deque[Job] = deque()
        """The jobs that are waiting for a worker."""
        self.paused: defaultdict[bytes, list[Job]] = defaultdict(list)
        """The jobs of senders with too many unread responses, by connection id."""
        self.unsent_bytes: Mapping[bytes, int] = {}
        """The size of the unread responses, by connection id."""
        self.failing_handlers: tuple[str, ...] = ()
        self._config = config
        self._window = FlowControlWindow(config.max_queue_bytes, math.inf)
        self._handler_stats = {handler_name: _HandlerStats() for handler_name in config.handlers}

    def __len__(self) -> int:
        return self._window.task_count

    @property
    def queue_length(self) -> int:
        """The estimated number of waiting jobs: the queued and running jobs minus the worker count, but at least 0."""
        return max(self._window.task_count - self._config.workers, 0)

    def get_mean_service_s(self, handler: str) -> float | None:
        """Return the moving average of the service time of `handler`, or None if it has fewer than two samples.

        The first sample is excluded from the average, because it may include warm-up time.
        """
        stats = self._handler_stats.get(handler)
        return stats.mean_service_s if stats and stats.sample_count > 1 else None

    def get_rejection_reason(self, job: Job) -> str | None:
        """Return a message that names the limit that `job` would exceed, or None if the queue can accept it."""
        config = self._config
        total_work_s = sum(
            stats.job_count * stats.mean_service_s
            for stats in self._handler_stats.values()
            if stats.sample_count >= _MIN_SAMPLE_COUNT
        )
        capacity_tasks_per_s = config.workers * self._window.task_count / total_work_s if total_work_s else math.inf
        if not can_admit_task(self.queue_length, capacity_tasks_per_s, config.max_wait_s):
            return f"the expected wait in its queue exceeds max_wait_s = {config.max_wait_s:g} s"
        if not self._window.has_capacity(len(job.task.payload)):
            return f"its queue is at max_queue_bytes = {config.max_queue_bytes:,}"
        return None

    def add_job(self, job: Job) -> None:
        """Append a job. The caller must first check that `get_rejection_reason` returns None."""
        self._window.try_acquire(len(job.task.payload))
        self._handler_stats[job.task.handler].job_count += 1
        self.waiting.append(job)

    def release_job(self, job: Job, service_s: float | None) -> None:
        """Stop counting a finished or removed job towards the queue's limits.

        `service_s` is the job's execution time. Unless it is None, it updates the handler's mean service time.
        """
        self._window.release(len(job.task.payload))
        stats = self._handler_stats[job.task.handler]
        stats.job_count -= 1
        if service_s is not None:
            stats.sample_count += 1
            # The second sample replaces the first, which may include warm-up time.
            averaging_span = min(max(stats.sample_count - 1, 1), _AVERAGING_SPAN)
            stats.mean_service_s += (service_s - stats.mean_service_s) / averaging_span

    def record_outcome(self, handler: str, handler_raised: bool, now_s: float) -> None:
        """Record whether a finished task raised an exception, in order to detect handlers that keep failing."""
        stats = self._handler_stats[handler]
        stats.consecutive_error_count = stats.consecutive_error_count + 1 if handler_raised else 0
        stats.last_finished_s = now_s
        if handler_raised or self.failing_handlers:
            self.refresh_handler_stats(now_s)

    def refresh_handler_stats(self, now_s: float) -> None:
        """Recompute `failing_handlers`, and discard the mean service time of each idle handler.

        A handler is failing if its last `_FAILING_ERROR_COUNT` tasks all raised an exception, and the latest of them
        finished less than `_FAILING_DURATION_S` ago. A handler is idle if it has no jobs, and its last task finished
        more than `_STATS_EXPIRY_S` ago.
        """
        failing_handler_names = []
        for handler_name, stats in self._handler_stats.items():
            idle_s = now_s - stats.last_finished_s
            if stats.consecutive_error_count >= _FAILING_ERROR_COUNT and idle_s < _FAILING_DURATION_S:
                failing_handler_names.append(handler_name)
            if not stats.job_count and idle_s > _STATS_EXPIRY_S:
                stats.sample_count = 0
        self.failing_handlers = tuple(failing_handler_names)

    def pop_next_job(self) -> Job | None:
        """Remove the next runnable job from `waiting`.

        A job whose sender has at least `PAUSE_THRESHOLD_BYTES` of unread responses is skipped and moved to `paused`.

        Returns:
            The job, or None if no job can run.
        """
        while self.waiting:
            job = self.waiting.popleft()
            if self.unsent_bytes.get(job.sender.connection_id, 0) < PAUSE_THRESHOLD_BYTES:
                return job
            self.paused[job.sender.connection_id].append(job)
        return None

    def update_backpressure(self, unsent_bytes: Mapping[bytes, int]) -> None:
        """Store the size of each connection's unsent responses, by connection id.

        The paused jobs of each connection that is now below `PAUSE_THRESHOLD_BYTES` return to the front of the queue.
        """
        self.unsent_bytes = unsent_bytes
        resumed_connection_ids = [
            connection_id for connection_id in self.paused if unsent_bytes.get(connection_id, 0) < PAUSE_THRESHOLD_BYTES
        ]
        for connection_id in resumed_connection_ids:
            self.waiting.extendleft(reversed(self.paused.pop(connection_id)))

    def pop_matching_jobs(self, predicate: Callable[[Job], bool]) -> list[Job]:
        """Remove the waiting or paused jobs that satisfy `predicate`.

        All other paused jobs move to `waiting`, and `unsent_bytes` is cleared until the next `update_backpressure`.

        Returns:
            The removed jobs. The caller must pass each one to `release_job`.
        """
        self.update_backpressure({})  # This moves the paused jobs to `waiting`.
        matching_jobs = []
        remaining_jobs: deque[Job] = deque()
        for job in self.waiting:
            if predicate(job):
                matching_jobs.append(job)
            else:
                remaining_jobs.append(job)
        self.waiting = remaining_jobs
        return matching_jobs
