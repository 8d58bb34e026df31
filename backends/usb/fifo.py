"""The device-side FIFO of a simulated IN endpoint."""

import math
from collections import deque
from collections.abc import Callable

from hwctl.domains.usb.demand import BurstGenerator
from hwctl.domains.usb.host.endpoint_buffer import EndpointBuffer
from hwctl.domains.usb.host.sequence_numbers import get_block_bytes
from hwctl.domains.usb.types import Endpoint


class EndpointFifo:
    """The device-side buffer of a simulated IN endpoint.

    It stores no data, only byte counts: how much of the device's stream has been sent, and which ranges (gaps) were
    lost to buffer overflows. `read_data` gets the content from the device model.

    Args:
        endpoint: The rig's description of the IN endpoint. Lost ranges are aligned to its packet size.
        buffer: The byte counter that tracks the FIFO's fill level and overflows.
        burst_generator: The generator of the bursts of data that the simulated device adds to `buffer`.
    """

    def __init__(self, endpoint: Endpoint, buffer: EndpointBuffer, burst_generator: BurstGenerator) -> None:
        self.buffer = buffer
        self._burst_generator = burst_generator
        self._endpoint_name = endpoint.name
        block_bytes = get_block_bytes(endpoint.counter) if endpoint.counter else 1
        self._gap_alignment_bytes = math.lcm(endpoint.packet_bytes, block_bytes)
        self.restart()

    def restart(self) -> None:
        """Drop the buffered data and restart the stream at offset zero, as when the device is plugged in."""
        self.buffer.dropped_bytes += self.buffer.size_bytes if self.buffer.drops_on_overflow else 0.0
        self.buffer.clear()
        self._sent_bytes = 0
        self._skipped_bytes = 0
        self._dropped_bytes = 0.0
        self._gap_offsets: deque[int] = deque()
        """For each gap that the host has not reached, the number of bytes that are sent before it."""
        self._gap_skipped_bytes: deque[int] = deque()
        """For each gap in `_gap_offsets`, the total number of bytes that are skipped up to its end."""

    def fill(self, now_s: float, is_streaming: bool) -> None:
        """Add the data that the device has produced since the previous call, and record any range lost to overflow.

        If `is_streaming` is false, time advances to `now_s` but no data is added.
        """
        if not is_streaming:
            self._burst_generator.fill_buffer(None, now_s)
            return
        buffer = self.buffer
        previous_dropped_bytes = buffer.dropped_bytes
        self._burst_generator.fill_buffer(buffer, now_s)
        if buffer.dropped_bytes > previous_dropped_bytes:
            self._dropped_bytes += buffer.dropped_bytes - previous_dropped_bytes
            alignment_bytes = self._gap_alignment_bytes
            gap_offset = int(self._sent_bytes + buffer.size_bytes) // alignment_bytes * alignment_bytes
            skipped_bytes = int(self._dropped_bytes) // alignment_bytes * alignment_bytes
            if self._gap_offsets and self._gap_offsets[-1] == gap_offset:
                self._gap_skipped_bytes[-1] = skipped_bytes
            else:
                self._gap_offsets.append(gap_offset)
                self._gap_skipped_bytes.append(skipped_bytes)

    def read_data(self, size_bytes: int, produce: Callable[[str, int, int], bytes]) -> bytes:
        """Consume the next bytes of the device's stream, skipping the ranges that were lost to buffer overflows.

        Args:
            size_bytes: The number of bytes to return.
            produce: The device model's `produce` method, which supplies the content.

        Returns:
            Exactly `size_bytes` bytes.

        Raises:
            ValueError: `produce` returned the wrong number of bytes.
        """
        data = b""
        end_offset = self._sent_bytes + size_bytes
        gap_offsets = self._gap_offsets
        while self._sent_bytes < end_offset:
            while gap_offsets and gap_offsets[0] <= self._sent_bytes:
                gap_offsets.popleft()
                self._skipped_bytes = self._gap_skipped_bytes.popleft()
            chunk_end_offset = min(gap_offsets[0], end_offset) if gap_offsets else end_offset
            chunk_bytes = chunk_end_offset - self._sent_bytes
            data += produce(self._endpoint_name, self._sent_bytes + self._skipped_bytes, chunk_bytes)
            self._sent_bytes = chunk_end_offset
        if len(data) != size_bytes:
            raise ValueError(f"produce() returned {len(data)} bytes; expected {size_bytes}")
        return data
