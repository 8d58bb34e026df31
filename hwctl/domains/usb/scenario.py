"""Parsing and validation of a USB rig's `[system]`, `[workload]` and `[[faults]]` tables."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hwctl.core.domain import Scenario
from hwctl.core.errors import InputError, check_known, check_unique
from hwctl.core.options import convert
from hwctl.domains.usb.frames import FRAME_TIMINGS, FrameBudget
from hwctl.domains.usb.types import Bus, Device, Endpoint, EndpointWorkload, Fault


def read_scenario(raw: Scenario, rig_path: Path) -> Scenario:
    """Convert a rig's raw tables to typed values, and validate them.

    Args:
        raw: The tables, as they were parsed from TOML.
        rig_path: The rig file, for error messages.

    Returns:
        A scenario with a `Bus`, an `EndpointWorkload` for each endpoint that has a table, and the faults in time order.

    Raises:
        InputError: A value is invalid, or the bus is oversubscribed.
    """
    bus = convert(raw.system, Bus, rig_path, "system")
    devices = [replace(device, id=device.id.lower(), name=device.name or device.id) for device in bus.devices]
    bus = replace(bus, devices=devices)
    _check_devices(bus, rig_path)
    if FrameBudget(bus).unreserved_bytes < 0:
        raise InputError(
            f"{rig_path}: the min_share values, the continuous endpoints and call_s need more time than the bus has; "
            "lower them, or increase system.window_frames"
        )
    return Scenario(bus, _read_workloads(raw.workload, bus, rig_path), _read_faults(raw.faults, bus, rig_path))


def check_fault(location: str, fault: Fault, bus: Bus) -> None:
    """Raise `InputError` if `fault` names an unknown endpoint or device. The message starts with `location`."""
    if fault.stall:
        check_known(location, "endpoint", fault.stall, [endpoint.name for endpoint in bus.endpoints])
    else:
        check_known(location, "device", fault.unplug or "", [device.name for device in bus.devices])


def _check_devices(bus: Bus, rig_path: Path) -> None:
    located_devices = [
        (f"{rig_path}: system.devices[{device_index}]", device) for device_index, device in enumerate(bus.devices)
    ]
    for location, device in located_devices:
        _check_device(location, device, bus)
    located_endpoint_names = (
        (location, endpoint.name) for location, device in located_devices for endpoint in device.endpoints
    )
    check_unique("endpoint name", located_endpoint_names)
    located_device_names = ((location, device.name) for location, device in located_devices)
    check_unique("device name", located_device_names, "give each device a unique name")
    located_selectors = ((location, device.selector) for location, device in located_devices)
    check_unique("device", located_selectors, "give each device a serial or a port")


def _check_device(location: str, device: Device, bus: Bus) -> None:
    located_addresses = []
    for element_index, endpoint in enumerate(device.endpoints):
        endpoint_location = f"{location}.endpoints[{element_index}]"
        if error_message := _find_endpoint_error(endpoint, bus):
            raise InputError(f"{endpoint_location}: {error_message}")
        located_addresses.append((endpoint_location, f"{endpoint.address:#04x}"))
    check_unique("address", located_addresses)
    out_endpoint_names = [endpoint.name for endpoint in device.endpoints if not endpoint.is_in]
    for sequence_name, commands in (("start", device.start), ("stop", device.stop)):
        for element_index, command in enumerate(commands):
            if command.endpoint is not None:
                command_location = f"{location}.{sequence_name}[{element_index}]"
                check_known(command_location, "OUT endpoint", command.endpoint, out_endpoint_names)


def _find_endpoint_error(endpoint: Endpoint, bus: Bus) -> str | None:
    packet_sizes = FRAME_TIMINGS[bus.speed].packet_sizes
    endpoint_number = endpoint.address & 0x7F
    if not 1 <= endpoint_number <= 15:
        return f"address is {endpoint.address:#04x}; expected 0x01 to 0x0f for OUT, or 0x81 to 0x8f for IN"
    if endpoint.packet_bytes not in packet_sizes:
        allowed_sizes = " or ".join(map(str, packet_sizes))
        return f'packet_bytes is {endpoint.packet_bytes}, and system.speed = "{bus.speed}" allows {allowed_sizes}'
    if endpoint.continuous and not (endpoint.is_in and endpoint.rate_bytes_per_s):
        return "a continuous endpoint must be an IN endpoint with a rate_bytes_per_s"
    if endpoint.zlp and endpoint.is_in:
        return "zlp applies only to OUT endpoints"
    return None


def _read_workloads(workload_tables: dict[str, Any], bus: Bus, rig_path: Path) -> dict[str, EndpointWorkload]:
    for endpoint_name in workload_tables:
        check_known(f"{rig_path}: workload", "endpoint", endpoint_name, [endpoint.name for endpoint in bus.endpoints])
    return {
        endpoint_name: convert(table, EndpointWorkload, rig_path, f"workload.{endpoint_name}")
        for endpoint_name, table in workload_tables.items()
    }


def _read_faults(fault_tables: list[Any], bus: Bus, rig_path: Path) -> list[Fault]:
    faults = convert(fault_tables, list[Fault], rig_path, "faults")
    for fault_index, fault in enumerate(faults):
        check_fault(f"{rig_path}: faults[{fault_index}]", fault, bus)
    return sorted(faults, key=lambda fault: fault.at_s)
