"""Tests that calibration recovers a system's true parameters when the rig declares wrong values."""

import dataclasses
import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.core.config.rig_writer import build_rig_tables, format_rig_toml
from hwctl.core.results.fitting import estimate_random_effects, fit_autocorrelation
from hwctl.core.support import codec
from tests.support import miscalibrated_rigs
from tests.support.processes import run_hwctl
from tests.support.usb_rigs import make_endpoint, make_usb_rig

MARKER_AGENT_SOURCE = """
import hwctl

open("imported", "w").close()

class Custom(hwctl.Agent):
    def act(self, observation):
        pass
"""


def run_and_calibrate(domain, true_overrides, declared_overrides, **run_options):
    """Calibrate a run whose recorded rig is deliberately wrong. Return the fitted rig and the calibration result.

    The run is simulated with `true_overrides`. Before calibration, the system and workload in its `run.json` are
    replaced by those of a rig that is loaded with `declared_overrides`.
    """
    hwctl.run(domain, set=true_overrides, out="run", **run_options)
    declared_rig = hwctl.load_rig(domain, declared_overrides)
    metadata = json.loads(Path("run/run.json").read_text())
    metadata["rig"] |= json.loads(codec.encode({"system": declared_rig.system, "workload": declared_rig.workload}))
    metadata["as_written"]["backend"] = {}
    Path("run/run.json").write_text(json.dumps(metadata))
    result = hwctl.calibrate("run", out="fitted.toml")
    return hwctl.load_rig("fitted.toml"), result


def make_cluster_overrides(service_rates, arrival_rates):
    node_tables = [
        {"id": f"n{index}", "service_rate": service_rate, "arrival_rate": arrival_rate}
        for index, (service_rate, arrival_rate) in enumerate(zip(service_rates, arrival_rates, strict=True))
    ]
    return {"system.nodes": node_tables, "system.links": []}


def make_mesh_overrides(cpu_speeds_hz):
    device_tables = [{"id": f"d{index}", "cpu_hz": cpu_hz} for index, cpu_hz in enumerate(cpu_speeds_hz)]
    return {"system.devices": device_tables, "system.side_m": 60}


def test_calibrate_edge_recovers_rates_variability_and_drift():
    true_overrides = make_cluster_overrides([50, 80, 60], [20, 40, 30])
    true_overrides |= {"system.service_scv": 0.4, "workload.drift_spread": 0.2, "workload.drift_s": 10}
    declared_overrides = make_cluster_overrides([100, 40, 30], [10, 80, 60]) | {"workload.pattern": "steady"}
    fitted_rig, calibration_result = run_and_calibrate(
        "edge", true_overrides, declared_overrides, agent="local", duration="1h"
    )
    assert [node.service_rate for node in fitted_rig.system.nodes] == pytest.approx([50, 80, 60], rel=0.02)
    assert [node.arrival_rate for node in fitted_rig.system.nodes] == pytest.approx([20, 40, 30], rel=0.05)
    assert fitted_rig.system.service_scv == pytest.approx(0.4, rel=0.1)
    assert fitted_rig.workload.drift_spread == pytest.approx(0.2, rel=0.1)
    assert fitted_rig.workload.drift_s == pytest.approx(10, rel=0.3)
    real_latency_s = calibration_result.real["mean_latency_s"]
    assert calibration_result.after["mean_latency_s"] == pytest.approx(real_latency_s, rel=0.1)
    assert calibration_result.before["mean_latency_s"] > 10 * real_latency_s


def test_calibrate_mesh_recovers_cpu_speeds_and_bursts():
    true_speeds_hz = [4e9, 8e9, 12e9, 6e9]
    true_overrides = make_mesh_overrides(true_speeds_hz)
    declared_overrides = make_mesh_overrides([8e9, 4e9, 6e9, 12e9]) | {"workload.burst_load": 0.25}
    fitted_rig, _ = run_and_calibrate("mesh", true_overrides, declared_overrides, agent="local", duration="1h")
    assert [device.cpu_hz for device in fitted_rig.system.devices] == pytest.approx(true_speeds_hz, rel=0.02)
    expected_arrival_rates = [cpu_hz / 1e9 for cpu_hz in true_speeds_hz]
    assert [device.arrival_rate for device in fitted_rig.system.devices] == pytest.approx(
        expected_arrival_rates, rel=0.1
    )
    assert fitted_rig.workload.calm_load == pytest.approx(0.25, rel=0.25)
    assert fitted_rig.workload.burst_load == pytest.approx(2, rel=0.25)
    assert fitted_rig.workload.burst_s == pytest.approx(2, rel=0.25)


