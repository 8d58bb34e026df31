"""Generation of a rig whose nodes describe Qiskit devices with their current calibration."""

from collections.abc import Sequence
from typing import Any

import msgspec

from hwctl.core.config.rig_writer import format_rig_toml
from hwctl.core.errors import InputError
from hwctl.qpu.device import Device
from hwctl.qpu.device_lookup import find_device


def resolve_fleet(fleet: Any) -> dict[str, Device]:
    """Resolve one or more device names or specifications to `Device` objects, and give each a unique node id.

    Args:
        fleet: A string of comma-separated names, one specification for `find_device`, or a sequence of them.

    Returns:
        The devices by node id. The id is the device's name, with a numeric suffix if that name is already in use.

    Raises:
        InputError: If `fleet` is empty or contains an invalid specification.
    """
    if isinstance(fleet, str):
        fleet = _split_device_names(fleet)
    device_specs = fleet if isinstance(fleet, Sequence) else [fleet]
    devices: dict[str, Device] = {}
    for device in map(find_device, device_specs):
        node_id = f"{device.name}-{len(devices) + 1}" if device.name in devices else device.name
        devices[node_id] = device
    if not devices:
        raise InputError("fleet is empty; specify a device, such as fake_manila")
    return devices


def build_node_tables(devices: dict[str, Device]) -> list[dict[str, Any]]:
    """Return the entries of a rig's `system.nodes`, one per device. `devices` is keyed by node id."""
    node_tables = [msgspec.to_builtins(device.node) | {"id": node_id} for node_id, device in devices.items()]
    return [{key: value for key, value in table.items() if value is not None} for table in node_tables]


def format_fleet_rig(fleet: str) -> str:
    """Return the TOML text of a rig with one node for each of the comma-separated device names in `fleet`."""
    devices = resolve_fleet(fleet)
    node_tables = [{key: _round_floats(value) for key, value in table.items()} for table in build_node_tables(devices)]
    backend_table = {"qiskit": {"devices": dict(zip(devices, _split_device_names(fleet), strict=True))}}
    rig_tables = {"domain": "quantum", "system": {"nodes": node_tables}, "backend": backend_table}
    return format_rig_toml("Quantum devices, with their calibration at the time this file was written.", rig_tables)


def _split_device_names(comma_separated_names: str) -> list[str]:
    return [name.strip() for name in comma_separated_names.split(",") if name.strip()]


def _round_floats(value: Any) -> Any:
    """Round the floats in `value`, a scalar or a nested list, to four significant digits."""
    if isinstance(value, list):
        return [_round_floats(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value
