"""Tests of the pytest plugin, as a user's project uses it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hwctl
from hwctl.testing import Bench

EXAMPLE_PACKAGE_DIRECTORY = Path(__file__).parents[2] / "examples" / "package"
USER_TEST_SOURCE = """
import pytest

pytestmark = pytest.mark.hwctl("usb")

def test_backend_type(hwctl_backend):
    print("backend:", type(hwctl_backend).__name__)

def test_injected_stall(hwctl_backend, hwctl_run):
    hwctl_backend.inject(step=2, stall="samples")
    assert "stall" in [event.kind for event in hwctl_run(steps=5).events]

@pytest.mark.hwctl(set={"system.window_frames": 16})
def test_markers_are_merged(hwctl_rig):
    assert hwctl_rig.domain.name == "usb"
    assert hwctl_rig.system.window_frames == 16
"""


def run_pytest(*arguments, **subprocess_options):
    """Run pytest in a subprocess, and return its standard output."""
    command = ["pytest", "-qsrs", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, **subprocess_options).stdout


def test_plugin_skips_heavy_imports_in_unrelated_project():
    assertion_source = "assert not {'numpy', 'msgspec', 'hwctl.core'} & set(sys.modules) and 'hwctl' in sys.modules"
    Path("test_other.py").write_text(f"import sys\ndef test_imports(): {assertion_source}")
    assert "1 passed" in run_pytest()


def test_backend_option_selects_backend_and_skips_unsupported_faults():
    Path("test_user.py").write_text(USER_TEST_SOURCE)
    simulated_output = run_pytest()
    assert "backend: SimHost" in simulated_output
    assert "3 passed" in simulated_output
    real_output = run_pytest("--hwctl-backend", "zmq,pyusb")
    assert "backend: PyusbHost" in real_output
    assert "2 passed, 1 skipped" in real_output
    assert "only on the sim" in real_output


@pytest.mark.parametrize(("domain", "node"), [("edge", "n3"), ("mesh", "d3")])
def test_injected_fault_matches_rig_fault(domain, node):
    harness = Bench(hwctl.load_rig(domain), "sim")
    harness.backend.inject(step=4, node=node, for_s=5)
    expected_run = hwctl.run(domain, steps=10, set={"faults": [{"node": node, "at_s": 6, "for_s": 5}]})
    assert harness.run(steps=10).metrics == expected_run.metrics
    assert harness.run(steps=10).metrics != expected_run.metrics  # the fault applies to one run only


def test_unreached_fault_fails_run_and_is_cleared():
    harness = Bench(hwctl.load_rig("usb"), "sim")
    harness.backend.inject(step=5, stall="samples")
    with pytest.raises(AssertionError, match="ended at step 3"):
        harness.run(steps=3)
    assert harness.run(steps=7).events == []


def test_quantum_and_usb_faults_start_at_injected_step():
    quantum_harness = Bench(hwctl.load_rig("quantum"), "sim")
    quantum_harness.backend.inject(step=20, node="fast", for_s=30)
    node_states = [record.observation.nodes[0].state for record in quantum_harness.run("edf").turns]
    assert node_states.index("error") == 20
    assert node_states[-1] != "error"

    usb_harness = Bench(hwctl.load_rig("usb"), "sim")
    usb_harness.backend.inject(step=20, unplug="board", for_s=0.1)
    is_up_by_step = [record.observation.up[0] for record in usb_harness.run(steps=80).turns]
    assert is_up_by_step.index(False) == 20
    assert is_up_by_step[-1] is True


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"node": "n99"}, "unknown node"),
        ({"nod": "n1"}, 'did you mean "node"'),
        ({"step": 0, "node": "n1"}, "from 1 on"),
    ],
)
def test_inject_rejects_invalid_fault(fault, message):
    with pytest.raises(hwctl.InputError, match=message):
        hwctl.open_backend("edge").inject(**fault)


@pytest.mark.full
def test_example_package_passes_on_sim_and_zmq():
    shutil.copytree(EXAMPLE_PACKAGE_DIRECTORY, "package")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", "site", "./package"], check=True)
    subprocess_options = {"cwd": "package", "env": os.environ | {"PYTHONPATH": str(Path("site").absolute())}}
    assert "10 passed" in run_pytest(**subprocess_options)
    assert "2 passed" in run_pytest("--hwctl-backend", "zmq", "-k", "not conforms", **subprocess_options)
