"""Tests that simulated USB data cannot silently overwrite, or be mistaken for, a capture file from a real device."""

from pathlib import Path

import pytest

import hwctl
from tests.support.usb_rigs import make_endpoint, make_usb_rig


def make_capturing_rig():
    Path("commands.bin").write_bytes(b"start")
    endpoint_workloads = {"in": {"file": "capture.bin"}, "out": {"file": "commands.bin"}}
    return make_usb_rig(
        make_endpoint("in", 0x81, rate_bytes_per_s=1e5), make_endpoint("out", 0x02), workload=endpoint_workloads
    )


def test_simulated_run_reports_its_capture():
    run = hwctl.run(make_capturing_rig(), steps=2, out="run")
    [event] = [event for event in run.events() if event.kind == "capturing simulated data"]
    assert event.details == {"endpoint": "in", "file": "capture.bin"}


def test_existing_capture_error_says_that_data_is_simulated():
    Path("capture.bin").write_bytes(b"real")
    with pytest.raises(hwctl.InputError, match="use --force to replace it with simulated data"):
        hwctl.run(make_capturing_rig(), steps=2)
    assert Path("capture.bin").read_bytes() == b"real"


def test_fitted_rig_keeps_source_and_names_no_capture():
    hwctl.run(make_capturing_rig(), steps=30, out="run")
    Path("capture.bin").write_bytes(b"real")
    calibration = hwctl.calibrate("run", out="fitted.toml")
    endpoint_workloads = hwctl.load_rig("fitted.toml").workload
    assert endpoint_workloads["in"].file is None
    assert endpoint_workloads["out"].file == "commands.bin"
    assert any("names no capture" in note for note in calibration.notes)
    hwctl.run("fitted.toml", steps=2, force=True)
    assert Path("capture.bin").read_bytes() == b"real"
