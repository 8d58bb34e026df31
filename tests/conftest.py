"""The --full option, and the settings and fixtures that all tests share."""

import fcntl
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# With the default policy, the idle OpenMP threads of concurrent tests busy-wait and compete for the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# A background job ignores these signals, and the subprocesses that the tests send them to would inherit that.
for signal_number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(signal_number, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests, and fail on any skip")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("exclusive") is not None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("full"):
        pytest.skip("runs with --full")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("full"):
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped with --full: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _serialise_exclusive_tests(request, tmp_path_factory):
    """Hold a readers-writer lock across the xdist workers, so that a test marked `exclusive` runs alone."""
    lock_directory = tmp_path_factory.getbasetemp().parent
    lock_mode = fcntl.LOCK_EX if request.node.get_closest_marker("exclusive") else fcntl.LOCK_SH
    with (
        (lock_directory / "gate.lock").open("w") as entry_lock,
        (lock_directory / "machine.lock").open("w") as machine_lock,
    ):
        # An exclusive test holds the entry lock while it waits, so that other tests cannot starve it.
        fcntl.flock(entry_lock, fcntl.LOCK_EX)
        fcntl.flock(machine_lock, lock_mode)
        fcntl.flock(entry_lock, fcntl.LOCK_UN)
        yield
        fcntl.flock(machine_lock, fcntl.LOCK_UN)  # closing is not enough if a forked child still has the descriptor


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
