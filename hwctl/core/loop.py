"""The control loop, which connects a backend to an agent."""

from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from hwctl.core.agent import Agent
from hwctl.core.backend import Backend, RunContext
from hwctl.core.errors import AgentError, InputError
from hwctl.core.horizon import Horizon
from hwctl.core.metrics import Tally
from hwctl.core.support.user_errors import UserCodeGuard


class StepRecord[Observation, Action, Metrics: Tally](Struct, frozen=True):
    """One step of a run: the agent's observation, the applied action and the outcome.

    `earlier + later` merges two consecutive records. It sums `reward`, `metrics`, `decision_s` and `span`, and takes
    the other fields from `later`.
    """

    step: int
    """The step number, counted from 1."""
    time_s: float
    """The time in seconds on the backend's clock at the end of the step."""
    observation: Observation
    """The observation that the agent received before the step."""
    action: Action
    """The action that the backend applied."""
    reward: float
    """The domain's reward for the step."""
    metrics: Metrics
    """The step's measurements."""
    decision_s: float
    """The wall-clock time in seconds that `Agent.act` took."""
    span: int = 1
    """The number of steps, ending with `step`, over which `reward`, `metrics` and `decision_s` are summed."""

    def __add__(self, later: Self) -> Self:
        return replace(
            later,
            reward=self.reward + later.reward,
            metrics=self.metrics + later.metrics,
            decision_s=self.decision_s + later.decision_s,
            span=self.span + later.span,
        )


AnyStepRecord = StepRecord[Any, Any, Any]


def run_loop[Observation, Action](
    backend: Backend[Observation, Action],
    agent: Agent[Any, Observation, Action],
    seed: int,
    horizon: Horizon,
    context: RunContext | None = None,
    on_start: Callable[[], None] = lambda: None,
) -> Generator[StepRecord[Observation, Action, Tally]]:
    """Run an agent on a backend. However the run ends, the backend is left closed and in its safe state.

    Args:
        backend: The system to control.
        agent: The agent that chooses each step's action.
        seed: The run's seed, from which `backend.reset` derives the seeds of the workload and the system.
        horizon: The run's limit, in steps or seconds. The run ends earlier if the workload is exhausted.
        context: The settings of the run. The default is the backend's `default_context`.
        on_start: A callback that runs after the backend has started and before the first step.

    Yields:
        The record of each step.

    Raises:
        InputError: If `agent` requires the true state and `backend` is real.
        AgentError: If `agent` raises an exception.
        ActionError: If `agent` returns an invalid action.
    """
    backend.prepare()
    if backend.real and agent.requires_true_state:
        raise InputError(f"the agent {type(agent).__name__} needs the true state, which only a simulator has; use sim")
    with backend:
        observation = backend.reset(seed, horizon, context)
        on_start()
        while True:
            decision_start_s = perf_counter()
            action = call_agent(agent.act, observation, backend.step_count + 1)
            decision_s = perf_counter() - decision_start_s
            step_result = backend.step(action)
            yield StepRecord(
                backend.step_count,
                backend.time_s,
                observation,
                step_result.action,
                step_result.reward,
                step_result.metrics,
                decision_s,
            )
            call_agent(agent.observe, step_result, backend.step_count)
            if step_result.done:
                return
            observation = step_result.observation


def call_agent(method: Callable[[Any], Any], argument: Any, step: int) -> Any:
    """Return `method(argument)`, where `method` is an agent's method such as `act` or `observe`.

    If the call raises an exception, it is re-raised as an AgentError whose message includes the step number `step`.
    """
    with UserCodeGuard(AgentError, f"the agent failed at step {step}"):
        return method(argument)
