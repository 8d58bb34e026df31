"""The `hwctl` entry point, the command table, and the commands `init`, `list`, `run`, `train` and `doctor`."""

import atexit
import gc
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import hwctl
from hwctl.cli import analysis, compare, deploy, edge, quantum, usb
from hwctl.cli.arguments import (
    AgentOption,
    BackendOption,
    DurationOption,
    ForceOption,
    JsonOption,
    OutputDirectoryOption,
    RigArgument,
    SeedOption,
    SetOption,
    StepsOption,
    parse_overrides,
)
from hwctl.core.errors import HwctlError
from hwctl.core.support.signals import install_termination_handlers

_GC_ALLOCATION_THRESHOLD = 100_000


def init_rig(
    domain: Annotated[str, typer.Argument(metavar="DOMAIN", help="A domain from `hwctl list`.")],
    path: Annotated[
        Path | None, typer.Argument(metavar="[PATH]", help="The file to write; by default, DOMAIN.toml.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Generate the rig for a USB device (VID:PID) or quantum devices (NAME,NAME)."),
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a commented rig file to edit."""
    from hwctl.cli import display
    from hwctl.core import registry

    rig_path = hwctl.init(domain, path, device=device, force=force)
    if as_json:
        display.print_json({"path": rig_path})
    else:
        run_command = ["hwctl", "run", str(rig_path)]
        if device is not None:
            run_command += ["--backend", registry.load_domain(domain).device_backend]
        display.print_line(f"Wrote {rig_path}. Edit it, then: {shlex.join(run_command)}")


def list_catalogue(as_json: JsonOption = False) -> None:
    """List the available rigs, backends and agents."""
    from hwctl.cli import display, formatters

    catalogue = hwctl.catalogue()
    if as_json:
        display.print_json(catalogue)
    else:
        formatters.print_catalogue(catalogue)


def run_agent(
    rig: RigArgument,
    backend: BackendOption = "sim",
    agent: AgentOption = None,
    seed: SeedOption = 0,
    steps: StepsOption = None,
    duration: DurationOption = None,
    assignments: SetOption = None,
    shadow: Annotated[
        str | None, typer.Option(metavar="NAME", help="A second agent, whose actions are compared but not applied.")
    ] = None,
    out: OutputDirectoryOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run an agent on a backend, and record the run."""
    from hwctl.cli import display, formatters

    with display.show_progress(f"{rig} on {backend}") as report_progress:
        run = hwctl.run(
            rig,
            backend=backend,
            agent=agent,
            seed=seed,
            steps=steps,
            duration=duration,
            set=parse_overrides(assignments),
            out=out or True,
            shadow=shadow,
            force=force,
            on_event=formatters.create_event_printer(),
            progress=report_progress,
        )
    if as_json:
        display.print_json(run)
    else:
        formatters.print_run(run)


def train_agent(
    rig: RigArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The checkpoint file to write.")],
    agent: AgentOption = None,
    minutes: Annotated[
        float | None, typer.Option(metavar="M", help="Stop after this many minutes; by default, 0.5.")
    ] = None,
    steps: StepsOption = None,
    seed: SeedOption = 0,
    resume: Annotated[bool, typer.Option("--resume", help="Continue training from FILE.")] = False,
    assignments: SetOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Train an agent on the simulator."""
    from hwctl.cli import display, formatters

    with display.show_progress(f"Training on {rig}") as report_progress:
        training_result = hwctl.train(
            rig,
            out=out,
            agent=agent,
            minutes=minutes,
            steps=steps,
            seed=seed,
            resume=resume,
            set=parse_overrides(assignments),
            force=force,
            progress=report_progress,
            on_evaluation=formatters.print_evaluation,
        )
    if as_json:
        display.print_json(training_result)
    else:
        from hwctl.core.config.agent_spec import AgentSpec

        trained_agent_spec = AgentSpec.parse(training_result.agent).with_checkpoint(out)
        run_command = shlex.join(["hwctl", "run", rig, "--agent", str(trained_agent_spec)])
        display.print_line(f"Trained for {training_result.steps:,} steps. To use the checkpoint: {run_command}")


def run_doctor(
    rig: Annotated[
        str | None, typer.Argument(metavar="[RIG]", help="The rig to check; by default, only this machine is checked.")
    ] = None,
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="The backend to check; by default, all that the rig configures.")
    ] = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the installation and a rig, and suggest fixes."""
    from hwctl.cli import display, formatters

    with display.show_progress("Checking"):
        diagnostics = hwctl.doctor(rig, backend=backend, set=parse_overrides(assignments))
    if as_json:
        display.print_json({"findings": diagnostics})
    else:
        formatters.print_diagnostics(diagnostics)
    if any(diagnostic.verdict == "problem" for diagnostic in diagnostics):
        raise typer.Exit(1)


_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": compare.run_demo,
    "init": init_rig,
    "list": list_catalogue,
    "run": run_agent,
    "train": train_agent,
    "doctor": run_doctor,
    "compare": compare.compare_agents,
    "report": analysis.write_report,
    "calibrate": analysis.calibrate_rig,
    "replay": analysis.replay_run,
    "deploy": deploy.deploy_rig,
    "daemon": deploy.run_daemon,
    "status": deploy.show_status,
    "serve": deploy.serve_backend,
}
"""The function of each top-level command, in the order of `--help`. Its docstring is the command's help text."""


def _create_app() -> typer.Typer:
    app = typer.Typer(
        help="Run one controller, unchanged, on a simulator and on the real system.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command_name, command_function in _COMMANDS.items():
        app.command(command_name)(command_function)
    app.add_typer(edge.app, name="edge")
    app.add_typer(quantum.app, name="quantum")
    app.add_typer(usb.app, name="usb")
    return app


app = _create_app()


def main() -> None:
    """Run the command in `sys.argv`. On an HwctlError or OSError, print its message and exit with a nonzero status."""
    install_termination_handlers()
    # Garbage collection of the libraries' objects, during imports and again at exit, would slow every short command.
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)
    try:
        app(prog_name="hwctl")
    except HwctlError as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        error_message = f"error: {error.filename or 'system'}: {error.strerror or error}"
        print(error_message, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(1)
