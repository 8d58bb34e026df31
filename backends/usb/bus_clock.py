"""The clock of the simulated bus, which advances as transactions fill frames."""

from hwctl.domains.usb.frames import FrameBudget


class BusClock:
    """The clock of a simulated USB bus, which advances by the time that each transaction occupies in a frame.

    A transaction never spans two frames, so the end of a frame may be unused.

    Args:
        frame_budget: The duration of a frame, its capacity for bulk transfers in bytes, and a transaction's overhead.
        pace: The speed factor of the bus. A frame lasts its duration in the USB specification divided by `pace`.
        frame_aligned: Whether each transfer occupies an integer number of frames.
    """

    def __init__(self, frame_budget: FrameBudget, pace: float = 1.0, frame_aligned: bool = False) -> None:
        self.frame_s = frame_budget.timing.frame_s / pace
        self.now_s = 0.0
        self._frame_aligned = frame_aligned
        self._overhead_bytes = frame_budget.timing.overhead_bytes
        self._bulk_bytes_per_frame = frame_budget.bulk_bytes
        self._frame_index = 0
        self._used_bytes = 0
        """The elapsed part of the current frame, in bytes of bus capacity."""

    def transfer_packets(self, packet_count: int, packet_bytes: int) -> None:
        """Advance the clock by `packet_count` transactions, each with a payload of `packet_bytes`."""
        transaction_bytes = packet_bytes + self._overhead_bytes
        overflow_packet_count = packet_count - (self._bulk_bytes_per_frame - self._used_bytes) // transaction_bytes
        if overflow_packet_count > 0:
            full_frame_count, last_packet_index = divmod(
                overflow_packet_count - 1, self._bulk_bytes_per_frame // transaction_bytes
            )
            self._frame_index += full_frame_count + 1
            self._used_bytes = (last_packet_index + 1) * transaction_bytes
        else:
            self._used_bytes += packet_count * transaction_bytes
        self.now_s = max((self._frame_index + self._used_bytes / self._bulk_bytes_per_frame) * self.frame_s, self.now_s)

    def begin_transfer(self, call_s: float) -> None:
        """Advance the clock by `call_s`, the software overhead of one transfer.

        If transfers are frame-aligned, the transfer may then use the whole capacity of the current frame.
        """
        self.advance_to(self.now_s + call_s)
        if self._frame_aligned:
            self._used_bytes = 0

    def end_transfer(self) -> None:
        """Advance the clock to the end of a partly used frame, if transfers are frame-aligned."""
        if self._frame_aligned and self._used_bytes:
            self._frame_index += 1
            self._used_bytes = 0
            self.now_s = self._frame_index * self.frame_s

    def estimate_packets_before(self, packet_bytes: int, time_s: float) -> int:
        """Estimate how many packets of size `packet_bytes` can start between `now_s` and the later time `time_s`."""
        packets_per_frame = self._bulk_bytes_per_frame // (packet_bytes + self._overhead_bytes)
        return int((time_s - self.now_s) / self.frame_s * packets_per_frame) + 1

    def advance_to(self, time_s: float) -> None:
        """Advance the clock to `time_s` with the bus idle. Do nothing if that time has already passed."""
        if time_s > self.now_s:
            elapsed_bytes = int(time_s / self.frame_s * self._bulk_bytes_per_frame + 0.999)
            self._frame_index, self._used_bytes = divmod(elapsed_bytes, self._bulk_bytes_per_frame)
            self.now_s = max((self._frame_index + self._used_bytes / self._bulk_bytes_per_frame) * self.frame_s, time_s)
