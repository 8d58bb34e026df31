"""The report's plots of a USB run, which show the payload per frame of each endpoint."""

from typing import override

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hwctl.core.loop import AnyStepRecord
from hwctl.core.metrics import Histogram
from hwctl.core.results.downsampling import RunPlotter, build_histogram
from hwctl.core.support.formatting import truncate_label
from hwctl.domains.usb.frames import FRAME_TIMINGS
from hwctl.domains.usb.types import Bus

_MAX_PLOTTED_ENDPOINTS = 9
_DETAIL_WINDOW_COUNT = 100


class UsbPlotter(RunPlotter):
    """A plotter of each endpoint's payload bytes per USB frame.

    It draws two stacked area charts: one of the first steps, and one of the whole run.
    """

    title = "Frames by endpoint"
    latency_description = "The age of an endpoint's oldest queued byte, as the host estimates it"
    system: Bus

    @override
    def get_latency_histograms(self) -> dict[str, Histogram]:
        index_by_name = {endpoint.name: endpoint_index for endpoint_index, endpoint in enumerate(self.system.endpoints)}
        histograms_by_endpoint = {}
        for endpoint_name in self._select_busiest_endpoints():
            queues = (
                step_record.observation.queue[index_by_name[endpoint_name]]
                for step_record in self.downsampled_run.sampled_steps
            )
            oldest_segments = (queue[0] for queue in queues if queue)
            histograms_by_endpoint[endpoint_name] = build_histogram(
                first_age_s for first_age_s, _, _ in oldest_segments
            )
        return histograms_by_endpoint

    @override
    def draw(self, figure: Figure) -> str:
        run = self.downsampled_run
        detail_axes, overview_axes = figure.subplots(1, 2, sharey=True)
        detail_records = run.first_steps[:_DETAIL_WINDOW_COUNT] or run.aggregated_steps
        self._plot_stacked_payload(detail_axes, detail_records, "The first windows")
        self._plot_stacked_payload(overview_axes, run.aggregated_steps, "The whole run")
        detail_axes.set_ylabel("payload bytes per frame")
        legend_labels = [
            truncate_label(endpoint_name) for endpoint_name in (*self._select_busiest_endpoints(), "others")
        ]
        stacked_areas = overview_axes.collections
        figure.legend(stacked_areas, legend_labels[: len(stacked_areas)], loc="outside upper right", ncols=5)
        frame_bytes = FRAME_TIMINGS[self.system.speed].frame_bytes
        return f"Each endpoint's mean payload per frame. A frame holds {frame_bytes:,} bytes, including overhead."

    def _select_busiest_endpoints(self) -> list[str]:
        """Return the names of the top `_MAX_PLOTTED_ENDPOINTS` endpoints by bytes transferred, in the rig's order."""
        moved_bytes = self.downsampled_run.total.metrics.moved_bytes
        busiest_names = sorted(moved_bytes, key=moved_bytes.get, reverse=True)[:_MAX_PLOTTED_ENDPOINTS]
        return [endpoint_name for endpoint_name in moved_bytes if endpoint_name in busiest_names]

    def _plot_stacked_payload(self, axes: Axes, step_records: list[AnyStepRecord], title: str) -> None:
        endpoint_names = self._select_busiest_endpoints()
        moved_bytes = np.array(
            [
                [step_record.metrics.moved_bytes[endpoint_name] for step_record in step_records]
                for endpoint_name in endpoint_names
            ],
            float,
        )
        if len(endpoint_names) < len(self.system.endpoints):
            total_bytes = [sum(step_record.metrics.moved_bytes.values()) for step_record in step_records]
            moved_bytes = np.vstack([moved_bytes, total_bytes - moved_bytes.sum(axis=0)])
        bytes_per_frame = moved_bytes / [step_record.metrics.frames or np.inf for step_record in step_records]
        step_edges_s = [0, *(step_record.time_s for step_record in step_records)]
        axes.stackplot(step_edges_s, np.column_stack([bytes_per_frame[:, 0], bytes_per_frame]), step="pre", lw=0)
        axes.set(title=title, xlabel="time (s)", xlim=(0, step_edges_s[-1] or 1))
