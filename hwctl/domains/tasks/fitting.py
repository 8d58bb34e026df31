"""Estimation of the nodes' service times and arrival rates from a recorded run."""

from typing import NamedTuple

import numpy as np

from hwctl.core.jit.arrays import FloatArray
from hwctl.core.results.fitting import RateFluctuation, RecordedRun, fit_autocorrelation, round_significant
from hwctl.core.seeds import split_seed
from hwctl.domains.tasks.metrics import TaskTally
from hwctl.domains.tasks.workloads import GeneratedWorkload

MIN_SAMPLE_SIZE = 30
"""The number of served tasks that a reliable estimate requires."""
_MAX_LISTED_NODES = 5


class ServiceEstimate(NamedTuple):
    """The service rates of the nodes, and the variability of their service times."""

    rates: FloatArray
    """The tasks per second that one worker completes at each node. NaN for a node that served no task."""
    relative_errors: FloatArray
    """The relative standard error of each rate. Infinite for a node that served no task."""
    scv: float | None
    """The squared coefficient of variation of service times, pooled over the nodes. None if the sample is too small."""


def estimate_service_rates(total: TaskTally) -> ServiceEstimate:
    """Estimate each node's service rate from a run's `total` metrics, as tasks served divided by busy time."""
    busy_s = np.array(total.busy_s)
    squared_service_time_sums = np.array(total.busy_squares)
    served_counts = np.where(busy_s > 0, total.served, 0)
    degrees_of_freedom = served_counts.sum() - np.count_nonzero(served_counts)
    with np.errstate(divide="ignore", invalid="ignore"):
        service_rates = np.where(served_counts, served_counts / busy_s, np.nan)
        if degrees_of_freedom < MIN_SAMPLE_SIZE:
            # The errors are those of exponential service times.
            return ServiceEstimate(service_rates, np.sqrt(1.0 / served_counts), None)
        service_scv = max(
            np.nansum(squared_service_time_sums * service_rates**2 - served_counts) / degrees_of_freedom, 0
        )
        relative_errors = np.sqrt(max(service_scv, 1e-4) / served_counts)
    return ServiceEstimate(service_rates, relative_errors, round(float(service_scv), 3))


def list_small_sample_warnings(recording: RecordedRun) -> list[str]:
    """Return a warning about the nodes that served too few tasks for a reliable estimate, as a one-element list.

    The list is empty if every node served at least `MIN_SAMPLE_SIZE` tasks.
    """
    ids_and_served_counts = zip(recording.rig.system.ids, recording.total_metrics.served, strict=True)
    undersampled_node_ids = [
        node_id for node_id, served_count in ids_and_served_counts if served_count < MIN_SAMPLE_SIZE
    ]
    if not undersampled_node_ids:
        return []
    formatted_ids = ", ".join(f'"{node_id}"' for node_id in undersampled_node_ids[:_MAX_LISTED_NODES])
    if len(undersampled_node_ids) > _MAX_LISTED_NODES:
        formatted_ids += f" and {len(undersampled_node_ids) - _MAX_LISTED_NODES:,} more"
    return [
        f"Under {MIN_SAMPLE_SIZE} tasks ran on {formatted_ids}; their speeds are partly estimated from other nodes."
    ]


def matches_workload(workload: GeneratedWorkload, recording: RecordedRun) -> bool:
    """Return whether `workload` generates about the same number of tasks as arrived in `recording`.

    This resets `workload` with the recorded seed, and consumes its tasks. The tolerance has two cases:

    - Normally, the counts are compared per node. The absolute differences may add up to 2% of the generated tasks.
    - If the rig has faults or a node was ever down, only the totals are compared. They may differ by 1%.
    """
    total_metrics = recording.total_metrics
    workload.reset(split_seed(recording.seed).workload)
    generated_counts = np.zeros(len(total_metrics.arrivals))
    for step_record in recording.step_records:
        generated_counts += np.bincount(workload.take(step_record.time_s)["node"], minlength=len(generated_counts))
    generated_task_count = generated_counts.sum()
    if recording.rig.faults or not all(all(step_record.observation.up) for step_record in recording.step_records):
        # The tasks of a node that was down entered at other nodes, so only the totals are comparable.
        return bool(abs(generated_task_count - total_metrics.tasks) <= 0.01 * generated_task_count)
    return bool(np.abs(generated_counts - total_metrics.arrivals).sum() <= 0.02 * generated_task_count)


def estimate_arrival_rates(recording: RecordedRun) -> tuple[list[float], RateFluctuation | None]:
    """Estimate each node's task arrival rate from a recorded run.

    A control period is ignored for a node if that node was down at the start or at the end of the period.

    Args:
        recording: The run to estimate from.

    Returns:
        Each node's mean rate in tasks per second, and the fluctuation of the rates, which is None if they are steady.
    """
    arrival_counts = np.array([step_record.metrics.arrivals for step_record in recording.step_records], float)
    is_up_throughout = np.array([step_record.observation.up for step_record in recording.step_records])
    is_up_throughout[:-1] &= is_up_throughout[1:]  # A record's observation describes the preceding period.
    mean_counts = (arrival_counts * is_up_throughout).sum(axis=0) / np.maximum(is_up_throughout.sum(axis=0), 1)
    period_s = recording.rig.system.period_s
    arrival_rates = [round_significant(mean_count / period_s) for mean_count in mean_counts]
    return arrival_rates, fit_autocorrelation(np.where(is_up_throughout, arrival_counts, mean_counts), period_s, True)
