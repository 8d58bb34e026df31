"""The base class for workloads. A workload's payloads go to the backend, and agents never see them."""


class Workload:
    """The base class for the source of the tasks, circuits or bytes that a backend processes.

    Each domain's subclass defines how the backend gets payloads and returns results.
    """

    def reset(self, seed: int) -> None:
        """Restart the workload from time zero. The default implementation does nothing.

        Args:
            seed: The seed for the workload's random number generators.
        """

    @property
    def finite(self) -> bool:
        """Whether the workload ends. If so, a run lasts until it is `exhausted`, unless the caller sets a limit."""
        return False

    @property
    def exhausted(self) -> bool:
        """Whether no work remains, which ends the run."""
        return False
