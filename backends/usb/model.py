"""The base class of simulated USB devices. Subclass it to model the firmware of your own device."""

from collections import defaultdict, deque

from hwctl.domains.usb.host.sequence_numbers import generate_numbered_stream
from hwctl.domains.usb.types import Control, Device


class DeviceModel:
    """The behaviour of a simulated USB device. Subclass it to model your device's firmware.

    The base class accepts every control request and all OUT data. Its IN endpoints begin to produce data after the
    rig's last `start` command, or immediately if the rig has none. They stop after the rig's last `stop` command.

    Select a subclass with the rig key `backend.sim.models.DEVICE`. The simulator creates a new instance each time that
    the device is plugged in. Endpoints are identified by their names in the rig. An `HwctlError` that a method raises
    propagates unchanged. Any other exception is wrapped in an `HwctlError`, which fails the run.

    Args:
        device: The rig's description of the device.
    """

    streaming: bool
    """Whether the IN endpoints produce data, at the rig's rates.

    Unless a subclass sets it, it is initially true if the device has no start sequence. The last command of the start
    sequence sets it, and the last command of the stop sequence clears it, before the model receives that command.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        """The rig's description of the device."""
        self.streaming = getattr(self, "streaming", not device.start)
        self.messages: defaultdict[str, deque[bytes]] = defaultdict(deque)
        """The messages that `send` has queued and the host has not read, by IN endpoint name."""
        has_bulk_commands = any(command.endpoint for command in (*device.start, *device.stop))
        self.listens = has_bulk_commands or type(self).receive is not DeviceModel.receive
        """Whether the model uses OUT data. If not, the simulator does not call `receive`."""
        self._counters = {endpoint.name: endpoint.counter for endpoint in device.endpoints}

    def control(self, request: Control) -> bytes | None:
        """Handle a control request.

        The default accepts every request, and answers an IN request with zeros. Override it to model the firmware's
        commands.

        Args:
            request: The setup packet, with the data of an OUT request.

        Returns:
            The response to an IN request, which is truncated to `request.length` bytes; or None for no data.

        Raises:
            Stall: An override raises this to reject the request.
        """
        return bytes(request.length)

    def receive(self, endpoint: str, data: bytes) -> None:
        """Handle the data of a bulk OUT transfer.

        The default discards `data`. An override can parse it, and reply with `send`.

        Args:
            endpoint: The OUT endpoint's name.
            data: The bytes that the endpoint accepted, which are empty for a zero-length packet.

        Raises:
            Stall: An override raises this to stall the transfer.
        """

    def room(self, endpoint: str) -> float:
        """Return the free space in an OUT endpoint's buffer. The device responds with NAK to packets that do not fit.

        The default buffer is unlimited. Override this method to model a device that consumes OUT data slowly.

        Args:
            endpoint: The OUT endpoint's name.

        Returns:
            The number of bytes that the endpoint can accept now; infinity by default.

        Raises:
            Stall: An override raises this to stall the transfer.
        """
        return float("inf")

    def produce(self, endpoint: str, offset: int, size_bytes: int) -> bytes:
        """Return the content of a range of an IN endpoint's stream.

        The default returns sequence numbers if the endpoint has a `counter`, and otherwise zeros. Override this method
        to supply the device's own data. The simulator never requests bytes that were lost to a buffer overflow.

        Args:
            endpoint: The IN endpoint's name.
            offset: The stream offset of the first byte to return. The stream starts at 0 when the device is plugged in.
            size_bytes: The number of bytes to return.

        Returns:
            Exactly `size_bytes` bytes.
        """
        counter = self._counters[endpoint]
        return generate_numbered_stream(counter, offset, size_bytes) if counter else bytes(size_bytes)

    def send(self, endpoint: str, message: bytes) -> None:
        """Queue a message on an IN endpoint. The host reads queued messages before the endpoint's stream.

        Args:
            endpoint: The IN endpoint's name.
            message: The bytes for the host to read. They are copied, so the caller may reuse its buffer.
        """
        self.messages[endpoint].append(bytes(message))
