"""Rigs and helpers for the emulated USB devices (Linux gadgets) in the QEMU guest.

The tests in this directory run only in that guest. ../test_vm.py starts them.
"""

import struct
from functools import cache

import pytest

import hwctl
from tests.support.usb_rigs import make_endpoint, make_usb_rig

parametrize_backends = pytest.mark.parametrize("backend", ["pyusb", "libusb"])
COUNTER_OPTIONS = {"counter": {}}
START_STOP_SEQUENCES = {"start": [{"request": 1}], "stop": [{"request": 2}]}
_BOARD_ENDPOINTS = {
    "fast": (0x81, 64),
    "slow": (0x86, 32),
    "commands": (0x02, 16),
    "echo": (0x8B, 16),
    "scripted": (0x82, 64),
}
"""The address and the full-speed packet size of each of the board's endpoints."""


@cache
def get_bus_speed():
    """Return the USB speed of the emulated devices, such as "full" or "high"."""
    return hwctl.usb_devices()[0].speed


def get_packet_bytes(full_speed_bytes=64):
    """Return an endpoint's packet size: 512 on a high-speed bus, and otherwise `full_speed_bytes`."""
    return 512 if get_bus_speed() == "high" else full_speed_bytes


def make_board_rig(device=START_STOP_SEQUENCES, **options_by_endpoint):
    """Return a rig for the emulated test board.

    Each keyword argument selects an endpoint from `_BOARD_ENDPOINTS` and gives its options. `device` holds extra keys
    for the rig's device table.
    """
    endpoint_tables = []
    for endpoint_name, endpoint_options in options_by_endpoint.items():
        address, full_speed_bytes = _BOARD_ENDPOINTS[endpoint_name]
        endpoint_tables.append(
            make_endpoint(endpoint_name, address, get_packet_bytes(full_speed_bytes), **endpoint_options)
        )
    return make_usb_rig(*endpoint_tables, device=device, system={"speed": get_bus_speed()})


def make_loopback_rig(device_id="0525:a4a0", **device_options):
    """Return a rig for Linux's emulated USB loopback device. `device_options` are added to the rig's device table."""
    return make_usb_rig(
        make_endpoint("in", 0x81, get_packet_bytes()),
        make_endpoint("out", 0x02, get_packet_bytes(), zlp=True),
        device={"id": device_id, **device_options},
        system={"speed": get_bus_speed()},
    )


def is_counter_sequence(data):
    """Return whether `data` is a non-empty sequence of little-endian uint32 values that count up from zero."""
    value_count = len(data) // 4
    return len(data) > 0 and data == struct.pack(f"<{value_count}I", *range(value_count))


def read_start_stop_counts():
    """Query the emulated test board, and return how many start requests and stop requests it has received."""
    with hwctl.open_backend(make_board_rig(device={}, scripted={}), "pyusb") as host:
        host.reset()
        return struct.unpack("<2I", host.control(0xC0, 4, data_or_length=8))


def step_until(host, condition, timeout_s=60):
    """Step the backend `host` until `condition()` is true, and return the last `Step`.

    The first step always runs, and has no action. The rig's agent chooses the later actions. The test fails if the
    backend's clock reaches `timeout_s` while the condition is false.
    """
    agent = hwctl.build_agent(host.rig)
    step = host.step()
    while not condition():
        assert host.time_s < timeout_s, f"the condition was still false after timeout_s={timeout_s}"
        step = host.step(agent.act(step.observation))
    return step
