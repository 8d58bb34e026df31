"""Conversion of exceptions from users' code to hwctl's errors."""

import importlib
import traceback
from pathlib import Path

from hwctl.core.errors import HwctlError


class UserCodeGuard:
    """A reusable context manager that converts an exception or a `sys.exit` call in its block to an hwctl error.

    Args:
        error_class: The class of the error to raise.
        message: The start of the error message. The original exception and its location follow it.
        passthrough: The exception classes to leave unchanged, because their messages are already complete.
    """

    def __init__(
        self, error_class: type[HwctlError], message: str, passthrough: tuple[type[Exception], ...] = ()
    ) -> None:
        self._error_class = error_class
        self._message = message
        self._passthrough = passthrough

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, error_traceback: object) -> None:
        if error is not None and isinstance(error, Exception | SystemExit) and not isinstance(error, self._passthrough):
            raise self._error_class(f"{self._message}: {format_exception(error)}") from error


def format_exception(error: BaseException) -> str:
    """Return `error` formatted as `Type: message (file line N)`.

    The location is the innermost traceback frame in user code, and is omitted if there is none. Frames in hwctl,
    importlib and generated code do not count as user code.
    """
    internal_prefixes = (str(Path(__file__).parents[2]), "<", str(Path(importlib.__file__).parent))
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(internal_prefixes)]
    location_suffix = ""
    if user_frames:
        innermost_frame = user_frames[-1]
        location_suffix = f" ({Path(innermost_frame.filename).name} line {innermost_frame.lineno})"
    return f"{type(error).__name__}: {error}{location_suffix}"
