"""The commands for deployments on several machines: `deploy`, `daemon`, `status` and `serve`."""

import logging
import os
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import hwctl
from hwctl.cli.arguments import BackendOption, ForceOption, JsonOption, RigArgument, SetOption, parse_overrides

if TYPE_CHECKING:
    from rich.console import RenderableType

    from hwctl.domains.tasks.deployment import NodeStatus

_METRIC_HEADINGS = {
    "queue": "queue",
    "arrivals_per_s": "in/s",
    "served_per_s": "run/s",
    "failed_per_s": "failed/s",
    "utilisation": "busy",
    "mean_latency_s": "latency",
    "p99_latency_s": "p99",
}
"""The column heading for each `NodeStatus` field in the status table."""


def deploy_rig(
    rig: RigArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The output directory; by default, deploy/ next to the rig.")
    ] = None,
    assignments: SetOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write keys, a config and a systemd unit for each node."""
    from hwctl.cli.display import print_json, print_line

    deployment_directory = hwctl.deploy(rig, out, set=parse_overrides(assignments), force=force)
    if as_json:
        print_json({"path": deployment_directory})
        return
    print_line(
        f"Copy each directory in {deployment_directory / 'nodes'} to its node. There, enable or restart hwctl.service,"
    )
    print_line("or run: hwctl daemon daemon.toml")
    if out:
        print_line(f"Set backend.zmq.deployment to {deployment_directory}, so that the controller finds its key.")


def run_daemon(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A daemon.toml from `hwctl deploy`.")],
    key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The secret key file to use instead of the one in CONFIG.")
    ] = None,
    directory: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The directory that paths in CONFIG are relative to; by default, its own."),
    ] = None,
    attached: Annotated[bool, typer.Option("--attached", help="Stop when standard input closes.")] = False,
    exit_report: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run one node's daemon. On SIGTERM or Ctrl-C, it finishes its accepted tasks and exits."""
    from hwctl.backends.net.daemon.main import Daemon
    from hwctl.backends.net.deployment.exit_report import report_fatal_error

    _configure_logging()
    with report_fatal_error(exit_report, config):
        Daemon(config, attached, key_file, directory).run()


def show_status(
    rig: RigArgument,
    once: Annotated[
        bool, typer.Option("--once", help="Print one table and exit. Implied if the output is not a terminal.")
    ] = False,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the live status of the deployed nodes."""
    from rich.live import Live

    from hwctl.cli import display

    with closing(hwctl.watch(rig, set=parse_overrides(assignments))) as status_snapshots:
        node_statuses = next(status_snapshots)
        if as_json:
            display.print_json({"nodes": node_statuses})
        elif once or not sys.stdout.isatty():
            display.create_console().print(_render_status(node_statuses))
        else:
            live_display = Live(_render_status(node_statuses), console=display.create_console(), auto_refresh=False)
            with suppress(KeyboardInterrupt), live_display:
                for node_statuses in status_snapshots:
                    live_display.update(_render_status(node_statuses), refresh=True)
    if all(node_status.queue is None for node_status in node_statuses):
        raise hwctl.BackendError("no node can be reached")


def serve_backend(
    rig: RigArgument, backend: BackendOption = "sim", assignments: SetOption = None, force: ForceOption = False
) -> None:
    """Serve a backend over the network, for `hwctl run --backend remote`."""
    _configure_logging()
    with suppress(KeyboardInterrupt):
        hwctl.serve(rig, backend, set=parse_overrides(assignments), force=force)


def _render_status(node_statuses: list[NodeStatus]) -> RenderableType:
    """Return the display for `hwctl status`.

    It has three parts:

    - A table of every node's state and metrics.
    - A table of the handlers and the load-balancing plan of each node. Nodes without a plan are omitted.
    - A warning line for each node that reports a `problem`.
    """
    from rich.console import Group
    from rich.text import Text

    from hwctl.cli.display import build_table
    from hwctl.core.support.formatting import format_metric

    metric_rows = [
        (
            node_status.id,
            node_status.state,
            *(format_metric(metric_name, getattr(node_status, metric_name)) for metric_name in _METRIC_HEADINGS),
        )
        for node_status in node_statuses
    ]
    plan_rows = [
        (node_status.id, ", ".join(node_status.handlers), node_status.plan)
        for node_status in node_statuses
        if node_status.plan
    ]
    return Group(
        build_table(("node", "state", *_METRIC_HEADINGS.values()), metric_rows, text_column_count=2),
        Text(),
        build_table(("node", "handlers", "plan"), plan_rows, text_column_count=3),
        *(Text(node_status.problem, "yellow") for node_status in node_statuses if node_status.problem),
    )


def _configure_logging() -> None:
    """Enable INFO logging for hwctl only. The timestamp is omitted under systemd, whose journal adds its own."""
    timestamp_format = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    logging.basicConfig(format=f"{timestamp_format}%(levelname)s %(message)s")
    logging.getLogger("hwctl").setLevel(logging.INFO)
