"""The pytest plugin. It imports the rest of hwctl only when its fixtures or `--hwctl-backend` are used."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

import hwctl

if TYPE_CHECKING:
    from hwctl.core.config.rig import Rig
    from hwctl.core.factory import AnyBackend
    from hwctl.testing.harness import Bench, Result

_MARKER_SIGNATURE = "hwctl(rig, set=None, backend=None, workload=None)"
_MARKER_KEYWORDS = {"rig", "set", "backend", "workload"}


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the option `--hwctl-backend` and the ini option `hwctl_rig` to `parser`."""
    help_text = "the backend for the hwctl fixtures (default: sim); for several domains, a list such as zmq,pyusb"
    parser.getgroup("hwctl").addoption("--hwctl-backend", metavar="NAME", default="sim", help=help_text)
    parser.addini("hwctl_rig", "the default rig for tests without one in their hwctl marker")


def pytest_configure(config: pytest.Config) -> None:
    """Register the `hwctl` marker. Raise `pytest.UsageError` if `--hwctl-backend` names an unknown backend."""
    config.addinivalue_line("markers", f"{_MARKER_SIGNATURE}: configure the hwctl fixtures for this test")
    requested_names = _parse_backend_option(config)
    if requested_names == ["sim"]:
        return

    from hwctl.core import registry
    from hwctl.core.errors import format_suggestion
    from hwctl.core.support.imports import ImportReference

    domain_names = registry.list_names("domain")
    known_names = sorted(
        {backend_name for domain_name in domain_names for backend_name in registry.list_names("backend", domain_name)}
    )
    for backend_name in requested_names or [""]:  # an empty option is reported as an unknown name
        if backend_name not in known_names and not ImportReference.match(backend_name):
            suggestion = format_suggestion(backend_name, known_names)
            raise pytest.UsageError(f'--hwctl-backend: unknown backend "{backend_name}"; {suggestion}')


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Run each test that uses the `hwctl_conformance` fixture once per conformance check."""
    if "hwctl_conformance" in metafunc.fixturenames:
        from hwctl.testing.conformance import CHECKS

        metafunc.parametrize("hwctl_conformance", CHECKS, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Run the test `item`, and mark it as skipped if it uses an hwctl fixture and raises `FaultsUnsupported`."""
    __tracebackhide__ = True
    try:
        return (yield)
    except Exception as error:
        if "hwctl_rig" in getattr(item, "fixturenames", ()) and isinstance(error, hwctl.FaultsUnsupported):
            pytest.skip(str(error))
        raise


@pytest.fixture
def hwctl_rig(request: pytest.FixtureRequest) -> Rig:
    """Load the rig that the test's `hwctl` marker names. The default is the ini option `hwctl_rig`.

    A path in the marker is relative to the test's directory. A path in the ini option is relative to pytest's root
    directory.

    Args:
        request: pytest's request object, which gives access to the test's markers.

    Returns:
        The rig, with the marker's `set` overrides applied.

    Raises:
        InputError: If the rig is missing or invalid.
    """
    marker_arguments = _merge_marker_arguments(request)
    if "rig" in marker_arguments:
        rig = marker_arguments["rig"]
        base_directory = request.path.parent
    else:
        rig = request.config.getini("hwctl_rig")
        base_directory = request.config.rootpath
    if not rig:
        pytest.fail(f"name a rig, with @pytest.mark.{_MARKER_SIGNATURE} or the ini option hwctl_rig", pytrace=False)
    if isinstance(rig, str) and (base_directory / rig).is_file():
        rig = base_directory / rig
    return hwctl.load_rig(rig, marker_arguments.get("set"))


