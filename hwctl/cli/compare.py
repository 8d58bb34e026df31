"""The commands that compare agents: `demo` and `compare`."""

from pathlib import Path
from typing import Annotated

import typer

import hwctl
from hwctl.cli.arguments import (
    BackendOption,
    DurationOption,
    ForceOption,
    JsonOption,
    OutputDirectoryOption,
    RigArgument,
    SetOption,
    StepsOption,
    parse_overrides,
    parse_sweeps,
)


def run_demo(
    live_s: Annotated[
        float, typer.Option(metavar="T", min=0, help="The duration of each live run in seconds; 0 skips them.")
    ] = 3.0,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The HTML report to write; by default, under runs/.")
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compare the default agents with their baselines, simulated and live."""
    from hwctl.api.demo import iter_demo_jobs, write_demo_report
    from hwctl.cli import display, formatters
    from hwctl.core.results.output_directory import OutputDirectory
    from hwctl.core.support.locks import lock_output_file

    comparisons = []
    skip_reasons = {}
    default_output_directory = OutputDirectory(True)
    with lock_output_file(out, force) if out else default_output_directory:
        for job in iter_demo_jobs(live_s):
            if job.skip_reason is not None:
                skip_reasons[job.title] = job.skip_reason
                continue
            with display.show_progress(job.title) as report_progress:
                comparison = job.run_comparison(progress=report_progress)
            comparisons.append(comparison)
            if not as_json:
                formatters.print_comparison(comparison)
        with display.show_progress("Rendering the report"):
            report_path = out or default_output_directory.create("demo") / "report.html"
            write_demo_report(comparisons, report_path)
    if as_json:
        display.print_json({"comparisons": comparisons, "skipped": skip_reasons, "report": report_path})
        return
    for job_title, skip_reason in skip_reasons.items():
        display.print_line(f"Left out {job_title}: {skip_reason}")
    display.print_line(f"Wrote the report, with plots of each domain, to {report_path}")


def compare_agents(
    rig: RigArgument,
    agents: Annotated[
        str | None, typer.Option(metavar="A,B", help="The agents; by default, the rig's agent and the baselines.")
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(metavar="N", help="The number of seeds; by default 10, or 3 on a real backend.")
    ] = None,
    backend: BackendOption = "sim",
    steps: StepsOption = None,
    duration: DurationOption = None,
    assignments: SetOption = None,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,C", help="Repeat the comparison for each value of KEY.")
    ] = None,
    train_seeds: Annotated[
        int | None, typer.Option(metavar="N", help="First train each learner from scratch with N seeds.")
    ] = None,
    train_steps: Annotated[
        int | None, typer.Option(metavar="N", help="The number of steps in each training; by default, 1,000,000.")
    ] = None,
    dask: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Distribute the runs through this Dask scheduler.")
    ] = None,
    out: OutputDirectoryOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the comparison in DIR, or the latest unfinished one.")
    ] = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compare agents on the same seeds, with confidence intervals."""
    from hwctl.cli import display, formatters

    with display.show_progress(f"{rig} on {backend}") as report_progress:
        comparison = hwctl.compare(
            rig,
            agents=agents,
            seeds=seeds,
            backend=backend,
            steps=steps,
            duration=duration,
            set=parse_overrides(assignments),
            sweep=parse_sweeps(sweep),
            train_seeds=train_seeds,
            train_steps=train_steps,
            out=out or True,
            resume=resume,
            force=force,
            dask=dask,
            progress=report_progress,
        )
    if as_json:
        display.print_json(comparison)
    else:
        formatters.print_comparison(comparison)
