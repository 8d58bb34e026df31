"""The `pyusb` backend, which performs one synchronous transfer at a time."""

from array import array
from functools import partial
from typing import Any, override

import usb.backend.libusb1
import usb.core
import usb.util

from hwctl.backends.usb.hardware import libusb_errors
from hwctl.backends.usb.hardware.base import (
    CONTROL_TIMEOUT_MS,
    DeviceOperations,
    HardwareHost,
    HardwarePort,
    to_timeout_ms,
)
from hwctl.backends.usb.hardware.discovery import DeviceInfo
from hwctl.core.errors import InputError
from hwctl.domains.usb.types import Control, Endpoint

_pyusb_backends: list[Any] = []
"""pyusb's backend objects, each with a libusb context. None is freed, because pyusb may free one before its devices."""


class PyusbPort(HardwarePort):
    """A `Port` that accesses a device through pyusb, with one blocking transfer at a time."""

    library_errors = (usb.core.USBError, NotImplementedError)

    @override
    def read(self, endpoint: Endpoint, size_bytes: int, timeout_s: float) -> bytes:
        try:
            return bytes(self._pyusb_device.read(endpoint.address, size_bytes, to_timeout_ms(timeout_s)))
        except usb.core.USBTimeoutError:  # pyusb raises this only if it received no data.
            return b""
        except self.library_errors as error:
            raise self._translate_error(error) from None

    @override
    def write(self, endpoint: Endpoint, data: bytes, timeout_s: float) -> int | None:
        try:
            return int(self._pyusb_device.write(endpoint.address, array("B", data), to_timeout_ms(timeout_s)))
        except usb.core.USBTimeoutError:
            return None
        except self.library_errors as error:
            raise self._translate_error(error) from None

    @override
    def control(self, request: Control) -> bytes:
        data_or_length = request.length if request.is_in else request.payload
        try:
            response = self._pyusb_device.ctrl_transfer(*request.setup, data_or_length, CONTROL_TIMEOUT_MS)
        except self.library_errors as error:
            raise self._translate_error(error) from None
        return bytes(response) if request.is_in else b""

    @override
    def settle(self) -> None:
        """Do nothing. pyusb's transfers are synchronous, so there are no queued transfers to cancel."""

    @override
    def _open_device(self, device_info: DeviceInfo) -> DeviceOperations:
        device = _find_pyusb_device(device_info)
        self._pyusb_device = device
        self._cleanup_stack.callback(usb.util.dispose_resources, device)
        return DeviceOperations(
            get_configuration=self._get_configuration,
            set_configuration=device.set_configuration,
            is_kernel_driver_active=device.is_kernel_driver_active,
            detach_kernel_driver=device.detach_kernel_driver,
            attach_kernel_driver=device.attach_kernel_driver,
            claim_interface=partial(usb.util.claim_interface, device),
            release_interface=partial(usb.util.release_interface, device),
            set_interface_alt_setting=device.set_interface_altsetting,
            clear_halt=device.clear_halt,
        )

    def _get_configuration(self) -> int:
        try:
            return int(self._pyusb_device.get_active_configuration().bConfigurationValue)
        except usb.core.USBError as error:
            if error.backend_error_code is None:  # pyusb reports an unconfigured device with an error without a code.
                return 0
            raise

    @override
    def _get_error_code(self, error: Any) -> int:
        if isinstance(error, NotImplementedError):
            return libusb_errors.ERROR_NOT_SUPPORTED
        return error.backend_error_code or libusb_errors.ERROR_IO


class PyusbHost(HardwareHost):
    """The `pyusb` backend, which controls real devices through pyusb. It does not support `continuous` endpoints."""

    port_class = PyusbPort

    @override
    def _check_rig(self) -> None:
        super()._check_rig()
        for endpoint in self.bus.endpoints:
            if endpoint.continuous:
                raise InputError(
                    f'{self.rig.path}: "{endpoint.name}" is continuous, but pyusb\'s calls block, so no transfer is '
                    "queued between two calls and the device's buffer would overflow; use --backend libusb"
                )


def _find_pyusb_device(device_info: DeviceInfo) -> Any:
    if not _pyusb_backends:
        backend = usb.backend.libusb1.get_backend()
        if backend is None:
            raise libusb_errors.make_missing_library_error()
        _pyusb_backends.append(backend)
    find_device = partial(usb.core.find, bus=device_info.bus, address=device_info.address)
    device = find_device(backend=_pyusb_backends[-1])
    if device is None:  # Without udevd, a context does not detect devices that were plugged in after its creation.
        first_backend = _pyusb_backends[0]
        _pyusb_backends.append(type(first_backend)(first_backend.lib))
        device = find_device(backend=_pyusb_backends[-1])
    if device is None:
        raise libusb_errors.make_transfer_error(libusb_errors.ERROR_NO_DEVICE)
    return device
