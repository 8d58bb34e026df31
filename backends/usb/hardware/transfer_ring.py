"""A ring of asynchronous bulk IN transfers, which lets a device send data while this process is busy."""

import threading
from contextlib import suppress

import usb1

from hwctl.backends.usb.hardware import libusb_errors
from hwctl.domains.usb.port import CONTROL_TIMEOUT_S, TransferError
from hwctl.domains.usb.types import Endpoint

TRANSFER_DURATION_S = 0.032
"""The target seconds of data per transfer. It exceeds the delay of a resubmission, two 5 ms GIL switch intervals."""
MIN_TRANSFERS = 8
MAX_TRANSFERS = 16
MAX_IN_FLIGHT_BYTES = 8 << 20
"""The maximum total size of the transfers in all rings of one device. Linux allows 16 MB for all devices."""
MAX_UNCOLLECTED_BYTES = 256_000_000

_ERROR_CODE_BY_STATUS = {
    usb1.TRANSFER_STALL: libusb_errors.ERROR_PIPE,
    usb1.TRANSFER_NO_DEVICE: libusb_errors.ERROR_NO_DEVICE,
    usb1.TRANSFER_OVERFLOW: libusb_errors.ERROR_OVERFLOW,
}


class TransferRing:
    """A set of bulk IN transfers that libusb's event thread resubmits as they complete.

    After an error, the ring stays stopped until `submit_transfers` is called.

    Args:
        handle: The open device.
        endpoint: The `continuous` IN endpoint to read. Its `rate_bytes_per_s` determines the size of each transfer.
        ring_count: The number of rings on the device. This ring's transfers total at most
            `MAX_IN_FLIGHT_BYTES // ring_count` bytes.
    """

    def __init__(self, handle: usb1.USBDeviceHandle, endpoint: Endpoint, ring_count: int) -> None:
        budget_bytes = MAX_IN_FLIGHT_BYTES // ring_count
        target_transfer_bytes = min(
            (endpoint.rate_bytes_per_s or 0) * TRANSFER_DURATION_S, budget_bytes / MIN_TRANSFERS
        )
        transfer_bytes = max(int(target_transfer_bytes / endpoint.packet_bytes), 1) * endpoint.packet_bytes
        transfer_count = min(budget_bytes // transfer_bytes, MAX_TRANSFERS)
        self._idle_transfers = [handle.getTransfer() for _ in range(transfer_count)]
        for transfer in self._idle_transfers:
            transfer.setBulk(endpoint.address, transfer_bytes, self._on_transfer_complete)
        self._submitted_transfers: list[usb1.USBTransfer] = []
        self._received_data = bytearray()
        self._error: TransferError | None = None
        self._is_running = False
        self._condition = threading.Condition()

    def submit_transfers(self) -> None:
        """Start or restart the ring by submitting every idle transfer."""
        with self._condition:
            self._is_running = True
            while self._is_running and self._idle_transfers:
                try:
                    self._idle_transfers[-1].submit()
                    self._submitted_transfers.append(self._idle_transfers.pop())
                except usb1.USBError as error:
                    self._cancel_transfers(libusb_errors.make_transfer_error(error.value))

    def collect_data(self) -> bytes:
        """Remove and return the data in the ring's receive buffer.

        Returns:
            The data that has been received since the previous call.

        Raises:
            TransferError: A transfer failed, or more than `MAX_UNCOLLECTED_BYTES` bytes were buffered. The error is
                raised only once no transfer is in flight. Its `data` attribute holds the buffered bytes.
        """
        with self._condition:
            received_data = self._received_data
            self._received_data = bytearray()
            if self._error and not self._submitted_transfers:
                error = self._error
                self._error = None
                error.data = bytes(received_data)
                raise error
        return bytes(received_data)

    def stop(self) -> None:
        """Cancel the submitted transfers, and wait up to `CONTROL_TIMEOUT_S` for them to complete."""
        with self._condition:
            self._cancel_transfers(None)
            self._condition.wait_for(lambda: not self._submitted_transfers, CONTROL_TIMEOUT_S)

    def _cancel_transfers(self, error: TransferError | None) -> None:
        self._is_running = False
        self._error = self._error or error
        for transfer in reversed(self._submitted_transfers):  # Newest first, so that none receives data out of order.
            with suppress(usb1.USBError):
                transfer.cancel()

    def _on_transfer_complete(self, transfer: usb1.USBTransfer) -> None:
        with self._condition:
            self._submitted_transfers.remove(transfer)
            self._idle_transfers.append(transfer)
            self._received_data += memoryview(transfer.getBuffer())[: transfer.getActualLength()]
            if self._is_running:
                transfer_status = transfer.getStatus()
                if transfer_status != usb1.TRANSFER_COMPLETED:
                    error_code = _ERROR_CODE_BY_STATUS.get(transfer_status, libusb_errors.ERROR_IO)
                    self._cancel_transfers(libusb_errors.make_transfer_error(error_code))
                elif len(self._received_data) > MAX_UNCOLLECTED_BYTES:
                    error_message = f"more than {MAX_UNCOLLECTED_BYTES:,} received bytes were not collected"
                    self._cancel_transfers(TransferError(error_message))
                else:
                    self.submit_transfers()
            self._condition.notify_all()
