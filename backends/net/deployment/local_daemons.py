"""Daemon processes on the local machine. They exit when their parent process exits or is killed."""

import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hwctl.backends.net.deployment.deployment import Deployment
from hwctl.backends.net.deployment.exit_report import ExitReport
from hwctl.core.errors import BackendError, FileError, InputError
from hwctl.core.support import files

MAX_PROCESSES = 400
"""The maximum total number of local daemons and workers."""
_EXIT_TIMEOUT_S = 5


class LocalDaemons:
    """A set of daemon processes on this machine, one per node, with reserved ports and a temporary config directory."""

    def __init__(self, nodes: Iterable[str]) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="hwctl-")
        self.deployment = Deployment(Path(self._temporary_directory.name))
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._port_reservations = {node_id: _reserve_port() for node_id in nodes}
        self.addresses = {
            node_id: "{}:{}".format(*reservation_socket.getsockname())
            for node_id, reservation_socket in self._port_reservations.items()
        }

    def start_daemon(self, node: str) -> None:
        """Start a node's daemon as a subprocess. Call `deployment.write` first to create its config file."""
        if sys.platform != "linux":  # Other systems do not let the daemon bind a reserved port.
            self._port_reservations[node].close()
        config_path = self.deployment.get_daemon_config_path(node)
        command = [sys.executable, "-P", "-m", "hwctl", "daemon", "--attached", str(config_path)]
        command += ["--exit-report", str(self._get_report_path(node))]
        with self._get_log_path(node).open("ab") as log_file:
            self._processes[node] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log_file, stderr=log_file, start_new_session=True
            )

    def kill_daemon(self, node: str) -> None:
        """Kill the daemon of `node`, and wait for it to exit."""
        with self._processes.pop(node) as process:
            process.kill()

    def raise_if_exited(self, rig_path: Path) -> None:
        """If any daemon has exited, raise the error that terminated it.

        Raises:
            FileError: The daemon's config is invalid. The error names `rig_path`, from which the config was generated.
            InputError: The daemon reported any other invalid input.
            BackendError: The daemon exited for another reason.
        """
        for node_id, process in self._processes.items():
            if process.poll() is None:
                continue
            exit_report = self._read_exit_report(node_id)
            if exit_report.is_config_error:
                raise FileError(rig_path, exit_report.message)
            if exit_report.is_input_error:
                raise InputError(exit_report.message)
            raise BackendError(
                f'the daemon of node "{node_id}" exited with status {process.returncode}: {exit_report.message}'
            )

    def close(self) -> None:
        """Stop all daemons, release their ports and delete the deployment directory."""
        for process in self._processes.values():
            assert process.stdin
            process.stdin.close()  # An attached daemon exits at the end of its standard input.
        for node_id, process in list(self._processes.items()):
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_TIMEOUT_S)
            self.kill_daemon(node_id)
        for reservation_socket in self._port_reservations.values():
            reservation_socket.close()
        self._temporary_directory.cleanup()

    def _read_exit_report(self, node_id: str) -> ExitReport:
        report_path = self._get_report_path(node_id)
        if report_path.exists():
            return files.read_json(report_path, ExitReport)
        # A daemon that crashed or was killed has written no report.
        log_text = self._get_log_path(node_id).read_text(errors="replace")
        _, _, last_log_line = log_text.strip().rpartition("\n")
        return ExitReport(last_log_line, is_input_error=False)

    def _get_report_path(self, node_id: str) -> Path:
        return self.deployment.get_daemon_config_path(node_id).with_name("exit.json")

    def _get_log_path(self, node_id: str) -> Path:
        return self.deployment.get_daemon_config_path(node_id).with_name("daemon.log")


def _reserve_port() -> socket.socket:
    """Reserve a free loopback port for a daemon by binding a socket to it without listening, and return the socket."""
    # A daemon can still bind the port, but the kernel does not assign it to an outgoing connection.
    reservation_socket = socket.socket()
    reservation_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation_socket.bind(("127.0.0.1", 0))
    return reservation_socket
