"""The calibration of an edge rig from a recorded run: service rates, their variability, link delays and demand."""

import dataclasses
import math

import numpy as np
from msgspec.structs import replace

from hwctl.core.errors import InputError
from hwctl.core.results.fitting import (
    FitResult,
    RateFluctuation,
    RecordedRun,
    SimulateFunction,
    estimate_random_effects,
    round_significant,
)
from hwctl.domains.edge.demand import Demand
from hwctl.domains.edge.types import Cluster, Link
from hwctl.domains.edge.workloads import GeneratedClusterWorkload
from hwctl.domains.tasks.fitting import (
    estimate_arrival_rates,
    estimate_service_rates,
    list_small_sample_warnings,
    matches_workload,
)

# The upper bounds that a rig accepts for these two keys.
_MAX_SERVICE_SCV = 100
_MAX_DRIFT_SPREAD = 3


def fit_rig(recording: RecordedRun, simulate: SimulateFunction) -> FitResult:
    """Fit a rig's service rates, service time variability, link delays and demand to a recorded run.

    Args:
        recording: The recorded run.
        simulate: Unused, because every edge parameter is estimated directly from the measurements.

    Returns:
        The fitted rig and warnings about small samples. If the rig's own demand generated the run's tasks, the demand
        is left unchanged.

    Raises:
        InputError: No task was served during the run.
    """
    rig = recording.rig
    cluster: Cluster = rig.system
    service_estimate = estimate_service_rates(recording.total_metrics)
    if np.isnan(service_estimate.rates).all():
        raise InputError("no task was served in this run, so there is nothing to fit; record a run under load")
    nominal_service_rates = np.array([node.service_rate for node in cluster.nodes])
    service_rates = estimate_random_effects(
        nominal_service_rates, service_estimate.rates, service_estimate.relative_errors
    )
    nodes = [
        replace(node, service_rate=round_significant(fitted_rate), guessed=False)
        for node, fitted_rate in zip(cluster.nodes, service_rates, strict=True)
    ]
    demand = rig.workload
    reproduces_demand = matches_workload(GeneratedClusterWorkload(demand, cluster), recording)
    if not reproduces_demand:
        arrival_rates, fluctuation = estimate_arrival_rates(recording)
        nodes = [
            replace(node, arrival_rate=fitted_rate) for node, fitted_rate in zip(nodes, arrival_rates, strict=True)
        ]
        demand = _fit_demand(fluctuation)
    service_scv = cluster.service_scv if service_estimate.scv is None else min(service_estimate.scv, _MAX_SERVICE_SCV)
    fitted_cluster = replace(cluster, nodes=nodes, links=_fit_link_delays(recording), service_scv=service_scv)
    fitted_rig = dataclasses.replace(rig, system=fitted_cluster, workload=demand)
    unspecified_keys = frozenset(f"system.nodes.{node.id}.service_rate" for node in cluster.nodes if node.guessed)
    return FitResult(fitted_rig, list_small_sample_warnings(recording), reproduces_demand, unspecified_keys)


def _fit_demand(fluctuation: RateFluctuation | None) -> Demand:
    """Return a `Demand` whose arrival rates drift with the variance and correlation time of `fluctuation`.

    Its `drift_spread` is capped at `_MAX_DRIFT_SPREAD`. If `fluctuation` is None, the rates are constant instead.
    """
    if fluctuation is None:
        return Demand()
    drift_spread = min(math.sqrt(math.log1p(fluctuation.variance)), _MAX_DRIFT_SPREAD)
    return Demand(
        "drift", drift_spread=round_significant(drift_spread), drift_s=round_significant(fluctuation.correlation_time_s)
    )


def _fit_link_delays(recording: RecordedRun) -> list[Link]:
    """Return the rig's links, with each `delay_s` set to the median of the link's measured delays.

    Measurements of `max_wait_s` or more mean that the link was down, and are ignored. A link without any other
    measurements keeps its `delay_s`.
    """
    cluster: Cluster = recording.rig.system
    # Only a rig with addresses measures its delays.
    delays_by_step = [step.observation.delay_s for step in recording.step_records if step.observation.delay_s]
    if not delays_by_step:
        return cluster.links
    delays_while_up = (delays_s[delays_s < cluster.max_wait_s] for delays_s in np.transpose(delays_by_step))
    return [
        replace(link, delay_s=round_significant(np.median(delays_s))) if len(delays_s) else link
        for link, delays_s in zip(cluster.links, delays_while_up, strict=True)
    ]
