"""Tests of the parsing and validation of mesh rigs."""

from pathlib import Path

import pytest

import hwctl


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"system.devices": 0}, "has 0 devices"),
        ({"system.devices": 10**9}, "expected 1 to 20,000"),
        ({"system.devices": [{"id": "a"}, {"id": "a"}]}, "duplicate id"),
        ({"system.devices": [{"id": "a", "x_m": 9}], "system.side_m": 5}, "outside the square"),
        ({"workload.cycles": [9, 1]}, "the minimum, then the maximum"),
        ({"system.max_hop": 1}, 'did you mean "max_hops"'),
        ({"faults": [{"node": "d99", "at_s": 1}]}, "unknown node"),
    ],
)
def test_invalid_rig_raises_specific_error(overrides, expected_message):
    with pytest.raises(hwctl.InputError, match=expected_message):
        hwctl.load_rig("mesh", overrides)


def test_device_table_fills_in_missing_values():
    table_path = Path("devices.csv").resolve()
    table_path.write_text("Device;CPU Hz;Workers\nphone;2e9;\nlaptop;;4\nTotal;;5\n")
    phone, laptop = hwctl.load_rig("mesh", {"system.devices": str(table_path)}).system.devices
    assert phone.cpu_hz == 2e9
    assert phone.workers == 1
    assert laptop.workers == 4
    assert 8e9 <= laptop.cpu_hz <= 12e9
