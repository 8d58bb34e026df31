"""Tests that run in a QEMU guest, against the Linux kernel's USB stack. Most of them are in guest/."""

import json
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.full, pytest.mark.exclusive]
VM_DIRECTORY = Path(__file__).parents[3] / "tools" / "usb_vm"
VM_TEST_DIRECTORY = Path(__file__).with_name("guest")


def run_in_vm(*arguments):
    return subprocess.run([VM_DIRECTORY / "run", *arguments], capture_output=True, text=True, timeout=900, check=False)


def test_runner_forwards_arguments_output_and_exit_status():
    process = run_in_vm("sh", "-c", 'printf "$1"; printf err >&2; echo kept >file; exit 7', "sh", "a 'b'\nc")
    assert process.stdout == "a 'b'\nc"
    assert process.stderr.endswith("err")
    assert process.returncode == 7
    assert Path("file").read_text() == "kept\n"


def test_sarsa_transfers_verified_data_on_all_board_endpoints():
    rig_path = VM_DIRECTORY / "rig.toml"
    process = run_in_vm("hwctl", "run", rig_path, "--backend", "pyusb", "--agent", "sarsa", "--json")
    assert process.returncode == 0, process.stderr
    metrics = json.loads(process.stdout)["metrics"]
    for endpoint_name in ("fast", "slow", "echo"):
        assert metrics[f"{endpoint_name}.moved_bytes"] > 0
        assert metrics[f"{endpoint_name}.verified_bytes"] == metrics[f"{endpoint_name}.moved_bytes"]
    assert metrics["commands.moved_bytes"] >= metrics["echo.moved_bytes"]
    assert metrics["lost_bytes"] == 0
    assert metrics["doubts"] == 0


@pytest.mark.parametrize(
    ("vm_options", "file_name", "keyword_expression"),
    [
        ((), "streams.py", ""),
        ((), "faults.py", ""),
        ((), "device_setup.py", ""),
        (("--high-speed",), "streams.py", "numbered or loopback or continuous"),
        (("--no-udev",), "faults.py", "unplugged"),
        (("--uhci",), "parity.py", ""),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, tuple) else value,
)
def test_suite_passes_in_vm(vm_options, file_name, keyword_expression):
    pytest_command = ("env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "pytest")
    pytest_options = ("-p", "no:cacheprovider", "--noconftest", "--tb=short", "-q", "-k", keyword_expression)
    process = run_in_vm(*vm_options, *pytest_command, *pytest_options, VM_TEST_DIRECTORY / file_name)
    assert process.returncode == 0, process.stdout + process.stderr
