"""Offline planning of an edge cluster from tables of nodes and links."""

from pathlib import Path
from typing import Any

from hwctl.core.config.rig import RigOverrides, build_rig
from hwctl.core.errors import InputError
from hwctl.core.factory import AgentLike, create_agent_factories
from hwctl.domains.edge.queueing.plan_report import PlanReport, evaluate_plan


def plan_edge(
    nodes: Any,
    links: Any = None,
    *,
    agent: AgentLike | None = None,
    draw_rates: bool = False,
    seed: int = 0,
    set: RigOverrides | None = None,
) -> PlanReport:
    """Compute one load-balancing plan for an edge cluster with known rates, and evaluate it with the queueing model.

    Args:
        nodes: The node table, as the path of a CSV or .xlsx file or as a list of rows. Its columns are `id`,
            `service_rate` and `arrival_rate` (in tasks per second), and optionally `workers`, `latitude` and
            `longitude`.
        links: The link table, as a path, a list of rows or a networkx graph. Its columns are `a`, `b` and `delay_s`. By
            default, links are derived from the nodes' coordinates.
        agent: The agent that computes the plan, in a form that `build_agent` accepts. Defaults to `solver`.
        draw_rates: Whether to sample random values for the rates that `nodes` lacks.
        seed: The seed of the agent and of the sampled values.
        set: Overrides by dotted key. Only `system.*` and `agent.*` keys are accepted.

    Returns:
        The planned flows and shed load, with the modelled utilisation and latency of each node.

    Raises:
        InputError: A table, `agent`, `seed` or an override is invalid, or rates are missing and `draw_rates` is false.
        AgentError: The agent raised an exception.
        ActionError: The agent returned an invalid plan.
    """
    overrides = dict(set or {})
    for override_key in overrides:
        if override_key.partition(".")[0] not in ("system", "agent"):
            raise InputError(f'"{override_key}" does not apply to a plan; only system.* and agent.* keys can be set')
    system_overrides = {
        "system.nodes": nodes,
        "system.links": links,
        "system.draw_rates": draw_rates,
        "system.draw_seed": seed,
    }
    rig = build_rig({"domain": "edge"}, Path("edge plan"), system_overrides | overrides)
    [agent_factory] = create_agent_factories(rig, [agent or rig.agent])
    return evaluate_plan(rig.system, agent_factory.build(rig, seed))
