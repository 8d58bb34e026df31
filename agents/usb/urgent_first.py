"""A fixed scheduling rule that accounts for both weights and deadlines."""

from typing import Annotated, override

from msgspec import Meta

from hwctl.agents.usb.mix_builder import FrameScheduler, MixBuilder
from hwctl.core import options
from hwctl.domains.usb.types import Mix, Observation


class UrgentFirst(FrameScheduler):
    """A USB scheduler that serves packets near their deadline first, and then the rest by earliest deadline.

    Among the packets near their deadline, the endpoint with the highest `weight * packet_bytes / transaction_bytes` is
    served first.
    """

    class Options(options.Options, frozen=True):
        """The options of `urgent-first`, which set how close to its deadline a packet becomes urgent."""

        urgent_windows: Annotated[float, Meta(ge=0, le=1e6, description="a number of windows, zero or more")] = 4.0
        """The number of windows before its deadline at which a packet becomes urgent."""

    options: Options

    @override
    def act(self, observation: Observation) -> Mix:
        mix_builder = MixBuilder(self.frame_budget, observation)
        mix_builder.allocate_urgent_packets(mix_builder.active_indices, self.options.urgent_windows)
        mix_builder.allocate_by_deadline(mix_builder.active_indices)
        return mix_builder.build()
