"""Max-weight scheduling, the throughput-optimal policy of Tassiulas and Ephremides (1992)."""

from typing import override

from hwctl.agents.usb.mix_builder import FrameScheduler, MixBuilder
from hwctl.domains.usb.types import Mix, Observation


class MaxWeight(FrameScheduler):
    """A USB scheduler that serves each endpoint's whole queue, in descending order of weighted backlog.

    The weighted backlog is `queued bytes * weight * efficiency`, where efficiency is the fraction of a transaction's
    bus time that carries payload.
    """

    @override
    def act(self, observation: Observation) -> Mix:
        mix_builder = MixBuilder(self.frame_budget, observation)
        mix_builder.allocate_by_backlog(mix_builder.active_indices)
        return mix_builder.build()
