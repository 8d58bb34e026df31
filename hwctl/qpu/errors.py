"""The error type that confines a failure to one circuit, so that the rest of its batch still runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from hwctl.core.errors import InputError

_MAX_MESSAGE_LENGTH = 300


class CircuitError(InputError):
    """An error that prevents one circuit from running and does not affect the other circuits in its batch."""


def format_error_message(error: object) -> str:
    """Return the message of `error`, an exception or a string, on one line of at most 300 characters."""
    message = str(getattr(error, "message", error))
    return " ".join(message.split())[:_MAX_MESSAGE_LENGTH]


@contextmanager
def wrap_qiskit_errors(message_prefix: str) -> Iterator[None]:
    """Convert the exceptions of the `with` block to `CircuitError`, except for `KeyboardInterrupt` and `SystemExit`.

    Raises:
        CircuitError: If the block raises. The message starts with `message_prefix`, unless the block's exception
            already was a `CircuitError`.
        KeyboardInterrupt: If the block raises it.
        SystemExit: If the block raises it.
    """
    try:
        yield
    except CircuitError, KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:  # A panic in Qiskit's Rust code is not an Exception.
        raise CircuitError(f"{message_prefix}: {format_error_message(error) or type(error).__name__}") from error
