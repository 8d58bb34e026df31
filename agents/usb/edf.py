"""Earliest-deadline-first scheduling, which is optimal as long as every deadline can be met."""

from typing import override

from hwctl.agents.usb.mix_builder import FrameScheduler, MixBuilder
from hwctl.domains.usb.types import Mix, Observation


class Edf(FrameScheduler):
    """A USB scheduler that gives bus time to the queued packets with the earliest deadlines first."""

    @override
    def act(self, observation: Observation) -> Mix:
        mix_builder = MixBuilder(self.frame_budget, observation)
        mix_builder.allocate_by_deadline(mix_builder.active_indices)
        return mix_builder.build()
