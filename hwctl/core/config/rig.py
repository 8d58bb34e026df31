"""Parsing of rig files, which describe the controlled system, its backends, the agent and the faults to inject."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hwctl.core import registry
from hwctl.core.config.file_references import is_file_with_suffix, map_file_references
from hwctl.core.domain import Domain, Scenario
from hwctl.core.errors import InputError, check_known, format_suggestion
from hwctl.core.horizon import Horizon
from hwctl.core.options import Options, convert
from hwctl.core.support.files import read_toml
from hwctl.core.support.imports import ImportReference

FORMAT = 1
RigOverrides = Mapping[str, Any]
"""Values that replace those in a rig file, by dotted key, such as `{"system.period_s": 1.0}`."""


class _RigFile(Options, frozen=True):
    """The top-level keys of a rig file."""

    domain: str
    system: dict[str, Any] = {}
    workload: dict[str, Any] = {}
    faults: list[Any] = []
    backend: dict[str, Any] = {}
    agent: dict[str, Any] = {}
    run: Horizon = Horizon()


@dataclass(frozen=True)
class Rig:
    """A validated rig file, with the caller's overrides applied.

    A rig file is the TOML description of a system with its workload, faults, backends and agent.
    """

    path: Path
    """The path of the rig file. Paths in the rig are relative to its directory."""
    domain: Domain
    """The domain that the `domain` key names."""
    system: Any
    """The `[system]` table, as the domain's system type."""
    workload: Any
    """The `[workload]` table, as the domain's workload type."""
    faults: list[Any]
    """The `[[faults]]` entries, as the domain's fault type."""
    horizon: Horizon
    """The `[run]` table."""
    backend_options: dict[str, Any]
    """The raw `[backend.NAME]` tables, by backend name."""
    agent: str
    """The value of `agent.name`, or else the name of the domain's default agent."""
    agent_options: dict[str, Any]
    """The other keys of the `[agent]` table, which apply only to `agent`."""
    agent_settings: dict[str, Any]
    """The caller's `agent.KEY` overrides without the prefix, which apply to whichever agent runs."""

    @property
    def output_directory(self) -> Path:
        """The directory for generated files.

        It is the directory that contains the rig file. For a built-in rig, it is the current directory.
        """
        return Path() if self.path.parent == self.domain.rigs else self.path.parent


def load_rig(rig: str | os.PathLike[str], set: RigOverrides | None = None) -> Rig:
    """Load a rig file by path or built-in name. `set` maps dotted keys, such as `system.period_s`, to new values."""
    rig_path = _locate_rig(rig)
    return build_rig(read_toml(rig_path, FORMAT), rig_path, set or {})


def build_rig(content: dict[str, Any], path: Path, overrides: RigOverrides) -> Rig:
    """Return a validated rig, built from `content`, the parsed TOML of a rig file.

    Overrides of agent options (`agent.KEY`) are stored in `Rig.agent_settings`. All other overrides are written into
    `content`, which is modified in place. `path` is the rig file's path. It is used in error messages and to resolve
    relative file names.

    Raises:
        InputError: If a key or a value is invalid.
    """
    for key, value in overrides.items():
        if not _is_agent_override(key):
            _set_dotted_key(content, key, _resolve_paths(value, path, key))
    rig_file = convert(content, _RigFile, path)
    check_known(path, "domain", rig_file.domain, registry.list_names("domain"))
    domain = registry.load_domain(rig_file.domain)
    backend_names = registry.list_names("backend", domain.name)
    for backend_name in rig_file.backend:
        if backend_name not in backend_names and not ImportReference.match(backend_name):
            raise InputError(
                f'{path}: unknown key "backend.{backend_name}"; {format_suggestion(backend_name, backend_names)}'
            )
    agent_name = convert(rig_file.agent.pop("name", domain.agents[0]), str, path, "agent.name")
    scenario = domain.read(Scenario(rig_file.system, rig_file.workload, rig_file.faults, rig_file.backend), path)
    system, workload, faults = scenario[:3]  # a third-party domain may return a plain tuple
    return Rig(
        path=path,
        domain=domain,
        system=system,
        workload=workload,
        faults=faults,
        horizon=rig_file.run,
        backend_options=rig_file.backend,
        agent=agent_name,
        agent_options=rig_file.agent,
        agent_settings=extract_agent_overrides(overrides, path),
    )


def extract_agent_overrides(overrides: RigOverrides, rig_path: Path) -> dict[str, Any]:
    """Return the overrides of agent options, by option name.

    Each `agent.KEY` entry of `overrides` becomes `KEY`. The entry `agent.name` is omitted, because it selects the
    agent. File paths in the values are made absolute, unless `rig_path` is in the current directory.
    """
    return {
        key.removeprefix("agent."): _resolve_paths(value, rig_path, key)
        for key, value in overrides.items()
        if _is_agent_override(key)
    }


def _is_agent_override(dotted_key: str) -> bool:
    return dotted_key.startswith("agent.") and dotted_key != "agent.name"


def _locate_rig(rig: str | os.PathLike[str]) -> Path:
    if Path(rig).is_file():
        return Path(rig)
    rig_name = str(rig)
    builtin_rigs = registry.find_builtin_rigs(rig_name.partition("-")[0])
    if rig_name not in builtin_rigs:
        raise InputError(f'"{rig}" is neither a file nor a built-in rig; {format_suggestion(rig_name, builtin_rigs)}')
    return builtin_rigs[rig_name]


def _resolve_paths(value: Any, rig_path: Path, dotted_key: str) -> Any:
    """Return `value`, the override for the rig key `dotted_key`, with its file paths made absolute.

    The user writes these paths relative to the current directory, but the rig would resolve them against its own
    directory. They are left relative if the rig file is in the current directory.
    """
    if isinstance(value, dict):  # Tables are copied, since later overrides modify them.
        return {
            child_key: _resolve_paths(child_value, rig_path, f"{dotted_key}.{child_key}")
            for child_key, child_value in value.items()
        }
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if rig_path.parent == Path():
        return value
    return map_file_references(value, dotted_key, partial(is_file_with_suffix, Path()), Path.absolute)


def _set_dotted_key(root_table: dict[str, Any], dotted_key: str, value: Any) -> None:
    *table_names, leaf_key = dotted_key.split(".")
    if table_names == ["run"]:  # `steps` and `duration_s` are mutually exclusive, so either replaces the other
        root_table.pop("run", None)
    table = root_table
    for table_name in table_names:
        table = table.setdefault(table_name, {})
        if not isinstance(table, dict):
            raise InputError(f'cannot set "{dotted_key}": {table_name} is not a table')
    table[leaf_key] = value
