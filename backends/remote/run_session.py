"""The server side of a remote run, as a state machine: exclusive control, idempotent requests and idle timeouts."""

import logging
import math
from collections import Counter
from typing import Any

import msgspec
from msgspec import Raw

from hwctl.backends.remote.messages import ERRORS_BY_NAME, BackendDescription, RpcRequest, RpcResponse, serialise_rig
from hwctl.core.backend import Backend, Event, RunContext
from hwctl.core.config.secrets import redact_secrets
from hwctl.core.errors import ActionError, BackendError, HwctlError, OutputExistsError
from hwctl.core.support import codec
from hwctl.core.support.user_errors import format_exception

log = logging.getLogger(__name__)
ABANDON_TIMEOUT_S = 600.0
"""The additional idle time, after the idle timeout, at which the server ends a run."""


class RunSession:
    """The state machine of `hwctl serve`, which executes requests on a backend for one controller at a time.

    If the controller sends no request for `idle_timeout_s`, the session calls the backend's `make_safe`, and another
    controller may then take over.
    """

    def __init__(self, backend: Backend[Any, Any], idle_timeout_s: float) -> None:
        self._backend = backend
        self._idle_timeout_s = idle_timeout_s
        self._run_id: str | None = None
        self._has_timed_out = False
        self._last_activity_s = -math.inf
        self._active_action: Any = None
        self._last_request_key: tuple[str, int] | None = None
        self._last_response = b""
        self._pending_events: list[Event] = []
        self._event_counts = Counter[str]()

    def handle_request(self, request: RpcRequest) -> bytes:
        """Execute `request` on the backend, unless it is a retransmission.

        A retransmission has the same `run_id` and `sequence_number` as the request whose response was cached last. It
        receives that cached response.

        Returns:
            The encoded `RpcResponse`, with the request's result or error.
        """
        request_key = (request.run_id, request.sequence_number)
        if request_key == self._last_request_key:
            return self._last_response
        was_in_control = request.run_id == self._run_id
        result = None
        serialised_error = None
        try:
            result = self._dispatch_request(request)
        except Exception as error:
            serialised_error = _log_and_serialise_error(request.method, error)
        encoded_result = Raw(codec.encode(result))
        if not was_in_control and request.run_id != self._run_id:  # The events and the time belong to another run.
            return codec.encode(RpcResponse(encoded_result, serialised_error))
        events = self._pending_events
        self._pending_events = []
        response = RpcResponse(
            encoded_result, serialised_error, events, self._backend.time_s, self._backend.fraction_done
        )
        self._last_response = codec.encode(response)
        self._last_request_key = request_key
        return self._last_response

    def record_activity(self, request: RpcRequest, now_s: float) -> None:
        """Restart the idle timer if the request belongs to the current run. Call this after `handle_request`."""
        if request.run_id == self._run_id:
            self._last_activity_s = now_s

    def process_timers(self, now_s: float) -> None:
        """Call the backend's `make_safe` once the controller has been idle for `idle_timeout_s`.

        If the controller stays idle for a further `ABANDON_TIMEOUT_S`, end the run and close the backend.
        """
        if not self._run_id:
            return
        idle_s = now_s - self._last_activity_s
        backend = self._backend
        try:
            if not self._has_timed_out and idle_s > self._idle_timeout_s:
                self._has_timed_out = True
                backend.make_safe()
                backend.emit_event(backend.time_s, "safe state", cause=f"no step for {self._idle_timeout_s:g} s")
            elif idle_s > self._idle_timeout_s + ABANDON_TIMEOUT_S:
                self._end_run("was abandoned")
        except Exception as error:
            _, error_message = _log_and_serialise_error("entering the safe state", error)
            backend.emit_event(backend.time_s, "not safe", cause=error_message)

    def _dispatch_request(self, request: RpcRequest) -> Any:
        if request.method == "describe":
            return self._describe_backend()
        if request.method in ("diagnose", "reset") and self._run_id and not self._has_timed_out:
            raise BackendError(
                "the server accepts one controller at a time, "
                f"and another has sent a step within the last {self._idle_timeout_s:g} s"
            )
        if request.method == "diagnose":
            return [] if self._run_id else self._backend.diagnose()
        if request.method == "reset":
            return self._start_run(request)
        if request.run_id != self._run_id:
            if request.method == "step":
                raise BackendError("this run has ended: the server restarted, or another controller took over")
            return None
        if request.method == "step":
            return self._run_step(request)
        if request.method == "close":
            self._end_run("was closed")
        else:
            self._active_action = None
            self._backend.make_safe()
        return None

    def _describe_backend(self) -> BackendDescription:
        backend = self._backend
        return BackendDescription(
            rig=serialise_rig(backend.rig),
            backend={
                "backend": type(backend).__name__,
                "options": msgspec.json.decode(codec.encode(redact_secrets(backend.options))),
            },
            real=backend.real,
            costs_money=backend.costs_money,
            last_scheduled_change_s=backend.last_scheduled_change_s,
            has_finite_workload=backend.workload is not None and backend.workload.finite,
        )

    def _start_run(self, request: RpcRequest) -> Any:
        self._end_run("was taken over")
        self._pending_events = []
        self._event_counts.clear()
        self._has_timed_out = False
        self._active_action = None
        # An output file is replaced only if both the controller and the server allow it.
        output_mode = request.output_mode
        if output_mode == "replace":
            output_mode = self._backend.default_context.output_mode
        context = RunContext(output_mode, min(request.budget_fraction, 1.0), self._record_event)
        try:
            observation = self._backend.reset(request.seed, request.horizon, context)
        except OutputExistsError as error:
            raise OutputExistsError(error.path, "--force on both ends", error.is_simulated) from None
        self._run_id = request.run_id
        log.info("a controller started a run with seed %d", request.seed)
        return observation

    def _run_step(self, request: RpcRequest) -> Any:
        domain = self._backend.rig.domain
        is_resuming = self._has_timed_out
        self._has_timed_out = False
        previous_action = self._active_action
        self._active_action = None
        try:
            action = msgspec.json.decode(request.action, type=domain.action | None)
        except msgspec.DecodeError as error:
            raise ActionError(f"the value is not an action of the domain {domain.name}: {error}") from None
        if is_resuming and action is None and domain.idle_action is None:
            # None keeps the active action. After an idle timeout, that is the controller's, not the safe state.
            action = previous_action
        step = self._backend.step(action)
        self._active_action = step.action
        if step.done:
            self._end_run("completed")
        return step

    def _end_run(self, outcome_phrase: str) -> None:
        if self._run_id:
            self._run_id = None
            log.info("the run %s after %d steps", outcome_phrase, self._backend.step_count)
            self._backend.close()

    def _record_event(self, event: Event) -> None:
        self._pending_events.append(event)
        self._event_counts[event.kind] += 1
        event_count = self._event_counts[event.kind]
        if event_count.bit_count() == 1:  # Logging only at powers of two limits the size of the log.
            details_text = ", ".join(f"{name} {value}" for name, value in event.details.items())
            log.info("%s (%d of this type so far): %s", event.kind, event_count, details_text)


def _log_and_serialise_error(operation_name: str, error: Exception) -> tuple[str, str]:
    """Log a failed operation, and return the (exception class name, message) pair to send to the controller."""
    is_hwctl_error = isinstance(error, HwctlError)
    log.warning("%s failed: %s", operation_name, error, exc_info=not is_hwctl_error)
    error_message = str(error) if is_hwctl_error else format_exception(error)
    for error_class_name, error_class in ERRORS_BY_NAME.items():
        if isinstance(error, error_class):
            return error_class_name, error_message
    return BackendError.__name__, error_message
