"""The host's side of an endpoint: it moves a quota, and keeps track of what is waiting."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

from hwctl.domains.usb.frames import FrameBudget, compute_effective_deadline_s
from hwctl.domains.usb.host.endpoint_buffer import EndpointBuffer
from hwctl.domains.usb.metrics import TransferTimer
from hwctl.domains.usb.port import Port
from hwctl.domains.usb.types import Endpoint, QueueSegment

TIMEOUT_MARGIN = 1.25
"""A transfer may take this much longer than the model says, before its port's grace."""
MAX_TRANSFER_BYTES = 4 << 20
"""Linux allows 16 MB in flight."""
BACKOFF_FACTOR = 8
"""An endpoint that only wasted the bus is left alone this many times as long, or for a quarter of its deadline."""


class EventEmitter(Protocol):
    def __call__(self, event_type: str, **details: object) -> None: ...


class HostContext(NamedTuple):
    frame_budget: FrameBudget
    clock: Callable[[], float]
    emit: EventEmitter
    transfer_timer: TransferTimer


class EndpointChannel(ABC):
    def __init__(self, endpoint: Endpoint, context: HostContext) -> None:
        frame_budget = context.frame_budget
        self.endpoint = endpoint
        self.buffer = EndpointBuffer(endpoint, frame_budget)
        self._clock = context.clock
        self._emit = context.emit
        self._transfer_timer = context.transfer_timer
        self._max_bytes_per_s = frame_budget.compute_max_bytes_per_s(endpoint)
        self._payload_byte_time_s = frame_budget.compute_payload_byte_time_s(endpoint)
        self.declared_bytes_per_s = endpoint.rate_bytes_per_s or self._max_bytes_per_s
        self.max_packets = MAX_TRANSFER_BYTES // endpoint.packet_bytes
        window_packets = math.ceil(frame_budget.window_s * self._max_bytes_per_s / endpoint.packet_bytes)
        self.window_bytes = window_packets * endpoint.packet_bytes
        self.offset = self.integrity_event_count = 0
        """The bytes moved in this run, and the places where some may have been lost or repeated."""
        self.was_disconnected = False
        """Whether its device was away, so that not even a counter can tell what was lost."""
        self.has_pending_data = False
        """Whether its last turn left data waiting."""
        self._backoff_until_s = 0.0
        self._last_integrity_event = ("", 0)

    def transfer_quota(self, port: Port, packet_count: int) -> bool:
        """`transfer`, timed if the device never kept it waiting."""
        start_s = self._clock()
        start_offset = self.offset
        self.has_pending_data = False
        self.has_pending_data = self.transfer(port, min(packet_count, self.max_packets))
        if self.has_pending_data:
            bus_time_s = (self.offset - start_offset) * self._payload_byte_time_s
            self._transfer_timer.add(bus_time_s, start_s, self._clock())
        return self.has_pending_data

    @abstractmethod
    def transfer(self, port: Port, packet_count: int) -> bool:
        """Move up to this many packets, and say whether more are waiting. May raise TransferError."""

    @abstractmethod
    def get_queue_state(self, now_s: float) -> tuple[list[QueueSegment], float, float]:
        """The queue, its overdue bytes, and the rate at which it fills."""

    @property
    def in_backoff(self) -> bool:
        return self._clock() < self._backoff_until_s

    def report_possible_loss(self, cause: str) -> None:
        self._report_integrity_event("possible loss", self.offset, cause=cause)

    def _start_backoff(self, start_s: float, end_s: float) -> None:
        max_backoff_s = compute_effective_deadline_s(self.endpoint) / 4
        self._backoff_until_s = end_s + min(BACKOFF_FACTOR * (end_s - start_s), max_backoff_s)

    def _report_integrity_event(self, event_type: str, offset: int, **details: object) -> None:
        if (event_type, offset) != self._last_integrity_event:
            self._last_integrity_event = event_type, offset
            self.integrity_event_count += 1
            self._emit(event_type, endpoint=self.endpoint.name, offset=offset, **details)
