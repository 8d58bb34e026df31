"""The generated workload of a mesh: Poisson arrivals whose rate switches between a calm state and a burst state."""

from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, override

import numpy as np
from msgspec import Meta

from hwctl.core.jit.arrays import BoolArray, FloatArray, IntArray, RecordArray
from hwctl.core.jit.kernel import kernel
from hwctl.core.options import Options
from hwctl.domains.mesh.types import Network, NonNegative
from hwctl.domains.tasks.types import Outage, ServiceScv
from hwctl.domains.tasks.workloads import ARRIVAL, GeneratedWorkload, sample_work

Load = Annotated[float, Meta(ge=0, le=1000, description="a fraction of the device's own capacity, from 0 to 1,000")]
Cycles = Annotated[float, Meta(ge=1, le=1e18, description="cycles, at least 1")]
StateDuration = Annotated[float, Meta(ge=0.01, le=1e9, description="seconds, at least 0.01")]
_MIN_TASKS_PER_BLOCK = 2048
_BLOCK_TASKS_PER_DEVICE = 8
_MAX_BLOCK_DURATION_S = 60.0


class Demand(Options, frozen=True):
    """A mesh rig's `[workload]` table: the sizes, CPU costs and arrival rates of generated tasks."""

    size_bytes: tuple[NonNegative, NonNegative] = (50e3, 250e3)
    """The bounds of the uniform distribution of task sizes."""
    cycles: tuple[Cycles, Cycles] = (0.2e9, 1e9)
    """The bounds of the uniform distribution of the CPU cycles that a task needs."""
    service_scv: ServiceScv | None = None
    """If set, cycles are gamma-distributed with this squared coefficient of variation and the mean of `cycles`."""
    calm_load: Load = 0.25
    """A device's demand in the calm state, as a fraction of its own capacity."""
    burst_load: Load = 2.0
    """A device's demand in the burst state, as a fraction of its own capacity."""
    calm_s: StateDuration = 8.0
    """The mean of the exponentially distributed duration of the calm state."""
    burst_s: StateDuration = 2.0
    """The mean of the exponentially distributed duration of the burst state."""

    @property
    def mean_cycles(self) -> float:
        """The mean number of CPU cycles per task."""
        return fmean(self.cycles)

    @property
    def mean_bytes(self) -> float:
        """The mean size of a task, in bytes."""
        return fmean(self.size_bytes)

    @property
    def mean_load(self) -> float:
        """The mean of `calm_load` and `burst_load`, weighted by the mean duration of each state."""
        return fmean((self.calm_load, self.burst_load), weights=(self.calm_s, self.burst_s))

    def compute_arrival_rates(self, network: Network) -> FloatArray:
        """Return the mean arrival rate of each device of `network`, in tasks per second."""
        rate_per_hz = self.mean_load / self.mean_cycles
        arrival_rates = [
            rate_per_hz * device.cpu_hz * device.workers if device.arrival_rate is None else device.arrival_rate
            for device in network.devices
        ]
        return np.array(arrival_rates)


class MeshWorkload(GeneratedWorkload):
    """A workload of random tasks, in which each device switches independently between a calm and a burst arrival rate.

    Each device's arrivals are a two-state Markov-modulated Poisson process.

    Args:
        demand: The rig's `[workload]` table, which sets the tasks' sizes and CPU costs, and the load and mean duration
            of the calm and burst states.
        network: The devices that create the tasks.
        outages: The scheduled outages, during which a device creates no tasks.
    """

    def __init__(self, demand: Demand, network: Network, outages: Sequence[Outage] = ()) -> None:
        self.ids = network.ids
        self._demand = demand
        self._scheduled_outages = outages
        mean_arrival_rates = demand.compute_arrival_rates(network)
        state_loads = (demand.calm_load, demand.burst_load)
        rate_factors = [load / demand.mean_load if demand.mean_load else 1 for load in state_loads]
        self._state_rates = np.outer(rate_factors, mean_arrival_rates)
        """The arrival rates, with a row for the calm state, a row for the burst state and a column per device."""
        self._state_durations_s = np.array([demand.calm_s, demand.burst_s], float)
        self.total_rate = float(mean_arrival_rates.sum())
        """The mean arrival rate of all devices together, in tasks per second."""

    @override
    def reset(self, seed: int) -> None:
        super().reset(seed)
        self._rng = np.random.default_rng(seed)
        self.outages = list(self._scheduled_outages)
        """The outages of the current run, to which the backend appends those that are injected."""
        burst_probability = self._demand.burst_s / self._state_durations_s.sum()
        _, device_count = self._state_rates.shape
        self._in_burst = self._rng.random(device_count) < burst_probability

    @override
    def take(self, until_s: float) -> RecordArray:
        arrivals = super().take(until_s)
        for outage in self.outages:
            since_start_s = arrivals["time_s"] - outage.at_s
            is_during_outage = (since_start_s >= 0) & (since_start_s < (outage.for_s or np.inf))
            is_at_device = arrivals["node"] == self.ids.index(outage.node)
            arrivals = arrivals[~(is_at_device & is_during_outage)]
        return arrivals

    @override
    def generate_block(self, from_s: float) -> tuple[RecordArray, float]:
        demand = self._demand
        target_task_count = max(_MIN_TASKS_PER_BLOCK, _BLOCK_TASKS_PER_DEVICE * len(self._in_burst))
        peak_arrival_rate = max(self._state_rates.sum(axis=1).max(), 1e-9)
        duration_s = min(target_task_count / peak_arrival_rate, _MAX_BLOCK_DURATION_S)
        times_s, device_indices = _sample_arrivals(
            self._state_rates, self._state_durations_s, self._in_burst, duration_s, self._rng
        )
        time_order = times_s.argsort()
        arrivals = np.empty(len(times_s), ARRIVAL)
        arrivals["time_s"] = from_s + times_s[time_order]
        arrivals["node"] = device_indices[time_order]
        if demand.service_scv is None:
            arrivals["work"] = self._rng.uniform(*demand.cycles, len(arrivals)) / demand.mean_cycles
        else:
            arrivals["work"] = sample_work(demand.service_scv, len(arrivals), self._rng)
        arrivals["size"] = self._rng.uniform(*demand.size_bytes, len(arrivals)) / (demand.mean_bytes or 1)
        return arrivals, from_s + duration_s


@kernel
def _sample_arrivals(
    state_rates: FloatArray,
    state_durations_s: FloatArray,
    in_burst: BoolArray,
    duration_s: float,
    rng: np.random.Generator,
) -> tuple[FloatArray, IntArray]:
    """Sample every device's task arrivals for the next `duration_s` seconds.

    `in_burst` holds whether each device is in a burst, and is updated in place. It is the only state that the next call
    needs, because the times between arrivals and between state changes are exponentially distributed.

    Returns:
        The time of each arrival since the start of the block, and the index of its device. They are not sorted by time.
    """
    # An empty slice of a list literal gives numba the element type.
    times_s = [0.0][:0]
    device_indices = [0][:0]
    for device_index in range(len(in_burst)):
        time_s = 0.0
        while True:
            state_index = int(in_burst[device_index])
            arrival_rate = state_rates[state_index, device_index]
            event_rate = arrival_rate + 1 / state_durations_s[state_index]
            time_s += rng.standard_exponential() / event_rate
            if time_s >= duration_s:
                break
            if rng.random() * event_rate < arrival_rate:
                times_s.append(time_s)
                device_indices.append(device_index)
            else:
                in_burst[device_index] = not in_burst[device_index]
    return np.array(times_s), np.array(device_indices)
