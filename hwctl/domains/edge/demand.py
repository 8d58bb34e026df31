"""The demand patterns, which define how each node's arrival rate changes over time."""

import math
from collections.abc import Iterator
from itertools import count, groupby
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from hwctl.core.jit.arrays import FloatArray
from hwctl.core.options import Options, PositiveSeconds
from hwctl.domains.edge.types import Cluster
from hwctl.domains.tasks.types import ArrivalRate, NodeId

TICK_S = 1.0
"""The time between two rate changes in the patterns `drift` and `bursts`."""
RateIntervals = Iterator[tuple[float, FloatArray]]
"""Consecutive intervals of constant demand, each as its end time and the arrival rate of every node."""
RateFactor = Annotated[float, Meta(ge=0, le=1e6, description="a factor, zero or more")]


class TracePoint(Options, frozen=True):
    """One row of `workload.trace`, which sets a node's arrival rate from a given time onwards."""

    time_s: Annotated[float, Meta(ge=0, le=1e9, description="seconds from the start of the run")]
    node: NodeId
    arrival_rate: ArrivalRate


class Demand(Options, frozen=True):
    """An edge rig's `[workload]` table, which sets how the nodes' arrival rates vary over time."""

    pattern: Literal["steady", "drift", "bursts", "trace"] = "steady"
    """How the arrival rates change over time."""
    scale: RateFactor = 1.0
    """The factor that multiplies every arrival rate."""
    drift_spread: Annotated[float, Meta(ge=0, le=3, description="a number from 0 to 3")] = 0.15
    """The standard deviation of the logarithm of a drifting rate."""
    drift_s: PositiveSeconds = 60.0
    """The correlation time of a drifting rate."""
    burst_factor: RateFactor = 2.0
    """The factor that multiplies a node's arrival rate during a burst."""
    burst_s: PositiveSeconds = 15.0
    """The mean duration of a burst."""
    calm_s: PositiveSeconds = 150.0
    """The mean time from the end of one burst to the start of the next."""
    trace: list[TracePoint] = []
    """The rate changes of the pattern `trace`, sorted by time."""


def iter_rate_intervals(demand: Demand, cluster: Cluster, rng: np.random.Generator) -> RateIntervals:
    """Yield `(end_s, arrival_rates)` for consecutive time intervals, in which each node's rate is constant."""
    nominal_rates = np.array([node.arrival_rate for node in cluster.nodes], float)
    intervals: RateIntervals
    match demand.pattern:
        case "steady":
            intervals = iter([(math.inf, nominal_rates)])
        case "drift":
            intervals = _iter_drift_intervals(demand, nominal_rates, rng)
        case "bursts":
            intervals = _iter_burst_intervals(demand, nominal_rates, rng)
        case "trace":
            intervals = _iter_trace_intervals(demand.trace, nominal_rates, cluster.ids)
    for end_s, arrival_rates in intervals:
        yield end_s, arrival_rates * demand.scale


def _iter_drift_intervals(demand: Demand, nominal_rates: FloatArray, rng: np.random.Generator) -> RateIntervals:
    """Yield `(end_s, arrival_rates)` for each `TICK_S`, with rates that drift randomly around `nominal_rates`.

    The logarithm of each node's rate is an Ornstein-Uhlenbeck process.
    """
    node_count = len(nominal_rates)
    correlation = math.exp(-TICK_S / demand.drift_s)
    z_scores = rng.standard_normal(node_count)
    for tick_number in count(1):
        yield tick_number * TICK_S, nominal_rates * np.exp(demand.drift_spread * z_scores - demand.drift_spread**2 / 2)
        z_scores = correlation * z_scores + math.sqrt(1 - correlation**2) * rng.standard_normal(node_count)


def _iter_burst_intervals(demand: Demand, nominal_rates: FloatArray, rng: np.random.Generator) -> RateIntervals:
    """Yield `(end_s, arrival_rates)` for each `TICK_S`, with random bursts on top of `nominal_rates`.

    A burst multiplies a node's rate by `demand.burst_factor`. Each node enters and leaves bursts independently, as a
    two-state Markov chain.
    """
    node_count = len(nominal_rates)
    burst_probability = demand.burst_s / (demand.burst_s + demand.calm_s)
    correlation = math.exp(-TICK_S / demand.burst_s - TICK_S / demand.calm_s)
    is_bursting = rng.random(node_count) < burst_probability
    for tick_number in count(1):
        yield tick_number * TICK_S, np.where(is_bursting, nominal_rates * demand.burst_factor, nominal_rates)
        is_bursting = rng.random(node_count) < burst_probability * (1 - correlation) + correlation * is_bursting


def _iter_trace_intervals(trace: list[TracePoint], nominal_rates: FloatArray, node_ids: list[str]) -> RateIntervals:
    node_indices = {node_id: index for index, node_id in enumerate(node_ids)}
    arrival_rates = nominal_rates.copy()
    for time_s, trace_points in groupby(trace, lambda trace_point: trace_point.time_s):
        yield time_s, arrival_rates
        for trace_point in trace_points:
            arrival_rates[node_indices[trace_point.node]] = trace_point.arrival_rate
    yield math.inf, arrival_rates
