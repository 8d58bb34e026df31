"""Tests of the hardware backends that need no bus: descriptor matching, and error messages for each platform."""

import sys
from functools import partial
from pathlib import Path
from typing import override

import pytest
from msgspec.structs import replace

import hwctl
from hwctl.backends.usb.hardware import discovery, libusb_errors, rig_template
from hwctl.backends.usb.hardware.base import DeviceOperations, HardwarePort
from hwctl.backends.usb.hardware.discovery import DeviceInfo, EndpointDescriptor
from tests.support.usb_rigs import make_endpoint, make_usb_rig

DESCRIPTORS = [
    EndpointDescriptor(configuration=1, interface=0, alternate=0, address=0x83, kind="interrupt", packet_bytes=8),
    EndpointDescriptor(configuration=1, interface=1, alternate=1, address=0x81, kind="bulk", packet_bytes=64),
    EndpointDescriptor(configuration=1, interface=1, alternate=1, address=0x02, kind="bulk", packet_bytes=32),
    EndpointDescriptor(configuration=1, interface=1, alternate=2, address=0x84, kind="bulk", packet_bytes=64),
    EndpointDescriptor(configuration=2, interface=0, alternate=0, address=0x85, kind="bulk", packet_bytes=64),
]
DEVICE_INFO = DeviceInfo(
    id="1209:0001",
    port="1-2",
    bus=1,
    address=5,
    speed="full",
    product='A "board" = [x]',
    serial='serial"',
    endpoints=DESCRIPTORS,
    problem=None,
)


@pytest.mark.parametrize("has_unique_id", [True, False])
def test_generated_rig_matches_descriptors_and_runs_on_simulator(has_unique_id):
    Path("rig.toml").write_text(rig_template.format_rig(DEVICE_INFO, has_unique_id))
    [device] = hwctl.load_rig("rig.toml").system.devices
    assert discovery.match_endpoints(device, DEVICE_INFO, 1, "full") == DESCRIPTORS[1:3]
    assert device.port == (None if has_unique_id else "1-2")
    assert hwctl.run("rig.toml", steps=5).metrics["in1.moved_bytes"] > 0


def test_match_endpoints_reports_all_mismatches():
    rig = make_usb_rig(
        make_endpoint("a", 0x83),
        make_endpoint("b", 0x02, alternate=1),
        make_endpoint("c", 0x01),
        make_endpoint("d", 0x84, alternate=2),
    )
    [device] = rig.system.devices
    with pytest.raises(hwctl.InputError) as exc_info:
        discovery.match_endpoints(device, replace(DEVICE_INFO, speed="high"), 1, "full")
    for expected_fragment in (
        "an interrupt endpoint",
        "32 bytes, not 64",
        "0x81 at alternate 1",
        "high speed",
        "two alternate",
    ):
        assert expected_fragment in str(exc_info.value)


def test_find_device_with_duplicate_ids_requires_serial_or_port(monkeypatch):
    second_device_info = replace(DEVICE_INFO, port="1-3", serial="B")
    monkeypatch.setattr(discovery, "list_devices", lambda device_id: [DEVICE_INFO, second_device_info])
    [device] = make_usb_rig(make_endpoint("in", 0x81)).system.devices
    with pytest.raises(hwctl.InputError, match='port = "1-3", serial = "B"'):
        discovery.find_device(device)
    assert discovery.find_device(replace(device, serial="B")) == discovery.find_device(replace(device, port="1-3"))


def test_alternate_setting_is_selected_after_interface_is_claimed(monkeypatch):
    # The QEMU test devices have no alternate settings, so this test uses a mock.
    recorded_calls = []

    def record_call(operation_name, *arguments):
        recorded_calls.append((operation_name, *arguments))

    class RecordingPort(HardwarePort):
        library_errors = (OSError,)
        read = write = control = settle = _get_error_code = None

        @override
        def _open_device(self, device_info):
            operations = DeviceOperations(*(partial(record_call, name) for name in DeviceOperations._fields))
            return operations._replace(get_configuration=lambda: 1, is_kernel_driver_active=lambda interface: False)

    monkeypatch.setattr(discovery, "list_devices", lambda device_id: [DEVICE_INFO])
    [device] = make_usb_rig(make_endpoint("in", 0x84, alternate=2)).system.devices
    port = RecordingPort(device, grace_s=0.002)
    port.acquire("full")
    port.close()
    assert recorded_calls == [("claim_interface", 1), ("set_interface_alt_setting", 1, 2), ("release_interface", 1)]


@pytest.mark.parametrize(
    ("platform", "error_code", "expected_fix", "expected_install_hint"),
    [
        ("linux", libusb_errors.ERROR_ACCESS, 'ATTR{idVendor}=="1209", ATTR{idProduct}=="0001"', "libusb-1.0-0"),
        ("win32", libusb_errors.ERROR_NOT_SUPPORTED, "Zadig", "libusb-1.0.dll"),
        ("darwin", libusb_errors.ERROR_ACCESS, "sudo", "brew install libusb"),
    ],
)
def test_error_messages_give_platform_specific_fix(
    monkeypatch, platform, error_code, expected_fix, expected_install_hint
):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        open_error_message = libusb_errors.describe_open_error("1209:0001", error_code)
        missing_library_message = str(libusb_errors.make_missing_library_error())
    assert expected_fix in open_error_message
    assert expected_install_hint in missing_library_message


def test_missing_libusb_is_reported(monkeypatch):
    def raise_load_error():
        raise OSError("libusb-1.0.so: cannot open shared object file")

    monkeypatch.setattr("usb1.loadLibrary", raise_load_error)
    with pytest.raises(hwctl.BackendError, match=r"libusb 1\.0 is missing"):
        hwctl.run("usb", backend="pyusb")


@pytest.mark.parametrize(
    ("rig", "message"),
    [
        (make_usb_rig(make_endpoint("in", 0x81, continuous=True, rate_bytes_per_s=1)), "calls block.*--backend libusb"),
        (make_usb_rig(make_endpoint("in", 0x81), system={"window_frames": 2}), "window_frames 8 or more"),
        (make_usb_rig(make_endpoint("in", 0x81), faults=[{"stall": "in", "at_s": 1}]), "only on the sim backend"),
    ],
)
def test_pyusb_rejects_unsupported_rig(rig, message):
    with pytest.raises(hwctl.InputError, match=message):
        hwctl.run(rig, backend="pyusb")
