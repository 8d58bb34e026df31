"""The remote procedure calls (RPC) from a controller to `hwctl serve`. They use the JSON encoding of stored runs."""

from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct, field

from hwctl.core.backend import Event, OutputMode
from hwctl.core.config.rig import Rig
from hwctl.core.errors import ActionError, BackendError, InputError
from hwctl.core.horizon import Horizon
from hwctl.core.support import codec

ERRORS_BY_NAME = {error_class.__name__: error_class for error_class in (ActionError, BackendError, InputError)}
"""The exception classes that keep their type when the controller re-raises them."""
RpcMethod = Literal["describe", "diagnose", "reset", "step", "make_safe", "close"]


class RpcRequest(Struct, frozen=True):
    """A request to call one method of the backend that `hwctl serve` runs.

    The method "step" uses the field `action`. The method "reset" uses the fields `seed`, `horizon`, `output_mode` and
    `budget_fraction`.
    """

    method: RpcMethod = field(name="verb")
    run_id: str = field(default="", name="run")
    sequence_number: int = field(default=0, name="number")
    """The request's number. The server resends its cached response if this and `run_id` match the previous request."""
    action: Raw = Raw(b"null")
    seed: int = 0
    horizon: Horizon = Horizon()
    output_mode: OutputMode = field(default="new", name="outputs")
    budget_fraction: float = field(default=1.0, name="share")


class RpcResponse(Struct, frozen=True):
    """The result or the error of an `RpcRequest`, with the backend's new events and its progress."""

    result: Raw = field(default=Raw(b"null"), name="value")
    error: tuple[str, str] | None = None
    """The class name and the message of the exception."""
    events: list[Event] = []
    time_s: float = 0.0
    fraction_done: float = 0.0


class BackendDescription(Struct, frozen=True):
    """The result of the method "describe": the rig and the static properties of the served backend."""

    rig: dict[str, Any]
    """The server's rig, from `serialise_rig`."""
    backend: dict[str, Any]
    """The class name and the options of the backend."""
    real: bool
    costs_money: bool
    last_scheduled_change_s: float = field(name="last_change_s")
    has_finite_workload: bool = field(name="finite")


def serialise_rig(rig: Rig) -> dict[str, Any]:
    """Return the rig's domain, system, faults and workload as JSON values, to compare the local and server rigs."""
    sections = {"domain": rig.domain.name, "system": rig.system, "faults": rig.faults, "workload": rig.workload}
    return dict(msgspec.json.decode(codec.encode(sections)))
