"""Execution of a single run: one agent on one backend, with optional recording and an optional shadow agent."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

from hwctl.core.agent import Agent
from hwctl.core.backend import Event, RunContext
from hwctl.core.config.rig import Rig
from hwctl.core.factory import (
    AgentLike,
    AnyAgent,
    AnyBackend,
    BackendLike,
    build_backend,
    create_agent_factories,
    get_spec_name,
)
from hwctl.core.horizon import Horizon, parse_duration
from hwctl.core.loop import run_loop
from hwctl.core.options import convert
from hwctl.core.results.output_directory import OutputDirectory
from hwctl.core.results.reader import Run
from hwctl.core.results.writer import check_no_run_files
from hwctl.core.workload import Workload
from hwctl.execution.run_recorder import OutputTarget, RunRecorder, build_run_metadata
from hwctl.execution.shadow.process import ShadowProcess

DEFAULT_DURATION_S = 60.0
"""The time that a run without a specified length continues after its last scheduled fault or trace row."""
ProgressCallback = Callable[[float], None]
"""A function that receives the completed fraction of an operation, from 0 to 1."""


def create_backend(rig: Rig, backend: BackendLike, workload: Workload | None, force: bool) -> AnyBackend:
    """Build a backend. If `force` is true, its workload may overwrite existing output files."""
    backend_instance = build_backend(rig, backend, workload)
    backend_instance.default_context = RunContext(output_mode="replace" if force else "new")
    return backend_instance


def create_agent(rig: Rig, agent: AgentLike | None, seed: int = 0) -> AnyAgent:
    """Build an agent for one run. If `agent` is None, build the agent that the rig names."""
    [factory] = create_agent_factories(rig, [agent or rig.agent])
    return factory.build(rig, seed)


def execute_run(
    rig: Rig,
    *,
    backend: BackendLike,
    agent: AgentLike | AnyAgent | None,
    seed: int,
    steps: int | None = None,
    duration: str | float | None = None,
    workload: Workload | None = None,
    out: OutputTarget | OutputDirectory = None,
    shadow: AgentLike | None = None,
    force: bool = False,
    on_event: Callable[[Event], None] | None = None,
    progress: ProgressCallback | None = None,
    detach: bool = False,
) -> Run:
    """Run `agent` on `backend` until the run ends. This implements `hwctl.run` for a loaded rig.

    If `detach` is true, the run ends once its work has been submitted to a provider, without waiting for the results.
    `hwctl.run` documents the other arguments.

    Returns:
        The finished run, with its status and metrics.
    """
    backend_instance = create_backend(rig, backend, workload, force)
    backend_instance.prepare()
    horizon = resolve_horizon(backend_instance, steps, duration)
    if not out and (backend_instance.costs_money or shadow):
        out = True  # Paid results must not be lost, and a shadow reads its observations from the run directory.

    with ExitStack() as exit_stack:
        output_directory = exit_stack.enter_context(out if isinstance(out, OutputDirectory) else OutputDirectory(out))
        if not force:
            check_no_run_files(output_directory)
        shadow_process = None
        shadow_option_names = []
        if shadow is not None:
            shadow_process = exit_stack.enter_context(closing(ShadowProcess(rig, shadow, seed, on_event)))
            shadow_process.wait_until_loaded()
            shadow_option_names = shadow_process.option_names
        agent_name, agent_instance = _resolve_agent(rig, agent or rig.agent, seed, shadow_option_names)
        metadata = build_run_metadata(
            backend_instance, get_spec_name(backend), agent_instance, agent_name, seed, horizon
        )
        recorder = RunRecorder(metadata, output_directory, force, on_event, shadow_process)
        context = replace(backend_instance.default_context, on_event=recorder.record_event, detach=detach)
        step_records = run_loop(backend_instance, agent_instance, seed, horizon, context, recorder.start)
        with recorder, closing(step_records):
            for step_record in step_records:
                recorder.record_step(step_record)
                if progress:
                    progress(
                        max(
                            horizon.compute_progress(step_record.step, step_record.time_s),
                            backend_instance.fraction_done,
                        )
                    )
    return Run.from_metadata(recorder.metadata, recorder.directory)


def _resolve_agent(
    rig: Rig, agent: AgentLike | AnyAgent, seed: int, shadow_option_names: list[str]
) -> tuple[str, AnyAgent]:
    """Return the name and an instance of `agent`. A name or class is instantiated, and an instance is used as it is.

    `shadow_option_names` lists the options of the shadow agent. The rig may override these options even if `agent`
    does not accept them.
    """
    if isinstance(agent, Agent):
        return type(agent).__name__, agent
    [factory] = create_agent_factories(rig, [agent], shadow_option_names)
    return factory.name, factory.build(rig, seed)


def resolve_horizon(backend: AnyBackend, steps: int | None, duration: str | float | None) -> Horizon:
    """Determine the length of a run.

    The first case that applies sets the length:

    1. `steps` or `duration` is given, and is used.
    2. The backend's workload is finite. The run has no limit, and ends with the workload.
    3. The rig's `[run]` table sets a length.
    4. The run ends `DEFAULT_DURATION_S` seconds after `backend.last_scheduled_change_s`.

    Args:
        backend: The backend, whose workload and rig give the default length.
        steps: The requested number of steps, or None.
        duration: The requested duration in seconds, a string such as `"90s"` or `"forever"`, or None.

    Returns:
        The limit in steps or seconds. An unlimited run has neither.

    Raises:
        InputError: `steps` or `duration` is invalid, or both are given.
    """
    if steps is None and isinstance(duration, str) and duration.strip().lower() == "forever":
        return Horizon()
    if steps is not None or duration is not None:
        horizon_fields = {"steps": steps, "duration_s": None if duration is None else parse_duration(duration)}
        return convert(horizon_fields, Horizon, "the length of the run")
    if backend.workload is not None and backend.workload.finite:
        return Horizon()
    if backend.rig.horizon != Horizon():
        return backend.rig.horizon
    return Horizon(duration_s=backend.last_scheduled_change_s + DEFAULT_DURATION_S)
