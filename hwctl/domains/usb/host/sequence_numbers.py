"""Generation and verification of streams with sequence numbers, which let the host detect dropped data."""

import numpy as np
from numpy.typing import NDArray

from hwctl.domains.usb.types import CounterFormat

_ANY_SEQUENCE_NUMBER = -1


def get_block_bytes(counter: CounterFormat) -> int:
    """Return the size of one numbered block of a stream, including its sequence number."""
    return counter.block_bytes or counter.size_bytes


def generate_numbered_stream(counter: CounterFormat, offset: int, size_bytes: int) -> bytes:
    """Return the bytes from `offset` to `offset + size_bytes` of a synthetic stream with sequence numbers.

    The stream consists of zero-filled blocks, each of which starts with its index in the format of `counter`.
    """
    block_bytes = get_block_bytes(counter)
    first_block_index, skipped_bytes = divmod(offset, block_bytes)
    block_count = (skipped_bytes + size_bytes) // block_bytes + 1
    stream_buffer = bytearray(block_count * block_bytes)
    sequence_numbers = _get_sequence_number_view(counter, stream_buffer, block_count)
    sequence_numbers[:] = np.arange(first_block_index, first_block_index + block_count, dtype=np.uint64)
    return bytes(stream_buffer[skipped_bytes : skipped_bytes + size_bytes])


class SequenceChecker:
    """A checker that finds gaps in a stream's sequence numbers, and counts the verified and the missing bytes."""

    def __init__(self, counter: CounterFormat) -> None:
        self._counter = counter
        self._block_bytes = get_block_bytes(counter)
        self.verified_bytes = 0
        self.missing_bytes = 0
        self.restart()

    def restart(self) -> None:
        """Discard any partial block, and accept any sequence number in the next block."""
        self._partial_block = b""
        self._expected_number = _ANY_SEQUENCE_NUMBER

    def check(self, data: bytes, offset: int) -> tuple[int, int] | None:
        """Verify the sequence numbers in the next chunk of the stream.

        Args:
            data: The next bytes of the stream. An incomplete block at the end is kept for the next call.
            offset: The position of `data[0]` in the stream, in bytes.

        Returns:
            None if the numbers are contiguous. Otherwise the stream offset of the first gap, and a lower bound on the
            bytes that are missing in all of the chunk's gaps.
        """
        offset -= len(self._partial_block)
        data = self._partial_block + data
        block_count = len(data) // self._block_bytes
        self._partial_block = data[block_count * self._block_bytes :]
        if not block_count:
            return None
        sequence_numbers = _get_sequence_number_view(self._counter, data, block_count)
        modulus = 256**self._counter.size_bytes
        gap_lengths = {}  # The number of skipped blocks, by the index of the block that follows the gap.
        first_sequence_number = int(sequence_numbers[0])
        if self._expected_number not in (_ANY_SEQUENCE_NUMBER, first_sequence_number):
            gap_lengths[0] = (first_sequence_number - self._expected_number) % modulus
        increments = sequence_numbers[1:] - sequence_numbers[:-1]
        for block_index in np.flatnonzero(increments != 1):
            gap_lengths[int(block_index) + 1] = (int(increments[block_index]) - 1) % modulus
        self._expected_number = (int(sequence_numbers[-1]) + 1) % modulus
        self.verified_bytes += (block_count - len(gap_lengths)) * self._block_bytes
        if not gap_lengths:
            return None
        # A 32-bit or 64-bit number that decreases indicates a repeat or a restart, not billions of lost blocks.
        missing_block_count = sum(
            gap_length for gap_length in gap_lengths.values() if gap_length < modulus // 2 or modulus <= 2**16
        )
        missing_bytes = self._block_bytes * missing_block_count
        self.missing_bytes += missing_bytes
        return offset + min(gap_lengths) * self._block_bytes, missing_bytes


def _get_sequence_number_view(counter: CounterFormat, data: bytes | bytearray, block_count: int) -> NDArray[np.uint64]:
    """Return a strided view of the sequence numbers of the first `block_count` blocks in `data`."""
    byte_order_prefix = "<" if counter.byte_order == "little" else ">"
    return np.ndarray(
        (block_count,), f"{byte_order_prefix}u{counter.size_bytes}", data, strides=(get_block_bytes(counter),)
    )
