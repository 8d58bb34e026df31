"""The costs of a peer's links: measured with probes on a real network, or emulated from the rig's radio model."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np

from hwctl.backends.mesh.messages import PeerOptions
from hwctl.backends.net.protocol.messages import Probe, Request
from hwctl.core.errors import InputError
from hwctl.domains.mesh.simulation import radio

PROBE_INTERVAL_S = 1.0
"""The minimum time between probes on an idle link, once its throughput has been measured."""
PROBE_PADDING_BYTES = 200_000
PROBES_PER_PADDED_PROBE = 60
"""One in this many probes of an idle link is padded, so that the throughput of an unused link is still measured."""
MIN_TIMED_BYTES = 16_000
"""The minimum size of a transfer whose duration reveals a link's throughput."""
_FIRST_PADDED_PROBE = 2
"""The 1-based position of a link's first padded probe. The probe before it measures the delay, which is subtracted."""
_AVERAGING_WINDOW = 8
"""The number of samples after which an estimate changes from a cumulative mean to an exponential average."""


class LinkCost(NamedTuple):
    """A link's transmission time per byte and its round-trip delay."""

    s_per_byte: float
    """The transmission time per byte, which is infinite if the peer is out of range."""
    delay_s: float
    """The round-trip delay."""


class Links(ABC):
    """The interface that gives a device the `LinkCost` of its link to each peer, either measured or emulated."""

    is_emulated = False
    """Whether the sender must delay each task by its modelled transmission time."""

    @abstractmethod
    def get_cost(self, peer: str) -> LinkCost:
        """Return the current cost of the link to `peer`."""

    def update_positions(self, time_s: float) -> None:
        """Move the emulated devices along their trajectories.

        The default does nothing. A subclass whose link costs depend on the devices' positions overrides this.

        Args:
            time_s: The time for which to compute the positions, in seconds since the start of the run.
        """

    def create_probes(self, peer: str, preceding_bytes: int, now_s: float) -> list[Request]:
        """Create the `Probe` requests that are due to measure the link to `peer`.

        The default creates none. An override returns the probes, and records when they are sent.

        Args:
            peer: The id of the device at the other end of the link.
            preceding_bytes: The total size of the tasks that are sent just before the probes, or 0 on an idle link.
            now_s: The current monotonic time, in seconds.

        Returns:
            The requests to send. Each has a negative id, so that its response is not mistaken for a task's response.
        """
        return []

    def on_probe_response(self, peer: str, probe_id: int, now_s: float) -> None:
        """Handle the response to a request from `create_probes`.

        The default does nothing. An override updates the link's cost estimate from the probe's response time.

        Args:
            peer: The id of the device that responded.
            probe_id: The request id of the answered `Probe`.
            now_s: The monotonic time at which the response arrived, in seconds.
        """

    def on_disconnect(self, peer: str) -> None:
        """Handle the loss of the connection to a peer.

        The default does nothing. An override discards its measurements of the link to that peer.

        Args:
            peer: The id of the disconnected device.
        """


class EmulatedLinks(Links):
    """Link costs that a radio model computes from simulated device positions, for peers that run on one machine.

    Args:
        options: The peer's options, with the radio's parameters and every device's trajectory.
        local_id: The id of this device.
        peers: The ids of the devices to which this device has a direct connection.

    Raises:
        InputError: If `options` lacks the id or the trajectory of this device or of a peer.
    """

    is_emulated = True

    def __init__(self, options: PeerOptions, local_id: str, peers: Iterable[str]) -> None:
        if len(options.tracks) != len(options.devices) or {local_id, *peers} - set(options.devices):
            raise InputError(
                "options.devices must list this device and its peers, and options.tracks needs one entry per device"
            )
        self._parameters = radio.pack_parameters(options.system)
        self._side_m = float(options.system.side_m)
        self._trajectories = np.array([(*trajectory, 0, 0) for trajectory in options.tracks], radio.TRAJECTORY)
        self._device_indices = {device_id: device_index for device_index, device_id in enumerate(options.devices)}
        self._local_index = self._device_indices[local_id]
        self.update_positions(0.0)

    @override
    def update_positions(self, time_s: float) -> None:
        radio.update_positions(self._trajectories, self._side_m, time_s)

    @override
    def get_cost(self, peer: str) -> LinkCost:
        peer_index = self._device_indices[peer]
        s_per_byte = radio.compute_s_per_byte(self._parameters, self._trajectories, self._local_index, peer_index)
        return LinkCost(s_per_byte, 0.0)


@dataclass
class _LinkEstimate:
    """The moving averages of a link's delay and time per byte, and the state of its pending probe.

    Before the first measurements, the estimates are 1 ms and 100 Mbit/s.
    """

    delay_s: float = 0.001
    s_per_byte: float = 8 / 100e6
    delay_sample_count: int = 0
    throughput_sample_count: int = 0
    idle_probe_count: int = 0
    last_probe_s: float = -math.inf
    pending_probe_id: int | None = None
    pending_bytes: int = 0
    """The bytes that must cross the link before the pending probe can be answered."""


class MeasuredLinks(Links):
    """Link costs that are estimated from the response times of `Probe` requests to each peer.

    An empty probe on an idle link measures the round-trip delay. Two kinds of probe measure the throughput: a probe
    that carries padding, and a probe that is sent just after at least `MIN_TIMED_BYTES` of task data.
    """

    def __init__(self) -> None:
        self._estimates: defaultdict[str, _LinkEstimate] = defaultdict(_LinkEstimate)
        self._probe_ids = itertools.count(-1, -1)

    @override
    def get_cost(self, peer: str) -> LinkCost:
        estimate = self._estimates[peer]
        return LinkCost(estimate.s_per_byte, estimate.delay_s)

    @override
    def create_probes(self, peer: str, preceding_bytes: int, now_s: float) -> list[Request]:
        estimate = self._estimates[peer]
        if estimate.pending_probe_id is not None or 0 < preceding_bytes < MIN_TIMED_BYTES:
            return []
        padding = b""
        if preceding_bytes == 0:
            if estimate.throughput_sample_count and now_s < estimate.last_probe_s + PROBE_INTERVAL_S:
                return []
            estimate.idle_probe_count += 1
            if estimate.idle_probe_count % PROBES_PER_PADDED_PROBE == _FIRST_PADDED_PROBE:
                padding = bytes(PROBE_PADDING_BYTES)
        estimate.pending_probe_id = next(self._probe_ids)
        estimate.pending_bytes = preceding_bytes + len(padding)
        estimate.last_probe_s = now_s
        return [Probe(estimate.pending_probe_id, padding)]

    @override
    def on_probe_response(self, peer: str, probe_id: int, now_s: float) -> None:
        estimate = self._estimates[peer]
        if estimate.pending_probe_id != probe_id:
            return
        estimate.pending_probe_id = None
        round_trip_s = now_s - estimate.last_probe_s
        if estimate.pending_bytes:
            estimate.throughput_sample_count += 1
            s_per_byte = max(round_trip_s - estimate.delay_s, 0) / estimate.pending_bytes
            averaging_span = min(estimate.throughput_sample_count, _AVERAGING_WINDOW)
            estimate.s_per_byte += (s_per_byte - estimate.s_per_byte) / averaging_span
        else:
            estimate.delay_sample_count += 1
            averaging_span = min(estimate.delay_sample_count, _AVERAGING_WINDOW)
            estimate.delay_s += (round_trip_s - estimate.delay_s) / averaging_span

    @override
    def on_disconnect(self, peer: str) -> None:
        self._estimates.pop(peer, None)
