"""The commands that analyse recorded runs: `report`, `calibrate` and `replay`."""

from pathlib import Path
from typing import Annotated

import typer

import hwctl
from hwctl.cli.arguments import AGENT_HELP, ForceOption, JsonOption, SetOption, parse_overrides

RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory from `hwctl run`.")]


def write_report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Directories from `hwctl run` or `hwctl compare`.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file to write.")] = Path("report.html"),
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write an HTML report of runs and comparisons."""
    from hwctl.cli import display

    with display.show_progress("Rendering the report"):
        hwctl.report(*runs, out=out, force=force)
    if as_json:
        display.print_json({"path": out})
    else:
        display.print_line(f"Wrote {out}")


def calibrate_rig(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="RIG", help="The fitted rig file to write.")],
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="The run's agent, if it is your own code.")] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Fit a rig's parameters so that the simulator reproduces a run."""
    from hwctl.cli import display, formatters

    with display.show_progress(f"Fitting to {run}"):
        calibration_result = hwctl.calibrate(run, out=out, agent=agent, force=force)
    if as_json:
        display.print_json(calibration_result)
    else:
        formatters.print_calibration(calibration_result)


def replay_run(
    run: RunArgument,
    agent: Annotated[str, typer.Option(metavar="NAME", help=AGENT_HELP)],
    show: Annotated[int, typer.Option(metavar="N", min=0, help="The number of disagreements to list.")] = 10,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare an agent's actions with those of a recorded run."""
    from hwctl.cli import display, formatters

    with display.show_progress(f"{agent} on {run}"):
        replay_result = hwctl.replay(run, agent=agent, set=parse_overrides(assignments), show=show)
    if as_json:
        display.print_json(replay_result)
    else:
        formatters.print_replay(replay_result)
