"""The handler that mesh peers run for generated tasks.

Daemon configs store the import path `hwctl.backends.mesh.emulated:work` and the option name `cpu_hz`.
"""

import time


def work(payload: tuple[float, float, bytes], cpu_hz: float) -> None:
    """Emulate a task by sleeping for `cycles / cpu_hz` seconds, which uses no CPU.

    Args:
        payload: The tuple `(cycles, size_bytes, padding)`. `cycles` is the number of CPU cycles that the task needs.
            `size_bytes` and `padding` affect only the task's transmission time.
        cpu_hz: The clock frequency of the emulated worker.
    """
    cycle_count = payload[0]
    time.sleep(cycle_count / cpu_hz)
