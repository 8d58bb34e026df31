"""Collection of the daemons' cumulative counters, and their conversion to per-step measurements."""

from concurrent.futures import wait

import msgspec
from msgspec.structs import asdict, replace

from hwctl.backends.net.client.io_thread import ClientIoThread
from hwctl.backends.net.daemon.node_metrics import HandlerCounters, NodeCounters, NodeReport, ReportRequest
from hwctl.backends.net.protocol.errors import NodeLost
from hwctl.core.errors import BackendError
from hwctl.core.jit.arrays import RecordArray
from hwctl.domains.tasks.metrics import MetricsCollector

REPORT_TIMEOUT_S = 1.0
"""The time to wait for the daemons' reports. A node that takes longer counts as down for that step."""


def request_reports(io_thread: ClientIoThread) -> dict[str, NodeReport]:
    """Request a report from every daemon.

    Args:
        io_thread: The I/O thread that holds the connections to the daemons.

    Returns:
        The reports by node name, without the nodes that are down or do not respond within `REPORT_TIMEOUT_S`.

    Raises:
        BackendError: A daemon rejected the request.
    """
    futures_by_node_id = {
        node_id: io_thread.send_command(node_id, ReportRequest()) for node_id in io_thread.connections
    }
    done_futures = wait(futures_by_node_id.values(), REPORT_TIMEOUT_S).done
    reports_by_node_id = {}
    for node_id, future in futures_by_node_id.items():
        if future not in done_futures:
            continue
        error = future.exception()
        if error is None:
            reports_by_node_id[node_id] = msgspec.convert(future.result(), NodeReport)
        elif not isinstance(error, NodeLost):
            raise BackendError(str(error))
    return reports_by_node_id


class ReportAccumulator:
    """An adapter that feeds the daemons' reports into a `MetricsCollector`.

    A report's counters are cumulative, so the adapter adds only their change since the same daemon's previous report.
    """

    def __init__(self, collector: MetricsCollector) -> None:
        self._collector = collector
        self.latest_reports: dict[int, NodeReport] = {}
        """The latest report by node index."""

    def add_report(self, node_index: int, report: NodeReport) -> None:
        """Update the collector with the change in a node's counters since that node's previous report.

        - A node's first report is the baseline for its counters. Only the client tasks that are still pending are added
          to the collector's task count.
        - If `report.boot_id` has changed, the daemon has restarted. `mark_dead` is then called, and the change is
          measured from zero.
        """
        collector = self._collector
        previous_report = self.latest_reports.get(node_index)
        if previous_report is None:  # Of the tasks that arrived before the run, only the pending ones belong to it.
            previous_report = replace(report, accepted_count=report.counters.answered)
        elif previous_report.boot_id != report.boot_id:
            # The daemon has restarted, and its counters began again at zero.
            self.mark_dead(node_index)
            previous_report = replace(
                report,
                counters=NodeCounters(),
                handler_counters={},
                accepted_count=0,
                latency_buckets={},
                extra_counters={},
            )
        _add_difference(collector.nodes[node_index], report.counters, previous_report.counters)
        for handler_name, counters in report.handler_counters.items():
            previous_counters = previous_report.handler_counters.get(handler_name, HandlerCounters())
            _add_difference(collector.handler_counters[handler_name][node_index], counters, previous_counters)
        for bucket_index, task_count in report.latency_buckets.items():
            collector.latency_buckets[bucket_index] += task_count - previous_report.latency_buckets.get(bucket_index, 0)
        for counter_name, counter_value in report.extra_counters.items():
            collector.extras[counter_name] += counter_value - previous_report.extra_counters.get(counter_name, 0)
        collector.tasks += report.accepted_count - previous_report.accepted_count
        collector.nodes["queue"][node_index] = report.queue_length
        self.latest_reports[node_index] = report

    def mark_unreachable(self, node_index: int) -> None:
        """Subtract an unreachable node's unanswered client tasks from the collector's task count.

        A client may retry those tasks on another node, which would count them twice. Each task is added back when a
        node next reports it.
        """
        if report := self.latest_reports.get(node_index):
            self._collector.tasks -= report.accepted_count - report.counters.answered
            self.latest_reports[node_index] = replace(report, accepted_count=report.counters.answered)

    def mark_dead(self, node_index: int) -> None:
        """Update the collector for the unanswered client tasks that a node lost when its daemon died or restarted.

        A task that its client cannot retry is counted as failed. A task that its client can retry is subtracted from
        the collector's task count, because the node that accepts the retry counts it again.
        """
        self.mark_unreachable(node_index)
        if report := self.latest_reports.get(node_index):
            self._collector.tasks += report.non_retryable_count
            self._collector.nodes["answered"][node_index] += report.non_retryable_count
            self._collector.nodes["failed"][node_index] += report.non_retryable_count
            self.latest_reports[node_index] = replace(report, non_retryable_count=0)


def _add_difference(
    target_record: RecordArray, current_counters: HandlerCounters, previous_counters: HandlerCounters
) -> None:
    for counter_name, counter_value in asdict(current_counters).items():
        target_record[counter_name] += counter_value - getattr(previous_counters, counter_name)
