"""Termination of a child process whose parent has exited, even if the parent was killed."""

import os
import threading
from collections.abc import Callable
from time import sleep

_POLL_INTERVAL_S = 0.5
_monitored_pids: set[int] = set()


def exit_with_parent(parent_pid: int, before_exit: Callable[[], object] = lambda: None) -> None:
    """Start a thread that ends this process after its parent has exited. Later calls for that parent do nothing.

    Args:
        parent_pid: The id of the parent process.
        before_exit: A function that the thread calls first, to clean up or to give the process time to finish.
    """

    def monitor_parent() -> None:
        while os.getppid() == parent_pid:
            sleep(_POLL_INTERVAL_S)
        try:
            before_exit()
        finally:
            os._exit(1)

    if parent_pid not in _monitored_pids:
        _monitored_pids.add(parent_pid)
        threading.Thread(target=monitor_parent, name="hwctl-parent-monitor", daemon=True).start()


def kill_group_on_pipe_close(pipe_fd: int) -> None:
    """Make Linux kill this process group with SIGIO when the parent's end of the pipe `pipe_fd` closes.

    Unlike `exit_with_parent`, this needs no Python thread, so it also ends a process that hangs in native code.
    """
    import fcntl  # It does not exist on Windows.

    os.set_inheritable(pipe_fd, False)
    fcntl.fcntl(pipe_fd, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe_fd, fcntl.F_SETFL, os.O_ASYNC)
