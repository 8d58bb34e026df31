"""The list of installed rigs, backends and agents."""

import ast
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct

from hwctl.core import registry
from hwctl.core.domain import Domain
from hwctl.core.errors import InputError
from hwctl.core.support.requirements import find_missing_packages


class CatalogueEntry(Struct, frozen=True):
    """One built-in rig, registered backend or registered agent."""

    domain: str
    """The name of the domain that the entry belongs to."""
    name: str
    """The name to pass as `rig`, `backend` or `agent`."""
    summary: str
    """A one-line description. It is empty if the entry cannot be loaded."""
    default: bool = False
    """Whether this is the domain's default backend or default agent."""
    needs: str | None = None
    """The error message if the entry cannot be loaded, such as the package to install, or None otherwise."""


class Catalogue(Struct, frozen=True):
    """The rigs, backends and agents of all installed domains, ordered by domain."""

    rigs: list[CatalogueEntry]
    """The built-in rigs."""
    backends: list[CatalogueEntry]
    """The registered backends, with each domain's default first."""
    agents: list[CatalogueEntry]
    """The registered agents, with each domain's default first."""


def catalogue() -> Catalogue:
    """List the built-in rigs and the registered backends and agents of every installed domain.

    Returns:
        The entries. A backend or agent that lacks a package is included, and its `needs` says what to install.

    Raises:
        InputError: A registered domain cannot be imported because a package is missing.
    """
    installed_catalogue = Catalogue(rigs=[], backends=[], agents=[])
    for domain in map(registry.load_domain, registry.list_names("domain")):
        installed_catalogue.rigs.extend(_list_rigs(domain))
        installed_catalogue.backends.extend(_list_plugins("backend", domain.name, default_name="sim"))
        installed_catalogue.agents.extend(_list_plugins("agent", domain.name, default_name=domain.agents[0]))
    return installed_catalogue


def _list_rigs(domain: Domain) -> list[CatalogueEntry]:
    """Return an entry for each built-in rig of `domain`. The summary is the comment on the rig file's first line."""
    entries = []
    for rig_path in sorted(domain.rigs.glob("*.toml")):
        first_line = _get_first_line(rig_path.read_text(encoding="utf-8"))
        entries.append(CatalogueEntry(domain.name, rig_path.stem, first_line.removeprefix("# ")))
    return entries


def _list_plugins(plugin_type: registry.PluginType, domain_name: str, default_name: str) -> list[CatalogueEntry]:
    """List a domain's registered backends or agents, with the default one first."""
    entries = []
    for plugin_name in sorted(
        registry.list_names(plugin_type, domain_name), key=lambda plugin_name: plugin_name != default_name
    ):
        summary = ""
        load_error_message = None
        try:
            summary = _get_first_line(_read_docstring(plugin_type, plugin_name, domain_name))
        except InputError as error:
            load_error_message = str(error)
        entries.append(
            CatalogueEntry(
                domain_name, plugin_name, summary, default=plugin_name == default_name, needs=load_error_message
            )
        )
    return entries


def _read_docstring(plugin_type: registry.PluginType, plugin_name: str, domain_name: str) -> str:
    """Return the docstring of a registered backend or agent class."""
    entry_point = registry.get_entry_point(plugin_type, plugin_name, domain_name)
    # Importing an extra takes seconds, so the source is parsed instead. If an extra is missing, the import below raises
    # the InputError that says what to install.
    if entry_point.extras and not any(map(find_missing_packages, entry_point.extras)):
        module_spec = find_spec(entry_point.module)
        if module_spec and module_spec.origin:
            for statement in ast.parse(Path(module_spec.origin).read_bytes()).body:
                if isinstance(statement, ast.ClassDef) and statement.name == entry_point.attr:
                    return ast.get_docstring(statement) or ""
    return registry.load_plugin(plugin_type, plugin_name, domain_name).__doc__ or ""


def _get_first_line(text: str) -> str:
    return text.partition("\n")[0]
