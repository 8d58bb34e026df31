"""Translation of libusb error codes into exceptions, and into messages with a fix for the user's platform."""

import sys

from hwctl.core.errors import BackendError
from hwctl.domains.usb.port import Stall, TransferError, Unplugged

# Values of `enum libusb_error`.
ERROR_IO = -1
ERROR_ACCESS = -3
ERROR_NO_DEVICE = -4
ERROR_NOT_FOUND = -5
ERROR_BUSY = -6
ERROR_TIMEOUT = -7
ERROR_OVERFLOW = -8
ERROR_PIPE = -9
ERROR_NOT_SUPPORTED = -12

_ERROR_MESSAGES = {
    ERROR_IO: "an I/O error",
    ERROR_TIMEOUT: "the transfer timed out",
    ERROR_OVERFLOW: "the device sent more data than was requested",
}


def make_missing_library_error() -> BackendError:
    """Return the error for a missing libusb shared library, with installation instructions for this platform."""
    instructions_by_platform = {
        "darwin": "run: brew install libusb",
        "win32": "put libusb-1.0.dll, from libusb.info, in a directory on your PATH",
    }
    instructions = instructions_by_platform.get(sys.platform, "install it, as with: sudo apt-get install libusb-1.0-0")
    return BackendError(f"the system library libusb 1.0 is missing; {instructions}")


def describe_open_error(device_id: str, error_code: int) -> str:
    """Return a message that explains why a device could not be opened or claimed, with a fix if one is known."""
    vendor_id, product_id = device_id.split(":")
    if sys.platform == "win32" and error_code in (ERROR_NOT_SUPPORTED, ERROR_NOT_FOUND):
        return "it has no driver that libusb can use; install the WinUSB driver for it with Zadig"
    if sys.platform == "linux" and error_code == ERROR_ACCESS:
        udev_rule = (
            f'SUBSYSTEM=="usb", ATTR{{idVendor}}=="{vendor_id}", ATTR{{idProduct}}=="{product_id}", '
            'MODE="0660", GROUP="plugdev", TAG+="uaccess"'
        )
        return (
            f"permission denied; put this line in /etc/udev/rules.d/70-hwctl.rules, and plug it in again: {udev_rule}"
        )
    if error_code in (ERROR_ACCESS, ERROR_BUSY):
        message = "another program or a system driver is using it; close that program"
        if sys.platform == "darwin":
            message += ", or use sudo"
        return message
    return str(make_transfer_error(error_code))


def make_transfer_error(error_code: int, data: bytes = b"") -> TransferError:
    """Return the exception for a libusb error code. `data` holds any bytes that were received before the error."""
    if error_code == ERROR_PIPE:
        return Stall("the device responded with a stall", data)
    if error_code == ERROR_NO_DEVICE:
        return Unplugged("the device is disconnected", data)
    return TransferError(_ERROR_MESSAGES.get(error_code, f"libusb error {error_code}"), data)
