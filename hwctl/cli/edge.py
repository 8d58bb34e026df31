"""The `hwctl edge` command group."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import hwctl
from hwctl.cli.arguments import AgentOption, JsonOption, SeedOption, SetOption, parse_overrides

if TYPE_CHECKING:
    from hwctl.domains.edge.queueing.plan_report import PlanReport

app = typer.Typer(help="Tools for edge clusters.", no_args_is_help=True, rich_markup_mode=None)
MAX_ROWS = 200
_UTILISATION_TOLERANCE = 1e-9


@app.command("plan")
def plan_cluster(
    nodes: Annotated[
        Path,
        typer.Argument(
            metavar="NODES",
            help="A CSV or .xlsx table of id, service_rate, arrival_rate, and optionally workers, latitude, longitude.",
        ),
    ],
    links: Annotated[
        Path | None,
        typer.Argument(
            metavar="[LINKS]", help="A CSV or .xlsx table of a, b, delay_s; by default, derived from the coordinates."
        ),
    ] = None,
    agent: AgentOption = None,
    draw_rates: Annotated[
        bool, typer.Option("--draw-rates", help="Sample random values for the rates that NODES lacks.")
    ] = False,
    seed: SeedOption = 0,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compute a load-balancing plan from tables of nodes and links."""
    from hwctl.cli.display import print_json, print_line, show_progress

    with show_progress("Planning"):
        overrides = parse_overrides(assignments)
        plan_report = hwctl.plan_edge(nodes, links, agent=agent, draw_rates=draw_rates, seed=seed, set=overrides)
    if as_json:
        print_json(plan_report)
        return
    _print_node_table(plan_report)
    _print_plan_summary(plan_report)
    if draw_rates:
        print_line(f"Missing rates were sampled at random, with seed {seed}.")
    if links is None and len(plan_report.nodes) > 1:
        print_line("Links connect nearby sites; their delays are scaled from distance to fit system.delay_range_s.")


def _print_node_table(report: PlanReport) -> None:
    """Print a table of each node's outgoing flows, arrival rate, capacity, utilisation and latency.

    If there are more than MAX_ROWS nodes, only the MAX_ROWS nodes with the highest utilisation are listed.
    """
    from hwctl.cli.display import print_table
    from hwctl.core.support.formatting import format_metric

    flow_descriptions: dict[str, list[str]] = {node.id: [] for node in report.nodes}
    for flow in report.flows:
        flow_descriptions[flow.source].append(f"{format_metric('rate', flow.rate)} to {flow.target}")
    for shed_load in report.shed:
        flow_descriptions[shed_load.node].append(f"{format_metric('rate', shed_load.rate)} shed")
    displayed_nodes = report.nodes
    title = "Plan, in tasks per second"
    if len(displayed_nodes) > MAX_ROWS:
        displayed_nodes = sorted(displayed_nodes, key=lambda node: -node.utilisation)[:MAX_ROWS]
        title += f": the {MAX_ROWS} busiest of {len(report.nodes):,} nodes (--json lists all)"
    rows = [
        (
            node.id,
            ", ".join(flow_descriptions[node.id]),
            format_metric("rate", node.arrival_rate),
            format_metric("rate", node.capacity),
            f"{node.utilisation:.0%}",
            "-" if node.latency_s == 0 else _format_latency(node.latency_s),
        )
        for node in displayed_nodes
    ]
    print_table(title, ("node", "sends", "arrivals", "capacity", "utilisation", "latency"), rows, text_column_count=2)


def _print_plan_summary(report: PlanReport) -> None:
    """Print the cluster-wide metrics of `report`.

    A warning follows if the cluster must shed load, or if a node's utilisation exceeds `report.max_utilisation`.
    """
    from hwctl.cli.display import print_line, print_table
    from hwctl.core.support.formatting import format_metric

    rows = [
        ("worst node latency", _format_latency(report.worst_node_latency_s)),
        ("mean latency", _format_latency(report.mean_latency_s)),
        ("peak utilisation", f"{report.peak_utilisation:.1%}"),
        ("decided in", _format_latency(report.decision_s)),
    ]
    print_table(f"{len(report.nodes):,} nodes, modelled", ("", ""), rows)
    if report.least_shed_rate:
        shed_rate_text = format_metric("rate", report.least_shed_rate)
        shed_note = "This plan sheds load." if report.shed else "This plan sheds none."
        print_line(
            f"The cluster is overloaded: a stable plan must shed {shed_rate_text} tasks per second. {shed_note}",
            "yellow",
        )
    elif report.peak_utilisation > report.max_utilisation + _UTILISATION_TOLERANCE:
        print_line(f"This plan runs some nodes above the utilisation cap of {report.max_utilisation:.0%}.", "yellow")


def _format_latency(latency_s: float | None) -> str:
    from hwctl.core.support.formatting import format_metric

    return "unbounded" if latency_s is None else format_metric("latency_s", latency_s)
