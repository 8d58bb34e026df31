"""Calibration of a mesh rig from a run: the devices' speeds, the tasks' variability and size, links, and demand."""

import dataclasses
import math

import numpy as np
from msgspec.structs import replace

from hwctl.core.errors import InputError
from hwctl.core.jit.arrays import FloatArray
from hwctl.core.results.fitting import (
    FitResult,
    RateFluctuation,
    RecordedRun,
    SimulateFunction,
    estimate_random_effects,
    round_significant,
)
from hwctl.domains.mesh.demand import Demand, MeshWorkload
from hwctl.domains.mesh.metrics import MeshTally
from hwctl.domains.mesh.types import Network
from hwctl.domains.tasks.fitting import (
    ServiceEstimate,
    estimate_arrival_rates,
    estimate_service_rates,
    list_small_sample_warnings,
    matches_workload,
)


def fit_rig(recording: RecordedRun, simulate: SimulateFunction) -> FitResult:
    """Fit a mesh rig's device speeds, radio links and workload to the measurements of a recorded run.

    Args:
        recording: The recorded run.
        simulate: A function that repeats the run on the simulator, with a given rig and seed.

    Returns:
        The fitted rig, warnings about small samples, and whether the rig's demand reproduces the run's tasks.

    Raises:
        InputError: If the run served no task.
    """
    rig = recording.rig
    total_metrics = recording.total_metrics
    network: Network = rig.system
    demand: Demand = rig.workload
    service_estimate = estimate_service_rates(total_metrics)
    if np.isnan(service_estimate.rates).all():
        raise InputError("no task was served in this run, so there is nothing to fit; record one under load")

    reproduces_demand = matches_workload(MeshWorkload(demand, network, rig.faults), recording)
    if reproduces_demand:
        arrival_rates = demand.compute_arrival_rates(network).tolist()
        service_estimate = _correct_selection_bias(service_estimate, simulate(rig, recording.seed))
    else:
        arrival_rates, fluctuation = estimate_arrival_rates(recording)

    declared_speeds_hz = _get_speeds_hz(network)
    speeds_hz = estimate_random_effects(
        declared_speeds_hz, service_estimate.rates * demand.mean_cycles, service_estimate.relative_errors
    )
    if 2 * total_metrics.handled > sum(total_metrics.arrivals):
        # Most tasks ran the user's handlers, whose cycle counts are unknown. Energy depends on the clock frequencies,
        # so the error that all devices share is attributed to the cycle counts.
        common_speed_factor = float(np.exp(np.log(speeds_hz / declared_speeds_hz).mean()))
        min_cycles, max_cycles = (max(round_significant(cycles / common_speed_factor), 1) for cycles in demand.cycles)
        speeds_hz = speeds_hz / common_speed_factor
        demand = replace(demand, cycles=(min_cycles, max_cycles))

    devices = []
    for device, speed_hz, arrival_rate in zip(network.devices, speeds_hz, arrival_rates, strict=True):
        if reproduces_demand and math.isclose(speed_hz, device.cpu_hz, rel_tol=1e-3):
            devices.append(device)
        else:
            cpu_hz = round_significant(speed_hz)
            devices.append(replace(device, cpu_hz=cpu_hz, arrival_rate=round_significant(arrival_rate)))

    if not reproduces_demand:
        capacity_hz = sum(device.cpu_hz * device.workers for device in devices)
        mean_load = sum(arrival_rates) * demand.mean_cycles / capacity_hz
        demand = _fit_task_distribution(demand, total_metrics, service_estimate.scv)
        demand = _fit_bursts(demand, min(mean_load, 10), fluctuation)
    fitted_network = _fit_links(replace(network, devices=devices), total_metrics, demand.mean_bytes)
    fitted_rig = dataclasses.replace(rig, system=fitted_network, workload=demand)
    return FitResult(fitted_rig, list_small_sample_warnings(recording), reproduces_demand)


def _get_speeds_hz(network: Network) -> FloatArray:
    return np.array([device.cpu_hz for device in network.devices])


