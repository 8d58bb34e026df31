"""Tests of finding, validating, claiming and starting the emulated USB devices in the QEMU guest."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import hwctl
from hwctl.domains.usb import Pipes
from tests.backends.usb.guest.gadgets import (
    make_board_rig,
    make_loopback_rig,
    parametrize_backends,
    read_start_stop_counts,
    step_until,
)
from tests.support.usb_rigs import make_endpoint, make_usb_rig

SERIAL_GADGET_DRIVER_LINK = Path("/sys/bus/usb/devices/3-1:1.0/driver")
NOBODY_UID = 65534


def run_hwctl(command_line):
    return subprocess.run(["hwctl", *command_line.split()], capture_output=True, text=True, check=False)


def test_cli_lists_device_captures_data_and_reports_full_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "0525:a4a0" in run_hwctl("usb list").stdout
    hwctl.init("usb", device="0525:A4A0")
    process = run_hwctl("run usb.toml --backend pyusb --duration 0.3 --set workload.in1.file=in.bin --json")
    captured_data = Path("in.bin").read_bytes()
    assert len(captured_data) > 0
    assert len(captured_data) == json.loads(process.stdout)["metrics"]["in1.moved_bytes"]
    assert captured_data == bytes(index % 63 for index in range(64)) * (len(captured_data) // 64)
    process = run_hwctl("run usb.toml --backend pyusb --set workload.in1.file=/dev/full")
    assert process.returncode == 1
    assert "offset 0: No space left" in process.stderr


@parametrize_backends
def test_kernel_driver_is_detached_only_on_request_and_reattached(backend):
    [error_message] = hwctl.open_backend(make_loopback_rig("0525:a4a6"), backend).diagnose()
    assert "detach_driver = true" in error_message
    with pytest.raises(hwctl.BackendError, match="a kernel driver is bound to interface 0"):
        hwctl.run(make_loopback_rig("0525:a4a6"), backend=backend)
    received_data = bytearray()
    original_driver_name = SERIAL_GADGET_DRIVER_LINK.resolve().name
    pipes = Pipes({"in": received_data.extend}, {"out": b"hello"})
    with hwctl.open_backend(make_loopback_rig("0525:a4a6", detach_driver=True), backend, workload=pipes) as host:
        host.reset()
        step_until(host, lambda: received_data)
        assert SERIAL_GADGET_DRIVER_LINK.resolve().name == "usbfs"
    assert received_data == b"hello"
    assert SERIAL_GADGET_DRIVER_LINK.resolve().name == original_driver_name


@parametrize_backends
@pytest.mark.parametrize(
    ("rig", "message"),
    [
        (make_usb_rig(make_endpoint("in", 0x86)), "has packets of 32 bytes, not 64"),
        (make_usb_rig(make_endpoint("in", 0x85, 8)), "is an interrupt endpoint"),
        (make_usb_rig(make_endpoint("out", 0x01)), "not among its bulk endpoints"),
        (make_usb_rig(make_endpoint("in", 0x81), device={"serial": "other"}), "no device 1209:0001 with serial other"),
        (make_usb_rig(make_endpoint("in", 0x81), device={"configuration": 4}), "no endpoints in configuration 4"),
    ],
)
def test_mismatched_rig_is_rejected(backend, rig, message):
    with pytest.raises(hwctl.HwctlError, match=message):
        hwctl.run(rig, backend=backend)


@parametrize_backends
def test_failed_start_command_is_reported_and_stop_sequence_runs(backend):
    _, stop_count_before = read_start_stop_counts()
    rig = make_board_rig({"start": [{"request": 1}, {"request": 99}], "stop": [{"request": 2}]}, fast={})
    with pytest.raises(hwctl.BackendError, match=r'start\[1\] of the device "board" failed: .* stall'):
        hwctl.run(rig, backend=backend)
    _, stop_count_after = read_start_stop_counts()
    assert stop_count_after == stop_count_before + 1


@parametrize_backends
def test_busy_device_is_reported(backend):
    with hwctl.open_backend(make_board_rig(fast={}), backend) as host:
        host.reset()
        with pytest.raises(hwctl.BackendError, match="another program"):
            hwctl.run(make_board_rig(fast={}), backend=backend)


@parametrize_backends
def test_permission_error_includes_udev_rule(backend):
    host = hwctl.open_backend(make_board_rig(fast={}), backend)
    assert host.diagnose() == []
    os.seteuid(NOBODY_UID)
    try:
        [error_message] = host.diagnose()
    finally:
        os.seteuid(0)
    assert 'ATTR{idVendor}=="1209"' in error_message
