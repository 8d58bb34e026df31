"""The measurements and metrics that a mesh adds to those of the edge domain."""

from typing import override

from hwctl.core.metrics import MetricSummary
from hwctl.domains.tasks.metrics import TaskTally

EXTRA_COUNTERS = (
    "energy_j",
    "retries",
    "gossiped",
    "dropped",
    "task_bytes",
    "handled",
    "links",
    "link_s_per_byte",
    "link_delay_s",
)
"""The fields of `MeshTally` that backends accumulate in `MetricsCollector.extras`."""


class MeshTally(TaskTally, frozen=True):
    """A `TaskTally` with a mesh's additional sums: energy, retries, gossip traffic, link costs and late tasks."""

    energy_j: float
    """The energy of computation and transmission. It comes from the rig's model on every backend."""
    retries: float
    """The number of times that a task was assigned again after a failed attempt."""
    gossiped: float
    """The number of gossip records that devices received."""
    dropped: float
    """The number of malformed or oversized messages that live peers dropped."""
    task_bytes: float
    """The total size of the tasks that arrived at live peers."""
    handled: float
    """The number of tasks that arrived at live peers for the user's handlers, not the emulated one."""
    links: float
    """The number of samples of real links' costs."""
    link_s_per_byte: float
    """The sum of the transmission times per byte over those samples."""
    link_delay_s: float
    """The sum of the round-trip delays over those samples."""
    late: int
    """The number of tasks that failed or exceeded `deadline_s`."""
    device_s: float
    """The elapsed time, summed over the devices that were up."""

    @override
    def summary(self) -> MetricSummary:
        answered_count = sum(self.answered)
        completed_count = answered_count - self.failed
        device_latencies_s = [latency_s for latency_s in self.compute_node_latencies_s() if latency_s]
        return super().summary() | {
            "energy_per_task_j": self.energy_j / completed_count if completed_count > 0 else None,
            "fairness": _compute_jain_index(device_latencies_s) if device_latencies_s else None,
            "late_fraction": self.late / answered_count if answered_count else None,
            "retries": int(self.retries),
            "gossip_records_per_s": self.gossiped / self.device_s if self.device_s else None,
            "dropped_messages": int(self.dropped),
        }


def _compute_jain_index(values: list[float]) -> float:
    return sum(values) ** 2 / (len(values) * sum(value**2 for value in values))
