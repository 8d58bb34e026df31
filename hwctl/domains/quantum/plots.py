"""The plots in a quantum run's report: a Gantt chart of tasks on qubits, and latency histograms."""

from typing import NamedTuple, override

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hwctl.core.metrics import Histogram
from hwctl.core.results.downsampling import RunPlotter, build_histogram
from hwctl.core.support.formatting import format_count, truncate_label
from hwctl.domains.quantum.task_history import TaskExecution, extract_executions
from hwctl.domains.quantum.types import OUTAGE_EVENT, Fleet, Node

_STATUS_COLOURS = {"on time": "C0", "late": "C1", "interrupted": "C3", "still running": "0.7", "node down": "0.88"}
_MAX_PLOTTED_NODES = 20
_BAND_GAP = 0.4
_TOTAL_LATENCY_LABEL = "total"


class _Band(NamedTuple):
    """The horizontal strip of the Gantt chart that shows one node. The y axis points down."""

    top: float
    height: float
    node: Node


class _Rectangle(NamedTuple):
    start_s: float
    end_s: float
    top: float
    bottom: float
    status: str

    @property
    def corners(self) -> list[tuple[float, float]]:
        return [
            (self.start_s, self.top),
            (self.end_s, self.top),
            (self.end_s, self.bottom),
            (self.start_s, self.bottom),
        ]


class QuantumPlotter(RunPlotter):
    """A plotter that draws a Gantt chart of the qubits that each task used, and histograms of task latency."""

    title = "Tasks on qubits"
    latency_description = "From a task's arrival to its predicted end"
    time_series_metrics = ("utilisation", "mean_wait_s", "mean_fidelity")
    system: Fleet

    @override
    def get_latency_histograms(self) -> dict[str, Histogram]:
        executions = extract_executions(self.downsampled_run.sampled_steps)
        waits_s = (execution.start_s - execution.task.arrival_s for execution in executions)
        latencies_s = (
            execution.start_s + execution.offer.duration_s - execution.task.arrival_s for execution in executions
        )
        return {"queueing only": build_histogram(waits_s), _TOTAL_LATENCY_LABEL: build_histogram(latencies_s)}

    @override
    def get_overall_latency_histogram(self) -> Histogram:
        return self.get_latency_histograms()[_TOTAL_LATENCY_LABEL]

    @override
    def draw(self, figure: Figure) -> str:
        run = self.downsampled_run
        executions = extract_executions(run.first_steps, run.first_events)
        bands = self._build_bands(executions)
        chart_end_s = max((execution.end_s for execution in executions), default=0.0) or 1.0
        rectangles = self._build_outage_rectangles(bands, chart_end_s) + _build_task_rectangles(bands, executions)

        axes = figure.subplots()
        corners = [rectangle.corners for rectangle in rectangles]
        colours = [_STATUS_COLOURS[rectangle.status] for rectangle in rectangles]
        axes.add_collection(PolyCollection(corners, facecolors=colours, edgecolors="white", linewidths=0.6))
        for band in bands.values():
            axes.axhspan(band.top, band.top + band.height, color="0.96", zorder=0, lw=0)
        axes.set_yticks(
            [band.top + band.height / 2 for band in bands.values()],
            [f"{truncate_label(band.node.id)} ({band.node.qubits})" for band in bands.values()],
        )
        chart_bottom = max(band.top + band.height for band in bands.values())
        axes.set(xlim=(0, chart_end_s), ylim=(chart_bottom, 0), xlabel="time (s)")
        axes.grid(False)

        plotted_statuses = {rectangle.status for rectangle in rectangles}
        legend_labels = [status for status in _STATUS_COLOURS if status in plotted_statuses]
        legend_handles = [Patch(color=_STATUS_COLOURS[status]) for status in legend_labels]
        figure.legend(legend_handles, legend_labels, loc="outside upper right", ncols=5)

        task_count_text = format_count(len(executions), "task")
        if len(run.first_steps) != run.total.step:
            task_count_text = f"the first {task_count_text}"
        return f"Each band shows a node's qubits, and each box a task on the qubits that it used: {task_count_text}."

    def _build_bands(self, executions: list[TaskExecution]) -> dict[str, _Band]:
        """Return the Gantt chart's horizontal strip for each node, by node id.

        At most `_MAX_PLOTTED_NODES` nodes are plotted, with a preference for those that ran tasks.
        """
        used_node_ids = {execution.offer.node for execution in executions}
        selected_nodes = sorted(self.system.nodes, key=lambda node: node.id not in used_node_ids)[:_MAX_PLOTTED_NODES]
        plotted_nodes = [node for node in self.system.nodes if node in selected_nodes]
        band_heights = np.array(
            [node.qubits**0.6 for node in plotted_nodes]
        )  # sublinear, so that small nodes stay visible
        band_tops = np.cumsum(band_heights + _BAND_GAP) - band_heights
        return {
            node.id: _Band(top_y, band_height, node)
            for node, top_y, band_height in zip(plotted_nodes, band_tops, band_heights, strict=True)
        }

    def _build_outage_rectangles(self, bands: dict[str, _Band], chart_end_s: float) -> list[_Rectangle]:
        rectangles = []
        for event in self.downsampled_run.first_events:
            if event.kind == OUTAGE_EVENT and event.details["node"] in bands:
                band = bands[event.details["node"]]
                end_s = event.time_s + event.details.get("for_s", chart_end_s)
                rectangles.append(_Rectangle(event.time_s, end_s, band.top, band.top + band.height, "node down"))
        return rectangles


def _build_task_rectangles(bands: dict[str, _Band], executions: list[TaskExecution]) -> list[_Rectangle]:
    """Return the chart's rectangles for the tasks, one for each contiguous range of qubits that a task used."""
    row_qubits = {node_id: _list_row_qubits(band.node, executions) for node_id, band in bands.items()}
    rectangles = []
    for execution in executions:
        if execution.offer.node not in bands:
            continue
        band = bands[execution.offer.node]
        row_indices = np.searchsorted(row_qubits[band.node.id], sorted(execution.offer.qubits))
        for contiguous_row_indices in np.split(row_indices, np.flatnonzero(np.diff(row_indices) > 1) + 1):
            top_y = band.top + band.height * contiguous_row_indices[0] / band.node.qubits
            bottom_y = band.top + band.height * (contiguous_row_indices[-1] + 1) / band.node.qubits
            rectangles.append(_Rectangle(execution.start_s, execution.end_s, top_y, bottom_y, _get_status(execution)))
    return rectangles


def _list_row_qubits(node: Node, executions: list[TaskExecution]) -> list[int]:
    """Return the qubit index that each row shows in the node's strip of the Gantt chart.

    Normally row `n` shows qubit `n`. However, a node that is part of a larger device can have qubit indices of
    `node.qubits` or more. If a task used such an index, the result lists only the qubits that tasks used.
    """
    node_executions = (execution for execution in executions if execution.offer.node == node.id)
    used_qubits = sorted({qubit_index for execution in node_executions for qubit_index in execution.offer.qubits})
    if used_qubits and used_qubits[-1] >= node.qubits:
        return used_qubits
    return list(range(node.qubits))


def _get_status(execution: TaskExecution) -> str:
    if execution.result is None:
        return "still running"
    if not execution.result.completed:
        return "interrupted"
    deadline_s = execution.task.deadline_s
    if deadline_s is not None and execution.end_s > deadline_s + 1e-9:
        return "late"
    return "on time"
