"""A node that counts its tasks, and the report in which a controller receives those counters."""

import os
from collections import Counter, defaultdict
from importlib.metadata import version
from typing import override

from msgspec import Struct, field

from hwctl.backends.net.config import DaemonConfig
from hwctl.backends.net.daemon.node import Node
from hwctl.backends.net.daemon.task_queue import Job
from hwctl.backends.net.protocol import messages
from hwctl.backends.net.protocol.messages import RetryStatus
from hwctl.core.metrics import get_bucket_index

_HWCTL_VERSION = version("hwctl")


class ReportRequest(Struct, tag="AskReport", frozen=True):
    """The command that requests a `NodeReport`."""


class HandlerCounters(Struct):
    """The task counts and service time sums of one handler on one node.

    The values are cumulative since the daemon started, so a lost report loses no data. The controller adds their
    increments to the fields of the same names in its `NODE_COUNTERS` record.
    """

    arrivals: int = 0
    """The number of tasks that entered the cluster at this node."""
    served: int = 0
    """The number of tasks that the local workers executed successfully."""
    busy_s: float = 0.0
    """The sum of the service times of the `served` tasks."""
    busy_squares: float = 0.0
    """The sum of the squared service times of the `served` tasks."""


class NodeCounters(HandlerCounters):
    """The cumulative counters of a node, over all of its handlers."""

    watched_s: float = 0.0
    """The uptime of the daemon."""
    forwarded: int = 0
    """The number of tasks that entered at this node, and whose first attempt went to a peer."""
    # The remaining counters cover only the tasks of clients, because a controller measures its own tasks.
    answered: int = 0
    """The number of tasks that received a final response."""
    failed: int = 0
    """The number of `answered` tasks that failed."""
    latency_s: float = 0.0
    """The sum of the latencies of the successful tasks."""


class NodeReport(Struct, frozen=True):
    """The state and the cumulative counters that a daemon reports to its controller."""

    boot_id: bytes = field(name="boot")
    """A random value that changes when the daemon restarts."""
    state: messages.NodeState
    counters: NodeCounters = field(name="counts")
    handler_counters: dict[str, HandlerCounters] = field(name="kinds")
    accepted_count: int = field(name="accepted")
    """The number of client tasks, completed or pending, excluding those that were returned for a retry."""
    non_retryable_count: int = field(name="fragile")
    """The number of pending client tasks that have no retries."""
    latency_buckets: dict[int, int] = field(name="latencies")
    """The number of successful client tasks, by the index of their latency histogram bucket."""
    queue_length: int = field(name="queue")
    peer_delays_s: dict[str, float | None] = field(name="peers")
    """The link delay by peer name, or None for a peer that is unreachable."""
    handlers: list[str]
    failing_handlers: tuple[str, ...] = field(name="ailing")
    worker_count: int = field(name="workers")
    active_policy: str = field(name="following")
    """The domain's description of the active plan or policy."""
    extra_counters: dict[str, float] = field(name="extras")
    """The domain-specific cumulative counters."""
    version: str
    """The version of hwctl that the daemon runs."""


class InstrumentedNode(Node):
    """A `Node` that also counts its tasks and their service times and latencies, to report them to the controller."""

    active_policy = ""
    """The description of the active plan or policy, which the domain's subclass sets."""

    def __init__(self, config: DaemonConfig, now_s: float) -> None:
        super().__init__(config, now_s)
        self.counters = NodeCounters()
        self.extra_counters: defaultdict[str, float] = defaultdict(float)
        self._boot_id = os.urandom(8)
        self._boot_time_s = now_s
        self._accepted_count = 0
        self._non_retryable_count = 0
        self._latency_buckets = Counter[int]()
        self._handler_counters = {handler_name: HandlerCounters() for handler_name in config.handlers}

    def build_report(self, now_s: float) -> NodeReport:
        """Return this node's current state and cumulative counters."""
        self.counters.watched_s = now_s - self._boot_time_s
        return NodeReport(
            boot_id=self._boot_id,
            state=self.state,
            counters=self.counters,
            handler_counters=self._handler_counters,
            accepted_count=self._accepted_count,
            non_retryable_count=self._non_retryable_count,
            latency_buckets=dict(self._latency_buckets),
            queue_length=self.task_queue.queue_length,
            peer_delays_s={
                peer_id: peer_state.delay_s if peer_state.state else None for peer_id, peer_state in self.peers.items()
            },
            handlers=list(self.config.handlers),
            failing_handlers=self.task_queue.failing_handlers,
            worker_count=self.config.workers,
            active_policy=self.active_policy,
            extra_counters=dict(self.extra_counters),
            version=_HWCTL_VERSION,
        )

    @override
    def on_heartbeat(self, peer: str, pong: messages.Pong, now_s: float) -> None:
        super().on_heartbeat(peer, pong, now_s)
        # A task can enter here for a handler that only a peer has.
        for handler_name in pong.handlers.keys() - self._handler_counters.keys():
            self._handler_counters[handler_name] = HandlerCounters()

    @override
    def accept_task(self, job: Job, now_s: float) -> None:
        if job.sender.role != "peer":
            self.counters.arrivals += 1
            if handler_counters := self._handler_counters.get(job.task.handler):
                handler_counters.arrivals += 1
        if job.sender.role == "client":
            self._accepted_count += 1
            if job.non_retryable:
                self._non_retryable_count += 1
        super().accept_task(job, now_s)

    @override
    def send_task(self, job: Job, peer: str, now_s: float, delay_s: float = 0.0) -> bool:
        was_sent = super().send_task(job, peer, now_s, delay_s)
        if was_sent and job.sender.role != "peer" and not job.tried_nodes:
            self.counters.forwarded += 1
        return was_sent

    @override
    def release_job(self, job: Job, service_s: float | None, now_s: float) -> None:
        if service_s is not None:
            for counters in (self.counters, self._handler_counters[job.task.handler]):
                counters.served += 1
                counters.busy_s += service_s
                counters.busy_squares += service_s**2
        super().release_job(job, service_s, now_s)

    @override
    def send_response(self, job: Job, response: messages.Response, now_s: float) -> None:
        if job.sender.role == "client":
            if job.non_retryable:
                self._non_retryable_count -= 1
            if job.sender.connection_id in self.recently_closed_connections:
                # The response will not arrive, so the client treats the task as possibly executed.
                self._count_failure(job, RetryStatus.POSSIBLY_EXECUTED)
            elif isinstance(response, messages.Result):
                latency_s = now_s - job.received_s
                self.counters.answered += 1
                self.counters.latency_s += latency_s
                self._latency_buckets[get_bucket_index(latency_s)] += 1
            else:
                self._count_failure(job, response.retry_status)
        super().send_response(job, response, now_s)

    def _count_failure(self, job: Job, retry_status: RetryStatus) -> None:
        if retry_status == RetryStatus.FINAL or (job.non_retryable and retry_status == RetryStatus.POSSIBLY_EXECUTED):
            self.counters.answered += 1
            self.counters.failed += 1
        else:  # The client retries the task, and the node that accepts the retry counts it.
            self._accepted_count -= 1
