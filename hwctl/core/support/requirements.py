"""Checks of hwctl's declared requirements against the installed packages, without importing them."""

from importlib import metadata

from packaging.requirements import Requirement


def find_missing_packages(extra: str) -> list[str]:
    """Return the packages of an extra that are not installed. An empty `extra` means hwctl's required packages."""
    return [requirement.name for requirement in _list_requirements(extra) if _get_version(requirement.name) is None]


def find_version_conflicts(extra: str) -> list[str]:
    """Return a message for each package of an extra whose installed version is unsupported.

    An empty `extra` means hwctl's required packages.
    """
    conflict_messages = []
    for requirement in _list_requirements(extra):
        installed_version = _get_version(requirement.name)
        if installed_version and not requirement.specifier.contains(installed_version, prereleases=True):
            conflict_messages.append(f"{requirement.name} is {installed_version}, not {requirement.specifier}")
    return conflict_messages


def _list_requirements(extra_name: str) -> list[Requirement]:
    requirements = map(Requirement, metadata.requires("hwctl") or ())
    return [requirement for requirement in requirements if _is_required(requirement, extra_name)]


def _is_required(requirement: Requirement, extra_name: str) -> bool:
    return requirement.marker.evaluate({"extra": extra_name}) if requirement.marker else not extra_name


def _get_version(package_name: str) -> str | None:
    return next((distribution.version for distribution in metadata.distributions(name=package_name)), None)
