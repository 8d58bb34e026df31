"""The server end of connections, on a CURVE-encrypted ZeroMQ socket that accepts only authorised keys."""

import logging
import socket
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from typing import override

import zmq
from zmq.utils import z85

from hwctl.backends.net.keys import KeyPair
from hwctl.backends.net.protocol.flow_control import WINDOW_TASKS
from hwctl.backends.net.protocol.messages import MAX_FRAME_BYTES, Request
from hwctl.backends.net.protocol.server_connections import Role, Sender, ServerConnections
from hwctl.backends.net.transport.sockets import MAX_FRAMES_PER_POLL, Context, enable_tcp_keepalive
from hwctl.core.errors import BackendError

log = logging.getLogger(__name__)
_TRACKING_THRESHOLD_BYTES = 4000
"""The size above which a frame counts towards the unsent bytes of its connection."""
_SEND_MORE_FLAGS = int(zmq.SNDMORE | zmq.NOBLOCK)
_DEBIAN_HOSTNAME_ADDRESS = "127.0.1.1"
"""The loopback address to which Debian resolves the local host name. Other machines cannot reach it."""


class ZmqServer(ServerConnections):
    """A server on a CURVE-encrypted ZeroMQ ROUTER socket.

    It accepts only the clients in `authorised_keys`, which maps each public key to a (role, name) pair.
    """

    def __init__(
        self,
        context: Context,
        poller: zmq.Poller,
        address: str,
        keys: KeyPair,
        authorised_keys: Mapping[str, tuple[Role, str]],
    ) -> None:
        super().__init__()
        self._authorised_keys = authorised_keys
        self._logged_unknown_keys = deque[str](maxlen=100)
        self._unsent_frames: defaultdict[bytes, deque[tuple[zmq.MessageTracker, int]]] = defaultdict(deque)
        self._zap_socket = context.socket(zmq.REP)
        self._zap_socket.bind("inproc://zeromq.zap.01")
        self._socket = context.socket(zmq.ROUTER)
        self._socket.curve_server = True
        self._socket.curve_secretkey = keys.secret.encode()
        # Without these two options, CURVE accepts every key whenever no authenticator is listening.
        self._socket.zap_domain = b"hwctl"
        self._socket.set(zmq.ZAP_ENFORCE_DOMAIN, 1)
        self._socket.router_mandatory = True
        self._socket.maxmsgsize = MAX_FRAME_BYTES
        self._socket.rcvhwm = MAX_FRAMES_PER_POLL
        # Only a client that exceeds its flow control window can fill this queue of responses.
        self._socket.sndhwm = 4 * WINDOW_TASKS
        enable_tcp_keepalive(self._socket)
        self._bind_socket(address)
        poller.register(self._zap_socket, zmq.POLLIN)
        poller.register(self._socket, zmq.POLLIN)

    def receive_requests(self, ready_sockets: Container[object], now_s: float) -> Iterator[tuple[Sender, Request]]:
        """Authenticate new clients, and yield a (sender, request) pair per request. Call this after every poll."""
        if self._zap_socket in ready_sockets:
            self._authenticate_client()
        if self._socket not in ready_sockets:
            return
        for _ in range(MAX_FRAMES_PER_POLL):
            try:
                connection_id = self._socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            frame = self._socket.recv(copy=False)
            last_frame = frame
            while last_frame.more:  # The protocol has no multipart messages, so any further frames are discarded.
                last_frame = self._socket.recv(copy=False)
            role, sender_name = self._authorised_keys[str(frame.get("User-Id"))]
            sender = Sender(connection_id, role, sender_name)
            for request in self.handle_frame(sender, frame.buffer, now_s):
                yield sender, request

    @override
    def poll_unsent_bytes(self) -> dict[bytes, int]:
        """Stop tracking the frames that have been sent, and total the sizes of the others.

        Returns:
            The unsent bytes by connection id, counting only frames larger than `_TRACKING_THRESHOLD_BYTES`.
        """
        # ZeroMQ's own high-water mark counts messages, not bytes.
        for connection_id, tracked_frames in list(self._unsent_frames.items()):
            while tracked_frames:
                oldest_tracker, _ = tracked_frames[0]
                if not oldest_tracker.done:
                    break
                tracked_frames.popleft()
            if not tracked_frames:
                del self._unsent_frames[connection_id]
        return {
            connection_id: sum(size_bytes for _, size_bytes in tracked_frames)
            for connection_id, tracked_frames in self._unsent_frames.items()
        }

    def _authenticate_client(self) -> None:
        """Accept a connecting client if its public key is authorised, and otherwise log the key and refuse the client.

        This answers one request of the ZeroMQ Authentication Protocol (ZAP, RFC 27).
        """
        zap_version, request_id, _, client_address, _, mechanism, *credentials = self._zap_socket.recv_multipart()
        public_key = z85.encode(credentials[0]).decode() if mechanism == b"CURVE" else ""
        if public_key in self._authorised_keys:
            self._zap_socket.send_multipart([zap_version, request_id, b"200", b"OK", public_key.encode(), b""])
            return
        if public_key not in self._logged_unknown_keys:
            self._logged_unknown_keys.append(public_key)
            log.warning("refused the unknown key %s from %s", public_key, client_address.decode())
        self._zap_socket.send_multipart([zap_version, request_id, b"400", b"unknown key", b"", b""])

    @override
    def _send_frame(self, connection_id: bytes, frame: bytes) -> bool:
        try:
            self._socket.send(connection_id, _SEND_MORE_FLAGS)
            if len(frame) > _TRACKING_THRESHOLD_BYTES:
                self._socket.send(self._create_tracked_frame(connection_id, frame), zmq.NOBLOCK)
            else:
                self._socket.send(frame, zmq.NOBLOCK)
        except zmq.Again:  # The client is not reading. It will detect the gap in the sequence numbers.
            pass
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def _create_tracked_frame(self, connection_id: bytes, content: bytes) -> zmq.Frame:
        frame = zmq.Frame(content, track=True, copy=False)
        assert frame.tracker
        self._unsent_frames[connection_id].append((frame.tracker, len(content)))
        return frame

    def _bind_socket(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        self._socket.ipv6 = host.startswith("[")
        try:
            ip_address = host if self._socket.ipv6 else socket.gethostbyname(host)
            if ip_address == _DEBIAN_HOSTNAME_ADDRESS and host != _DEBIAN_HOSTNAME_ADDRESS:
                ip_address = "0.0.0.0"
            self._socket.bind(f"tcp://{ip_address}:{port}")
        except (zmq.ZMQError, OSError) as error:
            raise BackendError(f"cannot listen on {address}: {error.strerror}") from None
