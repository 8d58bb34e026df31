"""Weighted fair sharing of bus time, by deficit round robin."""

from typing import override

from hwctl.agents.usb.mix_builder import FrameScheduler, MixBuilder
from hwctl.domains.usb.types import Bus, Mix, Observation


class RoundRobin(FrameScheduler):
    """Deficit round robin: the endpoints that have data share the bus time in proportion to their weights."""

    def __init__(self, options: object, system: Bus, seed: int) -> None:
        super().__init__(options, system, seed)
        self._deficit_bytes = [0.0] * len(self.frame_budget.endpoints)
        """The bus time that each endpoint was entitled to, but that was less than one transaction."""

    @override
    def act(self, observation: Observation) -> Mix:
        mix_builder = MixBuilder(self.frame_budget, observation)
        transaction_bytes = self.frame_budget.transaction_bytes
        queued_packets = mix_builder.queued_packets
        allocated_packets = mix_builder.allocated_packets
        unserved_weights = {
            endpoint_index: self.frame_budget.endpoints[endpoint_index].weight
            for endpoint_index in mix_builder.active_indices
        }
        # The smallest demands are served first, so that their unused bus time is shared among the other endpoints.
        for endpoint_index in sorted(
            unserved_weights,
            key=lambda index: queued_packets[index] * transaction_bytes[index] / unserved_weights[index],
        ):
            pool_bytes = mix_builder.remaining_bytes + sum(
                allocated_packets[index] * transaction_bytes[index] for index in unserved_weights
            )
            entitled_bytes = (
                pool_bytes * unserved_weights[endpoint_index] / sum(unserved_weights.values())
                + self._deficit_bytes[endpoint_index]
            )
            mix_builder.allocate_packets(
                endpoint_index, min(queued_packets[endpoint_index], entitled_bytes // transaction_bytes[endpoint_index])
            )
            is_backlogged = allocated_packets[endpoint_index] < queued_packets[endpoint_index]
            self._deficit_bytes[endpoint_index] = (
                entitled_bytes % transaction_bytes[endpoint_index] if is_backlogged else 0.0
            )
            del unserved_weights[endpoint_index]
        return mix_builder.build()
