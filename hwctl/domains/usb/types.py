"""The data types of the USB domain: the rig's tables, the observation and the action."""

from typing import Annotated, Literal, override

from msgspec import Meta, Struct

from hwctl.core.options import Fraction, Options, PositiveSeconds, Seconds

Name = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f]{1,80}\Z", description="a name of up to 80 characters")]
Uint8 = Annotated[int, Meta(ge=0, le=0xFF, description="a number from 0 to 0xff")]
Uint16 = Annotated[int, Meta(ge=0, le=0xFFFF, description="a number from 0 to 0xffff")]
HexString = Annotated[
    str, Meta(pattern=r"^ *([0-9a-fA-F]{2} *)*\Z", description='bytes in hexadecimal, such as "01 ff"')
]
ByteCount = Annotated[int, Meta(ge=1, le=2**40, description="a number of bytes, at least 1")]
Speed = Literal["full", "high", "super"]


class Control(Options, frozen=True, omit_defaults=True):
    """A USB control request.

    If bit 7 of `request_type` is set, it is an IN request, which reads up to `length` bytes. Otherwise it is an OUT
    request, which writes `data`.

    Raises:
        ValueError: An IN request has `data`, or an OUT request has a `length`.
    """

    request_type: Uint8
    """The setup packet's `bmRequestType`."""
    request: Uint8
    """The setup packet's `bRequest`."""
    value: Uint16 = 0
    """The setup packet's `wValue`."""
    index: Uint16 = 0
    """The setup packet's `wIndex`."""
    data: HexString = ""
    """The data stage of an OUT request in hexadecimal, such as `"01 ff"`."""
    length: Uint16 = 0
    """The maximum number of bytes that an IN request reads (`wLength`)."""

    @property
    def is_in(self) -> bool:
        """Whether the direction of the data stage is device-to-host."""
        return self.request_type >= 0x80

    @property
    def setup(self) -> tuple[int, int, int, int]:
        """The setup packet's fields `(request_type, request, value, index)`."""
        return self.request_type, self.request, self.value, self.index

    @property
    def payload(self) -> bytes:
        """The bytes that `data` encodes."""
        return bytes.fromhex(self.data)

    def __post_init__(self) -> None:
        if (self.is_in and self.data) or (not self.is_in and self.length):
            raise ValueError("a request_type from 0x80 up reads `length` bytes, and a lower one writes `data`")


class Command(Control, frozen=True):
    """One command of a device's `start` or `stop` sequence.

    If `endpoint` is set, the command writes `data` to that bulk OUT endpoint. Otherwise it is a control request.
    """

    request_type: Uint8 = 0x40
    """The setup packet's `bmRequestType`. The default is a vendor request, host-to-device, addressed to the device."""
    request: Uint8 | None = None  # type: ignore[assignment]
    """The setup packet's `bRequest`, or None for a bulk OUT message."""
    endpoint: Name | None = None
    """The name of the OUT endpoint that receives `data`, or None for a control request."""

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.request is None) == (self.endpoint is None):
            raise ValueError("give either a request, or an endpoint and data")


class CounterFormat(Options, frozen=True):
    """The layout of a stream that consists of blocks, each of which starts with an incrementing sequence number."""

    size_bytes: Literal[1, 2, 4, 8] = 4
    """The width of the sequence number."""
    block_bytes: Annotated[int, Meta(ge=1, le=2**20, description="a number of bytes, up to 1 MiB")] | None = None
    """The size of a block, including its sequence number. By default, a block is only the sequence number."""
    byte_order: Literal["little", "big"] = "little"
    """The byte order of the sequence number."""

    def __post_init__(self) -> None:
        if self.block_bytes and self.block_bytes < self.size_bytes:
            raise ValueError("block_bytes is less than size_bytes")


class Endpoint(Options, frozen=True):
    """A bulk endpoint as a rig declares it: its address, packet size, data rate, deadline and scheduling weight."""

    name: Name
    """The name, unique on the bus, by which mixes, workloads and metrics refer to the endpoint."""
    address: Uint8
    """The `bEndpointAddress`: 0x01 to 0x0f for OUT, or 0x81 to 0x8f for IN."""
    packet_bytes: Literal[8, 16, 32, 64, 512, 1024]
    """The `wMaxPacketSize`."""
    alternate: Uint8 = 0
    """The alternate setting of the endpoint's interface."""
    rate_bytes_per_s: Annotated[float, Meta(ge=1, le=1e10, description="bytes per second, at least 1")] | None = None
    """The data rate during a burst. If it is None, the endpoint is assumed to wait for the host and lose no data."""
    buffer_bytes: ByteCount | None = None
    """The capacity of the device's buffer, or of the host's for generated OUT data. The default is 1 s of data."""
    weight: Annotated[float, Meta(ge=1e-6, le=1e6, description="a number above zero")] = 1.0
    """The cost of one late or dropped byte, relative to the other endpoints."""
    deadline_s: PositiveSeconds = 0.1
    """The age at which an untransferred byte becomes late."""
    min_share: Fraction = 0.01
    """The fraction of the schedulable bus time that the endpoint is offered, regardless of the mix."""
    when_empty: Literal["nak", "short"] = "nak"
    """The simulated device's response to a read when it has no data: NAK, or a short packet that ends the transfer."""
    continuous: bool = False
    """Whether the host keeps transfers queued on this IN endpoint at all times, outside the mix."""
    zlp: bool = False
    """Whether an OUT message whose last packet is full is terminated by a zero-length packet."""
    counter: CounterFormat | None = None
    """The format of the stream's sequence numbers, or None if it has none."""

    @property
    def is_in(self) -> bool:
        """Whether the endpoint's direction is IN (device-to-host)."""
        return self.address >= 0x80


