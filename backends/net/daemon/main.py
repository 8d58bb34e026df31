"""The daemon process: one poll loop that connects a node's state machine to its sockets and workers."""

import logging
import math
import signal
from contextlib import closing
from pathlib import Path
from time import monotonic

import zmq

from hwctl.backends.net.config import DaemonConfig, read_config
from hwctl.backends.net.daemon.node_metrics import InstrumentedNode
from hwctl.backends.net.daemon.watchdog import Watchdog
from hwctl.backends.net.daemon.worker_pool import WorkerPool
from hwctl.backends.net.keys import read_key_pair
from hwctl.backends.net.protocol.messages import PROTOCOL_VERSION
from hwctl.backends.net.transport.sockets import POLL_TIMEOUT_S, Context, create_context
from hwctl.backends.net.transport.zmq_client import ZmqClientConnection
from hwctl.backends.net.transport.zmq_server import ZmqServer
from hwctl.core import registry
from hwctl.core.errors import ActionError, FileError, InputError
from hwctl.core.support.signals import TERMINATION_SIGNALS

log = logging.getLogger(__name__)
_STDIN_FD = 0
_LINGER_S = 0.25
"""The time that a drained daemon keeps running, in order to deliver its last responses and reject late tasks."""


class Daemon:
    """The server process of one node.

    Args:
        config_path: The path of the node's `daemon.toml`.
        attached: Whether to exit as soon as standard input closes.
        key_file: The path of the secret key file. The default is the config's `key_file`.
        directory: The directory that paths in the config are relative to. The default is the parent of `config_path`.

    Raises:
        InputError: The config or the key file is missing or invalid.
    """

    def __init__(
        self, config_path: Path, attached: bool = False, key_file: Path | None = None, directory: Path | None = None
    ) -> None:
        self._config_path = config_path
        self._directory = directory or config_path.parent
        self._is_attached = attached
        self._config = read_config(config_path, DaemonConfig)
        self._keys = read_key_pair(key_file or self._directory / self._config.key_file)
        try:
            node_class = registry.load_plugin("daemon", self._config.domain)
            self._node: InstrumentedNode = node_class(self._config, monotonic())
        except (InputError, ActionError) as error:
            raise FileError(config_path, str(error)) from None
        self._poller = zmq.Poller()
        self._signal_count = 0
        self._exit_due_s = math.inf
        self._drain_deadline_s = math.inf

    def run(self) -> None:
        """Serve requests until a termination signal arrives, and then finish the accepted tasks before returning.

        The daemon returns without finishing its tasks in these cases:

        - A second termination signal arrives.
        - The config's `drain_s` has elapsed since the first signal.
        - The daemon was created with `attached`, and its standard input closes.
        """
        for signal_number in TERMINATION_SIGNALS:
            ignores_sighup = signal_number == signal.SIGHUP and signal.getsignal(signal_number) == signal.SIG_IGN
            if not ignores_sighup:  # A daemon that was started with nohup keeps ignoring SIGHUP.
                signal.signal(signal_number, self._count_signal)
        if self._is_attached:
            self._poller.register(_STDIN_FD, zmq.POLLIN)
        context = create_context(len(self._config.peers))
        try:
            with closing(WorkerPool(self._node, self._poller, self._config_path, self._directory)) as pool:
                self._run_poll_loop(context, pool)
        finally:
            context.destroy(linger=100)
        log.info("stopped")

    def _run_poll_loop(self, context: Context, pool: WorkerPool) -> None:
        config = self._config
        node = self._node
        poller = self._poller
        server = ZmqServer(context, poller, config.listen, self._keys, config.authorised_keys)
        peer_connections = {
            peer_id: ZmqClientConnection(context, poller, peer_id, peer_config, self._keys, node, monotonic())
            for peer_id, peer_config in config.peers.items()
        }
        log.info(
            '"%s" is listening on %s with protocol %d; handlers: %s',
            config.id,
            config.listen,
            PROTOCOL_VERSION,
            ", ".join(config.handlers) or "none",
        )
        watchdog = Watchdog(node, monotonic())
        next_timer_s = 0.0
        while True:
            poll_timeout_s = min(max(next_timer_s - monotonic(), 0), POLL_TIMEOUT_S)
            ready_sockets: dict[object, int] = dict(poller.poll(math.ceil(1000 * poll_timeout_s)))
            now_s = monotonic()
            if self._is_attached and _STDIN_FD in ready_sockets:
                return
            if self._signal_count and self._advance_drain(now_s):
                return
            pool.process_events(ready_sockets, now_s)
            for sender, request in server.receive_requests(ready_sockets, now_s):
                node.handle_request(sender, request, now_s)
            for connection in peer_connections.values():
                connection.process_events(ready_sockets, now_s)
            node_timer_s = node.process_timers(now_s)
            worker_deadline_s = pool.dispatch_jobs(now_s)
            next_timer_s = min(node_timer_s, worker_deadline_s)
            node.flush_messages(server, peer_connections, now_s)
            watchdog.process_timers(now_s)

    def _advance_drain(self, now_s: float) -> bool:
        """Start or continue the graceful shutdown. Return True when the daemon should exit."""
        node = self._node
        if node.state != "draining":
            drain_s = self._config.drain_s
            log.info("draining: rejecting new tasks, and finishing %d tasks within %g s", len(node.task_queue), drain_s)
            node.start_drain(now_s)
            self._drain_deadline_s = now_s + drain_s
        if node.is_idle and not node.task_queue.unsent_bytes:
            self._exit_due_s = min(self._exit_due_s, now_s + _LINGER_S)
            return now_s >= self._exit_due_s
        self._exit_due_s = math.inf
        if self._signal_count > 1 or now_s > self._drain_deadline_s:
            log.warning("exiting with unfinished tasks; their clients will retry them on other nodes")
            return True
        return False

    def _count_signal(self, *_: object) -> None:
        self._signal_count += 1
