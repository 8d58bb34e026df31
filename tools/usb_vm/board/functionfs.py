"""The control endpoint of a FunctionFS gadget, as <linux/usb/functionfs.h> defines it."""

import errno
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from board.descriptors import Endpoint

DESCRIPTORS_MAGIC = 3
STRINGS_MAGIC = 2
HAS_FULL_SPEED_DESCRIPTORS = 1
HAS_HIGH_SPEED_DESCRIPTORS = 2
ALL_CONTROL_RECIPIENTS = 64
DEVICE_TO_HOST = 0x80
HEADER_STRUCT = struct.Struct("<2I")
EVENT_STRUCT = struct.Struct("<BBHHHB3x")


class EventType(IntEnum):
    """The values of `enum usb_functionfs_event_type`."""

    BIND = 0
    UNBIND = 1
    ENABLE = 2
    DISABLE = 3
    SETUP = 4
    SUSPEND = 5
    RESUME = 6


class SetupPacket(NamedTuple):
    """The fields `bmRequestType`, `bRequest`, `wValue` and `wLength` of a control request."""

    request_type: int
    request: int
    value: int
    length: int


class GadgetFunction:
    """The device side of a USB interface, implemented in user space with Linux's FunctionFS.

    The constructor registers the descriptors with the kernel. The methods read and answer the control requests on
    endpoint zero, and open the other endpoints.

    Args:
        mount_point: The directory at which the FunctionFS instance is mounted.
        full_speed_descriptors: The interface and endpoint descriptors for full speed.
        high_speed_descriptors: The interface and endpoint descriptors for high speed.
    """

    def __init__(
        self, mount_point: str, full_speed_descriptors: list[bytes], high_speed_descriptors: list[bytes]
    ) -> None:
        self._mount_point = mount_point
        self._control_fd = os.open(f"{mount_point}/ep0", os.O_RDWR)
        flags = HAS_FULL_SPEED_DESCRIPTORS | HAS_HIGH_SPEED_DESCRIPTORS | ALL_CONTROL_RECIPIENTS
        flags_and_counts = struct.pack("<3I", flags, len(full_speed_descriptors), len(high_speed_descriptors))
        descriptors = b"".join(full_speed_descriptors + high_speed_descriptors)
        self._write_section(DESCRIPTORS_MAGIC, flags_and_counts + descriptors)
        self._write_section(STRINGS_MAGIC, struct.pack("<2I", 0, 0))

    def fileno(self) -> int:
        """Return the file descriptor of endpoint zero, which is readable when an event is pending."""
        return self._control_fd

    def open_endpoints(self, endpoints: Iterable[Endpoint]) -> dict[Endpoint, int]:
        """Open `endpoints`, which must be in the order of their descriptors, and return their file descriptors."""
        # Without O_NONBLOCK, a transfer on a disabled endpoint would block until the next configuration.
        return {
            endpoint: os.open(f"{self._mount_point}/ep{endpoint_number}", os.O_RDWR | os.O_NONBLOCK)
            for endpoint_number, endpoint in enumerate(endpoints, start=1)
        }

    def read_event(self) -> SetupPacket | EventType | None:
        """Read and return the next event from endpoint zero.

        The result is a `SetupPacket` for a control request, and an `EventType` for any other event. It is None if the
        read fails with `EIDRM`, which means that the host cancelled its request.
        """
        try:
            event_data = os.read(self._control_fd, EVENT_STRUCT.size)
        except OSError as error:
            if error.errno == errno.EIDRM:
                return None
            raise
        request_type, request_code, value, _, length, event_type = EVENT_STRUCT.unpack(event_data)
        if event_type == EventType.SETUP:
            return SetupPacket(request_type, request_code, value, length)
        return EventType(event_type)

    def send_response(self, request: SetupPacket, response: bytes | None) -> None:
        """Complete a control request by sending `response`. If `response` is None, stall the request."""
        is_device_to_host = bool(request.request_type & DEVICE_TO_HOST)
        # I/O against the request's direction stalls it. That raises OSError, as does a cancelled request.
        should_write = not is_device_to_host if response is None else is_device_to_host
        with suppress(OSError):
            if should_write:
                os.write(self._control_fd, (response or b"")[: request.length])
            else:
                os.read(self._control_fd, 0)

    def _write_section(self, magic: int, body: bytes) -> None:
        os.write(self._control_fd, HEADER_STRUCT.pack(magic, HEADER_STRUCT.size + len(body)) + body)
