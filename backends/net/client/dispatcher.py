"""The client side of task delivery, as a state machine: node selection, flow control, retries and timeouts."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import Any

from msgspec import Struct

from hwctl.backends.net.protocol import messages
from hwctl.backends.net.protocol.errors import Cancelled, NodeLost, TaskTimeout
from hwctl.backends.net.protocol.flow_control import FlowControlWindow
from hwctl.backends.net.protocol.messages import RetryStatus, make_failure

DEFAULT_RETRIES = 2
_REASSIGN_INTERVAL_S = 1.0
"""The interval at which an unassigned task is offered again to the nodes that have rejected it."""
_MIN_DEADLINE_CHECK_INTERVAL_S = 0.01


class PendingRequest(Struct, eq=False, gc=False):
    """A task or a controller's command that has been submitted and has not yet received a response.

    A task may be retried on any node. A command is sent only to the node that `origin` names, and is never retried.
    """

    recipient: Any
    """The object that receives the response, such as a future. It is None after the request has completed."""
    origin: str
    """The preferred node. A task occupies the flow control window of this node even if it is sent to another."""
    handler: str | None
    """The name of the task's handler, or None for a command."""
    payload: bytes
    retries: int = 0
    deadline_s: float = math.inf
    assignment: tuple[str, int] | None = None
    """The node that has the request, and the id under which it was sent there."""
    tried_nodes: tuple[str, ...] = ()
    possibly_executed: bool = False
    unassigned_since_s: float = math.inf
    """The time at which the task began to wait for a node to accept it, or infinity if it has not had to wait."""
    last_failure: messages.Failure | None = None


