"""The client end of a connection, as a state machine: handshake, sequence numbers, heartbeat timeout and reconnect.

A gap in the sequence numbers closes the connection, so every request on a connection that stays up gets a response.
"""

import math
from abc import ABC, abstractmethod
from typing import Protocol

from hwctl.backends.net.protocol import messages

PING_INTERVAL_S = 1.0
HEARTBEAT_TIMEOUT_S = 2.0
"""The time without a received frame after which a connection is lost.

Daemons send their own heartbeats, because those of ZeroMQ abort the process when a queue is full.
"""
MIN_THROUGHPUT_BYTES_PER_S = 250_000
"""A `LargeFrameNotice` extends the heartbeat timeout by the time to transfer the frame at this rate."""
RECONNECT_DELAY_S = 0.3
"""The delay from the loss of a connection to the next attempt to connect."""
HANDSHAKE_TIMEOUT_S = 4.0
"""The delay from an unanswered or refused attempt to connect to the next attempt."""
CONNECTION_CLOSED = "the connection closed"
_LOCAL_STALL_S = 0.5
"""A longer gap between timer calls is a stall of this process, and does not count towards the heartbeat timeout."""


class ConnectionListener(Protocol):
    """The callbacks through which a `ClientConnection` reports events."""

    def on_heartbeat(self, peer: str, pong: messages.Pong, now_s: float) -> None:
        """Handle a heartbeat, which shows that the connection to a daemon is up.

        Args:
            peer: The name of the daemon's node.
            pong: The heartbeat, with the daemon's state and handlers.
            now_s: The current monotonic time, in seconds.
        """

    def on_response(self, peer: str, response: messages.Response, now_s: float) -> None:
        """Handle a daemon's response to an earlier request.

        Args:
            peer: The name of the daemon's node.
            response: A `Result` or a `Failure`, whose `id` is the id of the request.
            now_s: The current monotonic time, in seconds.
        """

    def on_disconnect(self, peer: str, error_message: str, now_s: float) -> None:
        """Handle the loss of the connection to a daemon. The requests pending on it will never get a response.

        This is called again whenever the error message changes while the connection is down.

        Args:
            peer: The name of the daemon's node.
            error_message: The reason why the connection is down.
            now_s: The current monotonic time, in seconds.
        """


