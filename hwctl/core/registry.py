"""Lookup of plugins (domains, backends, agents and daemons) by entry point. Each is imported on first use.

Backends and agents are registered as `DOMAIN.NAME`. Domains and daemons are registered as `NAME` alone, so pass an
empty `domain` argument to look them up.
"""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Literal

from hwctl.core.domain import Domain
from hwctl.core.errors import InputError, format_suggestion
from hwctl.core.support import user_modules
from hwctl.core.support.file_access import FileAccessLog

PluginType = Literal["domain", "backend", "agent", "daemon"]

# An uncached call reads the metadata of every installed package.
_get_all_entry_points = cache(entry_points)


@cache
def _get_entry_points(plugin_type: PluginType) -> dict[str, EntryPoint]:
    group_entry_points = _get_all_entry_points().select(group=f"hwctl.{plugin_type}s")
    return {entry_point.name: entry_point for entry_point in group_entry_points}


def list_names(plugin_type: PluginType, domain: str = "") -> list[str]:
    """Return the sorted names of the `plugin_type` plugins of `domain`, without the `DOMAIN.` prefix.

    Leave `domain` empty to list domains or daemons, whose names have no prefix.
    """
    split_names = (full_name.rpartition(".") for full_name in _get_entry_points(plugin_type))
    return sorted(plugin_name for plugin_domain, _, plugin_name in split_names if plugin_domain == domain)


def load_plugin(plugin_type: PluginType, name: str, domain: str = "") -> Any:
    """Import a registered plugin.

    Args:
        plugin_type: The type of plugin, which selects the entry point group. For example, "agent" selects
            `hwctl.agents`.
        name: The plugin's registered name, without the `DOMAIN.` prefix.
        domain: The name of the domain that a backend or an agent belongs to. Leave it empty for a domain or a daemon.

    Returns:
        The imported object.

    Raises:
        InputError: If `name` is unknown, or the plugin needs a package that is not installed.
    """  # noqa: DOC501
    entry_point = get_entry_point(plugin_type, name, domain)
    try:
        if entry_point.module.startswith("hwctl."):
            return entry_point.load()
        user_modules.refresh_modules()  # The package may be an editable installation.
        with FileAccessLog():
            return entry_point.load()
    except ModuleNotFoundError as error:
        raise make_missing_package_error(f'the {plugin_type} "{name}"', error, entry_point.extras) from None


def get_entry_point(plugin_type: PluginType, name: str, domain: str = "") -> EntryPoint:
    """Return a plugin's entry point without importing it. Raise InputError if the name is not registered."""
    entry_point = _get_entry_points(plugin_type).get(f"{domain}.{name}" if domain else name)
    if entry_point is not None:
        return entry_point
    if name.endswith(".py"):
        hint = "name the class too, as in file.py:Class"
    else:
        hint = format_suggestion(name, list_names(plugin_type, domain))
    plugin_description = f"{domain} {plugin_type}".strip()
    raise InputError(f'unknown {plugin_description} "{name}"; {hint}')


def make_missing_package_error(feature: str, error: ModuleNotFoundError, extras: Sequence[str]) -> InputError:
    """Return an InputError that says that `feature` needs the missing module `error.name`.

    The message includes a pip command that installs hwctl's `extras`. If `extras` is empty, the command installs
    `error.name` instead.
    """
    install_command = format_install_command(extras) if extras else f"pip install {error.name}"
    return InputError(f"{feature} needs {error.name}; run {install_command}")


def format_install_command(extras: Sequence[str]) -> str:
    """Return the instruction that installs hwctl with `extras`, for an error message."""
    install_target = f"'.[{','.join(extras)}]'" if extras else "."
    return f"pip install {install_target} in hwctl's source directory"


def needs_extra(plugin_type: PluginType, name: str, domain: str) -> bool:
    """Return whether a plugin's entry point declares an extra (a group of optional dependencies)."""
    entry_point = _get_entry_points(plugin_type).get(f"{domain}.{name}")
    return bool(entry_point and entry_point.extras)


def load_domain(name: str) -> Domain:
    """Import the domain registered as `name`, or raise InputError if there is none."""
    domain: Domain = load_plugin("domain", name)
    return domain


def find_builtin_rigs(likely_domain: str) -> dict[str, Path]:
    """Return the paths of the built-in rigs by name.

    If `likely_domain` is a registered domain, only its rigs are returned, which avoids importing the other domains.
    """
    domain_names = list_names("domain")
    if likely_domain in domain_names:  # importing the other domains may be slow
        domain_names = [likely_domain]
    return {
        rig_path.stem: rig_path
        for domain_name in domain_names
        for rig_path in sorted(load_domain(domain_name).rigs.glob("*.toml"))
    }
