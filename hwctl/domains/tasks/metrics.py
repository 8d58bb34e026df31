"""The measurements that nodes make in one period, and the metrics that are computed from them."""

from collections import defaultdict
from typing import Any, override

import numpy as np

from hwctl.core.jit.arrays import IntArray, RecordArray, make_record_dtype
from hwctl.core.jit.kernel import kernel
from hwctl.core.metrics import BUCKET_COUNT, Histogram, MetricSummary, Tally, get_bucket_index

_get_bucket_index = kernel(get_bucket_index)

NODE_COUNTERS = make_record_dtype(
    "arrivals served answered failed forwarded queue", "watched_s busy_s busy_squares latency_s"
)
"""The counters of one node in one period. Most fields are those of `TaskTally`.

`queue` is the number of waiting tasks at the end of the period. `watched_s` is the time during which the node counted
`arrivals`, and is zero if the node could not report.
"""
_PER_NODE_FIELDS = ("arrivals", "answered", "latency_s", "served", "busy_s", "busy_squares")


class TaskTally(Tally, frozen=True):
    """The task counts and summed times of one or more control periods. Tallies of several periods can be added.

    Each list has an element for each node, in the order of the rig. A failed task counts as a latency of `max_wait_s`.
    """

    tasks: int
    """The number of submitted tasks."""
    failed: int
    """The number of failed tasks, including those that were shed or rejected."""
    forwarded: int
    """The number of tasks that were sent to another node."""
    penalty_s: float
    """The part of the summed latencies that was charged for failed tasks."""
    arrivals: list[int]
    """The number of tasks that entered the system at each node."""
    answered: list[int]
    """The number of each node's own tasks that completed or failed, wherever they ran."""
    latency_s: list[float]
    """The sum of the latencies of the tasks in `answered`."""
    served: list[int]
    """The number of tasks that each node's workers completed."""
    busy_s: list[float]
    """The sum of the service times of the tasks in `served`."""
    busy_squares: list[float]
    """The sum of the squares of those service times."""
    latencies: Histogram
    """The histogram of all latencies, in seconds."""

    def compute_node_latencies_s(self) -> list[float | None]:
        """Return the mean latency of the tasks that arrived at each node. A node with no finished task gets None."""
        latency_sums_and_counts = zip(self.latency_s, self.answered, strict=True)
        return [
            latency_sum_s / answered_count if answered_count else None
            for latency_sum_s, answered_count in latency_sums_and_counts
        ]

    @override
    def summary(self) -> MetricSummary:
        answered_count = sum(self.answered)
        completed_count = answered_count - self.failed
        total_latency_s = sum(self.latency_s)
        node_latencies_s = [latency_s for latency_s in self.compute_node_latencies_s() if latency_s is not None]
        return {
            "tasks": self.tasks,
            "completed": completed_count,
            "failed": self.failed,
            "unfinished": self.tasks - answered_count,
            "forwarded": self.forwarded,
            "mean_latency_s": total_latency_s / answered_count if answered_count else None,
            "p99_latency_s": self.latencies.compute_quantile(0.99),
            "worst_node_latency_s": max(node_latencies_s, default=None),
            "completed_latency_s": (total_latency_s - self.penalty_s) / completed_count if completed_count else None,
        }


class MetricsCollector:
    """The counters in which a backend accumulates the measurements of one period.

    Args:
        node_count: The number of nodes.
        max_wait_s: The latency that is charged for a failed task.
    """

    def __init__(self, node_count: int, max_wait_s: float) -> None:
        self.tasks = 0
        """The number of submitted tasks."""
        self.nodes: RecordArray = np.zeros(node_count, NODE_COUNTERS)
        """A `NODE_COUNTERS` record for each node."""
        self.latency_buckets: IntArray = np.zeros(BUCKET_COUNT, np.int64)
        """The number of completed tasks in each bucket of the latency histogram."""
        self.extras: defaultdict[str, float] = defaultdict(float)
        """Domain-specific sums, by name."""
        self.handler_counters: defaultdict[str, RecordArray] = defaultdict(lambda: np.zeros(node_count, NODE_COUNTERS))
        """An array like `nodes` for each handler. Only live nodes report these."""
        self._max_wait_s = max_wait_s
        self._columns: dict[str, Any] = {
            field_name: self.nodes[field_name] for field_name in (*_PER_NODE_FIELDS, "queue")
        }

    def record_outcomes(self, outcomes: RecordArray) -> None:
        """Add `outcomes`, an array of `OUTCOME` records, to the node counters and the latency histogram."""
        _record_outcomes(outcomes, self.nodes, self.latency_buckets)

    def collect_tally(self) -> tuple[TaskTally, list[int]]:
        """End the period: collect its measurements, and reset `tasks`, `nodes` and `latency_buckets` to zero.

        Returns:
            The tally, in which a failed task counts as a latency of `max_wait_s`, and each node's queue length.
        """
        failed_count, forwarded_count, first_bucket_index, end_bucket_index = _charge_failures(
            self.nodes, self.latency_buckets, self._max_wait_s
        )
        per_node_lists = {field_name: self._columns[field_name].tolist() for field_name in _PER_NODE_FIELDS}
        latency_histogram = Histogram(
            first_bucket_index, self.latency_buckets[first_bucket_index:end_bucket_index].tolist()
        )
        penalty_s = failed_count * self._max_wait_s
        tally = TaskTally(
            self.tasks, failed_count, forwarded_count, penalty_s, **per_node_lists, latencies=latency_histogram
        )
        queue_lengths = self._columns["queue"].tolist()
        self.tasks = 0
        self.latency_buckets[first_bucket_index:end_bucket_index] = 0
        self.nodes.view(np.uint8)[:] = 0
        return tally, queue_lengths


@kernel
def _record_outcomes(outcomes: RecordArray, node_counters: RecordArray, latency_buckets: IntArray) -> None:
    for outcome in outcomes:
        counters = node_counters[outcome.node]
        counters.answered += 1
        if outcome.failed:
            counters.failed += 1
        else:
            counters.latency_s += outcome.latency_s
            latency_buckets[_get_bucket_index(outcome.latency_s)] += 1


@kernel
def _charge_failures(
    node_counters: RecordArray, latency_buckets: IntArray, max_wait_s: float
) -> tuple[int, int, int, int]:
    """Add a latency of `max_wait_s` for each failed task to its node's `latency_s` and to `latency_buckets`.

    Returns:
        The failed task count, the forwarded task count, and the start and end of the slice of non-empty buckets.
    """
    failed_count = 0
    forwarded_count = 0
    for counters in node_counters:
        counters.latency_s += counters.failed * max_wait_s
        failed_count += counters.failed
        forwarded_count += counters.forwarded
    latency_buckets[_get_bucket_index(max_wait_s)] += failed_count
    nonempty_bucket_indices = np.nonzero(latency_buckets)[0]
    if len(nonempty_bucket_indices) == 0:
        return failed_count, forwarded_count, 0, 0
    return failed_count, forwarded_count, nonempty_bucket_indices[0], nonempty_bucket_indices[-1] + 1