class Dispatcher:
    """A state machine that chooses a node for each of a client's requests, and handles retries and timeouts.

    It performs no I/O. Its owner must send the messages that accumulate in `requests`, and pass each response in
    `completed` to its recipient.

    Args:
        nodes: The names of the nodes. The first is preferred for tasks that name no node.
        assignment_timeout_s: The time in seconds that a task waits for an available node before the task fails. The
            timeout does not run while a node that has the task's handler is draining.
    """

    def __init__(self, nodes: Iterable[str], assignment_timeout_s: float) -> None:
        self.requests: defaultdict[str, list[messages.Request]] = defaultdict(list)
        """The messages to send, by node."""
        self.completed: list[tuple[Any, messages.Response]] = []
        """The recipient and the response of each completed request."""
        self.pending_count = 0
        self.windows = {node_name: FlowControlWindow() for node_name in nodes}
        self.heartbeats: dict[str, messages.Pong] = {}
        """The latest heartbeat of each node that is up."""
        self._connection_errors = {node_name: f'node "{node_name}" does not respond' for node_name in self.windows}
        self._advertised_handlers: dict[str, set[str]] = {}
        """The handlers that each node had when it was last up."""
        self._in_flight_requests: dict[str, dict[int, PendingRequest]] = {node_name: {} for node_name in self.windows}
        self._unassigned_requests: list[PendingRequest] = []
        self._request_ids = count()
        self._round_robin_counter = count()
        self._assignment_timeout_s = assignment_timeout_s
        self._next_deadline_s = math.inf
        self._reassign_due_s = 0.0
        self._should_reassign = False

    def acquire_window(self, node: str | None, handler: str, size_bytes: int) -> str | None:
        """Reserve capacity for a task in a node's flow control window, which limits the outstanding tasks.

        Args:
            node: The name of the node whose window to use. With None, the first of the constructor's `nodes` is tried,
                and then each node that is ready to run `handler`.
            handler: The name of the task's handler. It is used only if `node` is None.
            size_bytes: The size of the task's encoded payload, which counts towards the window's byte limit.

        Returns:
            The name of the node whose window was used, which the caller stores in `PendingRequest.origin`. The result
            is None if every window that was tried is full.
        """
        preferred_node_name = next(iter(self.windows)) if node is None else node
        if self.windows[preferred_node_name].try_acquire(size_bytes):
            return preferred_node_name
        if node is None:
            for other_node_name, pong in self.heartbeats.items():
                if pong.can_serve(handler) and self.windows[other_node_name].try_acquire(size_bytes):
                    return other_node_name
        return None

    def submit_request(self, request: PendingRequest, now_s: float) -> None:
        """Assign a new request to a node, and queue its message in `requests`.

        A task waits if no node is available, whereas a command fails with `NodeLost` if its node is down. Before
        submitting a task, reserve capacity with `acquire_window`.
        """
        self.pending_count += 1
        self._next_deadline_s = min(self._next_deadline_s, request.deadline_s)
        if request.handler is not None:
            self._assign_task(request, now_s)
        elif request.origin in self.heartbeats:
            self._send_request(request, request.origin)
        else:
            self._finish_request(request, make_failure(0, NodeLost, self._connection_errors[request.origin]))

    def cancel_request(self, request: PendingRequest, failure: messages.Failure | None = None) -> None:
        """Complete a pending `request` immediately with `failure`, which defaults to a `Cancelled` failure.

        If the request was already sent, a `Cancel` message is queued for its node. The request's flow control capacity
        then stays reserved until that node responds. A request that has already completed is left unchanged.
        """
        if request.recipient is None:
            return
        self._deliver_response(request, failure or make_failure(0, Cancelled, "the task was cancelled"))
        if request.assignment:
            node_name, request_id = request.assignment
            self.requests[node_name].append(messages.Cancel(request_id))
        else:
            self._should_reassign = True

    def process_timers(self, now_s: float) -> None:
        """Fail the tasks whose deadline has passed, and periodically try again to find a node for unassigned tasks."""
        if now_s >= self._next_deadline_s:
            self._expire_requests(now_s)
        if self._unassigned_requests and (self._should_reassign or now_s >= self._reassign_due_s):
            unassigned_requests = self._unassigned_requests
            self._unassigned_requests = []
            self._reassign_due_s = now_s + _REASSIGN_INTERVAL_S
            for request in unassigned_requests:
                request.tried_nodes = ()
                self._assign_task(request, now_s)
        self._should_reassign = False

    def close(self) -> None:
        """Complete every pending request with `NodeLost`."""
        for request in self._list_requests():
            self._deliver_response(request, make_failure(0, NodeLost, "the client was closed"))

    def on_heartbeat(self, peer: str, pong: messages.Pong, now_s: float) -> None:
        """Record the state and handlers that a node advertises in its heartbeat."""
        if peer not in self.heartbeats or pong.state != self.heartbeats[peer].state:
            self._should_reassign = True
        self.heartbeats[peer] = pong
        self._advertised_handlers[peer] = set(pong.handlers)

    def on_response(self, peer: str, response: messages.Response, now_s: float) -> None:
        """Complete or retry the request that `response` answers.

        A failed task is retried if it was not executed. If it was possibly executed, it is retried only if it has
        `retries` left. Any other response completes the request. A response with an unknown id is ignored.
        """
        request = self._in_flight_requests[peer].pop(response.id, None)
        if request is None:
            return
        request.assignment = None
        if isinstance(response, messages.Result) or request.handler is None:
            self._finish_request(request, response)
            return
        if response.retry_status == RetryStatus.POSSIBLY_EXECUTED:
            request.retries -= 1
            request.possibly_executed = True
            request.unassigned_since_s = now_s
        if response.retry_status == RetryStatus.FINAL or request.retries < 0:
            self._finish_request(request, response)
            return
        request.tried_nodes = (*request.tried_nodes, peer)
        request.last_failure = response
        request.unassigned_since_s = min(request.unassigned_since_s, now_s)
        self._assign_task(request, now_s)

    def on_disconnect(self, peer: str, error_message: str, now_s: float) -> None:
        """Retry the requests that were in flight to a lost node. Those that cannot be retried fail with `NodeLost`."""
        self.heartbeats.pop(peer, None)
        self._connection_errors[peer] = error_message
        unsent_task_ids = {message.id for message in self.requests.pop(peer, ()) if isinstance(message, messages.Task)}
        for request_id in list(self._in_flight_requests[peer]):
            retry_status = RetryStatus.NOT_EXECUTED if request_id in unsent_task_ids else RetryStatus.POSSIBLY_EXECUTED
            self.on_response(peer, make_failure(request_id, NodeLost, error_message, retry_status), now_s)

    def _expire_requests(self, now_s: float) -> None:
        requests = self._list_requests()
        for request in requests:
            if request.deadline_s <= now_s:
                self.cancel_request(request, make_failure(0, TaskTimeout, "no response within the task's timeout_s"))
        deadlines_s = (request.deadline_s for request in requests if request.recipient is not None)
        self._next_deadline_s = max(min(deadlines_s, default=math.inf), now_s + _MIN_DEADLINE_CHECK_INTERVAL_S)

    def _assign_task(self, request: PendingRequest, now_s: float) -> None:
        """Send the task `request` to an available node, or add it to `_unassigned_requests` if there is none.

        The task is finished instead in these cases:

        - It has been cancelled.
        - It has waited for `assignment_timeout_s`, and no node is available.
        - It has waited for `assignment_timeout_s`, and an earlier attempt has failed.

        If no node is available but a draining node has the task's handler, the waiting time is reset to zero.
        """
        node_name = self._select_node(request)
        if node_name is None and self._has_draining_node(request.handler):
            # The timeout does not run during a drain, because the daemon can restart only after it has exited.
            request.unassigned_since_s = now_s
        has_timed_out = now_s - request.unassigned_since_s >= self._assignment_timeout_s
        if request.recipient is None or (has_timed_out and (request.last_failure or not node_name)):
            self._finish_request(request, request.last_failure or self._make_unassigned_failure(request))
        elif node_name is None:
            request.unassigned_since_s = min(request.unassigned_since_s, now_s)
            self._unassigned_requests.append(request)
        else:
            self._send_request(request, node_name)

    def _select_node(self, request: PendingRequest) -> str | None:
        """Return the node to send a task to, or None if no node is a candidate.

        The task's preferred node, `request.origin`, is chosen if possible. Other candidates are chosen round-robin.
        """
        origin_pong = self.heartbeats.get(request.origin)
        if origin_pong and origin_pong.can_serve(request.handler) and not request.tried_nodes:
            return request.origin
        candidate_node_names = self._find_candidate_nodes(request)
        if not candidate_node_names:
            return None
        if request.origin in candidate_node_names:
            return request.origin
        return candidate_node_names[next(self._round_robin_counter) % len(candidate_node_names)]

    def _find_candidate_nodes(self, request: PendingRequest) -> list[str]:
        """Return the names of the nodes that the task `request` may be sent to.

        A node is available if it is up, is not draining, and is not in `request.tried_nodes`. The result is the first
        of these groups that is not empty, or else an empty list:

        1. The available nodes that are ready to run the task's handler.
        2. The available nodes that have the handler, even if they are loading or the handler is failing.
        3. All available nodes, because their peers may have the handler. This group applies only if the handler is
           missing from the last heartbeat of every node.
        """
        available_node_names = [
            node_name
            for node_name, pong in self.heartbeats.items()
            if pong.state != "draining" and node_name not in request.tried_nodes
        ]
        node_names_with_handler = [
            node_name for node_name in available_node_names if request.handler in self._advertised_handlers[node_name]
        ]
        if node_names_with_handler:
            ready_node_names = [
                node_name
                for node_name in node_names_with_handler
                if self.heartbeats[node_name].can_serve(request.handler)
            ]
            return ready_node_names or node_names_with_handler
        if any(request.handler in handler_names for handler_names in self._advertised_handlers.values()):
            return []
        return available_node_names

    def _has_draining_node(self, handler_name: str | None) -> bool:
        return any(pong.state == "draining" and handler_name in pong.handlers for pong in self.heartbeats.values())

    def _make_unassigned_failure(self, request: PendingRequest) -> messages.Failure:
        if request.origin not in self.heartbeats:
            return make_failure(0, NodeLost, self._connection_errors[request.origin])
        return make_failure(0, NodeLost, f'no node with the handler "{request.handler}" is up and accepting tasks')

    def _send_request(self, request: PendingRequest, node_name: str) -> None:
        request_id = next(self._request_ids)
        request.assignment = (node_name, request_id)
        self._in_flight_requests[node_name][request_id] = request
        if request.handler is None:
            self.requests[node_name].append(messages.Command(request_id, request.payload))
        else:
            self.requests[node_name].append(
                messages.Task(request_id, request.handler, request.payload, request.retries)
            )

    def _finish_request(self, request: PendingRequest, response: messages.Response) -> None:
        """Deliver a request's final response, and free its payload and flow control capacity."""
        if request.handler is not None:
            self.windows[request.origin].release(len(request.payload))
        request.payload = b""
        if request.possibly_executed and isinstance(response, messages.Failure):
            response = messages.mark_possibly_executed(response)
        self._deliver_response(request, response)

    def _deliver_response(self, request: PendingRequest, response: messages.Response) -> None:
        if request.recipient is not None:
            self.completed.append((request.recipient, response))
            request.recipient = None
            self.pending_count -= 1

    def _list_requests(self) -> list[PendingRequest]:
        requests = self._unassigned_requests.copy()
        for node_requests in self._in_flight_requests.values():
            requests.extend(node_requests.values())
        return requests
