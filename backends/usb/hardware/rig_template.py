"""Generation of a rig file from the descriptors of an attached device."""

import json
import re

from hwctl.backends.usb.hardware import discovery
from hwctl.backends.usb.hardware.discovery import DeviceInfo, EndpointDescriptor
from hwctl.core.errors import BackendError, InputError

_HEADER_TEMPLATE = """\
# {product}, from its descriptors. Remove the endpoints that you do not use.
format = 1
domain = "usb"

[system]
speed = "{speed}"

[[system.devices]]
id = "{device_id}"
{selector_line}
configuration = {configuration}
# detach_driver = true      # detach a kernel driver during the run
# start = [{{ request_type = 0x40, request = 1 }}]
# stop = [{{ request_type = 0x40, request = 2 }}]
"""
_ENDPOINT_TEMPLATE = """
[[system.devices.endpoints]]
name = "{name}"
address = {address:#04x}
packet_bytes = {packet_bytes}
alternate = {alternate}
weight = 1
deadline_s = 0.1
# rate_bytes_per_s = 1e5    # the data rate during a burst
"""
_FOOTER_TEMPLATE = """
# `file` is the capture file of an IN endpoint, or the file to send to an OUT endpoint.
[workload]
# {name} = {{ file = "data.bin" }}

[agent]
name = "sarsa"
"""
_SPEED_BY_PACKET_BYTES = {512: "high", 1024: "super"}


def generate_rig_text(device_id: str) -> str:
    """Generate a rig for an attached device.

    Args:
        device_id: The device's `VID:PID` in hexadecimal. If several devices match, the first in port order is used.

    Returns:
        The rig as TOML text.

    Raises:
        InputError: `device_id` is malformed, or the device has no bulk endpoints.
        BackendError: libusb is unavailable, or no such device is attached.
    """
    device_id = device_id.strip().lower().replace("0x", "")
    if not re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{4}", device_id):
        raise InputError(f'the device is "{device_id}"; expected VID:PID in hexadecimal, as `hwctl usb list` shows')
    matching_devices = discovery.list_devices(device_id)
    if not matching_devices:
        raise BackendError(f"no device {device_id} is attached; `hwctl usb list` shows the attached devices")
    return format_rig(matching_devices[0], has_unique_id=len(matching_devices) == 1)


def format_rig(device_info: DeviceInfo, has_unique_id: bool) -> str:
    """Return the text of a rig file that lists a device's bulk endpoints.

    The rig uses the first configuration that has bulk endpoints. For each interface, it uses the first alternate
    setting that has bulk endpoints.

    Args:
        device_info: The attached device.
        has_unique_id: Whether no other attached device has the same `VID:PID`. If false, the rig also names the port.

    Returns:
        The rig as TOML text.

    Raises:
        InputError: The device has no bulk endpoints.
    """
    bulk_descriptors = [descriptor for descriptor in device_info.endpoints if descriptor.kind == "bulk"]
    if not bulk_descriptors:
        raise InputError(f"the device {device_info.id} has no bulk endpoints")
    first_descriptor = bulk_descriptors[0]
    configuration_value = first_descriptor.configuration
    bulk_descriptors = [
        descriptor for descriptor in bulk_descriptors if descriptor.configuration == configuration_value
    ]
    first_alt_settings = {descriptor.interface: descriptor.alternate for descriptor in reversed(bulk_descriptors)}
    speed_name = device_info.speed
    if speed_name == "unknown":
        speed_name = _SPEED_BY_PACKET_BYTES.get(first_descriptor.packet_bytes, "full")
    rig_text = _HEADER_TEMPLATE.format(
        product=device_info.product or "A device",
        speed=speed_name,
        device_id=device_info.id,
        selector_line=_format_selector_line(device_info, has_unique_id),
        configuration=configuration_value,
    )
    for descriptor in bulk_descriptors:
        if descriptor.alternate == first_alt_settings[descriptor.interface]:
            rig_text += _ENDPOINT_TEMPLATE.format(
                name=_format_endpoint_name(descriptor),
                address=descriptor.address,
                packet_bytes=descriptor.packet_bytes,
                alternate=descriptor.alternate,
            )
    return rig_text + _FOOTER_TEMPLATE.format(name=_format_endpoint_name(first_descriptor))


def _format_selector_line(device_info: DeviceInfo, has_unique_id: bool) -> str:
    if not has_unique_id:
        return f'port = "{device_info.port}"'
    if device_info.serial:
        return f"# serial = {json.dumps(device_info.serial)}"
    return f'# port = "{device_info.port}"'


def _format_endpoint_name(descriptor: EndpointDescriptor) -> str:
    return f"{descriptor.direction.lower()}{descriptor.address & 0xF}"
