"""The liveness reporting of a daemon: notifications to systemd (see sd_notify(3)), and a periodic log summary."""

import logging
import os
import socket
from contextlib import suppress
from copy import copy

from hwctl.backends.net.daemon.node_metrics import InstrumentedNode

log = logging.getLogger(__name__)
SUMMARY_INTERVAL_S = 60.0
_NOTIFY_INTERVAL_S = 0.5


class Watchdog:
    """A periodic reporter of a daemon's liveness and status to systemd.

    It also logs the node's task counts once per minute, unless no task arrived or ran in that minute.
    """

    def __init__(self, node: InstrumentedNode, now_s: float) -> None:
        self._node = node
        self._previous_counters = copy(node.counters)
        self._summary_due_s = now_s + SUMMARY_INTERVAL_S
        self._notify_due_s = now_s
        self._notify_address = os.environ.pop("NOTIFY_SOCKET", "")  # The workers must not inherit this variable.
        if self._notify_address.startswith("@"):  # The socket is in the abstract namespace.
            self._notify_address = "\0" + self._notify_address.removeprefix("@")

    def process_timers(self, now_s: float) -> None:
        """Send the systemd notification and log the summary of task counts, if either is due.

        Notifications require `NOTIFY_SOCKET` to be set. The summary is skipped if no task arrived or ran.
        """
        if self._notify_address and now_s >= self._notify_due_s:
            self._notify_due_s = now_s + _NOTIFY_INTERVAL_S
            self._notify_systemd()
        if now_s >= self._summary_due_s:
            self._summary_due_s = now_s + SUMMARY_INTERVAL_S
            self._log_summary()

    def _notify_systemd(self) -> None:
        node = self._node
        status_text = f"{node.state}; {node.counters.served:,} tasks run, {node.task_queue.queue_length:,} waiting"
        notification = f"WATCHDOG=1\nSTATUS={status_text}"
        if node.state == "ready":  # `systemctl restart` therefore waits until the handlers have loaded.
            notification = f"READY=1\n{notification}"
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
            notify_socket.sendto(notification.encode(), socket.MSG_DONTWAIT, self._notify_address)

    def _log_summary(self) -> None:
        previous_counters = self._previous_counters
        current_counters = copy(self._node.counters)
        self._previous_counters = current_counters
        arrival_count = current_counters.arrivals - previous_counters.arrivals
        served_count = current_counters.served - previous_counters.served
        if arrival_count or served_count:
            log.info(
                "in the last minute, %d tasks arrived, %d were forwarded, %d ran locally and %d failed; %d are queued",
                arrival_count,
                current_counters.forwarded - previous_counters.forwarded,
                served_count,
                current_counters.failed - previous_counters.failed,
                self._node.task_queue.queue_length,
            )
