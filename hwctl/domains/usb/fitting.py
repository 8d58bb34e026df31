"""Calibration of a USB rig from a recorded run: the demand of each IN endpoint, and the time that a transfer takes.

Bus contention biases both measurements. The fit therefore simulates the rig, computes the same statistics for the
simulation, and corrects the rig by the difference. It repeats this `_ITERATION_COUNT` times.
"""

import dataclasses
from statistics import fmean
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from hwctl.core.config.rig import Rig
from hwctl.core.errors import InputError
from hwctl.core.jit.arrays import FloatArray
from hwctl.core.results.fitting import (
    FitResult,
    RateFluctuation,
    RecordedRun,
    SimulateFunction,
    fit_autocorrelation,
    round_significant,
)
from hwctl.domains.usb.frames import FrameBudget
from hwctl.domains.usb.metrics import TransferTimings
from hwctl.domains.usb.types import Bus, Endpoint, EndpointWorkload

_ITERATION_COUNT = 3
_MIN_SAMPLE_COUNT = 20
"""The number of timed transfers, or of saturated windows, that an estimate of the transfer overhead needs."""
_MIN_OBSERVATION_S = 2.0
_MIN_BURST_COUNT = 50
_MAX_BACKLOGGED_FRACTION = 0.95
"""If at least this fraction of windows ends with pending data, an endpoint's throughput understates its demand."""
_MAX_STEADY_VARIANCE = 0.05
"""The relative variance of a rate up to which the rate is modelled as constant."""
_FRAME_ALIGNMENT_THRESHOLD = 0.6
"""The mean frame alignment (see `TransferTimings`) above which transfers are assumed to end on frame boundaries."""
_SATURATED_WINDOW_FRACTION = 0.8
"""The fraction of a window that data must occupy for the window to count as saturated."""


class _EndpointDemand(NamedTuple):
    """The rate at which a device produces data on an IN endpoint. `fluctuation` is None if the rate is constant."""

    mean_bytes_per_s: float
    fluctuation: RateFluctuation | None


def fit_rig(recorded: RecordedRun, simulate: SimulateFunction) -> FitResult:
    """Fit the IN endpoints' data rates and burstiness, and the `[backend.sim]` timing options, to a recorded run.

    Args:
        recorded: The run to reproduce.
        simulate: A function that runs the recorded agent on the simulator, given a rig and a seed.

    Returns:
        The fitted rig, with notes on what could not be measured.

    Raises:
        InputError: The run transferred no data.
    """
    total_metrics = recorded.total_metrics
    if not any(total_metrics.moved_bytes.values()):
        raise InputError("the run transferred no data, so there is nothing to fit; record one while the device streams")
    measured_demands, notes = _measure_demands(recorded)
    sim_options = {"pause_s": round_significant(total_metrics.pause_s / len(recorded.step_records))}
    has_enough_timings = total_metrics.timings.transfer_count >= _MIN_SAMPLE_COUNT
    if has_enough_timings:
        sim_options |= _fit_transfer_timing(total_metrics.timings)
    else:
        notes.append("Too few transfers used their full quota, so the overhead of a transfer was not measured.")
    if any(
        endpoint.is_in and recorded.rig.workload.get(endpoint.name, EndpointWorkload()).file
        for endpoint in recorded.rig.system.endpoints
    ):
        notes.append("The fitted rig names no capture file, so that a simulation cannot overwrite the real capture.")
    demands = measured_demands
    for seed in range(recorded.seed, recorded.seed + _ITERATION_COUNT):
        simulated_run = simulate(_build_fitted_rig(recorded.rig, demands, sim_options), seed)
        demands = {
            endpoint_name: _correct_demand(
                endpoint_name, demands[endpoint_name], measured_demand, recorded, simulated_run
            )
            for endpoint_name, measured_demand in measured_demands.items()
        }
        if has_enough_timings:
            sim_options = _correct_call_overhead(sim_options, recorded, simulated_run)
    fitted_rig = _build_fitted_rig(recorded.rig, demands, sim_options)
    return FitResult(fitted_rig, notes, reproduces_demand=not measured_demands)


