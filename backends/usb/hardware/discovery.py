"""Enumeration of the attached USB devices, and validation of a rig against their descriptors."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import usb1
from msgspec import Struct

from hwctl.backends.usb.hardware import libusb_errors
from hwctl.core.errors import BackendError, InputError
from hwctl.domains.usb.types import Device, Endpoint, Speed

_SPEED_NAMES = ("unknown", "low", "full", "high", "super")
_TRANSFER_TYPE_NAMES = ("control", "isochronous", "bulk", "interrupt")
_TRANSFER_TYPE_MASK = 0x03
_MAX_PACKET_SIZE_MASK = 0x7FF


class EndpointDescriptor(Struct, frozen=True):
    """An endpoint descriptor, with the configuration, interface and alternate setting that contain it."""

    configuration: int
    """The configuration's `bConfigurationValue`."""
    interface: int
    """The interface's `bInterfaceNumber`."""
    alternate: int
    """The interface's `bAlternateSetting`."""
    address: int
    """The `bEndpointAddress`."""
    kind: str
    """The transfer type: `control`, `isochronous`, `bulk` or `interrupt`."""
    packet_bytes: int
    """The maximum packet size, from `wMaxPacketSize`."""

    @property
    def direction(self) -> str:
        """The endpoint's direction, `IN` or `OUT`."""
        return "IN" if self.address & 0x80 else "OUT"


class DeviceInfo(Struct, frozen=True):
    """The identity, location and endpoint descriptors of an attached device."""

    id: str
    """The vendor and product IDs in hexadecimal, as `VID:PID`."""
    port: str
    """The bus number and port path, such as `1-2.4`."""
    bus: int
    """The bus number."""
    address: int
    """The device's address on that bus."""
    speed: str
    """The negotiated speed: `low`, `full`, `high`, `super` or `unknown`."""
    product: str | None
    """The product string, or None if it is absent or unreadable."""
    serial: str | None
    """The serial number string, or None if it is absent or unreadable."""
    endpoints: list[EndpointDescriptor]
    """The endpoints of every configuration, interface and alternate setting."""
    problem: str | None
    """The reason why the device cannot be opened, with the fix, or None if it can be opened."""


@contextmanager
def open_context() -> Iterator[usb1.USBContext]:
    """Open a new libusb context, and close it on exit.

    Contexts are not reused, because without udevd (as in a container) an existing context does not detect a device that
    has been reconnected.

    Yields:
        The open context.

    Raises:
        BackendError: libusb is not installed, or cannot access the bus.
    """
    try:
        context = usb1.USBContext().open()
    except OSError:
        missing_library_error = libusb_errors.make_missing_library_error()
        raise missing_library_error from None
    except usb1.USBError as error:
        raise BackendError(f"libusb cannot access the USB bus ({error}); a container needs /dev/bus/usb") from None
    with closing(context):
        yield context


def list_devices(device_id: str | None = None) -> list[DeviceInfo]:
    """Return a `DeviceInfo` for each attached device whose `VID:PID` is `device_id`, sorted by port.

    If `device_id` is None, all attached devices except hubs are listed. Each device is opened briefly to read its
    product name and serial number. If a device cannot be opened, its `DeviceInfo.problem` gives the reason.
    """
    with open_context() as context:
        devices = context.getDeviceList(skip_on_error=True)
        if device_id:
            devices = [device for device in devices if _format_device_id(device) == device_id]
        else:
            devices = [device for device in devices if device.getDeviceClass() != usb1.CLASS_HUB]
        return sorted(map(_read_device_info, devices), key=lambda device_info: device_info.port)


def find_device(device: Device) -> DeviceInfo:
    """Find the attached device that a rig selects.

    Args:
        device: The rig's description, whose `id` must match, as must its `port` and `serial` if they are set.

    Returns:
        The only matching device.

    Raises:
        InputError: Several devices match.
        BackendError: No device matches, or a candidate cannot be opened.
    """
    candidate_devices = [
        device_info for device_info in list_devices(device.id) if device.port in (None, device_info.port)
    ]
    matching_devices = [device_info for device_info in candidate_devices if device.serial in (None, device_info.serial)]
    if len(matching_devices) > 1:
        selectors_text = "; ".join(
            f'port = "{device_info.port}", serial = "{device_info.serial or ""}"' for device_info in matching_devices
        )
        raise InputError(
            f"{len(matching_devices)} devices match {device.selector}; give the rig's device one of: {selectors_text}"
        )
    for device_info in matching_devices or candidate_devices:
        # A serial number cannot be read without permission to open the device.
        if device_info.problem:
            raise BackendError(f"the device {device_info.id} at port {device_info.port}: {device_info.problem}")
    if not matching_devices:
        raise BackendError(f"no device {device.selector} is attached; `hwctl usb list` shows the attached devices")
    return matching_devices[0]


