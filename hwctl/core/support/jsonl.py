"""Reading and writing of append-only JSON Lines files.

A line without its final newline is incomplete: its writer was killed, ran out of disk space, or is still writing it.
Readers ignore such a line and never modify the file. Only `append_line` removes it.
"""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import sleep
from typing import IO, Any

import msgspec

from hwctl.core.errors import InputError
from hwctl.core.support import codec

_POLL_INTERVAL_S = 0.02
_CHUNK_BYTES = 1 << 16
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def read_lines(path: Path, line_type: Any, is_writer_finished: Callable[[], bool] = lambda: True) -> Generator[Any]:
    """Decode the complete lines of a file.

    Args:
        path: The file to read.
        line_type: The type of each line.
        is_writer_finished: A function that returns True once no more lines will be appended. While it returns False,
            the iterator waits at the end of the file. The default always returns True.

    Yields:
        Each line as a `line_type`.

    Raises:
        InputError: If the file is missing or unreadable, or a complete line is invalid.
    """
    decoder = msgspec.json.Decoder(line_type)
    with _open_for_reading(path) as file:
        for line_number, line in enumerate(_iter_complete_lines(file, is_writer_finished), 1):
            try:
                value = decoder.decode(line)
            except _DECODE_ERRORS as error:
                raise InputError(f"{path} line {line_number} is damaged: {error}") from None
            yield value


def read_last_line(path: Path, line_type: Any) -> Any:
    """Decode the last complete line of `path` as a `line_type`, or return None if there is no complete line."""
    with _open_for_reading(path) as file:
        end_offset = _find_line_start(file, file.seek(0, os.SEEK_END))
        if end_offset == 0:
            return None
        file.seek(_find_line_start(file, end_offset - 1))
        try:
            return msgspec.json.decode(file.readline(), type=line_type)
        except _DECODE_ERRORS as error:
            raise InputError(f"the last line of {path} is damaged: {error}") from None


def count_lines(path: Path) -> int:
    """Return the number of complete lines in `path`."""
    with _open_for_reading(path) as file:
        return sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(_CHUNK_BYTES), b""))


def append_line(path: Path, value: object, sync: bool = False) -> None:
    """Append `value` to the file `path` as one line of JSON.

    If the file ends with an incomplete line, that line is removed first.

    Args:
        path: The file, which is created if necessary. The caller must hold the lock of its directory.
        value: The value to encode.
        sync: Whether to wait until the line is on disk.

    Raises:
        OSError: If the file cannot be written. Its `filename` is `path`.
    """
    try:
        with path.open("a+b") as file:
            file.truncate(_find_line_start(file, file.seek(0, os.SEEK_END)))
            file.write(codec.encode(value) + b"\n")
            if sync:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


class LineWriter:
    """A buffered writer that creates a JSON Lines file and keeps it open between writes.

    A failed write raises an OSError whose `filename` is `path`. Every later call raises the same error, so that nothing
    is appended after an incomplete line.

    Args:
        path: The file to create, which must not exist.
        first_line_fields: Keys and values to add to the first line.
    """

    def __init__(self, path: Path, first_line_fields: dict[str, Any]) -> None:
        self.line_count = 0
        """The number of lines written."""
        self._path = path
        self._first_line_fields = first_line_fields
        self._file = path.open("xb")
        self._error: OSError | None = None

    def write(self, value: msgspec.Struct) -> int:
        """Append `value` as a line, and return the size of that line in bytes."""
        line = codec.encode(value)
        if self.line_count == 0:
            line = codec.encode(msgspec.json.decode(line) | self._first_line_fields)
        self._call_file_method(self._file.write, line + b"\n")
        self.line_count += 1
        return len(line) + 1

    def flush(self) -> None:
        """Make the buffered lines visible to readers."""
        self._call_file_method(self._file.flush)

    def close(self) -> None:
        """Flush and close the file. It is closed even if this raises an OSError."""
        try:
            self._call_file_method(self._file.close)
        finally:
            with suppress(OSError):
                self._file.close()

    def _call_file_method(self, method: Callable[..., object], *arguments: bytes) -> None:
        if self._error is None:
            try:
                method(*arguments)
            except OSError as error:
                self._error = error
        if self._error is not None:
            raise OSError(self._error.errno, self._error.strerror, str(self._path))


@contextmanager
def _open_for_reading(path: Path) -> Iterator[IO[bytes]]:
    if not path.is_file():
        raise InputError(f"{path} is missing")
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _iter_complete_lines(file: IO[bytes], is_writer_finished: Callable[[], bool]) -> Iterator[bytes]:
    while True:
        is_last_pass = is_writer_finished()  # Check before reading, so that no final line is missed.
        for line in file:
            if not line.endswith(b"\n"):
                file.seek(-len(line), os.SEEK_CUR)
                break
            yield line
        if is_last_pass:
            return
        sleep(_POLL_INTERVAL_S)


def _find_line_start(file: IO[bytes], offset: int) -> int:
    """Return the position after the last newline that precedes `offset` in `file`, or 0 if there is none."""
    chunk_bytes = 1  # Usually the preceding byte is a newline.
    while offset > 0:
        chunk_start_offset = file.seek(max(offset - chunk_bytes, 0))
        newline_index = file.read(offset - chunk_start_offset).rfind(b"\n")
        if newline_index >= 0:
            return chunk_start_offset + newline_index + 1
        offset = chunk_start_offset
        chunk_bytes = _CHUNK_BYTES
    return 0
