"""The descriptors of the board's only interface and of its endpoints, at full and high speed."""

import struct
from typing import NamedTuple

INTERFACE_DESCRIPTOR_TYPE = 4
INTERFACE_DESCRIPTOR_BYTES = 9
ENDPOINT_DESCRIPTOR_TYPE = 5
ENDPOINT_DESCRIPTOR_BYTES = 7
TRANSFER_TYPE_BULK = 2
TRANSFER_TYPE_INTERRUPT = 3
VENDOR_SPECIFIC_CLASS = 0xFF


class Endpoint(NamedTuple):
    """The address, packet size and transfer type of one USB endpoint of the emulated board."""

    address: int
    full_speed_packet_bytes: int
    transfer_type: int = TRANSFER_TYPE_BULK

    def get_packet_bytes(self, speed: str) -> int:
        """Return the endpoint's `wMaxPacketSize` at `speed`, which is `"full"` or `"high"`."""
        return 512 if speed == "high" and self.transfer_type == TRANSFER_TYPE_BULK else self.full_speed_packet_bytes

    def pack_descriptor(self, speed: str) -> bytes:
        """Return the endpoint descriptor for `speed`, which is `"full"` or `"high"`."""
        polling_interval = 10 if self.transfer_type == TRANSFER_TYPE_INTERRUPT else 0
        return struct.pack(
            "<4BHB",
            ENDPOINT_DESCRIPTOR_BYTES,
            ENDPOINT_DESCRIPTOR_TYPE,
            self.address,
            self.transfer_type,
            self.get_packet_bytes(speed),
            polling_interval,
        )


# The kernel assigns the addresses. These are the ones that dummy_hcd assigns to endpoints in this order.
FAST_STREAM_ENDPOINT = Endpoint(0x81, 64)
SLOW_STREAM_ENDPOINT = Endpoint(0x86, 32)
COMMAND_ENDPOINT = Endpoint(0x02, 16)
ECHO_ENDPOINT = Endpoint(0x8B, 16)
SCRIPTED_ENDPOINT = Endpoint(0x82, 64)
INTERRUPT_ENDPOINT = Endpoint(0x85, 8, TRANSFER_TYPE_INTERRUPT)
ENDPOINTS = (
    FAST_STREAM_ENDPOINT,
    SLOW_STREAM_ENDPOINT,
    COMMAND_ENDPOINT,
    ECHO_ENDPOINT,
    SCRIPTED_ENDPOINT,
    INTERRUPT_ENDPOINT,
)


def build_descriptors(speed: str) -> list[bytes]:
    """Return the interface descriptor, followed by the endpoint descriptors for `speed`."""
    interface_descriptor = bytes(
        [INTERFACE_DESCRIPTOR_BYTES, INTERFACE_DESCRIPTOR_TYPE, 0, 0, len(ENDPOINTS), VENDOR_SPECIFIC_CLASS, 0, 0, 0]
    )
    return [interface_descriptor, *(endpoint.pack_descriptor(speed) for endpoint in ENDPOINTS)]
