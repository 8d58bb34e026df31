"""The server of `hwctl serve`. A separate thread sends the heartbeats, because a step can block for a long time."""

import logging
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

import msgspec
import zmq

from hwctl.backends.net.protocol import messages
from hwctl.backends.net.protocol.errors import TaskError
from hwctl.backends.net.protocol.server_connections import Role
from hwctl.backends.net.transport.sockets import POLL_TIMEOUT_S, WakeupSocket, create_context
from hwctl.backends.net.transport.zmq_server import ZmqServer
from hwctl.backends.remote.messages import RpcRequest
from hwctl.backends.remote.options import CONTROLLER, SERVER, RemoteOptions, ensure_endpoint_keys, read_endpoint_keys
from hwctl.backends.remote.run_session import RunSession
from hwctl.core.backend import Backend

log = logging.getLogger(__name__)
_HEARTBEAT = messages.Pong("ready", {})


def serve_backend(backend: Backend[Any, Any], options: RemoteOptions, stop_event: threading.Event) -> None:
    """Execute remote controllers' requests on `backend` until `stop_event` is set or Ctrl-C is pressed.

    Missing key files are generated first. On exit, a run in progress is ended, which puts the backend in its safe
    state.
    """
    ensure_endpoint_keys(backend.rig, options)
    session = RunSession(backend, options.quiet_s)
    io_thread = _ServerIoThread(backend, options)
    key_directory = options.get_key_directory(backend.rig, CONTROLLER)
    log.info("listening on %s; a controller needs a copy of %s", options.address, key_directory)
    try:
        with backend:
            while not stop_event.is_set():
                session.process_timers(monotonic())
                with suppress(Empty):
                    connection_id, request_id, request = io_thread.requests.get(timeout=POLL_TIMEOUT_S)
                    io_thread.send_response(connection_id, request_id, session.handle_request(request))
                    session.record_activity(request, monotonic())
    finally:
        io_thread.close()
        log.info("stopped")


class _ServerIoThread:
    """The thread that performs the socket I/O of `hwctl serve`, including its heartbeats.

    The main thread takes the received requests from the `requests` queue, and answers them with `send_response`.
    """

    def __init__(self, backend: Backend[Any, Any], options: RemoteOptions) -> None:
        self.requests: SimpleQueue[tuple[bytes, int, RpcRequest]] = SimpleQueue()
        """The (connection id, request id, request) of each received request."""
        self._responses: SimpleQueue[tuple[bytes, messages.Response]] = SimpleQueue()
        key_pair, controller_public_key = read_endpoint_keys(backend.rig, options, SERVER)
        authorised_keys: dict[str, tuple[Role, str]] = {controller_public_key: ("controller", CONTROLLER)}
        self._context = create_context(1)
        self._poller = zmq.Poller()
        self._is_closed = False
        try:
            self._server = ZmqServer(self._context, self._poller, options.address, key_pair, authorised_keys)
        except BaseException:
            self._context.destroy(linger=0)
            raise
        self._wakeup_socket = WakeupSocket(self._poller)
        self._thread = threading.Thread(target=self._run_io_loop, name="hwctl-serve", daemon=True)
        self._thread.start()

    def send_response(self, connection_id: bytes, request_id: int, encoded_response: bytes) -> None:
        """Queue a response for the I/O thread to send, or a `Failure` if the response exceeds `MAX_PAYLOAD_BYTES`."""
        response: messages.Response
        try:
            payload = messages.encode_payload(encoded_response, "response of the served backend")
            response = messages.Result(request_id, payload)
        except ValueError as error:
            response = messages.make_failure(request_id, TaskError, str(error))
        self._responses.put((connection_id, response))
        self._wakeup_socket.notify()

    def close(self) -> None:
        """Stop the thread, and close the sockets."""
        self._is_closed = True
        self._thread.join()
        self._context.destroy(linger=100)
        self._wakeup_socket.close()

    def _run_io_loop(self) -> None:
        server = self._server
        while not self._is_closed:
            ready_sockets = dict(self._poller.poll(round(1000 * POLL_TIMEOUT_S)))
            now_s = monotonic()
            if self._wakeup_socket.fd in ready_sockets:
                self._wakeup_socket.clear()
            for sender, request in server.receive_requests(ready_sockets, now_s):
                self._handle_request(sender.connection_id, request)
            while not self._responses.empty():
                connection_id, response = self._responses.get()
                server.send_replies(connection_id, [response])
            if server.is_heartbeat_due(_HEARTBEAT.state, _HEARTBEAT.failing_handlers, now_s):
                server.send_heartbeat(_HEARTBEAT, now_s)
                server.poll_unsent_bytes()  # This call releases the trackers of the frames that have been sent.
                server.closed_connections.clear()

    def _handle_request(self, connection_id: bytes, request: messages.Request) -> None:
        if isinstance(request, messages.Ping):
            self._server.send_replies(connection_id, [_HEARTBEAT])
        elif isinstance(request, messages.Command | messages.Task):
            try:
                request_json = msgspec.msgpack.decode(request.payload, type=bytes)
                rpc_request = msgspec.json.decode(request_json, type=RpcRequest)
            except messages.DECODE_ERRORS as error:
                failure = messages.make_failure(request.id, TaskError, f"invalid request for `hwctl serve`: {error}")
                self._server.send_replies(connection_id, [failure])
            else:
                self.requests.put((connection_id, request.id, rpc_request))
