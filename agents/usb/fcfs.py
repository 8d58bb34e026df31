"""First-come, first-served scheduling.

This is the default of host controller drivers, and the baseline of Zhang and Jiang (2014).
"""

from typing import override

from hwctl.agents.usb.mix_builder import FrameScheduler, MixBuilder
from hwctl.domains.usb.types import Mix, Observation


class Fcfs(FrameScheduler):
    """A first-come, first-served USB scheduler, which gives bus time to the oldest queued packets first."""

    @override
    def act(self, observation: Observation) -> Mix:
        mix_builder = MixBuilder(self.frame_budget, observation)
        mix_builder.allocate_by_age(mix_builder.active_indices)
        return mix_builder.build()
