"""Rigs for calibration tests on live daemons. Every rate that they declare is twice or half the true rate."""

from pathlib import Path
from typing import NamedTuple, override

import tomli_w

import hwctl
from hwctl.domains.edge.workloads import GeneratedClusterWorkload
from hwctl.domains.mesh.demand import MeshWorkload


class NodeRates(NamedTuple):
    """The rates of one node, in tasks per second."""

    service_rate: float
    arrival_rate: float


TRUE_RATES = {"a": NodeRates(25, 21), "b": NodeRates(40, 8), "c": NodeRates(20, 11), "d": NodeRates(30, 15)}
ERROR_FACTORS = {"a": 2, "b": 0.5, "c": 2, "d": 0.5}
"""A miscalibrated rig multiplies each node's service rate, and divides its arrival rate, by this factor."""
SERVICE_SCV = 0.25
CYCLES_PER_TASK = 1e8
HANDLER_SOURCE = f"""
import random, time

def simulate_work(payload, rate):
    time.sleep(random.gammavariate({1 / SERVICE_SCV}, {SERVICE_SCV}) / rate)
"""


def write_rig(domain, path, miscalibrated=True):
    """Write an edge or mesh rig with four nodes to `path`, and return `path`.

    If `miscalibrated` is true, the rig declares rates that are twice or half the `TRUE_RATES`. Otherwise it declares
    the `TRUE_RATES`. The rig's task handler always runs at the true service rate.

    Also write the handler's source code to `work.py` in the current directory.
    """
    Path("work.py").write_text(HANDLER_SOURCE)
    error_factors = ERROR_FACTORS if miscalibrated else dict.fromkeys(TRUE_RATES, 1)
    declared_rates = {
        node_id: NodeRates(rates.service_rate * error_factors[node_id], rates.arrival_rate / error_factors[node_id])
        for node_id, rates in TRUE_RATES.items()
    }
    rig_tables = _build_edge_tables(declared_rates) if domain == "edge" else _build_mesh_tables(declared_rates)
    rig_tables["system"]["period_s"] = 1
    node_options = {
        node_id: {"handlers": {"work": {"call": "work.py:simulate_work", "options": {"rate": rates.service_rate}}}}
        for node_id, rates in TRUE_RATES.items()
    }
    Path(path).write_text(tomli_w.dumps({"domain": domain, **rig_tables, "backend": {"zmq": {"nodes": node_options}}}))
    return path


def _build_edge_tables(rates_by_node):
    node_tables = [{"id": node_id, **rates._asdict()} for node_id, rates in rates_by_node.items()]
    link_tables = [{"a": source_id, "b": target_id, "delay_s": 0.01} for source_id, target_id in ("ab", "bc", "cd")]
    return {"system": {"nodes": node_tables, "links": link_tables}}


def _build_mesh_tables(rates_by_node):
    device_tables = [
        {"id": node_id, "cpu_hz": rates.service_rate * CYCLES_PER_TASK, "arrival_rate": rates.arrival_rate}
        for node_id, rates in rates_by_node.items()
    ]
    workload = {"cycles": [CYCLES_PER_TASK] * 2, "size_bytes": [5e4] * 2, "burst_load": 0.25}
    return {"system": {"devices": device_tables, "side_m": 50}, "workload": workload}


def run_live(domain, rig, **run_options):
    """Run `rig` on local daemons and return the `Run`. Tasks arrive at the `TRUE_RATES`, whatever `rig` declares."""
    true_rig = hwctl.load_rig(write_rig(domain, "true.toml", miscalibrated=False))
    base_class = GeneratedClusterWorkload if domain == "edge" else MeshWorkload

    class TrueWorkload(base_class):
        @override
        def get_handler_and_payload(self, id):
            return "work", bytes(20_000)

    return hwctl.run(rig, backend="zmq", workload=TrueWorkload(true_rig.workload, true_rig.system), **run_options)
