"""The arguments and options that several commands share, and the parsers for `--set` and `--sweep`."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from hwctl.core.errors import InputError

AGENT_HELP = "An agent name, module:Class or file.py:Class, optionally followed by @CHECKPOINT."

RigArgument = Annotated[str, typer.Argument(metavar="RIG", help="A rig file, or a built-in name from `hwctl list`.")]
BackendOption = Annotated[str, typer.Option(metavar="NAME", help="A backend name, module:Class or file.py:Class.")]
AgentOption = Annotated[str | None, typer.Option(metavar="NAME", help=AGENT_HELP)]
OutputDirectoryOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The output directory; by default, a new one under runs/.")
]
SeedOption = Annotated[int, typer.Option(metavar="N", help="The random seed of the workload, system and agent.")]
StepsOption = Annotated[int | None, typer.Option(metavar="N", help="Stop after this many steps.")]
DurationOption = Annotated[
    str | None, typer.Option(metavar="T", help="Stop after this duration, such as 90s, 10m, 2h or forever.")
]
SetOption = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a rig value.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Overwrite existing files.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]


def parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    """Parse the `--set KEY=VALUE` arguments into a dict of rig overrides."""
    overrides = {}
    for assignment in assignments or []:
        key, value_text = _split_assignment(assignment, "--set", "KEY=VALUE, such as system.period_s=1")
        overrides[key] = _parse_value(value_text)
    return overrides


def parse_sweeps(assignments: list[str] | None) -> dict[str, list[Any]]:
    """Parse the `--sweep KEY=A,B,C` arguments into a list of values for each key."""
    values_by_key = {}
    for assignment in assignments or []:
        key, values_text = _split_assignment(assignment, "--sweep", "KEY=A,B,C, such as workload.scale=0.5,1")
        if key in values_by_key:
            raise InputError(f'--sweep got the key "{key}" twice; list all its values in one option')
        swept_values = _parse_value(f"[{values_text}]")
        if not isinstance(
            swept_values, list
        ):  # The text is not a TOML array, for example because a string is unquoted.
            swept_values = [_parse_value(value_text.strip()) for value_text in values_text.split(",") if value_text]
        values_by_key[key] = swept_values
    return values_by_key


def _split_assignment(assignment: str, option_name: str, expected_syntax: str) -> tuple[str, str]:
    key, separator, value_text = (part.strip() for part in assignment.partition("="))
    if not key or not separator:
        raise InputError(f'{option_name} got "{assignment}"; expected {expected_syntax}')
    return key, value_text


def _parse_value(text: str) -> Any:
    """Parse `text` as a TOML value. Invalid TOML is returned as a string, so that users need not quote strings."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError, RecursionError:
        return text