class ClientConnection(ABC):
    """The client end of a connection to one daemon, with its handshake, heartbeat timeout and reconnection.

    Heartbeats, responses and disconnects are reported to a `ConnectionListener`. A subclass implements the socket I/O.
    """

    def __init__(self, name: str, address: str, listener: ConnectionListener, now_s: float) -> None:
        self.name = name
        self.is_up = False
        """Whether the daemon has sent a heartbeat on the current connection."""
        self.is_refused = False
        """Whether the last handshake failed because of a key or the protocol version."""
        self.failure_reason = "no response; is it running?"
        self._address = address
        self._listener = listener
        self._is_open = False
        self._handshake_sent = False
        self._sent_count = 0
        self._received_count = 0
        self._announced_bytes = 0
        self._last_received_s = now_s
        self._last_timer_s = now_s
        self._ping_due_s = 0.0
        self._reconnect_due_s = now_s + HANDSHAKE_TIMEOUT_S

    @property
    def error_message(self) -> str:
        """The reason why the connection is down, with the name and address of the node."""
        return f'node "{self.name}" at {self._address}: {self.failure_reason}'

    def on_transport_connected(self, now_s: float) -> None:
        """Start the protocol handshake. A subclass calls this when its transport has connected.

        If the connection was already up, the transport has reconnected, so mark the connection as lost instead.
        """
        if self.is_up:  # The transport has reconnected, so the previous connection was lost.
            self.mark_lost(CONNECTION_CLOSED, now_s)
            return
        self._handshake_sent = self._send_frame(messages.encode_handshake())
        self._is_open = True
        self._sent_count = 0
        self._received_count = 0

    def mark_lost(self, reason: str, now_s: float, is_refused: bool = False) -> None:
        """Close the connection, and schedule a reconnect.

        The reconnect is due after `HANDSHAKE_TIMEOUT_S` if `is_refused` is true, and otherwise after
        `RECONNECT_DELAY_S`. The listener's `on_disconnect` is called if the connection was up, or if `reason` differs
        from the previous `failure_reason`.
        """
        should_notify_listener = self.is_up or reason != self.failure_reason
        self.is_up = False
        self._is_open = False
        self.is_refused = is_refused
        self.failure_reason = reason
        self._reconnect_due_s = now_s + (HANDSHAKE_TIMEOUT_S if is_refused else RECONNECT_DELAY_S)
        self._disconnect()
        if should_notify_listener:
            self._listener.on_disconnect(self.name, self.error_message, now_s)

    def send_requests(self, requests: list[messages.Request], now_s: float) -> None:
        """Send the requests in batches, or discard them if the connection is down."""
        for batch, _ in messages.iter_batches(requests):
            if self.is_up and not self._send_frame(messages.encode((self._sent_count, batch))):
                self.mark_lost(CONNECTION_CLOSED, now_s)
            self._sent_count += 1

    def handle_frame(self, frame: bytes, now_s: float) -> None:
        """Decode a frame from the daemon, and pass its heartbeats and responses to the listener.

        A duplicate frame is ignored. A malformed frame, a gap in the sequence numbers, a different protocol version or
        a `Close` message closes the connection.
        """
        if not self._is_open:
            return
        try:
            sequence_number, replies = messages.decode_replies(frame)
        except messages.DECODE_ERRORS as error:
            if daemon_version := messages.parse_handshake(frame):
                reason = (
                    f"it uses protocol version {daemon_version}, but the local version is {messages.PROTOCOL_VERSION}; "
                    "upgrade the older installation"
                )
                self.mark_lost(reason, now_s, is_refused=True)
            else:
                self.mark_lost(f"it sent a malformed message: {error}", now_s)
            return
        if sequence_number > self._received_count:
            self.mark_lost("a frame from it was lost", now_s)
        elif sequence_number == self._received_count:
            self._received_count = sequence_number + 1
            self._last_received_s = now_s
            self._announced_bytes = 0
            for reply in replies:
                self._handle_reply(reply, now_s)

    def process_timers(self, now_s: float) -> None:
        """Perform the first of the following actions that is due.

        1. Mark the connection as lost, if the heartbeat timeout has expired.
        2. Send a ping, every `PING_INTERVAL_S` while the connection is up.
        3. Reconnect, while the connection is down.
        4. Send the handshake, if the previous attempt to send it failed.

        Call this several times per second, after processing the received frames.
        """
        if now_s - self._last_timer_s > _LOCAL_STALL_S:
            self._last_received_s = min(self._last_received_s + now_s - self._last_timer_s, now_s)
        self._last_timer_s = now_s
        heartbeat_timeout_s = HEARTBEAT_TIMEOUT_S + self._announced_bytes / MIN_THROUGHPUT_BYTES_PER_S
        if self.is_up and now_s - self._last_received_s > heartbeat_timeout_s:
            self.mark_lost("its heartbeat timed out", now_s)
        elif self.is_up and now_s >= self._ping_due_s:
            self._ping_due_s = now_s + PING_INTERVAL_S
            self.send_requests([messages.Ping(now_s)], now_s)
        elif now_s >= self._reconnect_due_s:
            self._is_open = False
            self._reconnect_due_s = now_s + HANDSHAKE_TIMEOUT_S
            self._disconnect()
            self._connect()
        elif self._is_open and not self._handshake_sent:
            self._handshake_sent = self._send_frame(messages.encode_handshake())

    def _handle_reply(self, reply: messages.Reply, now_s: float) -> None:
        if isinstance(reply, messages.Result | messages.Failure):
            self._listener.on_response(self.name, reply, now_s)
        elif isinstance(reply, messages.Pong):
            self.is_up = True
            self.is_refused = False
            self._reconnect_due_s = math.inf
            self._listener.on_heartbeat(self.name, reply, now_s)
        elif isinstance(reply, messages.LargeFrameNotice):
            self._announced_bytes = min(reply.size_bytes, messages.MAX_FRAME_BYTES)
        else:
            self.mark_lost(reply.reason, now_s)

    @abstractmethod
    def _send_frame(self, frame: bytes) -> bool:
        """Send a frame without blocking, and return False if the transport is not connected.

        A subclass must implement this for its transport.

        Args:
            frame: The encoded handshake or batch of requests, to send as one transport message.
        """

    @abstractmethod
    def _connect(self) -> None:
        """Start connecting the transport, and call `on_transport_connected` when that succeeds."""

    @abstractmethod
    def _disconnect(self) -> None:
        """Close the transport connection, if there is one, and discard its unsent frames."""
