"""The mesh-specific messages and options of a peer: gossip, the controller's commands, and the `[options]` table."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from hwctl.backends.net.daemon.node_metrics import ReportRequest
from hwctl.backends.net.protocol.messages import DECODE_ERRORS
from hwctl.core.options import Options, Seconds
from hwctl.domains.mesh.policy.gossip import VIEW_SIZE
from hwctl.domains.mesh.types import EARLIEST_FINISH, MAX_HOPS, Hertz, MeshParameters, NonNegative, Policy
from hwctl.domains.tasks.types import NodeId, WorkerCount

MAX_GOSSIP_BYTES = 512 * VIEW_SIZE


class PeerOptions(Options, frozen=True):
    """The mesh-specific settings of a daemon, from the `[options]` table of its `daemon.toml`."""

    cpu_hz: Hertz = 1e9
    """The clock frequency of each of this device's workers."""
    policy: Policy = EARLIEST_FINISH
    """The policy that the peer follows until a controller installs another."""
    system: MeshParameters = MeshParameters()
    """The parameters of the mesh."""
    devices: list[NodeId] = []
    """The ids of the devices whose gossip records the peer accepts, in addition to those of its direct peers."""
    tracks: list[tuple[float, float, float, float]] = []
    """The initial x and y and the x and y velocity of each of `devices`.

    If the list is not empty, the peer emulates the radio, and stays out of the mesh until it receives a policy.
    """


class SetPolicy(Struct, tag=True, frozen=True):
    """The command that installs a policy on a peer."""

    policy: Policy
    time_s: Seconds
    """The time since the start of the run, which synchronises the movement of emulated devices."""


class GossipRecord(Struct, array_like=True, frozen=True, gc=False):
    """One device's state in a gossip message, with the fields of `gossip.GOSSIP_RECORD` in the same order.

    Peers share no clock, so the record carries an age instead of a timestamp.
    """

    device: NodeId
    hops: Annotated[int, Meta(ge=0, lt=MAX_HOPS)]
    workers: WorkerCount
    age_s: Seconds
    cpu_hz: Hertz
    backlog_s: NonNegative
    load: NonNegative
    inflow: NonNegative
    crowding: NonNegative
    s_per_byte: NonNegative
    delay_s: Seconds

    @property
    def state_values(self) -> tuple[float, ...]:
        """The values of the fields from `cpu_hz` to `delay_s`, in the order that `GOSSIP_RECORD` stores them."""
        return self.cpu_hz, self.backlog_s, self.load, self.inflow, self.crowding, self.s_per_byte, self.delay_s


_GossipMessage = Annotated[list[GossipRecord], Meta(min_length=1, max_length=VIEW_SIZE)]
_decode_gossip_records = msgspec.msgpack.Decoder(_GossipMessage).decode
decode_command = msgspec.msgpack.Decoder(SetPolicy | ReportRequest).decode
decode_emulated_payload = msgspec.msgpack.Decoder(tuple[NonNegative, NonNegative, msgspec.Raw]).decode
"""The decoder of a generated task's payload: its cycles, its size in bytes, and its padding, which is not copied."""


def decode_gossip(payload: bytes, sender: str) -> list[GossipRecord] | None:
    """Decode and validate a gossip message.

    Args:
        payload: The encoded message.
        sender: The id of the peer that sent it.

    Returns:
        The records, or None if the message is oversized or malformed. The first record must be the sender's own, and
        no other record may have zero hops.
    """
    if len(payload) > MAX_GOSSIP_BYTES:
        return None
    try:
        records: list[GossipRecord] = _decode_gossip_records(payload)
    except DECODE_ERRORS:
        return None
    sender_record, *relayed_records = records
    if sender_record.device != sender or sender_record.hops != 0:
        return None
    return records if all(record.hops > 0 for record in relayed_records) else None
