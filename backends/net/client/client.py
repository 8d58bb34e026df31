"""The public API for submitting tasks to daemons."""

import math
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from hwctl.backends.net.client.dispatcher import DEFAULT_RETRIES
from hwctl.backends.net.client.io_thread import CONNECT_TIMEOUT_S, ClientIoThread
from hwctl.backends.net.protocol import messages
from hwctl.backends.net.protocol.errors import NodeLost
from hwctl.core.errors import InputError, format_suggestion

_CONNECT_GRACE_S = 0.5
"""The time to wait for the remaining nodes after the first connects, so that early tasks reach the chosen node."""
_MAX_RETRIES = 100
_MAX_HANDLER_NAME_LENGTH = 200
_MAX_REPORTED_NODES = 10


class Client:
    """A connection to a cluster of daemons, through which a program submits tasks.

    Threads may share a client, but a forked process needs its own. Callbacks of futures run on the client's I/O thread,
    so they must not wait for another task.

    At the end of a `with` block, the client waits for all tasks and then closes. If the block raises an exception, the
    client closes without waiting.

    Args:
        config: The path of the `client.toml` that `hwctl deploy` wrote.
        node: The node to send tasks to. The other nodes receive them while it is unavailable. With the default, None,
            tasks go to the first node in `config`, and also to the others when its flow control window is full.
        connect_s: The time in seconds that the constructor waits for a connection, and that a task waits for an
            available node. The default is 10.
        retries: The default for `retries` of `submit`, from 0 to 100. The default is 2.
        timeout_s: The default for `timeout_s` of `submit`, in seconds. The default, None, is no timeout.

    Raises:
        InputError: `config` or its key file is missing or invalid, `node` is unknown, or `retries` or `timeout_s` is
            out of range.
        NodeLost: No node accepted a connection within `connect_s`. The message gives the cause for up to 10 nodes.
    """

    nodes: list[str]
    """The names of all nodes in the config."""
    node: str | None
    """The default node for `submit`, or None if the client chooses one."""

    def __init__(
        self,
        config: str | os.PathLike[str],
        node: str | None = None,
        connect_s: float = CONNECT_TIMEOUT_S,
        *,
        retries: int = DEFAULT_RETRIES,
        timeout_s: float | None = None,
    ) -> None:
        self._retries = retries
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        _validate_limits(self._retries, self._timeout_s)
        self._io_thread = ClientIoThread.from_config(Path(config), connect_s)
        self._pid = os.getpid()
        self.nodes = list(self._io_thread.connections)
        self.node = node
        try:
            if node is not None:
                self._validate_node(node)
            self._wait_for_connection(connect_s)
        except BaseException:
            self._io_thread.close()
            raise

    def submit(
        self,
        handler: str,
        payload: Any = None,
        *,
        node: str | None = None,
        retries: int | None = None,
        timeout_s: float | None = None,
        block: bool = True,
    ) -> Future[Any]:
        """Submit a task that calls a handler with `payload` on a node of the cluster.

        Args:
            handler: The name of a handler in the daemons' config.
            payload: The argument of the handler: None (the default), bytes, strings, numbers, lists or dicts, of at
                most 32 MB when encoded. A tuple or a NumPy array arrives as a list.
            node: The node to send the task to. The default is the client's `node`.
            retries: The number of times, from 0 to 100, that the task may be sent again after its node is lost or its
                worker is killed. With 0, it is executed at most once. The default is the client's `retries`.
            timeout_s: The maximum time in seconds from this call to the response. The default is the client's
                `timeout_s`.
            block: Whether to wait, for up to `timeout_s`, while the flow control window is full. The default is true.
                If it is false, if that wait times out, or in a callback, the future fails with `Overloaded`.

        Returns:
            A future that completes exactly once, with the handler's result or with a `TaskError`. Cancelling it removes
            the task from its queue, but does not interrupt a running handler.

        Raises:
            TypeError: `handler` is not a string, or `payload` is not serialisable.
            ValueError: `handler` is not a valid name, or `payload` exceeds 32 MB.
            OverflowError: `payload` contains an integer that does not fit in 64 bits.
            InputError: `node` is unknown, or `retries` or `timeout_s` is out of range.
            RuntimeError: The client is closed, or was created in another process.
        """
        if not isinstance(handler, str):
            raise TypeError("handler must be the name of a handler in the daemon's config; functions are never sent")
        if len(handler) > _MAX_HANDLER_NAME_LENGTH or not handler.isprintable():
            raise ValueError(f"{handler[:40]!r} is not a valid handler name")
        if os.getpid() != self._pid:
            raise RuntimeError("a client cannot be used after a fork; create one in each process")
        if retries is None:
            retries = self._retries
        if timeout_s is None:
            timeout_s = self._timeout_s
        _validate_limits(retries, timeout_s)
        if node is None:
            node = self.node
        else:
            self._validate_node(node)
        encoded_payload = messages.encode_payload(payload, "payload")
        return self._io_thread.submit_task(node, handler, encoded_payload, block, retries, timeout_s)

    def close(self, wait: bool = True) -> None:
        """Disconnect from all nodes. Tasks that are still pending then fail with `NodeLost`.

        Args:
            wait: Whether to wait first until every task has completed. The default is true. It is ignored in a
                callback of a future.
        """
        try:
            if wait and not self._io_thread.is_current_thread:
                self._io_thread.wait_until(lambda: self._io_thread.is_idle)
        finally:
            self._io_thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(wait=error_type is None)

    def _validate_node(self, node_name: str) -> None:
        if node_name not in self._io_thread.connections:
            raise InputError(f'unknown node "{node_name}"; {format_suggestion(str(node_name), self.nodes)}')

    def _wait_for_connection(self, timeout_s: float) -> None:
        """Wait until at least one node is connected. Raise `NodeLost` if none connects within `timeout_s`."""
        io_thread = self._io_thread
        default_connection = io_thread.connections[self.node or self.nodes[0]]
        # A refusal is a configuration error, so it ends the wait. Tasks can be routed around a node that is down.
        io_thread.wait_until(lambda: bool(io_thread.heartbeats) or default_connection.is_refused, timeout_s)
        io_thread.wait_for_nodes(self.nodes, min(_CONNECT_GRACE_S, timeout_s))
        if not io_thread.heartbeats:
            sorted_connections = sorted(
                io_thread.connections.values(), key=lambda connection: not connection.is_refused
            )
            raise NodeLost(
                "\n".join(connection.error_message for connection in sorted_connections[:_MAX_REPORTED_NODES])
            )


def _validate_limits(max_retries: int, timeout_s: float) -> None:
    if type(max_retries) is not int or not 0 <= max_retries <= _MAX_RETRIES:
        raise InputError(f"retries is {max_retries!r}; expected an integer from 0 to {_MAX_RETRIES}")
    if not timeout_s > 0:
        raise InputError(f"timeout_s is {timeout_s!r}; expected a positive number of seconds")
