"""Random generation of tasks from a rig's `[workload]`, and of outages from its nodes and `[[faults]]`."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from hwctl.core.errors import InputError
from hwctl.core.jit.arrays import FloatArray, RecordArray
from hwctl.core.options import Fraction, Options, PositiveSeconds, Seconds
from hwctl.domains.quantum.scheduler.state_arrays import ERROR, MAINTENANCE, OUTAGE_DTYPE, create_task_table
from hwctl.domains.quantum.types import Fault, Fleet, PositiveNumber, QubitCount

MAX_TASKS = 2_000_000
MAX_OUTAGES = 1_000_000
_UNIFORMS_PER_TASK = 14

GateCount = Annotated[int, Meta(ge=1, le=100_000, description="a number of gates, from 1 to 100,000")]
ArrivalRate = Annotated[float, Meta(ge=1e-6, le=1e6, description="tasks per second, above zero")]


class Demand(Options, frozen=True):
    """A quantum rig's `[workload]` table: the distributions from which tasks are generated.

    A field that holds two numbers is a `(minimum, maximum)` range.
    """

    tasks: Annotated[int, Meta(ge=1, le=MAX_TASKS, description=f"a number of tasks, from 1 to {MAX_TASKS:,}")] = 100
    """The number of tasks in a run that has no duration or step limit."""
    rate: ArrivalRate = 0.5
    """The Poisson arrival rate outside bursts, in tasks per second."""
    burst_rate: ArrivalRate | None = None
    """The arrival rate during bursts, or None for no bursts."""
    burst_s: PositiveSeconds = 20.0
    """The mean duration of a burst."""
    calm_s: PositiveSeconds = 40.0
    """The mean time between the end of a burst and the start of the next."""
    widths: tuple[QubitCount, ...] = (2, 3, 4, 5)
    """The possible numbers of qubits of a task."""
    width_shares: tuple[PositiveNumber, ...] = ()
    """The relative probability of each of `widths`. If it is empty, they are equally likely."""
    gates: tuple[GateCount, GateCount] = (10, 50)
    """The inclusive range of a task's gate count."""
    two_qubit_share: Fraction = 0.4
    """The fraction of gates that act on two qubits. Their number is rounded down to be even, and is 0 at width 1."""
    coupling: tuple[Fraction, Fraction] = (0.0, 0.5)
    """The range of the fraction of two-qubit gates that act on an arbitrary pair instead of neighbours in a chain."""
    work_s: PositiveSeconds = 1.0
    """The fixed part of a task's duration on a node of speed 1."""
    work_per_gate_s: Seconds = 0.0
    """The time, in seconds, that each gate adds to a task's duration on a node of speed 1."""
    work_spread: Annotated[float, Meta(ge=0, le=10, description="a number from 0 to 10")] = 0.0
    """The sigma of a log-normal factor that multiplies each task's duration. With 0, the factor is 1."""
    work_range_s: tuple[PositiveSeconds, PositiveSeconds] = (1e-6, 1e9)
    """The range, in seconds, to which a task's duration on a node of speed 1 is clipped."""
    deadline_works: tuple[PositiveNumber, PositiveNumber] = (2.0, 4.0)
    """The range of the time from arrival to deadline, in multiples of the task's duration."""
    deadline_share: Fraction = 1.0
    """The probability that a task has a deadline."""
    priorities: tuple[PositiveNumber, ...] = (1.0,)
    """The possible priorities of a task."""
    priority_shares: tuple[PositiveNumber, ...] = ()
    """The relative probability of each of `priorities`. If it is empty, they are equally likely."""
    exclusive_share: Fraction = 0.0
    """The probability that a task needs an entire node."""
    demanding_share: Fraction = 0.0
    """The probability that a task needs a node whose median gate error is at most `max_gate_error`."""
    max_gate_error: Fraction = 0.01
    """The highest median gate error that a task selected by `demanding_share` accepts in a node."""
    cancel_share: Fraction = 0.0
    """The probability that a task is cancelled, which happens within one task duration of its arrival."""

    def __post_init__(self) -> None:
        for values_key, shares_key in (("widths", "width_shares"), ("priorities", "priority_shares")):
            possible_values = getattr(self, values_key)
            relative_probabilities = getattr(self, shares_key)
            if not possible_values:
                raise ValueError(f"{values_key} is empty")
            if relative_probabilities and len(relative_probabilities) != len(possible_values):
                raise ValueError(
                    f"there are {len(possible_values)} {values_key} and {len(relative_probabilities)} {shares_key}; "
                    f"expected equal lengths, or {shares_key} = []"
                )
        for range_key in ("gates", "coupling", "work_range_s", "deadline_works"):
            lower_bound, upper_bound = getattr(self, range_key)
            if lower_bound > upper_bound:
                raise ValueError(f"{range_key} is a range, so the lower number comes first")

    def get_typical_scales(self) -> tuple[float, float]:
        """Return the mean priority of a task, and the duration in seconds of a typical task.

        The typical duration is `work_s + work_per_gate_s * mean(gates)`, clipped to `work_range_s`.
        """
        mean_priority = np.average(self.priorities, weights=self.priority_shares or None)
        median_work_s = np.clip(self.work_s + self.work_per_gate_s * sum(self.gates) / 2, *self.work_range_s)
        return float(mean_priority), float(median_work_s)


