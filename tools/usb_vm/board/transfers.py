"""Queued, cancellable endpoint transfers, implemented with Linux's asynchronous I/O (<linux/aio_abi.h>)."""

import ctypes
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from board.descriptors import Endpoint

# The system call numbers on x86-64.
SYS_IO_SETUP = 206
SYS_IO_GETEVENTS = 208
SYS_IO_SUBMIT = 209
SYS_IO_CANCEL = 210

IOCB_CMD_PREAD = 0
IOCB_CMD_PWRITE = 1
IOCB_FLAG_RESFD = 1
MAX_EVENTS = 1024
IOCB_STRUCT = struct.Struct("<16xH2xIQQ16xII")
IO_EVENT_STRUCT = struct.Struct("<8xQq8x")

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.argtypes = [ctypes.c_long] * 6
libc.syscall.restype = ctypes.c_long

CompletionCallback = Callable[[bytes], None]


class PendingTransfer(NamedTuple):
    """A submitted USB transfer. It keeps the `struct iocb` and the data buffer alive while the kernel uses them."""

    endpoint: Endpoint
    control_block: ctypes.Array[ctypes.c_char]
    buffer: ctypes.Array[ctypes.c_char]
    on_complete: CompletionCallback | None


class TransferQueue:
    """A queue of reads and writes on the board's USB endpoints, which run asynchronously with Linux AIO.

    `endpoint_fds` maps each endpoint to its file descriptor. Call `dispatch_completions` when `fileno()` is readable.
    """

    def __init__(self, endpoint_fds: dict[Endpoint, int]) -> None:
        self._endpoint_fds = endpoint_fds
        self._event_fd = os.eventfd(0)
        self._event_buffer = ctypes.create_string_buffer(MAX_EVENTS * IO_EVENT_STRUCT.size)
        # The key is the control block's address. A cancelled transfer stays until the kernel has released its memory.
        self._pending_transfers: dict[int, PendingTransfer] = {}
        aio_context = ctypes.c_long()
        invoke_syscall(SYS_IO_SETUP, MAX_EVENTS, ctypes.addressof(aio_context))
        self._aio_context = aio_context.value

    def fileno(self) -> int:
        """Return a file descriptor that is readable when a transfer has completed."""
        return self._event_fd

    def submit_write(self, endpoint: Endpoint, data: bytes, on_complete: CompletionCallback | None = None) -> None:
        """Queue `data` on an IN endpoint. `on_complete` is called once the host has read the data."""
        self._submit_transfer(endpoint, IOCB_CMD_PWRITE, ctypes.create_string_buffer(data, len(data)), on_complete)

    def submit_read(self, endpoint: Endpoint, size_bytes: int, on_complete: CompletionCallback) -> None:
        """Queue a read of up to `size_bytes` on an OUT endpoint. `on_complete` is called with the received data."""
        self._submit_transfer(endpoint, IOCB_CMD_PREAD, ctypes.create_string_buffer(size_bytes), on_complete)

    def count_pending(self, endpoint: Endpoint) -> int:
        """Return the number of transfers submitted on `endpoint` that `dispatch_completions` has not yet processed."""
        return sum(transfer.endpoint == endpoint for transfer in self._pending_transfers.values())

    def cancel_transfers(self, *endpoints: Endpoint) -> None:
        """Cancel the pending transfers on `endpoints`, without calling their callbacks."""
        # The newest is cancelled first, so that a host that is still reading sees no gap.
        for control_block_address, transfer in reversed(list(self._pending_transfers.items())):
            if transfer.endpoint in endpoints:
                self._pending_transfers[control_block_address] = transfer._replace(on_complete=None)
                # The result is ignored: io_cancel reports an error even on success, and a completion always follows.
                libc.syscall(SYS_IO_CANCEL, self._aio_context, control_block_address, 0, 0, 0)

    def dispatch_completions(self) -> None:
        """Remove the finished transfers from the queue, and call `on_complete` for each that succeeded.

        No callback is called for a transfer that was cancelled, or aborted by a reset or a disconnect.
        """
        os.eventfd_read(self._event_fd)
        event_buffer_address = ctypes.addressof(self._event_buffer)
        event_count = invoke_syscall(SYS_IO_GETEVENTS, self._aio_context, 0, MAX_EVENTS, event_buffer_address)
        event_data = ctypes.string_at(self._event_buffer, event_count * IO_EVENT_STRUCT.size)
        for control_block_address, transferred_bytes in IO_EVENT_STRUCT.iter_unpack(event_data):
            transfer = self._pending_transfers.pop(control_block_address)
            if transfer.on_complete and transferred_bytes >= 0:
                transfer.on_complete(ctypes.string_at(transfer.buffer, transferred_bytes))

    def _submit_transfer(
        self,
        endpoint: Endpoint,
        opcode: int,
        buffer: ctypes.Array[ctypes.c_char],
        on_complete: CompletionCallback | None,
    ) -> None:
        packed_control_block = IOCB_STRUCT.pack(
            opcode, self._endpoint_fds[endpoint], ctypes.addressof(buffer), len(buffer), IOCB_FLAG_RESFD, self._event_fd
        )
        control_block = ctypes.create_string_buffer(packed_control_block)
        control_block_address = ctypes.c_long(ctypes.addressof(control_block))
        invoke_syscall(SYS_IO_SUBMIT, self._aio_context, 1, ctypes.addressof(control_block_address))
        self._pending_transfers[control_block_address.value] = PendingTransfer(
            endpoint, control_block, buffer, on_complete
        )


def invoke_syscall(syscall_number: int, *arguments: int) -> int:
    """Make a system call with up to five arguments, and return its result. Raise `OSError` if it fails."""
    padding = [0] * (5 - len(arguments))
    result: int = libc.syscall(syscall_number, *arguments, *padding)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
