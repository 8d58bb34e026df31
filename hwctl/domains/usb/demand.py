"""Generated traffic, in which an endpoint alternates between bursts at a constant rate and idle periods."""

import math
from random import Random

from hwctl.domains.usb.host.endpoint_buffer import EndpointBuffer
from hwctl.domains.usb.types import EndpointWorkload


class BurstGenerator:
    """An on/off traffic generator whose bursts and idle periods have exponentially distributed durations.

    The periods depend only on the seed, not on the times at which `fill_buffer` is called.

    Args:
        workload: The traffic settings. `duty` is the fraction of the time spent in bursts, and `burst_s` is the mean
            duration of a burst.
        rate_bytes_per_s: The base data rate. A burst generates `rate_bytes_per_s * workload.scale` bytes per second.
        seed: The seed of the random durations.
    """

    def __init__(self, workload: EndpointWorkload, rate_bytes_per_s: float, seed: str) -> None:
        self._workload = workload
        self._burst_rate = rate_bytes_per_s * workload.scale
        self._random = Random(seed)
        starts_in_burst = self._random.random() < workload.duty
        self.rate_bytes_per_s = self._burst_rate if starts_in_burst else 0.0
        """The current rate, which is zero during an idle period."""
        self._last_fill_s = 0.0
        self._period_end_s = self._sample_period_s() if 0 < workload.duty < 1 else math.inf

    def fill_buffer(self, buffer: EndpointBuffer | None, until_s: float) -> None:
        """Add the bytes generated between the previous call and `until_s` to `buffer`.

        If `buffer` is None, the generator still advances to `until_s`, but the bytes are discarded.
        """
        while self._period_end_s < until_s:
            self.fill_buffer(buffer, self._period_end_s)
            self.rate_bytes_per_s = self._burst_rate - self.rate_bytes_per_s
            self._period_end_s += self._sample_period_s()
        if self.rate_bytes_per_s and buffer:
            buffer.add(self._last_fill_s, until_s, self.rate_bytes_per_s * (until_s - self._last_fill_s))
        self._last_fill_s = until_s

    def _sample_period_s(self) -> float:
        """Return a random duration for the current burst or idle period."""
        duration_s = self._random.expovariate(1 / self._workload.burst_s)
        if self.rate_bytes_per_s:
            return duration_s
        return duration_s * (1 / self._workload.duty - 1)
