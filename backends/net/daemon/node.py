"""The task handling that all daemons share, as a state machine without I/O: queueing, forwarding and retries."""

import heapq
import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import count

from msgspec.structs import replace

from hwctl.backends.net.config import DaemonConfig
from hwctl.backends.net.daemon.peer_state import PeerState
from hwctl.backends.net.daemon.task_queue import Job, TaskQueue
from hwctl.backends.net.protocol import messages
from hwctl.backends.net.protocol.client_connection import ClientConnection
from hwctl.backends.net.protocol.errors import Cancelled, HandlerError, NodeLost, Overloaded, TaskError
from hwctl.backends.net.protocol.messages import RetryStatus, make_failure
from hwctl.backends.net.protocol.server_connections import Sender, ServerConnections
from hwctl.core.errors import ActionError, format_suggestion

log = logging.getLogger(__name__)
DROP_THRESHOLD_BYTES = 128_000_000
"""The size of a sender's unread responses above which further responses from peers are dropped.

The sender's local tasks pause at a much lower threshold, but the tasks that are already at a peer cannot pause.
"""
MAX_ATTEMPTS = 8
"""The limit on the reroutings of a task, to which the task's remaining `retries` are added."""
_RESUME_CHECK_INTERVAL_S = 0.002
_MAX_NAME_LENGTH = 200
"""The length to which a handler name from a request is truncated in error messages."""


