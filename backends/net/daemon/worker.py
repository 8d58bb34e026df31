"""The worker process, which executes one task at a time. Its daemon starts it with `python -m`.

Each frame on its socket is a four-byte length, followed by a MessagePack value. The first value from the daemon is the
handler configs, and each later one is a (handler, payload) pair. The worker responds to every value, including the
first, with an (error message or None, result) pair.
"""

import os
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hwctl.backends.net.protocol import messages
from hwctl.core.errors import InputError
from hwctl.core.support.imports import import_object
from hwctl.core.support.parent_monitor import kill_group_on_pipe_close
from hwctl.core.support.user_errors import UserCodeGuard, format_exception

HEADER_BYTES = 4


def encode_frame(value: object) -> bytes:
    """Encode `value` as MessagePack, and prefix it with its length."""
    encoded_value = messages.encode(value)
    return len(encoded_value).to_bytes(HEADER_BYTES) + encoded_value


def serve_tasks(daemon_socket: socket.socket) -> None:
    """Load the handlers, and then execute the tasks that arrive on `daemon_socket` until it closes."""
    requests = _read_frames(daemon_socket)
    try:
        handlers = {
            handler_name: _load_handler(handler_name, **handler_config)
            for handler_name, handler_config in next(requests).items()
        }
    except InputError as error:
        if error.__cause__:
            traceback.print_exception(error.__cause__)
        daemon_socket.sendall(encode_frame((str(error), b"")))
        return
    daemon_socket.sendall(encode_frame((None, b"")))
    for handler_name, payload in requests:
        try:
            # This is one expression so that the decoded payload and the result are freed as early as possible.
            response_frame = encode_frame(
                (None, messages.encode_payload(handlers[handler_name](messages.decode(payload)), "result"))
            )
        except BaseException as error:  # Even sys.exit() in a handler fails only its task.
            traceback.print_exc()
            error_message = format_exception(error)[: messages.MAX_ERROR_LENGTH].encode(errors="replace").decode()
            response_frame = encode_frame((error_message, b""))
        daemon_socket.sendall(response_frame)


def _load_handler(name: str, call: str, options: dict[str, Any], timeout_s: float) -> Callable[[Any], Any]:
    """Import a handler, and return a callable that takes a task's payload.

    Args:
        name: The handler's name, for error messages.
        call: The function or class, as `module:name` or `file.py:name`.
        options: The keyword arguments for each call of the function, or for the constructor of the class.
        timeout_s: Unused, because the daemon enforces the timeout.

    Returns:
        The function with `options` bound, or an instance of the class. A class of the standard library, such as `int`,
        is treated as a function.

    Raises:
        InputError: If the handler cannot be imported or instantiated, or is not callable.
    """
    handler_object = import_object(call, Path())
    if not callable(handler_object):
        raise InputError(f'the handler "{name}" is {call}, which is neither a function nor a class')
    # A class of the standard library, such as `int`, is called like a function.
    if not isinstance(handler_object, type) or handler_object.__module__.partition(".")[0] in sys.stdlib_module_names:
        return partial(handler_object, **options)
    if "__call__" not in dir(handler_object):
        raise InputError(f'the handler "{name}" is the class {call}, which needs a method __call__(self, payload)')
    with UserCodeGuard(InputError, f'the handler "{name}" could not be built'):
        handler_instance: Callable[[Any], Any] = handler_object(**options)
    return handler_instance


def _read_frames(daemon_socket: socket.socket) -> Iterator[Any]:
    with daemon_socket.makefile("rb") as stream:
        while length_header := stream.read(HEADER_BYTES):
            yield messages.decode(stream.read(int.from_bytes(length_header)))


if __name__ == "__main__":
    socket_fd, liveness_pipe_fd = map(int, sys.argv[1:])
    kill_group_on_pipe_close(liveness_pipe_fd)
    with socket.socket(fileno=socket_fd) as connection, suppress(ConnectionError, StopIteration):
        # The daemon detects the exit of a worker when the socket closes, so no child of a handler may keep it open.
        connection.set_inheritable(False)
        os.register_at_fork(after_in_child=partial(os.dup2, sys.stdin.fileno(), connection.fileno()))
        serve_tasks(connection)
