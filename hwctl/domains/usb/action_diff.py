"""Comparison of two USB actions, recorded and proposed. An action gives each endpoint's transactions per frame."""

from typing import override

from hwctl.core.results.action_diff import ActionComparator, ActionDifference
from hwctl.domains.usb.frames import FrameBudget
from hwctl.domains.usb.host.quotas import QuotaConverter
from hwctl.domains.usb.types import Bus, Mix, Observation

_REORDERING_DIFFERENCE = 0.01
"""The difference between two mixes that differ only in the order of their endpoints."""


class UsbActionComparator(ActionComparator[Observation, Mix]):
    """A comparator that measures the fraction of a frame's bus time that two actions allocate differently.

    Actions that differ only in the order of their endpoints have the difference `_REORDERING_DIFFERENCE`.
    """

    def __init__(self, system: Bus) -> None:
        frame_budget = FrameBudget(system)
        self._quota_converter = QuotaConverter(frame_budget)
        self._frame_fraction_per_transaction = {
            endpoint.name: transaction_bytes / frame_budget.bulk_bytes
            for endpoint, transaction_bytes in zip(frame_budget.endpoints, frame_budget.transaction_bytes, strict=True)
        }

    @override
    def compare(self, observation: Observation, recorded: Mix, proposed: Mix | None) -> ActionDifference:
        if proposed is None:
            effective_mix = observation.mix
        else:
            effective_mix = self._quota_converter.to_mix(self._quota_converter.to_quotas(proposed))
        if effective_mix == recorded:
            return ActionDifference(0.0)
        recorded_transactions = dict(recorded)
        proposed_transactions = dict(effective_mix)
        frame_fraction_deltas = [
            (recorded_transactions.get(endpoint_name, 0) - proposed_transactions.get(endpoint_name, 0)) * frame_fraction
            for endpoint_name, frame_fraction in self._frame_fraction_per_transaction.items()
        ]
        # This is the total variation distance, with the unallocated part of the frame as one more category.
        total_variation_distance = (sum(map(abs, frame_fraction_deltas)) + abs(sum(frame_fraction_deltas))) / 2
        return ActionDifference(
            total_variation_distance or _REORDERING_DIFFERENCE, _format_mix(recorded), _format_mix(effective_mix)
        )


def _format_mix(mix: Mix) -> str:
    return ", ".join(f"{endpoint_name} {transactions_per_frame:.3g}" for endpoint_name, transactions_per_frame in mix)
