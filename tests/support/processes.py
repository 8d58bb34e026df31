"""Helpers that run subprocesses and wait for their effects."""

import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil


def run_hwctl(*arguments, expected_status=0):
    """Run `hwctl` with `arguments`, assert that it exits with `expected_status`, and return the completed process."""
    process = subprocess.run(["hwctl", *map(str, arguments)], capture_output=True, text=True, timeout=200, check=False)
    assert process.returncode == expected_status, process.stderr
    return process


@contextmanager
def start_process(*command, **popen_options):
    """Start `command`, yield its `Popen`, and kill the process when the block exits."""
    with subprocess.Popen(list(map(str, command)), text=True, **popen_options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, timeout_s=60):
    """Poll `condition` until it returns a true value, and return that value. Fail the test after `timeout_s`."""
    deadline_s = time.monotonic() + timeout_s
    while not (condition_result := condition()):
        assert time.monotonic() < deadline_s, f"the condition was still false after {timeout_s} s"
        time.sleep(0.02)
    return condition_result


def is_running(process):
    """Return whether a `psutil.Process` still exists and is not a zombie."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def find_free_addresses(count):
    """Return `count` distinct loopback addresses, as `host:port`, whose ports are unused."""
    with ExitStack() as stack:
        listening_sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return ["{}:{}".format(*listener.getsockname()) for listener in listening_sockets]
