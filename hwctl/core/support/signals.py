"""Handlers for termination signals, and a lock that defers those signals during critical sections."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def install_termination_handlers() -> None:
    """Make SIGTERM and SIGHUP raise KeyboardInterrupt, as Ctrl-C does.

    A signal is left unchanged if it already has a handler or is ignored, as SIGHUP is under nohup.
    """
    for signal_number in TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, signal.default_int_handler)


class SignalDeferringLock:
    """A reentrant lock that protects a critical section from SIGINT, SIGTERM and SIGHUP.

    If one of these signals arrives while the main thread holds the lock, its handler runs after the lock is released.
    A second signal in the same critical section is handled immediately. Signals are deferred only inside a
    `with lock.install_handlers()` block.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0
        self._owner_thread_id = 0
        self._deferred_handler: Callable[[], object] | None = None

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1
        self._owner_thread_id = threading.get_ident()

    def __exit__(self, *_: object) -> None:
        deferred_handler = None
        if self._depth == 1:
            self._owner_thread_id = 0
            deferred_handler = self._deferred_handler
            self._deferred_handler = None
        self._depth -= 1
        self._lock.release()
        if deferred_handler:
            deferred_handler()

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Enable signal deferral for the duration of the block. This has no effect outside the main thread."""
        original_handlers = {}
        if _is_main_thread():  # only the main thread can set signal handlers
            for signal_number in TERMINATION_SIGNALS:
                original_handler = signal.getsignal(signal_number)
                if callable(original_handler):
                    original_handlers[signal_number] = original_handler
        deferring_handlers = {
            signal_number: partial(self._handle_signal, original_handler)
            for signal_number, original_handler in original_handlers.items()
        }
        for signal_number, deferring_handler in deferring_handlers.items():
            signal.signal(signal_number, deferring_handler)
        try:
            yield
        finally:
            for signal_number, original_handler in original_handlers.items():
                if signal.getsignal(signal_number) is deferring_handlers[signal_number] and _is_main_thread():
                    signal.signal(signal_number, original_handler)

    def _handle_signal(self, handler: Callable[..., object], signal_number: int, frame: FrameType | None) -> None:
        if self._owner_thread_id == threading.get_ident() and self._deferred_handler is None:
            self._deferred_handler = partial(handler, signal_number, frame)
        else:
            handler(signal_number, frame)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
