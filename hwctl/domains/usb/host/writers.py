"""The host's side of an OUT endpoint."""

import math
from typing import override

from hwctl.domains.usb.demand import BurstGenerator
from hwctl.domains.usb.host.channel import TIMEOUT_MARGIN, EndpointChannel, HostContext
from hwctl.domains.usb.host.sequence_numbers import generate_numbered_stream
from hwctl.domains.usb.host.sources import MessageSource
from hwctl.domains.usb.port import Port, TransferError
from hwctl.domains.usb.types import CounterFormat, Endpoint, QueueSegment


class EndpointWriter(EndpointChannel):
    """With no source and no generated data, it has nothing to send."""

    @override
    def transfer(self, port: Port, packet_count: int) -> bool:
        return False

    @override
    def get_queue_state(self, now_s: float) -> tuple[list[QueueSegment], float, float]:
        return [], 0.0, 0.0

    def send(self, port: Port, data: bytes) -> int | None:
        """Write once, and account for what was accepted, even by a transfer that then failed."""
        start_s = self._clock()
        written_bytes = None
        try:
            written_bytes = port.write(
                self.endpoint, data, TIMEOUT_MARGIN * len(data) / self._max_bytes_per_s + port.grace_s
            )
        except TransferError as error:
            written_bytes = error.count or None
            if error.count is None:
                self._report_integrity_event("possible repeat", self.offset, bytes=len(data), cause=str(error))
            raise
        finally:
            if written_bytes is None:
                self._start_backoff(start_s, self._clock())
            else:
                self._record_write(written_bytes, start_s)
        return written_bytes

    def _record_write(self, written_bytes: int, start_s: float) -> None:
        if written_bytes:
            self.offset += written_bytes
            self.buffer.remove(written_bytes, start_s, self._clock())


class GeneratedWriter(EndpointWriter):
    """Sends a numbered stream, so that a loopback can be checked."""

    def __init__(
        self, endpoint: Endpoint, context: HostContext, burst_generator: BurstGenerator, sends_zeros: bool
    ) -> None:
        super().__init__(endpoint, context)
        self._burst_generator = burst_generator
        self._sends_zeros = sends_zeros
        self._counter = endpoint.counter or CounterFormat()

    @override
    def transfer(self, port: Port, packet_count: int) -> bool:
        now_s = self._clock()
        buffer = self.buffer
        packet_bytes = self.endpoint.packet_bytes
        self._burst_generator.fill_buffer(buffer, now_s)
        size_bytes = min(packet_count, int(buffer.size_bytes / packet_bytes + 1e-9)) * packet_bytes
        if not size_bytes or now_s < self._backoff_until_s:
            return False
        if self._sends_zeros:
            data = bytes(size_bytes)
        else:
            data = generate_numbered_stream(self._counter, self.offset, size_bytes)
        written_bytes = self.send(port, data)
        return written_bytes == size_bytes and buffer.size_bytes >= packet_bytes

    @override
    def get_queue_state(self, now_s: float) -> tuple[list[QueueSegment], float, float]:
        self._burst_generator.fill_buffer(self.buffer, now_s)
        queue, overdue_bytes = self.buffer.get_queue_state(now_s)
        return queue, overdue_bytes, self._burst_generator.rate_bytes_per_s


class SourceWriter(EndpointWriter):
    """Sends the user's messages, at the endpoint's rate if it has one. Nothing is ever dropped."""

    def __init__(self, endpoint: Endpoint, context: HostContext, source: MessageSource) -> None:
        super().__init__(endpoint, context)
        self.source = source
        self._last_fill_s = 0.0
        self._unpaced_buffer_bytes = self.buffer.capacity_bytes
        self.buffer.capacity_bytes = math.inf

    @override
    def transfer(self, port: Port, packet_count: int) -> bool:
        now_s = self._clock()
        self._fill_buffer(now_s)
        pending_transfers = self.source.pending_transfers
        packet_bytes = self.endpoint.packet_bytes
        while pending_transfers and packet_count > 0 and now_s >= self._backoff_until_s:
            data = pending_transfers[0]
            max_bytes = min(int(self.buffer.size_bytes + 1e-6), packet_count * packet_bytes)
            size_bytes = len(data) if len(data) <= max_bytes else max_bytes - max_bytes % packet_bytes
            if data and not size_bytes:
                return False
            if self.send(port, bytes(data[:size_bytes])) != size_bytes:
                return False
            packet_count -= max((size_bytes + packet_bytes - 1) // packet_bytes, 1)
        return bool(pending_transfers) and packet_count <= 0 and self.buffer.size_bytes > 0

    @override
    def get_queue_state(self, now_s: float) -> tuple[list[QueueSegment], float, float]:
        self._fill_buffer(now_s)
        has_unbuffered_data = self.source.pending_bytes > self.buffer.size_bytes + 1e-6
        queue, overdue_bytes = self.buffer.get_queue_state(now_s)
        return queue, overdue_bytes, self.declared_bytes_per_s if has_unbuffered_data else 0.0

    @override
    def _record_write(self, written_bytes: int, start_s: float) -> None:
        super()._record_write(written_bytes, start_s)
        self.source.mark_sent(written_bytes)

    def _fill_buffer(self, now_s: float) -> None:
        self.source.prefetch()
        rate_bytes_per_s = self.endpoint.rate_bytes_per_s
        due_bytes = (
            rate_bytes_per_s * (now_s - self._last_fill_s)
            if rate_bytes_per_s
            else self._unpaced_buffer_bytes - self.buffer.size_bytes
        )
        self.buffer.add(self._last_fill_s, now_s, min(due_bytes, self.source.pending_bytes - self.buffer.size_bytes))
        self._last_fill_s = now_s
