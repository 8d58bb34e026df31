"""The interface to an open USB device, which each USB backend implements, and the errors that its transfers raise."""

from abc import ABC, abstractmethod

from hwctl.core.errors import BackendError
from hwctl.domains.usb.types import Control, Endpoint

CONTROL_TIMEOUT_S = 5.0
"""The maximum time that the specification allows a device to process a request."""


class TransferError(BackendError):
    """A failed transfer, which may have completed in part.

    Args:
        message: The cause of the failure.
        data: The data that a read received before it failed; none by default.
        count: The number of bytes that a write sent before it failed. The default, None, means that it is unknown.
    """

    def __init__(self, message: str = "the device refused", data: bytes = b"", count: int | None = None) -> None:
        super().__init__(message)
        self.data = data
        """The data that a read received before it failed."""
        self.count = count
        """The number of bytes that a write sent before it failed, or None if that is unknown."""


class Stall(TransferError):
    """A STALL handshake: the endpoint is halted, or the device rejected a control request.

    A device model raises this, with no arguments, to stall.

    Args:
        message: The cause of the stall.
        data: The data that a read received before the stall; none by default.
        count: The number of bytes that a write sent before the stall. The default, None, means that it is unknown.
    """


class Unplugged(TransferError):
    """A transfer that failed because the device is disconnected."""


class Port(ABC):
    """An open device with claimed interfaces, as returned by `UsbHost._connect`.

    A bulk transfer that times out does not raise an error. It returns what was transferred before the timeout.
    """

    grace_s: float
    """The seconds that are added to the timeout of each transfer, which otherwise depends on its expected bus time."""

    @abstractmethod
    def read(self, endpoint: Endpoint, size_bytes: int, timeout_s: float) -> bytes:
        """Perform a bulk IN transfer, which ends at `size_bytes`, at a short packet or at the timeout.

        Args:
            endpoint: The IN endpoint.
            size_bytes: The maximum number of bytes to read, a multiple of the endpoint's packet size.
            timeout_s: The timeout in seconds.

        Returns:
            The data that was received, which may be empty. For a continuous endpoint, all of the data that its queued
            transfers have received since the previous call.

        Raises:
            TransferError: The transfer failed. The subclass `Stall` means that the endpoint is halted, and the subclass
                `Unplugged` means that the device is disconnected.
        """

    @abstractmethod
    def write(self, endpoint: Endpoint, data: bytes, timeout_s: float) -> int | None:
        """Perform a bulk OUT transfer.

        Args:
            endpoint: The OUT endpoint.
            data: The data to send. Empty data is sent as a zero-length packet.
            timeout_s: The timeout in seconds.

        Returns:
            The number of bytes that the device accepted before the timeout, or None if it accepted no packet.

        Raises:
            TransferError: The transfer failed. The subclass `Stall` means that the endpoint is halted, and the subclass
                `Unplugged` means that the device is disconnected.
        """

    @abstractmethod
    def control(self, request: Control) -> bytes:
        """Perform a control transfer.

        Args:
            request: The setup packet, with the data of an OUT request.

        Returns:
            The data that an IN request read, or empty bytes for an OUT request.

        Raises:
            TransferError: The transfer failed or timed out. It is a `Stall` if the device rejected the request.
        """

    @abstractmethod
    def clear_halt(self, endpoint: Endpoint) -> None:
        """Clear an endpoint's halt condition.

        Args:
            endpoint: The endpoint, which need not be halted.

        Raises:
            TransferError: The request failed.
        """

    @abstractmethod
    def settle(self) -> None:
        """Cancel the pending asynchronous reads on every endpoint that has `continuous` set.

        Data that has already arrived is kept. The next `read` of each such endpoint returns it.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the device, and restore its configuration and kernel drivers. This must not raise `TransferError`."""
