"""The thread that connects a `Dispatcher` to ZeroMQ sockets, and delivers responses through futures."""

import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import zmq

from hwctl.backends.net.client.dispatcher import DEFAULT_RETRIES, Dispatcher, PendingRequest
from hwctl.backends.net.config import ClientConfig, PeerConfig, read_config
from hwctl.backends.net.keys import KeyPair, read_key_pair
from hwctl.backends.net.protocol import errors, messages
from hwctl.backends.net.transport.sockets import POLL_TIMEOUT_S, WakeupSocket, create_context
from hwctl.backends.net.transport.zmq_client import ZmqClientConnection

CONNECT_TIMEOUT_S = 10.0


class ClientIoThread:
    """A background thread that sends requests to the daemons and resolves a future with each response.

    The futures' callbacks run on this thread. Requests may be submitted from any thread.

    Args:
        nodes: The address and public key of each daemon, by node name.
        keys: The key pair to authenticate with.
        assignment_timeout_s: The time in seconds that a task waits for an available node before the task fails.
    """

    def __init__(
        self, nodes: dict[str, PeerConfig], keys: KeyPair, assignment_timeout_s: float = CONNECT_TIMEOUT_S
    ) -> None:
        self._context = create_context(len(nodes))
        self._poller = zmq.Poller()
        self._dispatcher = Dispatcher(nodes, assignment_timeout_s)
        self.heartbeats = self._dispatcher.heartbeats
        """The latest heartbeat of each node that is up."""
        self.connections = {
            node_name: ZmqClientConnection(
                self._context, self._poller, node_name, peer_config, keys, self._dispatcher, monotonic()
            )
            for node_name, peer_config in nodes.items()
        }
        self._state_condition = threading.Condition()
        """The lock of the dispatcher and the connections. It is notified after each iteration of the I/O loop."""
        self._wakeup_socket = WakeupSocket(self._poller)
        self._is_closed = False
        self._is_wakeup_pending = False
        self._is_resolving_futures = False
        self._thread = threading.Thread(target=self._run_io_loop, name="hwctl-client-io", daemon=True)
        self._thread.start()

    @classmethod
    def from_config(cls, path: Path, assignment_timeout_s: float = CONNECT_TIMEOUT_S) -> ClientIoThread:
        """Read the client config file `path`, and start an I/O thread that connects to the nodes listed in it."""
        config = read_config(path, ClientConfig)
        return cls(config.nodes, read_key_pair(path.parent / config.key_file), assignment_timeout_s)

    def wait_until(self, predicate: Callable[[], bool], timeout_s: float | None = None) -> bool:
        """Block until `predicate()` is true, checking after each I/O loop iteration. Return False on timeout."""
        with self._state_condition:
            return self._state_condition.wait_for(predicate, timeout_s)

    def wait_for_nodes(self, nodes: Iterable[str], timeout_s: float) -> list[ZmqClientConnection]:
        """Wait until each node has accepted or refused the handshake, for at most `timeout_s`.

        Returns:
            The connections that are still down.
        """
        connections = [self.connections[node_name] for node_name in nodes]
        self.wait_until(lambda: all(connection.is_up or connection.is_refused for connection in connections), timeout_s)
        return [connection for connection in connections if not connection.is_up]

    def submit_task(
        self,
        node: str | None,
        handler: str,
        payload: bytes,
        block: bool,
        retries: int = DEFAULT_RETRIES,
        timeout_s: float = math.inf,
    ) -> Future[Any]:
        """Submit a task, which the I/O thread then sends to a node.

        Args:
            node: The name of the preferred node, or None for any node.
            handler: The name of the handler that executes the task.
            payload: The handler's argument, encoded as MessagePack.
            block: Whether to wait while the flow control window is full. The future fails with `Overloaded` if `block`
                is false, if the wait exceeds `timeout_s`, or if the caller is the I/O thread, which never waits.
            retries: The maximum number of times to resend the task after a failed attempt that may have executed it.
            timeout_s: The maximum time in seconds from this call to the response. The default is no timeout.

        Returns:
            A future that completes with the handler's decoded result, or with a `TaskError`.
        """
        future: Future[Any] = Future()
        deadline_s = monotonic() + timeout_s
        origin_node_name = node
        with self._state_condition:
            while not self._is_closed:
                origin_node_name = self._dispatcher.acquire_window(node, handler, len(payload))
                if origin_node_name is not None:
                    break
                if not block or self.is_current_thread or monotonic() > deadline_s:
                    future.set_exception(errors.Overloaded("the client's flow control window is full"))
                    return future
                self._state_condition.wait()
            request = PendingRequest(future, origin_node_name or "", handler, payload, retries, deadline_s)
            self._submit_request(request)
        future.add_done_callback(partial(self._cancel_if_pending, request))
        return future

    def send_command(self, node: str, command: object) -> Future[Any]:
        """Send a command to one node, without retries. Return a future for the decoded result."""
        future: Future[Any] = Future()
        with self._state_condition:
            self._submit_request(PendingRequest(future, node, None, messages.encode(command)))
        return future

    @property
    def is_idle(self) -> bool:
        """Whether every request has completed and its future's callbacks have run."""
        return not (self._dispatcher.pending_count or self._dispatcher.completed or self._is_resolving_futures)

    @property
    def is_current_thread(self) -> bool:
        """Whether the caller is running on the I/O thread, as in a future's callback. Such a caller must not block."""
        return threading.current_thread() is self._thread

    def close(self) -> None:
        """Fail the pending requests with `NodeLost`, stop the thread and close the sockets."""
        with self._state_condition:
            self._notify_io_loop()
            self._is_closed = True
        if not self.is_current_thread:
            self._thread.join()

    def _submit_request(self, request: PendingRequest) -> None:
        if self._is_closed:
            raise RuntimeError("cannot submit a task to a client that is closed")
        self._dispatcher.submit_request(request, monotonic())
        self._notify_io_loop()

    def _cancel_if_pending(self, request: PendingRequest, _: Future[Any]) -> None:
        """Cancel `request` unless it has completed. `Future.cancel()` calls this through `add_done_callback`."""
        if request.recipient is not None:
            with self._state_condition:
                self._dispatcher.cancel_request(request)
                self._notify_io_loop()

    def _notify_io_loop(self) -> None:
        if not self._is_wakeup_pending and not self._is_closed:
            self._is_wakeup_pending = True
            self._wakeup_socket.notify()

    def _run_io_loop(self) -> None:
        dispatcher = self._dispatcher
        poll_timeout_ms = round(1000 * POLL_TIMEOUT_S)
        try:
            while not self._is_closed:
                ready_sockets = dict(self._poller.poll(poll_timeout_ms))
                with self._state_condition:
                    if self._wakeup_socket.fd in ready_sockets:
                        self._wakeup_socket.clear()
                        self._is_wakeup_pending = False
                    now_s = monotonic()
                    for connection in self.connections.values():
                        connection.process_events(ready_sockets, now_s)
                    dispatcher.process_timers(now_s)
                    while dispatcher.requests:
                        node_name, requests = dispatcher.requests.popitem()
                        self.connections[node_name].send_requests(requests, now_s)
                self._resolve_completed_futures()
        finally:
            with self._state_condition:
                self._is_closed = True
                dispatcher.close()
            self._context.destroy(linger=0)
            self._wakeup_socket.close()
            self._resolve_completed_futures()

    def _resolve_completed_futures(self) -> None:
        with self._state_condition:
            completed_requests = self._dispatcher.completed
            self._dispatcher.completed = []
            self._is_resolving_futures = True
        for future, response in completed_requests:
            if future.set_running_or_notify_cancel():
                _resolve_future(future, response)
        with self._state_condition:
            self._is_resolving_futures = False
            self._state_condition.notify_all()


def _resolve_future(future: Future[Any], response: messages.Response) -> None:
    if isinstance(response, messages.Failure):
        error_class = errors.ERRORS_BY_NAME.get(response.error_type, errors.TaskError)
        future.set_exception(error_class(response.message))
        return
    try:
        result = messages.decode(response.payload)
    except messages.DECODE_ERRORS as error:
        future.set_exception(errors.HandlerError(f"the result cannot be decoded: {error}"))
    else:
        future.set_result(result)