def _fit_transfer_timing(timings: TransferTimings) -> dict[str, float]:
    """Return the `[backend.sim]` options that approximate the measured durations of transfers.

    - If the mean frame alignment exceeds `_FRAME_ALIGNMENT_THRESHOLD`, transfers are assumed to end on frame
      boundaries. The options are then `whole_frames=True`, `call_s=0` and `pace=1`.
    - Otherwise a linear regression fits `call_s` and `pace` in `elapsed_s = call_s + bus_time_s / pace`, where
      `bus_time_s` is a transfer's theoretical duration. The slope is clamped so that `call_s` is not negative.
    """
    transfer_count = timings.transfer_count
    if timings.frame_alignment > _FRAME_ALIGNMENT_THRESHOLD * transfer_count:
        return {"whole_frames": True, "call_s": 0.0, "pace": 1.0}
    mean_bus_time_s = timings.bus_time_s / transfer_count
    mean_elapsed_s = timings.elapsed_s / transfer_count
    bus_time_variance = timings.squared_bus_time / transfer_count - mean_bus_time_s**2
    covariance = timings.cross_product / transfer_count - mean_bus_time_s * mean_elapsed_s
    slope = covariance / bus_time_variance if bus_time_variance > (mean_bus_time_s / 10) ** 2 else 1.0
    min_slope = 1.0 if mean_elapsed_s >= mean_bus_time_s else 0.1  # Only an emulated bus exceeds the specified rate.
    max_slope = max(mean_elapsed_s / mean_bus_time_s, 0.1)
    slope = min(max(slope, min_slope), max_slope)
    return {
        "call_s": round_significant(max(mean_elapsed_s - slope * mean_bus_time_s, 0)),
        "pace": round_significant(max(1 / slope, 0.01)),
    }


def _correct_call_overhead(
    sim_options: dict[str, float], recorded_run: RecordedRun, simulated_run: RecordedRun
) -> dict[str, float]:
    """Return `sim_options` with a corrected `call_s`, the simulated software overhead of each transfer.

    `_measure_window_overhead_s` gives each run's overhead per step. The recorded overhead minus the simulated overhead
    is divided by the number of endpoints, and added to `call_s`. The new `call_s` is at least 0.

    If either run has fewer than `_MIN_SAMPLE_COUNT` steps with a saturated bus, `sim_options` is returned unchanged.
    """
    recorded_overhead_s = _measure_window_overhead_s(recorded_run, sim_options["pace"])
    simulated_overhead_s = _measure_window_overhead_s(simulated_run, sim_options["pace"])
    if recorded_overhead_s is None or simulated_overhead_s is None:
        return sim_options
    correction_s = (recorded_overhead_s - simulated_overhead_s) / len(recorded_run.rig.system.endpoints)
    return sim_options | {"call_s": round_significant(max(sim_options["call_s"] + correction_s, 0))}


def _measure_window_overhead_s(run: RecordedRun, pace: float) -> float | None:
    """Return the mean time in which the bus carried no data, per saturated step of `run`.

    A step is saturated if its data needs more than `_SATURATED_WINDOW_FRACTION` of the step's nominal duration. The
    result is None if fewer than `_MIN_SAMPLE_COUNT` steps were saturated. `pace` is the bus's actual data rate divided
    by the rate in the USB specification.
    """
    frame_budget = FrameBudget(run.rig.system)
    byte_times_s = {
        endpoint.name: frame_budget.compute_payload_byte_time_s(endpoint) for endpoint in frame_budget.endpoints
    }
    overheads_s = []
    for step_record in run.step_records:
        bus_time_s = sum(
            byte_times_s[endpoint_name] * size_bytes
            for endpoint_name, size_bytes in step_record.metrics.moved_bytes.items()
        )
        if bus_time_s > _SATURATED_WINDOW_FRACTION * frame_budget.window_s:
            overheads_s.append(step_record.metrics.duration_s - bus_time_s / pace)
    return fmean(overheads_s) if len(overheads_s) >= _MIN_SAMPLE_COUNT else None


