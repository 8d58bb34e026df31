"""Sources, which supply the data of an OUT endpoint from a file (one message) or from an iterable of messages."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from io import IOBase
from pathlib import Path
from typing import Any, override

from hwctl.core.errors import BackendError
from hwctl.core.support.user_errors import format_exception
from hwctl.domains.usb.types import Endpoint

_FILE_BLOCK_BYTES = 1 << 20
"""The size of a file read. It is a multiple of every packet size, so that only a file's last packet can be short."""
_MAX_PREFETCH_TRANSFERS = 4096


def split_into_transfers(message: bytes, endpoint: Endpoint) -> list[bytes]:
    """Return the transfers for one OUT message: the message, possibly followed by a zero-length packet.

    That packet is added if `endpoint.zlp` is set and the message's length is a positive multiple of the packet size.
    """
    if endpoint.zlp and message and len(message) % endpoint.packet_bytes == 0:
        return [message, b""]
    return [message]


class MessageSource:
    """A reader that buffers the data for an OUT endpoint from a file or an iterable, on the caller's thread.

    Simulations use this class, because simulated time does not advance while a read blocks.

    Args:
        endpoint: The OUT endpoint that receives the data.
        content: The data to send. A path or an open binary file is sent as one message. Any other iterable yields one
            message per item.
        prefetch_bytes: The read-ahead limit. Reading from `content` pauses while at least this many bytes are unsent.
    """

    def __init__(self, endpoint: Endpoint, content: Path | Iterable[bytes], prefetch_bytes: float) -> None:
        self._endpoint = endpoint
        self._prefetch_bytes = prefetch_bytes
        if isinstance(content, Path | IOBase):
            self._unread_transfers = self._iter_file_transfers(content)
        else:
            self._unread_transfers = self._iter_message_transfers(content)
        self.pending_transfers: deque[memoryview] = deque()
        """The data that has been prefetched but not sent, one item for each transfer."""
        self._read_bytes = 0
        self._sent_bytes = 0
        self._has_ended = False
        self._error_message: str | None = None

    @property
    def pending_bytes(self) -> int:
        """The number of bytes that have been prefetched but not sent."""
        return self._read_bytes - self._sent_bytes

    @property
    def exhausted(self) -> bool:
        """Whether the file or iterable has been read to its end without error, and all of its data has been sent."""
        return self._has_ended and not self._error_message and not self.pending_transfers

    def prefetch(self) -> None:
        """Read ahead from the file or iterable into `pending_transfers`, until about `prefetch_bytes` are buffered.

        Reading also pauses at `_MAX_PREFETCH_TRANSFERS` transfers. A `QueuedMessageSource` reads in the background.

        Raises:
            BackendError: Reading the content failed, and all of the data before the failure has been sent.
        """
        self._request_prefetch()
        if self._error_message and not self.pending_transfers:
            raise BackendError(
                f'the source of "{self._endpoint.name}" stopped at offset {self._sent_bytes}: {self._error_message}'
            )

    def mark_sent(self, size_bytes: int) -> None:
        """Consume `size_bytes` bytes of the first pending transfer, and remove that transfer if it is now empty."""
        self._sent_bytes += size_bytes
        self.pending_transfers[0] = self.pending_transfers[0][size_bytes:]
        if not self.pending_transfers[0]:
            self.pending_transfers.popleft()

    def close(self) -> None:
        """Stop reading from the file or iterable, and drop the reference to its iterator."""
        self._unread_transfers = iter(())

    def _request_prefetch(self) -> None:
        self._read_transfers()

    def _read_transfers(self) -> None:
        try:
            while (
                not self._has_ended
                and self.pending_bytes < self._prefetch_bytes
                and len(self.pending_transfers) < _MAX_PREFETCH_TRANSFERS
            ):
                transfer_data = next(self._unread_transfers)
                self.pending_transfers.append(memoryview(transfer_data))
                self._read_bytes += len(transfer_data)
        except Exception as error:
            self._error_message = None if isinstance(error, StopIteration) else format_exception(error)
            self._has_ended = True

    def _iter_file_transfers(self, path_or_file: Any) -> Iterator[bytes]:
        with path_or_file.open("rb") if isinstance(path_or_file, Path) else nullcontext(path_or_file) as file:
            block = file.read(_FILE_BLOCK_BYTES)
            while next_block := file.read(_FILE_BLOCK_BYTES):
                yield block
                block = next_block
        if block:
            yield from split_into_transfers(block, self._endpoint)

    def _iter_message_transfers(self, messages: Iterable[bytes]) -> Iterator[bytes]:
        for message in messages:
            message_copy = bytes(memoryview(message))  # The iterable may reuse a mutable buffer.
            yield from split_into_transfers(message_copy, self._endpoint)


class QueuedMessageSource(MessageSource):
    """A source that prefetches on a background thread, so that a blocking iterable does not delay other endpoints."""

    def __init__(self, endpoint: Endpoint, content: Path | Iterable[bytes], prefetch_bytes: float) -> None:
        super().__init__(endpoint, content, prefetch_bytes)
        self._prefetch_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_prefetch_loop, name="hwctl-source", daemon=True)
        self._thread.start()

    @override
    def close(self) -> None:
        super().close()
        self._has_ended = True
        self._prefetch_requested.set()
        self._thread.join(0.2)  # A thread that is blocked in the user's iterable cannot be terminated.

    @override
    def _request_prefetch(self) -> None:
        if not self._has_ended and 2 * self.pending_bytes < self._prefetch_bytes:
            self._prefetch_requested.set()

    def _run_prefetch_loop(self) -> None:
        while not self._has_ended:
            self._read_transfers()
            self._prefetch_requested.wait()
            self._prefetch_requested.clear()
