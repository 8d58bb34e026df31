"""The board's firmware, which answers vendor requests, streams incrementing counters and echoes commands."""

import struct

from board.descriptors import (
    COMMAND_ENDPOINT,
    ECHO_ENDPOINT,
    ENDPOINTS,
    FAST_STREAM_ENDPOINT,
    INTERRUPT_ENDPOINT,
    SCRIPTED_ENDPOINT,
    SLOW_STREAM_ENDPOINT,
    Endpoint,
)
from board.functionfs import SetupPacket
from board.transfers import TransferQueue

# The vendor requests, as (bmRequestType, bRequest). Any other request stalls.
START_REQUEST = (0x40, 1)  # Discards all queued data, then streams little-endian uint32 counters from 0.
STOP_REQUEST = (0x40, 2)  # Stops the streams, and discards their queued data.
SEND_REQUEST = (0x40, 3)  # Sends wValue bytes on the scripted endpoint; byte k is k % 256.
READ_COUNTS_REQUEST = (0xC0, 4)  # Returns the numbers of start and of stop requests, as two uint32 values.

STREAM_ENDPOINTS = (FAST_STREAM_ENDPOINT, SLOW_STREAM_ENDPOINT)
COUNTERS_PER_BLOCK = 8192
QUEUED_BLOCK_COUNT = 2
ECHO_BUFFER_COUNT = 64
MAX_QUEUED_SENDS = 256
SCRIPTED_DATA = bytes(range(256)) * 256

# A block is computed as one large integer, which is much faster than packing each counter.
PACKED_OFFSETS = int.from_bytes(struct.pack(f"<{COUNTERS_PER_BLOCK}I", *range(COUNTERS_PER_BLOCK)), "little")
PACKED_ONES = int.from_bytes(struct.pack("<I", 1) * COUNTERS_PER_BLOCK, "little")


def build_counter_block(block_index: int) -> bytes:
    """Return block `block_index` of the test data stream, which counts up from 0 in little-endian uint32 values.

    Each block has `COUNTERS_PER_BLOCK` values.
    """
    first_counter = block_index * COUNTERS_PER_BLOCK % 2**32
    return (PACKED_OFFSETS + first_counter * PACKED_ONES).to_bytes(4 * COUNTERS_PER_BLOCK, "little")


class BoardFirmware:
    """An emulated USB test board, which echoes commands, and starts or stops streams on control requests.

    Args:
        transfer_queue: The queue to which the firmware submits its endpoint reads and writes.
        command_packet_bytes: The `wMaxPacketSize` of the command endpoint, in bytes. Each command read has this size.
    """

    def __init__(self, transfer_queue: TransferQueue, command_packet_bytes: int) -> None:
        self._transfer_queue = transfer_queue
        self._command_packet_bytes = command_packet_bytes
        self._start_count = 0
        self._stop_count = 0

    def reset(self) -> None:
        """Cancel all transfers and enter the power-on state, in which the board echoes commands but streams no data."""
        self._transfer_queue.cancel_transfers(*ENDPOINTS)
        # dummy_hcd moves a write of up to 64 bytes into the device's only FIFO, where a start request could not discard
        # it. This byte, which the host never reads, keeps that FIFO occupied.
        self._transfer_queue.submit_write(INTERRUPT_ENDPOINT, b"\0")
        self._start_echo()

    def handle_request(self, request: SetupPacket) -> bytes | None:
        """Execute a control request. Return the response data, or None to stall the request."""
        request_key = request.request_type, request.request
        if request_key == READ_COUNTS_REQUEST:
            return struct.pack("<2I", self._start_count, self._stop_count)
        if request.length:
            return None
        if request_key == START_REQUEST:
            self._start_streams()
        elif request_key == STOP_REQUEST:
            self._stop_streams()
        elif request_key == SEND_REQUEST and self._transfer_queue.count_pending(SCRIPTED_ENDPOINT) < MAX_QUEUED_SENDS:
            self._transfer_queue.submit_write(SCRIPTED_ENDPOINT, SCRIPTED_DATA[: request.value])
        else:
            return None
        return b""

    def _start_streams(self) -> None:
        self._start_count += 1
        self._transfer_queue.cancel_transfers(*STREAM_ENDPOINTS, COMMAND_ENDPOINT, ECHO_ENDPOINT, SCRIPTED_ENDPOINT)
        self._start_echo()
        for endpoint in STREAM_ENDPOINTS:
            for block_index in range(QUEUED_BLOCK_COUNT):
                self._send_block(endpoint, block_index)

    def _stop_streams(self) -> None:
        self._stop_count += 1
        self._transfer_queue.cancel_transfers(*STREAM_ENDPOINTS)

    def _send_block(self, endpoint: Endpoint, block_index: int) -> None:
        self._transfer_queue.submit_write(
            endpoint,
            build_counter_block(block_index),
            on_complete=lambda _: self._send_block(endpoint, block_index + QUEUED_BLOCK_COUNT),
        )

    def _start_echo(self) -> None:
        for _ in range(ECHO_BUFFER_COUNT):
            self._submit_command_read()

    def _submit_command_read(self) -> None:
        # Each transfer is one packet, because a longer transfer would withhold full packets until a short one arrived.
        self._transfer_queue.submit_read(COMMAND_ENDPOINT, self._command_packet_bytes, self._send_echo)

    def _send_echo(self, packet: bytes) -> None:
        # The buffer is resubmitted only after the host has read its echo, which provides back-pressure.
        self._transfer_queue.submit_write(ECHO_ENDPOINT, packet, on_complete=lambda _: self._submit_command_read())
