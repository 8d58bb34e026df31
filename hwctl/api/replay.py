"""Replay of a recorded run's observations to an agent."""

from hwctl.core.config.rig import RigOverrides
from hwctl.core.errors import InputError
from hwctl.core.factory import AgentLike
from hwctl.core.results.action_diff import ReplayResult
from hwctl.core.results.reader import RunLike, open_run
from hwctl.execution.replay import DEFAULT_MAX_DISAGREEMENTS, replay_run


def replay(
    run: RunLike, *, agent: AgentLike, set: RigOverrides | None = None, show: int = DEFAULT_MAX_DISAGREEMENTS
) -> ReplayResult:
    """Pass the observations of a recorded run to an agent, and compare its actions with the recorded actions.

    The agent's actions do not affect the observations, so the result shows where the agents differ, not which is
    better.

    The agent is built with the run's seed. If `agent` is the agent that the run used, the recorded options are applied
    too. For a registered agent, recorded options that accept arbitrary strings are omitted, because such a string could
    name a device to open.

    Args:
        run: A recorded `Run`, or the path of its directory. The run may be unfinished.
        agent: The agent to evaluate, in a form that `build_agent` accepts.
        set: Overrides of the agent's options, as `agent.KEY`.
        show: The maximum number of disagreements to list in `ReplayResult.largest`. Defaults to 10.

    Returns:
        The counts of steps, disagreements and invalid actions, and the largest disagreements.

    Raises:
        InputError: The run is unrecorded or corrupt, `agent` is invalid, or `set` has a key that is not one of the
            agent's options.
        AgentError: The agent raised an exception.
    """
    run = open_run(run)
    overrides = set or {}
    for override_key in overrides:
        if not override_key.startswith("agent.") or override_key == "agent.name":
            raise InputError(f'a replay cannot override "{override_key}"; only agent options can be set, as agent.KEY')
    return replay_run(run, agent, overrides, max_disagreements=show)
