"""The interface of a backend whose nodes are deployed as daemons, for `hwctl deploy` and `hwctl status`."""

from collections.abc import Generator
from pathlib import Path
from typing import Protocol, runtime_checkable

from msgspec import Struct


class NodeStatus(Struct, frozen=True):
    """The state and recent metrics of one deployed daemon. A metric is None if it is unavailable."""

    id: str
    """The node's id in the rig."""
    state: str
    """One of "ready", "loading", "draining", "down" and "refused"."""
    problem: str | None = None
    """The error or warning message for the node, or None if it is healthy."""
    handlers: list[str] = []
    """The names of the node's task handlers."""
    plan: str | None = None
    """A description of the node's active routing plan or offloading policy."""
    queue: int | None = None
    """The number of tasks in the node's queue."""
    arrivals_per_s: float | None = None
    """The rate at which clients submit tasks to this node."""
    served_per_s: float | None = None
    """The rate at which this node executes tasks."""
    failed_per_s: float | None = None
    """The failure rate of the tasks that clients submitted to this node."""
    utilisation: float | None = None
    """The fraction of time that the node's workers were busy."""
    mean_latency_s: float | None = None
    """The mean latency of the tasks that clients submitted to this node."""
    p99_latency_s: float | None = None
    """The 99th percentile latency of the tasks that clients submitted to this node."""


@runtime_checkable
class Deployer(Protocol):
    """A backend that can write the files for running its nodes as daemons. `hwctl deploy` requires this."""

    def deploy(self, out: Path | None, force: bool) -> Path:
        """Write the keys, configuration files and systemd units for the rig's nodes.

        Args:
            out: The output directory, or None for the rig's deployment directory.
            force: Whether to overwrite files that the user has edited.

        Returns:
            The directory that contains the files.
        """


@runtime_checkable
class NodeMonitor(Protocol):
    """A backend that can report the live status of its deployed nodes. `hwctl status` requires this."""

    def watch(self) -> Generator[list[NodeStatus]]:
        """Monitor the deployed nodes without changing their state.

        Returns:
            An infinite generator that yields the status of every node about once per second.
        """
