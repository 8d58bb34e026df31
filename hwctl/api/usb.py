"""Discovery of attached USB devices."""

from hwctl.backends.usb.hardware.discovery import DeviceInfo, list_devices


def usb_devices() -> list[DeviceInfo]:
    """List the attached USB devices, except hubs.

    Returns:
        The devices with their endpoints, sorted by port. If a device cannot be opened, its `problem` gives the reason
        and the fix.

    Raises:
        BackendError: libusb is not installed, or cannot access the USB bus.
    """
    return list_devices()
