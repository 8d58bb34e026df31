"""Check a mix, and turn it into packets a window, with every endpoint at or above its minimum share."""

from numbers import Real

from hwctl.core.errors import ActionError, format_suggestion
from hwctl.domains.usb.frames import FrameBudget
from hwctl.domains.usb.types import Mix

Quotas = dict[int, int]
"""Packets a window by endpoint index, in the order of their turns."""


class QuotaConverter:
    def __init__(self, frame_budget: FrameBudget) -> None:
        self._frame_budget = frame_budget
        self._endpoint_names = [endpoint.name for endpoint in frame_budget.endpoints]
        self._index_by_name = {
            endpoint_name: endpoint_index for endpoint_index, endpoint_name in enumerate(self._endpoint_names)
        }

    def to_mix(self, quotas: Quotas) -> Mix:
        endpoint_names = self._endpoint_names
        window_frames = self._frame_budget.window_frames
        return [
            (endpoint_names[endpoint_index], packet_count / window_frames)
            for endpoint_index, packet_count in quotas.items()
            if packet_count
        ]

    def to_quotas(self, mix: Mix) -> Quotas:
        """Raises ActionError for a mix that the bus cannot carry."""
        frame_budget = self._frame_budget
        requested_quotas = self._parse_mix(mix)
        transaction_bytes = frame_budget.transaction_bytes
        min_packets = frame_budget.min_packets
        total_bytes = above_minimum_bytes = 0
        for endpoint_index, packet_count in requested_quotas.items():
            total_bytes += packet_count * transaction_bytes[endpoint_index]
            if packet_count > min_packets[endpoint_index]:
                above_minimum_bytes += (packet_count - min_packets[endpoint_index]) * transaction_bytes[endpoint_index]
        if total_bytes > frame_budget.window_frames * frame_budget.bulk_bytes:
            raise ActionError(
                f"the mix needs {total_bytes / frame_budget.window_frames:,.0f} bytes of a frame, "
                f"but only {frame_budget.bulk_bytes:,} are available for bulk transactions"
            )
        for endpoint_index in frame_budget.scheduled_indices:
            requested_quotas.setdefault(endpoint_index, 0)
        granted_fraction = min(frame_budget.unreserved_bytes / above_minimum_bytes, 1) if above_minimum_bytes else 0
        return {
            endpoint_index: min_packets[endpoint_index]
            + int(max(packet_count - min_packets[endpoint_index], 0) * granted_fraction)
            for endpoint_index, packet_count in requested_quotas.items()
        }

    def _parse_mix(self, mix: Mix) -> Quotas:
        try:
            transactions_by_name = dict(mix)
        except TypeError, ValueError:
            raise ActionError(
                f"a USB action is a list of (endpoint, transactions per frame); got {mix!r:.80}"
            ) from None
        if len(transactions_by_name) != len(mix):
            raise ActionError("the mix lists an endpoint twice")
        frame_budget = self._frame_budget
        requested_quotas = {}
        for endpoint_name, transactions_per_frame in transactions_by_name.items():
            endpoint_index = self._index_by_name.get(endpoint_name)
            if endpoint_index is None:
                suggestion = format_suggestion(str(endpoint_name), self._endpoint_names)
                raise ActionError(f"the mix lists the unknown endpoint {endpoint_name!r}; {suggestion}")
            is_real_number = type(transactions_per_frame) is float or isinstance(transactions_per_frame, Real)
            if not is_real_number or not 0 <= transactions_per_frame < 1e9:
                raise ActionError(
                    f'the mix gives endpoint "{endpoint_name}" {transactions_per_frame!r} transactions per frame; '
                    f"expected zero or more"
                )
            if not frame_budget.endpoints[endpoint_index].continuous:
                requested_quotas[endpoint_index] = int(transactions_per_frame * frame_budget.window_frames + 1e-9)
        return requested_quotas