class Device(Options, frozen=True, kw_only=True):
    """A USB device: how to identify, start and stop it, and which of its bulk endpoints to use."""

    id: Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{4}:[0-9a-fA-F]{4}\Z", description='VID:PID, such as "1209:0001"')]
    """The vendor and product IDs in hexadecimal, as `VID:PID`."""
    name: str = ""
    """The name by which messages, events and faults refer to the device. In a loaded rig, it defaults to `id`."""
    serial: str | None = None
    """The serial number, to select among devices with the same `id`."""
    port: Annotated[str, Meta(pattern=r"^\d+-\d+(\.\d+)*\Z", description='bus-port, such as "1-2.4"')] | None = None
    """The bus number and port path, such as `"1-2.4"`, to select among devices with the same `id`."""
    configuration: Uint8 | None = None
    """The `bConfigurationValue` to set during a run. By default, the active configuration is kept."""
    detach_driver: bool = False
    """Whether a kernel driver may be detached from the device during a run."""
    start: list[Command] = []
    """The commands that start the device, which are sent at the start of a run and after each reconnect."""
    stop: list[Command] = []
    """The commands that stop the device, which are sent before it is released."""
    endpoints: Annotated[list[Endpoint], Meta(min_length=1, max_length=30)]
    """The bulk endpoints to use."""

    @property
    def selector(self) -> str:
        """The criteria that identify the device, as text such as `1209:0001 with serial A1 at port 1-2`."""
        selector_text = self.id
        if self.serial:
            selector_text += f" with serial {self.serial}"
        if self.port:
            selector_text += f" at port {self.port}"
        return selector_text


class Bus(Options, frozen=True, kw_only=True):
    """A rig's `[system]` table: one bus and the devices that share it."""

    speed: Speed = "full"
    """The speed of every device on the bus."""
    window_frames: Annotated[int, Meta(ge=1, le=8000, description="an integer from 1 to 8000")] | None = None
    """The number of frames (microframes above full speed) in one step. The default is as many as last 8 ms."""
    reserved: Annotated[float, Meta(ge=0, le=0.9, description="a fraction from 0 to 0.9")] = 0.0
    """The fraction of each frame that periodic (isochronous and interrupt) transfers use."""
    call_s: Seconds = 1e-4
    """The bus time that is lost to software overhead for each transfer."""
    hand_on: bool = True
    """Whether bus time that a window's quotas leave unused is redistributed to the endpoints with pending data."""
    devices: Annotated[list[Device], Meta(min_length=1, max_length=127)]
    """The devices on the bus."""

    @property
    def endpoints(self) -> list[Endpoint]:
        """The endpoints of all devices, in the rig's order."""
        return [endpoint for device in self.devices for endpoint in device.endpoints]


class EndpointWorkload(Options, frozen=True):
    """A rig's `[workload.ENDPOINT]` table: the endpoint's capture or source file, and its generated traffic."""

    file: str | None = None
    """The capture file of an IN endpoint, or the file to send to an OUT endpoint."""
    duty: Fraction = 1.0
    """The duty cycle of generated data: the fraction of the time that is spent in bursts."""
    burst_s: Annotated[float, Meta(ge=1e-4, le=1e9, description="seconds, at least 0.0001")] = 0.05
    """The mean duration of a burst."""
    scale: Annotated[float, Meta(ge=1e-6, le=1e3, description="a factor above zero")] = 1.0
    """The generated rate as a multiple of the endpoint's declared `rate_bytes_per_s`."""


class Fault(Options, frozen=True, kw_only=True):
    """An injected fault: an endpoint stalls, or a device is unplugged."""

    stall: Name | None = None
    """The name of the endpoint that stalls."""
    unplug: Name | None = None
    """The name of the device that is unplugged."""
    at_s: Seconds
    """The time of the fault, in seconds since the start of the run."""
    for_s: PositiveSeconds | None = None
    """The delay after which an unplugged device is plugged in again. By default, it stays unplugged."""

    def __post_init__(self) -> None:
        if (self.stall is None) == (self.unplug is None) or (self.stall and self.for_s):
            raise ValueError("give either stall = ENDPOINT, or unplug = DEVICE with an optional for_s")


Mix = list[tuple[str, float]]
"""The action: pairs of an endpoint name and its transactions per frame, in the order in which they are served."""
QueueSegment = tuple[float, float, float]
"""Queued bytes that were produced at a constant rate: `(first_age_s, last_age_s, size_bytes)`.

The ages are those of the segment's first and last byte.
"""


class Observation(Struct, frozen=True):
    """The endpoints' queues, data rates and transferred bytes at the end of a step.

    Each list except `mix` is in the order of `Bus.endpoints`. The host cannot see a device's buffer, so `queue`,
    `overdue_bytes` and `rate_bytes_per_s` are estimates for IN endpoints.
    """

    up: list[bool]
    """Whether each endpoint's device is connected."""
    queue: list[list[QueueSegment]]
    """Each endpoint's queued data, oldest first, as tuples of the first byte's age, the last byte's age (both in
    seconds) and the number of bytes."""
    overdue_bytes: list[float]
    """The number of bytes in each queue that are past their deadline."""
    rate_bytes_per_s: list[float]
    """The rate at which data is entering each queue."""
    moved_bytes: list[int]
    """The number of bytes that each endpoint transferred in the last window."""
    mix: Mix
    """The active mix, after the minimum shares have been applied."""