def _measure_demands(run: RecordedRun) -> tuple[dict[str, _EndpointDemand], list[str]]:
    """Return the IN endpoints' estimated data rates by name, and notes on missing or imprecise estimates.

    A step is backlogged if it ends with data still pending on the endpoint. The first matching case applies:

    - An endpoint without a declared rate is omitted if more than half of the steps were backlogged.
    - An endpoint that was connected for less than `_MIN_OBSERVATION_S` is omitted.
    - An endpoint that produced less than 1 byte per second is omitted.
    - If the dropped bytes are known, the estimate is the rate of transferred plus dropped bytes.
    - If less than `_MAX_BACKLOGGED_FRACTION` of the steps were backlogged, the estimate is the throughput.
    - Otherwise the estimate is 1.1 times the throughput. It is omitted unless it exceeds the declared mean rate.
    """
    bus: Bus = run.rig.system
    demands = {}
    notes = []
    for endpoint, backlogged_window_count in zip(bus.endpoints, run.total_metrics.behind, strict=True):
        endpoint_name = endpoint.name
        backlogged_fraction = backlogged_window_count / len(run.step_records)
        if not endpoint.is_in or (endpoint.rate_bytes_per_s is None and backlogged_fraction > 0.5):
            continue
        has_known_losses = endpoint_name in run.total_metrics.lost_bytes
        durations_s, window_bytes = _extract_windows(run, endpoint_name, has_known_losses)
        observed_s = durations_s.sum()
        mean_bytes_per_s = window_bytes.sum() / (observed_s or np.inf)
        if observed_s < _MIN_OBSERVATION_S:
            notes.append(
                f'"{endpoint_name}" was observed for less than {_MIN_OBSERVATION_S:g} s, so its rate is unchanged.'
            )
        elif mean_bytes_per_s < 1:
            notes.append(f'"{endpoint_name}" sent no data, so its rate is unchanged.')
        elif backlogged_fraction < _MAX_BACKLOGGED_FRACTION or has_known_losses:
            fluctuation = _measure_fluctuation(run, endpoint_name, has_known_losses)
            demands[endpoint_name] = _EndpointDemand(mean_bytes_per_s, fluctuation)
            if fluctuation:
                required_observation_s = _MIN_BURST_COUNT * fluctuation.correlation_time_s * (1 + fluctuation.variance)
                if observed_s < required_observation_s:
                    notes.append(f'"{endpoint_name}" had few bursts, so its rate is imprecise; record a longer run.')
        else:
            notes.append(
                f'"{endpoint_name}" almost always had pending data, so its rate is only a lower bound; '
                "a counter would reveal the data that it dropped."
            )
            endpoint_workload = run.rig.workload.get(endpoint_name, EndpointWorkload())
            declared_mean_bytes_per_s = (
                (endpoint.rate_bytes_per_s or 0) * endpoint_workload.scale * endpoint_workload.duty
            )
            if declared_mean_bytes_per_s < 1.1 * mean_bytes_per_s:
                demands[endpoint_name] = _EndpointDemand(1.1 * mean_bytes_per_s, None)
    return demands, notes


def _extract_windows(run: RecordedRun, endpoint_name: str, include_losses: bool) -> tuple[FloatArray, FloatArray]:
    """Return two arrays: each step's duration in seconds, and the bytes that the endpoint transferred in that step.

    Steps in which the device was disconnected are skipped. If `include_losses` is true, the byte counts include the
    bytes that the device dropped.
    """
    endpoint_index = [endpoint.name for endpoint in run.rig.system.endpoints].index(endpoint_name)
    tallies = [step_record.metrics for step_record in run.step_records]
    is_connected = np.array([step_record.observation.up[endpoint_index] for step_record in run.step_records])
    is_connected[:-1] &= is_connected[1:]  # A step's observation describes the end of the previous window.
    durations_s = np.array([tally.duration_s for tally in tallies])
    window_bytes = np.array([tally.moved_bytes[endpoint_name] for tally in tallies], float)
    if include_losses:
        window_bytes += [tally.lost_bytes.get(endpoint_name, 0) for tally in tallies]
    return durations_s[is_connected], window_bytes[is_connected]


def _measure_fluctuation(run: RecordedRun, endpoint_name: str, include_losses: bool) -> RateFluctuation | None:
    """Return the relative variance and the correlation time of the endpoint's data rate in `run`.

    The result is None if they cannot be fitted, or if the variance is at most `_MAX_STEADY_VARIANCE`.
    """
    durations_s, window_bytes = _extract_windows(run, endpoint_name, include_losses)
    times_s = np.cumsum([0, *durations_s])
    cumulative_bytes = np.cumsum([0, *window_bytes])
    if len(times_s) < 2:
        return None
    # Windows differ in duration, so the bytes are resampled onto a uniform grid.
    uniform_times_s = np.linspace(0, times_s[-1], len(times_s))
    resampled_bytes = np.diff(np.interp(uniform_times_s, times_s, cumulative_bytes))
    fluctuation = fit_autocorrelation(resampled_bytes[:, None], times_s[-1] / len(resampled_bytes), False)
    return fluctuation if fluctuation and fluctuation.variance > _MAX_STEADY_VARIANCE else None


