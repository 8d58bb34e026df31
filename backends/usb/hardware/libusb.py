"""The `libusb` backend, which uses python-libusb1 and can keep asynchronous transfers queued."""

import threading
from contextlib import closing, suppress
from typing import Any, override

import usb1

from hwctl.backends.usb.hardware import discovery, libusb_errors
from hwctl.backends.usb.hardware.base import (
    CONTROL_TIMEOUT_MS,
    DeviceOperations,
    HardwareHost,
    HardwarePort,
    to_timeout_ms,
)
from hwctl.backends.usb.hardware.discovery import DeviceInfo
from hwctl.backends.usb.hardware.transfer_ring import TransferRing
from hwctl.domains.usb.types import Control, Endpoint


class LibusbPort(HardwarePort):
    """A `Port` that accesses a device through python-libusb1.

    A `TransferRing` reads each `continuous` endpoint in the background. All other endpoints use blocking transfers.
    """

    library_errors = (usb1.USBError,)

    @override
    def read(self, endpoint: Endpoint, size_bytes: int, timeout_s: float) -> bytes:
        if endpoint.continuous:
            return self._transfer_rings[endpoint.name].collect_data()
        try:
            return bytes(self._handle.bulkRead(endpoint.address, size_bytes, to_timeout_ms(timeout_s)))
        except usb1.USBErrorTimeout as error:
            return bytes(error.received)
        except self.library_errors as error:
            raise self._translate_error(error) from None

    @override
    def write(self, endpoint: Endpoint, data: bytes, timeout_s: float) -> int | None:
        try:
            return int(self._handle.bulkWrite(endpoint.address, data, to_timeout_ms(timeout_s)))
        except usb1.USBErrorTimeout as error:
            return int(error.transferred) or None
        except self.library_errors as error:
            raise self._translate_error(error) from None

    @override
    def control(self, request: Control) -> bytes:
        try:
            if request.is_in:
                return bytes(self._handle.controlRead(*request.setup, request.length, CONTROL_TIMEOUT_MS))
            self._handle.controlWrite(*request.setup, request.payload, CONTROL_TIMEOUT_MS)
        except self.library_errors as error:
            raise self._translate_error(error) from None
        return b""

    @override
    def clear_halt(self, endpoint: Endpoint) -> None:
        try:
            super().clear_halt(endpoint)
        finally:
            if endpoint.continuous:
                self._transfer_rings[endpoint.name].submit_transfers()

    @override
    def settle(self) -> None:
        for ring in self._transfer_rings.values():
            ring.stop()

    @override
    def _open_device(self, device_info: DeviceInfo) -> DeviceOperations:
        self._context = self._cleanup_stack.enter_context(discovery.open_context())
        for device in self._context.getDeviceList(skip_on_error=True):
            if device.getBusNumber() == device_info.bus and device.getDeviceAddress() == device_info.address:
                self._handle = self._cleanup_stack.enter_context(closing(device.open()))
                return DeviceOperations(
                    get_configuration=self._handle.getConfiguration,
                    set_configuration=self._handle.setConfiguration,
                    is_kernel_driver_active=self._handle.kernelDriverActive,
                    detach_kernel_driver=self._handle.detachKernelDriver,
                    attach_kernel_driver=self._handle.attachKernelDriver,
                    claim_interface=self._handle.claimInterface,
                    release_interface=self._handle.releaseInterface,
                    set_interface_alt_setting=self._handle.setInterfaceAltSetting,
                    clear_halt=self._handle.clearHalt,
                )
        raise libusb_errors.make_transfer_error(libusb_errors.ERROR_NO_DEVICE)

    @override
    def _on_interfaces_claimed(self) -> None:
        continuous_endpoints = [endpoint for endpoint in self._device.endpoints if endpoint.continuous]
        self._transfer_rings = {
            endpoint.name: TransferRing(self._handle, endpoint, len(continuous_endpoints))
            for endpoint in continuous_endpoints
        }
        if not continuous_endpoints:
            return
        stop_event = threading.Event()
        event_thread = threading.Thread(
            target=self._handle_events, args=(stop_event,), name="hwctl-libusb", daemon=True
        )
        event_thread.start()
        # These callbacks run in reverse order.
        self._cleanup_stack.callback(event_thread.join)
        self._cleanup_stack.callback(self._context.interruptEventHandler)
        self._cleanup_stack.callback(stop_event.set)
        self._cleanup_stack.callback(self.settle)
        for ring in self._transfer_rings.values():
            ring.submit_transfers()

    def _handle_events(self, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            with suppress(usb1.USBErrorInterrupted):
                self._context.handleEventsTimeout(0.1)

    @override
    def _get_error_code(self, error: Any) -> int:
        return int(error.value)


class LibusbHost(HardwareHost):
    """The `libusb` backend, which controls real devices through python-libusb1 and supports `continuous` endpoints."""

    port_class = LibusbPort
