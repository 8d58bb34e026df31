"""Diagnostics for the installation, and for a rig with its agent and backends."""

from collections.abc import Callable
from functools import partial

from hwctl.api.rigs import RigLike, load_rig
from hwctl.api.run import build_agent
from hwctl.core import registry
from hwctl.core.capabilities import EnvironmentChecker
from hwctl.core.config.rig import Rig, RigOverrides
from hwctl.core.config.rig import load_rig as read_rig_file
from hwctl.core.diagnostics import Diagnostic
from hwctl.core.errors import InputError, collect_errors
from hwctl.core.factory import BackendLike, build_backend, get_spec_name
from hwctl.core.support.requirements import find_missing_packages, find_version_conflicts
from hwctl.core.support.user_errors import format_exception

EXTRAS = ("learn", "quantum", "pennylane", "dask")
"""The groups of optional dependencies that `doctor` checks."""


def doctor(
    rig: RigLike | None = None, *, backend: BackendLike | None = None, set: RigOverrides | None = None
) -> list[Diagnostic]:
    """Check this machine's packages and devices and, optionally, a rig with its agent and backends.

    The checks start no daemon, claim no USB interface and submit no quantum job. A failed check, including an invalid
    rig, is returned as a diagnostic and not raised.

    Args:
        rig: The path of a rig file, the name of a built-in rig, or a loaded rig. By default, only this machine is
            checked.
        backend: The only backend to check. By default, `sim` and each backend with a `[backend.NAME]` table in the rig
            are checked. If that gives only `sim`, the domain's usual real backend is checked too.
        set: Overrides of rig values, by dotted key.

    Returns:
        The diagnostics. Each has the verdict `"ok"`, `"lacking"` (optional, and not needed by the rig) or `"problem"`.

    Raises:
        InputError: `backend` or `set` is given without `rig`.
    """
    if rig is None and (backend or set):
        raise InputError("--backend and --set require a rig; specify one")
    diagnostics = [_check_packages(extra) for extra in ("", *EXTRAS)]
    if rig is None:
        return diagnostics + _check_backend_environments(registry.list_names("domain"))
    try:
        # A file is read without validating its agent and backend options, since those get diagnostics of their own.
        loaded_rig = load_rig(rig, set) if isinstance(rig, Rig) else read_rig_file(rig, set)
    except InputError as error:
        return [*diagnostics, Diagnostic("rig", "problem", str(error))]
    diagnostics += _check_backend_environments([loaded_rig.domain.name])
    diagnostics.append(Diagnostic("rig", "ok", str(loaded_rig.path)))
    diagnostics += _run_check(f"agent {loaded_rig.agent}", partial(_check_agent, loaded_rig))
    backend_specs = [backend] if backend else _select_backends(loaded_rig)
    for backend_spec in backend_specs:
        diagnostics += _run_check(
            f"backend {get_spec_name(backend_spec)}", partial(_check_backend, loaded_rig, backend_spec)
        )
    return _remove_redundant_diagnostics(diagnostics)


def _check_packages(extra_name: str) -> Diagnostic:
    """Check that the packages of the pip extra `extra_name` are installed in supported versions.

    An empty `extra_name` selects hwctl's required packages.

    Returns:
        A diagnostic with one of these verdicts:

        - "ok" if all packages are installed in supported versions.
        - "lacking" if an optional package is missing.
        - "problem" otherwise.
    """
    subject = f"extra {extra_name}" if extra_name else "packages"
    missing_packages = find_missing_packages(extra_name)
    version_conflicts = find_version_conflicts(extra_name)
    if not missing_packages and not version_conflicts:
        return Diagnostic(subject, "ok", "installed")
    detail_parts = []
    if missing_packages:
        detail_parts.append(f"{', '.join(missing_packages)} not installed")
    detail_parts += version_conflicts
    detail_parts.append(f"run {registry.format_install_command([extra_name] if extra_name else [])}")
    return Diagnostic(subject, "lacking" if extra_name and missing_packages else "problem", "; ".join(detail_parts))


def _check_backend_environments(domain_names: list[str]) -> list[Diagnostic]:
    """Run the `check_environment` method of every backend in the domains `domain_names`.

    Backends without that method are skipped.

    Returns:
        The diagnostics, without duplicates. An exception becomes a "problem" diagnostic. However, an InputError from a
        backend that needs a pip extra is ignored, because `_check_packages` reports missing extras.
    """
    diagnostics = []
    for domain_name in domain_names:
        for backend_name in registry.list_names("backend", domain_name):
            try:
                backend_class = registry.load_plugin("backend", backend_name, domain_name)
                if isinstance(backend_class, EnvironmentChecker):
                    diagnostics += backend_class.check_environment()
            except Exception as error:
                if isinstance(error, InputError) and registry.needs_extra("backend", backend_name, domain_name):
                    continue  # `_check_packages` reports the missing extra.
                error_message = f"{format_exception(error)}; reinstall its package"
                diagnostics.append(Diagnostic(f"backend {backend_name}", "problem", error_message))
    return list(dict.fromkeys(diagnostics))


def _select_backends(rig: Rig) -> list[str]:
    """Return the names of the backends to check: `sim` and each backend with a `[backend.NAME]` table in `rig`.

    If that gives only `sim`, the domain's `live_backend` is added. A domain without one adds its `device_backend`.
    """
    backend_names = [backend_name for backend_name in rig.backend_options if backend_name != "sim"]
    if not backend_names:
        backend_names = [rig.domain.live_backend or rig.domain.device_backend]
    return list(dict.fromkeys(["sim", *backend_names]))


def _run_check(subject: str, check: Callable[[], list[str]]) -> list[Diagnostic]:
    """Call `check`, which returns error messages, and convert its result to diagnostics about `subject`.

    Returns:
        A "problem" diagnostic for each returned or raised error, or a single "ok" diagnostic if there was none.
    """
    error_messages: list[str] = []
    try:
        with collect_errors(error_messages):
            error_messages += check()
    except Exception as error:  # A user-defined backend may raise anything.
        error_messages.append(format_exception(error))
    if not error_messages:
        return [Diagnostic(subject, "ok", "ready")]
    return [Diagnostic(subject, "problem", error_message) for error_message in error_messages]


def _check_agent(rig: Rig) -> list[str]:
    build_agent(rig)
    return []


def _check_backend(rig: Rig, backend_spec: BackendLike) -> list[str]:
    return build_backend(rig, backend_spec).diagnose()


def _remove_redundant_diagnostics(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """Return `diagnostics` without each "lacking" entry whose `detail` is a substring of a "problem" entry's `detail`.

    The "problem" entry already reports the missing component.
    """
    problem_details = [diagnostic.detail for diagnostic in diagnostics if diagnostic.verdict == "problem"]
    return [
        diagnostic
        for diagnostic in diagnostics
        if diagnostic.verdict != "lacking"
        or not any(diagnostic.detail in problem_detail for problem_detail in problem_details)
    ]
