"""One device through a run: it is started, recovers from stalls, is waited for when unplugged, and is stopped."""

from collections.abc import Callable, Iterator

from hwctl.core.errors import BackendError, HwctlError
from hwctl.domains.usb.host.channel import EndpointChannel, HostContext
from hwctl.domains.usb.host.command_sequences import run_command_sequence
from hwctl.domains.usb.host.reader import EndpointReader
from hwctl.domains.usb.host.sources import split_into_transfers
from hwctl.domains.usb.host.writers import EndpointWriter
from hwctl.domains.usb.port import CONTROL_TIMEOUT_S, Port, Stall, TransferError, Unplugged
from hwctl.domains.usb.types import Control, Device

RECONNECT_INTERVAL_S = 0.25
FAILURE_TIMEOUT_S = 3.0
"""How long an endpoint may fail at every try. An unplugged device gives plain errors until its hub notices."""
DRAIN_TIMEOUT_S = 1.0
"""How long a stopped device is given to hand over what it holds, beyond the time that full buffers would take."""


class DeviceSession:
    def __init__(self, device: Device, port: Port, connect: Callable[[Device], Port], context: HostContext) -> None:
        self.device = device
        self.port: Port | None = port
        self.channels: list[EndpointChannel] = []
        self._connect = connect
        self._clock = context.clock
        self._emit = context.emit
        self._is_started = False
        self._next_reconnect_s = 0.0
        self._last_connect_error = ""
        self._failing_since_s: dict[EndpointChannel, float] = {}

    def start(self) -> None:
        for reader in self._get_readers():
            reader.restart()
        self._is_started = True  # even half a start sequence calls for the stop sequence
        run_command_sequence(self._require_port(), self.device, "start", self.device.start)

    def transfer_quota(self, channel: EndpointChannel, packet_count: int) -> bool:
        """Move a quota, and say whether more is waiting."""
        if self.port is None:
            return False
        try:
            has_pending_data = channel.transfer_quota(self.port, packet_count)
        except TransferError as error:
            self._handle_transfer_error(self.port, channel, error)
            return False
        if self._failing_since_s and not channel.in_backoff:
            self._failing_since_s.pop(channel, None)
        return has_pending_data

    def reconnect(self) -> None:
        """Try now and then. A device that has just appeared may refuse for a moment, so nothing is fatal."""
        if self._clock() < self._next_reconnect_s:
            return
        try:
            self.port = self._connect(self.device)
            self.start()
        except HwctlError as error:
            self._close_port()
            if str(error) != self._last_connect_error:
                self._last_connect_error = str(error)
                self._emit("waiting", device=self.device.name, cause=self._last_connect_error)
        else:
            self._last_connect_error = ""
            self._mark_channels_disconnected("the device was stopped")
            self._emit("restarted", device=self.device.name)
        self._next_reconnect_s = self._clock() + RECONNECT_INTERVAL_S

    def stop(self) -> None:
        """Run the stop sequence, keep the last of the data, and release the device."""
        if self.port is None:
            return
        try:
            if self._is_started:
                try:
                    run_command_sequence(self.port, self.device, "stop", self.device.stop)
                    self._drain_in_endpoints(self.port)
                except BackendError as error:
                    self._emit("stop failed", device=self.device.name, cause=str(error))
                self._drain_continuous_endpoints(self.port)
        finally:
            self._close_port()

    def send_control_request(self, request: Control) -> bytes:
        return self._require_port().control(request)

    def write_message(self, writer: EndpointWriter, message: bytes) -> Iterator[None]:
        """Send a message a window's worth at a time, and pause between tries so that others can have the bus."""
        endpoint = writer.endpoint
        last_progress_s = self._clock()
        for transfer_data in split_into_transfers(message, endpoint):
            unsent_data = memoryview(transfer_data)
            while True:
                port = self._require_port()
                try:
                    written_bytes = writer.send(port, bytes(unsent_data[: writer.window_bytes]))
                except TransferError as error:
                    written_bytes = error.count or None
                    self._handle_transfer_error(port, writer, error)
                if written_bytes is not None:
                    self._failing_since_s.pop(writer, None)
                    unsent_data = unsent_data[written_bytes:]
                    last_progress_s = self._clock()
                    if not unsent_data:
                        break
                if self._clock() - last_progress_s > CONTROL_TIMEOUT_S:
                    raise TransferError(
                        f'endpoint "{endpoint.name}" accepted no data for {CONTROL_TIMEOUT_S:g} s, '
                        f"at offset {writer.offset}"
                    )
                yield

    def _require_port(self) -> Port:
        if self.port is None:
            raise Unplugged(f'the device "{self.device.name}" is not connected')
        return self.port

    def _get_readers(self) -> list[EndpointReader]:
        return [channel for channel in self.channels if isinstance(channel, EndpointReader)]

    def _drain_in_endpoints(self, port: Port) -> None:
        """A device with no stop sequence would never run dry, and so has no tail."""
        readers = self._get_readers() if self.device.stop else []
        deadline_s = self._clock() + DRAIN_TIMEOUT_S + sum(reader.drain_time_s for reader in readers)
        while readers and self._clock() < deadline_s:
            readers = [reader for reader in readers if reader.read_remaining_data(port)]
        for reader in readers:
            reader.report_possible_loss("the device still had data after its stop sequence")

    def _drain_continuous_endpoints(self, port: Port) -> None:
        port.settle()
        for reader in self._get_readers():
            if reader.endpoint.continuous:
                reader.read_remaining_data(port)

    def _handle_transfer_error(self, port: Port, channel: EndpointChannel, error: TransferError) -> None:
        try:
            port.clear_halt(channel.endpoint)
        except TransferError as clear_halt_error:
            if isinstance(clear_halt_error, Unplugged):
                error = clear_halt_error
        if isinstance(error, Unplugged):
            self._handle_disconnect(port)
            return
        endpoint_name = channel.endpoint.name
        now_s = self._clock()
        if channel not in self._failing_since_s:
            self._emit("stall" if isinstance(error, Stall) else "error", endpoint=endpoint_name, offset=channel.offset)
        if isinstance(channel, EndpointReader):
            channel.report_possible_loss(str(error))
        if now_s - self._failing_since_s.setdefault(channel, now_s) > FAILURE_TIMEOUT_S:
            raise BackendError(
                f'endpoint "{endpoint_name}" has failed for {FAILURE_TIMEOUT_S:g} s, '
                f"at offset {channel.offset}: {error}"
            )

    def _handle_disconnect(self, port: Port) -> None:
        self._emit("unplugged", device=self.device.name)
        self._drain_continuous_endpoints(port)
        self._mark_channels_disconnected("the device was unplugged")
        self._failing_since_s.clear()
        self._close_port()
        self._next_reconnect_s = self._clock() + RECONNECT_INTERVAL_S

    def _mark_channels_disconnected(self, cause: str) -> None:
        for channel in self.channels:
            if channel.endpoint.is_in or channel.offset:  # the device may not have used all that it accepted
                channel.report_possible_loss(cause)
                channel.was_disconnected = True

    def _close_port(self) -> None:
        port = self.port
        self.port = None
        self._is_started = False
        if port is not None:
            port.close()
