"""The measurements that a USB host takes in each step, and the metrics that are derived from them."""

import math
from typing import override

from hwctl.core.metrics import MetricSummary, Tally


class TransferTimings(Tally, frozen=True, array_like=True):
    """Sums over USB transfers, for a linear regression of measured duration on theoretical duration.

    Calibration uses the regression to estimate the overhead of a transfer. Only transfers that moved their full
    requested size are included.
    """

    transfer_count: float
    """The number of such transfers."""
    bus_time_s: float
    """The sum of the times that their data occupies the bus, according to the specification."""
    squared_bus_time: float
    """The sum of the squares of those times, in seconds squared."""
    elapsed_s: float
    """The sum of their measured durations."""
    cross_product: float
    """The sum of the products of bus time and measured duration, in seconds squared."""
    frame_alignment: float
    """The sum of cos(2π Δt / frame_s), where Δt is the time between the ends of consecutive such transfers."""


class TransferTimer:
    """An accumulator of transfers' measured and theoretical durations, which `collect` returns as `TransferTimings`.

    `frame_s` is the duration of one USB frame.
    """

    def __init__(self, frame_s: float) -> None:
        self._frame_angular_frequency = math.tau / frame_s
        self._previous_end_s = 0.0
        self._transfer_count = self._bus_time_s = self._squared_bus_time = 0.0
        self._elapsed_s = self._cross_product = self._frame_alignment = 0.0

    def add(self, bus_time_s: float, start_s: float, end_s: float) -> None:
        """Record one transfer. `bus_time_s` is the time for which its data theoretically occupies the bus."""
        elapsed_s = end_s - start_s
        self._transfer_count += 1
        self._bus_time_s += bus_time_s
        self._squared_bus_time += bus_time_s * bus_time_s
        self._elapsed_s += elapsed_s
        self._cross_product += bus_time_s * elapsed_s
        self._frame_alignment += math.cos(self._frame_angular_frequency * (end_s - self._previous_end_s))
        self._previous_end_s = end_s

    def collect(self) -> TransferTimings:
        """Return the sums since the previous call, and reset them to zero."""
        timings = TransferTimings(
            self._transfer_count,
            self._bus_time_s,
            self._squared_bus_time,
            self._elapsed_s,
            self._cross_product,
            self._frame_alignment,
        )
        self._transfer_count = self._bus_time_s = self._squared_bus_time = 0.0
        self._elapsed_s = self._cross_product = self._frame_alignment = 0.0
        return timings


class UsbTally(Tally, frozen=True):
    """The byte counts and transfer timings of one or more steps. Dictionaries are keyed by endpoint name."""

    duration_s: float
    """The total duration of the windows."""
    frames: float
    """The number of frames in that duration."""
    capacity_bytes: float
    """The raw capacity of those frames. It is zero at SuperSpeed, where frames are not modelled."""
    moved_bytes: dict[str, int]
    """The payload bytes that each endpoint transferred."""
    verified_bytes: dict[str, int]
    """The bytes whose sequence numbers were contiguous, for each IN endpoint that has a counter."""
    weighted_late_bytes: float
    """The bytes that were late or dropped, each multiplied by its endpoint's weight."""
    weighted_bytes: float
    """The bytes that were transferred or dropped, each multiplied by its endpoint's weight."""
    lost_bytes: dict[str, float]
    """The bytes that were dropped, for each IN endpoint whose losses are known."""
    unchecked: int
    """The number of windows in which losses were unknown, summed over the IN endpoints of real devices.

    Losses are unknown if an endpoint without a counter transferred data, or if its device has been disconnected.
    """
    doubts: int
    """The number of data integrity events: `gap`, `possible loss` and `possible repeat`."""
    timings: TransferTimings
    """The transfer durations that calibration uses."""
    pause_s: float
    """The time between windows, which includes the agent's decision time."""
    behind: list[int]
    """The number of windows that ended with pending data, for each endpoint in the order of `Bus.endpoints`."""

    @override
    def summary(self) -> MetricSummary:
        total_bytes = sum(self.moved_bytes.values())
        return {
            "throughput_bytes_per_s": total_bytes / self.duration_s if self.duration_s else None,
            "payload_bytes_per_frame": total_bytes / self.frames if self.capacity_bytes else None,
            "utilisation": total_bytes / self.capacity_bytes if self.capacity_bytes else None,
            "late_fraction": min(self.weighted_late_bytes / self.weighted_bytes, 1) if self.weighted_bytes else None,
            "lost_bytes": None if self.unchecked else round(sum(self.lost_bytes.values())),
            "doubts": self.doubts,
            **{f"{endpoint_name}.moved_bytes": size_bytes for endpoint_name, size_bytes in self.moved_bytes.items()},
            **{
                f"{endpoint_name}.verified_bytes": size_bytes
                for endpoint_name, size_bytes in self.verified_bytes.items()
            },
        }
