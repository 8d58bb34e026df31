"""The server end of connections, as a state machine: handshake, sequence numbers and heartbeats.

A gap in the sequence numbers closes the connection, and the client receives a `Close` message.
"""

import logging
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from msgspec import Struct

from hwctl.backends.net.protocol import messages

log = logging.getLogger(__name__)
Role = Literal["client", "controller", "peer"]
HEARTBEAT_INTERVAL_S = 0.4
_INACTIVE_AFTER_S = 60.0
"""The time without a frame after which a client is inactive. It is also the heartbeat interval of such a client."""
_MAX_REASON_LENGTH = 200


class Sender(NamedTuple):
    """The origin of a request: its connection id, and the role and name of the authenticated client."""

    connection_id: bytes
    role: Role
    name: str = ""


class _ConnectionState(Struct):
    last_received_s: float
    last_heartbeat_s: float
    received_count: int = 0
    sent_count: int = 0
    is_closed: bool = False


class ServerConnections(ABC):
    """The server end of all connections to one socket, with their handshakes, sequence numbers and heartbeats.

    A subclass implements the socket I/O.
    """

    def __init__(self) -> None:
        self.closed_connections: list[bytes] = []
        """The ids of closed connections, whose clients no longer expect responses. The owner clears the list."""
        self.malformed_count = 0
        self._connections: dict[bytes, _ConnectionState] = {}
        self._heartbeat_due_s = 0.0
        self._advertised_status: tuple[messages.NodeState, tuple[str, ...]] | None = None

    def handle_frame(self, sender: Sender, frame: bytes | memoryview, now_s: float) -> list[messages.Request]:
        """Decode a received frame, and advance its connection's handshake or sequence number.

        A malformed frame, or a gap in the sequence numbers, closes an established connection.

        Returns:
            The frame's requests. A valid handshake gives one `Ping`, whose `Pong` completes the handshake. The list is
            empty for a duplicate or invalid frame, and on a closed connection.
        """
        connection = self._connections.get(sender.connection_id)
        if connection is None:
            return self._handle_handshake(sender, frame, now_s)
        try:
            sequence_number, requests = messages.decode_requests(frame)
        except messages.DECODE_ERRORS as error:
            if messages.parse_handshake(frame) is None:
                self._record_malformed_frame(sender, str(error))
                self._close_connection(sender.connection_id, f"it could not decode a request: {error}")
            return []
        if sequence_number > connection.received_count:
            self._close_connection(sender.connection_id, "a frame to it was lost")
        if connection.is_closed or sequence_number != connection.received_count:
            return []
        connection.received_count = sequence_number + 1
        connection.last_received_s = now_s
        return requests

    def send_replies(self, connection_id: bytes, replies: list[messages.Reply]) -> None:
        """Send `replies` in batches on the connection `connection_id`.

        A `LargeFrameNotice` precedes each batch that is larger than twice `BATCH_BYTES`.
        """
        for batch, size_bytes in messages.iter_batches(replies):
            if size_bytes > 2 * messages.BATCH_BYTES:
                self._send_batch(connection_id, [messages.LargeFrameNotice(size_bytes)])
            self._send_batch(connection_id, batch)

    def is_heartbeat_due(self, state: messages.NodeState, failing_handlers: tuple[str, ...], now_s: float) -> bool:
        """Return whether a heartbeat should be sent now.

        A heartbeat is due every `HEARTBEAT_INTERVAL_S`, and whenever `state` or `failing_handlers` has changed.
        """
        return now_s >= self._heartbeat_due_s or (state, failing_handlers) != self._advertised_status

    def send_heartbeat(self, pong: messages.Pong, now_s: float) -> None:
        """Send `pong` to the connected clients.

        - If a send fails, the connection's id is added to `closed_connections`.
        - A client that has sent nothing for `_INACTIVE_AFTER_S` is inactive. It gets only one heartbeat per
          `_INACTIVE_AFTER_S`, so that its queue does not fill.
        - A connection that the server has closed gets a `Close` message instead of `pong`.
        """
        self._heartbeat_due_s = now_s + HEARTBEAT_INTERVAL_S
        self._advertised_status = (pong.state, pong.failing_handlers)
        for connection_id, connection in list(self._connections.items()):
            is_active = now_s - connection.last_received_s < _INACTIVE_AFTER_S
            if is_active or now_s - connection.last_heartbeat_s > _INACTIVE_AFTER_S:
                connection.last_heartbeat_s = now_s
                reply = messages.Close("it closed the connection") if connection.is_closed else pong
                self._send_batch(connection_id, [reply], even_if_closed=True)

    def poll_unsent_bytes(self) -> dict[bytes, int]:
        """Return the number of bytes in the transport's send queue, by connection id.

        The default returns an empty dict. A subclass overrides this if its transport queues outgoing frames.
        """
        return {}

    def _handle_handshake(self, sender: Sender, frame: bytes | memoryview, now_s: float) -> list[messages.Request]:
        client_version = messages.parse_handshake(frame)
        if client_version == messages.PROTOCOL_VERSION:
            self._connections[sender.connection_id] = _ConnectionState(now_s, now_s)
            return [messages.Ping()]  # The owner's pong completes the handshake.
        if client_version:
            # A frame that is not a handshake is ignored: it may be a late frame of a closed connection.
            reason = f"it uses protocol version {client_version}, but the local version is {messages.PROTOCOL_VERSION}"
            self._record_malformed_frame(sender, reason)
            self._send_frame(sender.connection_id, messages.encode_handshake())
        return []

    def _record_malformed_frame(self, sender: Sender, reason: str) -> None:
        self.malformed_count += 1
        if self.malformed_count.bit_count() == 1:  # Logging only at powers of two limits the size of the log.
            log.warning(
                'rejected a frame from the %s "%s" (%d so far): %s',
                sender.role,
                sender.name,
                self.malformed_count,
                reason,
            )

    def _close_connection(self, connection_id: bytes, reason: str) -> None:
        self._send_batch(connection_id, [messages.Close(reason[:_MAX_REASON_LENGTH])])
        connection = self._connections.get(connection_id)
        if connection is not None and not connection.is_closed:
            connection.is_closed = True
            self.closed_connections.append(connection_id)

    def _send_batch(self, connection_id: bytes, batch: list[messages.Reply], even_if_closed: bool = False) -> None:
        connection = self._connections.get(connection_id)
        if connection is None or (connection.is_closed and not even_if_closed):
            return
        sequence_number = connection.sent_count
        connection.sent_count += 1
        if not self._send_frame(connection_id, messages.encode((sequence_number, batch))):
            del self._connections[connection_id]
            self.closed_connections.append(connection_id)

    @abstractmethod
    def _send_frame(self, connection_id: bytes, frame: bytes) -> bool:
        """Send a frame without blocking, and return False if the connection has closed.

        A subclass must implement this for its transport.

        Args:
            connection_id: The id of the client connection on which to send.
            frame: The encoded bytes, to send as one transport message.
        """
