"""Training of an agent on the simulator."""

from collections.abc import Callable
from pathlib import Path

from hwctl.api.rigs import RigLike, load_rig
from hwctl.core.agent import Evaluation
from hwctl.core.config.rig import RigOverrides
from hwctl.core.factory import AgentLike
from hwctl.core.support.files import PathLike
from hwctl.execution.runner import ProgressCallback
from hwctl.execution.trainer import TrainingResult, train_agent


def train(
    rig: RigLike,
    *,
    out: PathLike,
    agent: AgentLike | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    resume: bool = False,
    set: RigOverrides | None = None,
    force: bool = False,
    progress: ProgressCallback | None = None,
    on_evaluation: Callable[[Evaluation], None] | None = None,
) -> TrainingResult:
    """Train an agent on the simulator, and write its checkpoint.

    The checkpoint is written every 10 s, at the end, and after Ctrl-C. Use it by specifying the agent as `NAME@FILE`.

    Args:
        rig: The path of a rig file, the name of a built-in rig, or a loaded rig.
        out: The path of the checkpoint file to write.
        agent: The `Learner` to train, in a form that `build_agent` accepts. With `@FILE`, training starts from that
            checkpoint. Defaults to the rig's agent.
        minutes: The wall-clock time to train for, in minutes. Defaults to 0.5, and cannot be combined with `steps`.
        steps: The number of environment steps to train for, rounded up to a complete training round.
        seed: The seed of the agent and of the training episodes.
        resume: Whether to continue from the checkpoint in `out`.
        set: Overrides of rig values, by dotted key, such as `{"agent.learning_rate": 1e-4}`.
        force: Whether to overwrite `out` if it exists.
        progress: A callback that receives the spent fraction of the training budget, from 0 to 1.
        on_evaluation: A callback that receives each new point of the learning curve. A `Trained` agent is evaluated up
            to 10 times, and any other learner is not evaluated.

    Returns:
        The checkpoint's path, the number of steps taken, and the learning curve.

    Raises:
        InputError: An argument or the rig is invalid, the agent is not a `Learner` or needs a package that is not
            installed, `resume` is combined with `@FILE` or finds no valid checkpoint, `out` exists and neither
            `resume` nor `force` is true, or another training is writing `out`.
        AgentError: The agent raised an exception, or its weights are no longer finite.
        ActionError: An agent that learns online returned an invalid action.
    """
    return train_agent(
        load_rig(rig, set),
        out=Path(out),
        agent=agent,
        minutes=minutes,
        steps=steps,
        seed=seed,
        resume=resume,
        force=force,
        progress=progress,
        on_evaluation=on_evaluation,
    )
