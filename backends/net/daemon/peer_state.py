"""The state that a node keeps for one peer."""

from hwctl.backends.net.daemon.task_queue import Job
from hwctl.backends.net.protocol import messages
from hwctl.backends.net.protocol.flow_control import FlowControlWindow

# The numbers of samples that the exponential moving average of the link delay spans.
_TASK_AVERAGING_SPAN = 16
_PING_AVERAGING_SPAN = 32
_MAX_VALID_DELAY_S = 1e6


class PeerState:
    """A node's record of one peer: its latest heartbeat, the link delay, and the jobs that await its response."""

    def __init__(self) -> None:
        self.state: messages.NodeState | None = None
        """The state in the latest heartbeat, or None while the peer is unreachable."""
        self.handlers: dict[str, float | None] | None = None
        """The mean service times by handler in the latest heartbeat, or None before the first heartbeat."""
        self.delay_s = 0.0
        """The round-trip delay that the link adds to a task. Without tasks, it converges to the ping time."""
        self.pending_jobs: dict[int, tuple[Job, float]] = {}
        """Each forwarded job and its send time, by request id."""
        self.window = FlowControlWindow()
        self._task_sample_count = 0
        self._failing_handlers: tuple[str, ...] = ()

    def has_handler(self, handler: str) -> bool:
        """Return whether the latest heartbeat of the peer listed `handler`."""
        return self.handlers is not None and handler in self.handlers

    def can_serve(self, handler: str) -> bool:
        """Return whether the peer is ready, has `handler`, and does not report that handler as failing."""
        return self.state == "ready" and self.has_handler(handler) and handler not in self._failing_handlers

    def record_heartbeat(self, pong: messages.Pong, now_s: float) -> None:
        """Store the state and the handlers that the peer reports in `pong`.

        If `pong` answers a ping and no forwarded job is pending, its round-trip time also updates `delay_s`.
        """
        self.state = pong.state
        self.handlers = pong.handlers
        self._failing_handlers = pong.failing_handlers
        if pong.sent_s is not None and not self.pending_jobs:
            self._update_delay(now_s - pong.sent_s, _PING_AVERAGING_SPAN if self._task_sample_count else 1)

    def pop_pending_job(self, response: messages.Response, now_s: float) -> Job | None:
        """Remove the job that `response` answers from `pending_jobs`, and release its flow control capacity.

        A successful response also updates `delay_s`.

        Returns:
            The job, or None if it was no longer pending.
        """
        if response.id not in self.pending_jobs:
            return None
        job, sent_s = self.pending_jobs.pop(response.id)
        self.window.release(len(job.task.payload))
        if isinstance(response, messages.Result):
            self._task_sample_count += 1
            link_delay_s = now_s - sent_s - response.processing_s
            self._update_delay(link_delay_s, min(self._task_sample_count, _TASK_AVERAGING_SPAN))
        return job

    def _update_delay(self, delay_sample_s: float, averaging_span: int) -> None:
        if 0 <= delay_sample_s < _MAX_VALID_DELAY_S:
            self.delay_s += (delay_sample_s - self.delay_s) / averaging_span
