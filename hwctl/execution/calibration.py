"""Fitting of a rig to a recorded run, and evaluation of the fit by simulation."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial, reduce
from itertools import islice, takewhile
from operator import add
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, override

from msgspec import Struct, to_builtins

from hwctl.core import registry
from hwctl.core.agent import Agent
from hwctl.core.backend import RunContext
from hwctl.core.config.agent_spec import AgentSpec
from hwctl.core.config.rig import Rig, build_rig
from hwctl.core.config.rig_writer import build_rig_tables, format_rig_toml
from hwctl.core.config.secrets import iter_redacted_keys, redact_secrets
from hwctl.core.errors import InputError
from hwctl.core.factory import AgentLike, AnyAgent, build_backend, load_configured_backends
from hwctl.core.horizon import Horizon
from hwctl.core.loop import run_loop
from hwctl.core.metrics import MetricSummary
from hwctl.core.options import convert
from hwctl.core.results.fitting import FitFunction, RecordedRun, SimulateFunction
from hwctl.core.results.reader import Run
from hwctl.core.support import files
from hwctl.execution.replay import create_replay_agent_factory

MAX_STEPS = 5000
"""The maximum number of recorded steps that a fit uses."""
_MAX_SEED_COUNT = 5
_RELATIVE_TOLERANCE = 1e-3
"""Fitted values are rounded to four significant digits, so a smaller difference is not reported as a change."""
_AgentBuilder = Callable[[Rig, int], AnyAgent]
"""A function that builds an agent from a rig and a seed."""


class RigChange(Struct, frozen=True):
    """One rig value that calibration changed."""

    key: str
    """The dotted key of the value. A table row is identified by its name, its id or else its text values."""
    before: Any
    """The value in the run's rig, or None if the rig did not specify it."""
    after: Any
    """The fitted value."""


class CalibrationResult(Struct, frozen=True):
    """The changes that `calibrate` made to a rig, and their effect on the simulated metrics."""

    rig: Path
    """The path of the fitted rig file."""
    domain: str
    """The name of the run's domain."""
    steps: int
    """The number of recorded steps that the fit used."""
    real: MetricSummary
    """The recorded metrics over those steps."""
    before: MetricSummary | None
    """The simulated metrics with the run's original rig, or None if that rig cannot be simulated."""
    after: MetricSummary
    """The simulated metrics with the fitted rig."""
    changes: list[RigChange]
    """The rig values that changed (numbers by more than 0.1%), or that the original rig did not specify."""
    notes: list[str]
    """Caveats, such as parameters that the run did not allow to be measured."""


