"""Flow control: limits on the number and the total size of outstanding tasks."""

from hwctl.backends.net.protocol.messages import TASK_OVERHEAD_BYTES

WINDOW_TASKS = 4096
"""The maximum number of tasks that a client or a daemon has outstanding on one connection."""
WINDOW_BYTES = 8_000_000
"""The maximum total size of the outstanding tasks on one connection. A single task may exceed it."""


class FlowControlWindow:
    """A limit on the number and the total size of outstanding tasks."""

    def __init__(self, max_bytes: int = WINDOW_BYTES, max_tasks: float = WINDOW_TASKS) -> None:
        self.task_count = 0
        self._used_bytes = 0
        self._max_bytes = max_bytes
        self._max_tasks = max_tasks

    def has_capacity(self, size_bytes: int) -> bool:
        """Return whether one more task of `size_bytes` is within the limits. An empty window accepts any size."""
        if not self.task_count:
            return True
        required_bytes = self._used_bytes + size_bytes + TASK_OVERHEAD_BYTES
        return self.task_count < self._max_tasks and required_bytes <= self._max_bytes

    def try_acquire(self, size_bytes: int) -> bool:
        """Reserve capacity for one task whose payload is `size_bytes` long. Return False if the window is too full."""
        if not self.has_capacity(size_bytes):
            return False
        self.task_count += 1
        self._used_bytes += size_bytes + TASK_OVERHEAD_BYTES
        return True

    def release(self, size_bytes: int) -> None:
        """Release one task's capacity. `size_bytes` must equal the value that was passed to `try_acquire`."""
        self.task_count -= 1
        self._used_bytes -= size_bytes + TASK_OVERHEAD_BYTES
