"""The capacity of a frame for bulk transactions, from tables 5-9 and 5-10 of the USB 2.0 specification.

At high speed, "frame" means microframe.
"""

import math
from typing import NamedTuple

from hwctl.domains.usb.types import Bus, Endpoint, Speed


class FrameTiming(NamedTuple):
    """The duration, size and protocol overhead of a frame at one bus speed."""

    frame_s: float
    frame_bytes: int
    sof_bytes: int
    """The size of the start-of-frame packet."""
    overhead_bytes: int
    """The protocol overhead of one bulk transaction."""
    packet_sizes: tuple[int, ...]
    """The legal values of a bulk endpoint's `wMaxPacketSize`."""


FRAME_TIMINGS: dict[Speed, FrameTiming] = {
    "full": FrameTiming(frame_s=1e-3, frame_bytes=1500, sof_bytes=3, overhead_bytes=13, packet_sizes=(8, 16, 32, 64)),
    "high": FrameTiming(frame_s=125e-6, frame_bytes=7500, sof_bytes=12, overhead_bytes=55, packet_sizes=(512,)),
    # SuperSpeed has no such frames. Its raw rate is used only to size the quotas.
    "super": FrameTiming(frame_s=125e-6, frame_bytes=62_500, sof_bytes=0, overhead_bytes=0, packet_sizes=(1024,)),
}
DEFAULT_WINDOW_S = 0.008
DEFAULT_BUFFER_S = 1.0


def compute_effective_deadline_s(endpoint: Endpoint) -> float:
    """Return the smaller of `endpoint.deadline_s` and the time in which the endpoint's buffer fills.

    The fill time is `buffer_bytes / rate_bytes_per_s`, or `DEFAULT_BUFFER_S` if either of them is not set.
    """
    if endpoint.buffer_bytes and endpoint.rate_bytes_per_s:
        return min(endpoint.deadline_s, endpoint.buffer_bytes / endpoint.rate_bytes_per_s)
    return min(endpoint.deadline_s, DEFAULT_BUFFER_S)


class FrameBudget:
    """The bus time that is available for bulk transactions, per frame and per window (the frames of one step).

    Bus time is expressed as the number of bytes, including protocol overhead, that the bus could carry in that time.
    Lists are in the order of `Bus.endpoints`.
    """

    def __init__(self, bus: Bus) -> None:
        frame_timing = FRAME_TIMINGS[bus.speed]
        self.timing = frame_timing
        self.endpoints = bus.endpoints
        self.window_frames = bus.window_frames or round(DEFAULT_WINDOW_S / frame_timing.frame_s)
        self.window_s = self.window_frames * frame_timing.frame_s
        self.bulk_bytes = int(frame_timing.frame_bytes * (1 - bus.reserved)) - frame_timing.sof_bytes
        """The bus time in one frame that is available for bulk transactions."""
        self.byte_time_s = frame_timing.frame_s / self.bulk_bytes
        """The seconds that one byte of that bus time takes, averaged over a frame."""
        self.transaction_bytes = [endpoint.packet_bytes + frame_timing.overhead_bytes for endpoint in self.endpoints]
        """The bus time of one full-size transaction on each endpoint."""
        self.value_densities = [
            endpoint.weight * endpoint.packet_bytes / transaction_bytes
            for endpoint, transaction_bytes in zip(self.endpoints, self.transaction_bytes, strict=True)
        ]
        """Each endpoint's weighted payload per byte of bus time."""
        self.deadlines_s = [compute_effective_deadline_s(endpoint) for endpoint in self.endpoints]
        """Each endpoint's effective deadline, which accounts for the size of its buffer."""
        self.scheduled_indices = [
            endpoint_index for endpoint_index, endpoint in enumerate(self.endpoints) if not endpoint.continuous
        ]
        """The indices of the endpoints that a mix controls, which are those that are not continuous."""
        continuous_bytes = sum(self._compute_continuous_bytes(endpoint) for endpoint in self.endpoints)
        call_overhead_bytes = len(self.endpoints) * bus.call_s / self.byte_time_s
        self.schedulable_bytes = int(self.window_frames * self.bulk_bytes - continuous_bytes - call_overhead_bytes)
        """The bus time in one window that a mix can allocate."""
        self.min_packets = [
            0 if endpoint.continuous else math.ceil(endpoint.min_share * max(self.schedulable_bytes, 1) / size_bytes)
            for endpoint, size_bytes in zip(self.endpoints, self.transaction_bytes, strict=True)
        ]
        """The packets per window that each endpoint's `min_share` guarantees, regardless of the mix."""
        reserved_bytes = sum(
            packet_count * size_bytes
            for packet_count, size_bytes in zip(self.min_packets, self.transaction_bytes, strict=True)
        )
        self.unreserved_bytes = self.schedulable_bytes - reserved_bytes
        """The part of `schedulable_bytes` that remains after `min_packets`."""

    def compute_max_bytes_per_s(self, endpoint: Endpoint) -> float:
        """Return the payload bytes per second of `endpoint` when it has exclusive use of the bus."""
        return endpoint.packet_bytes / (endpoint.packet_bytes + self.timing.overhead_bytes) / self.byte_time_s

    def compute_payload_byte_time_s(self, endpoint: Endpoint) -> float:
        """Return the seconds per payload byte of `endpoint` when it has exclusive use of the bus.

        This counts only the whole transactions that fit in a frame, and at least one. `compute_max_bytes_per_s` also
        counts a fractional transaction at the end of the frame.
        """
        packets_per_frame = max(self.bulk_bytes // (endpoint.packet_bytes + self.timing.overhead_bytes), 1)
        return self.timing.frame_s / (packets_per_frame * endpoint.packet_bytes)

    def _compute_continuous_bytes(self, endpoint: Endpoint) -> float:
        """Return the bus capacity, in bytes per step, that a continuous endpoint needs for its `rate_bytes_per_s`.

        The result includes protocol overhead. It is 0 if `endpoint.continuous` is false.
        """
        if not endpoint.continuous:
            return 0.0
        bus_fraction = (endpoint.rate_bytes_per_s or 0) / self.compute_max_bytes_per_s(endpoint)
        return bus_fraction * self.window_frames * self.bulk_bytes