def _correct_demand(
    endpoint_name: str,
    current_demand: _EndpointDemand,
    measured_demand: _EndpointDemand,
    recorded_run: RecordedRun,
    simulated_run: RecordedRun,
) -> _EndpointDemand:
    """Return an estimate of an endpoint's data rate that is corrected for the effects of bus contention.

    `measured_demand` was measured in `recorded_run`. `current_demand` is the estimate that `simulated_run` used.

    - The mean rate comes from `measured_demand`. If the recorded losses are unknown, it is multiplied by the simulated
      ratio `produced bytes / transferred bytes`. That ratio is capped at 1.5.
    - The fluctuation comes from `current_demand`. If the rate fluctuates in both runs, each field is multiplied by the
      ratio `measured value / simulated value`. That ratio is clipped to the range 0.5 to 2.
    """
    has_known_losses = endpoint_name in recorded_run.total_metrics.lost_bytes
    mean_bytes_per_s = measured_demand.mean_bytes_per_s
    if not has_known_losses:  # Assume that the real device dropped the same fraction as the simulated one.
        _, produced_bytes = _extract_windows(simulated_run, endpoint_name, include_losses=True)
        _, moved_bytes = _extract_windows(simulated_run, endpoint_name, include_losses=False)
        mean_bytes_per_s *= min(produced_bytes.sum() / max(moved_bytes.sum(), 1), 1.5)
    fluctuation = current_demand.fluctuation
    if fluctuation and measured_demand.fluctuation:
        simulated_fluctuation = _measure_fluctuation(simulated_run, endpoint_name, has_known_losses)
        if simulated_fluctuation:
            correction_factors = np.clip(np.divide(measured_demand.fluctuation, simulated_fluctuation), 0.5, 2)
            fluctuation = RateFluctuation(*(np.array(fluctuation) * correction_factors))
    return _EndpointDemand(mean_bytes_per_s, fluctuation)


def _build_fitted_rig(rig: Rig, demands: dict[str, _EndpointDemand], sim_options: dict[str, float]) -> Rig:
    workloads_by_endpoint = dict(rig.workload)
    for endpoint in rig.system.endpoints:
        if (
            endpoint.is_in and endpoint.name in workloads_by_endpoint
        ):  # A simulation must not overwrite the real capture.
            workloads_by_endpoint[endpoint.name] = replace(workloads_by_endpoint[endpoint.name], file=None)
    burst_rates_bytes_per_s = {}
    for endpoint_name, (mean_bytes_per_s, fluctuation) in demands.items():
        endpoint_workload = EndpointWorkload()
        if fluctuation:
            duty_cycle = round_significant(1 / (1 + fluctuation.variance))
            burst_s = round_significant(fluctuation.correlation_time_s / max(1 - duty_cycle, 0.01))
            endpoint_workload = replace(endpoint_workload, duty=duty_cycle, burst_s=burst_s)
        workloads_by_endpoint[endpoint_name] = endpoint_workload
        burst_rates_bytes_per_s[endpoint_name] = round_significant(mean_bytes_per_s / endpoint_workload.duty)
    devices = []
    for device in rig.system.devices:
        endpoints = [
            _replace_rate(endpoint, burst_rates_bytes_per_s.get(endpoint.name)) for endpoint in device.endpoints
        ]
        devices.append(replace(device, endpoints=endpoints))
    backend_options = rig.backend_options | {"sim": rig.backend_options.get("sim", {}) | sim_options}
    return dataclasses.replace(
        rig,
        system=replace(rig.system, devices=devices),
        workload=workloads_by_endpoint,
        backend_options=backend_options,
    )


def _replace_rate(endpoint: Endpoint, rate_bytes_per_s: float | None) -> Endpoint:
    return endpoint if rate_bytes_per_s is None else replace(endpoint, rate_bytes_per_s=rate_bytes_per_s)
