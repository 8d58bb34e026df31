"""Five virtual hosts with fakes of `ssh`, `sudo` and `systemctl`, which support the commands in docs/deploy.md.

Each host has a directory that replaces /opt/hwctl.

When run as a program, this module is the fake `systemctl`. It starts a unit's command with the unit's working directory
and credential, and waits for the READY=1 notification. It ignores the unit's sandbox settings.
"""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.network_namespaces import create_virtual_network

PROJECT_ROOT = Path(__file__).parents[2]
SSH_SCRIPT = """#!/bin/bash
export HOST_ROOT={directory}/$1
mkdir -p "$HOST_ROOT" && cd "$HOST_ROOT"
exec setsid -w ip netns exec {namespace_prefix}"$1" bash -ec "${{2//\\/opt\\/hwctl/$HOST_ROOT}}"
"""
SUDO_SCRIPT = """#!/bin/bash
exec "$@"
"""
SYSTEMCTL_SCRIPT = f"""#!/bin/bash
PYTHONPATH={PROJECT_ROOT} exec {sys.executable} -m tests.support.fake_ssh_hosts "$@"
"""


@contextmanager
def create_fake_ssh_hosts(monkeypatch):
    """Create the virtual hosts pi1 to pi5, and put the fake `ssh`, `sudo` and `systemctl` on PATH."""
    hosts_directory = Path("machines").resolve()
    hosts_directory.mkdir()
    with create_virtual_network(["pi1", "pi2", "pi3", "pi4", "pi5"]) as network:
        scripts = {
            "ssh": SSH_SCRIPT.format(directory=hosts_directory, namespace_prefix=network.namespace_prefix),
            "sudo": SUDO_SCRIPT,
            "systemctl": SYSTEMCTL_SCRIPT,
        }
        for command_name, script in scripts.items():
            (hosts_directory / command_name).write_text(script)
            (hosts_directory / command_name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{hosts_directory}:{os.environ['PATH']}")
        yield


def stop_service(host_root):
    """Send SIGTERM to a host's daemon, if it has one, and wait for it to exit. `host_root` is the host's directory."""
    pid_path = host_root / "pid"
    if not pid_path.exists():
        return
    daemon = psutil.Process(int(pid_path.read_text()))
    daemon.send_signal(signal.SIGTERM)
    while daemon.is_running() and daemon.status() != psutil.STATUS_ZOMBIE:
        psutil.wait_procs([daemon], 0.1)


def start_service(host_root):
    """Start a fake host's daemon as systemd would, and wait until the daemon reports READY=1.

    `host_root` is the host's directory. Its file `enabled` contains the systemd unit to start.
    """
    unit_text = (host_root / "enabled").read_text().replace("/opt/hwctl", str(host_root))
    directives = dict(line.split("=", 1) for line in unit_text.splitlines() if "=" in line)
    for credential_name, credential_path in re.findall(r"^LoadCredential=(.+?):(.+)$", unit_text, re.MULTILINE):
        (host_root / credential_name).write_bytes(Path(credential_path).read_bytes())
    command = shlex.split(directives["ExecStart"].replace("${CREDENTIALS_DIRECTORY}", str(host_root)))
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket,
        (host_root / "journal").open("a") as journal_file,
    ):
        notify_socket.bind(f"\0{os.getpid()}")
        notify_socket.settimeout(60)
        environment = os.environ | {"NOTIFY_SOCKET": f"@{os.getpid()}"}
        daemon = subprocess.Popen(
            command, cwd=directives["WorkingDirectory"], env=environment, stdout=journal_file, stderr=journal_file
        )
        (host_root / "pid").write_text(str(daemon.pid))
        while b"READY=1" not in notify_socket.recv(1000):
            assert daemon.poll() is None


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["enable", unit_path]:
            Path(os.environ["HOST_ROOT"], "enabled").write_text(Path(unit_path).read_text())
        case ["restart", "hwctl"]:
            stop_service(Path(os.environ["HOST_ROOT"]))
            start_service(Path(os.environ["HOST_ROOT"]))
        case _:
            sys.exit(f"the fake systemctl does not support the arguments {sys.argv[1:]}")
