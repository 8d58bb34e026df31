"""A device on the simulated bus, with data transfers, NAKs, stalls and disconnects."""

from collections import deque
from collections.abc import Callable
from typing import Any, override

from hwctl.backends.usb.bus_clock import BusClock
from hwctl.backends.usb.fifo import EndpointFifo
from hwctl.backends.usb.model import DeviceModel
from hwctl.core.errors import HwctlError
from hwctl.core.support.user_errors import UserCodeGuard
from hwctl.domains.usb.port import Port, Stall, Unplugged
from hwctl.domains.usb.types import Command, Control, Endpoint

_CONTROL_TRANSACTION_COUNT = 3
"""One transaction for each stage of a control transfer: setup, data and status."""
_CONTROL_PACKET_BYTES = 8
_CONTROL_ENDPOINT_NAME = ""


class SimDevice(Port):
    """The `Port` of a simulated device. Each transfer advances the bus clock and exchanges data with a `DeviceModel`.

    Args:
        model: The firmware model, which handles control requests and OUT data, and produces IN data.
        fifos: The FIFO of each IN endpoint of the device, by endpoint name.
        bus_clock: The clock that all devices on the bus share.
        call_s: The host's software overhead per transfer, in seconds of bus time.
    """

    grace_s = 1e-3  # libusb timeouts have a resolution of one millisecond.

    def __init__(self, model: DeviceModel, fifos: dict[str, EndpointFifo], bus_clock: BusClock, call_s: float) -> None:
        self.model = model
        self.is_plugged_in = True
        self.halted_endpoints: set[str] = set()
        self._fifos = fifos
        self._bus_clock = bus_clock
        self._call_s = call_s

    def fill_fifos(self) -> None:
        """Advance each IN endpoint's FIFO to the current bus time. Data is added only if `model.streaming` is true."""
        for fifo in self._fifos.values():
            fifo.fill(self._bus_clock.now_s, self.model.streaming)

    @override
    def read(self, endpoint: Endpoint, size_bytes: int, timeout_s: float) -> bytes:
        self._begin_transfer(endpoint.name)
        if messages := self.model.messages.get(endpoint.name):
            return self._read_message(messages, size_bytes, endpoint.packet_bytes)
        fifo = self._fifos[endpoint.name]
        max_packets = size_bytes // endpoint.packet_bytes
        packet_count = self._poll_endpoint(endpoint, fifo, max_packets, self._bus_clock.now_s + timeout_s)
        self._bus_clock.end_transfer()
        data: bytes = call_device_model(fifo.read_data, packet_count * endpoint.packet_bytes, self.model.produce)
        return data

    @override
    def write(self, endpoint: Endpoint, data: bytes, timeout_s: float) -> int | None:
        self._begin_transfer(endpoint.name)
        packet_bytes = endpoint.packet_bytes
        deadline_s = self._bus_clock.now_s + timeout_s
        free_bytes = call_device_model(self.model.room, endpoint.name)
        accepted_bytes = len(data) if len(data) <= free_bytes else int(free_bytes) // packet_bytes * packet_bytes
        has_accepted_packet = accepted_bytes or not data
        if has_accepted_packet:
            self._transfer_bytes(accepted_bytes, packet_bytes)
            if self.model.listens:
                self.fill_fifos()  # The model may start or stop streaming in response to the data.
                self._update_streaming(lambda command: command.endpoint == endpoint.name and command.payload == data)
                call_device_model(self.model.receive, endpoint.name, data[:accepted_bytes])
        if accepted_bytes < len(data):
            self._bus_clock.advance_to(deadline_s)
        return accepted_bytes if has_accepted_packet else None

    @override
    def control(self, request: Control) -> bytes:
        self._begin_transfer(_CONTROL_ENDPOINT_NAME)
        self._bus_clock.transfer_packets(_CONTROL_TRANSACTION_COUNT, _CONTROL_PACKET_BYTES)
        self.fill_fifos()
        self._update_streaming(lambda command: command.setup == request.setup and command.payload == request.payload)
        response = call_device_model(self.model.control, request)
        return bytes(response or b"")[: request.length]

    @override
    def clear_halt(self, endpoint: Endpoint) -> None:
        self._begin_transfer(_CONTROL_ENDPOINT_NAME)
        self._bus_clock.transfer_packets(_CONTROL_TRANSACTION_COUNT, _CONTROL_PACKET_BYTES)
        self.halted_endpoints.discard(endpoint.name)

    @override
    def settle(self) -> None:
        """Do nothing. Simulated transfers are synchronous, so there are no queued transfers to cancel."""

    @override
    def close(self) -> None:
        """Do nothing. Like a real device, a simulated one stays plugged in and keeps its state after it is closed."""

    def _begin_transfer(self, endpoint_name: str) -> None:
        self._bus_clock.begin_transfer(self._call_s)
        if not self.is_plugged_in:
            raise Unplugged("the device is disconnected", count=0)
        if endpoint_name in self.halted_endpoints:
            raise Stall("the endpoint stalled", count=0)

    def _update_streaming(self, matches_transfer: Callable[[Command], bool]) -> None:
        """Set `model.streaming` if the current transfer is the device's last `start` or `stop` command.

        The last `start` command enables streaming, and the last `stop` command disables it. `matches_transfer` returns
        whether a command equals the current transfer. Call this method before the model receives the transfer, so that
        the model can override `streaming`.
        """
        for commands, is_streaming in ((self.model.device.stop, False), (self.model.device.start, True)):
            if commands and matches_transfer(commands[-1]):
                self.model.streaming = is_streaming

    def _poll_endpoint(self, endpoint: Endpoint, fifo: EndpointFifo, max_packets: int, deadline_s: float) -> int:
        """Simulate the host's polling of an IN endpoint, which removes packets from `fifo` and advances the bus clock.

        Polling ends after `max_packets` packets, at `deadline_s`, or when the device sends a zero-length packet. A
        `continuous` endpoint is polled only once.

        Returns:
            The number of data packets received.
        """
        bus_clock = self._bus_clock
        buffer = fifo.buffer
        packet_bytes = endpoint.packet_bytes
        total_packet_count = 0
        while total_packet_count < max_packets and bus_clock.now_s < deadline_s:
            start_s = bus_clock.now_s
            fifo.fill(start_s, self.model.streaming)
            ready_packet_count = int(buffer.size_bytes / packet_bytes + 1e-9)
            if ready_packet_count:
                if endpoint.continuous:
                    packet_limit = max_packets
                else:
                    packet_limit = bus_clock.estimate_packets_before(packet_bytes, deadline_s)
                packet_count = min(ready_packet_count, max_packets - total_packet_count, packet_limit)
                bus_clock.transfer_packets(packet_count, packet_bytes)
                buffer.remove(packet_count * packet_bytes, start_s, bus_clock.now_s)
                total_packet_count += packet_count
            if endpoint.continuous:  # Its transfers were already queued, so the host only collects their data.
                break
            if not ready_packet_count and endpoint.when_empty == "short":
                bus_clock.transfer_packets(1, 0)
                break
            if not ready_packet_count:  # The device responds with NAK until the next frame.
                bus_clock.advance_to(min(start_s + bus_clock.frame_s, deadline_s))
        return total_packet_count

    def _read_message(self, messages: deque[bytes], size_bytes: int, packet_bytes: int) -> bytes:
        message = messages.popleft()
        data = message[:size_bytes]
        if remainder := message[size_bytes:]:
            messages.appendleft(remainder)
        self._transfer_bytes(len(data), packet_bytes)
        return data

    def _transfer_bytes(self, size_bytes: int, packet_bytes: int) -> None:
        full_packet_count, short_packet_bytes = divmod(size_bytes, packet_bytes)
        self._bus_clock.transfer_packets(full_packet_count, packet_bytes)
        if short_packet_bytes or not full_packet_count:
            self._bus_clock.transfer_packets(1, short_packet_bytes)
        self._bus_clock.end_transfer()


_DEVICE_MODEL_GUARD = UserCodeGuard(HwctlError, "the device model failed", passthrough=(HwctlError,))


def call_device_model(function: Callable[..., Any], *arguments: object) -> Any:
    """Call `function`, which runs device model code, with `arguments`.

    An `HwctlError` propagates unchanged. Any other exception is wrapped in an `HwctlError`.

    Returns:
        The result of `function`.
    """
    with _DEVICE_MODEL_GUARD:
        return function(*arguments)