class Node(ABC):
    """The state machine of a daemon, which queues, forwards and retries tasks without performing I/O.

    Each domain subclasses it to implement `route_task` and `handle_command`. The daemon's poll loop passes the jobs in
    `task_queue` to the workers, and calls `flush_messages` to send the outgoing messages.

    Only the node at which a task entered the cluster reroutes it after a failure. Other nodes return the failure to
    that node. In every method, `now_s` is the current monotonic time.
    """

    def __init__(self, config: DaemonConfig, now_s: float) -> None:
        self.config = config
        self.task_queue = TaskQueue(config)
        self.state: messages.NodeState = "loading"
        self.peers = {peer_id: PeerState() for peer_id in config.peers}
        self.replies: defaultdict[bytes, list[messages.Reply]] = defaultdict(list)
        """The messages to send on incoming connections, by connection id."""
        self.requests: defaultdict[str, list[messages.Request]] = defaultdict(list)
        """The messages to send to peers, by peer name."""
        self.malformed_count = 0
        """The number of frames that the server could not decode."""
        self.recently_closed_connections = deque[bytes](maxlen=16)
        self._delayed_task_heap: list[tuple[float, int, str]] = []
        """A heap of (send time, request id, peer) for the tasks that are crossing an emulated link."""
        self._request_ids = count()
        self._pending_cancellations: set[tuple[bytes, int]] = set()
        """The (connection id, task id) of each task to cancel."""

    @property
    def is_idle(self) -> bool:
        """Whether this node has no queued or running task, and awaits no response to a forwarded task."""
        return not self.task_queue and not any(peer_state.pending_jobs for peer_state in self.peers.values())

    def can_serve(self, handler: str) -> bool:
        """Return whether this node is ready and has `handler`, and that handler is not currently failing."""
        return (
            self.state == "ready"
            and handler in self.config.handlers
            and handler not in self.task_queue.failing_handlers
        )

    def build_pong(self, sent_s: float | None = None) -> messages.Pong:
        """Return this node's heartbeat. When replying to a ping, pass the ping's timestamp as `sent_s`."""
        service_times_s = {
            handler_name: self.task_queue.get_mean_service_s(handler_name) for handler_name in self.config.handlers
        }
        return messages.Pong(self.state, service_times_s, sent_s, self.task_queue.failing_handlers)

    def handle_request(self, sender: Sender, request: messages.Request, now_s: float) -> None:
        """Dispatch an incoming request according to its message type."""
        if isinstance(request, messages.Task):
            self.accept_task(Job(sender, request, now_s, non_retryable=request.retries <= 0), now_s)
        elif isinstance(request, messages.Ping):
            self.replies[sender.connection_id].append(self.build_pong(request.sent_s))
        elif isinstance(request, messages.Cancel):
            self._pending_cancellations.add((sender.connection_id, request.id))
        elif isinstance(request, messages.Gossip):
            self.handle_gossip(sender, request.payload, now_s)
        elif isinstance(request, messages.Probe):
            self.replies[sender.connection_id].append(messages.Result(request.id, b""))
        else:
            self.replies[sender.connection_id].append(self._execute_command(sender, request, now_s))

    def accept_task(self, job: Job, now_s: float) -> None:
        """Pass an incoming job to `route_task`, or to `accept_forwarded_task` if a peer sent it.

        While this node is shutting down, the job fails with `NodeLost` instead.
        """
        if self.state == "draining":
            self.fail_task(job, NodeLost, "it is shutting down", now_s, RetryStatus.NOT_EXECUTED)
        elif job.sender.role == "peer":
            self.accept_forwarded_task(job, now_s)
        else:
            self.route_task(job, now_s)

    def accept_forwarded_task(self, job: Job, now_s: float) -> None:
        """Pass a job that a peer has forwarded to `enqueue_locally`, or fail it with `NodeLost`.

        By default, the job fails if this node does not have its handler. It also fails if `can_serve` is false for the
        handler, unless `job.task.accept_if_not_ready` is set. An override may relay the job to another peer instead.

        Args:
            job: The forwarded task, with the peer that awaits its response.
            now_s: The current monotonic time, in seconds.
        """
        handler_name = job.task.handler
        if self.can_serve(handler_name) or (job.task.accept_if_not_ready and handler_name in self.config.handlers):
            self.enqueue_locally(job, now_s)
        else:
            reason = f'it has no worker ready for "{handler_name[:_MAX_NAME_LENGTH]}"'
            self.fail_task(job, NodeLost, reason, now_s, RetryStatus.NOT_EXECUTED)

    def handle_gossip(self, sender: Sender, gossip: bytes, now_s: float) -> None:
        """Process a peer's gossip message.

        The default ignores the message. An override decodes and validates `gossip`, and sends no response.

        Args:
            sender: The connection id, role and name of the message's sender.
            gossip: The payload of the `Gossip` message, in an encoding that the domain defines.
            now_s: The current monotonic time, in seconds.
        """

    def enqueue_locally(self, job: Job, now_s: float) -> bool:
        """Queue a job for the local workers and return True. If the queue is full, fail the job and return False."""
        if reason := self.task_queue.get_rejection_reason(job):
            self.fail_task(job, Overloaded, reason, now_s)
            return False
        self.task_queue.add_job(job)
        return True

    def send_task(self, job: Job, peer: str, now_s: float, delay_s: float = 0.0) -> bool:
        """Send a job to a connected peer after `delay_s`. Return False if the peer's flow control window is full."""
        peer_state = self.peers[peer]
        if not peer_state.window.try_acquire(len(job.task.payload)):
            return False
        request_id = next(self._request_ids)
        peer_state.pending_jobs[request_id] = (job, now_s)
        if delay_s:
            heapq.heappush(self._delayed_task_heap, (now_s + delay_s, request_id, peer))
        else:
            self.requests[peer].append(replace(job.task, id=request_id))
        return True

    def forward_to_peer(self, job: Job, peer: str, now_s: float) -> bool:
        """Send a job to a peer for execution, after the link's `emulated_delay_s`.

        Returns:
            False if the job was not sent because the peer's flow control window is full, and True otherwise.
        """
        return self.send_task(job, peer, now_s, self.config.peers[peer].emulated_delay_s)

    def route_to_fallback(self, job: Job, now_s: float) -> None:
        """Route `job` to any node that has its handler, or fail the job if no such node can take it.

        The order of preference is:

        1. This node, if it is ready and the handler is not failing.
        2. The peer with the fewest pending jobs, among those that can serve the handler and are not in
           `job.tried_nodes`.
        3. This node, unless it is draining.
        4. A peer that is loading, or on which the handler is failing.

        A peer whose flow control window is full is skipped. If this node is chosen and its queue is full, the job
        fails.
        """
        handler_name = job.task.handler
        if self.can_serve(handler_name):
            self.enqueue_locally(job, now_s)
            return
        peer_states = self.peers
        ready_peer_ids = [
            peer_id
            for peer_id, peer_state in peer_states.items()
            if peer_state.can_serve(handler_name) and peer_id not in job.tried_nodes
        ]
        ready_peer_ids.sort(key=lambda peer_id: len(peer_states[peer_id].pending_jobs))
        for peer_id in ready_peer_ids:
            if self.forward_to_peer(job, peer_id, now_s):
                return
        if self.state != "draining" and handler_name in self.config.handlers:
            self.enqueue_locally(job, now_s)
            return
        degraded_peer_ids = [
            peer_id
            for peer_id, peer_state in peer_states.items()
            if peer_state.state in ("loading", "ready")
            and peer_state.has_handler(handler_name)
            and not peer_state.can_serve(handler_name)
        ]
        for peer_id in degraded_peer_ids:
            forced_job = replace(job, task=replace(job.task, accept_if_not_ready=True))
            if self.forward_to_peer(forced_job, peer_id, now_s):
                return
        self._fail_unroutable_task(job, now_s, are_windows_full=bool(ready_peer_ids or degraded_peer_ids))

    def reroute_task(self, job: Job, now_s: float) -> None:
        """Route a job again after a failed attempt.

        The default calls `route_to_fallback`. An override must also queue, forward or fail the job.

        Args:
            job: The job to route. `job.tried_nodes` has the ids of the nodes on which earlier attempts failed.
            now_s: The current monotonic time, in seconds.
        """
        self.route_to_fallback(job, now_s)

    def is_retryable(self, job: Job, failure: messages.Failure) -> bool:
        """Return whether `job` may be rerouted after `failure`. An override may allow retries after other failures.

        Args:
            job: The job whose attempt has failed.
            failure: The response to that attempt.

        Returns:
            By default, True if `failure.retry_status` is `NOT_EXECUTED`, and False if it is `FINAL`. If it is
            `POSSIBLY_EXECUTED`, the result is whether `job.task.retries` is positive.
        """
        if failure.retry_status == RetryStatus.POSSIBLY_EXECUTED:
            return job.task.retries > 0
        return failure.retry_status == RetryStatus.NOT_EXECUTED

    def process_timers(self, now_s: float) -> float:
        """Apply the requested cancellations, and send the tasks whose emulated link delay has elapsed.

        Returns:
            The monotonic time at which to call this method again, or infinity if nothing is scheduled.
        """
        if self._pending_cancellations:
            self._apply_cancellations(now_s)
        next_due_s = math.inf
        while self._delayed_task_heap:
            send_time_s, request_id, peer_id = self._delayed_task_heap[0]
            if send_time_s > now_s:
                next_due_s = send_time_s
                break
            heapq.heappop(self._delayed_task_heap)
            if request_id in self.peers[peer_id].pending_jobs:
                job, _ = self.peers[peer_id].pending_jobs[request_id]
                self.requests[peer_id].append(replace(job.task, id=request_id))
        if self.task_queue.paused:
            return min(next_due_s, now_s + _RESUME_CHECK_INTERVAL_S)
        return next_due_s

    def flush_messages(
        self, server: ServerConnections, peer_connections: Mapping[str, ClientConnection], now_s: float
    ) -> None:
        """Send all queued replies and peer requests, and a heartbeat if one is due.

        This also cancels the jobs whose senders have disconnected. Finally, it passes each connection's unsent byte
        count to `task_queue`, which pauses the jobs of senders that read their responses too slowly.
        """
        if server.closed_connections:
            self._cancel_orphaned_jobs(server, now_s)
        while self.requests:
            peer_id, requests = self.requests.popitem()
            peer_connections[peer_id].send_requests(requests, now_s)
        if server.is_heartbeat_due(self.state, self.task_queue.failing_handlers, now_s):
            self.task_queue.refresh_handler_stats(now_s)
            server.send_heartbeat(self.build_pong(), now_s)
        while self.replies:
            connection_id, replies = self.replies.popitem()
            server.send_replies(connection_id, replies)
        self.malformed_count = server.malformed_count
        self.task_queue.update_backpressure(server.poll_unsent_bytes())

    def on_workers_changed(self, any_ready: bool, now_s: float) -> None:
        """Update `state` after a worker has become ready or has exited.

        `any_ready` is whether at least one worker is ready. If so, the state becomes "ready". Otherwise the state
        becomes "loading", and the queued jobs are removed and routed again. A draining node keeps the state "draining"
        in both cases.
        """
        if self.state != "draining":
            self.state = "ready" if any_ready else "loading"
        if any_ready:
            return
        for job in self.task_queue.pop_matching_jobs(lambda job: True):
            self.release_job(job, None, now_s)
            if job.sender.role == "peer":
                self.accept_task(job, now_s)
            else:
                self.route_to_fallback(job, now_s)

    def start_drain(self, now_s: float) -> None:
        """Set `state` to "draining", so that new tasks are rejected. If no worker is ready, reroute the queued jobs."""
        was_ready = self.state == "ready"
        self.state = "draining"
        self.on_workers_changed(was_ready, now_s)

    def on_task_finished(self, job: Job, response: messages.Response, service_s: float | None, now_s: float) -> None:
        """Release a job that a local worker has finished, and send `response` to its sender or retry the job.

        `service_s` is the execution time, or None if the handler timed out, crashed or raised an exception.
        """
        handler_raised = isinstance(response, messages.Failure) and response.error_type == HandlerError.__name__
        self.task_queue.record_outcome(job.task.handler, handler_raised, now_s)
        self.release_job(job, service_s, now_s)
        if isinstance(response, messages.Failure):
            self._handle_failure(job, self.config.id, response, now_s)
        else:
            self.send_response(job, response, now_s)

    def release_job(self, job: Job, service_s: float | None, now_s: float) -> None:
        """Stop counting a finished or removed job towards the limits of `task_queue`.

        `service_s` is the job's execution time. Unless it is None, it updates the handler's mean service time.
        """
        self.task_queue.release_job(job, service_s)

    def on_heartbeat(self, peer: str, pong: messages.Pong, now_s: float) -> None:
        """Update the state of `peer` from its heartbeat `pong`.

        If the peer has just become ready and this node is still loading, the queued jobs are routed again, so that the
        peer can run them.
        """
        has_state_changed = pong.state != self.peers[peer].state
        self.peers[peer].record_heartbeat(pong, now_s)
        if not has_state_changed:
            return
        log.info('reached node "%s", which is %s', peer, pong.state)
        if pong.state == "ready" and self.state == "loading":
            self.on_workers_changed(False, now_s)  # The queued jobs may now be able to run on that peer.

    def on_response(self, peer: str, response: messages.Response, now_s: float) -> None:
        """Relay a peer's response to the task's original sender, or reroute the task after a retryable failure.

        If the sender has more than `DROP_THRESHOLD_BYTES` of unread responses, the task fails instead. A response to a
        job that is no longer pending is ignored.
        """
        job = self.peers[peer].pop_pending_job(response, now_s)
        if job is None:
            return
        if self.task_queue.unsent_bytes.get(job.sender.connection_id, 0) > DROP_THRESHOLD_BYTES:
            reason = f"the response was dropped, because the sender has over {DROP_THRESHOLD_BYTES:,} bytes unread"
            self.fail_task(job, TaskError, reason, now_s)
        elif isinstance(response, messages.Result):
            self.send_response(job, messages.Result(job.task.id, response.payload), now_s)
        else:
            self._handle_failure(job, job.task.target or peer, replace(response, id=job.task.id), now_s)

    def on_disconnect(self, peer: str, error_message: str, now_s: float) -> None:
        """Mark `peer` as unreachable, and pass a `NodeLost` failure to `on_response` for each pending job."""
        request_ids = list(self.peers[peer].pending_jobs)
        if request_ids:
            log.warning("lost %s; %d forwarded tasks were pending", error_message, len(request_ids))
        else:
            log.warning("lost %s", error_message)
        self.peers[peer].state = None
        self.requests.pop(peer, None)
        for request_id in request_ids:
            failure = make_failure(request_id, NodeLost, error_message, RetryStatus.POSSIBLY_EXECUTED)
            self.on_response(peer, failure, now_s)

    def fail_task(
        self,
        job: Job,
        error_class: type[TaskError],
        reason: str,
        now_s: float,
        retry_status: RetryStatus = RetryStatus.FINAL,
    ) -> None:
        """Send a failure response to the job's sender. The error message is this node's id followed by `reason`."""
        failure = make_failure(job.task.id, error_class, f'node "{self.config.id}": {reason}', retry_status)
        self.send_response(job, failure, now_s)

    def send_response(self, job: Job, response: messages.Response, now_s: float) -> None:
        """Queue `response` for the sender of `job`.

        If `job.possibly_executed` is set, a failure is first adjusted by `mark_possibly_executed`. If the sender is a
        peer, a result's `processing_s` is set to the time that the job spent at this node.
        """
        if isinstance(response, messages.Failure):
            if job.possibly_executed:
                response = messages.mark_possibly_executed(response)
        elif job.sender.role == "peer":
            response = replace(response, processing_s=now_s - job.received_s)
        self.replies[job.sender.connection_id].append(response)

    @abstractmethod
    def route_task(self, job: Job, now_s: float) -> None:
        """Queue, forward or fail a job that entered the cluster at this node.

        A subclass must implement this, for example with `route_to_fallback`, `forward_to_peer` and `fail_task`.

        Args:
            job: The task to route, with the client that awaits its response.
            now_s: The current monotonic time, in seconds.
        """

    @abstractmethod
    def handle_command(self, payload: bytes, now_s: float) -> object:
        """Decode and execute a controller's command, and return the result to send to the controller.

        A subclass must implement this. It rejects a command by raising `ActionError` or one of
        `messages.DECODE_ERRORS`, and the controller then receives a `Failure`.

        Args:
            payload: The payload of the `Command` message, in an encoding that the domain defines.
            now_s: The current monotonic time, in seconds.
        """

    def _handle_failure(self, job: Job, failed_node_id: str, failure: messages.Failure, now_s: float) -> None:
        if job.sender.role == "peer":
            self.send_response(job, failure, now_s)
        elif len(job.tried_nodes) < MAX_ATTEMPTS + job.task.retries and self.is_retryable(job, failure):
            possibly_executed = failure.retry_status == RetryStatus.POSSIBLY_EXECUTED
            remaining_retries = job.task.retries - 1 if possibly_executed else job.task.retries
            retry_job = replace(
                job,
                task=replace(job.task, retries=remaining_retries, accept_if_not_ready=False),
                tried_nodes=(*job.tried_nodes, failed_node_id),
                possibly_executed=job.possibly_executed or possibly_executed,
            )
            self.reroute_task(retry_job, now_s)
        else:
            self.send_response(job, replace(failure, retry_status=RetryStatus.FINAL), now_s)

    def _fail_unroutable_task(self, job: Job, now_s: float, are_windows_full: bool) -> None:
        handler_name = job.task.handler
        truncated_handler_name = handler_name[:_MAX_NAME_LENGTH]
        # A peer that has never connected may have any handler.
        candidate_peer_ids = [
            peer_id
            for peer_id, peer_state in self.peers.items()
            if peer_state.handlers is None or peer_state.has_handler(handler_name)
        ]
        if are_windows_full:
            reason = f'the flow control windows of all nodes with the handler "{handler_name}" are full'
            self.fail_task(job, Overloaded, reason, now_s)
        elif handler_name in self.config.handlers:
            self.fail_task(job, NodeLost, "it is shutting down", now_s, RetryStatus.NOT_EXECUTED)
        elif candidate_peer_ids:
            reason = f'no handler "{truncated_handler_name}", and node "{candidate_peer_ids[0]}" is unavailable'
            self.fail_task(job, NodeLost, reason, now_s, RetryStatus.NOT_EXECUTED)
        else:
            known_handler_names = set(self.config.handlers)
            for peer_state in self.peers.values():
                known_handler_names.update(peer_state.handlers or ())
            suggestion = format_suggestion(truncated_handler_name, sorted(known_handler_names))
            self.fail_task(job, HandlerError, f'no handler "{truncated_handler_name}"; {suggestion}', now_s)

    def _cancel_orphaned_jobs(self, server: ServerConnections, now_s: float) -> None:
        """Cancel the queued and forwarded jobs whose senders have disconnected."""
        closed_connection_ids = set(server.closed_connections)
        server.closed_connections.clear()
        self.recently_closed_connections.extend(closed_connection_ids)
        self.task_queue.update_backpressure({})  # This moves the paused jobs to `waiting`.
        jobs = list(self.task_queue.waiting)
        for peer_state in self.peers.values():
            jobs.extend(job for job, _ in peer_state.pending_jobs.values())
        self._pending_cancellations.update(
            (job.sender.connection_id, job.task.id) for job in jobs if job.sender.connection_id in closed_connection_ids
        )
        self._apply_cancellations(now_s)

    def _apply_cancellations(self, now_s: float) -> None:
        # Cancellations are applied in batches, because each batch scans every job.
        cancelled_task_keys = self._pending_cancellations
        self._pending_cancellations = set()

        def is_cancelled(job: Job) -> bool:
            return (job.sender.connection_id, job.task.id) in cancelled_task_keys

        for job in self.task_queue.pop_matching_jobs(is_cancelled):
            self.release_job(job, None, now_s)
            self.fail_task(job, Cancelled, "the task was cancelled", now_s)
        for peer_id, peer_state in self.peers.items():
            for request_id, (job, sent_s) in peer_state.pending_jobs.items():
                if (job.sender.connection_id, job.task.id) in cancelled_task_keys:
                    job_without_retries = replace(job, task=replace(job.task, retries=0))
                    peer_state.pending_jobs[request_id] = (job_without_retries, sent_s)
                    self.requests[peer_id].append(messages.Cancel(request_id))

    def _execute_command(self, sender: Sender, command: messages.Command, now_s: float) -> messages.Response:
        if sender.role != "controller":
            return make_failure(command.id, TaskError, f"a {sender.role} key is not authorised to send commands")
        try:
            return messages.Result(command.id, messages.encode(self.handle_command(command.payload, now_s)))
        except (*messages.DECODE_ERRORS, ActionError) as error:
            return make_failure(command.id, TaskError, f'node "{self.config.id}" rejected the command: {error}')