def calibrate_rig(run: Run, output_path: Path, agent: AgentLike | None) -> CalibrationResult:
    """Fit a rig to a recorded run, and write it to `output_path`. This implements `hwctl.calibrate`."""
    rig = run.read_rig()
    if rig.domain.fit is None:
        raise InputError(f'the domain "{rig.domain.name}" does not support calibration')
    recorded_run = _read_recorded_run(run, rig)
    step_count = len(recorded_run.step_records)
    build_agent, notes = _select_simulation_agent(run, recorded_run, agent)
    horizon = None
    if run.status == "completed" and run.steps == step_count:
        horizon = convert(run.read_metadata().rig.get("run"), Horizon, run.run_dir, "run")
    simulate = partial(_simulate_run, build_agent, recorded_run, horizon)

    fit_rig: FitFunction = resolve_name(rig.domain.fit)
    fit_result = fit_rig(recorded_run, simulate)
    build_fitted_tables = partial(_build_fitted_tables, fit_result.rig, output_path.absolute().parent)
    build_rig(build_fitted_tables(), output_path, {})  # Fail now rather than write a rig that cannot be loaded.

    seed_count = 1 if fit_result.reproduces_demand else min(MAX_STEPS // step_count, _MAX_SEED_COUNT)
    seeds = range(run.seed, run.seed + seed_count)
    metrics_before = None
    with suppress(InputError):  # The original rig may lack values that the simulator needs.
        metrics_before = _predict_metrics(simulate, rig, seeds)
    metrics_after = _predict_metrics(simulate, fit_result.rig, seeds)
    changes = list(
        _iter_changes(_extract_parameters(rig), _extract_parameters(fit_result.rig), fit_result.unspecified_keys)
    )
    files.write_atomic(output_path, format_rig_toml(f"Calibrated on {run.run_dir}.", build_fitted_tables()).encode())

    if redacted_keys := [key.lstrip(".") for key in iter_redacted_keys(build_fitted_tables(), "")]:
        notes.append(f"Secrets are not stored. For a real run, copy {', '.join(redacted_keys)} from the original rig.")
    if not run.has_events_file:
        notes.append(f"{run.run_dir} has no events.jsonl, so the fit used only its steps.")
    if step_count == MAX_STEPS:
        notes.append(f"Only the first {MAX_STEPS:,} steps were used.")
    if run.figures != "measured":
        notes.append("This run's metrics were modelled, not measured.")
    return CalibrationResult(
        rig=output_path,
        domain=run.domain,
        steps=step_count,
        real=recorded_run.total_metrics.summary(),
        before=metrics_before,
        after=metrics_after,
        changes=changes,
        notes=fit_result.notes + notes,
    )


def _build_fitted_tables(rig: Rig, output_directory: Path) -> dict[str, Any]:
    """Return the fitted `rig` as TOML data for a file in `output_directory`, with its secrets redacted.

    Relative paths are rewritten to start from `output_directory`, so that they still refer to the same files. This also
    applies to the options that a registered backend lists in `directory_options`.
    """
    rig_tables = build_rig_tables(rig, output_directory)
    # The rig may also have tables for backends in users' files, which must not be imported.
    registered_backend_tables = {
        backend_name: table
        for backend_name, table in rig.backend_options.items()
        if backend_name in registry.list_names("backend", rig.domain.name)
    }
    for backend_name, backend_class in load_configured_backends(
        dataclasses.replace(rig, backend_options=registered_backend_tables)
    ).items():
        backend_options = convert(
            rig.backend_options[backend_name], backend_class.Options, rig.path, f"backend.{backend_name}"
        )
        for key in backend_class.directory_options:
            option_path = rig.output_directory / getattr(backend_options, key)
            is_relevant = key in rig.backend_options[backend_name] or option_path.is_dir()
            if is_relevant and not Path(getattr(backend_options, key)).is_absolute():
                rig_tables["backend"][backend_name][key] = os.path.relpath(option_path, output_directory)
    # A run of release 0.1.0 has unredacted values.
    return rig_tables | {key: redact_secrets(rig_tables[key], key) for key in ("backend", "agent") if key in rig_tables}


def _read_recorded_run(run: Run, rig: Rig) -> RecordedRun:
    """Load the events of `run` and its first steps, up to `MAX_STEPS`.

    Loading stops at the first record that aggregates several steps (`span > 1`).

    Returns:
        The steps and events, together with `rig` and the run's seed.

    Raises:
        InputError: No step could be loaded.
    """
    unmerged_records = takewhile(lambda record: record.span == 1, run.turns())
    step_records = list(islice(unmerged_records, MAX_STEPS))
    if not step_records:
        raise InputError(f"{run.run_dir} ended before its first step, so there is nothing to fit")
    return RecordedRun(rig, run.seed, step_records, list(run.events()) if run.has_events_file else [])


class _RecordedActionAgent(Agent[Any, Any, Any]):
    """An agent that ignores its observations, and returns the actions of `recorded_run` in order."""

    def __init__(self, recorded_run: RecordedRun) -> None:
        self._actions = (record.action for record in recorded_run.step_records)

    @override
    def act(self, observation: Any) -> Any:
        return next(self._actions, None)


def _select_simulation_agent(
    run: Run, recorded_run: RecordedRun, agent: AgentLike | None
) -> tuple[_AgentBuilder, list[str]]:
    """Choose the agent that controls the simulations during calibration.

    The first of these that applies is used:

    1. `agent`, if it is given.
    2. The run's agent, if it is registered and can be built here. User code that only the run names is never imported.
    3. An agent that repeats the recorded actions, if the domain has no `idle_action`.
    4. The domain's default agent.

    Args:
        run: The run that is being calibrated.
        recorded_run: The rig and steps of `run`.
        agent: The agent that the caller specified, if any.

    Returns:
        A function that builds the agent, and a list with one note for the user if that agent is a fallback.
    """
    domain = recorded_run.rig.domain
    if agent is None and AgentSpec.parse(run.agent).target in registry.list_names("agent", domain.name):
        with suppress(InputError):  # The agent's checkpoint or packages may be missing on this machine.
            create_replay_agent_factory(run, run.agent).build(recorded_run.rig, run.seed)
            agent = run.agent
    if agent is not None:
        return create_replay_agent_factory(run, agent).build, []
    note_suffix = f"instead of running {run.agent}; to run that agent, specify it with --agent."
    if domain.idle_action is None:
        fallback_note = f"The simulations repeated the recorded actions {note_suffix}"
        return lambda rig, seed: _RecordedActionAgent(recorded_run), [fallback_note]
    default_agent = domain.agents[0]
    return create_replay_agent_factory(run, default_agent).build, [
        f"The simulations used {default_agent} {note_suffix}"
    ]


def _simulate_run(
    build_agent: _AgentBuilder, recorded_run: RecordedRun, horizon: Horizon | None, rig: Rig, seed: int
) -> RecordedRun:
    """Simulate a run of the same length as a recorded run.

    Args:
        build_agent: The function that builds the agent.
        recorded_run: The recorded run. Its duration is used if `horizon` is None or would never end the simulation.
        horizon: The horizon of the recorded run, or None if the recorded steps did not reach it.
        rig: The rig to simulate.
        seed: The seed of the simulation.

    Returns:
        The simulated steps, without events.
    """
    # Options that are not numbers may refer to user code, which must not be imported.
    numeric_options = {
        key: value for key, value in rig.backend_options.get("sim", {}).items() if isinstance(value, int | float)
    }
    rig = dataclasses.replace(rig, backend_options={"sim": numeric_options})
    backend = build_backend(rig, "sim")
    context = RunContext(output_mode="discard")
    has_finite_workload = backend.workload is not None and backend.workload.finite
    if horizon is None or (horizon == Horizon() and not has_finite_workload):
        horizon = Horizon(duration_s=recorded_run.duration_s or 1e-9)  # A duration of 0 would mean no limit.
    with closing(run_loop(backend, build_agent(rig, seed), seed, horizon, context)) as step_records:
        return RecordedRun(rig, seed, list(step_records), [])


def _predict_metrics(simulate: SimulateFunction, rig: Rig, seeds: range) -> MetricSummary:
    """Return the metrics of `rig`, simulated once for each of `seeds`.

    The metrics are computed over the combined steps of all runs. Integer metrics are counts, and are divided by the
    number of runs.
    """
    pooled_summary: MetricSummary = reduce(add, (simulate(rig, seed).total_metrics for seed in seeds)).summary()
    # Integer metrics are counts, which are summed over the runs. The others are already means or quantiles.
    return {
        metric_name: value / len(seeds) if isinstance(value, int) else value
        for metric_name, value in pooled_summary.items()
    }


def _extract_parameters(rig: Rig) -> Any:
    """Return the tables of `rig` that calibration can change (system, workload and backend) as dicts and lists."""
    return to_builtins({"system": rig.system, "workload": rig.workload, "backend": rig.backend_options})


def _iter_changes(
    old_value: Any, new_value: Any, unspecified_keys: frozenset[str], dotted_key: str = ""
) -> Iterator[RigChange]:
    """Yield a `RigChange` for each leaf of the nested `new_value` that differs from its counterpart in `old_value`.

    Numbers are compared within _RELATIVE_TOLERANCE. `dotted_key` is the rig key of both values. A key in
    `unspecified_keys` was not set in the original rig, so it is always reported, as a change from None.
    """
    if isinstance(new_value, dict):
        if not isinstance(old_value, dict):
            old_value = {}
        for child_key in new_value:
            yield from _iter_changes(
                old_value.get(child_key),
                new_value[child_key],
                unspecified_keys,
                f"{dotted_key}.{child_key}".lstrip("."),
            )
    elif _is_table(new_value) and len(new_value) == len(old_value or ()):
        for old_row, new_row in zip(old_value, new_value, strict=True):
            yield from _iter_changes(old_row, new_row, unspecified_keys, f"{dotted_key}.{_get_row_label(new_row)}")
    elif dotted_key in unspecified_keys:
        yield RigChange(dotted_key, None, new_value)
    elif not _are_close(old_value, new_value):
        yield RigChange(dotted_key, old_value, new_value)


def _get_row_label(row: dict[str, Any]) -> str:
    """Return a table row's `name`, or else its `id`, or else all of its string values joined by hyphens."""
    return row.get("name") or row.get("id") or "-".join(value for value in row.values() if isinstance(value, str))


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _are_close(old_value: Any, new_value: Any) -> bool:
    """Return whether `old_value` and `new_value` are approximately equal.

    Numbers may differ by `_RELATIVE_TOLERANCE`. Lists and tuples are compared element by element. Other values must be
    equal.
    """
    if isinstance(old_value, list | tuple) and isinstance(new_value, list | tuple):
        return len(old_value) == len(new_value) and all(map(_are_close, old_value, new_value, strict=True))
    if isinstance(old_value, int | float) and isinstance(new_value, int | float):
        return math.isclose(old_value, new_value, rel_tol=_RELATIVE_TOLERANCE)
    return bool(old_value == new_value)
