"""The workload that generates tasks from the demand of an edge rig."""

from typing import Any, override

import numpy as np

from hwctl.core.jit.arrays import FloatArray, RecordArray
from hwctl.core.jit.kernel import kernel
from hwctl.domains.edge.demand import Demand, iter_rate_intervals
from hwctl.domains.edge.types import Cluster
from hwctl.domains.tasks.workloads import ARRIVAL, GeneratedWorkload, sample_work

_BLOCK_TASK_COUNT = 8192
"""The expected number of tasks at which `generate_block` stops adding time intervals to a block."""
_MAX_BLOCK_INTERVALS = 64


class GeneratedClusterWorkload(GeneratedWorkload):
    """A workload of Poisson arrivals at each node, with gamma-distributed service times. `demand` sets the rates."""

    def __init__(self, demand: Demand, cluster: Cluster) -> None:
        self._demand = demand
        self._cluster = cluster

    @override
    def reset(self, seed: int) -> None:
        super().reset(seed)
        rate_rng, self._task_rng = np.random.default_rng(seed).spawn(2)
        self._rate_intervals = iter_rate_intervals(self._demand, self._cluster, rate_rng)
        self._interval_end_s, self._arrival_rates = next(self._rate_intervals)

    @override
    def generate_block(self, from_s: float) -> tuple[RecordArray, float]:
        boundaries_s = [from_s]
        rates_by_interval: list[FloatArray] = []
        expected_task_count = 0.0
        while expected_task_count < _BLOCK_TASK_COUNT and len(rates_by_interval) < _MAX_BLOCK_INTERVALS:
            start_s = boundaries_s[-1]
            while self._interval_end_s <= start_s:
                self._interval_end_s, self._arrival_rates = next(self._rate_intervals)
            total_arrival_rate = max(float(self._arrival_rates.sum()), 1e-3)
            max_duration_s = max(_BLOCK_TASK_COUNT, len(self._arrival_rates)) / total_arrival_rate
            end_s = min(self._interval_end_s, start_s + max_duration_s)
            boundaries_s.append(end_s)
            rates_by_interval.append(self._arrival_rates)
            expected_task_count += total_arrival_rate * (end_s - start_s)
        task_counts = self._task_rng.poisson(np.array(rates_by_interval) * np.diff(boundaries_s)[:, None])
        block_size = int(task_counts.sum())
        block = np.empty(block_size, ARRIVAL)
        block["work"] = sample_work(self._cluster.service_scv, block_size, self._task_rng)
        exponential_spacings = self._task_rng.standard_exponential(block_size + len(rates_by_interval))
        uniform_samples = self._task_rng.random(block_size)
        _assign_times_and_nodes(block, task_counts, np.array(boundaries_s), exponential_spacings, uniform_samples)
        return block, boundaries_s[-1]


@kernel
def _assign_times_and_nodes(
    block: RecordArray,
    task_counts: Any,
    boundaries_s: FloatArray,
    exponential_spacings: FloatArray,
    uniform_samples: FloatArray,
) -> None:
    """Fill in the arrival time and node of each task in `block`, in order of time, and set each task's size to 1.

    Within each time interval, the arrival times are uniformly random and `task_counts` gives each node's task count.

    Args:
        block: The `ARRIVAL` rows to fill.
        task_counts: The number of tasks, by interval and node.
        boundaries_s: The start time of each interval, followed by the end time of the last.
        exponential_spacings: Standard exponential samples: one for each task, and one more for each interval.
        uniform_samples: A random number from 0 to 1 for each task, for the Fisher-Yates shuffle of the nodes.
    """
    task_index = 0
    for interval_index in range(len(task_counts)):
        first_task_index = task_index
        first_spacing_index = first_task_index + interval_index
        task_count = task_counts[interval_index].sum()
        # Cumulative sums of exponential spacings, scaled to fill the interval, are sorted uniform samples.
        duration_s = boundaries_s[interval_index + 1] - boundaries_s[interval_index]
        time_scale_s = (
            duration_s / exponential_spacings[first_spacing_index : first_spacing_index + task_count + 1].sum()
        )
        time_s = boundaries_s[interval_index]
        for node_index in range(task_counts.shape[1]):
            for _ in range(task_counts[interval_index, node_index]):
                time_s += exponential_spacings[task_index + interval_index] * time_scale_s
                task = block[task_index]
                swapped_task = block[
                    first_task_index + int(uniform_samples[task_index] * (task_index - first_task_index + 1))
                ]
                task.size = 1
                task.time_s = time_s
                task.node = swapped_task.node
                swapped_task.node = node_index
                task_index += 1
