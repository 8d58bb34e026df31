"""The live status of deployed daemons, for `hwctl status`."""

from collections import Counter, deque
from collections.abc import Iterator
from time import sleep

from msgspec.structs import replace

from hwctl.backends.controller.report_collector import request_reports
from hwctl.backends.net.client.io_thread import ClientIoThread
from hwctl.backends.net.daemon.node_metrics import NodeReport
from hwctl.backends.net.protocol.client_connection import ClientConnection
from hwctl.core.metrics import BUCKET_COUNT, Histogram
from hwctl.domains.tasks.deployment import NodeStatus

UPDATE_INTERVAL_S = 1.0
_HISTORY_LENGTH = 10
"""The maximum number of recent reports over which rates and latencies are computed."""


def watch_nodes(io_thread: ClientIoThread) -> Iterator[list[NodeStatus]]:
    """Yield a list with the status of every node, once per `UPDATE_INTERVAL_S`, indefinitely."""
    report_history = deque([request_reports(io_thread)], _HISTORY_LENGTH)
    while True:
        sleep(UPDATE_INTERVAL_S)
        latest_reports = request_reports(io_thread)
        report_history.append(latest_reports)
        statuses = []
        for node_id, connection in io_thread.connections.items():
            if latest_report := latest_reports.get(node_id):
                node_reports = (reports[node_id] for reports in report_history if node_id in reports)
                earliest_report = next(report for report in node_reports if report.boot_id == latest_report.boot_id)
                statuses.append(_build_node_status(node_id, earliest_report, latest_report))
            else:
                statuses.append(_build_unreachable_status(node_id, connection))
        yield statuses


def _build_unreachable_status(node_id: str, connection: ClientConnection) -> NodeStatus:
    error_message = f'node "{node_id}" did not report in time' if connection.is_up else connection.error_message
    return NodeStatus(node_id, "refused" if connection.is_refused else "down", error_message)


def _build_node_status(node_id: str, earliest_report: NodeReport, latest_report: NodeReport) -> NodeStatus:
    """Return a node's status. Rates and latencies cover the time from `earliest_report` to `latest_report`."""
    warning_descriptions = [
        f'cannot reach "{peer_id}"' for peer_id, delay_s in latest_report.peer_delays_s.items() if delay_s is None
    ]
    warning_descriptions += [
        f'its handler "{handler_name}" raises repeatedly' for handler_name in latest_report.failing_handlers
    ]
    warning_message = f'node "{node_id}": {"; ".join(warning_descriptions)}' if warning_descriptions else None
    status = NodeStatus(
        node_id,
        latest_report.state,
        warning_message,
        latest_report.handlers,
        latest_report.active_policy,
        latest_report.queue_length,
    )

    start_counters = earliest_report.counters
    end_counters = latest_report.counters
    elapsed_s = end_counters.watched_s - start_counters.watched_s
    if not elapsed_s:
        return status
    failed_count = end_counters.failed - start_counters.failed
    completed_count = end_counters.answered - start_counters.answered - failed_count
    bucket_counts = Counter(latest_report.latency_buckets) - Counter(earliest_report.latency_buckets)
    latency_histogram = Histogram(0, [bucket_counts[bucket_index] for bucket_index in range(BUCKET_COUNT)])
    return replace(
        status,
        arrivals_per_s=(end_counters.arrivals - start_counters.arrivals) / elapsed_s,
        served_per_s=(end_counters.served - start_counters.served) / elapsed_s,
        failed_per_s=failed_count / elapsed_s,
        utilisation=min((end_counters.busy_s - start_counters.busy_s) / elapsed_s / latest_report.worker_count, 1.0),
        mean_latency_s=(end_counters.latency_s - start_counters.latency_s) / completed_count
        if completed_count
        else None,
        p99_latency_s=latency_histogram.compute_quantile(0.99),
    )
