"""One window on the bus: each endpoint has its turn, and unused time is handed on."""

from collections.abc import Sequence

from hwctl.domains.usb.host.channel import HostContext
from hwctl.domains.usb.host.quotas import Quotas
from hwctl.domains.usb.host.session import DeviceSession
from hwctl.domains.usb.types import Bus


class WindowScheduler:
    def __init__(self, bus: Bus, sessions: Sequence[DeviceSession], context: HostContext) -> None:
        self._bus = bus
        self._sessions = sessions
        self._frame_budget = context.frame_budget
        self._clock = context.clock
        self.endpoint_channels = [(session, channel) for session in sessions for channel in session.channels]
        """In the order of the bus's endpoints."""
        self._continuous_channels = [
            (session, channel) for session, channel in self.endpoint_channels if channel.endpoint.continuous
        ]

    def run_window(self, quotas: Quotas, end_s: float) -> bool:
        """Returns whether the next window should begin at once."""
        for session in self._sessions:
            if session.port is None:
                session.reconnect()
        for session, channel in self._continuous_channels:
            session.transfer_quota(channel, channel.max_packets)
        pending_quotas = self._transfer_quotas(quotas, 1.0)
        if not pending_quotas or not self._bus.hand_on:
            return False
        if len(pending_quotas) == sum(map(bool, quotas.values())):
            return True
        frame_budget = self._frame_budget
        remaining_s = end_s - self._clock() - len(pending_quotas) * self._bus.call_s
        if remaining_s < frame_budget.timing.frame_s:
            return True
        requested_bytes = sum(
            packet_count * frame_budget.transaction_bytes[endpoint_index]
            for endpoint_index, packet_count in pending_quotas.items()
        )
        requested_s = requested_bytes * frame_budget.byte_time_s
        return bool(self._transfer_quotas(pending_quotas, remaining_s / requested_s))

    def _transfer_quotas(self, quotas: Quotas, quota_scale: float) -> Quotas:
        """Returns the quotas of the endpoints that have more."""
        pending_quotas = {}
        for endpoint_index, packet_count in quotas.items():
            session, channel = self.endpoint_channels[endpoint_index]
            if packet_count * quota_scale >= 1 and session.transfer_quota(channel, int(packet_count * quota_scale)):
                pending_quotas[endpoint_index] = packet_count
        return pending_quotas
