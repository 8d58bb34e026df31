"""Comparison of an agent's actions with the actions of a recorded run."""

import dataclasses
import heapq
from pathlib import Path
from pkgutil import resolve_name
from time import perf_counter
from typing import Any, Literal, get_origin

import msgspec

from hwctl.core.backend import Step
from hwctl.core.config.agent_spec import AgentSpec
from hwctl.core.config.rig import Rig, RigOverrides, extract_agent_overrides
from hwctl.core.errors import ActionError
from hwctl.core.factory import AgentFactory, AgentLike, AnyAgent, create_agent_factories
from hwctl.core.loop import AnyStepRecord, call_agent
from hwctl.core.results.action_diff import (
    NEGLIGIBLE_DIFFERENCE,
    ActionComparator,
    ActionDifference,
    Disagreement,
    ReplayResult,
)
from hwctl.core.results.reader import Run

DEFAULT_MAX_DISAGREEMENTS = 10


def replay_run(run: Run, agent: AgentLike, overrides: RigOverrides, max_disagreements: int) -> ReplayResult:
    """Pass a run's recorded observations to an agent, and compare the actions. This implements `hwctl.replay`."""
    agent_factory = create_replay_agent_factory(run, agent, overrides)
    rig = run.read_rig()
    comparator = ReplayComparator(agent_factory.name, agent_factory.build(rig, run.seed), rig, max_disagreements)
    for step_record in run.turns():
        comparator.compare_step(step_record)
    return comparator.build_result()


def create_replay_agent_factory(run: Run, agent: AgentLike, overrides: RigOverrides | None = None) -> AgentFactory:
    """Create a factory for `agent` that reuses the agent options recorded in `run`.

    If `agent` is the name of a registered agent, recorded free-text options are skipped, because they could name a
    device to open. A free-text option is a string option whose type is not a `Literal`.

    Args:
        run: The recorded run.
        agent: The name or class of the agent. The agent that ran in `run` gets the recorded options. Otherwise, the
            agent that the rig names gets the rig's options. Any other agent gets its default options.
        overrides: Agent option values, keyed by `agent.OPTION`. They take precedence over the recorded options.

    Returns:
        The factory.

    Raises:
        InputError: `agent` or one of its options is invalid.
    """
    rig = run.read_rig()
    if not rig.path.is_file():  # The run may come from another machine. Resolve paths from the current directory.
        rig = dataclasses.replace(rig, path=Path(rig.path.name))
    agent_spec = AgentSpec.parse(agent)
    if AgentSpec.parse(run.agent).short_name == agent_spec.short_name:
        recorded_options = run.read_metadata().rig["agent"]
    elif AgentSpec.parse(rig.agent).target == agent_spec.target:
        recorded_options = rig.agent_options
    else:
        recorded_options = {}

    agent_overrides = extract_agent_overrides(overrides or {}, rig.path)
    rig = dataclasses.replace(rig, agent_options={}, agent_settings=agent_overrides)
    [default_factory] = create_agent_factories(rig, [agent])
    option_types = {field.name: field.type for field in msgspec.structs.fields(default_factory.options)}
    reused_options = {
        option_name: recorded_options[option_name]
        for option_name in recorded_options.keys() & option_types
        if not agent_spec.is_registered_name
        or not _is_free_text(recorded_options[option_name], option_types[option_name])
    }
    [agent_factory] = create_agent_factories(
        dataclasses.replace(rig, agent_settings=reused_options | agent_overrides), [agent]
    )
    return agent_factory


def _is_free_text(value: Any, option_type: Any) -> bool:
    return isinstance(value, str) and get_origin(option_type) is not Literal


class ReplayComparator:
    """A helper that passes recorded observations to an agent, and totals how its actions differ from those recorded.

    The agent observes each recorded outcome, so it can learn online, but its actions are never applied.

    Args:
        agent_name: The name to report in the result.
        agent: The agent whose actions are compared.
        rig: The run's rig, whose domain defines the difference between two actions.
        max_disagreements: The maximum length of `ReplayResult.largest`, which lists the steps whose actions differ
            most.
    """

    def __init__(
        self, agent_name: str, agent: AnyAgent, rig: Rig, max_disagreements: int = DEFAULT_MAX_DISAGREEMENTS
    ) -> None:
        self._agent_name = agent_name
        self._agent = agent
        self._max_disagreements = max_disagreements
        self._action_comparator: ActionComparator[Any, Any] = resolve_name(rig.domain.action_comparator)(rig.system)
        self._previous_record: AnyStepRecord | None = None
        self._disagreement_heap: list[tuple[float, int, Disagreement]] = []
        """A min-heap of (size, -step, disagreement). Among equal sizes, the latest step is evicted first."""
        self._step_count = 0
        self._disagreement_count = 0
        self._invalid_action_count = 0
        self._total_difference = 0.0
        self._total_decision_s = 0.0

    def compare_step(self, record: AnyStepRecord) -> Disagreement | None:
        """Run the agent on `record.observation`, compare its action with `record.action`, and update the totals.

        First, the previous step's outcome is passed to `agent.observe`. That call is skipped if `record` or the
        previous record aggregates several steps. An invalid action counts as a disagreement of size 1.

        Returns:
            The disagreement, or None if the difference is at most NEGLIGIBLE_DIFFERENCE.
        """
        previous_record = self._previous_record
        self._previous_record = record
        if (
            previous_record and previous_record.span == record.span == 1
        ):  # Merged records do not describe a single transition.
            previous_step = Step(
                record.observation, previous_record.action, previous_record.reward, previous_record.metrics, done=False
            )
            call_agent(self._agent.observe, previous_step, previous_record.step)
        started_s = perf_counter()
        proposed_action = call_agent(self._agent.act, record.observation, record.step)
        self._total_decision_s += perf_counter() - started_s
        self._step_count += 1
        try:
            difference = self._action_comparator.compare(record.observation, record.action, proposed_action)
        except ActionError as error:
            self._invalid_action_count += 1
            difference = ActionDifference(1.0, "", f"refused: {error}")
        if difference.size <= NEGLIGIBLE_DIFFERENCE:
            return None
        self._disagreement_count += 1
        self._total_difference += difference.size
        disagreement = Disagreement(record.step, record.time_s, *difference)
        heap_entry = (disagreement.size, -disagreement.step, disagreement)
        if len(self._disagreement_heap) < self._max_disagreements:
            heapq.heappush(self._disagreement_heap, heap_entry)
        else:
            heapq.heappushpop(self._disagreement_heap, heap_entry)
        return disagreement

    def build_result(self) -> ReplayResult:
        """Return a `ReplayResult` with the counts, means and largest disagreements of the steps compared so far."""
        step_count_divisor = max(self._step_count, 1)
        return ReplayResult(
            agent=self._agent_name,
            steps=self._step_count,
            disagreements=self._disagreement_count,
            refused=self._invalid_action_count,
            mean_difference=self._total_difference / step_count_divisor,
            decision_s=self._total_decision_s / step_count_divisor,
            largest=[disagreement for _, _, disagreement in sorted(self._disagreement_heap, reverse=True)],
        )
