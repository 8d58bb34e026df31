"""Sinks, which write the data of an IN endpoint to a file or pass it to a callable, in stream order."""

import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import override

from hwctl.core.errors import BackendError
from hwctl.core.support.user_errors import format_exception

FLUSH_TIMEOUT_S = 5.0
"""The time without progress after which `QueuedSink.close` abandons the queued data."""
_QUEUE_ITEM_OVERHEAD_BYTES = 100
"""The approximate memory that a queued transfer uses in addition to its data."""


class SinkFailed(Exception):
    """Raised when an IN endpoint's data can no longer be written to its file or callable.

    The exception has no message. `Sink.close` later reports the cause and the stream offset.
    """


class Sink:
    """A writer that passes an IN endpoint's data to a file or a callable, on the caller's thread.

    Simulations use this class, because simulated time does not advance while a write blocks.

    Args:
        endpoint_name: The IN endpoint's name, for error messages.
        target: The file to write, or a callable that receives the data of each transfer.
    """

    def __init__(self, endpoint_name: str, target: Path | Callable[[bytes], object]) -> None:
        self._endpoint_name = endpoint_name
        self._target = target
        self._file = target.open("ab", buffering=0) if isinstance(target, Path) else None
        self._offset = 0
        self._is_active = False
        self._error_message: str | None = None

    def activate(self) -> None:
        """Start accepting data. If the sink writes to a regular file, truncate that file first.

        This is called after the device has started, so that a failed start leaves an existing capture intact.
        """
        if self._file and isinstance(self._target, Path) and self._target.is_file():
            self._file.truncate(0)
        self._is_active = True

    def raise_if_failed(self) -> None:
        """Raise `SinkFailed` if a write has failed, or if a `QueuedSink` has exceeded `max_queue_bytes`."""
        if self._error_message:
            raise SinkFailed

    def put(self, data: bytes) -> None:
        """Write `data` to the file or callable. Before `activate` is called, `data` is discarded.

        Raises:
            SinkFailed: This write or an earlier one failed.
        """
        self._write_to_target(data)
        self.raise_if_failed()

    def close(self) -> None:
        """Close the file, if any. If the sink has failed, raise `BackendError` with the cause and the stream offset."""
        if self._file:
            self._file.close()
        if self._error_message:
            path_prefix = f"{self._target}, " if self._file else ""
            raise BackendError(
                f'{path_prefix}the sink of "{self._endpoint_name}" stopped at offset {self._offset}: '
                f"{self._error_message}"
            )

    def _write_to_target(self, data: bytes) -> bool:
        """Write `data` to the file or callable, or discard it if `activate` has not been called yet.

        Returns:
            False if the write raised an exception, whose message is saved for `close`. Otherwise True.
        """
        if not self._is_active:  # Data that is drained after a failed start sequence is discarded.
            return True
        try:
            if callable(self._target):
                self._target(data)
                self._offset += len(data)
            while self._file and data:
                written_bytes = self._file.write(data)
                self._offset += written_bytes
                data = data[written_bytes:]
        except Exception as error:
            self._error_message = (
                error.strerror if self._file and isinstance(error, OSError) else format_exception(error)
            )
            return False
        return True


class QueuedSink(Sink):
    """A sink that writes on a background thread, because a real device keeps streaming while a write blocks.

    Args:
        endpoint_name: The IN endpoint's name, for error messages.
        target: The file to write, or a callable that receives the data of each transfer.
        max_queue_bytes: The limit on the bytes that are queued but not yet written. Once the queue exceeds this limit,
            `put` raises `SinkFailed`.
    """

    def __init__(self, endpoint_name: str, target: Path | Callable[[bytes], object], max_queue_bytes: int) -> None:
        super().__init__(endpoint_name, target)
        self._max_queue_bytes = max_queue_bytes
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._enqueued_bytes = 0
        self._written_bytes = 0
        self._is_cancelled = False
        self._writer_finished = threading.Event()
        self._thread = threading.Thread(target=self._run_write_loop, name="hwctl-sink", daemon=True)
        self._thread.start()

    @override
    def put(self, data: bytes) -> None:
        if not self._error_message and self._enqueued_bytes - self._written_bytes > self._max_queue_bytes:
            self._error_message = f"it is too slow, and its queue exceeded max_queue_bytes={self._max_queue_bytes:,}"
        self.raise_if_failed()
        self._enqueued_bytes += len(data) + _QUEUE_ITEM_OVERHEAD_BYTES
        self._queue.put(data)

    @override
    def close(self) -> None:
        """Wait for the queued data to be written, then close the sink.

        The wait ends early if no data is written for `FLUSH_TIMEOUT_S`. If the sink has already failed, the entire wait
        is limited to that time.
        """
        self._queue.put(None)
        try:
            previous_offset = self._offset
            while not self._writer_finished.wait(FLUSH_TIMEOUT_S) and not self._error_message:
                if self._offset == previous_offset:
                    self._error_message = f"it accepted no data for {FLUSH_TIMEOUT_S:g} s"
                    break
                previous_offset = self._offset
        except KeyboardInterrupt:
            self._error_message = self._error_message or "it was interrupted with data still queued"
        self._is_cancelled = True
        self._thread.join(FLUSH_TIMEOUT_S / 5)
        super().close()

    def _run_write_loop(self) -> None:
        while True:
            data = self._queue.get()
            if data is None or self._is_cancelled or not self._write_to_target(data):
                break
            self._written_bytes += len(data) + _QUEUE_ITEM_OVERHEAD_BYTES
        self._writer_finished.set()
