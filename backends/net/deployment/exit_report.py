"""The file through which a local daemon reports a fatal error to the process that started it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from hwctl.core.errors import FileError, HwctlError, InputError
from hwctl.core.support import codec, files


class ExitReport(Struct, frozen=True):
    """The error that terminated a local daemon, which the daemon writes to a file for its parent process to read."""

    message: str
    is_input_error: bool
    is_config_error: bool = False
    """Whether the error is in the daemon config. `message` then omits the path of the config."""


@contextmanager
def report_fatal_error(report_path: Path | None, config_path: Path) -> Iterator[None]:
    """Write an `ExitReport` if the block raises an `HwctlError`, and re-raise the error.

    Args:
        report_path: The file to write, or None to write no report.
        config_path: The daemon config. A `FileError` for this path is reported as a config error.

    Raises:
        HwctlError: The error that the block raised.
    """
    try:
        yield
    except HwctlError as error:
        if isinstance(error, FileError) and error.path == config_path:
            report = ExitReport(error.reason, is_input_error=True, is_config_error=True)
        else:
            report = ExitReport(str(error), is_input_error=isinstance(error, InputError))
        if report_path is not None:
            files.write_atomic(report_path, codec.encode(report))
        raise
