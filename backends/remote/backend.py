"""The `remote` backend, which is the client of `hwctl serve`."""

import uuid
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, get_origin, override

import msgspec
from msgspec import Raw, Struct

from hwctl.backends.net.client.io_thread import ClientIoThread
from hwctl.backends.net.config import PeerConfig
from hwctl.backends.net.protocol.errors import NodeLost, TaskError
from hwctl.backends.remote.messages import (
    ERRORS_BY_NAME,
    BackendDescription,
    RpcMethod,
    RpcRequest,
    RpcResponse,
    serialise_rig,
)
from hwctl.backends.remote.options import CONTROLLER, SERVER, RemoteOptions, read_endpoint_keys
from hwctl.core.backend import Backend, RunContext, Step
from hwctl.core.config.rig import Rig
from hwctl.core.errors import ActionError, BackendError, HwctlError, InputError
from hwctl.core.horizon import Horizon
from hwctl.core.metrics import Tally
from hwctl.core.seeds import Seeds
from hwctl.core.support import codec
from hwctl.core.workload import Workload

_MAX_ATTEMPTS = 10
_CLOSE_TIMEOUT_S = 5.0
"""The timeout of a `make_safe` or `close` request. Without either, the server enters its safe state when idle."""


class _ServerUnreachableError(BackendError):
    """An error that is raised when `hwctl serve` cannot be reached or does not respond to a request."""


class _RemoteWorkload(Workload):
    """A placeholder for the workload that runs on the server. It holds only the `finite` and `exhausted` flags."""

    finite = False
    exhausted = False


