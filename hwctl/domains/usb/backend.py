"""The abstract USB backend, which turns an agent's actions into transfers on the simulator and on a real bus alike."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, override

from hwctl.core.backend import Backend
from hwctl.core.config.rig import Rig
from hwctl.core.errors import BackendError, InputError, collect_errors, format_suggestion
from hwctl.core.options import convert
from hwctl.core.seeds import Seeds
from hwctl.core.support.signals import SignalDeferringLock
from hwctl.core.workload import Workload
from hwctl.domains.usb.demand import BurstGenerator
from hwctl.domains.usb.frames import FrameBudget
from hwctl.domains.usb.host.channel import EndpointChannel, HostContext
from hwctl.domains.usb.host.endpoint_buffer import EndpointBuffer
from hwctl.domains.usb.host.metrics_collector import UsbMetricsCollector
from hwctl.domains.usb.host.quotas import QuotaConverter
from hwctl.domains.usb.host.reader import EndpointReader
from hwctl.domains.usb.host.session import DeviceSession
from hwctl.domains.usb.host.sinks import SinkFailed
from hwctl.domains.usb.host.window_scheduler import WindowScheduler
from hwctl.domains.usb.host.writers import EndpointWriter, GeneratedWriter, SourceWriter
from hwctl.domains.usb.metrics import TransferTimer, UsbTally
from hwctl.domains.usb.pipes import Pipes
from hwctl.domains.usb.port import Port
from hwctl.domains.usb.types import Bus, Control, Device, Endpoint, EndpointWorkload, Mix, Observation

FIRST_DATA_TIMEOUT_S = 3.0
"""The time at which a device that has a sink, and has sent no data, gets the event `silent`."""
_SATURATING_RATE_BYTES_PER_S = 1e12
"""The generated rate of an endpoint that declares none. It keeps the endpoint's buffer full."""


