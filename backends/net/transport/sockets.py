"""The ZeroMQ context, socket options and polling helpers that clients and servers share."""

import socket
from contextlib import suppress

import zmq

type Context = zmq.Context[zmq.Socket[bytes]]
MAX_FRAMES_PER_POLL = 16
"""The maximum number of frames to read from one socket per poll, so that a busy socket cannot starve the others."""
POLL_TIMEOUT_S = 0.05
_SOCKETS_PER_CONNECTION = 4
_FDS_PER_CONNECTION = 8
_BASE_FD_COUNT = 1024


def create_context(connection_count: int) -> Context:
    """Create a ZeroMQ context whose socket limit is sufficient for `connection_count` connections.

    This also increases the process's soft limit on open files if it is too low, up to the hard limit.

    Returns:
        The new context.
    """
    context: Context = zmq.Context()
    context.max_sockets = max(context.max_sockets, _SOCKETS_PER_CONNECTION * connection_count)
    with suppress(ImportError, ValueError, OSError):  # A client may run on Windows, which has no `resource` module.
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        required_fd_count = _BASE_FD_COUNT + 2 * _FDS_PER_CONNECTION * connection_count
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(required_fd_count, hard_limit)), hard_limit))
    return context


def enable_tcp_keepalive(zmq_socket: zmq.Socket[bytes]) -> None:
    """Configure `zmq_socket` to close an idle connection about 60 s after the remote host becomes unreachable."""
    zmq_socket.tcp_keepalive = 1
    zmq_socket.tcp_keepalive_idle = 30
    zmq_socket.tcp_keepalive_intvl = 5
    zmq_socket.tcp_keepalive_cnt = 6


class WakeupSocket:
    """A socket pair that lets other threads wake a thread that is blocked in `poller.poll`."""

    def __init__(self, poller: zmq.Poller) -> None:
        self._writer, self._reader = socket.socketpair()
        self.fd = self._reader.fileno()
        poller.register(self.fd, zmq.POLLIN)

    def notify(self) -> None:
        """Make `fd` readable, so that the poll returns."""
        self._writer.send(b"!")

    def clear(self) -> None:
        """Consume the pending notifications. This blocks if there are none, so call it only when `fd` is readable."""
        self._reader.recv(4096)

    def close(self) -> None:
        """Close both sockets."""
        self._writer.close()
        self._reader.close()
