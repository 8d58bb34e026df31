"""A model of an endpoint's FIFO buffer. It tracks when bytes were produced, to determine which miss their deadline."""

from hwctl.domains.usb.frames import DEFAULT_BUFFER_S, FrameBudget
from hwctl.domains.usb.types import Endpoint, QueueSegment

_MAX_EXACT_SEGMENTS = 32
"""Once the queue has this many segments, new bytes may be merged into the newest one even at a different rate."""
_MERGED_SPAN_FRACTION = 1 / 16
"""The fraction of the queue's age that such a merged segment may span."""


class EndpointBuffer:
    """A model of an endpoint's FIFO buffer, which counts the bytes that are late or dropped.

    It stores no data, only how many bytes are queued and when they were produced. Byte counts may be fractional.
    """

    def __init__(self, endpoint: Endpoint, frame_budget: FrameBudget) -> None:
        rate_bytes_per_s = endpoint.rate_bytes_per_s
        if rate_bytes_per_s is None:  # The endpoint is saturated: it always holds as much as the bus could transfer.
            capacity_bytes = 2 * frame_budget.compute_max_bytes_per_s(endpoint) * frame_budget.window_s
        else:
            capacity_bytes = endpoint.buffer_bytes or rate_bytes_per_s * DEFAULT_BUFFER_S
        min_capacity_bytes = 2 * endpoint.packet_bytes  # One packet fills while the other waits for the host.
        self.capacity_bytes = max(capacity_bytes, min_capacity_bytes)
        self.drops_on_overflow = rate_bytes_per_s is not None
        """Whether bytes that do not fit are lost. An endpoint without a rate waits for the host instead."""
        self.size_bytes = 0.0
        self.late_bytes = 0.0
        """The bytes that were removed after their deadline, since the metrics collector last reset this count."""
        self.dropped_bytes = 0.0
        """The bytes that were lost to overflow, since the metrics collector last reset this count."""
        self._deadline_s = endpoint.deadline_s
        self._segments: list[tuple[float, float, float]] = []
        """Oldest first, each `(first_byte_s, last_byte_s, size_bytes)`. The times are production times."""

    def add(self, start_s: float, end_s: float, size_bytes: float) -> None:
        """Append bytes produced at a constant rate between `start_s` and `end_s`. Drop any that do not fit."""
        excess_bytes = self.size_bytes + size_bytes - self.capacity_bytes
        if excess_bytes > 0:
            size_bytes -= excess_bytes
            self.dropped_bytes += excess_bytes if self.drops_on_overflow else 0.0
        if size_bytes <= 1e-9:
            return
        self.size_bytes += size_bytes
        segments = self._segments
        if segments:
            # A starved or overflowing buffer gains a few bytes at a time, and without merging would hold hundreds of
            # segments.
            first_byte_s, last_byte_s, newest_segment_bytes = segments[-1]
            should_merge = False
            if len(segments) >= _MAX_EXACT_SEGMENTS:
                oldest_byte_s, _, _ = segments[0]
                should_merge = end_s - first_byte_s < _MERGED_SPAN_FRACTION * (end_s - oldest_byte_s)
            if not should_merge and last_byte_s == start_s:
                has_same_rate = (
                    abs(newest_segment_bytes * (end_s - start_s) - size_bytes * (start_s - first_byte_s)) < 1e-6
                )
                should_merge = has_same_rate or (excess_bytes > 0 and 8 * newest_segment_bytes < self.capacity_bytes)
            if should_merge:
                segments[-1] = (first_byte_s, end_s, newest_segment_bytes + size_bytes)
                return
        segments.append((start_s, end_s, size_bytes))

    def remove(self, size_bytes: float, start_s: float, end_s: float) -> None:
        """Remove the oldest `size_bytes` bytes, and add those that missed their deadline to `late_bytes`.

        The bytes are assumed to be delivered at a constant rate between `start_s` and `end_s`.
        """
        segments = self._segments
        byte_time_s = (end_s - start_s) / size_bytes
        while size_bytes > 1e-9 and segments:
            first_byte_s, last_byte_s, removed_bytes = segments[0]
            if removed_bytes > size_bytes + 1e-9:
                split_s = first_byte_s + (last_byte_s - first_byte_s) * size_bytes / removed_bytes
                segments[0] = (split_s, last_byte_s, removed_bytes - size_bytes)
                last_byte_s = split_s
                removed_bytes = size_bytes
            else:
                del segments[0]
            first_lateness_s = start_s - first_byte_s - self._deadline_s
            start_s += removed_bytes * byte_time_s
            last_lateness_s = start_s - last_byte_s - self._deadline_s
            if first_lateness_s > 0 and last_lateness_s > 0:
                self.late_bytes += removed_bytes
            elif first_lateness_s > 0 or last_lateness_s > 0:
                max_lateness_s = max(first_lateness_s, last_lateness_s)
                self.late_bytes += removed_bytes * max_lateness_s / abs(first_lateness_s - last_lateness_s)
            size_bytes -= removed_bytes
            self.size_bytes -= removed_bytes
        if not segments:
            self.size_bytes = 0.0

    def clear(self) -> None:
        """Empty the buffer without counting its bytes as late or dropped."""
        self._segments.clear()
        self.size_bytes = 0.0

    def get_queue_state(self, now_s: float) -> tuple[list[QueueSegment], float]:
        """Return the queued segments, oldest first, and the number of queued bytes that are past their deadline.

        A segment describes consecutive bytes that were produced at a constant rate. It is the tuple
        `(first_byte_age_s, last_byte_age_s, size_bytes)`, with the ages measured at `now_s`.
        """
        queued_segments = []
        overdue_bytes = 0.0
        cutoff_s = now_s - self._deadline_s
        for first_byte_s, last_byte_s, size_bytes in self._segments:
            queued_segments.append((now_s - first_byte_s, now_s - last_byte_s, size_bytes))
            if first_byte_s < cutoff_s:
                if last_byte_s <= cutoff_s:
                    overdue_bytes += size_bytes
                else:
                    overdue_bytes += size_bytes * (cutoff_s - first_byte_s) / (last_byte_s - first_byte_s)
        return queued_segments, overdue_bytes