class Outage(NamedTuple):
    """An interval in which a node is in the state `ERROR` or `MAINTENANCE`; one row of `OUTAGE_DTYPE`."""

    node_index: int
    state: int
    start_s: float
    end_s: float


def draw_tasks(demand: Demand, task_count: int, node_count: int, rng: np.random.Generator) -> RecordArray:
    """Generate `task_count` random tasks, as a record array in order of arrival.

    Args:
        demand: The rig's `[workload]` table, which sets the tasks' arrival rate, sizes, priorities and deadlines.
        task_count: The number of tasks to generate. Increasing it appends tasks, and does not change the earlier ones.
        node_count: The number of nodes in the fleet. Each task's `origin_index` is uniform in `range(node_count)`.
        rng: The random generator.

    Returns:
        An array of `TASK_DTYPE`.

    Raises:
        InputError: The bursts are so short that the tasks would span more than `MAX_TASKS` of them.
    """
    burst_rng = np.random.default_rng(rng.integers(2**63))
    # All uniform samples of a task are in one row, so they do not depend on `task_count`. Each use takes one column.
    uniform_columns = iter(rng.random((task_count, _UNIFORMS_PER_TASK)).T)
    tasks = create_task_table(task_count)

    unit_rate_times = -np.log1p(-next(uniform_columns)).cumsum()
    tasks["arrival_s"] = arrival_times_s = _compute_arrival_times(demand, unit_rate_times, burst_rng)
    tasks["width"] = _sample_categorical(demand.widths, demand.width_shares, next(uniform_columns))
    min_gates, max_gates = demand.gates
    tasks["gates"] = _scale_to_range((min_gates, max_gates + 1), next(uniform_columns))
    tasks["two_qubit_gates"] = 2 * (tasks["gates"] * demand.two_qubit_share // 2) * (tasks["width"] > 1)
    tasks["coupling"] = _scale_to_range(demand.coupling, next(uniform_columns))

    # The Box-Muller transform.
    box_muller_radius = np.sqrt(-2 * np.log1p(-next(uniform_columns)))
    standard_normal = box_muller_radius * np.cos(2 * np.pi * next(uniform_columns))
    work_s = (demand.work_s + demand.work_per_gate_s * tasks["gates"]) * np.exp(demand.work_spread * standard_normal)
    tasks["work_s"] = work_s = work_s.clip(*demand.work_range_s)

    deadlines_s = arrival_times_s + work_s * _scale_to_range(demand.deadline_works, next(uniform_columns))
    tasks["deadline_s"] = np.where(next(uniform_columns) < demand.deadline_share, deadlines_s, np.inf)
    tasks["priority"] = _sample_categorical(demand.priorities, demand.priority_shares, next(uniform_columns))
    tasks["exclusive"] = next(uniform_columns) < demand.exclusive_share
    tasks["max_gate_error"] = np.where(next(uniform_columns) < demand.demanding_share, demand.max_gate_error, 1)
    tasks["origin_index"] = next(uniform_columns) * node_count

    # One sample decides both whether and when a task is cancelled.
    cancel_samples = next(uniform_columns)
    is_cancelled = cancel_samples < demand.cancel_share
    cancel_delays_s = work_s[is_cancelled] * cancel_samples[is_cancelled] / demand.cancel_share
    tasks["cancel_s"][is_cancelled] = arrival_times_s[is_cancelled] + cancel_delays_s
    return tasks


def draw_outages(fleet: Fleet, tasks: RecordArray, rng: np.random.Generator) -> list[Outage]:
    """Generate node errors at exponentially distributed intervals, and maintenance periods at fixed intervals.

    Args:
        fleet: The fleet. Each node's `error_every_s` and `maintenance_every_s` set the intervals, and its `repair_s`
            and `maintenance_s` set the durations.
        tasks: The run's `TASK_DTYPE` records, which limit how late an outage can start. The limit is the latest finite
            deadline or arrival time, plus the total `work_s` of the tasks that have no deadline.
        rng: The random generator.

    Returns:
        The outages, grouped by node.

    Raises:
        InputError: A node would have more than `MAX_OUTAGES / len(fleet.nodes)` errors or maintenance periods.
    """
    has_deadline = np.isfinite(tasks["deadline_s"])
    last_task_time_s = np.where(has_deadline, tasks["deadline_s"], tasks["arrival_s"]).max(initial=0)
    horizon_s = last_task_time_s + tasks["work_s"][~has_deadline].sum()
    node_seeds = rng.integers(2**63, size=len(fleet.nodes))
    outages = []
    for node_index, (node, node_seed) in enumerate(zip(fleet.nodes, node_seeds, strict=True)):
        if not node.error_every_s and not node.maintenance_every_s:
            continue
        for interval_s in (node.maintenance_every_s, node.error_every_s):
            if interval_s and horizon_s / interval_s > MAX_OUTAGES / len(fleet.nodes):
                raise InputError(
                    f'node "{node.id}" would have too many outages (the limit is {MAX_OUTAGES:,} in a run); '
                    "increase its error_every_s or maintenance_every_s"
                )
        node_rng = np.random.default_rng(node_seed)
        maintenance_phase = node_rng.random()
        if node.maintenance_every_s:
            start_s = node.maintenance_every_s * maintenance_phase
            while start_s < horizon_s:
                outages.append(Outage(node_index, MAINTENANCE, start_s, start_s + node.maintenance_s))
                start_s += node.maintenance_every_s
        if node.error_every_s:
            start_s = node.error_every_s * node_rng.exponential()
            while start_s < horizon_s:
                outages.append(Outage(node_index, ERROR, start_s, start_s + node.repair_s))
                start_s += node.repair_s + node_rng.exponential(node.error_every_s)
    return outages


def build_outage_table(fleet: Fleet, faults: Sequence[Fault], random_outages: list[Outage]) -> RecordArray:
    """Merge scheduled faults and random outages into one `OUTAGE_DTYPE` array, sorted by start time."""
    node_indices = {node.id: node_index for node_index, node in enumerate(fleet.nodes)}
    fault_outages = [
        Outage(
            node_index=node_indices[fault.node],
            state=ERROR if fault.state == "error" else MAINTENANCE,
            start_s=fault.at_s,
            end_s=fault.at_s + (fault.for_s or np.inf),
        )
        for fault in faults
    ]
    return np.array(sorted(fault_outages + random_outages, key=lambda outage: outage.start_s), OUTAGE_DTYPE)


def _compute_arrival_times(demand: Demand, unit_rate_times: FloatArray, burst_rng: np.random.Generator) -> FloatArray:
    """Convert `unit_rate_times`, the event times of a Poisson process of rate 1, to task arrival times.

    If `demand.burst_rate` is None, the arrival rate is always `demand.rate`. Otherwise it alternates between
    `demand.rate` and `demand.burst_rate`. `burst_rng` samples the exponentially distributed duration of each phase.

    Returns:
        The arrival time of each task, in seconds.

    Raises:
        InputError: The bursts are so short that the tasks would span more than `MAX_TASKS` of them.
    """
    if demand.burst_rate is None:
        return unit_rate_times / demand.rate
    mean_durations_s = np.array([demand.calm_s, demand.burst_s])
    phase_rates = np.array([demand.rate, demand.burst_rate])
    starts_in_burst = burst_rng.random() < demand.burst_s / (demand.burst_s + demand.calm_s)
    if starts_in_burst:
        mean_durations_s = mean_durations_s[::-1]
        phase_rates = phase_rates[::-1]
    expected_cycle_count = unit_rate_times[-1] / (mean_durations_s @ phase_rates)
    if expected_cycle_count > MAX_TASKS:
        raise InputError("workload.burst_s and workload.calm_s are too short for workload.rate and workload.burst_rate")
    cycle_count = int(
        expected_cycle_count + 10 * expected_cycle_count**0.5 + 30
    )  # with a margin of 10 standard deviations
    durations_s = burst_rng.exponential(mean_durations_s, (cycle_count, 2))
    cumulative_arrivals = np.concatenate(([0], (durations_s * phase_rates).cumsum()))
    phase_boundaries_s = np.concatenate(([0], durations_s.cumsum()))
    return np.asarray(np.interp(unit_rate_times, cumulative_arrivals, phase_boundaries_s))


def _scale_to_range(bounds: tuple[float, float], uniform_samples: FloatArray) -> FloatArray:
    lower_bound, upper_bound = bounds
    return lower_bound + (upper_bound - lower_bound) * uniform_samples


def _sample_categorical(values: Sequence[float], weights: Sequence[float], uniform_samples: FloatArray) -> FloatArray:
    """Return a weighted random choice from `values` for each element of `uniform_samples`, which lie between 0 and 1.

    If `weights` is empty, all values are equally likely.
    """
    cumulative_weights = np.cumsum(weights or [1.0] * len(values))
    return np.asarray(
        np.take(values, np.searchsorted(cumulative_weights, uniform_samples * cumulative_weights[-1])), float
    )