class UsbHost(Backend[Observation, Mix]):
    """The base class of the USB backends.

    One step lasts a fixed number of USB frames, called a window. The agent's action sets how much each endpoint may
    transfer in that window.

    A subclass supplies a clock (`_clock`, `_wait_until` and optionally `_start_clock`) and access to the bus (`_open`
    and `_connect`).

    Args:
        rig: A rig of the `usb` domain.
        options: The backend's settings from the rig, as an instance of the subclass's `Options` class.
        workload: A `Pipes` with the destinations of IN data and the sources of OUT data. The default uses the files
            that the rig's `[workload]` table names.

    Raises:
        InputError: `workload` is not a `Pipes`.
    """

    workload: Pipes
    """The sinks and sources of the run."""

    def __init__(self, rig: Rig, options: Any, workload: Workload | None = None) -> None:
        if workload is not None and not isinstance(workload, Pipes):
            raise InputError(f"a USB workload must be an hwctl.domains.usb.Pipes; got {type(workload).__name__}")
        super().__init__(rig, options, workload or Pipes.from_rig(rig))
        self.bus: Bus = rig.system
        """The rig's `[system]` table."""
        self.frame_budget = FrameBudget(self.bus)
        """The bus time that is available in each frame and window."""
        self._quota_converter = QuotaConverter(self.frame_budget)
        self._sessions: list[DeviceSession] = []
        self._resources = ExitStack()
        self._lock = SignalDeferringLock()  # Other threads may call control() and write().

    @property
    @override
    def last_scheduled_change_s(self) -> float:
        return float(max((fault.at_s + (fault.for_s or 0) for fault in self.rig.faults), default=0))

    def control(
        self,
        request_type: int,
        request: int,
        value: int = 0,
        index: int = 0,
        data_or_length: bytes | int | None = None,
        *,
        device: str | None = None,
    ) -> bytes:
        """Perform a control transfer, waiting first for any bulk transfers of the current step to finish.

        Any thread may call this.

        Args:
            request_type: The setup packet's `bmRequestType`. Bit 7 is set for a device-to-host (IN) request.
            request: The setup packet's `bRequest`.
            value: The setup packet's `wValue`; 0 by default.
            index: The setup packet's `wIndex`; 0 by default.
            data_or_length: The data of an OUT request, or the maximum number of bytes that an IN request reads. By
                default, there is no data stage.
            device: The device's name in the rig. It is required if the rig has several devices.

        Returns:
            The data that an IN request read, or empty bytes for an OUT request.

        Raises:
            InputError: `device` is unknown, a field is out of range, or `data_or_length` does not match the direction.
            Stall: The device rejected the request.
            BackendError: The backend is not running, the device is disconnected, or the transfer failed.
            HwctlError: On the simulator, the device model raised an exception.
        """
        request_fields: dict[str, Any] = {
            "request_type": request_type,
            "request": request,
            "value": value,
            "index": index,
        }
        if isinstance(data_or_length, int):
            request_fields["length"] = data_or_length
        elif data_or_length is not None:
            request_fields["data"] = _convert_to_bytes(data_or_length).hex()
        self._check_running()
        sessions_by_device = {session.device.name: session for session in self._sessions}
        if device is None and len(sessions_by_device) == 1:
            [device] = sessions_by_device
        if device not in sessions_by_device:
            raise InputError(f"control() got device={device!r}; {format_suggestion(device or '', sessions_by_device)}")
        with self._lock:
            return sessions_by_device[device].send_control_request(convert(request_fields, Control, "control()"))

    def write(self, endpoint: str, message: bytes) -> None:
        """Send one message to a bulk OUT endpoint, and block until the device has accepted all of it.

        The other endpoints keep streaming during the wait. Any thread may call this.

        Args:
            endpoint: The name of a bulk OUT endpoint. The endpoint must have no source in the workload, and no
                generated traffic.
            message: The data to send.

        Raises:
            InputError: `endpoint` does not meet these conditions, or `message` is not bytes-like.
            BackendError: The backend is not running, the device is disconnected, the endpoint has failed for 3 s, or it
                has accepted no data for 5 s.
            HwctlError: On the simulator, the device model raised an exception.
        """
        self._check_running()
        idle_writers = {
            channel.endpoint.name: (session, channel)
            for session, channel in self._window_scheduler.endpoint_channels
            if type(channel) is EndpointWriter
        }
        if endpoint not in idle_writers:
            suggestion = format_suggestion(endpoint, idle_writers)
            raise InputError(f'"{endpoint}" is not an OUT endpoint without a source or generated data; {suggestion}')
        session, writer = idle_writers[endpoint]
        with self._lock:
            for _ in session.write_message(writer, _convert_to_bytes(message)):
                with suppress(SinkFailed):  # The next step reports the failure.
                    self._window_scheduler.run_window(self._quotas, self._clock())

    @override
    def diagnose(self) -> list[str]:
        error_messages: list[str] = []
        with collect_errors(error_messages):
            self.workload.validate(self.frame_budget, self.rig.path, "replace", is_simulated=not self.real)
        return error_messages

    @override
    def make_safe(self) -> None:
        """Send each started device the rig's `stop` commands, and release all devices. A later step restarts them."""
        with self._lock, ExitStack() as stop_callbacks:
            for session in self._sessions:
                stop_callbacks.callback(session.stop)

    @override
    def _start(self, seeds: Seeds) -> Observation:
        output_mode = self.context.output_mode
        self.workload.validate(self.frame_budget, self.rig.path, output_mode, is_simulated=not self.real)
        self._workload_seed = seeds.workload
        self._sessions = []
        transfer_timer = TransferTimer(self.frame_budget.timing.frame_s)
        context = HostContext(self.frame_budget, self._clock, self._emit_event_now, transfer_timer)
        self._resources.enter_context(self._lock.install_handlers())
        self._open()
        self._resources.callback(self.make_safe)
        for device in self.bus.devices:
            self._sessions.append(DeviceSession(device, self._connect(device), self._connect, context))
        self.workload.open(self.frame_budget, output_mode, self.real, self._resources)
        self._resources.callback(self.make_safe)  # Registered again, so that the devices stop before the sinks close.
        for session in self._sessions:
            session.channels = [self._create_channel(endpoint, context) for endpoint in session.device.endpoints]
        self._window_scheduler = WindowScheduler(self.bus, self._sessions, context)
        channels = [channel for _, channel in self._window_scheduler.endpoint_channels]
        self._metrics_collector = UsbMetricsCollector(context, channels, self._get_device_buffers())
        self._apply([])
        self._start_clock()
        for session in self._sessions:
            session.start()
        self.workload.activate_sinks()
        if not self.real and output_mode != "discard":
            for endpoint_name, capture_path in self.workload.capture_paths.items():
                self._emit_event_now("capturing simulated data", endpoint=endpoint_name, file=str(capture_path))
        self._resources.callback(self._report_unsent_data)
        observation, _ = self._observe()
        return observation

    @override
    def _apply(self, action: Mix | None) -> Mix:
        if action is not None:
            self._quotas = self._quota_converter.to_quotas(action)
            self._mix = self._quota_converter.to_mix(self._quotas)
        return self._mix

    @override
    def _advance(self) -> tuple[Observation, float, UsbTally]:
        # The window starts at the end of the previous one, so it includes the agent's decision time.
        start_s = self.time_s
        end_s = start_s + self.frame_budget.window_s
        pause_s = self._clock() - start_s
        try:
            with self._lock:
                self.workload.raise_if_sink_failed()
                is_bus_busy = self._window_scheduler.run_window(self._quotas, end_s)
        except SinkFailed:
            self.close()
            raise
        if not is_bus_busy:
            self._wait_until(end_s)
        with self._lock:
            self.time_s = self._clock()
            if start_s < FIRST_DATA_TIMEOUT_S <= self.time_s:
                self._report_silent_devices()
            observation, reward = self._observe()
            return observation, reward, self._metrics_collector.collect(self.time_s, pause_s)

    def _observe(self) -> tuple[Observation, float]:
        connected_flags = [session.port is not None for session, _ in self._window_scheduler.endpoint_channels]
        return self._metrics_collector.observe(self._clock(), connected_flags, self._mix)

    @override
    def _drain(self) -> UsbTally:
        end_s = self._clock()
        if self.time_s < FIRST_DATA_TIMEOUT_S:
            self._report_silent_devices()
        for session, channel in self._window_scheduler.endpoint_channels:
            endpoint_name = channel.endpoint.name
            if session.port is None and self.workload.has_pipe(endpoint_name) and self.context.output_mode != "discard":
                raise BackendError(
                    f'the device "{session.device.name}" did not reconnect; '
                    f'"{endpoint_name}" ends at offset {channel.offset}'
                )
        self.make_safe()
        if any(device.stop for device in self.bus.devices):  # Draining them after the stop sequence took bus time.
            end_s = self._clock()
        return self._metrics_collector.collect(end_s, is_final=True)

    def _report_silent_devices(self) -> None:
        for session in self._sessions:
            readers = [channel for channel in session.channels if channel.endpoint.is_in]
            has_sink = any(self.workload.has_pipe(reader.endpoint.name) for reader in readers)
            has_sent_data = any(reader.offset for reader in readers)
            if has_sink and not has_sent_data:
                self._emit_event_now("silent", device=session.device.name, hint="does it need a start sequence?")

    def _report_unsent_data(self) -> None:
        for _, channel in self._window_scheduler.endpoint_channels:
            if isinstance(channel, SourceWriter) and not channel.source.exhausted:
                self._emit_event_now("unsent", endpoint=channel.endpoint.name, offset=channel.offset)

    def _emit_event_now(self, event_type: str, **details: object) -> None:
        self.emit_event(self._clock(), event_type, **details)

    @override
    def _stop(self) -> None:
        self._resources.close()

    def _check_running(self) -> None:
        if not self._running:
            raise BackendError("the backend is not running; call reset() first")

    def _create_channel(self, endpoint: Endpoint, context: HostContext) -> EndpointChannel:
        if endpoint.is_in:
            return EndpointReader(endpoint, context, self.workload.sinks.get(endpoint.name))
        if endpoint.name in self.workload.sources:
            return SourceWriter(endpoint, context, self.workload.sources[endpoint.name])
        if self._should_generate_data(endpoint):
            burst_generator = self._create_burst_generator(endpoint)
            return GeneratedWriter(endpoint, context, burst_generator, self._is_payload_ignored(endpoint))
        return EndpointWriter(endpoint, context)

    def _create_burst_generator(self, endpoint: Endpoint) -> BurstGenerator:
        endpoint_workload = self.rig.workload.get(endpoint.name, EndpointWorkload())
        rate_bytes_per_s = endpoint.rate_bytes_per_s or _SATURATING_RATE_BYTES_PER_S
        return BurstGenerator(endpoint_workload, rate_bytes_per_s, f"{self._workload_seed} {endpoint.name}")

    def _get_device_buffers(self) -> Mapping[str, EndpointBuffer]:
        """Return each IN endpoint's device-side buffer, by endpoint name, so that metrics can count losses exactly.

        The default returns an empty mapping, because a real device's buffers are inaccessible. A simulator overrides
        it.
        """
        return {}

    def _is_payload_ignored(self, endpoint: Endpoint) -> bool:
        """Return whether the device ignores the content of the data that it receives on `endpoint`.

        The default returns False. An override returns True to let the host send zeros as the generated data.

        Args:
            endpoint: An OUT endpoint that receives generated traffic.
        """
        return False

    def _should_generate_data(self, endpoint: Endpoint) -> bool:
        """Return whether the host sends synthetic traffic to `endpoint`.

        The default returns True if the endpoint declares `rate_bytes_per_s` or has a `[workload.ENDPOINT]` table. A
        subclass overrides this method to apply another rule.

        Args:
            endpoint: An OUT endpoint that has no source in the workload.
        """
        return endpoint.rate_bytes_per_s is not None or endpoint.name in self.rig.workload

    @abstractmethod
    def _open(self) -> None:
        """Prepare the bus for a run, and register any cleanup on the `ExitStack` `self._resources`.

        Raises:
            HwctlError: The rig cannot run on this backend.
        """

    @abstractmethod
    def _connect(self, device: Device) -> Port:
        """Find a device and claim its interfaces, at the start of a run and again after each disconnect.

        Args:
            device: The rig's description of the device.

        Returns:
            An open port, which the host closes.

        Raises:
            HwctlError: The device is absent or cannot be claimed. The message should give the fix.
        """

    def _start_clock(self) -> None:
        """Start the run's clock, after the devices connect and before their `start` commands are sent.

        The default does nothing. An override must make `_clock` count from zero at this call.
        """

    @abstractmethod
    def _clock(self) -> float:
        """Read the backend's monotonic clock.

        Returns:
            The time in seconds since the start of the run.
        """

    @abstractmethod
    def _wait_until(self, time_s: float) -> None:
        """Leave the bus idle until the clock reaches `time_s`.

        Args:
            time_s: The end of the wait, in seconds since the start of the run. It may be earlier than `_clock()`.
        """


def _convert_to_bytes(data: Any) -> bytes:
    with suppress(TypeError, ValueError):
        if not isinstance(data, int):
            return bytes(data)
    raise InputError(f"the data is {data!r:.40}; expected bytes")