def match_endpoints(
    device: Device, device_info: DeviceInfo, configuration: int, speed: Speed
) -> list[EndpointDescriptor]:
    """Find the descriptor of each of a rig's endpoints.

    Args:
        device: The rig's description of the device.
        device_info: The attached device.
        configuration: The `bConfigurationValue` of the configuration to search.
        speed: The rig's `system.speed`.

    Returns:
        The descriptors, in the order of `device.endpoints`.

    Raises:
        InputError: The device differs from the rig. The message lists every mismatch.
    """
    descriptors = [descriptor for descriptor in device_info.endpoints if descriptor.configuration == configuration]
    descriptor_by_key = {(descriptor.address, descriptor.alternate): descriptor for descriptor in descriptors}
    matched_descriptors = []
    mismatch_messages = []
    for endpoint in device.endpoints:
        descriptor = descriptor_by_key.get((endpoint.address, endpoint.alternate))
        if descriptor is not None:
            matched_descriptors.append(descriptor)
        if mismatch_message := _describe_mismatch(endpoint, descriptor, descriptors):
            mismatch_messages.append(mismatch_message)
    if not descriptors:
        mismatch_messages = [f"it has no endpoints in configuration {configuration}"]
    if device_info.speed not in (speed, "unknown"):
        mismatch_messages.append(f'it runs at {device_info.speed} speed, but system.speed is "{speed}"')
    interface_numbers = {descriptor.interface for descriptor in matched_descriptors}
    interface_alt_setting_pairs = {(descriptor.interface, descriptor.alternate) for descriptor in matched_descriptors}
    if len(interface_alt_setting_pairs) > len(interface_numbers):
        mismatch_messages.append("its endpoints require two alternate settings of one interface")
    if mismatch_messages:
        raise InputError(f'the device "{device.name}" does not match the rig: ' + "; ".join(mismatch_messages))
    return matched_descriptors


def _describe_mismatch(
    endpoint: Endpoint, descriptor: EndpointDescriptor | None, all_descriptors: list[EndpointDescriptor]
) -> str | None:
    endpoint_label = f'"{endpoint.name}" ({endpoint.address:#04x})'
    if descriptor is None:
        bulk_addresses_text = ", ".join(
            _format_address(other_descriptor) for other_descriptor in all_descriptors if other_descriptor.kind == "bulk"
        )
        return f"{endpoint_label} is not among its bulk endpoints, which are {bulk_addresses_text or 'none'}"
    if descriptor.kind != "bulk":
        return f"{endpoint_label} is an {descriptor.kind} endpoint, not a bulk endpoint"
    if descriptor.packet_bytes != endpoint.packet_bytes:
        return f"{endpoint_label} has packets of {descriptor.packet_bytes} bytes, not {endpoint.packet_bytes}"
    return None


def _format_address(descriptor: EndpointDescriptor) -> str:
    if descriptor.alternate:
        return f"{descriptor.address:#04x} at alternate {descriptor.alternate}"
    return f"{descriptor.address:#04x}"


def _format_device_id(device: usb1.USBDevice) -> str:
    return f"{device.getVendorID():04x}:{device.getProductID():04x}"


def _read_device_info(device: usb1.USBDevice) -> DeviceInfo:
    device_id = _format_device_id(device)
    endpoint_descriptors = [
        EndpointDescriptor(
            configuration=configuration.getConfigurationValue(),
            interface=alt_setting.getNumber(),
            alternate=alt_setting.getAlternateSetting(),
            address=endpoint.getAddress(),
            kind=_TRANSFER_TYPE_NAMES[endpoint.getAttributes() & _TRANSFER_TYPE_MASK],
            packet_bytes=endpoint.getMaxPacketSize() & _MAX_PACKET_SIZE_MASK,
        )
        for configuration in device.iterConfigurations()
        for interface in configuration
        for alt_setting in interface
        for endpoint in alt_setting
    ]
    product_name = serial_number = open_error_message = None
    try:
        with closing(device.open()) as handle:
            product_name = _read_string_descriptor(handle, device.getProductDescriptor())
            serial_number = _read_string_descriptor(handle, device.getSerialNumberDescriptor())
    except usb1.USBError as error:
        open_error_message = libusb_errors.describe_open_error(device_id, error.value)
    bus_number = device.getBusNumber()
    port_path = ".".join(map(str, device.getPortNumberList()))
    return DeviceInfo(
        id=device_id,
        port=f"{bus_number}-{port_path}",
        bus=bus_number,
        address=device.getDeviceAddress(),
        speed=_SPEED_NAMES[min(device.getDeviceSpeed(), len(_SPEED_NAMES) - 1)],
        product=product_name,
        serial=serial_number,
        endpoints=endpoint_descriptors,
        problem=open_error_message,
    )


def _read_string_descriptor(handle: usb1.USBDeviceHandle, descriptor_index: int) -> str | None:
    try:
        text = handle.getASCIIStringDescriptor(descriptor_index)
    except usb1.USBError:  # Many devices declare string descriptors that they fail to return.
        return None
    return text and "".join(filter(str.isprintable, text))
