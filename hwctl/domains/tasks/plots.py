"""A map of the nodes, coloured by utilisation, for the HTML report."""

from typing import Any, override

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import PercentFormatter

from hwctl.core.jit.arrays import FloatArray, IntArray
from hwctl.core.metrics import Histogram
from hwctl.core.results.downsampling import RunPlotter
from hwctl.core.support.formatting import truncate_label

MAX_LABELLED_NODES = 40
MAX_VECTOR_NODES = 400
"""A map with more nodes than this is rasterised, which keeps the page small."""
_LABEL_BACKGROUND = {"facecolor": "white", "alpha": 0.75, "lw": 0, "pad": 0.5}


class TaskPlotter(RunPlotter):
    """The base class of the edge and mesh plotters. It draws a map of the nodes, coloured by utilisation."""

    latency_description = "From a task's arrival to its response; a failed task counts as max_wait_s"

    @override
    def get_latency_histograms(self) -> dict[str, Histogram]:
        return {"tasks": self.downsampled_run.total.metrics.latencies}

    @property
    def map_caption(self) -> str:
        """The caption of the node map, which explains the markers' sizes and any crosses."""
        caption = "A node's area grows with its arrival count."
        if not all(self.downsampled_run.total.observation.up):
            caption += " A cross marks a node that was down at the end of the run."
        return caption

    def draw_map(self, axes: Axes, positions: FloatArray, links: IntArray, worker_counts: list[int]) -> None:
        """Draw the nodes and the links between them.

        Args:
            axes: The axes to draw on.
            positions: The x and y coordinates of the nodes, with the shape (nodes, 2).
            links: The indices of the two nodes that each link connects, with the shape (links, 2).
            worker_counts: The number of workers of each node. A node's colour shows its utilisation per worker.
        """
        aggregate_step = self.downsampled_run.total
        node_count = len(positions)
        is_rasterised = node_count > MAX_VECTOR_NODES
        utilisations = np.array(aggregate_step.metrics.busy_s) / worker_counts / aggregate_step.time_s
        arrival_counts = np.array(aggregate_step.metrics.arrivals)
        marker_areas = min(5000 / node_count, 330) * (0.3 + arrival_counts / (arrival_counts.max() or 1))

        link_lines = LineCollection(list(positions[links]), colors="0.86", linewidths=0.8, zorder=1)
        link_lines.set_rasterized(len(links) > 4 * MAX_VECTOR_NODES)
        axes.add_collection(link_lines)

        x_positions, y_positions = positions.T
        marker_style: dict[str, Any] = {"edgecolors": "0.25", "linewidths": 0.0 if is_rasterised else 0.6, "zorder": 3}
        markers = axes.scatter(
            x_positions, y_positions, marker_areas, utilisations, cmap="YlOrRd", vmin=0, vmax=1, **marker_style
        )
        markers.set_rasterized(is_rasterised)
        axes.figure.colorbar(markers, ax=axes, label="busy", format=PercentFormatter(1), shrink=0.7, pad=0.01)
        if node_count <= MAX_LABELLED_NODES:
            self._draw_labels(axes, positions, marker_areas)

        is_down = ~np.array(aggregate_step.observation.up)
        axes.scatter(
            x_positions[is_down],
            y_positions[is_down],
            marker_areas[is_down],
            "black",
            marker="x",
            linewidths=1,
            zorder=4,
        )
        axes.margins(0.08)
        axes.set_axis_off()

    def _draw_labels(self, axes: Axes, positions: FloatArray, marker_areas: FloatArray) -> None:
        for node_id, position, marker_area in zip(self.system.ids, positions, marker_areas, strict=True):
            axes.annotate(
                truncate_label(node_id),
                position,
                xytext=(0, marker_area**0.5 / 2 + 3),
                textcoords="offset points",
                ha="center",
                fontsize="small",
                zorder=4,
                bbox=_LABEL_BACKGROUND,
            )
