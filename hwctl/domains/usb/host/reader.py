"""The host's side of an IN endpoint."""

from typing import override

from hwctl.domains.usb.host.channel import TIMEOUT_MARGIN, EndpointChannel, HostContext
from hwctl.domains.usb.host.sequence_numbers import SequenceChecker
from hwctl.domains.usb.host.sinks import Sink, SinkFailed
from hwctl.domains.usb.port import Port, TransferError
from hwctl.domains.usb.types import Endpoint, QueueSegment


class EndpointReader(EndpointChannel):
    """The host cannot see into a device. A read that ends early shows it empty; a full one, that data flows."""

    def __init__(self, endpoint: Endpoint, context: HostContext, sink: Sink | None) -> None:
        super().__init__(endpoint, context)
        self._sink = sink
        self.sequence_checker = SequenceChecker(endpoint.counter) if endpoint.counter else None
        self._may_overflow = self.buffer.drops_on_overflow and not endpoint.counter and not endpoint.continuous
        """Unseen, that is. It is reported once each time that the host falls behind."""
        self.restart()

    @property
    def drain_time_s(self) -> float:
        return self.buffer.capacity_bytes / self._max_bytes_per_s

    def restart(self) -> None:
        self.buffer.clear()
        self._estimated_bytes_per_s = self.declared_bytes_per_s
        self._last_read_s = self._clock()
        self._is_overflowing = False
        if self.sequence_checker:
            self.sequence_checker.restart()

    @override
    def transfer(self, port: Port, packet_count: int) -> bool:
        start_s = self._clock()
        if start_s < self._backoff_until_s:
            return False
        packet_bytes = self.endpoint.packet_bytes
        size_bytes = packet_count * packet_bytes
        # A device that has nothing keeps a read waiting, so the wait is fitted to what it should have.
        expected_bytes = min(
            self.buffer.size_bytes + self._estimated_bytes_per_s * (start_s - self._last_read_s), size_bytes
        )
        timeout_s = TIMEOUT_MARGIN * expected_bytes / self._max_bytes_per_s + port.grace_s
        read_bytes = self.receive(port, size_bytes, timeout_s)
        end_s = self._clock()
        timed_out = end_s - start_s >= timeout_s
        was_truncated = (
            timed_out and read_bytes % packet_bytes == 0 and 1.5 * read_bytes > timeout_s * self._max_bytes_per_s
        )
        has_pending_data = not self.endpoint.continuous and (read_bytes == size_bytes or was_truncated)
        if timed_out and not read_bytes and not self.endpoint.continuous:
            self._start_backoff(start_s, end_s)
        self._update_buffer_estimate(read_bytes, has_pending_data, start_s, end_s)
        return has_pending_data

    def receive(self, port: Port, size_bytes: int, timeout_s: float) -> int:
        """Read, and pass on all that came, even from a transfer that then failed."""
        data = b""
        try:
            data = port.read(self.endpoint, size_bytes, timeout_s)
        except TransferError as error:
            data = error.data
            raise
        finally:
            if data:
                if self.sequence_checker and (sequence_gap := self.sequence_checker.check(data, self.offset)):
                    gap_offset, missing_bytes = sequence_gap
                    self._report_integrity_event("gap", gap_offset, missing_bytes=missing_bytes)
                self.offset += len(data)
                if self._sink:
                    self._sink.put(data)
        return len(data)

    @override
    def get_queue_state(self, now_s: float) -> tuple[list[QueueSegment], float, float]:
        queue, overdue_bytes = self.buffer.get_queue_state(now_s)
        elapsed_s = now_s - self._last_read_s
        new_bytes = min(self._estimated_bytes_per_s * elapsed_s, self.buffer.capacity_bytes - self.buffer.size_bytes)
        if new_bytes > 0:
            queue.append((elapsed_s, 0.0, new_bytes))
            overdue_bytes += new_bytes * max(1 - self.endpoint.deadline_s / elapsed_s, 0)
        return queue, overdue_bytes, self._estimated_bytes_per_s

    def read_remaining_data(self, port: Port) -> bool:
        """Read once outside any mix, and say whether there may be more. Nothing is raised."""
        size_bytes = self.endpoint.packet_bytes * 256
        try:
            return (
                self.receive(port, size_bytes, TIMEOUT_MARGIN * size_bytes / self._max_bytes_per_s + port.grace_s) > 0
            )
        except TransferError as error:
            self.report_possible_loss(str(error))
        except SinkFailed:  # closing the sink reports it
            pass
        return False

    def _update_buffer_estimate(self, read_bytes: int, has_pending_data: bool, start_s: float, end_s: float) -> None:
        """Bring the guess at the device's buffer into line with what a read has shown."""
        buffer = self.buffer
        elapsed_s = end_s - self._last_read_s
        new_bytes = max(read_bytes - buffer.size_bytes, 0)
        previous_dropped_bytes = buffer.dropped_bytes
        if read_bytes > new_bytes:
            buffer.remove(read_bytes - new_bytes, start_s, end_s)
        if has_pending_data:
            self._estimated_bytes_per_s = self.declared_bytes_per_s
        else:
            self._estimated_bytes_per_s = min(new_bytes / max(elapsed_s, 1e-9), self.declared_bytes_per_s)
        buffer.add(self._last_read_s, end_s, max(self._estimated_bytes_per_s * elapsed_s, new_bytes))
        if new_bytes:
            buffer.remove(new_bytes, start_s, end_s)
        if self._may_overflow and not self._is_overflowing:
            max_produced_bytes = self.declared_bytes_per_s * (start_s - self._last_read_s)
            was_buffer_full = min(read_bytes + self.endpoint.packet_bytes, max_produced_bytes) > buffer.capacity_bytes
            if was_buffer_full or (has_pending_data and buffer.dropped_bytes > previous_dropped_bytes):
                self._is_overflowing = True
                self._report_integrity_event(
                    "possible loss", self.offset - read_bytes, cause="its buffer may have overflowed"
                )
        if not has_pending_data:
            buffer.clear()
            self._is_overflowing = False
        self._last_read_s = end_s