class Remote(Backend[Any, Any]):
    """A proxy for the backend that `hwctl serve` runs on another machine."""

    Options = RemoteOptions
    options: RemoteOptions
    workload: _RemoteWorkload
    required_packages = ("pyzmq",)
    directory_options = ("keys",)
    exclusive = True
    fraction_done = 0.0
    _io_thread: ClientIoThread | None = None

    def __init__(self, rig: Rig, options: RemoteOptions, workload: Workload | None = None) -> None:
        if workload is not None:
            raise InputError("the remote backend does not accept a workload; pass it to hwctl.serve on the server")
        super().__init__(rig, options, _RemoteWorkload())
        self._run_id = ""
        self._sequence_numbers = count(1)
        step_fields = [
            ("observation", rig.domain.observation),
            ("action", rig.domain.action),
            ("metrics", rig.domain.tally),
            ("reward", float),
            ("done", bool),
        ]
        self._step_type = msgspec.defstruct("Step", step_fields)

    @override
    def prepare(self) -> None:
        description = self._description
        self.real = description.real
        self.costs_money = description.costs_money
        self.workload.finite = description.has_finite_workload

    @property
    @override
    def last_scheduled_change_s(self) -> float:
        return self._description.last_scheduled_change_s

    @override
    def reset(self, seed: int = 0, horizon: Horizon | None = None, context: RunContext | None = None) -> Any:
        self._seed = seed
        return super().reset(seed, horizon, context)

    @override
    def make_safe(self) -> None:
        if self._run_id and not self.workload.exhausted:
            with suppress(_ServerUnreachableError):
                self._call_method("make_safe", None, _CLOSE_TIMEOUT_S)

    @override
    def diagnose(self) -> list[str]:
        try:
            self.prepare()
            with closing(self._connect_to_server()) as io_thread:
                error_messages, _ = self._send_request(io_thread, RpcRequest("diagnose"), list[str])
        except HwctlError as error:
            return [str(error)]
        return list(error_messages)

    @override
    def _start(self, seeds: Seeds) -> Any:
        self.prepare()
        self._io_thread = self._connect_to_server()
        self._run_id = uuid.uuid4().hex
        self.workload.exhausted = False
        self.emit_event(0.0, "served", **self._description.backend)
        if self._differing_workload_key:
            self.emit_event(0.0, "the server's workload is used", differs=self._differing_workload_key)
        return self._call_method(
            "reset",
            self.rig.domain.observation,
            seed=self._seed,
            horizon=self.horizon,
            output_mode=self.context.output_mode,
            budget_fraction=self.context.budget_fraction,
        )

    @override
    def _apply(self, action: Any) -> Any:
        """Send `action` to the server, which runs an entire step. Store the step for `_advance` to return.

        This makes each step cost one round trip instead of two.

        Returns:
            The action that the server applied.
        """
        self._last_step: Step[Any, Any] = self._call_method("step", self._step_type, action=self._encode_action(action))
        self.workload.exhausted = self._last_step.done
        return self._last_step.action

    @override
    def _advance(self) -> tuple[Any, float, Tally]:
        return self._last_step.observation, self._last_step.reward, self._last_step.metrics

    @override
    def _drain(self) -> None:
        """Do nothing, because the server has already added the remaining work to the last step's metrics."""

    @override
    def _stop(self) -> None:
        if self._io_thread is None:
            return
        try:
            with closing(self._io_thread), suppress(_ServerUnreachableError):
                self._call_method("close", None, _CLOSE_TIMEOUT_S)
        finally:
            self._io_thread = None
            self._run_id = ""

    def _encode_action(self, action: Any) -> Raw:
        """Encode `action` as JSON, or raise `ActionError` if it has the wrong type for the domain."""
        # The server cannot check this: in JSON, a dict is indistinguishable from a struct, and NaN from None.
        domain = self.rig.domain
        expects_list = get_origin(domain.action) is list
        if action is None or (isinstance(action, Struct) and not expects_list):
            return Raw(codec.encode(action))
        if expects_list and isinstance(action, Collection):
            action_items = action.items() if isinstance(action, Mapping) else action
            return Raw(codec.encode(list(action_items)))
        raise ActionError(f"{action!r:.80} is not an action of the domain {domain.name}")

    @cached_property
    def _description(self) -> BackendDescription:
        """The server's description of its backend, fetched on first access.

        Fetching it also checks that the local rig matches the server's, and copies the server's workload to `self.rig`.

        Raises:
            InputError: The domain, system or faults of the two rigs differ.
        """
        with closing(self._connect_to_server()) as io_thread:
            result, _ = self._send_request(io_thread, RpcRequest("describe"), BackendDescription)
        description: BackendDescription = result
        local_rig_sections = serialise_rig(self.rig)
        server_rig_sections = description.rig
        for section_name in ("domain", "system", "faults"):
            if differing_key := _find_differing_key(
                local_rig_sections[section_name], server_rig_sections[section_name], section_name
            ):
                raise InputError(
                    f"{self.rig.path}: {differing_key} differs in the server's rig; use the same rig on both ends"
                )
        self._differing_workload_key = _find_differing_key(
            local_rig_sections["workload"], server_rig_sections["workload"], "workload"
        )
        # The run directory must record the workload that actually runs.
        self.rig = replace(
            self.rig, workload=msgspec.convert(server_rig_sections["workload"], self.rig.domain.workload)
        )
        return description

    def _connect_to_server(self) -> ClientIoThread:
        key_pair, server_public_key = read_endpoint_keys(self.rig, self.options, CONTROLLER)
        io_thread = ClientIoThread({SERVER: PeerConfig(self.options.address, server_public_key)}, key_pair)
        try:
            self._wait_for_server(io_thread)
        except BaseException:
            io_thread.close()
            raise
        return io_thread

    def _wait_for_server(self, io_thread: ClientIoThread) -> None:
        if down_connections := io_thread.wait_for_nodes([SERVER], self.options.connect_s):
            reason = down_connections[0].failure_reason
            raise _ServerUnreachableError(f"cannot reach `hwctl serve` at {self.options.address}: {reason}")

    def _call_method(
        self, method: RpcMethod, result_type: Any, timeout_s: float | None = None, **arguments: Any
    ) -> Any:
        """Call a method of the server's backend for the current run.

        A "step" call also updates `time_s` and `fraction_done` from the response.

        Returns:
            The method's result, decoded as a `result_type`.
        """
        assert self._io_thread
        request = RpcRequest(method, self._run_id, next(self._sequence_numbers), **arguments)
        result, response = self._send_request(self._io_thread, request, result_type, timeout_s)
        if method == "step":
            self.time_s = response.time_s
            self.fraction_done = response.fraction_done
        return result

    def _send_request(
        self, io_thread: ClientIoThread, request: RpcRequest, result_type: Any, timeout_s: float | None = None
    ) -> tuple[Any, RpcResponse]:
        """Send a request to the server, and wait for the response.

        Events in the response are passed to `context.on_event`. An error in the response is raised locally.

        Args:
            io_thread: The connection to the server.
            request: The request to send.
            result_type: The type as which to decode the result.
            timeout_s: The time to wait for the response. With None, there is no timeout, and the request is sent again
                after each reconnect, for at most `_MAX_ATTEMPTS` attempts.

        Returns:
            The decoded result and the complete response.

        Raises:
            _ServerUnreachableError: No response arrived.
        """
        max_attempts = 1 if timeout_s else _MAX_ATTEMPTS
        for remaining_attempts in reversed(range(max_attempts)):
            try:
                encoded_response = io_thread.send_command(SERVER, codec.encode(request)).result(timeout_s)
                break
            except (TaskError, TimeoutError) as error:
                if not remaining_attempts or not isinstance(error, NodeLost):
                    disconnect_message = f"lost the connection to `hwctl serve` at {self.options.address}: {error}"
                    raise _ServerUnreachableError(disconnect_message) from None
                self._wait_for_server(io_thread)
        response = msgspec.json.decode(encoded_response, type=RpcResponse)
        for event in response.events:
            self.context.on_event(event)
        if response.error:
            error_class_name, error_message = response.error
            error_class = ERRORS_BY_NAME.get(error_class_name, BackendError)
            raise error_class(f"on the server: {error_message}")
        return msgspec.json.decode(response.result, type=result_type), response


def _find_differing_key(local_value: Any, remote_value: Any, key_path: str) -> str | None:
    """Return the dotted path of the first key at which `local_value` and `remote_value` differ, or None if none does.

    `key_path` is the path of the two values themselves, such as "system". Two dicts are compared recursively, which
    gives a result such as "system.period_s". For any other unequal values, the result is `key_path`.
    """
    if not (isinstance(local_value, dict) and isinstance(remote_value, dict)):
        return None if local_value == remote_value else key_path
    for child_key in local_value | remote_value:
        if differing_key := _find_differing_key(
            local_value.get(child_key), remote_value.get(child_key), f"{key_path}.{child_key}"
        ):
            return differing_key
    return None