def _correct_selection_bias(service_estimate: ServiceEstimate, simulated_run: RecordedRun) -> ServiceEstimate:
    """Correct the estimated service rates for devices that received unusually long or short tasks.

    A policy may send the longer tasks to certain devices, which then appear slow. `simulated_run` measures this bias,
    because it simulates the same run with known service rates. Each device's rate is multiplied by its known rate
    divided by its estimated rate in `simulated_run`. A device that served no simulated task keeps its rate.

    Returns:
        `service_estimate` with corrected rates.
    """
    true_rates = _get_speeds_hz(simulated_run.rig.system) / simulated_run.rig.workload.mean_cycles
    biased_rates = estimate_service_rates(simulated_run.total_metrics).rates
    return service_estimate._replace(rates=service_estimate.rates * np.nan_to_num(true_rates / biased_rates, nan=1))


def _fit_task_distribution(demand: Demand, total_metrics: MeshTally, service_scv: float | None) -> Demand:
    """Return `demand` with the task size and the service time variability that a run measured.

    - Both bounds of `size_bytes` become the mean task size. They are unchanged if `total_metrics` has no task sizes.
    - `demand.service_scv` becomes `min(service_scv, 100)`. It is unchanged if `service_scv` is None.
    """
    if total_metrics.task_bytes and sum(total_metrics.arrivals):
        size_bytes = round_significant(total_metrics.task_bytes / sum(total_metrics.arrivals))
        demand = replace(demand, size_bytes=(size_bytes, size_bytes))
    return demand if service_scv is None else replace(demand, service_scv=min(service_scv, 100))


def _fit_bursts(demand: Demand, mean_load: float, fluctuation: RateFluctuation | None) -> Demand:
    """Return `demand` with `calm_load`, `burst_load`, `calm_s` and `burst_s` fitted to the measured load.

    If `fluctuation` is None, both loads become `mean_load`, and the durations are unchanged. Otherwise the fit matches
    `mean_load` and the variance and correlation time of `fluctuation`, within these limits:

    - The variance is at most 50.
    - `burst_load` is at most 1000.
    - `calm_s` and `burst_s` are at least 0.01.
    """
    if fluctuation is None:
        return replace(demand, calm_load=round_significant(mean_load), burst_load=round_significant(mean_load))
    variance = min(fluctuation.variance, 50)
    # Bursts keep their fraction of the time, unless even a calm load of zero would give too little variance.
    burst_fraction = min(demand.burst_s / (demand.burst_s + demand.calm_s), 1 / (1 + variance))
    calm_fraction = 1 - burst_fraction
    relative_load_gap = math.sqrt(variance / (burst_fraction * calm_fraction))
    return replace(
        demand,
        calm_load=round_significant(mean_load * max(1 - burst_fraction * relative_load_gap, 0)),
        burst_load=round_significant(min(mean_load * (1 + calm_fraction * relative_load_gap), 1000)),
        calm_s=round_significant(max(fluctuation.correlation_time_s / burst_fraction, 0.01)),
        burst_s=round_significant(max(fluctuation.correlation_time_s / calm_fraction, 0.01)),
    )


def _fit_links(network: Network, total_metrics: MeshTally, mean_task_bytes: float) -> Network:
    """Fit the radio model to the real links that the run measured.

    In the fitted model, devices are stationary and all pairs have the same data rate. The signal-to-noise ratio is 1,
    so the Shannon capacity is one bit per second per hertz. The model has no fixed delay, so the measured delay is
    included in the transmission time of a task of size `mean_task_bytes`.

    Returns:
        `network` with the fitted radio parameters, or unchanged if no link was measured.
    """
    if not total_metrics.links:
        return network
    s_per_byte = (
        total_metrics.link_s_per_byte + total_metrics.link_delay_s / max(mean_task_bytes, 1)
    ) / total_metrics.links
    return replace(
        network,
        speed_m_per_s=(0.0, 0.0),
        range_m=min(math.ceil(2 * network.side_m), 1e7),
        bandwidth_hz=round_significant(np.clip(8 / max(s_per_byte, 1e-15), 1e3, 1e15)),
        loss_exponent=0.0,
        loss_db=network.power_dbm - network.noise_dbm,
    )
