"""Functions that run one agent on one backend, or build the agent and backend for a custom control loop."""

from collections.abc import Callable

from hwctl.api.rigs import RigLike, load_rig
from hwctl.core.backend import Event
from hwctl.core.config.rig import RigOverrides
from hwctl.core.factory import AgentLike, AnyAgent, AnyBackend, BackendLike
from hwctl.core.results.reader import Run
from hwctl.core.workload import Workload
from hwctl.execution.run_recorder import OutputTarget
from hwctl.execution.runner import ProgressCallback, create_agent, create_backend, execute_run


def open_backend(
    rig: RigLike,
    backend: BackendLike = "sim",
    *,
    workload: Workload | None = None,
    set: RigOverrides | None = None,
    force: bool = False,
) -> AnyBackend:
    """Create a backend for use in a custom control loop.

    Use the backend in a `with` block, and call its `reset` to start a run.

    Args:
        rig: The path of a rig file, the name of a built-in rig, or a loaded rig.
        backend: A registered backend name, `module:Class`, `file.py:Class` or a `Backend` subclass.
        workload: A workload to use instead of the one that the rig generates.
        set: Overrides of rig values, by dotted key.
        force: Whether the workload may overwrite existing output files, such as USB captures.

    Returns:
        The backend, which has not been started.

    Raises:
        InputError: The rig, an override, `backend` or its options are invalid, or the backend needs a package that is
            not installed.
    """
    return create_backend(load_rig(rig, set), backend, workload, force)


def build_agent(rig: RigLike, agent: AgentLike | None = None, *, seed: int = 0) -> AnyAgent:
    """Create an agent for use in a custom control loop.

    Args:
        rig: The path of a rig file, the name of a built-in rig, or a loaded rig.
        agent: A registered agent name, `module:Class`, `file.py:Class` or an `Agent` subclass. A string may end in
            `@FILE`, the checkpoint to load. Defaults to the rig's agent.
        seed: The run's seed, from which the agent's own seed is derived.

    Returns:
        The agent, with its checkpoint loaded if it has one.

    Raises:
        InputError: The rig, `agent`, its options, its checkpoint or `seed` is invalid, or the agent needs a checkpoint
            and has none.
        AgentError: The agent raised an exception while it was constructed or loaded.
    """
    return create_agent(load_rig(rig), agent, seed)


def run(
    rig: RigLike,
    *,
    backend: BackendLike = "sim",
    agent: AgentLike | AnyAgent | None = None,
    seed: int = 0,
    steps: int | None = None,
    duration: str | float | None = None,
    set: RigOverrides | None = None,
    workload: Workload | None = None,
    out: OutputTarget = None,
    shadow: AgentLike | None = None,
    force: bool = False,
    on_event: Callable[[Event], None] | None = None,
    progress: ProgressCallback | None = None,
) -> Run:
    """Run one agent on one backend until the run ends, and return its metrics.

    If neither `steps` nor `duration` is given, the first of these rules that applies sets the length of the run:

    - A finite workload runs until it is exhausted.
    - The rig's `[run]` table gives the length.
    - The run ends 60 s after the last scheduled fault or trace row.

    After an exception or Ctrl-C, the backend is closed in its safe state. `load_run` can open the steps that were
    recorded until then.

    Args:
        rig: The path of a rig file, the name of a built-in rig, or a loaded rig.
        backend: A registered backend name, `module:Class`, `file.py:Class` or a `Backend` subclass.
        agent: An `Agent` instance, or an agent in a form that `build_agent` accepts. Defaults to the rig's agent.
        seed: The seed from which the random streams of the workload, the system and the agent are derived.
        steps: The number of steps to run. It cannot be combined with `duration`.
        duration: The length of the run on the backend's clock, in seconds or as a string such as `"90s"`, `"10m"`,
            `"2h"` or `"forever"`.
        set: Overrides of rig values, by dotted key, such as `{"system.period_s": 1.0}`.
        workload: A workload to use instead of the one that the rig generates.
        out: The directory to record the run in, or True for a new directory under `runs/`. By default, the run is
            recorded (under `runs/`) only if it has a `shadow` or its backend costs money.
        shadow: A second agent, which receives the same observations in a subprocess. Its actions are compared with the
            applied actions, and are never applied. The result is in `Run.shadow`.
        force: Whether to overwrite a run that `out` already contains, and the workload's existing output files.
        on_event: A callback that receives each event, such as a fault, when it occurs. The shadow's events are
            delivered from another thread.
        progress: A callback that receives the completed fraction of the run, from 0 to 1, after each step.

    Returns:
        The run's status and metrics. If it was recorded, it also gives access to its steps and events.

    Raises:
        InputError: An argument or the rig is invalid, `out` is in use by another command, or an output exists and
            `force` is false.
        AgentError: The agent raised an exception.
        ActionError: The agent returned an invalid action.
        BackendError: The backend failed or is unreachable.
        OSError: A file cannot be written, for example on a full disk. The run is recorded as failed.
    """
    return execute_run(
        load_rig(rig, set),
        backend=backend,
        agent=agent,
        seed=seed,
        steps=steps,
        duration=duration,
        workload=workload,
        out=out,
        shadow=shadow,
        force=force,
        on_event=on_event,
        progress=progress,
    )