def test_calibrate_usb_recovers_demand_and_overheads():
    def measure_throughput(rig):
        return hwctl.run(rig, agent="max-weight", duration=40, seed=50).metrics["throughput_bytes_per_s"]

    true_overrides = {
        "backend.sim.call_s": 4e-4,
        "backend.sim.pace": 0.9,
        "workload.status.scale": 0.5,
        "workload.samples.scale": 2,
    }
    rig, _ = run_and_calibrate("usb", true_overrides, {}, agent="round-robin", steps=2000)
    assert rig.backend_options["sim"]["call_s"] == pytest.approx(4e-4, rel=0.1)
    assert rig.backend_options["sim"]["pace"] == pytest.approx(0.9, rel=0.1)
    mean_status_bytes_per_s = rig.system.endpoints[0].rate_bytes_per_s * rig.workload["status"].duty
    assert mean_status_bytes_per_s == pytest.approx(0.5 * 265e3 * 0.4, rel=0.1)

    # The fitted rig predicts the throughput of another agent, and the original rig does not.
    true_throughput_bytes_per_s = measure_throughput(hwctl.load_rig("usb", true_overrides))
    assert measure_throughput(rig) == pytest.approx(true_throughput_bytes_per_s, rel=0.05)
    assert abs(measure_throughput("usb") / true_throughput_bytes_per_s - 1) > 0.05


def test_calibrate_usb_does_not_treat_disconnection_as_burst():
    true_overrides = {"faults": [{"unplug": "board", "at_s": 1, "for_s": 2}]}
    fitted_rig, _ = run_and_calibrate("usb", true_overrides, {}, agent="edf", duration=10, seed=1)
    assert fitted_rig.workload["samples"].duty == pytest.approx(0.5, abs=0.2)


def test_calibrate_usb_detects_completion_at_frame_boundaries():
    endpoint_tables = [make_endpoint(f"e{address}", address) for address in (1, 2, 3)]
    workload_table = {endpoint["name"]: {} for endpoint in endpoint_tables}
    rig = make_usb_rig(*endpoint_tables, workload=workload_table, backend={"sim": {"whole_frames": True}})
    run = hwctl.run(rig, agent="round-robin", steps=100, out="run")
    assert [round(record.time_s * 1000, 6) % 1 for record in run.turns()] == [0] * 100

    metadata = json.loads(Path("run/run.json").read_text())
    metadata["as_written"]["backend"] = {}
    Path("run/run.json").write_text(json.dumps(metadata))
    result = hwctl.calibrate("run", out="fitted.toml")
    assert result.after["utilisation"] == pytest.approx(result.real["utilisation"])
    assert result.before["utilisation"] != pytest.approx(result.real["utilisation"])


def test_calibrate_quantum_fits_speed_to_observed_durations():
    hwctl.run("quantum", agent="edf", out="run", set={"system.hop_s": 0})
    step_records = [json.loads(line) for line in Path("run/steps.jsonl").read_text().splitlines()]
    for record in step_records:
        for offer in record["observation"]["offers"]:
            if offer["node"] == "clean":
                offer["duration_s"] /= 2  # As if the rig had declared twice this node's true speed.
    Path("run/steps.jsonl").write_text("".join(json.dumps(record) + "\n" for record in step_records))
    hwctl.calibrate("run", out="fitted.toml")
    assert [node.speed for node in hwctl.load_rig("fitted.toml").system.nodes] == [1.3, 0.5, 1, 1, 0.8]