@pytest.fixture
def _hwctl_backend_spec(request: pytest.FixtureRequest, hwctl_rig: Rig) -> Any:
    """Return the name or class of the backend that the test should use.

    An entry of `--hwctl-backend` matches if it is an import reference, or if it names a backend of the rig's domain.
    The first of these rules that applies decides:

    1. If several entries match, the test fails.
    2. If the test's `hwctl` marker has a `backend` argument, that argument is returned.
    3. If one entry matches, that entry is returned.
    4. If no entry matches, the test is skipped.
    """
    from hwctl.core import registry
    from hwctl.core.support.imports import ImportReference

    domain_name = hwctl_rig.domain.name
    requested_names = _parse_backend_option(request.config)
    matching_names = [
        backend_name
        for backend_name in requested_names
        if ImportReference.match(backend_name) or backend_name in registry.list_names("backend", domain_name)
    ]
    if len(matching_names) > 1:
        pytest.fail(
            f"--hwctl-backend names {' and '.join(matching_names)} for the domain {domain_name}; run one at a time",
            pytrace=False,
        )
    if marker_backend := _merge_marker_arguments(request).get("backend"):
        return marker_backend
    if not matching_names:
        pytest.skip(f"the domain {domain_name} has no backend {' or '.join(requested_names)}")
    return matching_names[0]


@pytest.fixture
def _hwctl_bench(request: pytest.FixtureRequest, hwctl_rig: Rig, _hwctl_backend_spec: Any) -> Iterator[Bench]:
    from hwctl.testing.harness import Bench

    workload = _merge_marker_arguments(request).get("workload")
    bench = Bench(hwctl_rig, _hwctl_backend_spec, workload, request.path.parent)
    with bench.backend:
        yield bench


@pytest.fixture
def hwctl_backend(_hwctl_bench: Bench) -> AnyBackend:
    """Provide the rig's backend, which is `sim` unless the `hwctl` marker or `--hwctl-backend` selects another.

    Args:
        _hwctl_bench: The internal fixture that owns the backend.

    Returns:
        A backend that is not running. Start it with `reset()` or `hwctl_run`. It is closed after the test.
    """
    return _hwctl_bench.backend


@pytest.fixture
def hwctl_run(_hwctl_bench: Bench) -> Callable[..., Result]:
    """Provide a function that runs an agent on `hwctl_backend`.

    Args:
        _hwctl_bench: The internal fixture that owns the backend.

    Returns:
        The function `run(agent=None, *, steps=None, duration=None, seed=0)`, which is `Bench.run`. Its result has
        `metrics`, `turns` and `events`.
    """
    return _hwctl_bench.run


@pytest.fixture
def hwctl_conformance(request: pytest.FixtureRequest, hwctl_rig: Rig, _hwctl_backend_spec: Any) -> Callable[[], None]:
    """Provide one check of the conformance suite. A test that uses this fixture runs once per check.

    Args:
        request: pytest's request object, whose `param` is the check.
        hwctl_rig: The rig to run the check on.
        _hwctl_backend_spec: The internal fixture that selects the backend.

    Returns:
        A function without arguments that runs the check, and raises `AssertionError` if it fails.
    """
    return partial(request.param, partial(hwctl.open_backend, hwctl_rig, _hwctl_backend_spec))


def _parse_backend_option(config: pytest.Config) -> list[str]:
    return [name.strip() for name in config.getoption("--hwctl-backend").split(",") if name.strip()]


def _merge_marker_arguments(request: pytest.FixtureRequest) -> dict[str, Any]:
    """Return the merged arguments of the `hwctl` markers on a test, its class and its module.

    The innermost marker takes precedence. The `set` dicts are merged key by key.
    """
    merged_arguments: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("hwctl"))):
        if len(marker.args) > 1 or marker.kwargs.keys() - _MARKER_KEYWORDS:
            pytest.fail(f"the marker is {_MARKER_SIGNATURE}, and only rig may be positional", pytrace=False)
        overrides = merged_arguments.get("set", {}) | dict(marker.kwargs.get("set") or {})
        if marker.args:
            merged_arguments["rig"] = marker.args[0]
        merged_arguments.update(marker.kwargs)
        merged_arguments["set"] = overrides
    return merged_arguments
