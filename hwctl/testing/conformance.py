"""The conformance suite for backends of any domain.

Each check takes a function that creates the backend. A failed check raises `AssertionError` with what it observed.
"""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from hwctl.api.rigs import RigLike, load_rig
from hwctl.api.run import build_agent, open_backend
from hwctl.core.errors import ActionError, BackendError
from hwctl.core.factory import AnyBackend, BackendLike
from hwctl.core.horizon import Horizon
from hwctl.core.loop import AnyStepRecord, run_loop
from hwctl.core.support import codec

BackendFactory = Callable[[], AnyBackend]
_STEP_COUNT = 3


def check_horizon_and_monotonic_clock(create_backend: BackendFactory) -> None:
    """Check that a run ends after the requested number of steps, and that its clock never decreases."""
    times_s = [record.time_s for record in _run_default_agent(create_backend())]
    _assert_condition(len(times_s) == _STEP_COUNT, f"expected {_STEP_COUNT} steps, and got {len(times_s)}")
    _assert_condition(times_s == sorted(times_s), f"the clock decreased: the steps ended at {times_s}")


def check_step_records_round_trip(create_backend: BackendFactory) -> None:
    """Check that rewards are finite, and that observations, actions and metrics survive a JSON round trip."""
    backend = create_backend()
    domain = backend.rig.domain
    for record in _run_default_agent(backend):
        _assert_condition(math.isfinite(record.reward), f"the reward is {record.reward}; expected a finite number")
        _require_round_trip(record.observation, domain.observation)
        _require_round_trip(record.action, domain.action)
        _require_round_trip(record.metrics, domain.tally)


def check_none_keeps_active_action(create_backend: BackendFactory) -> None:
    """Check that `step(None)` repeats the previous action, or applies the domain's `idle_action` if it has one."""
    with create_backend() as backend:
        agent = build_agent(backend.rig)
        applied_action = backend.step(agent.act(backend.reset())).action
        expected_action = backend.rig.domain.idle_action or applied_action
        _assert_condition(backend.step(None).action == expected_action, "step(None) applied another action")


def check_invalid_action_is_recoverable(create_backend: BackendFactory) -> None:
    """Check that an invalid action raises `ActionError`, and that the run can then continue."""
    with create_backend() as backend:
        backend.reset()
        _require_error(ActionError, partial(backend.step, object()), "an invalid action")
        _assert_condition(not backend.step(None).done, "the run ended after an invalid action")


def check_step_requires_running_backend(create_backend: BackendFactory) -> None:
    """Check that `step` raises `BackendError` before `reset` and after `close`."""
    backend = create_backend()
    _require_error(BackendError, backend.step, "step() before reset()")
    with backend:
        backend.reset()
    backend.close()
    _require_error(BackendError, backend.step, "step() after close()")


def check_reset_repeats_run(create_backend: BackendFactory) -> None:
    """Check that a backend can run twice. A simulated backend must also repeat its steps for the same seed."""
    backend = create_backend()
    first_run_steps = [(record.observation, record.action, record.metrics) for record in _run_default_agent(backend)]
    second_run_steps = [(record.observation, record.action, record.metrics) for record in _run_default_agent(backend)]
    _assert_condition(
        len(first_run_steps) == len(second_run_steps),
        f"the runs had {len(first_run_steps)} and {len(second_run_steps)} steps",
    )
    _assert_condition(backend.real or first_run_steps == second_run_steps, "one seed gave two different runs")


def check_diagnose_accepts_valid_rig(create_backend: BackendFactory) -> None:
    """Check that `diagnose` reports no problems for a valid rig."""
    error_messages = create_backend().diagnose()
    _assert_condition(error_messages == [], f"diagnose() returned {error_messages}")


def check_no_leaked_threads(create_backend: BackendFactory) -> None:
    """Check that no thread started during a run is still alive after `close`."""
    initial_threads = set(threading.enumerate())
    _run_default_agent(create_backend())
    leaked_threads = set(threading.enumerate()) - initial_threads
    _assert_condition(not leaked_threads, f"threads are still running after close(): {leaked_threads}")


CHECKS = (
    check_horizon_and_monotonic_clock,
    check_step_records_round_trip,
    check_none_keeps_active_action,
    check_invalid_action_is_recoverable,
    check_step_requires_running_backend,
    check_reset_repeats_run,
    check_diagnose_accepts_valid_rig,
    check_no_leaked_threads,
)
"""The conformance checks. Each takes a function that creates a backend, and raises `AssertionError` if it fails."""


def check_backend(rig: RigLike, backend: BackendLike) -> None:
    """Run every conformance check on a backend, without pytest.

    Args:
        rig: A rig without faults, as a loaded rig, a path or a built-in name.
        backend: The backend to check, as a class, a registered name, `module:Class` or `file.py:Class`.

    Raises:
        AssertionError: If any check fails. The message has one line per failed check.
        InputError: If `rig` or `backend` is invalid.
        BackendError: If the system cannot be reached or started.
    """
    failure_messages = []
    for check in CHECKS:
        try:
            check(partial(open_backend, load_rig(rig), backend))
        except AssertionError as error:
            failure_messages.append(f"{check.__name__}: {error}")
    _assert_condition(not failure_messages, "\n".join(failure_messages))


def _run_default_agent(backend: AnyBackend) -> list[AnyStepRecord]:
    return list(run_loop(backend, build_agent(backend.rig), 0, Horizon(steps=_STEP_COUNT)))


def _require_round_trip(value: Any, value_type: Any) -> None:
    type_name = type(value).__name__
    try:
        decoded_value = msgspec.json.decode(codec.encode(value), type=value_type)
    except msgspec.DecodeError as error:
        raise AssertionError(f"a {type_name} cannot be decoded from its JSON: {error}") from None
    _assert_condition(decoded_value == value, f"a {type_name} changed in a JSON round trip")


def _require_error(error_type: type[Exception], function: Callable[[], object], call_description: str) -> None:
    try:
        function()
    except error_type:
        return
    raise AssertionError(f"{call_description} raised no {error_type.__name__}")


def _assert_condition(condition: bool, error_message: str) -> None:
    if not condition:
        raise AssertionError(error_message)