@pytest.mark.full
def test_calibrate_quantum_predicts_device_fidelity_for_another_agent():
    def measure_fidelity(rig, backend):
        return hwctl.run(rig, backend=backend, agent="best-fidelity", seed=5).metrics["mean_fidelity"]

    node_tables = [{"id": "a", "gate_error": 0.05, "readout_error": 0.08}, {"id": "b", "qubits": 7, "gate_error": 0.03}]
    rig_tables = {
        "system": {"nodes": node_tables},
        "backend": {"qiskit": {"devices": {"a": "fake_manila", "b": "fake_paris"}}},
    }
    Path("rig.toml").write_text(tomli_w.dumps({"domain": "quantum", **rig_tables}))
    hwctl.calibrate(hwctl.run("rig.toml", backend="qiskit", agent="random", out="run"), out="fitted.toml")
    device_fidelity = measure_fidelity("fitted.toml", "qiskit")
    assert measure_fidelity("fitted.toml", "sim") == pytest.approx(device_fidelity, abs=0.03)
    assert device_fidelity - measure_fidelity("rig.toml", "sim") > 0.1
    assert hwctl.train("fitted.toml", agent="ppo", steps=2000, out="ppo.safetensors").steps >= 2000


@pytest.mark.full
@pytest.mark.exclusive
@pytest.mark.parametrize("domain", ["edge", "mesh"])
def test_calibrate_live_daemons_recovers_handler_rates(domain):
    rig_path = miscalibrated_rigs.write_rig(domain, "miscalibrated.toml")
    run = miscalibrated_rigs.run_live(domain, rig_path, agent="local", duration=10, out="run")
    hwctl.calibrate(run, out="fitted.toml")
    fitted_rig = hwctl.load_rig("fitted.toml")
    if domain == "edge":
        fitted_rates = [(node.service_rate, node.arrival_rate) for node in fitted_rig.system.nodes]
    else:
        fitted_rates = [
            (device.cpu_hz / fitted_rig.workload.mean_cycles, device.arrival_rate)
            for device in fitted_rig.system.devices
        ]
    assert np.array(fitted_rates) == pytest.approx(np.array(list(miscalibrated_rigs.TRUE_RATES.values())), rel=0.3)


def test_calibrate_does_not_import_user_agent_and_rebases_its_path():
    Path("custom.py").write_text(MARKER_AGENT_SOURCE)
    Path("rig.toml").write_text('domain = "edge"\nsystem.nodes = 3\nagent.name = "custom.py:Custom"')
    run_hwctl("run", "rig.toml", "--out", "run")
    Path("imported").unlink()
    stdout_text = run_hwctl("calibrate", "run", "--out", "rigs/fitted.toml").stdout
    assert "simulated after" in stdout_text
    assert "repeated the recorded actions" in stdout_text
    assert not Path("imported").exists()
    assert hwctl.run("rigs/fitted.toml", steps=1).agent == "../custom.py:Custom"
    with pytest.raises(hwctl.InputError, match="--force"):
        hwctl.calibrate("run", out="rigs/fitted.toml")


@pytest.mark.parametrize("domain", ["edge", "mesh", "quantum", "usb"])
def test_rig_round_trips_through_toml(domain):
    rig = hwctl.load_rig(domain)
    Path("copy.toml").write_text(format_rig_toml("A\ncomment", build_rig_tables(rig, Path.cwd())))
    reloaded_rig = hwctl.load_rig("copy.toml")
    assert dataclasses.replace(reloaded_rig, path=rig.path, backend_options=rig.backend_options) == rig


@given(st.lists(st.lists(st.text(), max_size=3), max_size=3))
def test_arbitrary_strings_round_trip_through_toml(names):
    comment = "".join(map(str, names))
    assert tomllib.loads(format_rig_toml(comment, {"names": names}))["names"] == names


def test_random_effects_pool_consistent_measurements_and_keep_inconsistent_ones():
    declared_values = np.array([10.0, 20, 30, 40])
    relative_errors = np.array([0.1, 0.1, 0.1, np.inf])
    consistent_measurements = declared_values * [2.1, 1.9, 2, np.nan]
    inconsistent_measurements = declared_values * [4, 0.25, 1, np.nan]
    assert estimate_random_effects(declared_values, consistent_measurements, relative_errors) == pytest.approx(
        2 * declared_values, rel=0.01
    )
    assert estimate_random_effects(declared_values, inconsistent_measurements, relative_errors) == pytest.approx(
        [40, 5, 30, 40], rel=0.01
    )


def test_fit_autocorrelation_ignores_poisson_noise():
    poisson_samples = (np.random.default_rng(seed).poisson(20, (60, 5)).astype(float) for seed in range(100))
    false_positive_count = sum(
        fit_autocorrelation(arrival_counts, 2.0, True) is not None for arrival_counts in poisson_samples
    )
    assert false_positive_count <= 2
