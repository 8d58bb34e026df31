"""The client end of a connection, on a CURVE-encrypted ZeroMQ socket."""

import sys
from collections.abc import Container
from contextlib import suppress
from typing import override

import zmq

from hwctl.backends.net.config import PeerConfig
from hwctl.backends.net.keys import KeyPair
from hwctl.backends.net.protocol.client_connection import CONNECTION_CLOSED, ClientConnection, ConnectionListener
from hwctl.backends.net.protocol.messages import MAX_FRAME_BYTES
from hwctl.backends.net.transport.sockets import MAX_FRAMES_PER_POLL, Context, enable_tcp_keepalive

_HANDSHAKE_ERRORS: dict[int, str] = {
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "it refused our key, which is not in its config or has been revoked",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "it does not support CURVE, so it is not an hwctl daemon",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "it aborted the handshake, so the public key configured for it may be wrong",
}
_MAX_RECONNECT_INTERVAL_MS = 500
_CONNECT_TIMEOUT_MS = 1500
"""Without this timeout, TCP's exponential backoff would keep a connection down after the network has recovered."""


class ZmqClientConnection(ClientConnection):
    """A `ClientConnection` over a CURVE-encrypted ZeroMQ DEALER socket."""

    def __init__(
        self,
        context: Context,
        poller: zmq.Poller,
        name: str,
        peer: PeerConfig,
        keys: KeyPair,
        listener: ConnectionListener,
        now_s: float,
    ) -> None:
        super().__init__(name, peer.address, listener, now_s)
        self._socket = context.socket(zmq.DEALER)
        self._socket.curve_publickey = keys.public.encode()
        self._socket.curve_secretkey = keys.secret.encode()
        self._socket.curve_serverkey = peer.public_key.encode()
        # Without these two options, frames that were queued for a dead daemon would reach its replacement.
        self._socket.immediate = True
        self._socket.linger = 0
        self._socket.rcvhwm = MAX_FRAMES_PER_POLL  # Unread responses apply backpressure to the daemon.
        self._socket.sndhwm = 0  # The sender's flow control window already limits the queue, in bytes.
        self._socket.maxmsgsize = MAX_FRAME_BYTES
        self._socket.reconnect_ivl_max = _MAX_RECONNECT_INTERVAL_MS
        self._socket.connect_timeout = _CONNECT_TIMEOUT_MS
        self._socket.ipv6 = peer.address.startswith("[")
        enable_tcp_keepalive(self._socket)
        event_mask = sum(_HANDSHAKE_ERRORS) | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor_socket = self._socket.get_monitor_socket(event_mask)
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._monitor_socket, zmq.POLLIN)
        self._connect()

    def process_events(self, ready_sockets: Container[object], now_s: float) -> None:
        """Handle the received frames and any connect or disconnect event, and then call `process_timers`.

        Call this after each poll, and at least several times per second.
        """
        if self._socket in ready_sockets:
            self._read_frames(MAX_FRAMES_PER_POLL, now_s)
        if self._monitor_socket in ready_sockets:
            self._handle_monitor_event(now_s)
        self.process_timers(now_s)

    def _read_frames(self, max_frame_count: int, now_s: float) -> None:
        with suppress(zmq.Again):
            for _ in range(max_frame_count):
                self.handle_frame(self._socket.recv(zmq.NOBLOCK), now_s)

    def _handle_monitor_event(self, now_s: float) -> None:
        # pyzmq's parser of monitor events imports asyncio, which would increase a daemon's memory use by 25%.
        event_frame = self._monitor_socket.recv_multipart()[0]
        event_code = int.from_bytes(event_frame[:2], sys.byteorder)
        if event_code == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.on_transport_connected(now_s)
        elif event_code in _HANDSHAKE_ERRORS:
            # A daemon that dies during the handshake also causes NO_DETAIL, so that is a refusal only if it repeats.
            reason = _HANDSHAKE_ERRORS[event_code]
            is_refused = reason == self.failure_reason or event_code != zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            self.mark_lost(reason, now_s, is_refused)
        elif self._is_open:
            # Process the frames that arrived before the disconnect. One of them may itself close the connection.
            self._read_frames(2 * MAX_FRAMES_PER_POLL, now_s)
            if self._is_open:
                self.mark_lost(CONNECTION_CLOSED, now_s)

    @override
    def _send_frame(self, frame: bytes) -> bool:
        try:
            self._socket.send(frame, zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    @override
    def _connect(self) -> None:
        self._socket.connect(f"tcp://{self._address}")

    @override
    def _disconnect(self) -> None:
        with suppress(zmq.ZMQError):  # The socket is already disconnected.
            self._socket.disconnect(f"tcp://{self._address}")
