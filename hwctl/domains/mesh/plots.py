"""The report's plots of a mesh run: a map of the devices, and mean latency against energy per task."""

from typing import override

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from hwctl.core.jit.arrays import FloatArray, IntArray
from hwctl.core.metrics import MetricSummary
from hwctl.core.seeds import split_seed
from hwctl.domains.mesh.policy.gossip import MAX_NEIGHBOURS
from hwctl.domains.mesh.simulation import radio
from hwctl.domains.mesh.types import Network
from hwctl.domains.tasks.plots import TaskPlotter


class MeshPlotter(TaskPlotter):
    """A plotter that draws a map of the devices, and the run's latency and energy beside the agent's Pareto front."""

    title = "The mesh"
    system: Network

    @override
    def draw(self, figure: Figure) -> str:
        map_axes, front_axes = figure.subplots(1, 2, width_ratios=(3, 2))
        metrics = self.downsampled_run.total.metrics
        has_real_links = bool(metrics.links)
        if has_real_links:
            angles_rad = np.linspace(0, 2 * np.pi, len(self.system.devices), endpoint=False)
            positions = np.column_stack([np.sin(angles_rad), np.cos(angles_rad)])
            link_index_pairs = np.transpose(np.triu_indices(len(positions), 1))
            layout_caption = "Real devices, arranged in a ring."
        else:
            positions = self._compute_initial_positions()
            link_index_pairs = self._find_links(positions)
            layout_caption = "The devices at their initial positions, linked if in range."
        self.draw_map(map_axes, positions, link_index_pairs, [device.workers for device in self.system.devices])

        pareto_front = self.downsampled_run.metadata.learning.pareto_front
        _plot_energy_and_latency(front_axes, pareto_front, "o-C0", "Pareto front", marker_size=5)
        _plot_energy_and_latency(front_axes, [metrics.summary()], "DC1", "this run", marker_size=8)
        front_axes.set(xlabel="energy per task (J)", ylabel="mean latency (ms)")
        if front_axes.lines:
            front_axes.legend()
        if pareto_front:
            front_caption = "The front was measured on the rig that the agent was trained on."
        else:
            front_caption = "This agent has no front."
        return f"{layout_caption} {self.map_caption} {front_caption}"

    def _compute_initial_positions(self) -> FloatArray:
        """Return each device's initial x and y in metres. Random positions are regenerated from the run's seed."""
        rng = np.random.default_rng(split_seed(self.downsampled_run.run.seed).system)
        trajectories = radio.sample_trajectories(self.system, self.system.devices, rng)
        return np.column_stack([trajectories["start_x"], trajectories["start_y"]])

    def _find_links(self, positions: FloatArray) -> IntArray:
        """Return the index pairs `(i, j)`, with `i < j`, of devices that are in radio range of each other.

        A pair is included only if `j` is among the `MAX_NEIGHBOURS` nearest peers of `i`.
        """
        device_count = len(positions)
        query_size = MAX_NEIGHBOURS + 1  # The result includes the device itself.
        _, nearest_indices = KDTree(positions).query(positions, query_size, distance_upper_bound=self.system.range_m)
        source_indices = np.repeat(np.arange(device_count), query_size)
        target_indices = np.ravel(nearest_indices)
        # KDTree pads its result with `device_count`.
        is_link = (source_indices < target_indices) & (target_indices < device_count)
        return np.column_stack([source_indices[is_link], target_indices[is_link]])


def _plot_energy_and_latency(
    axes: Axes, metric_summaries: list[MetricSummary], line_format: str, label: str, marker_size: int
) -> None:
    if not metric_summaries or metric_summaries[0]["energy_per_task_j"] is None:
        return
    energies_j = np.array([summary["energy_per_task_j"] for summary in metric_summaries], float)
    latencies_s = np.array([summary["mean_latency_s"] for summary in metric_summaries], float)
    axes.plot(energies_j, 1000 * latencies_s, line_format, label=label, markersize=marker_size)
