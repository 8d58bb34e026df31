"""The handler that edge daemons run for generated tasks.

Daemon configs store the import path `hwctl.backends.edge.emulated:work` and the option name `service_rate`.
"""

import time


def work(relative_work: float, service_rate: float) -> None:
    """Emulate a task by sleeping for its service time. Sleeping uses no CPU, so one machine can host many nodes."""
    time.sleep(relative_work / service_rate)
