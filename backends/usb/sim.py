"""The `sim` backend of the USB domain: a frame-accurate simulated bus."""

from collections import deque
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, override

from msgspec import Meta

from hwctl.backends.usb.bus_clock import BusClock
from hwctl.backends.usb.fifo import EndpointFifo
from hwctl.backends.usb.model import DeviceModel
from hwctl.backends.usb.sim_device import SimDevice, call_device_model
from hwctl.core import options
from hwctl.core.errors import InputError, check_known
from hwctl.core.support.imports import import_object
from hwctl.domains.usb.backend import UsbHost
from hwctl.domains.usb.host.endpoint_buffer import EndpointBuffer
from hwctl.domains.usb.metrics import UsbTally
from hwctl.domains.usb.port import Port, Unplugged
from hwctl.domains.usb.scenario import check_fault
from hwctl.domains.usb.types import Device, Endpoint, Fault, Observation

QUEUED_TRANSFER_CAPACITY_S = 1.0
"""The capacity of a continuous endpoint's queued transfers, in seconds of data. It is added to the device's buffer."""


class _FaultEvent(NamedTuple):
    """A scheduled endpoint stall, device unplug or device plug-in. `target_name` names the endpoint or device."""

    time_s: float
    target_name: str
    event_type: Literal["stall", "unplug", "plug in"]


class SimHost(UsbHost):
    """The USB domain's `sim` backend, which simulates the devices and the timing of each bus frame."""

    class Options(options.Options, frozen=True):
        """A USB rig's `[backend.sim]` table."""

        models: dict[str, object] = {}
        """The model of each device, by device name: a subclass of `DeviceModel`, `file.py:Class` or `module:Class`."""
        call_s: options.Seconds | None = None
        """The simulated overhead of a transfer. The default is `system.call_s`, with which windows are planned."""
        pause_s: options.Seconds = 0.0
        """The host's processing time between two windows."""
        pace: Annotated[float, Meta(ge=0.01, le=10, description="a factor from 0.01 to 10")] = 1.0
        """The bus's packet rate as a multiple of the specification's."""
        whole_frames: bool = False
        """Whether transfers are frame-aligned, as on a controller that reports completions only at a frame's end."""

    options: Options

    def get_model(self, device: str) -> DeviceModel:
        """Return the current model of a device, so that a test can inspect or change it.

        Args:
            device: The device's name in the rig.

        Returns:
            The instance that was created when the device was last plugged in.

        Raises:
            KeyError: The rig has no device with that name.
        """
        return self._devices[device].model

    @override
    def _open(self) -> None:
        self._bus_clock = BusClock(self.frame_budget, self.options.pace, self.options.whole_frames)
        self._model_classes = dict.fromkeys((device.name for device in self.bus.devices), DeviceModel)
        for device_name, model_spec in self.options.models.items():
            self._model_classes[device_name] = self._load_model_class(device_name, model_spec)
        self._fifos = {endpoint.name: self._create_fifo(endpoint) for endpoint in self.bus.endpoints if endpoint.is_in}
        self._devices = {device.name: self._create_device(device) for device in self.bus.devices}
        self._fault_events = deque(sorted(event for fault in self.rig.faults for event in _list_fault_events(fault)))

    @override
    def _check_fault(self, fault: Fault) -> None:
        check_fault("inject()", fault, self.bus)

    @override
    def _inject_fault(self, fault: Fault) -> None:
        self._fault_events = deque(sorted([*self._fault_events, *_list_fault_events(fault)]))

    @override
    def _connect(self, device: Device) -> Port:
        if not self._devices[device.name].is_plugged_in:
            raise Unplugged(f"no device {device.selector} is attached")
        return self._devices[device.name]

    @override
    def _advance(self) -> tuple[Observation, float, UsbTally]:
        while self._fault_events and self._fault_events[0].time_s <= self._bus_clock.now_s:
            self._apply_fault_event(self._fault_events.popleft())
        self._bus_clock.advance_to(self._bus_clock.now_s + self.options.pause_s)
        return super()._advance()

    @override
    def _drain(self) -> UsbTally:
        for device in self._devices.values():
            device.fill_fifos()
        return super()._drain()

    @override
    def _clock(self) -> float:
        return self._bus_clock.now_s

    @override
    def _wait_until(self, time_s: float) -> None:
        self._bus_clock.advance_to(time_s)

    @override
    def _get_device_buffers(self) -> Mapping[str, EndpointBuffer]:
        return {endpoint_name: fifo.buffer for endpoint_name, fifo in self._fifos.items()}

    @override
    def _is_payload_ignored(self, endpoint: Endpoint) -> bool:
        return not any(device.model.listens for device in self._devices.values())

    def _apply_fault_event(self, event: _FaultEvent) -> None:
        target_name = event.target_name
        if event.event_type == "stall":
            for device in self.bus.devices:
                if any(endpoint.name == target_name for endpoint in device.endpoints):
                    self._devices[device.name].halted_endpoints.add(target_name)
            return
        previous_device = self._devices[target_name]
        previous_device.is_plugged_in = False
        if event.event_type == "plug in":
            previous_device.fill_fifos()
            self._devices[target_name] = self._create_device(previous_device.model.device)

    def _create_device(self, device: Device) -> SimDevice:
        """Create a simulated device in its power-on state, with a new model and empty FIFOs."""
        fifos = {endpoint.name: self._fifos[endpoint.name] for endpoint in device.endpoints if endpoint.is_in}
        for fifo in fifos.values():
            fifo.restart()
        call_s = self.bus.call_s if self.options.call_s is None else self.options.call_s
        model = call_device_model(self._model_classes[device.name], device)
        return SimDevice(model, fifos, self._bus_clock, call_s)

    def _create_fifo(self, endpoint: Endpoint) -> EndpointFifo:
        buffer = EndpointBuffer(endpoint, self.frame_budget)
        if endpoint.continuous:
            buffer.capacity_bytes += QUEUED_TRANSFER_CAPACITY_S * (endpoint.rate_bytes_per_s or 0)
        return EndpointFifo(endpoint, buffer, self._create_burst_generator(endpoint))

    def _load_model_class(self, device_name: str, model_spec: object) -> type[DeviceModel]:
        error_prefix = f"{self.rig.path}: backend.sim.models"
        check_known(error_prefix, "device", device_name, self._model_classes)
        model_class = import_object(model_spec, self.rig.path.parent) if isinstance(model_spec, str) else model_spec
        if not isinstance(model_class, type) or not issubclass(model_class, DeviceModel):
            raise InputError(f"{error_prefix}.{device_name} must be a subclass of hwctl.backends.usb.model.DeviceModel")
        return model_class


def _list_fault_events(fault: Fault) -> list[_FaultEvent]:
    target_name = fault.stall or fault.unplug or ""
    events = [_FaultEvent(fault.at_s, target_name, "stall" if fault.stall else "unplug")]
    if fault.for_s:
        events.append(_FaultEvent(fault.at_s + fault.for_s, target_name, "plug in"))
    return events
