"""The test harness behind the pytest fixtures. It runs agents on one backend and keeps the results in memory."""

from contextlib import closing
from dataclasses import replace
from functools import reduce
from operator import add
from pathlib import Path
from typing import NamedTuple

from hwctl.api.run import build_agent, open_backend
from hwctl.core.agent import Agent
from hwctl.core.backend import Event
from hwctl.core.config.agent_spec import AgentSpec
from hwctl.core.config.rig import Rig
from hwctl.core.factory import AgentLike, AnyAgent, BackendLike
from hwctl.core.loop import AnyStepRecord, run_loop
from hwctl.core.metrics import MetricSummary
from hwctl.core.support.imports import ImportReference
from hwctl.core.workload import Workload
from hwctl.execution.runner import resolve_horizon


class Result(NamedTuple):
    """The metrics, step records and events of a run, as returned by `Bench.run` and the `hwctl_run` fixture."""

    metrics: MetricSummary
    """The metrics of the entire run, by name."""
    turns: list[AnyStepRecord]
    """The record of each step, in order."""
    events: list[Event]
    """The events that the backend emitted, in order."""


class Bench:
    """A test harness that runs agents on one backend, into which a test can inject faults.

    Args:
        rig: The rig that describes the system under test, as `hwctl.load_rig` returns it.
        backend: The backend, as a class, a registered name, `module:Class` or `file.py:Class`.
        workload: The `Workload` that supplies the backend's tasks or data. With the default of None, the workload is
            generated from the rig's `[workload]` table.
        folder: The directory in which `run` first looks for the file of an agent that is given as `file.py:Class`. The
            default is the current directory.

    Raises:
        InputError: If `backend` or its options are invalid.
        BackendError: If `backend` is remote and its server cannot be reached.
    """

    def __init__(self, rig: Rig, backend: BackendLike, workload: Workload | None = None, folder: Path = Path()) -> None:
        self._agent_directory = folder
        self.backend = open_backend(rig, backend, workload=workload)
        """The backend under test. Its `inject` method schedules faults for the next run."""
        self.backend.prepare()

    def run(
        self,
        agent: AgentLike | AnyAgent | None = None,
        *,
        steps: int | None = None,
        duration: str | float | None = None,
        seed: int = 0,
    ) -> Result:
        """Run an agent on `backend`, with the faults that were injected since the last run.

        Args:
            agent: An agent instance, class or name. The default is the rig's agent.
            steps: The number of steps to run. If `steps` and `duration` are both None, the run has the same default
                length as in `hwctl.run`.
            duration: The length of the run on the backend's clock, as a number of seconds or as text such as "90s". It
                cannot be combined with `steps`.
            seed: The random seed of the run. It also seeds `agent`, unless that is an instance. The default is 0.

        Returns:
            The metrics, the step records and the events.

        Raises:
            AssertionError: If the run ends before the step of an injected fault.
            InputError: If an argument is invalid.
            AgentError: If the agent raises an exception.
            ActionError: If the agent returns an invalid action.
            BackendError: If the system cannot be reached or fails.
        """
        events: list[Event] = []
        context = replace(self.backend.default_context, on_event=events.append)
        last_fault_step = self.backend.last_injected_step
        agent = self._resolve_agent(agent, seed)
        horizon = resolve_horizon(self.backend, steps, duration)
        with closing(run_loop(self.backend, agent, seed, horizon, context)) as record_iterator:
            step_records = list(record_iterator)
        if last_fault_step > len(step_records):
            raise AssertionError(
                f"a fault was injected at step {last_fault_step}, but the run ended at step {len(step_records)}"
            )
        total_metrics = reduce(add, (record.metrics for record in step_records))
        return Result(total_metrics.summary(), step_records, events)

    def _resolve_agent(self, agent: AgentLike | AnyAgent | None, seed: int) -> AnyAgent:
        if isinstance(agent, Agent):
            return agent
        if isinstance(agent, str):
            agent_target = AgentSpec.parse(agent).target
            if (
                isinstance(agent_target, ImportReference)
                and agent_target.path
                and (self._agent_directory / agent_target.path).is_file()
            ):
                agent = str(self._agent_directory / agent)
        return build_agent(self.backend.rig, agent, seed=seed)
